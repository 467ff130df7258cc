"""The operator's folder as it is now, as a tree that a copy can be made from."""

import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import anyio

from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import Git, terminated
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.repository import PREFIX, Repository, operators_git
from connector_codex.runtime.workspace.store import Store, beneath
from connector_codex.system.paths import real, within
from connector_codex.system.processes import run, utility

CLOCK_SLACK = 2
"""Seconds by which a file system may date a change too early."""
MAX_PRUNED = 200

_SUBMODULE = "160000"


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    commit: str
    """Its HEAD. If it has none, a commit of our making."""
    tree: str
    """That commit with the uncommitted work, and with submodules and large files filled in."""
    quiet: tuple[str, ...]
    """Where those two differ though nobody has made a change."""
    extras: Mapping[str, str]
    """What git ignores and a copy gets all the same, each with a sign of its state."""
    on: str | None
    """The branch that is checked out."""
    branches: Mapping[str, str]
    """Those that scopes may have made."""
    ignores: str


@dataclass
class _Listing:
    files: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    as_committed: set[str] = field(default_factory=set)
    """Tracked, but git is told not to look at them, or the submodule is not checked out."""
    submodules: set[str] = field(default_factory=set)


class Project:
    def __init__(
        self,
        folder: Path,
        top: Path,
        git: Git,
        store: Store,
        *,
        secrets: Iterable[Path],
        includes: Iterable[Path],
        uncommitted: bool,
    ) -> None:
        self.folder, self.top = folder, top
        self.store = store
        self.repository: Repository | None = None
        self.inner = self.relative(folder)
        self.withheld = sorted({self.relative(p) for p in map(real, secrets) if within(p, [top])})
        self.branching = anyio.Lock()
        """Held from choosing a branch's name to making it, or two scopes could choose the same."""
        self._git = git
        places = (real(path.parent) / path.name for path in includes)
        self._includes = {self.relative(path) for path in places if within(path, [top])}
        self._roots = self._includes | ({self.inner} if uncommitted else set())
        self._takes_dependencies = uncommitted
        self._latest: Snapshot | None = None
        self._ignored: list[str] = []
        self._seen = 0.0
        self._lock = anyio.Lock(fast_acquire=True)

    def relative(self, path: Path) -> str:
        return "/".join(path.relative_to(self.top).parts)

    def is_secret(self, path: str) -> bool:
        return names.is_cotals(path) or beneath(path, self.withheld)

    async def open(self) -> Repository | None:
        if self.repository is None:
            self.repository = await Repository.find(self._git, self.top)
        await self.store.create(self.repository.object_format if self.repository else "sha1")
        return self.repository

    async def snapshot(self) -> Snapshot:
        """Quick if nothing has changed."""
        async with self._lock:
            if self._latest is None or not self.store.keeps("project") or await self._has_changed():
                self._latest = None
                began = time.time() - CLOCK_SLACK
                await self.open()
                self._latest, self._seen = await self._take(), began
            elif self._latest.extras:
                self._latest = replace(self._latest, extras=await self._signs(self._latest.extras))
            return self._latest

    async def lend(self, *commits: str) -> None:
        """Bring more of the repository's history into the store."""
        assert self.repository
        await self.repository.lend(commits, self.store, self.withheld)

    async def files_now(self, paths: Collection[str], store: Store, index: Path) -> dict[str, str]:
        """Those of the paths that are files which we can read, as entries of a tree."""
        present = await anyio.to_thread.run_sync(self._readable, paths, abandon_on_cancel=True)
        git = (await self.on_its_files(store)).using(GIT_INDEX_FILE=index)
        Path(f"{index}.lock").unlink(missing_ok=True)
        stale = {*await git.fields("ls-files")} - {*present}
        await git("update-index", "-z", "--force-remove", "--stdin", stdin=terminated(stale))
        options = ("--add", "--remove", "--replace", "-z", "--stdin")
        await git("update-index", *options, stdin=terminated(present))
        return await store.staged(index)

    async def on_its_files(self, store: Store) -> Git:
        """Our repository's git, which has no filters, with the operator's files as its own."""
        git = store.git.using(self.top, GIT_WORK_TREE=self.top)
        if self.repository and (endings := await self.repository.setting("core.autocrlf")):
            setting = {"GIT_CONFIG_KEY_0": "core.autocrlf", "GIT_CONFIG_VALUE_0": endings}
            return git.using(None, GIT_CONFIG_COUNT=1, **setting)
        return git

    async def _has_changed(self) -> bool:
        places = [self.top, *([self.repository.common] if self.repository else [])]
        skipped = ["-path", "*/.git/objects", "-o", "-path", "*/.git/lfs"]
        for path in self._ignored[:MAX_PRUNED]:
            skipped += ["-o", "-path", str(self.top) + names.as_pattern(path)]
        roots = places[:1] if within(places[-1], places[:1]) else places
        with dated(self._seen, self.store.drafts) as stamp:
            newer = ("-cnewer", stamp, "-print", "-quit")
            done = await run(utility("find", *roots, *newer, "-o", "(", *skipped, ")", "-prune"))
        return bool(done.out)

    async def _take(self) -> Snapshot:
        store, repository = self.store, self.repository
        head = await repository.head() if repository else None
        if head:
            await self.lend(head)
        committed = await store.entries(head) if head else {}
        listing = _Listing()
        if self._roots:
            await self._list("", listing)
        index = store.path / "index"
        if head and self._roots and not index.exists():
            # Git leaves a file's line endings alone if the index shows them to be committed so.
            await store.git.using(GIT_INDEX_FILE=index)("read-tree", head)
        files = await self.files_now([*filter(self._is_wanted, listing.files)], store, index)
        kept = await anyio.to_thread.run_sync(self._still_as_committed, committed, files, listing)
        await self._release(kept | files)
        tree = await store.write(kept | files)
        changed = [path for path in files if path in committed and files[path] != committed[path]]
        filtered = await repository.filters(changed) if repository and changed else {}
        commit = head or await store.stand_in(await store.write({}) if repository else tree)
        await store.keep("project", [commit], [tree])
        self._ignored = _innermost(listing.ignored)
        cotals = filter(names.is_cotals, committed)
        return Snapshot(
            commit=commit,
            tree=tree,
            quiet=tuple(sorted({*self.withheld, *cotals, *listing.submodules, *filtered})),
            extras=await self._signs(self._extras(listing.ignored)),
            on=await repository.current_branch() if repository else None,
            branches=await repository.refs(PREFIX) if repository else {},
            ignores=await self._ignores(),
        )

    async def _release(self, entries: Mapping[str, str]) -> None:
        """An ordinary file may happen to have the content of one that is withheld."""
        store, withheld = self.store, self.store.withheld()
        if self.repository and (shown := withheld & {e.split()[1] for e in entries.values()}):
            store.release(shown)
            await self.repository.beside(store).pack(shown, [], store.path)

    async def _list(self, prefix: str, listing: _Listing) -> None:
        """Add one repository's files, and then those of the repositories inside it."""
        git = operators_git(self._git, self.top / prefix)
        if not (prefix or self.repository):
            git = git.using(GIT_DIR=self.store.path, GIT_INDEX_FILE=self.store.path / "no-index")
        elif prefix and not await git.holds("rev-parse", "--git-dir"):
            listing.as_committed.add(prefix.rstrip("/"))
            return
        inner = []
        for line in await git.fields("ls-files", "-v", "-s"):
            about, path = line.split("\t", 1)
            if about.split()[1] == _SUBMODULE:
                listing.submodules.add(prefix + path)
                inner.append(f"{prefix}{path}/")
            elif about[0] == "S" or about[0].islower():
                listing.as_committed.add(prefix + path)
            else:
                listing.files.append(prefix + path)
        others = ["--others", "--exclude-standard", *(f"-x{name}" for name in names.NEVER_WORK)]
        for path in await git.fields("ls-files", *others):
            (inner if path.endswith("/") else listing.files).append(prefix + path)
        ignored = await git.fields("ls-files", *others, "--ignored", "--directory")
        listing.ignored += [prefix + path.rstrip("/") for path in ignored]
        for path in inner:
            if real(self.top / path) == self.top / path and os.access(self.top / path, os.X_OK):
                await self._list(path, listing)

    def _is_wanted(self, path: str) -> bool:
        if self.is_secret(path):
            return False
        return path in self._includes or (
            beneath(path, self._roots) and not names.is_env_file(path)
        )

    def _readable(self, paths: Iterable[str]) -> list[str]:
        is_plain = cache(lambda folder: real(self.top / folder) == self.top / folder)
        found = []
        for path in paths:
            with suppress(OSError):
                mode = os.lstat(whole := f"{self.top}/{path}").st_mode
                is_file = stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and os.access(whole, os.R_OK))
                if is_file and is_plain(path.rpartition("/")[0]):
                    found.append(path)
        return found

    def _still_as_committed(
        self, committed: dict[str, str], files: Collection[str], listing: _Listing
    ) -> dict[str, str]:
        """All but what the operator has deleted or replaced, and what is withheld."""
        tracked = {*listing.files}

        def stays(path: str) -> bool:
            if not self._is_wanted(path):
                return not self.is_secret(path)
            if path in listing.as_committed or path in listing.submodules:
                return True  # A submodule's files take the place of its entry.
            try:
                mode = (self.top / path).lstat().st_mode
            except OSError as error:
                return isinstance(error, PermissionError)
            return (
                path in tracked and stat.S_ISREG(mode) and not os.access(self.top / path, os.R_OK)
            )

        return {path: e for path, e in committed.items() if path not in files and stays(path)}

    def _extras(self, ignored: Sequence[str]) -> list[str]:
        def is_needed(path: str) -> bool:
            above = beneath(self.inner, [path.rpartition("/")[0]])
            near = above or beneath(path, [self.inner]) or path.endswith("node_modules")
            return self._takes_dependencies and near and names.is_dependency(self.top, path)

        innermost = {*_innermost(ignored)}
        found = {path for path in ignored if is_needed(path)}
        found |= {p for p in innermost if beneath(p, self._includes) and not names.is_env_file(p)}
        found |= {path for path in self._includes if beneath(path, innermost)}
        outermost = (path for path in found if not beneath(path.rpartition("/")[0], found))
        return sorted(path for path in outermost if not self.is_secret(path))

    async def _signs(self, extras: Iterable[str]) -> dict[str, str]:
        def signs() -> dict[str, str]:
            return {
                p: _sign(self.top / p, deep=not names.is_dependency(self.top, p)) for p in extras
            }

        return await anyio.to_thread.run_sync(signs, abandon_on_cancel=True)

    async def _ignores(self) -> str:
        own = await self.repository.private_ignores() if self.repository else ""
        return terminated([own, *names.NEVER_WORK, ".cotal"], "\n")


@contextmanager
def dated(moment: float, folder: Path) -> Iterator[str]:
    """A file for `find` to compare dates with."""
    with writing(folder):
        stamp = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
    with stamp:
        os.utime(stamp.name, (moment, moment))
        yield stamp.name


def _innermost(paths: Sequence[str]) -> list[str]:
    """Git also lists a folder as ignored when it merely holds nothing else."""
    parents = {path.rpartition("/")[0] for path in paths}
    return [path for path in paths if path not in parents]


def _sign(path: Path, *, deep: bool) -> str:
    """Changes when a package comes or goes, and not when a tool writes its cache."""
    places = [path]
    with suppress(OSError):
        folders = [path, *path.glob("lib/python*/site-packages")]
        inside = path.rglob("*") if deep else (each for f in folders for each in f.iterdir())
        if path.is_dir() and not path.is_symlink():
            places = [p for p in inside if deep or not p.name.startswith((".", "__pycache__"))]
    digest = hashlib.sha256()
    for place in sorted(places):
        with suppress(OSError):
            status = place.lstat()
            is_package = not deep and stat.S_ISDIR(status.st_mode) and place.name[0] != "@"
            digest.update(
                repr((place, status.st_ino if is_package else status.st_mtime_ns)).encode()
            )
    return digest.hexdigest()[:16]
