"""The mesh's three sources: DMs, anycasts and channels. Each decides when to take a message."""

import math
from contextlib import suppress

import anyio
import structlog
from anyio.lowlevel import checkpoint

from connector_codex.host.capacity.gate import Gate
from connector_codex.host.inbound.router import Router
from connector_codex.host.inbound.waiting_anycasts import WaitingAnycasts
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.store.backlog import AckedDm
from connector_codex.host.store.database import HOUR
from connector_codex.host.store.positions import Cursor, ReadPositions
from connector_codex.system.tasks import Signal, background
from mesh import Channel, Client, Delivery, MeshError, channel_matches

log = structlog.get_logger()

MAX_UNACKED = 500
"""The most DMs that we leave unacked. At twice this, the broker would send no more."""
MENTION_LIFE = HOUR
CURSOR_DELAY = 30
"""Seconds between saves of the channel cursor. A late save only means more copies to skip."""
ROUNDING = 1e-5
"""Seconds by which two readings of one date of the broker's can differ."""

_LOST = "This peer has lost its record of your request, which may be partly done. Send it again."


class InboxSource:
    """Takes every DM as it comes.

    A DM is acked once it is answered. But if so many are open that the broker could hold back a
    `/cancel`, all are acked, and after a restart they resume from the journal. Any
    that the journal has lost are read from the broker again, or else their senders are told.
    """

    def __init__(
        self,
        client: Client,
        router: Router,
        deliveries: Deliveries,
        outbox: Outbox,
        positions: ReadPositions,
    ) -> None:
        self._client = client
        self._router = router
        self._deliveries = deliveries
        self._outbox = outbox
        self._positions = positions
        self._save_place(client.member.inbox_since or client.broker_time())

    async def run(self) -> None:
        for dm in self._deliveries.acked.in_order():
            await self._recover(dm)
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

    async def _recover(self, dm: AckedDm) -> None:
        key = dm.asker.key
        if known := self._router.admission.knows(key):
            if known.done:
                self._deliveries.acked.remove([key])
            return
        delivery = await self._client.reread_dm(dm.sequence)
        # A store that has been replaced has another message under that number.
        if delivery and self._router.parser.said(delivery).key == key:
            log.warning("backlog.reread", key=key)
            await self._client.roster.look_up(delivery)
            self._router.route(delivery)
        else:
            log.error("backlog.lost", key=key)
            self._outbox.close([dm.asker], "failed", _LOST)

    def _save_place(self, read_to: float) -> None:
        """Journal how far the inbox is read, in case an open mesh has lost it by the next start."""
        self._positions.save_inbox(self._client.member.lifecycle_uid, read_to=read_to)


class AnycastSource:
    """Pulls an anycast only while it could start at once, so that other holders get theirs."""

    def __init__(
        self, client: Client, router: Router, deliveries: Deliveries, outbox: Outbox, gate: Gate
    ) -> None:
        self._waiting = WaitingAnycasts(client, router, outbox, gate)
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
                elif self._gate.budget.is_spent:
                    await self._waiting.until_budget_resets()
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
        if outage:  # With no other work to test the account on, one anycast is pulled for that.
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


class ChannelSource:
    """Reads the channels from where the last run stopped.

    A cursor for each channel pattern marks what has been read. Posts from before the peer first
    joined are only background.
    """

    def __init__(
        self, client: Client, router: Router, positions: ReadPositions, *, floor: int
    ) -> None:
        self._client = client
        self._router = router
        self._positions = positions
        self._posted = Signal()
        self._routing = anyio.Lock(fast_acquire=True)
        """A lock that keeps the cursor from passing a post that is received but not yet routed."""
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
        """Whether a stored post is at or before the cursor.

        The dates are compared too, since a broker whose store has been replaced counts from 1
        again.
        """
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
