"""Making deleted text unreadable. SQLite leaves it in free pages, and in its write-ahead log."""

import sqlite3
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.system.disk import spare_space

PATIENCE = 5
"""Seconds for others who have the file open to finish what they are doing."""
QUICK_TO_REWRITE = 20_000_000
"""The most bytes in a database whose rewriting holds nobody up for long."""

_MARK = ".unscrubbed"
_ONE_AT_A_TIME = threading.Lock()


async def scrub_in_a_thread(paths: Iterable[Path], *, only_if_quick: bool = False) -> None:
    """Rewrite databases that another process writes to, such as Codex's.

    Every turn waits while one is rewritten. With `only_if_quick`, a large one only has its log
    emptied, and is among the `unscrubbed` until it is rewritten.
    """

    def scrub_all() -> None:
        with _ONE_AT_A_TIME:
            for path in paths:
                if only_if_quick and path.stat().st_size > QUICK_TO_REWRITE:
                    with suppress(OSError):  # The disk is full. `prune` needs no mark.
                        path.with_suffix(_MARK).touch()
                    scrub(path, rewrite=False)
                else:
                    scrub(path)
                    path.with_suffix(_MARK).unlink(missing_ok=True)

    await anyio.to_thread.run_sync(scrub_all)


def unscrubbed(paths: Iterable[Path]) -> list[Path]:
    """Return the databases whose rewriting was put off, if the disk has room for it."""
    marked = (path for path in paths if path.with_suffix(_MARK).exists())
    return [path for path in marked if spare_space(path.parent) > 2 * path.stat().st_size]


def scrub(path: Path, *, rewrite: bool = True) -> None:
    """Rewrite a database, ours or Codex's, and empty its log, whether or not it is in use."""
    remedy = "Deleted text may still be readable in it. Mend that, and prune again."
    try:
        with closing(sqlite3.connect(path, timeout=PATIENCE, isolation_level=None)) as db:
            if rewrite:
                db.execute("VACUUM")
            deadline = time.monotonic() + PATIENCE
            # SQLite waits for readers, but not for another checkpoint, as Codex may be making.
            while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    raise SetupError(f"Another program is reading {path}", remedy)
                time.sleep(0.05)
    except sqlite3.Error as error:
        raise SetupError(f"Cannot rewrite {path}: {error}", remedy) from error
