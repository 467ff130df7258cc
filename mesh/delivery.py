"""A received message, and the checks that it has passed."""

import time
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mesh.errors import Invalid
from mesh.jetstream import Receipt
from mesh.leases import ACK, TERM, Lease, nak_after
from mesh.member import ResolvedMember
from mesh.message import Message, Sender, routed
from mesh.names import Address, Channel, Direct, Role, as_mentions, is_event_channel, is_principal
from mesh.subjects import Route, Space
from mesh.tasks import log
from mesh.transport import Packet
from mesh.wire import decode

Source = Literal["inbox", "anycast", "live", "history", "backstop"]

# The broker adds these when it serves a stored message, which a member can have sent anywhere.
REDIRECT_HEADERS = frozenset({"nats-stream", "nats-subject", "nats-sequence", "nats-time-stamp"})


@dataclass(frozen=True, eq=False, slots=True)
class Delivery:
    """The client renews a delivery until it is settled, and the first verdict is final.

    Settling never waits or raises. On live and history copies it does nothing.
    """

    message: Message
    sender: str
    """The sender's principal, as the subject proves it."""
    address: Address
    source: Source
    sequence: int | None = None
    """The message's place in the stream that it was read from. A live copy has none."""
    sent_at: float = field(default_factory=time.time)
    """When it was sent, in epoch seconds: by the broker's clock, or for a live copy by ours."""
    count: int = 1
    """How many times the broker has delivered it."""
    mentions_us: bool = False
    size: int = 0
    """The message's size on the wire, in bytes."""
    arrived_at: float = field(default_factory=time.monotonic)
    """When it reached us, by the monotonic clock."""
    _lease: Lease | None = field(default=None, repr=False)

    @property
    def lost(self) -> bool:
        """Whether an anycast's renewal came too late, so that another holder may have it."""
        return self._lease is not None and self._lease.lost

    def emptied(self) -> "Delivery":
        """Return a copy that settles the same delivery, and keeps none of its message in memory."""
        blank = Message.model_construct(id="", sender=Sender(id=self.sender), parts=())
        return replace(self, message=blank)

    async def ack(self) -> None:
        """Tell the broker that the message is dealt with."""
        self.settle(ACK)

    async def term(self) -> None:
        """Tell the broker that the message will never be dealt with."""
        self.settle(TERM)

    async def nak(self, delay: float | None = None) -> None:
        """Have the broker deliver the message again, after `delay` seconds."""
        self.settle(nak_after(delay))

    def release(self) -> None:
        """Stop renewing and settle nothing, as when a later copy has replaced this one."""
        if self._lease:
            self._lease.leases.release(self._lease)

    def settle(self, verdict: bytes) -> None:
        if self._lease:
            self._lease.leases.settle(self._lease, verdict)


class Rejected(Exception):
    """A packet fails a check. The text is the reason that is logged."""


@dataclass(frozen=True)
class DeliveryChecks:
    """The receive checks, which every message passes on its way to the caller."""

    space: Space
    identity: ResolvedMember

    def admit(
        self,
        packet: Packet,
        source: Source,
        receipt: Receipt | None = None,
        lease: Lease | None = None,
    ) -> Delivery | None:
        """Check a packet. Our own posts, events and what is malformed or forged give None."""
        try:
            route, message = self._check(packet, source)
        except Rejected as reason:
            sequence, size = receipt and receipt.sequence, len(packet.body)
            log.warning("mesh.rejected", reason=str(reason), source=source, seq=sequence, size=size)
            if lease:
                lease.leases.settle(lease, TERM)
            return None
        on_channel = isinstance(route.address, Channel)
        named = self.identity.member.name.lower() in as_mentions(message.mentions)
        delivery = Delivery(
            message=message,
            sender=route.sender,
            address=route.address,
            source=source,
            sequence=receipt.sequence if receipt else None,
            sent_at=receipt.stored_at if receipt else time.time(),
            count=receipt.count if receipt else 1,
            mentions_us=on_channel and named,
            size=len(packet.body),
            _lease=lease,
        )
        is_an_event = isinstance(route.address, Channel) and is_event_channel(route.address.name)
        if is_an_event or (on_channel and route.sender == self.identity.principal):
            delivery.settle(ACK)
            return None
        return delivery

    def _check(self, packet: Packet, source: Source) -> tuple[Route, Message]:
        from_a_consumer = source == "live" and Receipt.of(packet)
        if from_a_consumer or not REDIRECT_HEADERS.isdisjoint(packet.headers):
            raise Rejected("redirected")
        try:
            if source == "backstop":
                return _unwrap(packet)
            route = self._route(packet.subject, source)
            message = routed(decode(packet.body), route.address)
        except Invalid:
            raise Rejected("malformed-json") from None
        if message.sender.id != route.sender:
            raise Rejected("sender-mismatch")
        return route, message

    def _route(self, subject: str, source: Source) -> Route:
        try:
            route = self.space.route(subject)
        except Invalid:
            raise Rejected("malformed-subject") from None
        match source, route.address:
            case "inbox", Direct(self.identity.principal):
                return route
            case "anycast", Role(self.identity.member.role):
                return route
            case "live" | "history", Channel():
                return route
        raise Rejected("misdirected")


def _unwrap(packet: Packet) -> tuple[Route, Message]:
    """Read a backstop copy. Only the daemon can write one, and it checked the original's sender."""
    frame: dict[str, Any] = decode(packet.body)
    match packet.headers.get("cotal-delivery-frame"), frame:
        case "1", {"version": 1, "channel": str(name), "msg": dict(fields), **rest} if not rest:
            message = routed(fields, Channel(name))
            if fields.get("channel") == name and is_principal(message.sender.id):
                return Route(message.sender.id, message.address), message
    raise Rejected("malformed-frame")
