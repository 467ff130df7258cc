"""Putting dependencies and included folders into one copy, and seeing what has become of them.

They are written from outside, so only while nothing of the scope runs and the copy is unmounted.
"""

import os
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import anyio

from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.checkout.folder import AsCopied, CopyFolder
from connector_codex.runtime.workspace.checkout.layers import Layers, packages_in
from connector_codex.runtime.workspace.fingerprints import (
    INSTALLERS_NOTES,
    digest_of,
    files_of,
    source_of,
)
from connector_codex.runtime.workspace.objects import TreeId
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.task import Task
from connector_codex.system import disk
from connector_codex.system.paths import make_way, real


class IgnoredCopies:
    def __init__(self, copy: CopyFolder, project: Project, layers: Layers) -> None:
        self._copy = copy
        self._project = project
        self._layers = layers

    def stale(self, task: Task, now: Snapshot) -> list[str]:
        """What the copy lacks, has an older one of, or has although the operator no longer does."""
        copy = self._copy
        has_lost_its_layer = copy.storage.layer is not None and copy.namespace is None
        return [
            path
            for path in {*now.ignored_copies, *task.ignored_copies}
            if has_lost_its_layer
            or task.ignored_copies.get(path) != now.ignored_copies.get(path)
            or not os.path.lexists(copy.view / path)
        ]

    async def damaged(self, task: Task, now: Snapshot, changed: Collection[str]) -> list[str]:
        """What the copy was given and has lost, and the dependency folders that have lost a part.

        If the task has `changed` which packages the project has, a few may be gone on purpose. If
        it has changed anything, it may have patched or generated a file there on purpose.
        """
        top, copied = self._project.top, self._copy.storage.ignored
        is_deliberate = any(map(names.is_manifest, changed))

        def is_damaged(path: str) -> bool:
            if not os.path.lexists(self._copy.view / path):
                return True
            if not names.is_dependency(top, path):
                return False
            wanted = copied[path].packages if path in copied else packages_in(real(top / path))
            missing = wanted.keys() - self._packages(path)
            if missing or is_deliberate:
                return len(missing) > (len(wanted) // 2 if is_deliberate else 0)
            is_current = task.ignored_copies[path] == now.ignored_copies[path]
            return is_current and self._has_lost_a_file(path, counts_edits=not changed)

        given = task.ignored_copies.keys() & now.ignored_copies
        return await anyio.to_thread.run_sync(lambda: [*filter(is_damaged, given)])

    def installed_here(self, paths: Iterable[str]) -> list[str]:
        """The packages that the scope added to these folders, or has in a version of its own."""
        top, copied, found = self._project.top, self._copy.storage.ignored, []
        for path in (each for each in paths if names.is_dependency(top, each)):
            given = copied[path].packages if path in copied else {}
            known = {*given.items(), *packages_in(real(top / path)).items()}
            pythons = {name.partition("-")[0] for name in given if name.endswith("-info")}
            for name, _ in self._packages(path).items() - known:
                if not name.endswith("-info"):
                    found.append(name)
                elif name.partition("-")[0] in pythons:
                    found.append(name.rpartition(".")[0])
        return sorted(found)

    async def written(self) -> set[str]:
        """Those in which a command has written more than tools' caches."""
        copied = self._copy.storage.ignored
        return await anyio.to_thread.run_sync(
            lambda: {path for path in copied if self._digest(path) != copied[path].digest}
        )

    async def install(
        self, paths: Collection[str], now: Snapshot, kept: Collection[str] = ()
    ) -> int:
        """Make these paths as the operator has them, apart from the files to be `kept`.

        The copy gets the newest layer, so the paths must include all that are `stale`. Returns the
        bytes by which the copy grew.
        """
        copy, layer, grown = self._copy, await self._layers.newest(now), 0
        copied = dict(copy.storage.ignored)
        # What has gone goes first, since it may lie in a folder that is new.
        for path in sorted(paths, key=now.ignored_copies.__contains__):
            target, is_wanted = copy.root / path, path in now.ignored_copies
            copied.pop(path, None)
            if real(target.parent) != target.parent:  # A sender's link would lead out of the copy.
                continue
            async with self._project.store.temp_dir() as folder:
                staged, old = folder / "new", folder / "old"
                is_layered = layer and path in layer.paths and not self._hides_the_layer(path)
                if is_wanted and not is_layered:
                    await self._layers.copy(path, staged)
                for file in (each for each in kept if names.beneath(each, [path])):
                    _link(copy.root / file, Path(f"{staged}{file.removeprefix(path)}"), folder)
                with suppress(OSError):  # A file of the task's may be where a folder is needed.
                    if os.path.lexists(target):
                        target.rename(old)
                    if os.path.lexists(staged):
                        grown += await disk.size_of([] if staged.is_symlink() else [staged])
                        target.parent.mkdir(parents=True, exist_ok=True)
                        staged.rename(target)
                grown -= await disk.size_of([] if old.is_symlink() else [old])
            if is_wanted:
                copied[path] = await anyio.to_thread.run_sync(self._as_copied, path)
            else:
                with suppress(OSError):  # Git could not remove the folders that held only this.
                    for above in Path(path).parents[:-1]:
                        (copy.root / above).rmdir()
        name = layer.folder.name if layer else None
        copy.storage = copy.storage.model_copy(update={"layer": name, "ignored": copied})
        return max(0, grown)

    async def date_sources(self, files: TreeId, now: Snapshot, *, is_new: bool) -> None:
        """Date the copy's files so that a build tool can tell what the operator's output lacks.

        A file with the operator's content gets the operator's date, and any other gets the present.
        Only in a new copy does a date go back, since an old one may have output of its own.
        """
        store, top, root = self._project.store, self._project.top, self._copy.root
        differing = await store.changes(now.folder.files, files)
        paths = await store.paths(files)

        def set_dates() -> None:
            plain = {at for at in {"", *names.folders_of(paths)} if real(root / at) == root / at}
            for path in (path for path in paths if names.parent(path) in plain):
                with suppress(OSError):
                    ours, theirs = f"{root}/{path}", f"{top}/{path}"
                    date = time.time_ns() if path in differing else os.lstat(theirs).st_mtime_ns
                    if date > (had := os.lstat(ours).st_mtime_ns) or (is_new and date != had):
                        os.utime(ours, ns=(date, date), follow_symlinks=False)

        await anyio.to_thread.run_sync(set_dates)

    def _as_copied(self, path: str) -> AsCopied:
        packages = packages_in(real(self._project.top / path))
        return AsCopied(digest=self._digest(path), packages=packages)

    def _has_lost_a_file(self, path: str, *, counts_edits: bool) -> bool:
        """Compare a dependency folder with the operator's, which is as it was when copied."""
        own, source = self._copy.root / path, source_of(self._project.top, path)
        if real(own) != own or not own.is_dir():
            return False
        ours = dict(files_of(self._copy.view / path, is_dependency=True))
        for inner, theirs in files_of(source, is_dependency=True):
            seen, is_file = ours.get(inner), stat.S_ISREG(theirs.st_mode)
            if seen and not (counts_edits and is_file and _looks(seen) != _looks(theirs)):
                continue
            steps = (path + inner, *names.folders_of([path + inner]))
            is_readable = is_file and os.access(f"{source}{inner}", os.R_OK)
            if (
                (is_readable or stat.S_ISLNK(theirs.st_mode))
                and not inner.endswith(INSTALLERS_NOTES)
                and not any(self._layers.leaves_out(s, path) for s in steps if len(s) > len(path))
            ):
                return True
        return False

    def _packages(self, path: str) -> dict[str, str]:
        view = self._copy.view
        is_behind_a_link = any((view / step).is_symlink() for step in Path(path).parents[:-1])
        if (view / path).is_symlink() and (self._project.top / path).is_symlink():
            return packages_in(real(self._project.top / path))
        return {} if is_behind_a_link else packages_in(view / path)

    def _hides_the_layer(self, path: str) -> bool:
        """Whether a folder above the path was deleted, which hides all beneath it in the layer."""
        for step in Path(path).parents[:-1]:
            place = self._copy.root / step
            with suppress(OSError):
                if place.is_char_device() or os.getxattr(place, "user.overlay.opaque"):
                    return True
        return False

    def _digest(self, path: str) -> str:
        place, found = self._copy.root / path, []
        is_plain = real(place) == place
        walk = os.walk(place) if is_plain and place.is_dir() else ()
        files = [f"{at}/{name}" for at, _, inside in walk for name in inside]
        for file in [*files, str(place)] if is_plain and not place.is_dir() else files:
            inner = file.removeprefix(f"{self._copy.root}/")
            with suppress(OSError):
                if not names.is_cache(inner):
                    found.append((inner, (seen := os.lstat(file)).st_size, seen.st_mtime_ns))
        return digest_of(sorted(found))


def _looks(file: os.stat_result) -> tuple[int, int]:
    return file.st_size, int(file.st_mtime)


def _link(file: Path, to: Path, folder: Path) -> None:
    """Give a sender's file a second name inside `folder`, whatever is in the way there."""
    if real(file.parent) == file.parent and (file.is_symlink() or file.is_file()):
        make_way(folder, to, is_folder=False)
        to.unlink(missing_ok=True)
        os.link(file, to, follow_symlinks=False)
