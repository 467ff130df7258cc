"""Putting dependencies and included folders into one copy, and seeing what has become of them.

They are written from outside, so only while nothing of the scope runs and the copy is unmounted.
"""

import hashlib
import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import anyio

from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.checkout.folder import AsCopied, CopyFolder
from connector_codex.runtime.workspace.checkout.layers import Layers, packages_in
from connector_codex.runtime.workspace.objects import TreeId
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.task import Task
from connector_codex.system import disk
from connector_codex.system.paths import real

_MANIFEST = re.compile(
    r"package(-lock)?\.json|.*[.-]lock(\.yaml)?|pyproject\.toml|setup\.(py|cfg)|requirements.*\.txt"
)
"""The names of the files that say which packages a project has."""


class IgnoredCopies:
    def __init__(self, copy: CopyFolder, project: Project, layers: Layers) -> None:
        self._copy = copy
        self._project = project
        self._layers = layers

    def stale(self, task: Task, now: Snapshot) -> list[str]:
        """What the copy should get, where it lacks it or has an older one."""
        copy = self._copy
        has_lost_its_layer = copy.storage.layer is not None and copy.namespace is None
        return [
            path
            for path, fingerprint in now.ignored_copies.items()
            if has_lost_its_layer
            or task.ignored_copies.get(path) != fingerprint
            or not os.path.lexists(copy.view / path)
        ]

    async def damaged(self, now: Snapshot, changed: Iterable[str]) -> list[str]:
        """The dependency folders that lack packages of the operator's.

        If the task has `changed` which packages the project has, a few may be gone on purpose.
        """
        is_deliberate = any(_MANIFEST.fullmatch(path.rpartition("/")[2]) for path in changed)

        def is_damaged(path: str) -> bool:
            wanted = packages_in(real(self._project.top / path))
            missing = wanted - self._packages(path)
            return len(missing) > (len(wanted) // 2 if is_deliberate else 0)

        folders = [p for p in now.ignored_copies if names.is_dependency(self._project.top, p)]
        return await anyio.to_thread.run_sync(lambda: [*filter(is_damaged, folders)])

    def installed_here(self, paths: Iterable[str]) -> list[str]:
        """The packages in these folders that the scope added, and that the operator lacks."""
        top, copied = self._project.top, self._copy.storage.ignored
        found = (
            self._packages(path) - packages_in(real(top / path)) - given
            for path in paths
            if names.is_dependency(top, path)
            for given in [copied[path].packages if path in copied else frozenset()]
        )
        return sorted(name for each in found for name in each if not name.endswith("-info"))

    async def written(self) -> set[str]:
        """Those in which a command has written more than tools' caches."""
        copied = self._copy.storage.ignored
        return await anyio.to_thread.run_sync(
            lambda: {path for path in copied if self._digest(path) != copied[path].digest}
        )

    async def install(self, paths: Collection[str], now: Snapshot) -> int:
        """Make these paths as the operator has them. Returns the bytes by which the copy grew."""
        copy, layer, grown = self._copy, await self._layers.newest(now), 0
        copied = dict(copy.storage.ignored)
        for path in paths:
            target = copy.root / path
            if real(target.parent) != target.parent:  # A sender's link would lead out of the copy.
                continue
            async with self._project.store.temp_dir() as folder:
                staged, old = folder / "new", folder / "old"
                if not (layer and path in layer.paths and not self._hides_the_layer(path)):
                    await self._layers.copy(path, staged)
                with suppress(OSError):  # A file of the task's may be where a folder is needed.
                    if os.path.lexists(target):
                        target.rename(old)
                    if os.path.lexists(staged):
                        grown += await disk.size_of([] if staged.is_symlink() else [staged])
                        target.parent.mkdir(parents=True, exist_ok=True)
                        staged.rename(target)
                grown -= await disk.size_of([] if old.is_symlink() else [old])
            digest = await anyio.to_thread.run_sync(self._digest, path)
            packages = frozenset(packages_in(real(self._project.top / path)))
            copied[path] = AsCopied(digest=digest, packages=packages)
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
        paths = await store.git.fields("ls-tree", "-r", "--name-only", files)

        def set_dates() -> None:
            plain = {at for at in {"", *names.folders_of(paths)} if real(root / at) == root / at}
            for path in (path for path in paths if names.parent(path) in plain):
                with suppress(OSError):
                    ours, theirs = f"{root}/{path}", f"{top}/{path}"
                    date = time.time_ns() if path in differing else os.lstat(theirs).st_mtime_ns
                    if is_new or date > os.lstat(ours).st_mtime_ns:
                        os.utime(ours, ns=(date, date), follow_symlinks=False)

        await anyio.to_thread.run_sync(set_dates)

    def _packages(self, path: str) -> set[str]:
        view = self._copy.view
        is_behind_a_link = any((view / step).is_symlink() for step in Path(path).parents[:-1])
        if (view / path).is_symlink() and (self._project.top / path).is_symlink():
            return packages_in(real(self._project.top / path))
        return set() if is_behind_a_link else packages_in(view / path)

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
        return hashlib.sha256(ascii(sorted(found)).encode()).hexdigest()[:16]
