"""The ladder: what to try next when the provider refuses a thread, losing as little as we can.

Each request to the provider repeats the whole history, so one refused item would fail every later
turn. A request only ever climbs, which bounds its attempts.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from connector_codex.host.conversation.faults import Ailment

CHARACTERS_PER_TOKEN = 4


class Rung(IntEnum):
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
        return self >= Rung.RETOLD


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
class Attempt:
    """A turn that failed."""

    rung: Rung
    history: ThreadHistory
    requests: int
    size: int
    """Characters of those requests."""
    acted: bool
    """Whether the model had called a tool, and so added to the thread."""
    saw_an_image: bool


def next_rung(ailment: Ailment, attempt: Attempt) -> Rung | None:
    """None if nothing more can be done for the requests."""
    rung, history = attempt.rung, attempt.history
    is_its_own = ailment is Ailment.CONTENT or (ailment is Ailment.IMAGE and attempt.saw_an_image)
    # What was refused for its own content is not sent again, unless the last request was too.
    doubts = history.strikes - is_its_own
    step: Rung | None
    match ailment:
        case Ailment.FULL | Ailment.TOO_LONG:
            step = _make_room(ailment, attempt)
        case Ailment.CRASH:
            step = Rung.RETOLD if history.fails_alone else None
        case Ailment.MODEL | Ailment.REASONING:
            step = Rung.RETOLD
        case Ailment.IMAGE if not is_its_own:
            step = Rung.RETOLD
        case _ if attempt.requests > 1 and rung < Rung.ALONE:
            step = Rung.ALONE
        case Ailment.UNEXPLAINED if attempt.acted and rung < Rung.CLEAN:
            step = Rung.CLEAN
        case _ if rung.is_a_trial:
            step = Rung.BLANK if doubts > 0 else None
        case _:
            step = Rung.RETOLD if doubts >= 0 else None
    if step and step > rung and (step < Rung.SHORTEN or history.exists):
        return step
    return None


def _make_room(ailment: Ailment, attempt: Attempt) -> Rung:
    rung, history = attempt.rung, attempt.history
    if rung >= Rung.BRIEF:
        return Rung.BLANK if history.strikes else Rung.BRIEF
    is_the_bulk = attempt.size > history.tokens * CHARACTERS_PER_TOKEN and not attempt.acted
    if is_the_bulk and rung in (Rung.NONE, Rung.ALONE):  # Compacting would lose more than it won.
        return Rung.ALONE if attempt.requests > 1 else Rung.BRIEF
    if ailment is Ailment.FULL and rung is Rung.NONE:
        return Rung.AGAIN
    if rung < Rung.CLEAN and (attempt.acted or rung is Rung.AGAIN):
        return Rung.CLEAN
    return Rung.SHORTEN if rung < Rung.SHORTEN else Rung.BRIEF
