"""What all sandboxes share: how many run at once, their memory, and a reserve of disk.

Each holds two inotify instances, of which a user often has only 128. So a sandbox takes a slot
before it starts. If none is free, a sandbox that is not in a turn is stopped to free one: first
those with nothing running, and of those the one that was used longest ago.

When together they hold too much memory, the one that holds the most is stopped.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from connector_codex.runtime.sandbox import limits, proxy
from connector_codex.settings import CodexSettings
from connector_codex.system.tasks import Signal


class SlotHolder(Protocol):
    """What the pool needs to know of a sandbox."""

    in_turn: bool
    last_used: float
    memory: int
    """The bytes at the last look, which may be overstated."""

    @property
    def is_busy(self) -> bool: ...

    async def evict(self) -> None: ...

    async def measure_memory(self) -> None:
        """Make `memory` exact."""

    def stop_for_memory(self) -> None:
        """Begin to stop, and set `memory` to 0."""


class SandboxPool:
    def __init__(self, settings: CodexSettings) -> None:
        self._size = settings.max_sandboxes
        self.max_memory = settings.max_total_memory or limits.memory_for_all_scopes()
        self.reserve = limits.DiskReserve(settings.state_dir)
        self._running: list[SlotHolder] = []
        self.changes = Signal()
        """Fired when a slot may have become available."""
        self.tunnel_limit = proxy.limit_for_all_scopes()

    @asynccontextmanager
    async def slot(self, sandbox: SlotHolder) -> AsyncIterator[None]:
        """Hold a slot for the block. This waits while every slot's sandbox is in a turn."""
        while len(self._running) >= self._size:
            if idle := [each for each in self._running if not each.in_turn]:
                await min(idle, key=lambda each: (each.is_busy, each.last_used)).evict()
            else:
                await self.changes.wait()
        self._running.append(sandbox)
        try:
            yield
        finally:
            self._running.remove(sandbox)
            if self._running:
                self.reserve.release_if_needed()
            else:
                self.reserve.release()
            self.changes.fire()

    @property
    def free_memory(self) -> int:
        """The bytes that the sandboxes may still take, as of their last looks."""
        return self.max_memory - sum(each.memory for each in self._running)

    async def keep_within_memory(self) -> None:
        if self.free_memory >= 0:
            return
        for each in [*self._running]:
            await each.measure_memory()
        if self.free_memory < 0:
            max(self._running, key=lambda each: each.memory).stop_for_memory()
