"""The records of the host: a message, its scope, its route, and the reply that it is owed.

The journal stores these records as JSON, field by field, so a change here is a change of its format
and needs a migration.
"""

import hashlib
import hmac
import json
import re
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer

from connector_codex import commands
from connector_codex.protocol import Detail, FilesWanted, Outcome, ReplyType, Summary

MAX_TEXT = 1_000_000
"""The most characters of messages in one input. Codex takes 1,048,576, with all framing."""

OPERATOR = "operator"
"""The principal of whoever writes through the control socket. Those of the mesh have a dot."""

_LINE_BREAKS = "\r\n\v\f\x1c\x1d\x1e\x85\u2028\u2029"


def digest(*values: object) -> str:
    """Return a short, safe name for any values, such as text that a sender chose."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def framed_size(text: str) -> int:
    """Return how many characters the text takes in the model's input, where lines are indented."""
    return len(text) + 2 * sum(map(text.count, _LINE_BREAKS))


def well_formed(text: str) -> str:
    """Return the text without lone surrogates, which JSON can carry but UTF-8 cannot."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class ScopeId:
    """The name of one conversation. Keys, reply ids, folders and branches derive from its text."""

    kind: Literal["dm", "channel", "seat", "pull"]
    name: str
    """The principal, the channel, the lifecycle uid of the seat's spawn, or `OWNER/REPO/NUMBER`."""
    origin: str | None = None
    """A subdivision of the scope: a conversation's name, or in DMs another peer's scope."""

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, _, rest = text.partition(":")
        if kind == "seat":
            return cls("seat", rest)
        if kind == "pull":
            return cls("pull", rest)
        name, _, origin = rest.partition("#")
        return cls("channel" if kind == "channel" else "dm", name, origin or None)

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}{f'#{self.origin}' if self.origin else ''}"

    @property
    def parent(self) -> "ScopeId":
        """The scope without its origin. Limits count here, since a sender can make origins up."""
        return ScopeId(self.kind, self.name)

    @property
    def is_on_the_mesh(self) -> bool:
        """Whether its people are the mesh's. If not, its model gets no `cotal_*` tools."""
        return self.kind != "pull"

    @property
    def slug(self) -> str:
        """A name for the scope that is safe for a folder, and that no other scope has."""
        return (
            f"{re.sub(r'[^A-Za-z0-9]+', '-', str(self))[:48].strip('-')}-{digest(str(self))[:16]}"
        )


class StoredValue(BaseModel, frozen=True, defer_build=True):
    """The base of the records that the journal stores."""

    def but(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return self.model_copy(update=changes)

    def to_json(self) -> str:
        """Serialise with `json`, since pydantic refuses the lone surrogates that an id may hold."""
        return json.dumps(self.model_dump())

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.model_validate(json.loads(text))


class Text(StoredValue, frozen=True):
    kind: Literal["text"] = "text"
    text: str


class Data(StoredValue, frozen=True):
    """A data or artifact part, as its JSON."""

    kind: Literal["data"] = "data"
    text: str


class StoredModelInput(StoredValue, frozen=True):
    """A whole entry of the model's input. Format 1 kept no more of a message than that."""

    kind: Literal["framed"] = "framed"
    text: str


class Attached(StoredValue, frozen=True):
    """The base of the parts whose bytes are among the journal's uploads."""

    name: str
    """What the sender called the file. It is never used as a path."""
    upload: str
    """A digest of the sender and their id for it."""
    size: int


class AttachedImage(Attached, frozen=True):
    kind: Literal["image"] = "image"


class AttachedFile(Attached, frozen=True):
    kind: Literal["file"] = "file"


class Schema(StoredValue, frozen=True):
    """A JSON Schema that the answer must conform to."""

    kind: Literal["schema"] = "schema"
    source: str


Part = Annotated[
    Text | Data | StoredModelInput | AttachedImage | AttachedFile | Schema,
    Field(discriminator="kind"),
]


class Author(StoredValue, frozen=True):
    """Who wrote a message. Only the principal comes from the broker."""

    principal: str
    name: str
    """The name that the sender claims. The role is only a claim too."""
    role: str | None = None
    is_agent: bool = False

    @property
    def has_own_budget(self) -> bool:
        """Whether the daily limit for each sender applies. The operator has only the peer's."""
        return self.principal != OPERATOR

    @property
    def payer(self) -> str:
        """Whose budget the sender spends: its owner's, unless that is the shared `local`."""
        owner = self.principal.partition(".")[0]
        return self.principal if owner == "local" else owner


RouteKind = Literal["message", "seat", "console", "pull"]


class ReplyRoute(StoredValue, frozen=True):
    """The way that a request came, and so the way that its replies leave.

    `outbound/routes` has a sender for each kind. All else that differs between the kinds is
    declared here, so that other code asks what a route allows and not which it is.
    """

    obeys_allow_list: ClassVar[bool] = True
    """False if the caller was checked before the request was made."""
    limits_attachments: ClassVar[bool] = True
    """False if attachments were limited before the request was made."""
    takes_follow_ups: ClassVar[bool] = True
    """Whether the sender can write while their turn runs, and so can be asked a question."""
    has_private_turns: ClassVar[bool] = False
    """Whether a turn that the request starts is closed to requests that came by other routes."""
    announced_as: ClassVar[str | None] = None
    """What to call the sender, if the scope's own people are to be told that they stepped in."""
    carries_files: ClassVar[bool] = False
    """Whether files can go with a reply, to a client that takes them."""

    @property
    def shared_place(self) -> str | None:
        """Where all who ask there read one reply together. If None, each sender gets their own."""
        return None

    @abstractmethod
    def heading(self, who: str, *, mentions_us: bool) -> str | None:
        """Return the words that tell the model who wrote a message and where, if it needs any."""


class ByMessage(ReplyRoute, frozen=True):
    """The route of a mesh message. Its reply goes on its channel if it has one, and else by DM."""

    carries_files = True

    kind: Literal["message"] = "message"
    id: str
    context_id: str | None = None
    channel: str | None = None
    role: str | None = None
    """For an anycast, the role from whose queue it came."""

    @property
    def shared_place(self) -> str | None:
        return self.channel

    def heading(self, who: str, *, mentions_us: bool) -> str | None:
        if self.channel:
            return f"#{self.channel} @you {who}" if mentions_us else f"#{self.channel} {who}"
        return f"@{self.role} from {who}" if self.role else f"DM from {who}"


class _WithoutMessage(ReplyRoute, frozen=True):
    context_id: ClassVar[None] = None
    channel: ClassVar[None] = None
    role: ClassVar[None] = None


class ByEditor(_WithoutMessage, frozen=True):
    """The route of an editor's turn or the launcher's prompt, whose reply is public."""

    obeys_allow_list = False
    limits_attachments = False
    takes_follow_ups = False

    kind: Literal["seat"] = "seat"
    id: str
    """The name of the seat's scope."""

    def heading(self, who: str, *, mentions_us: bool) -> str | None:
        return None  # The seat has only one sender.


class ByConsole(_WithoutMessage, frozen=True):
    """The route of what the operator sends through the control socket, by `attach` or `cancel`."""

    obeys_allow_list = False
    has_private_turns = True
    announced_as = "The operator"
    id: ClassVar[str] = ""

    kind: Literal["console"] = "console"

    def heading(self, who: str, *, mentions_us: bool) -> str | None:
        return "this peer's operator, at its terminal"


class ByPullRequest(_WithoutMessage, frozen=True):
    """The route of a review, a mention or a failed check on one of our pull requests."""

    obeys_allow_list = False
    takes_follow_ups = False
    id: ClassVar[str] = ""

    kind: Literal["pull"] = "pull"
    repository: str
    number: int
    is_a_check: bool = False
    """Whether a failed check made the request. Its sender is then whoever sent `/pr`."""

    @property
    def shared_place(self) -> str | None:
        return f"{self.repository}/{self.number}"

    def heading(self, who: str, *, mentions_us: bool) -> str | None:
        return f"pull request #{self.number}, {'its checks' if self.is_a_check else who}"


class ReplyAddress(StoredValue, frozen=True):
    """All that a reply needs to know of a request."""

    key: str
    """An id that every copy of the message shares, and that no other sender's message can have."""
    sender: Author
    route: Annotated[ByMessage | ByEditor | ByConsole | ByPullRequest, Field(discriminator="kind")]
    conversation: str | None = None
    interest: Detail | None = None
    files: FilesWanted | None = None

    @property
    def is_anycast(self) -> bool:
        return self.route.role is not None


class Incoming(StoredValue, frozen=True):
    """A message, whether or not it asks anything of us."""

    version: Literal[2] = 2
    asker: ReplyAddress
    parts: tuple[Part, ...]
    mentions_us: bool = False
    sent_at: float | None
    """When the broker stored the message. A channel post that we hear live has no date."""

    @property
    def key(self) -> str:
        return self.asker.key

    @property
    def text(self) -> str:
        words = (
            part.text for part in self.parts if isinstance(part, Text | Data | StoredModelInput)
        )
        return "\n".join(filter(None, words))

    @property
    def attachments(self) -> tuple[AttachedImage | AttachedFile, ...]:
        return tuple(part for part in self.parts if isinstance(part, AttachedImage | AttachedFile))


_CommandByName = Annotated[
    type[commands.AnyCommand],
    BeforeValidator(lambda value: commands.BY_NAME.get(value, value)),
    PlainSerializer(lambda command: command.name),
]


class Request(Incoming, frozen=True):
    """A message that is directed at us, and is owed one outcome.

    A slash command's only part is its argument.
    """

    scope: ScopeId
    command: _CommandByName | None = None
    hops: int = 0
    """How many models have passed the request along."""
    size: int = 0
    """An upper bound on the characters that the request takes in the model's input."""
    received_at: float
    """When the request came, by our own clock."""
    has_schema: bool = False
    """Whether it has an output schema. That binds a whole turn, so it needs one to itself."""
    flaw: str | None = Field(default=None, exclude=True)
    """Why the request must be refused, if that is plain from the message alone."""

    @property
    def immediate(self) -> bool:
        """Whether this is a command about the work in hand, which cannot wait behind that work."""
        return self.command is not None and issubclass(self.command, commands.Immediate)

    def parsed_command(self) -> commands.AnyCommand | None:
        """Return the command with its arguments, or None for a message. Raises `UsageError`."""
        return commands.parse_command(self.command, self.text) if self.command else None

    @property
    def usage_error(self) -> str | None:
        """What to tell the sender, if this is a command whose argument does not parse."""
        try:
            self.parsed_command()
        except commands.UsageError as error:
            return str(error)
        return None

    @property
    def spares_others(self) -> bool:
        """Whether this is a `/cancel mine`, in a scope that others share."""
        if self.command is not commands.Cancel or self.scope.kind != "channel":
            return False
        return commands.Cancel.parse(self.text).only_mine


class ApprovalCode(StoredValue, frozen=True):
    """A part that marks its reply as a request for an operator's approval."""

    kind: Literal["approval"] = "approval"
    code: str


class BranchName(StoredValue, frozen=True):
    """A part that names the branch on which `/commit` has put the work."""

    kind: Literal["branch"] = "branch"
    name: str


class PullRequestLink(StoredValue, frozen=True):
    """A part that gives the address of the pull request that `/pr` has opened."""

    kind: Literal["pull_request"] = "pull_request"
    url: str


class NothingToCommit(StoredValue, frozen=True):
    """A part that says that `/commit` or `/pr` was refused only because there is no work."""

    kind: Literal["nothing_to_commit"] = "nothing_to_commit"


class EnclosedFile(StoredValue, frozen=True):
    """A part that names a file. The journal has its bytes if an asker wants them."""

    kind: Literal["file"] = "file"
    path: str
    size: int
    sha256: str


@dataclass(frozen=True)
class FileContent:
    """A file on its way into the outbox, where it becomes an `EnclosedFile`."""

    path: str
    content: bytes = field(repr=False)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def as_part(self) -> EnclosedFile:
        return EnclosedFile(path=well_formed(self.path), size=len(self.content), sha256=self.sha256)


Enclosure = FileContent | BranchName | PullRequestLink | NothingToCommit
"""What a reply can have besides its text."""

ReplyPart = Annotated[
    Text | ApprovalCode | BranchName | PullRequestLink | NothingToCommit | EnclosedFile,
    Field(discriminator="kind"),
]


class Reply(StoredValue, frozen=True):
    """An answer, a notice or a progress note, as it waits in the outbox."""

    version: Literal[3] = 3
    to: str
    """The principal to write to. It is ignored if the reply goes on a channel."""
    askers: tuple[ReplyAddress, ...] = ()
    """The requests that it covers, all of one scope. The last is the one that it replies to."""
    type: ReplyType
    parts: tuple[ReplyPart, ...]
    outcome: Outcome | None = None
    changed_files: bool = False
    summary: Summary | None = None
    lasts: bool = False
    """Whether a progress note has words that the model addressed to people, so never goes stale."""
    nonce: str = ""
    """Makes the id of a reply that closes nothing. One that closes is named after its requests."""

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def approval_code(self) -> str | None:
        return next((part.code for part in self.parts if isinstance(part, ApprovalCode)), None)

    @property
    def branch(self) -> str | None:
        return next((part.name for part in self.parts if isinstance(part, BranchName)), None)

    @property
    def pull_request(self) -> str | None:
        return next((part.url for part in self.parts if isinstance(part, PullRequestLink)), None)

    @property
    def nothing_to_commit(self) -> bool:
        return any(isinstance(part, NothingToCommit) for part in self.parts)

    @property
    def files(self) -> tuple[EnclosedFile, ...]:
        return tuple(part for part in self.parts if isinstance(part, EnclosedFile))

    @property
    def route_kind(self) -> RouteKind:
        return self.askers[-1].route.kind if self.askers else "message"

    @property
    def closes(self) -> list[str]:
        return [asker.key for asker in self.askers] if self.outcome else []

    @property
    def channel(self) -> str | None:
        return self.askers[-1].route.channel if self.askers else None

    def about(self, askers: tuple[ReplyAddress, ...]) -> Self:
        return self.but(askers=askers, to=askers[-1].sender.principal)


@dataclass(frozen=True)
class IdSigner:
    """Derives names that repeat after a restart, but that nobody else can work out first."""

    secret: str = field(repr=False)

    def sign(self, *values: object) -> str:
        return hmac.digest(self.secret.encode(), digest(*values).encode(), "sha256").hex()[:32]

    def origin(self, scope: ScopeId, hops: int) -> str:
        return f"{hops + 1}-{self.sign('origin', str(scope))}"
