"""What both ends know: the mark on a peer's messages, and the slash commands."""

import re
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from mesh import Message

FIELD = "x-codex"

Outcome = Literal["completed", "failed", "cancelled", "refused"]
ReplyType = Literal["answer", "progress", "notice"]


class Mark(BaseModel, frozen=True, defer_build=True):
    """Says what a message of ours is, and which requests it closes."""

    type: ReplyType | Literal["message"]
    """A `message` is one that the model sent with a tool. The rest are the peer's replies."""
    covers: tuple[str, ...] = ()
    outcome: Outcome | None = None
    """Present only on the message that closes the requests in `covers`."""
    changed: bool | None = None
    """On an answer: its turn changed files in the scope's own copy of the project."""
    origin: str | None = None
    """On a `message`: an opaque token for the scope that sent it."""

    @classmethod
    def of(cls, message: Message) -> Self | None:
        """The message's mark. One that we cannot read is an unknown field like any other."""
        try:
            return cls.model_validate((message.model_extra or {})[FIELD])
        except (KeyError, ValidationError):
            return None

    def as_extra(self) -> dict[str, Any]:
        return {FIELD: self.model_dump(exclude_unset=True, exclude_none=True)}


class Command(StrEnum):
    CANCEL = "cancel"
    HELP = "help"
    STATUS = "status"
    APPROVE = "approve"
    DENY = "deny"
    NEW = "new"
    COMPACT = "compact"
    MODEL = "model"
    DIFF = "diff"
    COMMIT = "commit"
    SYNC = "sync"


_COMMAND = re.compile(
    r"/(cancel|stop|help|status|new|compact|sync)()"
    r"|/(model|approve|deny)(?:\s+(\S+))?"
    r"|/(diff)(?:\s+((?:--stat\s+)?(?:\S+|\"[^\"]+\")(?:\s+--stat)?))?"
    r"|/(commit)(?:\s+(.+))?",
    re.ASCII | re.DOTALL | re.IGNORECASE,
)


def parse_command(text: str, our_name: str) -> tuple[Command | None, str]:
    """The command that the whole text is, if it is one, and its argument."""
    text = re.sub(rf"^@{re.escape(our_name)}[:,]?\s*", "", text.strip(), flags=re.IGNORECASE)
    match = _COMMAND.fullmatch(text)
    if match is None:
        return None, ""
    word, *argument = filter(None, match.groups())
    return Command(word.lower().replace("stop", "cancel")), "".join(argument)
