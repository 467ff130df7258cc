"""Listing the operator's folder, and choosing which of its paths a copy gets."""

import os
import stat
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from connector_codex.runtime import secret_files
from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace import filters, names
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import (
    GITLINK,
    ObjectStore,
)
from connector_codex.runtime.workspace.once_ignored import once_ignored
from connector_codex.runtime.workspace.repository import (
    Repository,
    operators_git,
)
from connector_codex.system.paths import real, within


@dataclass
class Listing:
    """The paths in the operator's folder, by what git makes of them."""

    files: list[str] = field(default_factory=list)
    modes: dict[str, str] = field(default_factory=dict)
    """The mode in the index of each tracked file."""
    ignored: list[str] = field(default_factory=list)
    secret: set[str] = field(default_factory=set)
    as_committed: set[str] = field(default_factory=set)
    """Tracked, but git is told not to look at them, or the submodule is not checked out."""
    submodules: dict[str, str] = field(default_factory=dict)
    index_hash: int = 0
    """A hash of what the operator's index lists."""


class Selection:
    """Which paths senders get, and which are kept from them. Paths are from `top`."""

    def __init__(
        self,
        folder: Path,
        top: Path,
        *,
        secrets: Iterable[Path],
        includes: Iterable[Path],
        gives_uncommitted: bool,
    ) -> None:
        """`top` is the top of the working tree that holds `folder`, or else `folder` itself."""
        self.folder, self.top = folder, top
        self.inner = self.relative(folder)
        self.withheld = sorted({self.relative(p) for p in map(real, secrets) if within(p, [top])})
        places = (real(path.parent) / path.name for path in includes)
        self.includes = {self.relative(path) for path in places if within(path, [top])}
        self.gives_uncommitted = gives_uncommitted
        self._roots = self.includes | ({self.inner} if gives_uncommitted else set())

    def relative(self, path: Path) -> str:
        return "/".join(path.relative_to(self.top).parts)

    def is_withheld(self, path: str) -> bool:
        return names.is_cotals(path) or beneath(path, self.withheld)

    def is_private(self, path: str, copied: str) -> bool:
        """Whether a file is left out of the ignored folder `copied`, which a copy gets."""
        if self.is_withheld(path) or path in self.includes:
            return self.is_withheld(path)
        if beneath(path, self.includes):
            return secret_files.is_settings(path)
        inner = path.removeprefix(f"{copied}/")
        return secret_files.is_settings(path) or secret_files.is_secret_in_installation(
            inner, f"{self.top}/{path}"
        )

    def is_opened(self, path: str) -> bool:
        """Whether the operator has named the file, or a folder above it unless it is settings."""
        in_named_folder = beneath(path, self.includes) and not secret_files.is_settings(path)
        return path in self.includes or in_named_folder

    def is_wanted(self, path: str) -> bool:
        """Whether a copy gets the path as it is in the folder, unless it is a secret file."""
        return beneath(path, self._roots) and not self.is_withheld(path)

    def to_copy(self, ignored: Sequence[str]) -> list[str]:
        """What a copy gets of the ignored paths: dependencies, generated code, and includes."""

        def is_needed(path: str) -> bool:
            above = beneath(self.inner, [names.parent(path)])
            near = above or beneath(path, [self.inner]) or path.endswith("node_modules")
            if not (self.gives_uncommitted and near):
                return False
            return names.is_dependency(self.top, path) or names.is_generated(self.top / path)

        leaves = {*innermost(ignored)}
        found = {path for path in ignored if is_needed(path)}
        found |= {p for p in leaves if self.is_opened(p)}
        found |= {path for path in self.includes if beneath(path, leaves)}
        outermost = (path for path in found if not beneath(names.parent(path), found))
        return sorted(path for path in outermost if not self.is_withheld(path))

    def still_as_committed(
        self, committed: dict[str, str], files: Collection[str], listing: Listing
    ) -> dict[str, str]:
        """The committed entries that the folder was not read for, and has not lost or replaced."""

        def stays(path: str) -> bool:
            if path in listing.secret or not self.is_wanted(path):
                return not self.is_withheld(path)
            if path in listing.as_committed:
                return True
            try:
                mode = (self.top / path).lstat().st_mode
            except OSError as error:
                return isinstance(error, PermissionError)
            is_closed = stat.S_ISREG(mode) and not os.access(self.top / path, os.R_OK)
            return is_closed and path in listing.modes

        return {path: e for path, e in committed.items() if path not in files and stays(path)}


@dataclass(frozen=True)
class Lister:
    selection: Selection
    git: Git
    store: ObjectStore
    repository: Repository | None

    async def list_folder(self) -> Listing:
        listing = Listing()
        await self._list("", listing)
        await self._set_secrets_apart(listing)
        return listing

    async def _list(self, prefix: str, listing: Listing) -> None:
        """Add one repository's files, and then those of the repositories inside it."""
        git = operators_git(self.git, self.selection.top / prefix)
        if not (prefix or self.repository):
            git = git.using(GIT_DIR=self.store.path, GIT_INDEX_FILE=self.store.path / "no-index")
        tracked, inner = [], []
        index = await git("ls-files", "-z", "-v", "-s")
        if not prefix:
            listing.index_hash = hash(index)
        for line in index.split("\0")[:-1]:
            about, path = line.split("\t", 1)
            tracked.append(path)
            flag, listing.modes[prefix + path] = about.split()[:2]
            if listing.modes[prefix + path] == GITLINK:
                inner.append(prefix + path)
            elif flag == "S" or flag.islower():
                listing.as_committed.add(prefix + path)
            else:
                listing.files.append(prefix + path)
        rules = (f"-x{pattern}" for pattern in names.installed_patterns(tracked))
        others = ["--others", "--exclude-standard", *rules]
        untracked = await git.fields("ls-files", *others)
        environments = names.environments_among(untracked, tracked)
        for path in untracked:
            if not beneath(path, environments):
                (inner if path.endswith("/") else listing.files).append(prefix + path.rstrip("/"))
        ignored = await git.fields("ls-files", *others, "--ignored", "--directory")
        ignored = [path for path in ignored if not beneath(path, environments)]
        listing.ignored += [prefix + path.rstrip("/") for path in (*ignored, *environments)]
        if prefix or self.repository:
            concealed = await filters.concealed([*tracked, *untracked], git, self.store)
            listing.secret |= {prefix + path for path in concealed}
        for path in inner:
            await self._list_inner(path, listing)

    async def _list_inner(self, path: str, listing: Listing) -> None:
        place = self.selection.top / path
        git = operators_git(self.git, place)
        is_open = real(place) == place and os.access(place, os.X_OK)
        if not (is_open and await git.succeeds("rev-parse", "--git-dir")):
            listing.as_committed.add(path)
            return
        if listing.modes.get(path) == GITLINK:
            head = await git("rev-parse", "-q", "--verify", "HEAD", ok=(0, 1))
            if not (head and self.selection.is_wanted(path)):
                listing.as_committed.add(path)
                return
            listing.submodules[path] = head
        await self._list(f"{path}/", listing)

    async def _set_secrets_apart(self, listing: Listing) -> None:
        """Find the listed files that are secret, or that git ignored until its rules changed."""
        untracked = {path for path in listing.files if path not in listing.modes}
        ignored = innermost(listing.ignored)
        if found := await once_ignored(untracked, ignored, self.store, self.repository):
            hidden = {path for path in untracked if beneath(path, found)}
            in_use = names.folders_of(listing.modes)
            whole = found - in_use
            listing.ignored += sorted(whole | {p for p in hidden if not beneath(p, whole)})
            listing.files = [path for path in listing.files if path not in hidden]
            untracked -= hidden

        def search() -> set[str]:
            keys = (
                path
                for path in untracked
                if secret_files.holds_private_key(self.selection.top / path)
            )
            return {*keys, *filter(secret_files.is_secret, listing.files)}

        suspects = listing.secret | await anyio.to_thread.run_sync(search, abandon_on_cancel=True)
        listing.secret = {path for path in suspects if not self.selection.is_opened(path)}


def innermost(paths: Sequence[str]) -> list[str]:
    """Git also lists a folder as ignored when it merely holds nothing else."""
    parents = {*map(names.parent, paths)}
    return [path for path in paths if path not in parents]
