"""The three ways in: DMs, anycasts and channels. Each decides when to take its next message."""

import time
from contextlib import suppress

import anyio

from connector_codex.host.inbound.router import Router
from connector_codex.host.services import Services
from connector_codex.host.store.requests import HOUR
from mesh import Channel, Delivery, MeshError, channel_matches
from mesh.tasks import Signal

INBOX_WINDOW = 1000
"""The broker gives us no further DM while this many are unacked."""
CURSOR_DELAY = 30
"""Seconds between saves of the channel cursor. A late save only means more copies to skip."""


class Inbox:
    """A backlog waits in the broker, unless it has stopped moving.

    A `/cancel` behind a full window would then never reach us, and it may be the only thing that
    can get the work moving. So the last place in the window is kept turning: whoever needs it
    waits for room, and is refused if none comes.
    """

    def __init__(self, services: Services, router: Router, changes: Signal) -> None:
        self._services = services
        self._router = router
        self._changes = changes
        self._stalled = False
        self._save_place(services.client.member.inbox_since or time.time())

    async def run(self) -> None:
        client = self._services.client
        await client.reclaim_inbox()
        async for delivery in client.inbox():
            if await client.is_daemon_notice(delivery):
                await delivery.ack()
            else:
                await self._router.route(delivery, stuck=not await self._wait_for_room(delivery))
            self._save_place(delivery.sent_at)

    def _save_place(self, read_to: float) -> None:
        """For the next start, should an open mesh lose the inbox before it."""
        member = self._services.client.member
        self._services.journal.save_inbox(member.lifecycle_uid, read_to=read_to)

    def _has_room(self) -> bool:
        return self._services.deliveries.counts["inbox"] < INBOX_WINDOW - 1

    async def _wait_for_room(self, delivery: Delivery) -> bool:
        if self._has_room():
            self._stalled = False
        elif not self._router.read(delivery).is_new_work:
            return True
        elif not self._stalled:
            with anyio.move_on_after(self._services.settings.timing.stall) as patience:
                await self._changes.until(self._has_room)
            self._stalled = patience.cancelled_caught
        return not self._stalled


class Anycasts:
    """Pulls one only while it could start at once, so that other holders of the role get theirs."""

    def __init__(self, services: Services, router: Router, changes: Signal) -> None:
        self._services = services
        self._router = router
        self._changes = changes

    async def run(self) -> None:
        while True:
            if (outage := self._services.health.outage) and outage.remaining:
                await self._changes.wait(outage.remaining)
            elif not self._has_room():
                await self._changes.wait()
            elif delivery := await self._pull_while_there_is_room():
                await self._router.route(delivery)

    def _has_room(self) -> bool:
        slots, outage = self._services.slots, self._services.health.outage
        load = self._services.deliveries.load()
        if outage:  # With no other work to try the account on, one anycast has to.
            return load == 0 and not outage.remaining
        return slots.server is not None and load < slots.size

    async def _pull_while_there_is_room(self) -> Delivery | None:
        delivery = None
        async with anyio.create_task_group() as race:

            async def watch() -> None:
                await self._changes.until(lambda: not self._has_room())
                race.cancel_scope.cancel()

            race.start_soon(watch)
            delivery = await self._services.client.next_anycast()
            race.cancel_scope.cancel()
        return delivery


class Channels:
    """Reads on from where the last run stopped. What is older than a first join is only talk."""

    def __init__(self, services: Services, router: Router) -> None:
        self._services = services
        self._router = router
        self._posted = Signal()
        client, saved = services.client, services.journal.cursors()
        # A cursor past the stream's end belongs to a stream that has been replaced.
        saved = {name: mark * (mark <= client.joined_at) for name, mark in saved.items()}
        patterns = client.member.channels
        self._cursors = {name: saved.get(name, client.joined_at) for name in patterns}
        self._since = min((saved[name] for name in patterns if name in saved), default=None)
        services.journal.save_cursors(self._cursors)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_cursors)
            async for delivery in self._services.client.posts(self._since):
                if not self._is_below(delivery, self._services.settings.backfill_floor):
                    await self._router.route(delivery, stale=self._is_stale(delivery))
                self._posted.fire()

    def _is_stale(self, delivery: Delivery) -> bool:
        assert isinstance(delivery.address, Channel)
        name = delivery.address.name
        marks = (mark for pattern, mark in self._cursors.items() if channel_matches(pattern, name))
        too_old = delivery.sent_at < time.time() - HOUR
        return too_old or self._is_below(delivery, min(marks, default=0))

    @staticmethod
    def _is_below(delivery: Delivery, sequence: int) -> bool:
        return delivery.source == "history" and (delivery.sequence or 0) <= sequence

    async def _keep_cursors(self) -> None:
        while True:
            await self._posted.wait()
            await anyio.sleep(CURSOR_DELAY)
            with suppress(MeshError):
                mark = await self._services.client.channel_mark()
                self._cursors = dict.fromkeys(self._cursors, mark)
                self._services.journal.save_cursors(self._cursors)
