"""Room on the state folder's disk: noticing that it has run out, and waiting for more."""

import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.processes import remove
from connector_codex.runtime.sandbox.limits import spare_room
from mesh.tasks import background

FULL = 4 * 2**20
"""Free bytes below which any write of ours, of git's or of Codex's may have failed."""
ENOUGH = 12 * 2**20
"""Free bytes to start with. It is less than a sandbox's ballast, which a stop sets free."""
PAUSE = 0.5
"""Seconds between looks at a disk that has no room."""
_PER_INODE = FULL // 16
_NO_SPACE = re.compile("No space left|quota exceeded|unable to write file")
"""The disk no longer shows it, since git deletes the file that it could not finish."""


class NoRoom(SetupError):
    """Making or renewing a copy would eat into what is kept for the journal and Codex."""

    def __init__(self) -> None:
        super().__init__(
            "The peer's disk has no room for a copy", "Ask the operator to free some space."
        )


def free_room(folder: Path) -> int:
    """In bytes. A disk that is down to its last few inodes counts as full."""
    disk = os.statvfs(folder)
    free = disk.f_bavail * disk.f_frsize
    return min(free, disk.f_favail * _PER_INODE) if disk.f_files else free


async def until(measure: Callable[[], int], *, at_least: int) -> None:
    while measure() < at_least:  # noqa: ASYNC110 - A disk has no event for it.
        await anyio.sleep(PAUSE)


async def drop_leftovers(state: Path) -> None:
    """What the next launch would delete anyway. No peer may be running on the folder."""
    await remove(*state.glob("drafts/*"), *state.glob("codex/logs_*.sqlite*"))


def check_room(state: Path) -> None:
    if spare_room(state) <= 0:
        raise NoRoom


@asynccontextmanager
async def sparing_the_reserve(state: Path) -> AsyncIterator[None]:
    """End the block with `NoRoom` once it has taken too much, or if it fails for that reason."""

    async def watch() -> None:
        while True:
            await anyio.sleep(0.05)
            check_room(state)

    try:
        async with background() as tasks:
            tasks.start_soon(watch)
            yield
    except (SetupError, OSError) as error:
        if _NO_SPACE.search(str(error)):
            raise NoRoom from error
        raise
