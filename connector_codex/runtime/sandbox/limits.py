"""Measuring what a scope holds of the machine: memory, processes and disk."""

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
"""Processes and threads in one sandbox, as the kernel bounds them. It spares root."""
TOO_MANY_TASKS = 1000
"""Lower, so that we notice a sandbox that the kernel holds back: it could run no more commands."""
RESERVED_SPACE = 16 * 2**20
SLACK = 2**20


@dataclass(frozen=True)
class Load:
    processes: int = 0
    tasks: int = 0
    memory: int = 0


def load_of(pid: int, *, memory_limit: int) -> Load:
    """Of the process's descendants. Memory is overstated while it is within the limit."""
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
    """Its part of private and of shared pages, without mapped files, which the kernel can drop."""
    with suppress(OSError, KeyError):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: 1024 * int(size) for name, size, _ in map(str.split, lines)}
        return sizes["Pss_Anon:"] + sizes["SwapPss:"], sizes["Pss_Shmem:"]
    with suppress(psutil.Error):
        return process.memory_info().rss, 0
    return 0, 0


def _files_in_memory(tree: Sequence[psutil.Process]) -> int:
    """What the sandbox's own /dev/shm holds. The launcher's helpers see the host's."""
    for process in tree:
        with suppress(OSError):
            folder = Path(f"/proc/{process.pid}/root/dev/shm")
            if not folder.samefile("/dev/shm"):
                return shutil.disk_usage(folder).used
    return 0


def deleted_files(pid: int, beside: Path) -> int:
    """Bytes on the disk of `beside` that have no name left, but that descendants hold open."""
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
    """Space that comes free when a sandbox ends, even if it filled the disk between two looks."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate") and spare_space(folder) > 2 * RESERVED_SPACE:
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, RESERVED_SPACE)
        yield


class DiskMeter:
    """Adding up a large folder is slow, so it is done seldom, or when the disk has lost enough."""

    def __init__(
        self,
        folders: Sequence[Path],
        *,
        free_of_charge: int,
        limit: int,
        unnamed: Callable[[], int],
    ) -> None:
        """`unnamed` gives the bytes that the scope holds in no folder."""
        self.measured_at = self.due_at = 0.0
        """A scope's growth can hide behind what others free, so one that is active falls due."""
        self._folders = folders
        self._free_of_charge = free_of_charge
        self._limit = limit
        self._unnamed = unnamed
        self._used = self._lost = self._spare = 0
        self._excused: int | None = None
        """What it held when it last had room, or at the start. Only growth from there offends."""

    @property
    def is_full(self) -> bool:
        return min(self._limit - self._used, self._spare) < SLACK

    @property
    def is_overrun(self) -> bool:
        return self._excused is not None and self._used > self._excused + SLACK // 2

    @property
    def largest_file(self) -> int:
        """It holds for a sandbox's life, so it does not depend on what could yet be deleted."""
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
        unnamed = await anyio.to_thread.run_sync(self._unnamed)
        self._used = await size_of(self._folders) + unnamed - self._free_of_charge
        if self._excused is None or self._used < self._excused or not self.is_full:
            self._excused = self._used
        self.measured_at = began
        # About a hundredth of the time goes on this.
        self.due_at = began + min(max(2, 100 * (anyio.current_time() - began)), 300)
