"""Channel posts as one feed: history, then live copies, with the daemon's copies in between.

Live copies are at most once and carry no sequence. So the feed keeps a cursor, a sequence up to
which everything has been given out, and whenever live copies may have been missed (before the
join, between sessions, or because the reader fell behind) it reads on from there in the stream.

The cursor advances by marks. A mark is the stream's last sequence, queued behind the live copies
that had arrived by then; when it reaches the front, they have all been given out.

The stream keeps only each sender's latest posts, so a burst can push a mention out of it as well as
out of the live queue. Mentions that overflow the queue are therefore set aside, and not dropped.
"""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

from mesh.connection import Connection
from mesh.delivery import Delivery, DeliveryChecks
from mesh.errors import Unavailable
from mesh.history import HistoryReader
from mesh.jetstream import moment
from mesh.layout import stream_info
from mesh.leases import TERM
from mesh.mailbox import Backstop
from mesh.memberships import Memberships
from mesh.names import Channel
from mesh.session import BrokerSession
from mesh.tasks import Signal, log, repeat, retry_until_done
from mesh.transport import Packet

LIVE_BUFFER = 1024
MENTIONS_BUFFER = 8192
BUFFER_BYTES = 8 * 2**20
"""The most bytes in the queue of live copies, and again in that of mentions."""
MARK_INTERVAL = 10
"""How much talk, in seconds, a reconnect may bring a second time."""


class LiveQueue:
    """Live copies and marks, up to a number and a size."""

    def __init__(self, length: int) -> None:
        self.items: deque[Delivery | int] = deque()
        self._length = length
        self._bytes = 0

    def push(self, item: Delivery | int) -> list[Delivery | int]:
        """Add an item, and return the oldest ones if they no longer fit."""
        self.items.append(item)
        self._bytes += item.size if isinstance(item, Delivery) else 0
        pushed_out = []
        while len(self.items) > self._length or self._bytes > BUFFER_BYTES:
            pushed_out.append(self.pop())
        return pushed_out

    def pop(self) -> Delivery | int:
        item = self.items.popleft()
        self._bytes -= item.size if isinstance(item, Delivery) else 0
        return item

    def next_post(self) -> Delivery | None:
        while self.items:
            if isinstance(item := self.pop(), Delivery):
                return item
        return None


class ChannelFeed:
    def __init__(
        self,
        connection: Connection,
        checks: DeliveryChecks,
        memberships: Memberships,
        backstop: Backstop | None,
    ) -> None:
        self.joined_at = 0
        self.created_at = self.last_post_at = 0.0
        """The stream's dates. A stream made after a post is not the one that held it."""
        self._connection = connection
        self._checks = checks
        self._memberships = memberships
        self._backstop = backstop
        self._changed = backstop.changed if backstop else Signal()
        self._live = LiveQueue(LIVE_BUFFER)
        self._mentions = LiveQueue(MENTIONS_BUFFER)
        self._subscribed_on: BrokerSession | None = None
        self._joined_on: BrokerSession | None = None
        self._reading = False
        self._cursor = 0
        self._missed_until = 0
        self._overflowed = False
        self._unmarked = False
        self._restarts = 0

    async def join(self) -> None:
        await self._join(self._connection.latest)
        self.joined_at = self._missed_until

    async def keep_joined(self) -> None:
        async def step() -> None:
            session = await self._connection.session()
            if session is not self._joined_on:
                await self._join(session)
            await session.idle(MARK_INTERVAL)
            if self._unmarked:
                await self.mark()

        await repeat("mesh.channels_stalled", step)

    def read(self, since: int | None) -> AsyncIterator[Delivery]:
        self._reading = True
        if since is None:
            self._cursor = self.joined_at
        else:
            # A cursor beyond the end was saved from a store that is gone.
            self._cursor = since if since <= self._missed_until else 0
        return self._read(replay=since is None)

    async def mark(self) -> int:
        """Return the cursor, moved on if it can be.

        This never waits for the reader, who may be the caller.
        """
        if self._reading and self._joined_on:
            with suppress(Unavailable):
                self._unmarked = False
                self._enqueue(await self._last_sequence(self._joined_on))
                self._pass_marks()
        return self._cursor

    async def _join(self, session: BrokerSession) -> None:
        if session is not self._subscribed_on:
            session.on_refusal = self._memberships.note_refusal
            for pattern in self._memberships.joined:
                await session.subscribe(
                    self._connection.space.channel_filter(pattern), self._on_packet
                )
            self._subscribed_on = session
        # The server answers in order, so any refusal of the above arrives before this does.
        self._missed_until = await self._last_sequence(session)
        self._joined_on = session
        self._changed.fire()

    async def _last_sequence(self, session: BrokerSession) -> int:
        info = await stream_info(self._connection, session, self._connection.space.chat_stream)
        last = int(info["state"]["last_seq"])
        self.created_at = moment(info["created"]).timestamp()
        if 0 < self.last_post_at < self.created_at:
            self._start_over(last)
        self.last_post_at = moment(info["state"]["last_ts"]).timestamp() if last else 0
        return last

    def _start_over(self, last: int) -> None:
        """Reset the cursor for a new stream, which counts from 1 again."""
        self._restarts += 1
        self._cursor, self._missed_until = 0, last
        self._live.items = deque(item for item in self._live.items if isinstance(item, Delivery))

    def _on_packet(self, packet: Packet) -> None:
        self._unmarked = True
        if delivery := self._checks.admit(packet, "live"):
            self._enqueue(delivery)

    def _enqueue(self, item: Delivery | int) -> None:
        for oldest in self._live.push(item):
            self._overflowed = True
            if isinstance(oldest, Delivery) and oldest.mentions_us:
                self._mentions.push(oldest)
        self._changed.fire()

    def _pass_marks(self) -> None:
        if self._cursor >= self._missed_until and not self._overflowed:
            while self._live.items and isinstance(mark := self._live.items[0], int):
                self._cursor = max(self._cursor, mark)
                self._live.pop()

    async def _read(self, *, replay: bool) -> AsyncIterator[Delivery]:
        if replay and self.joined_at:
            async for stored in self._history(None, self.joined_at):
                yield stored
        while True:
            self._pass_marks()
            if self._cursor < self._missed_until:
                until, restarts = self._missed_until, self._restarts
                async for stored in self._history(self._cursor, until):
                    yield stored
                if restarts == self._restarts:
                    self._cursor = until
            elif mention := self._mentions.next_post():  # Older than all that is left in the queue.
                yield mention
            elif self._overflowed:
                await retry_until_done("mesh.channels_stalled", self._measure_overflow)
            elif delivery := self._next_live() or self._next_copy():
                yield delivery
            else:
                await self._changed.wait()

    async def _measure_overflow(self) -> None:
        # What overflows during the call was heard before its answer, and so is covered by it.
        self._missed_until = await self._last_sequence(await self._connection.session())
        self._overflowed = False

    async def _history(self, after: int | None, until: int) -> AsyncIterator[Delivery]:
        for pattern in self._memberships.joined:
            async for stored in HistoryReader(
                self._connection, self._checks, pattern, after, until
            ):
                if stored:
                    yield stored
                    continue
                # A cluster that has lost a node can refuse history for a minute. Talk goes on.
                while delivery := self._next_live() or self._next_copy():
                    yield delivery

    def _next_live(self) -> Delivery | None:
        # While a join is under way, what was missed before these is not yet known.
        if self._subscribed_on is not self._joined_on:
            return None
        return self._mentions.next_post() or self._live.next_post()

    def _next_copy(self) -> Delivery | None:
        while self._backstop and (copy := self._backstop.take()):
            assert isinstance(copy.address, Channel)
            if self._memberships.may_read(copy.address.name):
                return copy
            log.warning("mesh.rejected", reason="unreadable", source="backstop", seq=copy.sequence)
            copy.settle(TERM)
        return None
