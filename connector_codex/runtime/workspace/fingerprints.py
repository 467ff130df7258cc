"""Telling when an ignored path that copies get, such as `node_modules`, has changed.

A fingerprint covers every file, since a patch, a generator or the end of an install may change
nothing but one that lies deep inside. It is taken again when there is a sign of a change. Without
inotify a deep change gives no sign, so there a fingerprint also expires.
"""

import hashlib
import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.watch import FolderWatcher
from connector_codex.system.paths import real

INSTALLERS_NOTES = (".package-lock.json", ".modules.yaml", ".yarn-integrity")
"""What npm, pnpm and Yarn write into `node_modules` as they finish."""

_INSTALLED = (*INSTALLERS_NOTES, ".bin", ".bun", ".deno", ".pnpm", ".prisma", ".store")
"""Of the names with a dot atop a dependency folder, only these are not some tool's scratch."""
_BUSY = ("__pycache__", ".cache", ".lock", ".tmp", ".vite", ".vite-temp")
"""What tools write to all day in a dependency folder, and so is not worth watching."""
_LIFETIME = 100
"""How many times as long as it took a fingerprint lasts, where it expires."""


@dataclass
class _Known:
    source: Path
    watch: FolderWatcher
    fingerprint: str = ""
    top: int | None = None
    """A hash of the folder's own entries. It is None if the fingerprint may be out of date."""
    expires: float = 0
    """By the monotonic clock."""


class Fingerprints:
    def __init__(self, top: Path, *, tick: float) -> None:
        """`tick` is how many seconds apart two dates must be for the file system to tell."""
        self._top = top
        self._tick = tick
        self._known: dict[str, _Known] = {}

    async def of(self, paths: Collection[str]) -> dict[str, str]:
        self._known = {path: known for path, known in self._known.items() if path in paths}
        return {path: await self._of(path) for path in paths}

    def expire(self) -> None:
        for known in self._known.values():
            known.expires = 0

    async def _of(self, path: str) -> str:
        source, is_dependency = source_of(self._top, path), names.is_dependency(self._top, path)
        if source.is_symlink() or not source.is_dir():
            return self._take(source, is_dependency)[0]
        known = self._known.pop(path, None)
        if not known or known.source != source:
            # Dependencies are too many to scan at each turn. Without inotify, we scan their top.
            known = _Known(
                source, FolderWatcher([source], tick=self._tick, scans=not is_dependency)
            )
        changed = await known.watch.changes(_BUSY if is_dependency else ())
        is_guessed = is_dependency and not known.watch.is_notified
        top = hash(frozenset(_top_entries(source))) if is_guessed else 0
        began = time.monotonic()
        if changed != set() or top != known.top or (is_guessed and began >= known.expires):
            known.fingerprint, newest = await anyio.to_thread.run_sync(
                self._take, source, is_dependency
            )
            may_go_on = is_guessed and abs(time.time() - newest) < self._tick
            known.expires = began + _LIFETIME * (time.monotonic() - began)
            known.top = None if may_go_on else top
        self._known[path] = known
        return known.fingerprint

    def _take(self, source: Path, is_dependency: bool) -> tuple[str, float]:
        """Returns the fingerprint, and when a file was last written."""
        files = dict(files_of(source, is_dependency=is_dependency))
        state = sorted((p, s.st_ino, s.st_mode, s.st_size, s.st_mtime_ns) for p, s in files.items())
        newest = max((seen.st_ctime for seen in files.values()), default=0)
        return digest_of(state), newest


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def source_of(top: Path, path: str) -> Path:
    """Where the content is. A `node_modules` that links to another stands for that folder."""
    place = top / path
    if place.name == "node_modules" and place.is_symlink():
        has_notes = any((place / note).exists() for note in INSTALLERS_NOTES)
        if has_notes or real(place).name == place.name:
            return real(place)
    return place


def files_of(place: Path, *, is_dependency: bool) -> Iterator[tuple[str, os.stat_result]]:
    """Each file and link, with its path from `place`. No link is followed.

    In a dependency folder, what tools keep there for themselves is left out.
    """
    if place.is_symlink() or not place.is_dir():
        with suppress(OSError):
            yield "", place.lstat()
        return
    pending = [""]
    while pending:
        inner = pending.pop()
        is_top = not inner or inner.endswith("/node_modules")
        with suppress(OSError), os.scandir(f"{place}{inner}") as entries:
            for entry in entries:
                is_scratch = is_top and entry.name[0] == "." and entry.name not in _INSTALLED
                if is_dependency and (is_scratch or names.is_cache(entry.name)):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{inner}/{entry.name}")
                else:
                    with suppress(OSError):
                        yield f"{inner}/{entry.name}", entry.stat(follow_symlinks=False)


def _top_entries(place: Path) -> Iterator[tuple[str, int, int]]:
    for folder in (place, *place.glob("lib/python*/site-packages")):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in (each for each in entries if each.name not in _BUSY):
                yield entry.path, entry.inode(), entry.stat(follow_symlinks=False).st_mtime_ns
