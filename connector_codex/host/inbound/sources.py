"""The three ways in: DMs, anycasts and channels. Each decides when to take its next message."""

from contextlib import suppress

import anyio

from connector_codex.host.capacity.gate import Gate
from connector_codex.host.inbound.router import Router
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.store.database import HOUR, Clock
from connector_codex.host.store.positions import Positions
from mesh import Channel, Client, Delivery, MeshError, channel_matches
from mesh.tasks import Signal, background

INBOX_WINDOW = 1000
"""The broker gives us no further DM while this many are unacked."""
CURSOR_DELAY = 30
"""Seconds between saves of the channel cursor. A late save only means more copies to skip."""


class Inbox:
    """A backlog waits in the broker, unless it has stopped moving.

    A `/cancel` behind a full window would then never reach us, and it may be the only thing that
    can get the work moving. So the last place in the window is kept turning: whoever needs it
    waits for room, and is refused if none comes within `patience`.
    """

    def __init__(
        self,
        client: Client,
        router: Router,
        deliveries: Deliveries,
        positions: Positions,
        *,
        began: float,
        patience: float,
    ) -> None:
        self._client = client
        self._router = router
        self._deliveries = deliveries
        self._positions = positions
        self._patience = patience
        self._stalled = False
        self._save_place(client.member.inbox_since or began)

    async def run(self) -> None:
        await self._client.reclaim_inbox()
        async for delivery in self._client.inbox():
            if await self._client.is_daemon_notice(delivery):
                await delivery.ack()
            else:
                self._router.route(delivery, stuck=not await self._wait_for_room(delivery))
            self._save_place(delivery.sent_at)

    def _save_place(self, read_to: float) -> None:
        """For the next start, should an open mesh lose the inbox before it."""
        self._positions.save_inbox(self._client.member.lifecycle_uid, read_to=read_to)

    def _has_room(self) -> bool:
        return self._deliveries.counts["inbox"] < INBOX_WINDOW - 1

    async def _wait_for_room(self, delivery: Delivery) -> bool:
        if self._has_room():
            self._stalled = False
        elif not self._router.read(delivery).is_new_work:
            return True
        elif not self._stalled:
            with anyio.move_on_after(self._patience) as patience:
                await self._deliveries.changes.until(self._has_room)
            self._stalled = patience.cancelled_caught
        return not self._stalled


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
                    self._router.route(delivery)

    async def _relay(self, signal: Signal) -> None:
        while True:
            self._changes.fire()
            await signal.wait()

    def _has_room(self) -> bool:
        slots, outage, load = self._gate.slots, self._gate.outages.general, self._deliveries.load()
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

    def __init__(
        self, client: Client, router: Router, positions: Positions, clock: Clock, *, floor: int
    ) -> None:
        self._client = client
        self._router = router
        self._positions = positions
        self._now = clock
        self._floor = floor
        self._posted = Signal()
        # A cursor past the stream's end belongs to a stream that has been replaced.
        saved = {name: at * (at <= client.joined_at) for name, at in positions.cursors().items()}
        patterns = client.member.channels
        self._cursors = {name: saved.get(name, client.joined_at) for name in patterns}
        self._since = min((saved[name] for name in patterns if name in saved), default=None)
        positions.save_cursors(self._cursors)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_cursors)
            async for delivery in self._client.posts(self._since):
                if not self._is_below(delivery, self._floor):
                    self._router.route(delivery, stale=self._is_stale(delivery))
                self._posted.fire()

    def _is_stale(self, delivery: Delivery) -> bool:
        assert isinstance(delivery.address, Channel)
        name = delivery.address.name
        marks = (mark for pattern, mark in self._cursors.items() if channel_matches(pattern, name))
        too_old = delivery.source != "live" and delivery.sent_at < self._now() - HOUR
        return too_old or self._is_below(delivery, min(marks, default=0))

    @staticmethod
    def _is_below(delivery: Delivery, sequence: int) -> bool:
        return delivery.source == "history" and (delivery.sequence or 0) <= sequence

    async def _keep_cursors(self) -> None:
        while True:
            await self._posted.wait()
            await anyio.sleep(CURSOR_DELAY)
            with suppress(MeshError):
                self._cursors = dict.fromkeys(self._cursors, await self._client.channel_mark())
                self._positions.save_cursors(self._cursors)
