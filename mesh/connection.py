"""A connection to a mesh: a succession of sessions, for as long as it takes.

When a session is lost or its credentials are renewed, another is dialled, and whoever waits in
`session()` gets that. nats-py's own reconnecting is off: it cannot wait for a bearer command, gives
up for good after some server errors, and sends stale requests when it is back.
"""

import ipaddress
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import anyio

from mesh import pinning
from mesh.access import Access, Invitation
from mesh.errors import Denied, MeshError
from mesh.login import Login
from mesh.session import BrokerSession
from mesh.subjects import Space
from mesh.tasks import FIRST_PAUSE, Backoff, Signal, background, log

BULK = 128 * 1024
"""The size in bytes above which a message gets a session of its own.

On a slow link it would hold up our heartbeat, acks and other messages.
"""


class Connection:
    latest: BrokerSession
    """The session that is open now, or else the one that was last."""

    def __init__(self, access: Access, login: Login) -> None:
        self.access = access
        self.login = login
        self.space = Space(access.space)
        self.clock = login.clock
        self.refusal: Denied | None = None
        """Why the broker refused the latest dial, if it did."""
        self._sending_bulk = anyio.Lock()
        self._announced: list[str] = []
        self._replaced = Signal()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Stay connected for the block. Only the first dial may fail, or a revoked invitation.

        The session closes last, so that clean-up can still use it.
        """
        self.latest = await self._dial()
        try:
            async with background() as tasks:
                tasks.start_soon(self._maintain)
                yield
        finally:
            await self.latest.close()

    async def session(self) -> BrokerSession:
        """The open session, waited for if need be."""
        while self.latest.lost.is_set():
            await self._replaced.wait()
        return self.latest

    @asynccontextmanager
    async def session_for_size(self, size: int) -> AsyncIterator[BrokerSession]:
        """A session for one message. A large one gets its own, if the broker allows us another."""
        if size > BULK:
            async with self._sending_bulk:
                own = None
                with suppress(MeshError):
                    own = await self._dial()
                try:
                    yield own or self.latest
                finally:
                    if own:
                        await own.close()
        else:
            yield self.latest

    async def _maintain(self) -> None:
        while True:
            await self._until_lost_or_renewed()
            if self.latest.lost.is_set():
                log.warning("mesh.disconnected")
                await anyio.sleep(FIRST_PAUSE)
            self._announced = self.latest.other_servers or self._announced
            # After a renewal the old session serves until the new credentials have got in.
            old, self.latest = self.latest, await self._dial_again()
            await old.close()
            self._replaced.fire()
            log.info("mesh.reconnected")

    async def _dial_again(self) -> BrokerSession:
        backoff = Backoff("mesh.unreachable")
        while True:
            try:
                session = await self._dial()
            except MeshError as error:
                self.refusal = error if isinstance(error, Denied) else None
                if self.refusal and self.login.refusal_is_final:
                    raise
                await backoff.after(error)
            else:
                self.refusal = None
                return session

    async def _until_lost_or_renewed(self) -> None:
        async with background() as tasks:

            async def renewal() -> None:
                await self.login.renewed()
                tasks.cancel_scope.cancel()

            tasks.start_soon(renewal)
            await self.latest.lost.wait()

    async def _dial(self) -> BrokerSession:
        options = await self.login.options() | {"name": self.login.name, "access": self.access}
        errors: list[MeshError] = []
        for server in dict.fromkeys([*self.access.servers, *self._announced]):
            session = BrokerSession(self.login.connection_id)
            try:
                await session.open(server, tls_hostname=self._certified_name(server), **options)
            except MeshError as error:
                errors.append(error)
            else:
                self.login.accepted()
                return session
        denial = next((error for error in errors if isinstance(error, Denied)), None)
        raise self.login.refused(denial) if denial else errors[0]

    def _certified_name(self, server: str) -> str | None:
        """Give the name to check in a certificate. Nodes announce only addresses to each other."""
        if isinstance(self.access.auth, Invitation) and self.access.auth.pin:
            return pinning.SERVER_NAME
        if server in self.access.servers:
            return None
        try:
            ipaddress.ip_address(urlsplit(server).hostname or "")
        except ValueError:
            return None
        return urlsplit(self.access.servers[0]).hostname
