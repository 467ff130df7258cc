"""When a scope fetches from the remote. It holds no lock meanwhile, so a cancel ends it at once."""

import math

import anyio

from connector_codex.runtime.workspace.mirror import pull_ref
from connector_codex.runtime.workspace.project import Project
from connector_codex.runtime.workspace.remote import RemoteFailed
from connector_codex.runtime.workspace.repository import PULLS
from connector_codex.runtime.workspace.task import ScopePaths

OUTAGE_PAUSE = 60
"""Seconds after a failed fetch in which no turn waits for another."""


class Fetcher:
    """Without `--remote` it does nothing."""

    def __init__(self, project: Project, paths: ScopePaths) -> None:
        self._project = project
        self._paths = paths
        self._told: str | None = None
        """The cause of the outage that the scope's people know of."""

    async def require(self, named: str | None = None) -> None:
        """Fetch, with the pull request that is `named` or is the base. Raises `RemoteFailed`."""
        if mirror := self._project.mirror:
            self._project.require_folder()
            task = self._paths.read_task()
            refs = (pull_ref(named or ""), task.base.ref if task else None)
            async with self._project.store_in_use():
                await mirror.fetch(*{ref for ref in refs if ref and ref.startswith(PULLS)})

    async def fetch(self, named: str | None = None) -> RemoteFailed | None:
        """As `require`, for a command that can go on without. Returns the failure."""
        try:
            await self.require(named)
        except RemoteFailed as outage:
            return outage
        return None

    async def before_a_turn(self) -> str | None:
        """Returns a notice, once for each outage. A copy with edits would not follow a fetch."""
        mirror, task = self._project.mirror, self._paths.read_task()
        if not mirror or (task and task.is_edited):
            return None
        failed_at, outage = mirror.outage or (-math.inf, None)
        if anyio.current_time() > failed_at + OUTAGE_PAUSE:
            outage = await self.fetch()
        told, self._told = self._told, outage.cause if outage else None
        if self._told in (None, told):
            return None
        return f"{self._told}, so I am working from what was last fetched."
