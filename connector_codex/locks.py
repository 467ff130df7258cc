"""Claims on files. The kernel ends one with its holder, so a crash leaves none behind."""

import fcntl
import os
from pathlib import Path
from typing import TextIO

import anyio


def claim(path: Path, *, shared: bool = False) -> TextIO | None:
    """Open a private file and lock it until it is closed. Return None if another process has it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="utf-8")
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


async def wait_to_claim(path: Path, *, shared: bool = False) -> TextIO:
    while not (file := claim(path, shared=shared)):  # noqa: ASYNC110 - The holder is another process.
        await anyio.sleep(0.02)
    return file


def read_claimed(path: Path) -> str | None:
    """Read the file if some process has claimed it right now, and else return None."""
    try:
        with path.open(encoding="utf-8") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read()
    except FileNotFoundError:
        pass
    return None


def rewrite(file: TextIO, text: str) -> None:
    file.seek(0)
    file.truncate()
    file.write(text)
    file.flush()
