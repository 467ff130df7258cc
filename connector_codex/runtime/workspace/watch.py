"""Noticing what has changed in a folder, without reading its files or trusting a clock.

Where it can, a `FolderWatcher` has inotify report each change, so that a look costs next to nothing
however large the folder is. The kernel queues an event before the write returns, so a look sees
every change that was made before it.

Otherwise each look compares every file's inode, size and date with the last look's. That is the
case on macOS, on network and VM shares, whose changes may be made elsewhere, and for a folder that
would take more than our share of the user's watches.
"""

import os
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import anyio
import psutil

from connector_codex.system.paths import real, within

MAX_CHANGES = 1000
"""A look that finds more paths than this only says that anything may have changed."""

_LOCAL = {"ext4", "ext3", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}


@dataclass(eq=False)
class _Subscription:
    """One watch's folders, and what has happened in them since its last look."""

    is_skipped: Callable[[str], bool]
    folders: set[int] = field(default_factory=set)
    changed: set[str] | None = field(default_factory=set)
    """None once events were lost or a folder changed, so that it must be set up anew."""
    is_ended: bool = False


class _Inotify:
    """The process's one inotify instance. A user often has only 128, and sandboxes need them."""

    def __init__(self) -> None:
        from inotify_simple import INotify, flags  # It loads only on Linux.

        self._inotify = INotify(nonblocking=True)
        self._flags = flags
        self._names = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        self._itself = flags.DELETE_SELF | flags.MOVE_SELF | flags.IGNORED
        self._subscribers: dict[int, dict[_Subscription, str]] = {}
        self._all: list[_Subscription] = []
        self._most = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4

    def subscribe(self, subscription: _Subscription) -> None:
        self._all.append(subscription)

    def add(self, subscription: _Subscription, folder: str) -> None:
        """Watch one folder. Raises `OverflowError` if there are too many."""
        flags = self._flags
        if len(self._subscribers) >= self._most:
            raise OverflowError
        # A write through a memory map has no event but the file's closing.
        mask = self._names | self._itself | flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB
        try:
            watch = self._inotify.add_watch(folder, mask | flags.ONLYDIR | flags.DONT_FOLLOW)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return
        except OSError as error:
            raise OverflowError from error
        self._subscribers.setdefault(watch, {})[subscription] = folder
        subscription.folders.add(watch)

    def read(self) -> None:
        """Hand each queued event to those that watch its folder."""
        for event in self._inotify.read(timeout=0):
            if event.mask & self._flags.Q_OVERFLOW:
                for subscription in self._all:
                    subscription.changed = None
            for subscription, folder in [*self._subscribers.get(event.wd, {}).items()]:
                self._deliver(subscription, f"{folder}/{event.name}", event.mask)
        for subscription in [each for each in self._all if each.is_ended]:
            self._all.remove(subscription)
            for watch in [*subscription.folders]:
                self._subscribers[watch].pop(subscription)
                if not self._subscribers[watch]:
                    del self._subscribers[watch]
                    with suppress(OSError):  # The folder has gone, and its watch with it.
                        self._inotify.rm_watch(watch)

    def _deliver(self, subscription: _Subscription, path: str, mask: int) -> None:
        changed = subscription.changed
        if changed is None or subscription.is_skipped(path):
            return
        # A folder whose mode has changed may only now be open to a watch.
        if mask & (self._itself | self._flags.ISDIR) or len(changed) > MAX_CHANGES:
            subscription.changed = None
        else:
            changed.add(path)


class FolderWatcher:
    def __init__(
        self,
        roots: Sequence[Path],
        *,
        tick: float,
        stored_in: Path | None = None,
        scans: bool = True,
    ) -> None:
        """`tick` is how many seconds apart two dates must be for the file system to tell.

        `stored_in` is a path on the roots' file system, if their own spelling does not show it.
        Unless it `scans`, a watch that is not notified sees no changes.
        """
        self._roots = [*map(str, roots)]
        self._tick = tick * 1e9
        self._places = [stored_in] if stored_in else roots
        self._scans = scans
        self._inodes: list[tuple[int, int] | None] = []
        self._skipped: frozenset[str] = frozenset()
        self._subscription: _Subscription | None = None
        self._fingerprint: int | None = None
        self._end: Callable[[], object] = lambda: None

    @property
    def is_notified(self) -> bool:
        return self._subscription is not None

    async def changes(self, skipped: Collection[str]) -> set[str] | None:
        """The paths that have changed since the last look, or None if any may have.

        `skipped` has names and whole paths. Nothing at or beneath them counts.
        """
        # No event says that a root is back, or that a folder above it has been replaced.
        if (inodes := [*map(_inode, self._roots)]) != self._inodes:
            self.forget()
            self._inodes = inodes
        unskipped = self._skipped.difference(skipped)
        is_the_same = not unskipped and len(skipped) == len(self._skipped)
        self._skipped = self._skipped if is_the_same else frozenset(skipped)
        if (inotify := _inotify()) and (subscription := self._subscription):
            subscription.is_skipped = _skipping(self._skipped)
            inotify.read()
            changed, subscription.changed = subscription.changed, set()
            if changed is not None and not any(map(os.path.lexists, unskipped)):
                return changed
        is_new = self._fingerprint is None or not is_the_same
        if inotify and is_new and all(map(_is_local, self._places)):
            self.forget()
            if await self._subscribe(inotify):
                return None
        if not self._scans:
            self._fingerprint = 0
            return None if is_new else set()
        before, self._fingerprint = self._fingerprint, None
        now, is_settled = await anyio.to_thread.run_sync(self._scan, abandon_on_cancel=True)
        self._fingerprint = now if is_settled else 0
        return set() if now == before and now else None

    def forget(self) -> None:
        """Stop watching. The next look starts again, and says that anything may have changed."""
        self._end()
        self._subscription = self._fingerprint = None

    async def _subscribe(self, inotify: _Inotify) -> bool:
        inotify.read()
        subscription = _Subscription(_skipping(self._skipped))
        inotify.subscribe(subscription)
        self._end = weakref.finalize(self, setattr, subscription, "is_ended", True)

        def add_folders() -> None:
            for _ in self._files(lambda folder: inotify.add(subscription, folder)):
                pass

        try:
            await anyio.to_thread.run_sync(add_folders)
        except OverflowError:
            self._end()
            return False
        self._subscription = subscription
        return True

    def _scan(self) -> tuple[int, bool]:
        """Two writes within one tick can look like one. So a recent date vouches for nothing."""
        fingerprint, is_settled, earliest = 1, True, time.time_ns() - self._tick
        for entry in self._files(lambda folder: None):
            with suppress(OSError):
                seen = entry.stat(follow_symlinks=False)
                fingerprint += hash((entry.path, seen.st_ino, seen.st_size, seen.st_ctime_ns))
                if earliest < seen.st_ctime_ns < time.time_ns() + self._tick:
                    is_settled = False
        return fingerprint, is_settled

    def _files(self, before_listing: Callable[[str], None]) -> Iterator[os.DirEntry[str]]:
        folders, skipped = [*self._roots], self._skipped
        while folders:
            before_listing(folder := folders.pop())
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name in skipped or entry.path in skipped:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        yield entry


def _inode(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        return (seen := Path(path).stat()).st_dev, seen.st_ino
    return None


def _skipping(skipped: Collection[str]) -> Callable[[str], bool]:
    def is_skipped(path: str) -> bool:
        if path.rpartition("/")[2] in skipped:
            return True
        while path and path not in skipped:
            path = path.rpartition("/")[0]
        return bool(path)

    return is_skipped


@cache
def _inotify() -> _Inotify | None:
    with suppress(OSError):
        return _Inotify() if sys.platform == "linux" else None
    return None


@cache
def _is_local(path: Path) -> bool:
    mounts = (
        m for m in psutil.disk_partitions(all=True) if within(real(path), [Path(m.mountpoint)])
    )
    return max(reversed([*mounts]), key=lambda mount: len(mount.mountpoint)).fstype in _LOCAL
