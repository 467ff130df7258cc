"""Which inputs a turn read, and which answer belongs to which.

Codex accepting an input proves nothing: it may drop it unread. Only the input's own item in the
turn shows that it was read. A live turn and one recalled after a crash are read the same way.

A model that is asked something in mid-turn answers in a remark and works on, and its final answer
need not repeat that. So the first remark after a steer is kept apart, as the reply to that steer.
"""

from dataclasses import dataclass, replace
from typing import Self

from connector_codex.app_server import (
    Action,
    AgentMessage,
    Item,
    ToolUse,
    UserMessage,
)


@dataclass(frozen=True)
class SteerReply:
    """The model's first remark after it read these inputs in mid-turn."""

    batches: tuple[str | None, ...]
    text: str


@dataclass(frozen=True)
class Exchange:
    """Inputs that the model read together, and what it said of them."""

    batches: tuple[str | None, ...] = ()
    parts: tuple[str, ...] = ()
    """The messages that the provider has marked as the answer, or as a part of it."""
    unlabelled: tuple[str, ...] = ()
    """Unmarked messages since the model last acted. If it acts again, they were a preamble."""
    remarks: tuple[str, ...] = ()
    is_final: bool = False
    steers: tuple[str | None, ...] = ()
    """Inputs that came in mid-turn, and that no remark has followed yet."""
    replies: tuple[SteerReply, ...] = ()

    @property
    def is_answered(self) -> bool:
        return self.is_final or bool(self.unlabelled)

    @property
    def words(self) -> tuple[str, ...]:
        """The model's answer, without the repeats from Codex retrying a broken stream."""
        return tuple(dict.fromkeys(self.parts + self.unlabelled or self.remarks))

    def add(self, message: AgentMessage) -> Self:
        match message.kind:
            case "answer" | "partial":
                parts = (*self.parts, *self.unlabelled, message.text)
                return replace(self, parts=parts, unlabelled=(), is_final=message.kind == "answer")
            case "unlabelled":
                return replace(self, unlabelled=(*self.unlabelled, message.text))
            case "question":
                return replace(self, remarks=(*self.remarks, message.text))
        return self.remark(message.text)

    def remark(self, *texts: str) -> Self:
        if texts and self.steers:
            reply = SteerReply(self.steers, "\n\n".join(texts))
            self = replace(self, steers=(), replies=(*self.replies, reply))
        return replace(self, remarks=self.remarks + texts)


@dataclass(frozen=True)
class TurnTranscript:
    """A turn's items so far, grouped into exchanges."""

    finished: tuple[Exchange, ...] = ()
    """Exchanges that were answered before the next input was read."""
    current: Exchange = Exchange()
    acted: bool = False
    worked: bool = False
    """Whether the model did more than write to teammates or look at an image."""
    saw_an_image: bool = False

    def add(self, item: Item) -> Self:
        current = self.current
        match item:
            case UserMessage(client_id):
                self = replace(self, saw_an_image=self.saw_an_image or item.has_images)
                if current.is_answered:
                    self, current = replace(self, finished=(*self.finished, current)), Exchange()
                if self.finished or current.batches:
                    current = replace(current, steers=(*current.steers, client_id))
                return replace(
                    self, current=replace(current, batches=(*current.batches, client_id))
                )
            case AgentMessage(text):
                return replace(self, current=current.add(item)) if text.strip() else self
            case ToolUse("image"):
                self = replace(self, acted=True, saw_an_image=True)
            case ToolUse("ours"):
                self = replace(self, acted=True)
            case Action():
                self = replace(self, acted=True, worked=True)
        return replace(self, current=replace(current, unlabelled=()).remark(*current.unlabelled))

    def exchanges(self, *, completed: bool) -> tuple[Exchange, ...]:
        """Return the exchanges that are over, given how the turn ended."""
        return (*self.finished, self.current) if completed else self.finished

    def has_read(self, batch: str | None) -> bool:
        return any(batch in exchange.batches for exchange in (*self.finished, self.current))
