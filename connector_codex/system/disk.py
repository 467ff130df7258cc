"""Disk space: measuring it, waiting for it, and getting it back.

There is one measure, `free_space`. The last part of it is the *reserve*, which is kept for the
journal and Codex. What lies above the reserve is `spare_space`, and copies and commands may take
only that:

    0 ── FULL ── ENOUGH ───────── the reserve's end ── spare space ──▶ free space
"""

import os
import re
import stat
import subprocess
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.system.paths import real
from connector_codex.system.processes import Invocation, run, utility
from connector_codex.system.tasks import background, poll_until

FULL = 4 * 2**20
"""Free bytes below which any write of ours, of git's or of Codex's may have failed."""
ENOUGH = 12 * 2**20
"""Free bytes that a start needs. Stopping a sandbox frees more: see `limits.DiskReserve`."""
RESERVE = 2**30
"""Bytes that are kept for the journal and Codex. On a small disk it is a tenth of the whole."""
PAUSE = 0.5
"""Seconds between looks at a disk that is full."""

_FEW_FILES = 200
_BYTES_PER_INODE = FULL // 16
_OUT_OF_SPACE = re.compile("No space left|quota exceeded|unable to write file")
"""Only the message tells, since git deletes a file that it could not finish."""


class NoSpace(SetupError):
    """Making or updating a copy would eat into the reserve."""

    def __init__(self) -> None:
        super().__init__(
            "The peer's disk has no room for a copy", "Ask the operator to free some space."
        )


def free_space(folder: Path) -> int:
    """The bytes left on the folder's disk. A disk with only a few inodes left counts as full."""
    disk = os.statvfs(folder)
    free = disk.f_bavail * disk.f_frsize
    return min(free, disk.f_favail * _BYTES_PER_INODE) if disk.f_files else free


def spare_space(folder: Path) -> int:
    """The free bytes above the reserve. The figure is negative once the reserve is in use."""
    disk = os.statvfs(folder)
    return free_space(folder) - min(RESERVE, disk.f_blocks * disk.f_frsize // 10)


def require_spare_space(folder: Path) -> None:
    if spare_space(folder) <= 0:
        raise NoSpace


async def wait_for_space(measure: Callable[[], int], *, at_least: int) -> None:
    await poll_until(lambda: measure() >= at_least, every=PAUSE)


@asynccontextmanager
async def sparing_the_reserve(folder: Path) -> AsyncIterator[None]:
    """End the block with `NoSpace` once it reaches the reserve, or fails for lack of space."""

    async def watch() -> None:
        await poll_until(lambda: spare_space(folder) <= 0, every=0.05)
        raise NoSpace

    try:
        async with background() as tasks:
            tasks.start_soon(watch)
            yield
    except (SetupError, OSError) as error:
        if _OUT_OF_SPACE.search(str(error)):
            raise NoSpace from error
        raise


async def size_of(folders: Sequence[Path]) -> int:
    """The bytes that these folders take on the disk. One that does not exist takes none."""
    return 1024 * await _add_up("-k", folders)


async def files_in(folders: Sequence[Path]) -> int:
    """The inodes that these folders take. It is 0 on macOS, whose disks do not run out of them."""
    return await _add_up("--inodes", folders)


async def _add_up(unit: str, folders: Sequence[Path]) -> int:
    present = [folder for folder in folders if folder.exists()]
    if not present:
        return 0
    count = utility("du", "-sx", unit, *present)
    done = await run(count)
    if "Permission denied" in done.complaint:
        # As the root of a user namespace we can read whatever is ours, and need change no mode.
        with suppress(SetupError):
            again = await run(replace(count, argv=utility("unshare", "-r", *count.argv).argv))
            done = again if again.out else done
    return sum(int(line.split()[0]) for line in done.out.splitlines() if line[:1].isdigit())


async def flush(folder: Path, paths: Collection[str]) -> None:
    """Wait until these files, and the folders that name them, would last through a power cut.

    One that is missing is passed over. For many, flushing the whole file system is quicker.
    """

    def flush_each() -> None:
        top = real(folder)
        places = {top / step for path in paths for step in (Path(path), *Path(path).parents)}
        for place in (each for each in places if real(each.parent) == each.parent):
            try:
                descriptor = os.open(place, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except OSError:
                continue
            with ExitStack() as opened:
                opened.callback(os.close, descriptor)
                if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFREG, stat.S_IFDIR):
                    os.fsync(descriptor)

    if len(paths) > _FEW_FILES:
        await run(utility("sync", "-f", folder))
    elif paths:
        await anyio.to_thread.run_sync(flush_each)


async def flush_tree(folder: Path) -> None:
    files = (Path(at, name) for at, _, found in os.walk(folder) for name in found)
    await flush(folder, [str(file.relative_to(folder)) for file in islice(files, _FEW_FILES + 1)])


async def remove(*paths: Path) -> None:
    """Delete trees that a sender arranged. If the caller is cancelled, the deleting goes on."""

    def call(command: Invocation) -> int:
        return subprocess.run(command.argv, env=command.env, capture_output=True).returncode

    def delete(present: list[Path]) -> None:
        # These tools follow no link and stop at no depth, unlike `shutil.rmtree`.
        if call(utility("rm", "-rf", *present)):
            # Go's module cache, for one, leaves folders that not even their owner may empty.
            call(utility("chmod", "-R", "u+rwX", *(p for p in present if not p.is_symlink())))
            call(utility("rm", "-rf", *present))

    if present := [path for path in paths if os.path.lexists(path)]:
        await anyio.to_thread.run_sync(delete, present, abandon_on_cancel=True)
