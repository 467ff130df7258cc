"""The ladder: what to try next when the provider refuses a thread, losing as little as we can.

Each request to the provider repeats the whole history, so one refused item would fail every later
turn. A request only ever climbs, which bounds its attempts.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from connector_codex.host.conversation.faults import Rejection

CHARACTERS_PER_TOKEN = 4


class RepairStep(IntEnum):
    """How a request is sent next. Above `AGAIN`, the turns that failed are dropped first."""

    NONE = auto()
    AGAIN = auto()
    """As it was, for Codex to compact first."""
    ALONE = auto()
    """Without the others of its turn, one of which may be at fault."""
    CLEAN = auto()
    SHORTEN = auto()
    """After dropping one more turn, to make room for a compaction, and compacting."""
    SHORTENED = auto()
    RETOLD = auto()
    """To a new thread, with the history as text. The old one is kept until the new one answers."""
    BRIEF = auto()
    """The same, with only the end of the history."""
    BLANK = auto()
    """The same, with none."""

    @property
    def is_a_trial(self) -> bool:
        return self >= RepairStep.RETOLD


@dataclass(frozen=True)
class ThreadHistory:
    """What a thread held, and how it had fared, before a turn."""

    exists: bool = False
    tokens: int = 0
    strikes: int = 0
    """Requests in a row that the ladder could not help."""
    fails_alone: bool = False
    """Whether the provider has answered another scope since this one began to fail."""


@dataclass(frozen=True, kw_only=True)
class FailedAttempt:
    """A turn that failed."""

    repair_step: RepairStep
    history: ThreadHistory
    requests: int
    size: int
    """Characters of those requests."""
    acted: bool
    """Whether the model had called a tool, and so added to the thread."""
    saw_an_image: bool


def next_repair_step(rejection: Rejection, attempt: FailedAttempt) -> RepairStep | None:
    """None if nothing more can be done for the requests."""
    repair_step, history = attempt.repair_step, attempt.history
    is_its_own = rejection is Rejection.CONTENT or (
        rejection is Rejection.IMAGE and attempt.saw_an_image
    )
    # What was refused for its own content is not sent again, unless the last request was too.
    earlier_failures = history.strikes - 1 if is_its_own else history.strikes
    step: RepairStep | None
    match rejection:
        case Rejection.FULL | Rejection.TOO_LONG:
            step = _make_room(rejection, attempt)
        case Rejection.CRASH:
            step = RepairStep.RETOLD if history.fails_alone else None
        case Rejection.MODEL | Rejection.REASONING:
            step = RepairStep.RETOLD
        case Rejection.IMAGE if not is_its_own:
            step = RepairStep.RETOLD
        case _ if attempt.requests > 1 and repair_step < RepairStep.ALONE:
            step = RepairStep.ALONE
        case Rejection.UNEXPLAINED if attempt.acted and repair_step < RepairStep.CLEAN:
            step = RepairStep.CLEAN
        case _ if repair_step.is_a_trial:
            step = RepairStep.BLANK if earlier_failures > 0 else None
        case _:
            step = RepairStep.RETOLD if earlier_failures >= 0 else None
    if step and step > repair_step and (step < RepairStep.SHORTEN or history.exists):
        return step
    return None


def _make_room(rejection: Rejection, attempt: FailedAttempt) -> RepairStep:
    repair_step, history = attempt.repair_step, attempt.history
    if repair_step >= RepairStep.BRIEF:
        return RepairStep.BLANK if history.strikes else RepairStep.BRIEF
    request_outweighs_history = (
        attempt.size > history.tokens * CHARACTERS_PER_TOKEN and not attempt.acted
    )
    if request_outweighs_history and repair_step in (
        RepairStep.NONE,
        RepairStep.ALONE,
    ):  # Compacting would lose more than it won.
        return RepairStep.ALONE if attempt.requests > 1 else RepairStep.BRIEF
    if rejection is Rejection.FULL and repair_step is RepairStep.NONE:
        return RepairStep.AGAIN
    if repair_step < RepairStep.CLEAN and (attempt.acted or repair_step is RepairStep.AGAIN):
        return RepairStep.CLEAN
    return RepairStep.SHORTEN if repair_step < RepairStep.SHORTEN else RepairStep.BRIEF
