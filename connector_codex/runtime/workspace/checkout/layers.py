"""What git ignores and a copy gets all the same: dependencies, and whatever `--include` names.

A large folder is copied once, into a *layer* in the state folder. Each copy that has it mounts an
overlay with the layer below and its own files above, so it pays only for what it changes. A layer
is never written again. When the operator installs something a new one is made, which shares the
unchanged files with the last by hard links.

Small folders are copied into each copy, and so are large ones where overlays do not work.
"""

import filecmp
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import anyio

from connector_codex.runtime.faults import writing
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.fingerprints import digest_of, files_of, source_of
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.system import disk
from connector_codex.system.paths import real

LARGE_FILES = 200
LARGE_BYTES = 2 * 2**20
"""A folder with more files or more bytes than these goes into a layer."""

_TOOL_CACHES = ("node_modules/.vite", "node_modules/.vite-temp", "node_modules/.cache")
"""Tools rename folders in these, which an overlay refuses for a folder of its lower layer."""


@dataclass(frozen=True)
class Layer:
    folder: Path
    paths: Collection[str]


class Layers:
    """One project's layers, each in a folder named for the state of what it holds."""

    def __init__(self, project: Project, policy: Policy, folder: Path) -> None:
        self.folder = folder
        self._project = project
        self._policy = policy
        self._newest: tuple[object, Layer | None] | None = None
        self._lock = anyio.Lock(fast_acquire=True)

    async def newest(self, now: Snapshot) -> Layer | None:
        """The layer with the operator's large folders as they are now. It is made if need be."""
        async with self._lock:
            state, layer = self._newest or (None, None)
            if state != now.ignored_copies or (layer and not layer.folder.exists()):
                top = self._project.top
                large = await anyio.to_thread.run_sync(
                    lambda: [path for path in now.ignored_copies if _is_large(top, path)]
                )
                is_of_use = large and await self._policy.can_mount_overlays()
                layer = await self._make(large, now) if is_of_use else None
                self._newest = now.ignored_copies, layer
            return layer

    async def remove_unused(self, in_use: Callable[[], Collection[str | None]]) -> None:
        """Delete each layer that is neither the newest nor named by `in_use`."""
        async with self._lock:
            newest = self._newest and self._newest[1]
            kept = {*in_use(), newest.folder.name if newest else None}
            async with self._project.store.temp_dir() as gone:
                for folder in [each for each in self.folder.glob("*") if each.name not in kept]:
                    folder.rename(gone / folder.name)
                await disk.remove(gone)

    async def copy(self, path: str, target: Path, unchanged_in: Path | None = None) -> None:
        """Copy one ignored path of the operator's to a place that no command can reach.

        Secrets stay out, as does whatever cannot be read. Dates are kept, since build tools go by
        them. A file that `unchanged_in` has already is linked instead.
        """
        project = self._project
        # Some installers give all files one date, so two versions of a file may look alike.
        trusts_dates = not names.is_dependency(project.top, path)

        def copy_all() -> None:
            pending = [(str(source_of(project.top, path)), "")]
            while pending:
                anyio.from_thread.check_cancelled()
                source, inner = pending.pop()
                earlier = f"{unchanged_in}{inner}" if unchanged_in else None
                with suppress(FileNotFoundError, PermissionError):
                    if _copy_one(source, f"{target}{inner}", earlier, trusts_dates=trusts_dates):
                        found = (f"/{name}" for name in os.listdir(source))  # noqa: PTH208
                        pending += (
                            (source + name, inner + name)
                            for name in found
                            if not self.leaves_out(path + inner + name, path)
                        )

        if real((place := project.top / path).parent) == place.parent:
            target.parent.mkdir(parents=True, exist_ok=True)
            async with disk.sparing_the_reserve(project.store.temp):
                await anyio.to_thread.run_sync(copy_all)

    def leaves_out(self, inner: str, path: str) -> bool:
        """Whether a file or folder inside the ignored `path` is not copied with it."""
        return inner.endswith(_TOOL_CACHES) or self._project.selection.is_private(inner, path)

    async def _make(self, paths: list[str], now: Snapshot) -> Layer:
        rules = self._project.selection.withheld, sorted(self._project.selection.includes)
        state = [(path, now.ignored_copies[path]) for path in paths], rules
        folder = self.folder / digest_of(state)
        if not folder.exists():
            last = self._newest and self._newest[1]
            earlier = last.folder if last else next(self.folder.glob("*"), None)
            async with self._project.store.temp_dir() as temp:
                for path in paths:
                    await self.copy(path, temp / "layer" / path, earlier and earlier / path)
                with writing(self.folder):
                    (temp / "layer").mkdir(exist_ok=True)
                    await disk.flush_tree(temp / "layer")
                    self.folder.mkdir(parents=True, exist_ok=True)
                    (temp / "layer").rename(folder)
        return Layer(folder, paths)


def packages_in(folder: Path) -> dict[str, str]:
    """The packages in a dependency folder, with Node's versions. An emptied one does not count.

    It may be a sender's folder, so no link is followed.
    """

    def inside(place: str | Path) -> list[os.DirEntry[str]]:
        with suppress(OSError):
            return [] if Path(place).is_symlink() else [*islice(os.scandir(place), 10_000)]
        return []

    entries = inside(folder)
    for python in inside(folder / "lib") if entries else ():
        if python.name.startswith("python"):
            entries = inside(f"{python.path}/site-packages") if inside(python.path) else []
    named = {entry.name: entry for entry in entries if not entry.name.startswith((".", "_"))}
    for scope in [name for name in named if name.startswith("@")]:
        named |= {f"{scope}/{entry.name}": entry for entry in inside(named.pop(scope).path)}
    return {
        name: _version(Path(entry))
        for name, entry in named.items()
        if not entry.is_dir(follow_symlinks=False) or inside(entry.path)
    }


def _version(package: Path) -> str:
    """The link that pnpm makes has the version in its target."""
    with suppress(OSError):
        return ascii(str(package.readlink()))
    with suppress(OSError):
        flags, manifest = os.O_NOFOLLOW | os.O_NONBLOCK, package / "package.json"
        with open(manifest, "rb", opener=lambda name, _: os.open(name, flags)) as file:
            if found := re.search(rb'"version": *"([ -!#-~]*)"', file.read(2**16) or b""):
                return found[1].decode()
    return ""


def _is_large(top: Path, path: str) -> bool:
    """It goes by the files of the fingerprint, so it is the same for as long as that is."""
    files = files_of(source := source_of(top, path), is_dependency=names.is_dependency(top, path))
    sizes = [seen.st_size for _, seen in islice(files, LARGE_FILES + 1)]
    return source.is_dir() and (len(sizes) > LARGE_FILES or sum(sizes) > LARGE_BYTES)


def _copy_one(source: str, target: str, earlier: str | None, *, trusts_dates: bool) -> bool:
    """Copy a file or a link, or make a folder. Returns whether it was a folder.

    It uses `os` on strings, since `Path` would take as long as the copying.
    """
    seen = os.lstat(source)
    if stat.S_ISDIR(seen.st_mode):
        os.mkdir(target, stat.S_IMODE(seen.st_mode) | 0o700)  # noqa: PTH102
        return True
    if stat.S_ISLNK(seen.st_mode):
        os.symlink(os.readlink(source), target)  # noqa: PTH115, PTH211
    elif stat.S_ISREG(seen.st_mode):
        mode = seen.st_mode & ~0o7000 | 0o600
        with suppress(OSError):
            old = os.lstat(earlier or "")
            looks = mode, seen.st_size, seen.st_mtime_ns
            if (old.st_mode, old.st_size, old.st_mtime_ns) == looks and (
                trusts_dates or filecmp.cmp(source, earlier or "", shallow=False)
            ):
                os.link(earlier or "", target, follow_symlinks=False)
                return False
        shutil.copyfile(source, target)
        os.chmod(target, stat.S_IMODE(mode))  # noqa: PTH101
        os.utime(target, ns=(seen.st_atime_ns, seen.st_mtime_ns))
    return False
