"""Whom the host of a gateway has removed.

A gateway publishes the whole list, as `{"principals": [...]}`, when someone subscribes to it and
whenever it changes. No member can publish there.
"""

import anyio

from mesh.connection import Connection
from mesh.tasks import Signal, repeat
from mesh.transport import Packet
from mesh.wire import decode

REMOVALS = "cotal-codex.removals"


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
            await session.lost.wait()

    def _hear(self, packet: Packet) -> None:
        self.principals = frozenset(decode(packet.body)["principals"])
        self.loaded.set()
        self.changed.fire()
