"""A role's shared queue, from which each holder takes one request when it is ready for one.

All holders of a role read one consumer. So nothing is fetched ahead, and a request that arrives
after its caller was cancelled is handed back at once. On an authenticated mesh a delivery is only
an offer: the holder must also *take* it from the daemon, which knows whether it was cancelled or
has gone to another. The take names the queue's *epoch*, since a new queue numbers from 1 again.
"""

from functools import partial

import anyio

from mesh.connection import Connection
from mesh.daemon import Daemon
from mesh.delivery import Delivery, DeliveryChecks
from mesh.durable import Durable
from mesh.errors import Denied, Unavailable
from mesh.jetstream import Json
from mesh.layout import stream_info
from mesh.leases import NAK
from mesh.session import BrokerSession
from mesh.tasks import log, repeat, retry_until_done


class RoleQueue(Durable):
    source = "anycast"

    def __init__(
        self, connection: Connection, checks: DeliveryChecks, daemon: Daemon, role: str
    ) -> None:
        super().__init__(connection, checks, connection.space.task_stream, f"svc_{role}")
        self._daemon = daemon
        self._role = role
        self._epoch = ""
        self._takes_refused = False
        self._abandoned = anyio.Event()

    async def keep_settling(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(super().keep_settling)
            await repeat("mesh.anycast_stalled", self._clear_up_after_cancel)

    async def _clear_up_after_cancel(self) -> None:
        await self._abandoned.wait()
        self._abandoned = anyio.Event()
        await self._clear_abandoned_pulls(await self._session())

    async def next(self) -> Delivery:
        while True:
            delivery = await retry_until_done("mesh.anycast_stalled", self._pull)
            if delivery and delivery.lost:
                delivery.release()
            elif delivery and await self._may_start(delivery):
                return delivery

    async def _pull(self) -> Delivery | None:
        arrived: list[Delivery] = []
        wanted = True

        def deliver(delivery: Delivery) -> None:
            if wanted:
                arrived.append(delivery)
            else:
                delivery.settle(NAK)

        try:
            await self._fetch(1, deliver)
            return arrived.pop() if arrived else None
        except anyio.get_cancelled_exc_class():
            self._abandoned.set()
            raise
        finally:
            # Whether it came just before a cancellation or comes just after, it goes back.
            wanted = False
            for delivery in arrived:
                deliver(delivery)

    @property
    def _takes(self) -> bool:
        """Whether a request must be taken from the daemon before work on it starts."""
        if grants := self._connection.login.grants:
            return self._role in grants.takes
        # In user mode we never see our grants, so only a refusal reveals a mesh without takes.
        return self._connection.access.authenticated and not self._takes_refused

    async def _may_start(self, delivery: Delivery) -> bool:
        if not self._takes:
            return True
        take = partial(self._take, delivery, self._epoch)
        try:
            refusal = await retry_until_done("mesh.take_delayed", take, longest_pause=5)
        except anyio.get_cancelled_exc_class():
            delivery.settle(NAK)
            raise
        if refusal:
            log.info("mesh.anycast_dropped", reason=refusal, seq=delivery.sequence)
            delivery.release()
        return not refusal

    async def _take(self, delivery: Delivery, epoch: str) -> str | None:
        """Ask the daemon for the request. Returns why it is not ours, if it is not."""
        session = await self._session()
        if delivery.lost:
            return "lost"
        try:
            answer = await self._daemon.take(session, self._role, delivery, epoch)
        except Denied:
            if (grants := self._connection.login.grants) and self._role in grants.takes:
                raise
            self._takes_refused = True
            return None
        if answer.get("ok") is True:
            return None
        if (code := answer.get("code")) not in ("cancelled", "taken", "gone", "mismatch"):
            raise Unavailable("The delivery daemon is busy.")
        if code == "mismatch" and await self._read_epoch(session) != epoch:
            delivery.settle(NAK)
        return str(code)

    async def _read_epoch(self, session: BrokerSession) -> str:
        """Read the queue's creation time, verbatim, since the daemon compares it as text."""
        info = await stream_info(self._connection, session, self._stream)
        self._epoch = str(info["created"])
        return self._epoch

    async def _resume(self, session: BrokerSession, info: Json) -> None:
        if self._takes:
            await self._read_epoch(session)

    async def _config(self, session: BrokerSession) -> Json:
        # Nothing is tuned: official holders create it again, and fail if it differs.
        await stream_info(self._connection, session, self._stream)
        return {"filter_subject": f"{self._checks.space.prefix}.svc.{self._role}.>"}
