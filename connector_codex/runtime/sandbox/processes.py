"""What a sandbox's processes hold of the machine, and making them give way to others.

Finding a process's descendants means reading every process of the machine. A sandbox with
namespaces has a /proc of its own, which lists exactly its processes, so a look reads only that.
"""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from connector_codex.system.processes import descendants_of

LOWEST_PRIORITY = 19

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_IN_MEMORY = ("/memfd:", "/dev/shm/")


@dataclass(frozen=True)
class Load:
    processes: int = 0
    tasks: int = 0
    memory: int = 0
    cpu: float = 0
    """The seconds of processor time that the processes and their ended children have used."""


@dataclass(frozen=True)
class _Sample:
    folder: str
    """The process's folder in /proc. On macOS there is no such folder."""
    threads: int
    resident: int
    cpu: float


class Processes:
    """The processes of one running sandbox."""

    def __init__(self, pid: int, root: str | None, helpers: Iterable[psutil.Process]) -> None:
        """`pid` is the launcher's. `root` is the sandbox's root folder, if it has its own.

        No command may have run yet, and `helpers` are the processes that are there all the same.
        """
        self._pid = pid
        self._root = root
        self.when_idle = len(self._sample())
        """The number of processes when no command is running."""
        self._helpers = {process.pid for process in helpers}

    def is_busy(self) -> bool:
        return len(self._sample()) > self.when_idle

    def load(self, *, exact_above: int) -> Load:
        """Measure the processes. Memory is overstated while it is at most `exact_above`."""
        samples, files = self._sample(), self._files_in_memory()
        memory = sum(each.resident for each in samples) + files
        for _ in range(2):  # Twice, since a child seems to hold its parent's memory until it execs.
            if memory > exact_above:
                own, shared = map(sum, zip((0, 0), *map(_memory_of, samples), strict=True))
                memory = own + max(shared, files)  # A file that is mapped is in both.
        tasks = sum(each.threads for each in samples)
        return Load(len(samples), tasks, memory, sum(each.cpu for each in samples))

    def deleted_files(self) -> int:
        """Count the bytes of deleted files that are held open and are not in memory.

        The device cannot tell which are on our disk, since each overlay reports one of its own.
        """
        sizes = {}
        for each in self._sample():
            with suppress(OSError):
                for descriptor in Path(each.folder, "fd").iterdir():
                    with suppress(OSError):
                        file = descriptor.stat()
                        is_deleted = stat.S_ISREG(file.st_mode) and file.st_nlink == 0
                        if is_deleted and not str(descriptor.readlink()).startswith(_IN_MEMORY):
                            sizes[file.st_dev, file.st_ino] = 512 * file.st_blocks
        return sum(sizes.values())

    def give_way(self) -> bool:
        """Give the running commands the lowest priority. Return False if some are left to do.

        Linux may share the processor among sessions first, as *autogroups*, each with a priority of
        its own. It lets an ordinary user change only one of those in a tenth of a second.
        """
        is_done = True
        for process in descendants_of(self._pid):
            if process.pid in self._helpers:  # Later commands inherit their priority from these.
                continue
            with suppress(psutil.Error, OSError):
                process.nice(LOWEST_PRIORITY)
                for thread in Path(f"/proc/{process.pid}/task").iterdir():
                    with suppress(OSError):
                        os.setpriority(os.PRIO_PROCESS, int(thread.name), LOWEST_PRIORITY)
                session = Path(f"/proc/{process.pid}/autogroup")
                try:
                    if not session.read_text().endswith(f" {LOWEST_PRIORITY}\n"):
                        session.write_text(str(LOWEST_PRIORITY))
                except BlockingIOError:
                    is_done = False
        return is_done

    def _sample(self) -> list[_Sample]:
        if self._root is None:
            return [*_samples_of_descendants(self._pid)]
        return [*_samples_in(f"{self._root}/proc")]

    def _files_in_memory(self) -> int:
        with suppress(OSError):
            return shutil.disk_usage(f"{self._root}/dev/shm").used if self._root else 0
        return 0


@contextmanager
def root_of(pid: int) -> Iterator[str]:
    """Give a path to a process's root folder, which holds whatever becomes of the process."""
    descriptor = os.open(f"/proc/{pid}/root", os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _samples_in(proc: str) -> Iterator[_Sample]:
    with suppress(OSError), os.scandir(proc) as entries:
        for folder in [entry.path for entry in entries if entry.name.isdigit()]:
            with suppress(OSError, IndexError):
                with open(f"{folder}/stat", "rb", buffering=0) as file:  # noqa: PTH123 - It is faster.
                    fields = file.read(4096).rpartition(b")")[2].split()
                # These are the fields of proc_pid_stat(5), from the third on.
                cpu = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND
                yield _Sample(folder, int(fields[17]), _PAGE * int(fields[21]), cpu)


def _samples_of_descendants(pid: int) -> Iterator[_Sample]:
    for process in descendants_of(pid):
        with suppress(psutil.Error), process.oneshot():
            resident, cpu = process.memory_info().rss, sum(process.cpu_times()[:4])
            yield _Sample(f"/proc/{process.pid}", process.num_threads(), resident, cpu)


def _memory_of(process: _Sample) -> tuple[int, int]:
    """Return a process's share of private and of shared pages, leaving out mapped files."""
    try:
        lines = Path(process.folder, "smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: 1024 * int(size) for name, size, _ in map(str.split, lines)}
        return sizes["Pss_Anon:"] + sizes["SwapPss:"], sizes["Pss_Shmem:"]
    except (OSError, KeyError) as error:
        has_ended = isinstance(error, ProcessLookupError) or (
            psutil.LINUX and not Path(process.folder).exists()
        )
        return (0, 0) if has_ended else (process.resident, 0)
