"""Keeps the peer alive through a full disk.

On a full disk any failure may be the disk's fault, so no failure may become a request's outcome.
The journal therefore refuses every write, which stops the peer as a crash would. `DiskGuard` starts
it again when there is room.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio
import structlog

import mesh
from connector_codex.errors import SetupError
from connector_codex.host.store.database import DiskFull
from connector_codex.runtime import drop_leftovers
from connector_codex.state import StateFolder
from connector_codex.system import disk
from connector_codex.system.tasks import background

log = structlog.get_logger()

REJOIN = 2
"""Seconds between starts that find the broker away."""

_CONDITION = mesh.Condition(code="failed", message="this peer's disk is full; requests are kept")


@dataclass
class DiskGuard:
    """Runs the peer, and runs it again after each stop for a full disk."""

    folder: StateFolder
    access: mesh.Access
    member: mesh.Member | None = None
    """Who the peer is on the mesh, once it has been online."""

    def is_full(self) -> bool:
        return self._room() < disk.FULL

    async def keep_running(self, run: Callable[[], Awaitable[None]]) -> None:
        self.folder.create()
        while True:
            try:
                await run()
            except (SetupError, OSError) as error:
                # The stop itself frees a little.
                if not (isinstance(error, DiskFull) or self._room() < disk.ENOUGH):
                    raise
            except (mesh.Unavailable, mesh.Unreachable) as error:
                if not self.member:
                    raise
                log.warning("peer.rejoin_delayed", cause=str(error))
                await anyio.sleep(REJOIN)
                continue
            await self._wait_for_space()

    async def _wait_for_space(self) -> None:
        """Wait for free space, with the state folder unlocked so that the operator can prune it."""
        with self.folder.lock():
            await drop_leftovers(self.folder.path)
        remedy = "Free some space. The peer then goes on by itself."
        log.error("disk.full", folder=str(self.folder.path), remedy=remedy)
        async with background() as tasks:
            if self.member:
                tasks.start_soon(self._show_presence, self.member)
            await anyio.sleep(disk.PAUSE)  # A quota can refuse writes while the disk shows room.
            await disk.wait_for_space(
                lambda: 0 if self.folder.in_use() else self._room(), at_least=disk.ENOUGH
            )
        log.info("disk.has_room")

    async def _show_presence(self, member: mesh.Member) -> None:
        with suppress(mesh.MeshError):
            async with mesh.connect(self.access, member, watch_roster=False) as client:
                client.set_presence("waiting", None, _CONDITION)
                async with client.present():
                    await anyio.sleep_forever()

    def _room(self) -> int:
        return disk.free_space(self.folder.path)
