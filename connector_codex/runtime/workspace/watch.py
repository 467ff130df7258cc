"""Noticing that anything in a folder has changed, without reading its files or trusting a clock."""

import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import anyio


class Watch:
    """Compares each file's inode, size and dates with what they were at the last look.

    Two writes within one tick of the file system's clock can leave all of those the same. So a
    look that saw a date within `tick` seconds of the present vouches for nothing.
    """

    def __init__(self, roots: Sequence[Path], *, tick: float) -> None:
        self._roots = roots
        self._tick = tick * 1e9
        self._fingerprint: int | None = None

    async def has_changed(self, skipped: Collection[str]) -> bool:
        """Whether anything may differ from the last look. `skipped` has names and whole paths."""
        before, self._fingerprint = self._fingerprint, None
        now, is_settled = await anyio.to_thread.run_sync(
            self._scan, skipped, abandon_on_cancel=True
        )
        self._fingerprint = now if is_settled else None
        return now != before

    def forget(self) -> None:
        """Make the next look report a change, since whoever heard of the last one failed."""
        self._fingerprint = None

    def _scan(self, skipped: Collection[str]) -> tuple[int, bool]:
        fingerprint, is_settled = 0, True
        earliest = time.time_ns() - self._tick
        folders = [*map(str, self._roots)]
        while folders:
            with suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    fingerprint += hash(entry.path)
                    if entry.name in skipped or entry.path in skipped:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                        continue
                    with suppress(OSError):
                        seen = entry.stat(follow_symlinks=False)
                        changed = seen.st_ctime_ns
                        fingerprint += hash((entry.path, seen.st_ino, seen.st_size, changed))
                        if changed > earliest and changed < time.time_ns() + self._tick:
                            is_settled = False
        return fingerprint, is_settled
