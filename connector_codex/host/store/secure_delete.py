"""Making deleted text unreadable. SQLite leaves it in free pages, and in its write-ahead log."""

import sqlite3
import threading
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import anyio

from connector_codex.errors import SetupError

PATIENCE = 5
"""Seconds for others who have the file open to finish what they are doing."""

_ONE_AT_A_TIME = threading.Lock()


async def scrub_in_a_thread(paths: Iterable[Path]) -> None:
    """Rewrite databases that another process writes to, such as Codex's."""

    def scrub_all() -> None:
        with _ONE_AT_A_TIME:
            for path in paths:
                scrub(path)

    await anyio.to_thread.run_sync(scrub_all)


def scrub(path: Path) -> None:
    """Rewrite a database, ours or Codex's, whether or not it is in use."""
    remedy = "Deleted text may still be readable in it. Mend that, and prune again."
    try:
        with closing(sqlite3.connect(path, timeout=PATIENCE, isolation_level=None)) as db:
            db.execute("VACUUM")
            deadline = time.monotonic() + PATIENCE
            # SQLite waits for readers, but not for another checkpoint, as Codex may be making.
            while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    raise SetupError(f"Another program is reading {path}", remedy)
                time.sleep(0.05)
    except sqlite3.Error as error:
        raise SetupError(f"Cannot rewrite {path}: {error}", remedy) from error
