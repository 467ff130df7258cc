"""Reading a channel's stored posts."""

from collections.abc import AsyncIterator
from contextlib import suppress

from mesh import jetstream
from mesh.connection import Connection
from mesh.delivery import Delivery, DeliveryChecks
from mesh.errors import Denied, MeshError, NotFound
from mesh.jetstream import Json, Receipt, nanoseconds
from mesh.registry import policy_for
from mesh.session import BrokerSession
from mesh.tasks import Backoff, log
from mesh.transport import Packet

PAGE = 64
IDLE_EXPIRY = 30
WAITS = (0.02, 0.1, 1)
"""Seconds that successive pulls wait, while they bring nothing and the server may be searching."""


class HistoryReader:
    """One read of a channel's stored posts, resumed where it was if the broker goes away.

    The grants allow each member one consumer name for this, so reads must not overlap.
    """

    def __init__(
        self,
        connection: Connection,
        checks: DeliveryChecks,
        pattern: str,
        after: int | None,
        until: int,
    ) -> None:
        """With no sequence to start `after`, the channel's replay policy decides."""
        self._connection = connection
        self._checks = checks
        self._pattern = pattern
        self._after = after
        self._until = until
        self._stream = connection.space.chat_stream
        self._name = checks.identity.consumer("chathist")
        self._opened_on: BrokerSession | None = None
        self._finished = False

    async def __aiter__(self) -> AsyncIterator[Delivery | None]:
        """The posts in order, with a None each time that the read has to be tried again."""
        backoff = Backoff("mesh.history_stalled")
        while True:
            try:
                page = await self._next_page()
            except MeshError as error:
                await backoff.after(error)
                yield None
                continue
            if not page:
                return
            for packet, receipt in page:
                if delivery := self._checks.admit(packet, "history", receipt):
                    yield delivery

    async def _next_page(self) -> list[tuple[Packet, Receipt]]:
        session = await self._connection.session()
        opened_on, self._opened_on = self._opened_on, None  # Any failure starts the consumer anew.
        try:
            if session is not opened_on:
                self._finished = not await self._open(session)
            page = [] if self._finished else await self._read(session)
            if not page:
                await self._delete(session)
        except Denied as error:
            log.warning("mesh.history_denied", channel=self._pattern, cause=str(error))
            return []
        self._opened_on = session
        return page

    async def _read(self, session: BrokerSession) -> list[tuple[Packet, Receipt]]:
        """Pull a page, and wait. Server 2.9 answers a `no_wait` pull from a count that is wrong."""
        read: list[tuple[Packet, Receipt]] = []
        for wait in WAITS:
            await jetstream.pull(
                session,
                self._stream,
                self._name,
                lambda *got: read.append(got),
                batch=PAGE,
                wait=wait,
            )
            if read or await self._has_searched_all(session):
                break
        page = [(packet, receipt) for packet, receipt in read if receipt.sequence <= self._until]
        self._finished = len(page) < len(read)
        read.clear()  # The session keeps the pull's handler, and so this list, for a while.
        if page:
            self._after = page[-1][1].sequence
        return page

    async def _has_searched_all(self, session: BrokerSession) -> bool:
        info = await jetstream.call(session, f"CONSUMER.INFO.{self._stream}.{self._name}")
        if session.server_version < (2, 10):
            return bool(info["delivered"]["stream_seq"] >= self._until)
        return not info["num_pending"]

    async def _open(self, session: BrokerSession) -> bool:
        if (start := await self._start(session)) is None:
            return False
        await self._delete(session)
        config = start | {
            "name": self._name,
            "filter_subject": self._connection.space.channel_filter(self._pattern),
            "ack_policy": "none",
            "mem_storage": True,
            "inactive_threshold": nanoseconds(IDLE_EXPIRY),
        }
        await jetstream.create_consumer(session, self._stream, config)
        return True

    async def _start(self, session: BrokerSession) -> Json | None:
        if self._after is not None:
            return jetstream.from_sequence(self._after + 1)
        policy = await policy_for(session, self._connection.space, self._pattern)
        if not policy.replay:
            return None
        if policy.replay_window is None:
            return {"deliver_policy": "all"}
        return jetstream.from_time(self._connection.clock.now() - policy.replay_window)

    async def _delete(self, session: BrokerSession) -> None:
        with suppress(NotFound):
            await jetstream.call(session, f"CONSUMER.DELETE.{self._stream}.{self._name}")
