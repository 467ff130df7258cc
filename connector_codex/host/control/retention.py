"""Removing old conversations for good, and their copies where the work in them is home."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field

import anyio
import structlog
from pydantic import BaseModel

from connector_codex.app_server import AppServer, AppServerError
from connector_codex.errors import SetupError
from connector_codex.host.request import ScopeId
from connector_codex.host.store.database import DAY, Database, open_database
from connector_codex.host.store.pruning import Pruning
from connector_codex.host.store.scopes import Health, Healths, Threads
from connector_codex.host.store.scrubbing import scrub
from connector_codex.runtime import Archive, saved_copy
from connector_codex.settings import CodexSettings
from connector_codex.state import StateFolder

log = structlog.get_logger()


class Pruned(BaseModel, defer_build=True):
    """What has gone, or on a dry run would."""

    conversations: list[str] = []
    copies: list[str] = []
    kept: dict[str, str] = {}
    """Why each of the other copies stays."""
    stray_threads: int = 0
    """Those that no scope has any longer."""
    turns: int = 0
    """Whose text has left the history."""


@dataclass(frozen=True)
class Retention:
    db: Database
    settings: CodexSettings
    server: Callable[[], AppServer]
    vacated: Callable[[ScopeId], AbstractAsyncContextManager[bool]] = lambda _: nullcontext(True)
    """Keeps the peer out of a scope. False if the peer is not done with it."""
    _one_at_a_time: anyio.Lock = field(default_factory=anyio.Lock)

    async def run(self, age: float) -> None:
        """Daily, since a round rewrites every database."""
        while True:
            try:
                pruned = await self.prune(before=self.db.now() - age)
                log.info("prune.done", conversations=len(pruned.conversations), turns=pruned.turns)
            except (SetupError, OSError) as fault:
                log.error("prune.failed", cause=str(fault))
            await anyio.sleep(DAY)

    async def prune(self, *, before: float, dry_run: bool = False) -> Pruned:
        """A round that is cut short leaves nothing that the next will not find."""
        pruned, pruning = Pruned(), Pruning(self.db)
        async with self._one_at_a_time:
            try:
                async for scope in pruning.idle_scopes(since=before):
                    async with self.vacated(scope) as is_vacant:
                        if is_vacant:
                            await self._prune_scope(scope, pruned, dry_run)
                pruned.stray_threads = await self._prune_strays(before, dry_run)
            except AppServerError as error:
                raise SetupError(f"Codex did not delete a thread: {error}", "Try again.") from error
            pruned.turns = await pruning.forget_text(before=before, dry_run=dry_run)
            if not dry_run:
                await self._scrub()
        return pruned

    async def _prune_scope(self, scope: ScopeId, pruned: Pruned, dry_run: bool) -> None:
        threads, name = Threads(self.db), str(scope)
        saved = threads.of(scope)
        if saved.id:
            pruned.conversations.append(name)
        if not dry_run:
            for thread in self._threads_of(scope):
                await self.server().delete(thread)
            Healths(self.db).save(scope, Health())
            threads.save(scope, saved.afresh())
            await Archive(self.settings).clear_scratch(scope.slug)
        try:
            if not (copy := saved_copy(self.settings, scope.slug)):
                return
            if await copy.remove_if_home(dry_run=dry_run):
                pruned.copies.append(name)
            else:
                pruned.kept[name] = "It has work that is neither in your folder nor on a branch."
        except SetupError as fault:
            pruned.kept[name] = str(fault)

    async def _prune_strays(self, before: float, dry_run: bool) -> int:
        """The first release left one at each `/new`, and a crash can too."""
        old = await self.server().threads_idle_since(before)
        scopes = [scope for scope, _ in Threads(self.db).all()]
        strays = {*old}.difference(*map(self._threads_of, scopes))
        for thread in () if dry_run else strays:
            await self.server().delete(thread)
        return len(strays)

    def _threads_of(self, scope: ScopeId) -> set[str]:
        """A scope that is being healed has two."""
        both = Threads(self.db).of(scope), Healths(self.db).of(scope).former
        return {saved.id for saved in both if saved and saved.id}

    async def _scrub(self) -> None:
        # Not in a thread: the peer would take the lock that this holds for a failing disk.
        scrub(StateFolder(self.settings.state_dir).journal)
        for path in Archive(self.settings).databases():
            await anyio.to_thread.run_sync(scrub, path)


async def prune_at_rest(settings: CodexSettings, *, before: float, dry_run: bool) -> Pruned:
    """In the folder of a peer that is not running, and cannot start meanwhile."""
    folder = StateFolder(settings.state_dir)
    with folder.lock(), open_database(folder.journal, read_only=dry_run) as db:
        async with Archive(settings).opened() as server:
            return await Retention(db, settings, lambda: server).prune(
                before=before, dry_run=dry_run
            )
