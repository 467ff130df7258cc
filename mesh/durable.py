"""A durable pull consumer, kept bound across sessions.

The broker may come back without the consumer, or with a new one of the same name whose sequence
numbers mean other messages. So after each reconnect or failure we *bind* again: look the consumer
up, create it if the mesh is open, and drop our leases if its creation time has changed. No verdict
is sent on a session that has not been bound.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

import anyio

from mesh import jetstream
from mesh.connection import Connection
from mesh.delivery import Delivery, DeliveryChecks, Source
from mesh.errors import MeshError, NotFound
from mesh.jetstream import Json, Receipt, moment, nanoseconds
from mesh.leases import Leases
from mesh.session import BrokerSession
from mesh.tasks import log, repeat
from mesh.transport import Packet

ACK_WAIT = 60
PULL_WAIT = 5
"""Seconds that a pull waits. A silent link takes longer to give up, so no pull is left there."""
CREATED_JITTER = timedelta(seconds=1)
"""A restarted server reports a creation time a little later than it did before."""


class Durable(ABC):
    source: Source

    def __init__(
        self, connection: Connection, checks: DeliveryChecks, stream: str, name: str
    ) -> None:
        self._connection = connection
        self._checks = checks
        self._stream = stream
        self._name = name
        self._leases = Leases(shared=self.source == "anycast")
        self._created: datetime | None = None
        self._bound_on: BrokerSession | None = None
        self._binding = anyio.Lock(fast_acquire=True)

    async def bind(self, session: BrokerSession) -> None:
        try:
            info = await self._info(session)
        except NotFound:
            if self._connection.access.authenticated:
                raise NotFound(
                    f"The broker has no consumer {self._name}: the credentials were not "
                    "provisioned, or were retired. Mint them again with `--provision`."
                ) from None
            info = await self._create(session)
            self._note_replaced()
        else:
            if self._created and moment(info["created"]) - self._created > CREATED_JITTER:
                self._note_replaced()
        self._created = moment(info["created"])
        self._leases.ack_wait = info["config"]["ack_wait"] / 1e9
        await self._resume(session, info)
        self._bound_on = session

    async def check(self) -> None:
        await self._info(self._connection.latest)

    async def keep_settling(self) -> None:
        """Send renewals and verdicts as they fall due."""

        async def flush() -> None:
            await self._leases.due()
            with self._rebinding_on_failure():
                await self._flush(await self._session())

        await repeat("mesh.settling_delayed", flush)

    async def hand_back(self, session: BrokerSession) -> None:
        """Return all that is unsettled, and send the verdicts that are still owed."""
        self._leases.hand_back()
        if self._leases.sequences:
            if session is not self._bound_on:
                await self.bind(session)
            await self._flush(session)

    async def delete(self, session: BrokerSession) -> None:
        await jetstream.call(session, f"CONSUMER.DELETE.{self._stream}.{self._name}")

    async def _config(self, session: BrokerSession) -> Json:
        """What sets this consumer apart, for the kinds that we create on an open mesh."""
        raise NotImplementedError

    @abstractmethod
    async def _resume(self, session: BrokerSession, info: Json) -> None:
        """Get ready to read, on a new session or after a failure."""

    async def _session(self) -> BrokerSession:
        """Return a session on which the consumer has been bound."""
        session = await self._connection.session()
        async with self._binding:
            if session is not self._bound_on:
                await self.bind(session)
        return session

    async def _fetch(self, batch: int, deliver: Callable[[Delivery], None]) -> None:
        def admit(packet: Packet, receipt: Receipt) -> None:
            lease = self._leases.hold(receipt, asked_at=asked_at)
            if delivery := self._checks.admit(packet, self.source, receipt, lease):
                deliver(delivery)

        with self._rebinding_on_failure():
            session = await self._session()
            # A lease counts from here, so the pull must not use up its time.
            asked_at, wait = time.time(), min(PULL_WAIT, self._leases.renewal_interval)
            await jetstream.pull(session, self._stream, self._name, admit, batch=batch, wait=wait)

    async def _flush(self, session: BrokerSession) -> None:
        if self._leases.returning:
            await self._clear_abandoned_pulls(session)
        await self._leases.flush(session)

    async def _clear_abandoned_pulls(self, session: BrokerSession) -> None:
        """Make the server forget pulls that nobody waits for, which looking a consumer up does.

        Server 2.9 would offer a redelivery to such a pull, then withhold it for another `ack_wait`
        and deliver a different message twice.
        """
        await self._info(session)

    async def _info(self, session: BrokerSession) -> Json:
        return await jetstream.call(session, f"CONSUMER.INFO.{self._stream}.{self._name}")

    async def _create(self, session: BrokerSession) -> Json:
        names = {"name": self._name, "durable_name": self._name}
        acks = {"ack_policy": "explicit", "ack_wait": nanoseconds(ACK_WAIT)}
        config = names | acks | await self._config(session)
        return await jetstream.create_consumer(session, self._stream, config)

    def _note_replaced(self) -> None:
        if self._created:
            log.warning("mesh.consumer_replaced", consumer=self._name)
            self._leases.void()

    @contextmanager
    def _rebinding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except MeshError:
            self._bound_on = None
            raise
