"""The operator's folder as it is now, read into the store.

A *snapshot* holds the folder as a `Revision`: its HEAD with a commit of the uncommitted work on
top, and the files as a copy should have them. It is taken again only when something has changed.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import anyio

from connector_codex import locks
from connector_codex.errors import SetupError
from connector_codex.runtime import secret_files
from connector_codex.runtime.git import Git, GitFailed, terminated
from connector_codex.runtime.workspace import filters, names
from connector_codex.runtime.workspace.as_committed import AsCommitted
from connector_codex.runtime.workspace.fingerprints import Fingerprints
from connector_codex.runtime.workspace.listing import Lister, Listing, Selection, innermost
from connector_codex.runtime.workspace.mirror import Mirror
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import (
    GITLINK,
    CommitId,
    Entries,
    ObjectStore,
    TreeId,
)
from connector_codex.runtime.workspace.project_history import NotFetched, ProjectHistory
from connector_codex.runtime.workspace.repository import (
    Repository,
    is_partial,
    operators_git,
)
from connector_codex.runtime.workspace.task import Revision
from connector_codex.runtime.workspace.watch import FolderWatcher
from connector_codex.system.paths import real, within

UNCOMMITTED = "The operator's uncommitted work (not part of this task)"
"""The message of the commit that holds it in a copy."""
CLOCK_TICK = 2.0
"""Seconds between the dates that the coarsest file system can tell apart."""

_HARMLESS = {"index", "index.lock", "FETCH_HEAD", "COMMIT_EDITMSG"}
"""Files in `.git` that tools rewrite all day."""
_REFS = ("refs/heads/", "refs/remotes/", "refs/tags/", "packed-refs")
_FALSE = ("false", "no", "off", "0", "")


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    head: CommitId
    """The commit that is checked out. Where there is none, it is a synthetic one."""
    on: str | None
    """The branch that is checked out."""
    folder: Revision
    substitutions: Entries
    """How the folder's files differ from its commit."""
    submodules: Mapping[str, str]
    """The commit of each one that is checked out."""
    refs: Mapping[str, CommitId]
    """Those that tasks build on: the remote's if there is one, and else the operator's."""
    remote_default: str | None = None
    """The remote's default branch."""
    settings: Mapping[str, str]
    ignored: Sequence[str]
    """What git ignores. A folder that is ignored whole is listed without its files."""
    ignored_copies: Mapping[str, str]
    """What a copy gets of that, such as dependencies, each with a fingerprint of its state."""
    private_ignores: str
    secret: Sequence[str]
    """The secret files that git does not ignore. A copy has them only as they are committed."""

    @property
    def is_partial(self) -> bool:
        """Whether the repository is a partial clone, which may get a commit's files later."""
        return is_partial(self.settings)

    def is_on(self, setting: str, *, default: bool = False) -> bool:
        return self.settings[setting].lower() not in _FALSE if setting in self.settings else default


class Project:
    def __init__(
        self, selection: Selection, git: Git, store: ObjectStore, remote: str | None
    ) -> None:
        self.selection, self.store = selection, store
        self.folder, self.top = selection.folder, selection.top
        self.repository = Repository.find(git, self.top)
        self.mirror = Mirror(remote, self.repository, store) if remote and self.repository else None
        self.history = ProjectHistory(store, selection, self.repository, self.mirror)
        self._git = git
        self._watch = FolderWatcher([self.top, *self._git_folders_outside()], tick=CLOCK_TICK)
        self.fingerprints = Fingerprints(self.top, tick=CLOCK_TICK)
        self._as_committed = AsCommitted(selection, git, store)
        self._latest: tuple[Snapshot, CommitId] | None = None
        self._tracked = 0
        """A hash of what the operator's index listed at the last whole snapshot."""
        self._lock = anyio.Lock(fast_acquire=True)

    @property
    def upstream(self) -> Repository | None:
        """The repository whose refs tasks build on: the remote's mirror, or the operator's."""
        return self.mirror.repository if self.mirror else self.repository

    def may_be_read(self, path: str, now: Snapshot) -> bool:
        """Whether senders may know what the folder has at this path."""
        if self.selection.is_withheld(path) or ".git" in path.split("/") or path in now.secret:
            return False
        copied = next((each for each in now.ignored_copies if beneath(path, [each])), None)
        return not (
            self.selection.is_private(path, copied) if copied else beneath(path, {*now.ignored})
        )

    def store_in_use(self) -> AbstractAsyncContextManager[None]:
        """Every other method that reads or writes objects is called within this block."""
        if self.repository is None:  # The operator may have run `git init` since.
            self.repository = Repository.find(self._git, self.top)
            if self.repository:
                self.history = ProjectHistory(self.store, self.selection, self.repository, None)
        return self.store.in_use(self.repository.object_format if self.repository else "sha1")

    def require_folder(self) -> None:
        """Raise `SetupError` if the operator has moved or deleted the folder, or its `.git`."""
        remedy = "Ask the operator to put it back, or to start the peer again where the project is."
        if not os.path.isdir(self.top):  # noqa: PTH112 - `Path.is_dir` raises if it may not look.
            raise SetupError("The project's folder has been moved or deleted", remedy)
        if self.repository and not os.path.isdir(self.repository.own):  # noqa: PTH112
            raise SetupError("The project's .git has been moved or deleted", remedy)

    async def snapshot(self) -> Snapshot:
        """The same object is returned for as long as nothing has changed."""
        self.require_folder()
        async with self._lock:
            latest, anchor = self._latest or (None, None)
            self._latest = None
            ignored = latest.ignored if latest else await self._ignored_folders()
            changed = await self._watch.changes(self._unwatched(ignored))
            updated = None
            if latest and anchor and changed is not None and anchor == self.store.kept("project"):
                updated = await self._update(latest, anchor, changed)
            if not updated:
                self.history.forget_if_lost()
                with await locks.wait_to_claim(self.store.path / "snapshot.lock"):
                    updated = await self._take()
            taken, anchor = updated
            if self.mirror:
                refs = await self.mirror.refs()
                taken = replace(taken, refs=refs, remote_default=self.mirror.default_branch(refs))
            self._latest = (latest if latest and latest == taken else taken), anchor
            return self._latest[0]

    async def survey(self) -> tuple[list[str], list[str]]:
        """List what a copy would get that is not tracked, and what it would not get."""
        listing = await self._list()
        copied = self.selection.to_copy(listing.ignored)
        untracked = sorted({*listing.files} - listing.modes.keys() - listing.secret)
        given = [*copied, *filter(self.selection.is_wanted, untracked)]
        ignored = (p for p in innermost(listing.ignored) if not beneath(p, {*copied}))
        withheld = [*sorted(listing.secret), *(p for p in ignored if not names.is_cache(p))]
        return given, withheld + [
            p for p in self.selection.withheld if os.path.lexists(self.top / p)
        ]

    def is_kept(self, snapshot: Snapshot) -> bool:
        """Whether a snapshot from an earlier use of the store is the last, and so still there."""
        return self._latest == (snapshot, self.store.kept("project"))

    async def revision_of(self, commit: CommitId, now: Snapshot) -> Revision:
        """The commit with its files, filled in as far as the operator's folder allows."""
        store, repository = self.store, self.repository
        await self.history.copy_trees(commit, now.settings)
        differing = await store.changes(now.folder.commit, commit)
        entries = {p: e for p, e in now.substitutions.items() if not beneath(p, differing)}
        entries |= dict.fromkeys(filter(self.selection.is_withheld, differing))
        others = {path: e for path, e in differing.items() if e and path not in entries}
        if repository and others:
            await self.history.release(others)
            for path in await self.history.absent(others, now.settings):
                if now.substitutions.get(path, "") is not None and (self.top / path).exists():
                    raise NotFetched(commit)
                entries[path] = None
                del others[path]
        if repository and self.selection.gives_uncommitted and (repository.common / "lfs").exists():
            for path, name in (
                await filters.attribute("filter", others, repository, store, commit)
            ).items():
                if name == filters.LFS:
                    entries[path] = await filters.from_lfs_pointer(others[path], repository, store)
        return Revision(commit=commit, files=await store.write(entries, commit))

    async def other_lock_files(self, commit: CommitId, now: Snapshot) -> list[str]:
        """The commit's lock files that differ from those of the dependencies that a copy gets."""
        if not any(names.is_dependency(self.top, path) for path in now.ignored_copies):
            return []
        return sorted(
            filter(names.is_lock_file, await self.store.changes(now.folder.commit, commit))
        )

    def git_on_folder(self, settings: Mapping[str, str], index: Path) -> Git:
        """The store's git, which has no filters, with the operator's files as its working tree."""
        config = {key: settings[key] for key in ("core.autocrlf", "core.eol") if key in settings}
        if self.repository and (attributes := self.repository.private_attributes(settings)):
            config["core.attributesFile"] = str(attributes)
        git = self.store.git.using(self.top, GIT_WORK_TREE=self.top, GIT_INDEX_FILE=index)
        return git.configured({**config, "core.safecrlf": "false"})

    async def read_files(self, paths: Collection[str], git: Git) -> dict[str, str]:
        """Store those of the paths that are readable files, and return their entries.

        `git` is from `git_on_folder`. Its index remembers what need not be read again.
        """
        present = await anyio.to_thread.run_sync(self._readable, paths, abandon_on_cancel=True)
        stale = {*await git.fields("ls-files")} - present.keys()
        await git("update-index", "-z", "--force-remove", "--stdin", stdin=terminated(stale))
        changing: set[str] = set()
        for attempts_left in reversed(range(5)):
            settled = terminated(present.keys() - changing)
            try:
                await git(
                    "update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=settled
                )
                break
            except GitFailed:  # Git gives up on a file that changes while it reads.
                again = await anyio.to_thread.run_sync(self._readable, present)
                changing |= {path for path in present if again.get(path) != present[path]}
                if not (changing and attempts_left):
                    raise
        entries = {p: e for p, e in (await _in_index(git)).items() if p not in changing}
        for path in changing:
            with self.store.temp_file() as content, suppress(OSError):
                with (self.top / path).open("rb") as source:
                    await anyio.to_thread.run_sync(shutil.copyfileobj, source, content)
                content.seek(0)
                blob = await git("hash-object", "-w", "--stdin", f"--path={path}", stdin=content)
                entries[path] = f"{'100755' if present[path][0] & 0o100 else '100644'} {blob}"
        return entries

    async def _list(self) -> Listing:
        return await Lister(self.selection, self._git, self.store, self.repository).list_folder()

    async def _update(
        self, latest: Snapshot, anchor: CommitId, changed: set[str]
    ) -> tuple[Snapshot, CommitId] | None:
        """Read only what changed, if that is ordinary files and refs other than HEAD. Else None."""
        store, top, repository = self.store, f"{self.top}/", self.repository
        of_git = {path for path in changed if "/.git/" in path or not path.startswith(top)}
        refs = tuple(f"{repository.common}/{name}" for name in _REFS) if repository else ()
        of_refs = {path for path in of_git if path.startswith(refs)}
        git_files = {path.rpartition("/")[2] for path in of_git - of_refs}
        if not git_files <= _HARMLESS or any(path.endswith(names.RULES) for path in changed):
            return None
        if repository and of_refs:
            if await repository.resolve("HEAD") != latest.head:
                return None
            latest = replace(latest, refs=await repository.refs())
        if "index" in git_files and (latest.submodules or await self._index_has_changed()):
            return None
        copies = await self.fingerprints.of(latest.ignored_copies)
        if copies != latest.ignored_copies:
            return None
        if not (paths := sorted(path.removeprefix(top) for path in changed - of_git)):
            return latest, anchor
        is_usual = latest.is_on("core.filemode", default=True) and latest.is_on(
            "core.symlinks", default=True
        )
        if not (repository and is_usual and (store.path / "index").exists()):
            return None
        async with store.temp_dir() as folder:
            git = self.git_on_folder(latest.settings, folder / "index")
            shutil.copy2(store.path / "index", folder / "index")
            known = {*await git.fields("ls-files", "--", *paths)}
            if any(os.path.lexists(top + path) for path in paths if path not in known):
                return None
            if not known:  # They came and went, as an editor's temporary files do.
                return latest, anchor
            special = {
                *latest.substitutions,
                *latest.submodules,
                *await filters.attribute("filter", known, repository, store, None),
            }
            if (
                any(beneath(path, special) for path in known)
                or self._readable(known).keys() != known
            ):
                return None
            if any(secret_files.holds_private_key(self.top / path) for path in known):
                return None
            if not await git.succeeds("update-index", "--", *known):
                return None
            entries = await _in_index(git, *known)
        await self.history.release(entries)
        tree = await store.write(entries, latest.folder.commit)
        commit = await with_uncommitted(store, latest.head, tree)
        now = Revision(commit=commit, files=await store.write(latest.substitutions, tree))
        if now == latest.folder:
            return latest, anchor
        return replace(latest, folder=now), await store.keep("project", [now.commit, now.files])

    async def _index_has_changed(self) -> bool:
        """Whether other files are tracked. `git status` rewrites the index only for their dates."""
        tracked = await operators_git(self._git, self.top)("ls-files", "-z", "-v", "-s")
        return hash(tracked) != self._tracked

    async def _ignored_folders(self) -> list[str]:
        """What the first look need not watch. No snapshot has listed it yet."""
        if not self.repository:
            return [*names.INSTALLED]
        listing = ("--others", "--ignored", "--exclude-standard", "--directory")
        return innermost(
            [p.rstrip("/") for p in await self.repository.git.fields("ls-files", *listing)]
        )

    async def _take(self) -> tuple[Snapshot, CommitId]:
        store, repository = self.store, self.repository
        head = await repository.resolve("HEAD") if repository else None
        settings = await repository.settings() if repository else {}
        await self.history.withhold_secrets()
        if head:
            await self.history.copy_in(head)
            await self.history.copy_trees(head, settings)
        committed = await store.entries(head) if head else {}
        listing = await self._list()
        self._tracked = listing.index_hash
        index = store.path / "index.new"
        files = await self._read_listing(listing, head, settings, index)
        kept = await anyio.to_thread.run_sync(
            self.selection.still_as_committed, committed, files, listing
        )
        await self.history.release(kept | files)
        for path in await self.history.absent(kept, settings):
            del kept[path]
            listing.as_committed.add(path)
        shown = kept | files
        stored = await self._as_git_stores(shown, committed, listing)
        tree = await store.write(_difference(committed, stored), head)
        if head is None:
            head = await store.synthetic_commit(await store.write({}) if repository else tree)
        substitutions: Entries = _difference(stored, shown)
        if self.mirror and repository:
            substitutions = await self._as_committed.substitutions(
                substitutions, stored, listing, repository
            )
        commit = await with_uncommitted(store, head, tree)
        folder = Revision(commit=commit, files=await store.write(substitutions, tree))
        anchor = await store.keep("project", [folder.commit, folder.files])
        if index.exists():  # Only now is every blob that it names safe on the disk.
            index.replace(store.path / "index")
        snapshot = Snapshot(
            head=head,
            on=await repository.current_branch() if repository else None,
            folder=folder,
            substitutions=substitutions,
            submodules=listing.submodules,
            refs=await repository.refs() if repository else {},
            settings=settings,
            ignored=innermost(listing.ignored),
            ignored_copies=await self.fingerprints.of(self.selection.to_copy(listing.ignored)),
            private_ignores=await repository.private_ignores() if repository else "",
            secret=sorted(listing.secret),
        )
        return snapshot, anchor

    async def _read_listing(
        self, listing: Listing, head: CommitId | None, settings: Mapping[str, str], index: Path
    ) -> dict[str, str]:
        git = self.git_on_folder(settings, index)
        for leftover in (index, Path(f"{index}.lock")):
            leftover.unlink(missing_ok=True)
        wanted = [
            p for p in listing.files if p not in listing.secret and self.selection.is_wanted(p)
        ]
        if not wanted:
            return {}
        with suppress(FileNotFoundError):
            shutil.copy2(self.store.path / "index", index)
        if not (index.exists() and await git.succeeds("ls-files", "--", ".git")):
            index.unlink(missing_ok=True)
            if head:  # Git leaves line endings alone if the index shows them to be committed so.
                await git("read-tree", head)
        return with_known_modes(await self.read_files(wanted, git), listing.modes, settings)

    async def _as_git_stores(
        self, shown: dict[str, str], committed: dict[str, str], listing: Listing
    ) -> dict[str, str]:
        """The folder's entries, with each substituted path as git has it."""
        changed = [path for path, entry in shown.items() if committed.get(path) != entry]
        filtered: Collection[str] = ()
        if self.repository:
            filtered = await filters.attribute("filter", changed, self.repository, self.store, None)
        stored = {path: entry for path, entry in shown.items() if path not in filtered}
        if submodules := listing.submodules:
            stored = {path: e for path, e in stored.items() if not beneath(path, submodules)}
            outermost = (path for path in submodules if not beneath(names.parent(path), submodules))
            stored |= {path: f"{GITLINK} {submodules[path]}" for path in outermost}
        for path in committed.keys() - stored.keys():
            if path in filtered or path in listing.as_committed or self.selection.is_withheld(path):
                stored[path] = committed[path]
        return stored

    def _readable(self, paths: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """The mode, size and date of each path that is a file or a link, and not behind a link."""
        is_plain = cache(lambda folder: real(self.top / folder) == self.top / folder)
        found: dict[str, tuple[int, ...]] = {}
        for path in paths:
            with suppress(OSError):
                mode = (seen := os.lstat(whole := f"{self.top}/{path}")).st_mode
                is_file = stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and os.access(whole, os.R_OK))
                if is_file and is_plain(names.parent(path)):
                    found[path] = mode, seen.st_size, seen.st_ctime_ns
        return found

    def _git_folders_outside(self) -> list[Path]:
        common = self.repository.common if self.repository else self.top
        return [] if within(common, [self.top]) else [common]

    def _unwatched(self, ignored: Sequence[str]) -> set[str]:
        common = self.repository.common if self.repository else self.top / ".git"
        large = (f"{common}/{name}" for name in ("objects", "lfs", "logs"))
        return {*large, *(f"{self.top}/{path}" for path in ignored)}


async def with_uncommitted(store: ObjectStore, commit: CommitId, tree: TreeId) -> CommitId:
    """The commit itself if `tree` is its tree, and else a commit of the difference on top of it."""
    if tree == await store.tree_of(commit):
        return commit
    return await store.synthetic_commit(tree, commit, message=UNCOMMITTED)


def with_known_modes(
    files: dict[str, str], modes: Mapping[str, str], settings: Mapping[str, str]
) -> dict[str, str]:
    """Where git is told that the disk's modes mean nothing, give each file the one it had."""
    distrusted = [key for key in ("core.filemode", "core.symlinks") if key in settings]
    distrusted = [key for key in distrusted if settings[key].lower() in _FALSE]
    for path, entry in files.items() if distrusted else ():
        mode, blob = entry.split()
        known = modes.get(path, "100644")
        setting = "core.filemode" if known.startswith("100") else "core.symlinks"
        if mode.startswith("100") and known != GITLINK and setting in distrusted:
            files[path] = f"{known} {blob}"
    return files


async def _in_index(git: Git, *paths: str) -> dict[str, str]:
    """The index's entries for these paths, or for all if none is given."""
    rows = (line.split("\t", 1) for line in await git.fields("ls-files", "-s", "--", *paths))
    return {path: about.rpartition(" ")[0] for about, path in rows}


def _difference(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    gone: dict[str, str | None] = dict.fromkeys(old.keys() - new.keys())
    return gone | {path: entry for path, entry in new.items() if old.get(path) != entry}
