"""Measuring what a scope holds of the machine: memory, processes and disk."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import psutil

from connector_codex.runtime.processes import run, system

MAX_TASKS = 1024
"""Processes and threads in one sandbox."""
RESERVE = 2**30
"""Bytes of the disk that commands must leave to the journal and Codex; a tenth of a small one."""
SLACK = 2**20
REMEASURE = 60
"""Seconds. A scope's growth can hide behind what others free meanwhile."""


@dataclass(frozen=True)
class Load:
    processes: int = 0
    tasks: int = 0
    memory: int = 0


def load_of(pid: int, *, memory_limit: int) -> Load:
    """Of the process's descendants."""
    tree: list[psutil.Process] = []
    tasks = memory = 0
    with suppress(psutil.Error):
        tree = psutil.Process(pid).children(recursive=True)
    for process in tree:
        with suppress(psutil.Error), process.oneshot():
            tasks += process.num_threads()
            memory += process.memory_info().rss
    if memory > memory_limit:  # That sum counts shared pages many times. This one is slower.
        memory = sum(map(_own_memory, tree))
    return Load(len(tree), tasks, memory)


def _own_memory(process: psutil.Process) -> int:
    """Without mapped files, which the kernel can drop."""
    with suppress(OSError):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        wanted = ("Pss_Anon:", "Pss_Shmem:", "SwapPss:")
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(wanted))
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def spare_room(folder: Path) -> int:
    """What commands may still take of the folder's disk. Below zero, they have taken too much."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(RESERVE, disk.total // 10)


async def size_of(folders: Sequence[Path]) -> int:
    present = [folder for folder in folders if folder.exists()]
    if not present:
        return 0
    done = await run(system("du", "-skx", *present))
    return 1024 * sum(int(line.split()[0]) for line in done.out.splitlines() if line[:1].isdigit())


class DiskMeter:
    """Adding up a large folder is slow, so we wait until the disk has lost enough to matter."""

    def __init__(self, folders: Sequence[Path], *, free_of_charge: int, limit: int) -> None:
        self._folders = folders
        self._free_of_charge = free_of_charge
        self._limit = limit
        self._used = self._lost = self._spare = 0
        self._measured_at = 0.0

    @property
    def room(self) -> int:
        """What the scope could add, when it was last measured."""
        return max(0, min(self._limit - self._used, self._spare))

    async def measure(self) -> None:
        self._lost, self._spare = 0, spare_room(self._folders[0])
        self._used = await size_of(self._folders) - self._free_of_charge
        self._measured_at = anyio.current_time()

    async def is_overrun(self) -> bool:
        """Whether the scope has grown, and is past its limit or into the disk's reserve."""
        spare, before = spare_room(self._folders[0]), self._used
        self._lost += max(0, self._spare - spare)
        self._spare = spare
        might_be = self._lost > SLACK and (spare <= 0 or before + self._lost >= self._limit)
        if not might_be and anyio.current_time() < self._measured_at + REMEASURE:
            return False
        await self.measure()
        return self._used > before + SLACK // 2 and self.room < SLACK
