"""A scope's copy on the disk. Nothing outside this package knows how one is stored, or touches one.

A copy is a real folder with the project's files and a `.git` of its own. What is large and the same
for every copy is kept once, beside them:

    copies/SCOPE    the tracked files, small dependencies, and whatever commands write
    layers/…        large dependencies and build output, beneath the copy in an overlay
    packs/…         the project's history, which the copy's `.git` names as an alternate

A sender may have changed anything in a copy, so git reads and writes it only inside a sandbox:
the store's git for its `files`, and its own for its `history`.
"""

import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import anyio

from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.sandbox.overlay import MountNamespace, Overlay
from connector_codex.runtime.sandbox.plan import Plan
from connector_codex.runtime.sandbox.policy import Policy, ScopeMounts
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.checkout.files import CopyFiles
from connector_codex.runtime.workspace.checkout.folder import (
    PATIENCE,
    CopyFolder,
    Storage,
    Unreadable,
    read_storage,
)
from connector_codex.runtime.workspace.checkout.history import CopyHistory, GitState
from connector_codex.runtime.workspace.checkout.ignored import IgnoredCopies
from connector_codex.runtime.workspace.checkout.layers import Layers
from connector_codex.runtime.workspace.checkout.shared_history import SharedHistories
from connector_codex.runtime.workspace.fingerprints import digest_of
from connector_codex.runtime.workspace.objects import CommitId, Entries, TreeId
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.task import ScopePaths, Task
from connector_codex.runtime.workspace.watch import MAX_CHANGES, FolderWatcher
from connector_codex.system import disk
from connector_codex.system.paths import read_plain_file

__all__ = ["Checkout", "GitState", "Renewal", "SharedParts", "Unreadable"]

_CLOCK_TICK = 0.02
"""Seconds between the dates that a local file system can tell apart."""


class SharedParts:
    """What all the copies of one project share."""

    def __init__(self, project: Project, policy: Policy, state: Path) -> None:
        name = project.store.path.name
        self.layers = Layers(project, policy, state / "layers" / name)
        self.histories = SharedHistories(project.store, state / "packs" / name)
        self._state = state

    async def remove_unused(self) -> None:
        def in_use() -> list[Storage]:
            scopes = (
                file.parents[1].name for file in self._state.glob("records/*/files/storage.json")
            )
            return [read_storage(ScopePaths(self._state, scope)) for scope in scopes]

        await self.layers.remove_unused(lambda: {each.layer for each in in_use()})
        await self.histories.remove_unused(lambda: {each.history for each in in_use()})


@dataclass(frozen=True)
class Renewal:
    """Which ignored paths were made as the operator has them again."""

    paths: Sequence[str] = ()
    removed: Sequence[str] = ()
    """Those that the operator no longer has, or that git no longer ignores."""
    lost: Sequence[str] = ()
    """The packages that only the scope had installed there."""
    grown: int = 0


class Checkout:
    """Its callers hold the scope's lock, and have the store in use."""

    def __init__(
        self,
        paths: ScopePaths,
        project: Project,
        policy: Policy,
        shared: SharedParts,
        *,
        mounts: bool,
    ) -> None:
        """Only the scope's own `Checkout` `mounts` the overlay. A second would break it."""
        self._paths = paths
        self._project = project
        self._policy = policy
        self._shared = shared
        self._may_mount = mounts
        self._copy = CopyFolder(paths, policy)
        self._files = CopyFiles(self._copy, project)
        self._history = CopyHistory(self._copy, project)
        self._ignored = IgnoredCopies(self._copy, project, shared.layers)
        self._mounting = anyio.Lock(fast_acquire=True)
        self._watch: FolderWatcher | None = None
        self._on_disk: TreeId | None = None
        """What the files are, apart from the paths that the watch has seen `_touched` since."""
        self._touched: set[str] = set()
        self._is_news = True
        """Whether they may have changed since `may_have_changed` last said so."""

    @property
    def exists(self) -> bool:
        return self._paths.copy.exists()

    @property
    def folder(self) -> Path:
        """What a sandbox mounts as the project, and what counts against the scope's disk."""
        return self._paths.copy

    # Its life

    async def create(self, task: Task, now: Snapshot, within: Mapping[str, str]) -> int:
        """Make the copy that the task's pending move describes, whole or not at all.

        `within` holds more refs for it. Returns its size.
        """
        assert task.pending
        state, files = self._paths.state, task.pending.after
        disk.require_spare_space(state)
        self._unmount()
        async with disk.sparing_the_reserve(state), self._being_made() as root:
            await self._choose_history(task, within, Storage(is_unseen=True))
            await self._files.set_ignores(task, now)
            await self._files.fill(files)
            await self._ignored.install(now.ignored_copies, now)
            if self._has_output(now.ignored_copies):
                await self._ignored.date_sources(files, now, is_new=True)
                await self._files.read(files, {}, now.ignored_copies)  # It notes the new dates.
            await self._history.write(task, now, within, anew=True)
            disk.require_spare_space(state)
            size = await disk.size_of([root])
        await self._start_watching(task, files)
        return size

    async def take_over(self, other: ScopePaths, task: Task) -> None:
        """Make another scope's copy this one's. No command may ever have run in it."""
        self._unmount()
        await disk.remove(self._copy.notes)
        with writing(self._paths.state):
            (other.records / "files").rename(self._copy.notes)
            other.copy.rename(self._paths.copy)
            await disk.flush(
                self._paths.state,
                [f"copies/{self._paths.scope}", f"records/{self._paths.scope}/files"],
            )
        await self._start_watching(task, task.start.files)

    async def plan(self, mounts: ScopeMounts) -> Plan:
        """The plan of a sandbox that shows the copy as commands are to see it."""
        await self._attach()
        if (storage := self._copy.storage).is_unseen:
            self._copy.storage = storage.model_copy(update={"is_unseen": False})
        plan = self._policy.plan(mounts, self._copy.namespace)
        return replace(plan, mounts=[*plan.mounts, *self._copy.history_mounts])

    def close(self) -> None:
        """Unmount the copy for good, so that the scope's next `Checkout` can mount it."""
        self._may_mount = False
        self._unmount()

    async def remove(self) -> None:
        """Delete the copy. It goes by one rename, as it came, before anything is awaited."""
        self._unmount()
        async with self._project.store.temp_dir() as folder:
            with suppress(FileNotFoundError):
                self._paths.copy.rename(folder / "copy")
            await disk.remove(self._copy.notes, folder / "copy")

    # Files and history

    async def check_out(self, task: Task, now: Snapshot, within: Mapping[str, str]) -> None:
        """Make the task's pending move, and put the changed files safely on the disk."""
        assert task.pending
        await self._attach()
        await self._take_changes(task.ignored_copies)
        written = await self._files.write(task.pending.before, task.pending.after)
        await self._take_changes(task.ignored_copies, ours=written)
        self._on_disk = task.pending.after if self._on_disk == task.pending.before else None
        await self.set_ignores(task, now)
        if any(path.endswith(".gitignore") for path in written):
            await self._note_once_ignored(task.pending.after, task.ignored_copies)
        # A spare must not pass on a branch that was open, or a draft that was there, before.
        if anew := task.pending.is_fresh and self._copy.storage.is_unseen:
            await self._choose_history(task, within, self._copy.storage)
        with anyio.fail_after(PATIENCE):
            await self._history.write(task, now, within, anew=anew)

    def was_made_with(self, refs: Mapping[str, str]) -> bool:
        return self._copy.storage.refs == _digest(refs)

    async def write_files(self, before: TreeId, after: TreeId) -> None:
        await self._attach()
        await self._files.write(before, after)

    async def set_ignores(self, task: Task, now: Snapshot) -> None:
        await self._files.set_ignores(task, now)

    async def read_history(self, known: Sequence[CommitId]) -> GitState | None:
        await self._attach()
        return await self._history.read(known)

    async def read_files(
        self,
        start: TreeId,
        staged: Mapping[str, bool],
        not_work: Collection[str],
        *,
        trusts_watch: bool = False,
    ) -> TreeId:
        """Store the copy's files. What goes home is always read, and never `trusts_watch`."""
        await self._attach()
        await self._take_changes(not_work)
        if trusts_watch and self._on_disk == start and not (staged or self._touched):
            return start
        self._on_disk = None
        self._touched = touched = set[str]()
        files = await self._files.read(start, staged, not_work)
        if earlier := self._copy.storage.once_ignored:
            new = await self._new_files(start, files)
            unchanged = {path for path, _ in earlier.items() & new.items()} - staged.keys()
            files = await self._project.store.write(dict.fromkeys(unchanged), files)
        if self._touched is touched and not staged:  # Else the watch or another read began anew.
            self._on_disk = files
        return files

    async def changes(self, start: TreeId, not_work: Collection[str]) -> Entries:
        """How the files differ from `start`, for a report. It reads only what the watch saw."""
        await self._attach()
        await self._take_changes(not_work)
        store, known, touched = self._project.store, self._on_disk, {*self._touched}
        known = None if touched & self._copy.storage.once_ignored.keys() else known
        with suppress(GitFailed):  # A file may be locked, or `known` may have been pruned.
            if known and touched and (new := await self._files.compare(start, touched)) is not None:
                earlier = await store.changes(start, known)
                return {p: entry for p, entry in earlier.items() if p not in touched} | {**new}
        return await store.changes(start, await self.read_files(start, {}, not_work))

    async def may_have_changed(self, not_work: Collection[str]) -> bool:
        """Whether any file may have changed since the last call. It runs no git."""
        await self._take_changes(not_work)
        is_news, self._is_news = self._is_news, False
        return is_news

    def forget_last_look(self) -> None:
        self._is_news = True

    # What git ignores

    async def ignored_results(self, task: Task) -> list[str]:
        """What commands have left that git ignores, apart from dependencies and tools' caches."""
        await self._attach()
        untouched = self._copy.storage.ignored.keys() - await self._ignored.written()
        found = await self._files.ignored_results(task)
        if once := self._once_ignored():
            found += sorted({*once} - {*await self._project.store.paths(task.start.files)})
        return [path for path in found if not names.beneath(path.rstrip("/"), untouched)]

    async def holds_only_caches(self, task: Task, *, counts_tagged: bool) -> bool:
        """Whether nothing that git ignores would be lost with the copy.

        `counts_tagged` takes build output for a cache if its tool does, as cargo does its `target`.
        """
        is_known = task.ignored_copies.keys() <= self._copy.storage.ignored.keys()
        if not is_known or self._once_ignored() or await self._ignored.written():
            return False
        root = self._copy.root
        return all(
            counts_tagged
            and path.endswith("/")
            and os.path.lexists(root / path / "CACHEDIR.TAG")
            and not names.is_dependency(root, path.rstrip("/"))
            for path in await self._files.ignored_results(task, beside=task.ignored_copies)
        )

    async def to_renew(
        self, task: Task, now: Snapshot, changed: Collection[str] | None, *, only_if_damaged: bool
    ) -> list[str]:
        """The ignored paths that are missing or out of date.

        Given the paths that the task has `changed`, damaged dependencies count too.
        """
        await self._attach()
        damaged = [] if changed is None else await self._ignored.damaged(task, now, changed)
        if only_if_damaged and not damaged:
            return []
        return sorted({*self._ignored.stale(task, now), *damaged})

    async def renew(
        self, paths: Sequence[str], task: Task, now: Snapshot, files: TreeId
    ) -> Renewal:
        """Make these paths as the operator has them. Nothing of the scope may be running.

        `files` are the task's, which stay even if they lie in one of the paths.
        """
        disk.require_spare_space(self._paths.state)
        lost = await anyio.to_thread.run_sync(self._ignored.installed_here, paths)
        kept = await self._project.store.paths(files, *paths)
        await self.set_ignores(task, now)
        self._unmount()
        grown = await self._ignored.install(paths, now, kept)
        copied = [path for path in paths if path in now.ignored_copies]
        if self._has_output(copied):
            await self._ignored.date_sources(files, now, is_new=self._copy.storage.is_unseen)
        return Renewal(copied, sorted({*paths} - {*copied}), lost, grown)

    async def has_lost_its_layer(self) -> bool:
        """As when the layer was deleted, or the machine no longer allows overlays."""
        await self._attach()
        return self._copy.storage.layer is not None and self._copy.namespace is None

    # Inside

    @asynccontextmanager
    async def _being_made(self) -> AsyncIterator[Path]:
        async with self._project.store.temp_dir() as folder:
            self._copy.root = root = folder / "copy"
            try:
                (root / ".git").mkdir(parents=True)
                yield root
            finally:
                self._copy.root = self._paths.copy
            with writing(self._paths.state):
                await disk.flush_tree(root)
                self._paths.copy.parent.mkdir(exist_ok=True)
                root.rename(self._paths.copy)
                await disk.flush(self._paths.state, [f"copies/{self._paths.scope}"])

    async def _attach(self) -> None:
        """Give the copy its shared history, and mount it over its layer."""
        await self._share_history()
        copy, layers = self._copy, self._shared.layers
        async with self._mounting:  # A second mount would break the first.
            if not (self._may_mount and not copy.namespace and (name := copy.storage.layer)):
                return
            if (layers.folder / name).exists() and await self._policy.can_mount_overlays():
                overlay = Overlay(layers.folder / name, copy.root, copy.notes / "overlay")
                namespace = await MountNamespace.create([overlay])
                self._unmount()
                copy.namespace = namespace

    def _unmount(self) -> None:
        if self._watch:
            self._watch.forget()
        self._watch = None
        self._forget_files()
        self._copy.unmount()

    def _forget_files(self) -> None:
        self._on_disk, self._touched, self._is_news = None, set(), True

    async def _choose_history(
        self, task: Task, within: Mapping[str, str], storage: Storage
    ) -> None:
        assert task.pending
        tip = await self._shared.histories.choose(task.base.commit)
        at = str(self._shared.histories.folder_of(tip)) if tip else ""
        refs = _digest({**within, **task.pending.refs})
        self._copy.storage = storage.model_copy(
            update={"history": tip, "history_at": at, "refs": refs}
        )
        await self._share_history()

    async def _share_history(self) -> None:
        storage, mounts = self._copy.storage, []
        if storage.history:
            objects = await self._shared.histories.objects(storage.history)
            mounts.append(self._copy.mount(objects, Path(storage.history_at), "read"))
        self._copy.history_mounts = mounts

    async def _note_once_ignored(self, files: TreeId, not_work: Collection[str]) -> None:
        """The copy has just been given `files`, so whatever else git sees there was ignored."""
        with suppress(Unreadable):  # Every later read is refused too, and names the large files.
            found = await self._new_files(files, await self._files.read(files, {}, not_work))
            storage = self._copy.storage
            self._copy.storage = storage.model_copy(update={"once_ignored": found})

    async def _new_files(self, old: TreeId, new: TreeId) -> dict[str, str]:
        store = self._project.store
        added, changes = await store.lost_files(new, old), await store.changes(old, new)
        return {path: entry for path, entry in changes.items() if entry and path in added}

    def _once_ignored(self) -> list[str]:
        root = self._copy.root
        return [path for path in self._copy.storage.once_ignored if os.path.lexists(root / path)]

    async def _start_watching(self, task: Task, files: TreeId) -> None:
        await self._attach()
        await self._take_changes(task.ignored_copies)
        self._on_disk, self._touched, self._is_news = files, set(), False

    async def _take_changes(self, not_work: Collection[str], ours: Collection[str] = ()) -> None:
        """Ask the watch what has changed, apart from the paths that we have just written."""
        if not self._may_mount:  # It serves one command, so it would watch for nothing.
            self._forget_files()
            return
        view = self._copy.view
        self._watch = self._watch or FolderWatcher(
            [view], tick=_CLOCK_TICK, stored_in=self._paths.state
        )
        tracks_some = "\n!/" in read_plain_file(self._copy.notes / "ignore", 2**20)
        skipped = {
            ".git",
            *(() if tracks_some else names.INSTALLED),
            *(f"{view}/{p}" for p in not_work),
        }
        changed = await self._watch.changes(skipped)
        if changed is None or len(self._touched) > MAX_CHANGES:
            self._forget_files()
        elif theirs := {path.removeprefix(f"{view}/") for path in changed}.difference(ours):
            self._touched |= theirs
            self._is_news = True

    def _has_output(self, paths: Collection[str]) -> bool:
        return any(not names.is_dependency(self._project.top, path) for path in paths)


def _digest(refs: Mapping[str, str]) -> str:
    return digest_of(sorted(refs.items()))
