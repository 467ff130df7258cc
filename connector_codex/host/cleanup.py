"""All of the peer's clean-up, on one schedule that holds up no message.

Each hour, a round of tidying deletes the journal's expired rows and the scratch folders of idle
scopes. The journal has the time of the last round, so restarts do not put it off. With
`--prune-after`, old conversations are also removed for good, at the start and then daily: that is
no more often because it rewrites every database. `cotal-codex prune` uses the same
`ConversationPruner`, whether or not the peer is running.

A round that finds nothing running also starts Codex afresh, if it has grown, or if a database that
was too large to rewrite at a `/new` still holds deleted text.
"""

from collections.abc import Callable, Sized
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field

import anyio
import psutil
import structlog
from pydantic import BaseModel

from connector_codex.app_server import AppServer, AppServerError
from connector_codex.errors import SetupError
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import ScopeId
from connector_codex.host.store.database import DAY, Clock, Database, open_database
from connector_codex.host.store.pruning import JournalPruner
from connector_codex.host.store.scopes import RepairState, RepairStates, Threads
from connector_codex.host.store.secure_delete import scrub, scrub_in_a_thread, unscrubbed
from connector_codex.runtime import StoredConversations
from connector_codex.runtime.workspace import Workspaces
from connector_codex.settings import CodexSettings
from connector_codex.state import StateFolder

log = structlog.get_logger()

SCRATCH_KEPT = 30 * DAY
"""Seconds for which an idle scope keeps its HOME and /tmp."""
MAX_CODEX_MEMORY = 400_000_000
"""Bytes. Codex keeps about 10 kB for each thread that it has opened, and no call frees them."""


class Pruned(BaseModel, defer_build=True):
    """What a prune has removed, or on a dry run would remove."""

    conversations: list[str] = []
    copies: dict[str, list[str]] = {}
    """By scope, the files in its copy that git ignores, and that are therefore nowhere else."""
    kept: dict[str, str] = {}
    """By scope, why its copy was not removed."""
    stray_threads: int = 0
    """The number of threads that belonged to no scope."""
    turns: int = 0
    """The number of turns whose text has left the history."""


@dataclass(frozen=True)
class ConversationPruner:
    """Removes old conversations, and each copy whose work has been delivered."""

    db: Database
    settings: CodexSettings
    workspaces: Workspaces
    server: Callable[[], AppServer]
    kept_unloaded: Callable[[ScopeId], AbstractAsyncContextManager[bool]] = lambda _: nullcontext(
        True
    )
    """Keeps the peer out of a scope during a block. It yields False if the scope is busy."""
    _one_at_a_time: anyio.Lock = field(default_factory=anyio.Lock)

    async def prune(self, *, before: float, dry_run: bool = False) -> Pruned:
        """Remove what has been idle since `before`.

        If this is cut short, the next finds the rest.
        """
        pruned, pruning = Pruned(), JournalPruner(self.db)
        async with self._one_at_a_time:
            try:
                async for scope in pruning.idle_scopes(since=before):
                    async with self.kept_unloaded(scope) as is_unloaded:
                        if is_unloaded:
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
            RepairStates(self.db).save(scope, RepairState())
            threads.save(scope, saved.afresh())
            await self.workspaces.clear_scratch(scope.slug)
        try:
            if not self.workspaces.has_task(scope.slug):
                return
            copy = self.workspaces.saved(scope.slug)
            if (ignored := await copy.remove_if_delivered(dry_run=dry_run)) is not None:
                pruned.copies[name] = [*ignored]
            else:
                pruned.kept[name] = "It has work that is neither in your folder nor on a branch."
        except SetupError as fault:
            pruned.kept[name] = str(fault)

    async def _prune_strays(self, before: float, dry_run: bool) -> int:
        """Delete old threads that no scope has. A crash can leave one, and 0.1.0's `/new` did."""
        old = await self.server().threads_idle_since(before)
        scopes = [scope for scope, _ in Threads(self.db).all()]
        strays = {*old}.difference(*map(self._threads_of, scopes))
        for thread in () if dry_run else strays:
            await self.server().delete(thread)
        return len(strays)

    def _threads_of(self, scope: ScopeId) -> set[str]:
        """Return the ids of a scope's threads. It has two while a repair tries a new one."""
        both = Threads(self.db).of(scope), RepairStates(self.db).of(scope).former
        return {saved.id for saved in both if saved and saved.id}

    async def _scrub(self) -> None:
        # The journal is rewritten on the event loop. From a thread, the peer's own writes would
        # meet its lock, and report that as a failing disk.
        scrub(StateFolder(self.settings.state_dir).journal)
        await scrub_in_a_thread(StoredConversations(self.settings).databases())


@dataclass(frozen=True, kw_only=True)
class CleanupSchedule:
    """The one task that cleans up while the peer runs."""

    journal: JournalPruner
    conversations: ConversationPruner
    outbox: Outbox
    gate: Gate
    loaded_scopes: Callable[[], Sized]
    busy_scopes: Callable[[], Sized]
    workspaces: Workspaces
    now: Clock
    interval: float
    """Seconds between rounds of tidying."""
    prune_after: float | None
    """The age at which conversations are removed, if the operator has set one."""

    async def run(self) -> None:
        """Run the rounds. One that a stop cuts short is still due at the next start."""
        prune_at = anyio.current_time()
        while True:
            if self.prune_after and anyio.current_time() >= prune_at:
                await self._prune(before=self.now() - self.prune_after)
                prune_at = anyio.current_time() + DAY
            last = self.journal.last_round()
            await anyio.sleep(max(0, last + self.interval - self.now()))
            await self._tidy(as_of=last)
            self.journal.end_round()
            log.debug("upkeep.done")

    async def _tidy(self, *, as_of: float) -> None:
        """Delete what was old at the last round. After a long stop, redeliveries come first."""
        await self.journal.prune(as_of=as_of)
        self.outbox.retry_withheld()  # The outbox forgets a reply that it has withheld for a week.
        async for scope in self.journal.idle_scopes(since=as_of - SCRATCH_KEPT):
            await self.workspaces.clear_scratch(scope.slug)
        await self.workspaces.tidy()
        with suppress(AppServerError, psutil.Error):  # Codex is starting again as it is.
            self._renew_codex()

    def _renew_codex(self) -> None:
        memory = psutil.Process(self.gate.server.pid).memory_info().rss
        owed = unscrubbed(StoredConversations(self.conversations.settings).databases())

        async def rewrite() -> None:
            try:
                await scrub_in_a_thread(owed)
            except (SetupError, OSError) as fault:
                log.error("prune.failed", cause=str(fault))

        is_due = memory > MAX_CODEX_MEMORY or (owed and not self.loaded_scopes())
        if is_due and not self._is_anything_running():
            log.info("codex.renewed", memory=memory, databases=len(owed))
            self.gate.renew(rewrite)

    def _is_anything_running(self) -> bool:
        """A server that a turn has left running counts, since every sandbox ends with Codex."""
        sandboxes = (each.sandbox for each in self.workspaces.idle.loaded.values())
        return bool(self.busy_scopes()) or any(each.is_busy for each in sandboxes)

    async def _prune(self, *, before: float) -> None:
        try:
            pruned = await self.conversations.prune(before=before)
            log.info("prune.done", conversations=len(pruned.conversations), turns=pruned.turns)
        except (SetupError, OSError) as fault:
            log.error("prune.failed", cause=str(fault))


async def prune_at_rest(settings: CodexSettings, *, before: float, dry_run: bool) -> Pruned:
    """Prune the state folder of a peer that is not running, and keep it from starting."""
    folder = StateFolder(settings.state_dir)
    with folder.lock(), open_database(folder.journal, read_only=dry_run) as db:
        async with StoredConversations(settings).opened() as server:
            return await ConversationPruner(
                db, settings, StoredConversations(settings).workspaces(), lambda: server
            ).prune(before=before, dry_run=dry_run)
