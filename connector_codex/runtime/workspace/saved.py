"""A scope's copy as a command of the operator's finds it, whether or not the peer is running."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import anyio

from connector_codex.runtime.config.binary import find_binary
from connector_codex.runtime.config.profile import Profile
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.workspace.copied import Copied
from connector_codex.runtime.workspace.directory import Directory
from connector_codex.runtime.workspace.record import Record, Shelf
from connector_codex.runtime.workspace.repository import short
from connector_codex.runtime.workspace.site import check_workspace
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.state import StateFolder
from connector_codex.system.paths import real


@dataclass(frozen=True)
class Saved:
    settings: CodexSettings
    shelf: Shelf
    record: Record

    @property
    def folder(self) -> Path:
        return Path(self.record.workspace)

    @property
    def branch(self) -> str | None:
        return self.record.branch and short(self.record.branch)

    async def has_work(self) -> bool:
        return await self._files.has_work()

    async def apply(self) -> list[str]:
        return await self._files.apply(_protected(self.settings).trusted)

    async def remove_if_home(self, *, dry_run: bool) -> bool:
        return await self._files.remove_if_home(dry_run=dry_run)

    @cached_property
    def _files(self) -> Copied:
        check_workspace(self.folder, self.shelf.state)
        settings = replace(self.settings, workspace=self.folder, workspace_mode=WorkspaceMode.COPY)
        site = Directory(
            settings, find_binary(settings.codex_bin), Profile({}), _protected(settings)
        ).usual
        return Copied(self.shelf, site, WorkspaceMode.COPY, stop=anyio.lowlevel.checkpoint)


def saved_copy(settings: CodexSettings, scope: str) -> Saved | None:
    shelf = Shelf(real(settings.state_dir), scope)
    record = shelf.read()
    return (
        Saved(settings, shelf, record) if record and (shelf.copy.exists() or record.tip) else None
    )


def _protected(settings: CodexSettings) -> Protected:
    return Protected.named_in(StateFolder(settings.state_dir).load_settings(settings))
