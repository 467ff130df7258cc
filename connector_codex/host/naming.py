"""Names derived from messages: request keys, scopes, and the tokens that stand for them."""

import hashlib
import hmac
import json
import re
from dataclasses import dataclass, field

from mesh import Channel, Delivery

_ORIGIN = re.compile(r"([0-9])-[0-9a-f]{32}")


def digest(*values: object) -> str:
    """A short, safe name for any text that a sender chose."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def scope_of(delivery: Delivery, origin: str | None = None) -> str:
    """The conversation that a message belongs to. An origin only subdivides its sender's own."""
    if isinstance(delivery.address, Channel):
        return f"channel:{delivery.address.name}"
    if origin is None:
        return f"dm:{delivery.sender}"
    token = origin if _ORIGIN.fullmatch(origin) else f"1-{digest(origin)}"
    return f"dm:{delivery.sender}#{token}"


def parent_of(scope: str) -> str:
    """The scope without its origin: limits count here, since a sender can make origins up."""
    return scope.partition("#")[0]


def hops_of(scope: str) -> int:
    """How many models passed a request along before it opened this scope."""
    return int(scope.partition("#")[2][:1] or 0)


def slug_of(scope: str) -> str:
    """The scope as a folder or branch name."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', scope)[:48].strip('-')}-{digest(scope)[:16]}"


def key_of(delivery: Delivery) -> str:
    """What every copy of a message has in common, and no other sender's message can have."""
    message = delivery.message
    if message.id:
        return digest(scope_of(delivery), delivery.sender, message.id)
    # A live channel copy has no sequence, so there the text has to tell posts apart.
    place = message.text if isinstance(delivery.address, Channel) else delivery.sequence
    return digest(scope_of(delivery), delivery.sender, message.ts, place)


@dataclass(frozen=True)
class Signer:
    """Derives names that repeat after a restart, but that nobody else can work out first."""

    secret: str = field(repr=False)

    def sign(self, *values: object) -> str:
        return hmac.digest(self.secret.encode(), digest(*values).encode(), "sha256").hex()[:32]

    def origin(self, scope: str) -> str:
        return f"{hops_of(scope) + 1}-{self.sign('origin', scope)}"
