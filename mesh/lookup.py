"""A roster that is read when it is needed, since K watchers cost K² deliveries a heartbeat.

Its main question is whether a message's sender is an agent or a person. A kind that is known is
used at once, and checked afterwards. Absence is never taken from memory, since anyone may just have
joined: it counts only if it was read after the message came.
"""

import math
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

import anyio

from mesh import jetstream
from mesh.connection import Connection
from mesh.delivery import Delivery
from mesh.errors import Denied, Disconnected, MeshError, Unavailable
from mesh.jetstream import Json, moment, nanoseconds
from mesh.layout import stream_info
from mesh.names import is_principal
from mesh.presence import HEARTBEAT
from mesh.roster import Roster, RosterWatch
from mesh.session import BrokerSession
from mesh.tasks import background, log, retry_until_done

MEMORY = 600
"""Seconds for which a sender's kind is taken as known, and checked only after it has been used."""
REMEMBERED = 1000
CLOCK_CHECK = 60


@dataclass(frozen=True)
class Lookup:
    """What one read of a principal's presence found."""

    kind: str | None
    """The member's kind, or None if it had no record."""
    at: float
    """When the read began, by the monotonic clock."""


class OnDemandRoster(Roster):
    """A roster of what `refresh` and `look_up` last read.

    If the mesh allows neither, it watches.
    """

    def __init__(self, connection: Connection, principal: str) -> None:
        super().__init__(connection.clock.now)
        self._connection = connection
        self._bucket = connection.space.presence
        self._principal = principal
        self._watch = RosterWatch(connection, self)
        self._watching = False
        self.loaded = self._watch.loaded
        """Set when the first attempt has told the broker's time, or failed."""
        self._lookups: OrderedDict[str, Lookup] = OrderedDict()
        self._read_whole_at = -math.inf
        self._reading = anyio.Lock()

    def kind_of(self, principal: str) -> str | None:
        lookup = None if self._watching else self._lookups.get(principal)
        return lookup.kind if lookup else super().kind_of(principal)

    async def refresh(self) -> None:
        await self._refresh(time.monotonic())

    async def look_up(self, delivery: Delivery) -> None:
        """Bring `kind_of` up to date for the delivery's sender."""
        sender, arrival = delivery.sender, delivery.arrived_at
        if delivery.source == "history":  # It comes a page at a time, and from many senders.
            with suppress(Unavailable):
                await self._refresh(arrival)
        lookup = self._lookups.get(sender, Lookup(None, -math.inf))
        if self._watching or max(self._read_whole_at, lookup.at) >= arrival:
            return
        if lookup.kind is None or arrival - lookup.at > MEMORY:
            await self._find(sender)
        elif arrival - lookup.at > HEARTBEAT:
            self._remember(sender, lookup.kind, arrival)
            self._tasks.start_soon(self._find, sender)

    async def run(self) -> None:
        """Follow the broker's clock, for as long as records can be asked for. Then watch."""
        async with background() as self._tasks:
            while await retry_until_done("mesh.roster_stalled", self._check):
                self.loaded.set()
                with suppress(Disconnected):
                    await self._connection.latest.idle(CLOCK_CHECK)
            self._watching = True
            await self._watch.run()

    async def _check(self) -> bool:
        """Whether records can be asked for. In user mode only a denial shows that they cannot."""
        session, grants = await self._connection.session(), self._connection.login.grants
        if grants and not grants.direct_get:
            return False
        try:
            info = await stream_info(self._connection, session, self._bucket.stream)
            if not info["config"].get("allow_direct"):
                return False
            await self._set_clock(session, info)
            await self._read(session, self._principal)
        except Denied:
            return False
        except MeshError:
            self.loaded.set()
            raise
        return True

    async def _refresh(self, since: float) -> None:
        async with self._reading:
            if not self._watching and self._read_whole_at < since:
                try:
                    await self._read_whole(self._connection.latest)
                except MeshError as error:
                    raise Unavailable(f"The roster cannot be read now. {error}") from None

    async def _set_clock(self, session: BrokerSession, info: Json) -> None:
        if not (now := info.get("ts")):  # Before 2.10, only a new consumer tells the time.
            name = self._connection.login.consumer_name("clock")
            subject = self._bucket.subject(self._principal)
            config = {
                "name": name,
                "filter_subject": subject,
                "ack_policy": "none",
                "mem_storage": True,
                "inactive_threshold": nanoseconds(1),
            }
            made = await jetstream.create_consumer(session, self._bucket.stream, config)
            now = made["created"]
        self._connection.clock.set(moment(now).timestamp())

    async def _find(self, principal: str) -> None:
        """Read one record. A failure leaves what was known, so no agent is taken for a person."""
        while True:
            try:
                return await self._read(await self._connection.session(), principal)
            except Disconnected:
                continue
            except MeshError as error:
                log.warning("mesh.roster_stalled", cause=str(error))
                return self._remember(principal, self.kind_of(principal), time.monotonic())

    async def _read_whole(self, session: BrokerSession) -> None:
        """Read every key, side by side. A batched Direct Get would need a server of 2.11."""
        began, bucket = time.monotonic(), self._bucket
        query = {"subjects_filter": bucket.subject(">")}
        info = await jetstream.call(session, f"STREAM.INFO.{bucket.stream}", query)
        await self._set_clock(session, info)
        keys = set(filter(is_principal, map(bucket.key, info["state"].get("subjects", ()))))
        faults: list[MeshError] = []

        async def read(key: str) -> None:
            try:
                await self._read(session, key)
            except MeshError as error:
                faults.append(error)

        for gone in {*self._lookups, *self._entries} - keys:
            self._lookups.pop(gone, None)
            self.note(gone, b"", 0)
        async with anyio.create_task_group() as reads:
            for key in keys:
                reads.start_soon(read, key)
        if faults:
            raise faults[0]
        self._read_whole_at = began

    async def _read(self, session: BrokerSession, principal: str) -> None:
        began = time.monotonic()
        record, stored_at = await jetstream.get_directly(session, self._bucket, principal)
        self.note(principal, record, stored_at)
        entry = self._entries.get(principal)
        self._remember(principal, entry.presence.card.kind if entry else None, began)

    def _remember(self, principal: str, kind: str | None, at: float) -> None:
        self._lookups[principal] = Lookup(kind, at)
        self._lookups.move_to_end(principal)
        if len(self._lookups) > REMEMBERED:
            self._lookups.popitem(last=False)
