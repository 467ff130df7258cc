"""The three ways in: DMs, anycasts and channels. Each decides when to take its next message."""

import math
from contextlib import suppress

import anyio
from anyio.lowlevel import checkpoint

from connector_codex.host.capacity.gate import Gate
from connector_codex.host.inbound.router import Router
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.store.database import HOUR
from connector_codex.host.store.positions import Cursor, Positions
from connector_codex.system.tasks import Signal, background
from mesh import Channel, Client, Delivery, MeshError, channel_matches

MAX_UNACKED = 500
"""Half of the number of unacked DMs at which the broker gives us no further one."""
MENTION_LIFE = HOUR
CURSOR_DELAY = 30
"""Seconds between saves of the channel cursor. A late save only means more copies to skip."""
ROUNDING = 1e-5
"""Seconds by which two readings of one date of the broker's can differ."""


class Inbox:
    """A DM is acked when it is done, unless so many are open that they could shut out a `/cancel`.

    Then the journal takes them over, and they resume from there as a mention does.
    """

    def __init__(
        self,
        client: Client,
        router: Router,
        deliveries: Deliveries,
        outbox: Outbox,
        positions: Positions,
    ) -> None:
        self._client = client
        self._router = router
        self._deliveries = deliveries
        self._outbox = outbox
        self._positions = positions
        self._save_place(client.member.inbox_since or client.broker_time())

    async def run(self) -> None:
        await self._client.reclaim_inbox()
        async for delivery in self._client.inbox():
            if await self._client.is_daemon_notice(delivery):
                await delivery.ack()
            else:
                await self._client.roster.look_up(delivery)
                self._router.route(delivery)
            self._save_place(delivery.sent_at)
            if self._deliveries.unacked_dms >= MAX_UNACKED:
                self._deliveries.take_over_dms()
                await self._outbox.until_there_is_room()

    def _save_place(self, read_to: float) -> None:
        """For the next start, should an open mesh lose the inbox before it."""
        self._positions.save_inbox(self._client.member.lifecycle_uid, read_to=read_to)


class Anycasts:
    """Pulls one only while it could start at once, so that other holders of the role get theirs."""

    def __init__(self, client: Client, router: Router, deliveries: Deliveries, gate: Gate) -> None:
        self._client = client
        self._router = router
        self._deliveries = deliveries
        self._gate = gate
        self._changes = Signal()

    async def run(self) -> None:
        async with background() as tasks:
            tasks.start_soon(self._relay, self._deliveries.changes)
            tasks.start_soon(self._relay, self._gate.changes)
            while True:
                if (outage := self._gate.outages.general) and outage.remaining:
                    await self._changes.wait(outage.remaining)
                elif not self._has_room():
                    await self._changes.wait()
                elif delivery := await self._pull_while_there_is_room():
                    await self._client.roster.look_up(delivery)
                    self._router.route(delivery)

    async def _relay(self, signal: Signal) -> None:
        while True:
            self._changes.fire()
            await signal.wait()

    def _has_room(self) -> bool:
        slots, outage, load = self._gate.slots, self._gate.outages.general, self._deliveries.load()
        if self._gate.budget.is_spent:
            return False
        if outage:  # With no other work to try the account on, one anycast has to.
            return load == 0 and not outage.remaining
        return slots.is_open and load < slots.size

    async def _pull_while_there_is_room(self) -> Delivery | None:
        delivery = None
        async with anyio.create_task_group() as race:

            async def watch() -> None:
                await self._changes.until(lambda: not self._has_room())
                race.cancel_scope.cancel()

            race.start_soon(watch)
            delivery = await self._client.next_anycast()
            race.cancel_scope.cancel()
        return delivery


class Channels:
    """Reads on from where the last run stopped. What is older than a first join is only talk."""

    def __init__(self, client: Client, router: Router, positions: Positions, *, floor: int) -> None:
        self._client = client
        self._router = router
        self._positions = positions
        self._posted = Signal()
        self._routing = anyio.Lock(fast_acquire=True)
        """Keeps the cursor from passing a post that has been given out, but is not routed yet."""
        patterns, saved = client.member.channels, positions.cursors()
        if not all(client.still_counts(at.sequence, at.as_of or math.inf) for at in saved.values()):
            saved, floor = dict.fromkeys(saved, Cursor(0, None)), 0  # The store has been replaced.
        self._floor = self._dated(floor)
        self._since = min(
            (saved[name].sequence for name in patterns if name in saved), default=None
        )
        self._cursors = {
            name: self._dated(saved[name].sequence if name in saved else client.joined_at)
            for name in patterns
        }
        positions.save_cursors(self._cursors)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_cursors)
            async for delivery in self._client.posts(self._since):
                if not self._is_below(delivery, self._floor):
                    async with self._routing:
                        await self._client.roster.look_up(delivery)
                        self._route(delivery)
                self._posted.fire()
                await checkpoint()  # A burst is already in memory, and would hold up all else.

    def _route(self, delivery: Delivery) -> None:
        assert isinstance(delivery.address, Channel)
        name = delivery.address.name
        marks = (mark for pattern, mark in self._cursors.items() if channel_matches(pattern, name))
        age = 0 if delivery.source == "live" else self._client.broker_time() - delivery.sent_at
        oldest = min(marks, key=lambda mark: mark.sequence, default=Cursor(0, None))
        backlog = self._is_below(delivery, oldest)
        self._router.route(delivery, backlog=backlog, late=age > MENTION_LIFE)

    def _dated(self, sequence: int) -> Cursor:
        return Cursor(sequence, self._client.last_post_at)

    @staticmethod
    def _is_below(delivery: Delivery, cursor: Cursor) -> bool:
        """The date rules out a store that has been replaced while we run, and counts anew."""
        is_as_old = delivery.sent_at <= (cursor.as_of or 0) + ROUNDING
        return (
            delivery.source == "history"
            and is_as_old
            and (delivery.sequence or 0) <= cursor.sequence
        )

    async def _keep_cursors(self) -> None:
        while True:
            await self._posted.wait()
            await anyio.sleep(CURSOR_DELAY)
            with suppress(MeshError):
                mark = self._dated(await self._client.channel_mark())
                async with self._routing:
                    self._cursors = dict.fromkeys(self._cursors, mark)
                    self._positions.save_cursors(self._cursors)
