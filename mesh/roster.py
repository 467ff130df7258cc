"""Who is on the mesh, kept current by watching the presence bucket."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import anyio

from mesh import jetstream
from mesh.connection import Connection
from mesh.delivery import Delivery
from mesh.errors import Invalid
from mesh.jetstream import Receipt, moment, nanoseconds
from mesh.layout import PRESENCE_TTL, stream_info
from mesh.names import is_principal
from mesh.presence import HEARTBEAT, Presence
from mesh.session import BrokerSession
from mesh.tasks import Signal, repeat
from mesh.transport import Packet

SILENCE = 2 * HEARTBEAT
"""A watch that says nothing for this long, not even that it is idle, is gone."""


class RosterEntry(NamedTuple):
    presence: Presence
    expires: float


class Roster:
    """Who is on the mesh.

    A member is listed while its last record is fresh, even an `offline` one.
    """

    def __init__(self, broker_time: Callable[[], float] = time.time) -> None:
        self._now = broker_time
        self._entries: dict[str, RosterEntry] = {}
        self._changed = Signal()

    def peers(self) -> list[Presence]:
        """Everyone, ourselves included, by name."""
        self._forget_expired()
        peers = (entry.presence for entry in self._entries.values())
        return sorted(peers, key=lambda peer: (peer.card.name.lower(), peer.card.id))

    def get(self, principal: str) -> Presence | None:
        entry = self._entries.get(principal)
        return entry.presence if entry and entry.expires > self._now() else None

    def kind_of(self, principal: str) -> str | None:
        presence = self.get(principal)
        return presence.card.kind if presence else None

    async def refresh(self) -> None:
        """Bring the roster up to date, or raise `Unavailable`. A watched roster always is."""

    async def look_up(self, delivery: Delivery) -> None:
        """Bring `kind_of` up to date for the sender. In a watched roster it always is."""

    def resolve(self, target: str) -> str:
        """The principal meant by a display name. A principal stands for itself, present or not."""
        if is_principal(target):
            return target
        named = [peer for peer in self.peers() if peer.card.name.lower() == target.strip().lower()]
        found = [peer.card.id for peer in named if peer.status != "offline"]
        match found or [peer.card.id for peer in named]:
            case [principal]:
                return principal
            case []:
                raise Invalid(f"Nobody named {target!r} is on the mesh. Check the roster.")
            case several:
                raise Invalid(f"Several are named {target!r}. Use one of: {', '.join(several)}.")

    async def changed(self) -> None:
        """Return when someone has come, gone or changed. A mere heartbeat is no change."""
        before = self._snapshot()
        while self._snapshot() == before:
            expiries = (entry.expires - self._now() for entry in self._entries.values())
            await self._changed.wait(min(expiries, default=None))

    def note(self, key: str, record: bytes, stored_at: float) -> None:
        """Take in a bucket entry. One that is deleted, malformed or another's means absence."""
        before = self.get(key)
        self._entries.pop(key, None)
        with suppress(Invalid):
            presence = Presence.from_json(record)
            if presence.card.id == key and is_principal(key):
                # Not by the record's own date, which is only as good as its writer's clock.
                self._entries[key] = RosterEntry(presence, stored_at + PRESENCE_TTL)
        if _undated(before) != _undated(self.get(key)):
            self._forget_expired()
            self._changed.fire()

    def _snapshot(self) -> list[object]:
        return [_undated(peer) for peer in self.peers()]

    def _forget_expired(self) -> None:
        now = self._now()
        self._entries = {key: s for key, s in self._entries.items() if s.expires > now}


def _undated(peer: Presence | None) -> object:
    return peer and (peer.card, peer.status, peer.activity, peer.condition)


class RosterWatch:
    """A push consumer that feeds a roster. We may not delete one, so each expires by itself.

    It sets the broker's clock too: by the consumer's date, and then by each new record's.
    """

    def __init__(self, connection: Connection, roster: Roster) -> None:
        self.loaded = anyio.Event()
        """Set when the first attempt has read the bucket, or failed."""
        self._connection = connection
        self._bucket = connection.space.presence
        self._roster = roster
        self._heard = False
        self._began: float | None = None
        self._early: list[tuple[Packet, Receipt]] = []
        """Records that overtook the consumer's date, without which their age is not known."""

    async def run(self) -> None:
        await repeat("mesh.roster_stalled", self._watch)

    async def _watch(self) -> None:
        session = await self._connection.session()
        inbox, name = session.new_inbox(), self._connection.login.consumer_name("roster")
        try:
            async with session.subscription(inbox, self._reader(name)):
                if not await self._create(session, name, inbox):
                    self.loaded.set()
                self._heard = True
                while self._heard:
                    self._heard = False
                    await session.idle(SILENCE)
                    self.loaded.set()
        finally:
            self.loaded.set()

    async def _create(self, session: BrokerSession, name: str, inbox: str) -> int:
        """Create the consumer, and return the number of records that there are to read."""
        await stream_info(self._connection, session, self._bucket.stream)
        config = {
            "name": name,
            "filter_subject": self._bucket.subject(">"),
            "deliver_subject": inbox,
            "deliver_policy": "last_per_subject",
            "ack_policy": "none",
            "mem_storage": True,
            "idle_heartbeat": nanoseconds(HEARTBEAT),
            "inactive_threshold": nanoseconds(PRESENCE_TTL),
        }
        self._began, self._early = None, []
        info = await jetstream.create_consumer(session, self._bucket.stream, config)
        self._began = moment(info["created"]).timestamp()
        self._connection.clock.set(self._began)
        for early in self._early:
            self._note(*early)
        return int(info["num_pending"] + info["delivered"]["consumer_seq"])

    def _reader(self, name: str) -> Callable[[Packet], None]:
        def read(packet: Packet) -> None:
            self._heard = True
            if (receipt := Receipt.of(packet)) and receipt.consumer == name:
                self._note(packet, receipt)

        return read

    def _note(self, packet: Packet, receipt: Receipt) -> None:
        if self._began is None:
            self._early.append((packet, receipt))
            return
        if receipt.stored_at > self._began:
            self._connection.clock.set(receipt.stored_at)
        self._roster.note(self._bucket.key(packet.subject), packet.body, receipt.stored_at)
        if not receipt.pending:
            self.loaded.set()
