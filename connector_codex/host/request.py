"""A directed message that we owe one outcome, and the commands that it may be."""

import re
from dataclasses import dataclass
from enum import StrEnum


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


_IMMEDIATE = {Command.CANCEL, Command.HELP, Command.STATUS, Command.APPROVE, Command.DENY}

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


@dataclass(frozen=True, kw_only=True)
class Asker:
    """All that a reply needs to know of a request."""

    key: str
    id: str
    principal: str
    name: str
    channel: str | None = None
    context_id: str | None = None
    is_agent: bool = False
    anycast: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    scope: str
    asker: Asker
    text: str
    """The message as framed for the model; for a command, its argument."""
    command: Command | None = None
    sent_at: float
    live: bool = False
    """A channel post as it happens: newer than all that we have, but dated by our own clock."""

    @property
    def key(self) -> str:
        return self.asker.key

    @property
    def immediate(self) -> bool:
        """Whether it is about the work in hand, and so cannot wait its turn behind that work."""
        return self.command in _IMMEDIATE

    def came_before(self, cancel: "Request") -> bool:
        return cancel.live or self.sent_at <= cancel.sent_at
