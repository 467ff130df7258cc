"""Rounds of clean-up, which keep their schedule through restarts and hold up no message."""

from dataclasses import dataclass

import anyio
import structlog

from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.store.database import DAY, Clock
from connector_codex.host.store.pruning import Pruning
from connector_codex.runtime.workspace.directory import Directory

log = structlog.get_logger()

SCRATCH_KEPT = 30 * DAY


@dataclass(frozen=True)
class Upkeep:
    pruning: Pruning
    outbox: Outbox
    workspaces: Directory
    now: Clock
    interval: float

    async def run(self) -> None:
        """A round that a stop cuts short is still due at the next start."""
        while True:
            last = self.pruning.last_round()
            await anyio.sleep(max(0, last + self.interval - self.now()))
            await self._tidy(as_of=last)
            self.pruning.end_round()
            log.debug("upkeep.done")

    async def _tidy(self, *, as_of: float) -> None:
        """Ages go by the last round, so that after a long stop the broker can redeliver first."""
        await self.pruning.prune(as_of=as_of)
        self.outbox.look_again()  # What it has withheld for a week, it then forgets.
        async for scope in self.pruning.idle_scopes(since=as_of - SCRATCH_KEPT):
            await self.workspaces.discard(scope.slug)
        await self.workspaces.tidy()
