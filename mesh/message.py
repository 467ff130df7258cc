"""The envelope. Its routing field and sender are claims; `Delivery` has the proven ones."""

import hashlib
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from mesh.errors import Invalid
from mesh.names import Address, Channel, Direct, Role
from mesh.wire import WireModel

ROUTING_FIELDS = ("channel", "to", "toService")


class Sender(WireModel):
    id: str
    name: str = ""
    role: str | None = None


class Part(WireModel):
    """Text, data, an artifact's description, or an extension, of which only the kind is kept."""

    kind: str
    text: str | None = None
    data: Any = None
    name: str | None = None
    media_type: str | None = None
    digest: str | None = None
    size: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _ignore_extensions(cls, part: Any) -> Any:
        # An extension may give these field names any meaning that it likes.
        if isinstance(part, dict) and part.get("kind") not in ("text", "data", "artifact"):
            return {"kind": part.get("kind")}
        return part

    def _writes(self, field: str, value: object) -> bool:
        return value is not None or field == self.kind == "data"


class Message(WireModel, extra="allow"):
    id: str
    ts: int | float = 0
    """When it was written, in epoch milliseconds by the sender's clock."""
    space: str = ""
    sender: Sender = Field(alias="from")
    channel: str | None = None
    to: str | None = None
    to_service: str | None = None
    parts: tuple[Part, ...]
    mentions: Annotated[tuple[str, ...], BeforeValidator(lambda names: names or ())] = ()
    reply_to: str | None = None
    context_id: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.kind == "text" and part.text)

    @property
    def address(self) -> Address:
        match self.channel, self.to, self.to_service:
            case str(name), None, None:
                return Channel(name)
            case None, str(principal), None:
                return Direct(principal)
            case None, None, str(role):
                return Role(role)
        raise Invalid("A message needs exactly one of `channel`, `to` and `toService`.")

    def _writes(self, field: str, value: object) -> bool:
        return bool(value) if field == "mentions" else value is not None


def routed(fields: dict[str, Any], address: Address) -> Message:
    """The message made of `fields`, with `address` in place of whatever routing they claim."""
    match address:
        case Channel(name):
            routing = {"channel": name}
        case Direct(principal):
            routing = {"to": principal}
        case Role(name):
            routing = {"toService": name}
    # Pydantic refuses a key with a lone surrogate, and no field that we could use has such a name.
    kept = {key: value for key, value in fields.items() if key.isascii()}
    return Message.from_wire(kept | dict.fromkeys(ROUTING_FIELDS) | routing)


def headers_for(message: Message) -> dict[str, str]:
    """The id by which the broker drops a resend. One that no header can carry goes as its hash."""
    if not message.id:
        return {}
    if re.fullmatch(r"[!-~]{1,256}", message.id):
        return {"Nats-Msg-Id": message.id}
    return {"Nats-Msg-Id": hashlib.sha256(message.id.encode(errors="surrogatepass")).hexdigest()}
