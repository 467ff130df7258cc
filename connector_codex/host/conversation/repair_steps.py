"""Chooses what to try next when the provider rejects a thread, so as to lose as little as we can.

Each call to the provider repeats the whole history, so one rejected item would fail every later
turn. The `RepairStep`s are ordered by how much history they give up. A request only ever moves to a
later step, which bounds its attempts. `scopes/repair` carries the steps out.

For example, after an overflow of the window a request is sent `AGAIN`, so that Codex compacts. If
it overflows again it is sent `CLEAN`, without the failed turns, then after `SHORTEN`, and at last
to a new thread with a `BRIEF` recap.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from connector_codex.host.conversation.faults import ThreadRejection

CHARACTERS_PER_TOKEN = 4


class RepairStep(IntEnum):
    """How a request is sent next. After `AGAIN`, the turns that failed are dropped first.

    The journal stores both the members' names and their numbers.
    """

    NONE = auto()
    AGAIN = auto()
    """Send it as it was, so that Codex compacts first."""
    ALONE = auto()
    """Send it without the other requests of its turn, one of which may be at fault."""
    CLEAN = auto()
    """Send it once the failed turns, and whatever their tools added, are gone."""
    SHORTEN = auto()
    """Drop one more turn to make room for a compaction, and compact."""
    SHORTENED = auto()
    """Send it, now that the compaction of `SHORTEN` is done."""
    RETOLD = auto()
    """Send it to a new thread, with the history as text. Keep the old until the new answers."""
    BRIEF = auto()
    """Send it to a new thread, with only the end of the history as text."""
    BLANK = auto()
    """Send it to a new thread, with no history."""

    @property
    def is_a_trial(self) -> bool:
        """Whether the step uses a new thread, which is kept only if the provider answers it."""
        return self >= RepairStep.RETOLD


@dataclass(frozen=True)
class ThreadHistory:
    """What a thread held, and how it had fared, before a turn."""

    exists: bool = False
    tokens: int = 0
    strikes: int = 0
    """The number of requests in a row that no repair step could help."""
    fails_alone: bool = False
    """Whether the provider has answered another scope since this one began to fail."""


@dataclass(frozen=True, kw_only=True)
class FailedAttempt:
    """A turn that failed."""

    repair_step: RepairStep
    history: ThreadHistory
    requests: int
    size: int
    """The number of characters in those requests."""
    acted: bool
    """Whether the model had called a tool, and so added to the thread."""
    saw_an_image: bool


def next_repair_step(rejection: ThreadRejection, attempt: FailedAttempt) -> RepairStep | None:
    """Return the step on which to send the requests next, or None if none can help."""
    repair_step, history = attempt.repair_step, attempt.history
    is_its_own = rejection is ThreadRejection.CONTENT or (
        rejection is ThreadRejection.IMAGE and attempt.saw_an_image
    )
    # What was refused for its own content is not sent again, unless the last request was too.
    earlier_failures = history.strikes - 1 if is_its_own else history.strikes
    step: RepairStep | None
    match rejection:
        case ThreadRejection.FULL | ThreadRejection.TOO_LONG:
            step = _make_room(rejection, attempt)
        case ThreadRejection.CRASH:
            step = RepairStep.RETOLD if history.fails_alone else None
        case ThreadRejection.MODEL | ThreadRejection.REASONING:
            step = RepairStep.RETOLD
        case ThreadRejection.IMAGE if not is_its_own:
            step = RepairStep.RETOLD
        case _ if attempt.requests > 1 and repair_step < RepairStep.ALONE:
            step = RepairStep.ALONE
        case ThreadRejection.UNEXPLAINED if attempt.acted and repair_step < RepairStep.CLEAN:
            step = RepairStep.CLEAN
        case _ if repair_step.is_a_trial:
            step = RepairStep.BLANK if earlier_failures > 0 else None
        case _:
            step = RepairStep.RETOLD if earlier_failures >= 0 else None
    if step and step > repair_step and (step < RepairStep.SHORTEN or history.exists):
        return step
    return None


def _make_room(rejection: ThreadRejection, attempt: FailedAttempt) -> RepairStep:
    repair_step, history = attempt.repair_step, attempt.history
    if repair_step >= RepairStep.BRIEF:
        return RepairStep.BLANK if history.strikes else RepairStep.BRIEF
    request_outweighs_history = (
        attempt.size > history.tokens * CHARACTERS_PER_TOKEN and not attempt.acted
    )
    if request_outweighs_history and repair_step in (RepairStep.NONE, RepairStep.ALONE):
        # Compacting would lose more than it won.
        return RepairStep.ALONE if attempt.requests > 1 else RepairStep.BRIEF
    if rejection is ThreadRejection.FULL and repair_step is RepairStep.NONE:
        return RepairStep.AGAIN
    if repair_step < RepairStep.CLEAN and (attempt.acted or repair_step is RepairStep.AGAIN):
        return RepairStep.CLEAN
    return RepairStep.SHORTEN if repair_step < RepairStep.SHORTEN else RepairStep.BRIEF
