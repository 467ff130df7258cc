"""The two fields that a peer and our own clients add to Cotal's messages.

A peer puts a `ReplyMark` on each message that it sends, to say what the message is and which
requests it closes. A client may put `RequestOptions` on a message to a peer. Other Cotal programs
ignore both. The spellings here are on the wire, so they never change.
"""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError
from pydantic_core import from_json

from mesh import Message

MARK_FIELD = "x-codex"
OPTIONS_FIELD = "x-codex-wishes"
"""The field for `RequestOptions`. A peer that reads it also has this key in its card's `meta`."""
CHANNELS_FIELD = "x-codex-channels"
"""The key in a peer's `meta` for the patterns of the channels that it reads, split by commas."""

MAX_ATTACHMENTS = 10
MAX_ATTACHED = 20_000_000
"""Bytes in all the attachments of one message."""
ATTACHMENT_LIMIT = f"{MAX_ATTACHMENTS} attachments, of {MAX_ATTACHED // 10**6} MB in all"
MAX_PIECE = 192 * 1024
"""The most bytes of a file in one DM. It is small, since a reader pulls dozens at a time."""
MAX_SCHEMA = 100_000
"""The most characters in an output schema."""
CONVERSATION = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"

_Conversation = Annotated[str, Field(pattern=CONVERSATION)]
Outcome = Literal["completed", "failed", "cancelled", "refused"]
ReplyType = Literal["answer", "progress", "notice"]
StepKind = Literal["remark", "plan", "command", "exit", "file", "tool"]
Detail = Literal["summary", "live"]
"""How much a client wants to be told of a turn: its summary, or each step as well."""
FilesWanted = Literal["names", "content"]
"""What a client wants of the files that come with a reply."""


class Step(BaseModel, frozen=True, defer_build=True):
    """Something that the model has just done. A plan's text has a line for each of its items."""

    kind: StepKind
    text: str
    code: int | None = None
    """A command's exit status."""


class Summary(BaseModel, frozen=True, defer_build=True):
    """What a turn cost, and what it changed."""

    seconds: float = Field(allow_inf_nan=False)
    tokens: int
    files: tuple[str, ...] = ()
    more_files: int = 0
    """The number of changed files that there was no room to name."""


class Piece(BaseModel, frozen=True, defer_build=True):
    """A part of an upload, small enough for the broker. Its message is no request.

    A client's upload is one attachment. A peer's is all the files of one reply, end to end, and its
    id is that of the request.
    """

    upload: str
    start: int = Field(ge=0, le=MAX_ATTACHED)
    base64: str


def piece_size(room: int) -> int:
    """Return how many bytes a piece takes, in a message that has this much room when empty."""
    return min(MAX_PIECE, max(1, room // 4) * 3)


class ReplyFile(BaseModel, frozen=True, defer_build=True):
    """A file that comes with a reply. Its bytes go ahead by DM, to each asker who wants them."""

    path: str
    """What `/get` calls the file in its scope. A client never uses it as a path."""
    size: int = Field(ge=0, le=MAX_ATTACHED)
    sha256: str


class ReplyMark(BaseModel, frozen=True, defer_build=True):
    """The field on a peer's message that says what it is, and which requests it closes."""

    type: ReplyType | Literal["message"]
    """A `message` is one that the model sent with a tool. The rest are the peer's replies."""
    covers: tuple[str, ...] = ()
    outcome: Outcome | None = None
    """How the requests in `covers` ended. Only the message that closes them has it."""
    changed: bool | None = None
    """On an answer: whether its turn changed files in the scope's copy of the project."""
    origin: str | None = None
    """On a `message`: an opaque token for the scope that sent it."""
    conversation: _Conversation | None = None
    """The conversation that the requests named in their options."""
    steps: tuple[Step, ...] | None = None
    """On `progress`: the live steps, which take the place of the message's text."""
    summary: Summary | None = None
    approval: str | None = None
    """On a notice that asks an operator for approval: the code to give `/approve` or `/deny`."""
    branch: str | None = None
    """On the reply to `/commit`: the branch that has the work."""
    pull_request: str | None = None
    """On the reply to `/pr`: the address of the pull request."""
    nothing_to_commit: bool | None = None
    """On a refused `/commit` or `/pr`: whether the only reason is that there is no work."""
    files: Annotated[tuple[ReplyFile, ...], Field(max_length=MAX_ATTACHMENTS)] | None = None
    piece: Piece | None = None
    """On `progress`: bytes of the `files` that the closing reply will list."""

    @classmethod
    def of(cls, message: Message) -> Self | None:
        """Return the message's mark, or None if it has none that we can read."""
        try:
            return cls.model_validate((message.model_extra or {})[MARK_FIELD])
        except (KeyError, ValidationError):
            return None

    def as_extra(self) -> dict[str, Any]:
        return {MARK_FIELD: self.model_dump(exclude_unset=True, exclude_none=True)}


class Attachment(BaseModel, frozen=True, defer_build=True):
    """A file or image that belongs to a request. Its bytes are sent first, as `Piece`s."""

    kind: Literal["image", "file"]
    name: str
    upload: str
    """The id that its pieces carried."""
    size: int = Field(ge=0)


def _json_object(text: str) -> str:
    """Check that the text is a JSON object, as strictly as Codex would.

    Codex never answers a call that it cannot parse.
    """
    if not isinstance(value := from_json(text), dict):
        raise ValueError("not an object")
    json.dumps(value, allow_nan=False)
    return text


_Schema = Annotated[str, Field(max_length=MAX_SCHEMA), AfterValidator(_json_object)]


class RequestOptions(BaseModel, frozen=True, defer_build=True):
    """What our own clients can ask of a peer, beyond a message's text."""

    conversation: _Conversation | None = None
    interest: Detail | None = None
    output_schema: _Schema | None = None
    attachments: tuple[Attachment, ...] = ()
    piece: Piece | None = None
    files: FilesWanted | None = None
    received: tuple[str, ...] = ()
    """The requests whose files have come whole, so that the broker need not keep their pieces.

    A message with this is only a receipt, and no request.
    """

    @classmethod
    def of(cls, message: Message) -> Self | None:
        """Return the message's options, or None if they cannot be read and it must be refused."""
        try:
            return cls.model_validate((message.model_extra or {}).get(OPTIONS_FIELD, {}))
        except ValidationError:
            return None

    def as_extra(self) -> dict[str, Any]:
        return {OPTIONS_FIELD: self.model_dump(exclude_defaults=True)}


_IMAGE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)",
    re.DOTALL,
)


def image_type(content: bytes) -> str | None:
    """Return the content's media type, if it begins as an image that Codex can read."""
    match = _IMAGE.match(content)
    return f"image/{match.lastgroup}" if match else None


def over_the_limit(sizes: list[int]) -> str | None:
    """Return why attachments of these sizes are too much for one message, or None if they fit."""
    if len(sizes) <= MAX_ATTACHMENTS and sum(sizes) <= MAX_ATTACHED:
        return None
    return f"A message takes at most {ATTACHMENT_LIMIT}. Send fewer, or smaller ones."
