"""Measuring what a scope holds of the machine: memory, processes and disk.

An ordinary user has no cgroup or quota to set, so the peer looks at each active sandbox several
times a second, and stops one that has passed a limit. The kernel bounds only the number of
processes and the size of one file.
"""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import psutil

from connector_codex.system.disk import size_of, spare_space
from connector_codex.system.processes import descendants_of

MAX_TASKS = 1024
"""The most processes and threads that the kernel allows one sandbox. It does not bind root."""
TOO_MANY_TASKS = 1000
"""Our own limit is lower, so that we stop a sandbox in which no more commands could start."""
RESERVED_SPACE = 16 * 2**20
SLACK = 2**20
"""Bytes by which a measure of the disk may be off. With less than this left, a scope is full."""


@dataclass(frozen=True)
class Load:
    processes: int = 0
    tasks: int = 0
    memory: int = 0


def load_of(pid: int, *, memory_limit: int) -> Load:
    """Measure a process's descendants. Memory is overstated while it is within the limit."""
    tree = descendants_of(pid)
    tasks = resident = 0
    for process in tree:
        with suppress(psutil.Error), process.oneshot():
            tasks += process.num_threads()
            resident += process.memory_info().rss
    files = _files_in_memory(tree)
    memory = resident + files
    for _ in range(2):  # Twice, since a child seems to hold its parent's memory until it execs.
        if memory > memory_limit:
            own, shared = map(sum, zip((0, 0), *map(_memory_of, tree), strict=True))
            memory = own + max(shared, files)  # A file that is mapped is in both.
    return Load(len(tree), tasks, memory)


def _memory_of(process: psutil.Process) -> tuple[int, int]:
    """Return a process's share of private and of shared pages, leaving out mapped files."""
    with suppress(OSError, KeyError):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: 1024 * int(size) for name, size, _ in map(str.split, lines)}
        return sizes["Pss_Anon:"] + sizes["SwapPss:"], sizes["Pss_Shmem:"]
    with suppress(psutil.Error):
        return process.memory_info().rss, 0
    return 0, 0


def _files_in_memory(tree: Sequence[psutil.Process]) -> int:
    """Return the bytes in the sandbox's own /dev/shm. The launcher's helpers see the host's."""
    for process in tree:
        with suppress(OSError):
            folder = Path(f"/proc/{process.pid}/root/dev/shm")
            if not folder.samefile("/dev/shm"):
                return shutil.disk_usage(folder).used
    return 0


def deleted_files(pid: int, beside: Path) -> int:
    """Count the bytes of deleted files that descendants hold open on the disk of `beside`."""
    device, sizes = beside.stat().st_dev, {}
    for process in descendants_of(pid):
        with suppress(OSError):
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    file = descriptor.stat()
                    if stat.S_ISREG(file.st_mode) and (file.st_dev, file.st_nlink) == (device, 0):
                        sizes[file.st_ino] = 512 * file.st_blocks
    return sum(sizes.values())


@contextmanager
def reserved_space(folder: Path) -> Iterator[None]:
    """Hold some disk space for the block.

    It comes free when the sandbox ends, even if a command filled the disk between two looks.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate") and spare_space(folder) > 2 * RESERVED_SPACE:
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, RESERVED_SPACE)
        yield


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
