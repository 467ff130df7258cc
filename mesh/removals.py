"""Whom the host of a gateway has removed.

A gateway publishes the whole list, as `{"principals": [...]}`, when someone subscribes to it and
whenever it changes. No member can publish there. Whoever has the broker's own token passes no
gateway, and so asks for the first list.
"""

from contextlib import suppress

import anyio

from mesh.access import Token
from mesh.connection import Connection
from mesh.errors import Invalid, Unavailable
from mesh.tasks import Signal, repeat
from mesh.transport import Packet
from mesh.wire import decode

REMOVALS = "cotal-codex.removals"
PEOPLE_CHANGED = "cotal-codex.people-changed"
"""A request here has the gateway read its people again, and publish the list before it answers."""


class Removals:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.principals: frozenset[str] = frozenset()
        self.loaded = anyio.Event()
        self.changed = Signal()

    async def follow(self) -> None:
        await repeat("mesh.removals_stalled", self._listen)

    async def _listen(self) -> None:
        session = await self._connection.session()
        async with session.subscription(REMOVALS, self._hear):
            if isinstance(self._connection.access.auth, Token):
                with suppress(Unavailable):  # There is no gateway, or it publishes once it is back.
                    await session.request(PEOPLE_CHANGED)
                self.loaded.set()
            await session.lost.wait()

    def _hear(self, packet: Packet) -> None:
        with suppress(Invalid, KeyError, TypeError):  # Whoever has the token can send anything.
            self.principals = frozenset(map(str, decode(packet.body)["principals"]))
            self.loaded.set()
            self.changed.fire()
