"""What both ends know: the mark on a peer's messages, a client's wishes, and the commands."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError
from pydantic_core import from_json

from mesh import Message

MARK_FIELD = "x-codex"
OPTIONS_FIELD = "x-codex-wishes"
"""A field of a message to a peer. It is in the `meta` of each peer's card that reads it, too."""

MAX_ATTACHMENTS = 10
MAX_ATTACHED = 20_000_000
"""Bytes in all the attachments of one message."""
MAX_SCHEMA = 100_000
"""Characters."""
CONVERSATION = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"

_Conversation = Annotated[str, Field(pattern=CONVERSATION)]
Outcome = Literal["completed", "failed", "cancelled", "refused"]
ReplyType = Literal["answer", "progress", "notice"]
StepKind = Literal["remark", "plan", "command", "exit", "file", "tool"]
Detail = Literal["summary", "live"]
"""What a client wants to know of the work: its summary, or each step as well."""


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
    """Those that there was no room to name."""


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
    conversation: _Conversation | None = None
    """The one that the requests named."""
    steps: tuple[Step, ...] | None = None
    """On `progress`, in place of text."""
    summary: Summary | None = None
    approval: str | None = None
    """On a notice that asks an operator for approval: the code to give `/approve` or `/deny`."""

    @classmethod
    def of(cls, message: Message) -> Self | None:
        """The message's mark. One that we cannot read is an unknown field like any other."""
        try:
            return cls.model_validate((message.model_extra or {})[MARK_FIELD])
        except (KeyError, ValidationError):
            return None

    def as_extra(self) -> dict[str, Any]:
        return {MARK_FIELD: self.model_dump(exclude_unset=True, exclude_none=True)}


class Attachment(BaseModel, frozen=True, defer_build=True):
    kind: Literal["image", "file"]
    name: str
    upload: str
    """The id that its pieces bore."""
    size: int = Field(ge=0)


class Piece(BaseModel, frozen=True, defer_build=True):
    """A part of an attachment, small enough for the broker. Its message is no request."""

    upload: str
    start: int = Field(ge=0, le=MAX_ATTACHED)
    base64: str


def _json_object(text: str) -> str:
    """By a parser as strict as that of Codex, which never answers a call that it cannot read."""
    if not isinstance(value := from_json(text), dict):
        raise ValueError("not an object")
    json.dumps(value, allow_nan=False)
    return text


_Schema = Annotated[str, Field(max_length=MAX_SCHEMA), AfterValidator(_json_object)]


class RequestOptions(BaseModel, frozen=True, defer_build=True):
    """What our own clients can ask of a peer beyond a message's text."""

    conversation: _Conversation | None = None
    interest: Detail | None = None
    output_schema: _Schema | None = None
    attachments: tuple[Attachment, ...] = ()
    piece: Piece | None = None

    @classmethod
    def of(cls, message: Message) -> Self | None:
        """None if it has some that we cannot read, and so must not pass over in silence."""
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
    """Its media type, if it begins as an image of a kind that Codex can read."""
    match = _IMAGE.match(content)
    return f"image/{match.lastgroup}" if match else None


def over_the_limit(sizes: list[int]) -> str | None:
    """Why attachments of these sizes are too much for one message, if they are."""
    if len(sizes) <= MAX_ATTACHMENTS and sum(sizes) <= MAX_ATTACHED:
        return None
    limit = f"{MAX_ATTACHMENTS} attachments, of {MAX_ATTACHED // 10**6} MB in all"
    return f"A message takes at most {limit}. Send fewer, or smaller ones."
