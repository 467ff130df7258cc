"""Which inputs a turn read, and which answer belongs to which.

Codex accepting an input proves nothing: it may drop it unread. Only the input's own item in the
turn shows that it was read. A live turn and one recalled after a crash are read the same way.
"""

from dataclasses import dataclass, replace
from typing import Self

from connector_codex.app_server import AgentMessage, CommandRun, FileChange, Item, UserMessage


@dataclass(frozen=True)
class Exchange:
    """Inputs that the model read together, and its last word on them."""

    batches: tuple[str | None, ...] = ()
    answer: str | None = None


@dataclass(frozen=True)
class Transcript:
    finished: tuple[Exchange, ...] = ()
    """Exchanges that were answered before the next input was read."""
    current: Exchange = Exchange()
    unlabelled: bool = False
    """The provider did not say that the current answer is final, so it may be a preamble."""
    preamble: bool = False
    worked: bool = False

    def add(self, item: Item) -> Self:
        match item:
            case UserMessage(client_id) if self.current.answer and not self.preamble:
                finished = (*self.finished, self.current)
                return replace(self, finished=finished, current=Exchange((client_id,)))
            case UserMessage(client_id):
                return replace(self, current=Exchange((*self.current.batches, client_id)))
            case AgentMessage(text, "answer" | "unlabelled" as kind) if text.strip():
                current = replace(self.current, answer=text)
                return replace(self, current=current, unlabelled=kind != "answer", preamble=False)
            case AgentMessage():
                return self
            case _:
                worked = self.worked or isinstance(item, CommandRun | FileChange)
                return replace(self, preamble=self.unlabelled, worked=worked)

    def exchanges(self, *, completed: bool) -> tuple[Exchange, ...]:
        """The exchanges that are over, given how the turn ended."""
        return (*self.finished, self.current) if completed else self.finished

    def has_read(self, batch: str | None) -> bool:
        return any(batch in exchange.batches for exchange in (*self.finished, self.current))
