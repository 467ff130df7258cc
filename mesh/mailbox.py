"""The consumers that are ours alone: the DM inbox, and the backstop for channel posts."""

import base64
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from mesh.connection import Connection
from mesh.delivery import Delivery, DeliveryChecks
from mesh.durable import Durable
from mesh.errors import Denied, NotFound
from mesh.jetstream import Json, call, from_sequence, from_time, moment, nanoseconds
from mesh.layout import stream_info
from mesh.leases import NAK, send_acks
from mesh.session import BrokerSession
from mesh.tasks import Signal, repeat, retry_until_done
from mesh.transport import Packet

BATCH = 32
RECLAIM_SPAN = 20_000
"""How far back to reclaim, in messages to anyone. Older ones return after `ack_wait`."""


class Mailbox(Durable):
    def __init__(
        self, connection: Connection, checks: DeliveryChecks, stream: str, kind: str
    ) -> None:
        super().__init__(connection, checks, stream, checks.identity.consumer(kind))
        self.changed = Signal()
        self._waiting: deque[Delivery] = deque()
        self._pumping = False
        self._last_seen = 0
        self._redelivering = False

    def open(self, start_soon: Callable[..., object]) -> None:
        """Start reading, unless that has begun."""
        if not self._pumping:
            self._pumping = True
            start_soon(repeat, f"mesh.{self.source}_stalled", self._refill)

    def take(self) -> Delivery | None:
        if not self._waiting:
            return None
        self.changed.fire()
        return self._waiting.popleft()

    async def reclaim(self) -> None:
        async def attempt() -> None:
            session = await self._session()
            await self._reclaim(session, await self._info(session))

        await retry_until_done(f"mesh.{self.source}_stalled", attempt)

    async def hand_back(self, session: BrokerSession) -> None:
        await super().hand_back(session)
        if self._pumping:  # A delayed nak may fall due after we have left.
            await self._clear_abandoned_pulls(session)

    async def _refill(self) -> None:
        while self._waiting:
            await self.changed.wait()
        # A redelivery that overflows a pull loses its place, and on 2.9 waits another `ack_wait`.
        await self._session()  # Binding may reclaim, and so set `_redelivering`.
        await self._fetch(1 if self._redelivering else BATCH, self._deliver)

    def _deliver(self, delivery: Delivery) -> None:
        self._last_seen = max(self._last_seen, delivery.sequence or 0)
        self._redelivering = delivery.count > 1
        self._waiting.append(delivery)
        self.changed.fire()

    async def _resume(self, session: BrokerSession, info: Json) -> None:
        start = info["config"].get("opt_start_seq", 1)
        self._last_seen = max(info["ack_floor"]["stream_seq"], start - 1, self._last_seen)
        if self._pumping:
            await self._reclaim(session, info)

    async def _reclaim(self, session: BrokerSession, info: Json) -> None:
        """Have the broker resend now what it thinks we hold and we do not.

        It does not say which those are, but it ignores a nak for any other sequence.
        """
        ours = self._leases.sequences
        if not info["num_ack_pending"]:
            return
        self._redelivering = True
        last, delivery = info["delivered"]["stream_seq"], info["delivered"]["consumer_seq"]
        first = max(info["ack_floor"]["stream_seq"], last - RECLAIM_SPAN) + 1
        naks = [
            (f"$JS.ACK.{self._stream}.{self._name}.1.{sequence}.{delivery}.0.0", NAK)
            for sequence in range(first, last + 1)
            if sequence not in ours
        ]
        await send_acks(session, naks)

    def _note_replaced(self) -> None:
        super()._note_replaced()
        self._last_seen = 0


class DirectInbox(Mailbox):
    source = "inbox"

    def __init__(self, connection: Connection, checks: DeliveryChecks) -> None:
        super().__init__(connection, checks, connection.space.dm_stream, "dm")

    def __aiter__(self) -> "DirectInbox":
        return self

    async def __anext__(self) -> Delivery:
        while (delivery := self.take()) is None:
            await self.changed.wait()
        return delivery

    async def reread(self, sequence: int) -> Delivery | None:
        """Fetch a stored DM by its number. Settling the delivery does nothing."""
        # A gateway allows only a search among our own, which may find a later one.
        query = {"seq": sequence, "next_by_subj": self._subjects}

        async def fetch() -> Json:
            session = await self._session()
            try:
                return await call(session, f"STREAM.MSG.GET.{self._stream}", query)
            except (NotFound, Denied):
                return {}

        stored = (await retry_until_done("mesh.inbox_stalled", fetch)).get("message")
        if not stored or stored["seq"] != sequence:
            return None
        packet = Packet(stored["subject"], "", base64.b64decode(stored.get("data", "")), {}, "")
        if delivery := self._checks.admit(packet, self.source):
            return replace(delivery, sequence=sequence, sent_at=moment(stored["time"]).timestamp())
        return None

    @property
    def _subjects(self) -> str:
        return f"{self._checks.space.prefix}.inst.{self._checks.identity.principal}.>"

    async def _config(self, session: BrokerSession) -> Json:
        identity = self._checks.identity
        config: Json = {"filter_subject": self._subjects}
        stream = await stream_info(self._connection, session, self._stream)
        if identity.member.inbox_since and not self._last_seen:
            config |= from_time(identity.member.inbox_since)
        elif (start := self._start(stream)) > 1:
            config |= from_sequence(start)
        if expiry := identity.member.inbox_expiry:
            config["inactive_threshold"] = nanoseconds(expiry)
        return config

    def _start(self, stream: Json) -> int:
        """Choose the first sequence: now for a first inbox, or else where the lost one left off."""
        if self._created is None:
            return int(stream["state"]["last_seq"]) + 1
        if moment(stream["created"]) > self._created:
            return 1
        return min(self._leases.unfinished, default=self._last_seen + 1)


class Backstop(Mailbox):
    source = "backstop"

    def __init__(self, connection: Connection, checks: DeliveryChecks) -> None:
        super().__init__(connection, checks, connection.space.backstop_stream, "dlv")
