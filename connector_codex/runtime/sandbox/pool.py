"""The bound on how many sandboxes run at once.

Each holds two inotify instances, of which a user often has only 128. So a sandbox takes a slot
before it starts. If none is free, a sandbox that is not in a turn is stopped to free one: first
those with nothing running, and of those the one that was used longest ago.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from connector_codex.runtime.sandbox import proxy
from connector_codex.system.tasks import Signal


class SlotHolder(Protocol):
    """What the pool needs to know of a sandbox."""

    in_turn: bool
    last_used: float

    @property
    def is_busy(self) -> bool: ...

    async def evict(self) -> None: ...


class SandboxPool:
    def __init__(self, size: int) -> None:
        self._size = size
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
            self.changes.fire()
