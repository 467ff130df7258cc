"""The limits on what scopes hold of the machine, and the meters of their use of the disk.

An ordinary user has no cgroup or quota to set, so the peer looks at each active sandbox several
times a second, and stops one that has passed a limit. The kernel bounds only the number of
processes and the size of one file.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
import psutil

from connector_codex.system.disk import files_in, size_of, spare_space

MAX_TASKS = 1024
"""The most processes and threads that the kernel allows one sandbox. It does not bind root."""
TOO_MANY_TASKS = 1000
"""Our own limit is lower, so that we stop a sandbox in which no more commands could start."""
RESERVED_SPACE = 16 * 2**20
RESERVED_FILES = 64
"""The reserve is in this many files, so that it also frees the inodes which a start needs."""
SPINNING = 5
"""Seconds of processor time, with no rest, after which a scope's commands give way to others."""
FILE_SLACK = 100
"""The files that a scope which has too many may still add, as git does in order to delete."""
SLACK = 2**20
"""Bytes by which a measure of the disk may be off. With less than this left, a scope is full."""


def memory_for_all_scopes() -> int:
    """Return three quarters of the machine's memory, or of what the peer's cgroup allows."""
    sizes = [psutil.virtual_memory().total]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # A group with no limit says "max".
                sizes.append(int(Path(f"/sys/fs/cgroup{group}/memory.max").read_text()))
    return min(sizes) * 3 // 4


class DiskReserve:
    """Disk space that is held while any sandbox runs.

    It comes free when a sandbox ends on a full disk, which a command can fill between two looks.
    The files have no names, so it also comes free if the peer is killed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: ExitStack | None = None

    def hold(self) -> None:
        """Take the space, unless it is held already or the disk cannot spare it."""
        if self._files or not hasattr(os, "posix_fallocate"):
            return
        if spare_space(self._folder) > 2 * RESERVED_SPACE:
            self._files = ExitStack()
            with suppress(OSError):
                for _ in range(RESERVED_FILES):
                    file = self._files.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                    os.posix_fallocate(file.fileno(), 0, RESERVED_SPACE // RESERVED_FILES)

    def release_if_needed(self) -> None:
        with suppress(OSError):
            if spare_space(self._folder) < SLACK:
                self.release()

    def release(self) -> None:
        if self._files:
            self._files.close()
            self._files = None


class InodeMeter:
    """Whether one scope has more files than the disk has free inodes, and so more than its half.

    Empty files take no space, and stopping their maker frees none of them. So a scope is stopped
    while the others still have as many inodes as it has taken. Counting is slow, so the meter
    supposes that every inode in use is this scope's, and counts only when that would be too many.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        disk = os.statvfs(folders[0])
        self._free = disk.f_favail
        self._counted = self._baseline = 0
        self._uncounted = disk.f_files - disk.f_ffree

    async def start(self) -> None:
        """Note what the scope has already. With too many it may still run, in order to delete."""
        await self.is_overrun()
        self._baseline = self._counted

    async def is_overrun(self) -> bool:
        disk = os.statvfs(self._folders[0])
        if not disk.f_files:  # Such a file system makes inodes as it needs them.
            return False
        self._uncounted += max(0, self._free - disk.f_favail)
        self._free = free = disk.f_favail
        if self._uncounted > FILE_SLACK and self._counted + self._uncounted > free:
            self._uncounted = 0
            self._counted = await files_in(self._folders)
            if self._counted <= free or self._counted < self._baseline:
                self._baseline = self._counted
        return self._counted > self._baseline + FILE_SLACK


class DiskMeter:
    """How much disk one scope uses, against its limit and the disk's spare space.

    Adding up a large folder is slow, and asking the disk for its free space is quick. So the meter
    supposes that all which the disk has lost is this scope's doing, and adds up only when that
    would make it full. It also adds up now and then, since growth can hide behind what others free.

    A scope that is full may still run, so that it can delete. It is *overrun* only if it grows.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        *,
        free_of_charge: int,
        limit: int,
        deleted_but_open: Callable[[], int],
    ) -> None:
        """`deleted_but_open` counts the bytes that the scope holds in no folder."""
        self.measured_at = self.due_at = 0.0
        """When the folders were last added up, and when that is next due if the scope is active."""
        self._folders = folders
        self._free_of_charge = free_of_charge
        self._limit = limit
        self._deleted_but_open = deleted_but_open
        self._used = self._lost = self._spare = 0
        self._baseline: int | None = None
        """What the scope used when it last had space, or at the start."""

    @property
    def is_full(self) -> bool:
        return min(self._limit - self._used, self._spare) < SLACK

    @property
    def is_overrun(self) -> bool:
        return self._baseline is not None and self._used > self._baseline + SLACK // 2

    @property
    def largest_file(self) -> int:
        """The limit for one file. It lasts for a sandbox's life, so it ignores present use."""
        if self.is_full:
            return 0
        return min(self._limit + self._free_of_charge, self._spare) + SLACK

    def might_be_overrun(self) -> bool:
        spare = spare_space(self._folders[0])
        self._lost += max(0, self._spare - spare)
        self._spare = spare
        return self._lost > SLACK // 2 and min(self._limit - self._used - self._lost, spare) < SLACK

    async def measure(self) -> None:
        began = anyio.current_time()
        self._lost, self._spare = 0, spare_space(self._folders[0])
        deleted_but_open = await anyio.to_thread.run_sync(self._deleted_but_open)
        self._used = await size_of(self._folders) + deleted_but_open - self._free_of_charge
        if self._baseline is None or self._used < self._baseline or not self.is_full:
            self._baseline = self._used
        self.measured_at = began
        # Measuring takes about a hundredth of the time.
        self.due_at = began + min(max(2, 100 * (anyio.current_time() - began)), 300)
