"""A request together with what has been tried for it."""

from dataclasses import dataclass
from enum import Enum, auto

from connector_codex.host.request import Asker, Request

MAX_TEXT = 1_000_000
"""Characters of messages in one input. Codex takes 1,048,576, framing and context included."""


class Past(Enum):
    """What became of the last attempt."""

    NONE = auto()
    """There was none, or Codex never read it."""
    UNKNOWN = auto()
    """Codex or the peer died. The turn may have completed, so ask before running it again."""
    CUT = auto()
    FAILED = auto()
    HELD = auto()
    """It is in the thread's history, but the account stopped the model from answering."""


@dataclass(frozen=True)
class Job:
    request: Request
    batch: str | None = None
    """The id of the input that last carried it to Codex."""
    past: Past = Past.NONE
    failures: int = 0
    deaths: int = 0
    told: bool = False
    """Whether its sender knows that it waits for the account."""


Jobs = tuple[Job, ...]


def askers_of(jobs: Jobs) -> list[Asker]:
    return [job.request.asker for job in jobs]
