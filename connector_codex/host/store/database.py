"""The journal's file: opening and migrating it, and what its failures mean."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from connector_codex.errors import SetupError
from connector_codex.host.store import migrations
from connector_codex.system import disk
from connector_codex.system.tasks import Signal

Clock = Callable[[], float]
"""A function that returns the seconds since the epoch."""
JournalError = sqlite3.Error

HOUR = 3600
DAY = 24 * HOUR
RETENTION = 7 * DAY
FLUSH_DELAY = 1
"""Seconds for which a commit may stay in memory alone, where a power cut would lose it."""


class DiskFull(SetupError):
    """The journal has refused a write for want of room."""


class _Full(sqlite3.OperationalError):
    sqlite_errorcode = sqlite3.SQLITE_FULL


@dataclass(frozen=True)
class Database:
    """An open journal. The classes of `store/` run their SQL through it."""

    connection: sqlite3.Connection
    now: Clock = time.time
    is_full: Callable[[], bool] = lambda: False
    """Checked before each write, since SQLite can reuse pages when the disk has no room left."""
    _commits: Signal = field(default_factory=Signal)

    def one(self, query: str, *values: object) -> Any:
        return self.all(query, *values).fetchone()

    def all(self, query: str, *values: object) -> sqlite3.Cursor:
        return self.connection.execute(query, values)

    def write(self, statement: str, *values: object) -> None:
        self.write_each(statement, [values])

    def write_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction():
            self.connection.executemany(statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block as one transaction. Inside another, it is a part of that one."""
        if self.connection.in_transaction:
            yield
            return
        if self.is_full():
            raise _Full("the disk is full")
        with self.connection:
            self.connection.execute("BEGIN")
            yield
        self._commits.fire()

    async def keep_flushing(self) -> None:
        """Send each commit to the disk soon after it is made. Another thread does the waiting."""
        path = Path(self.one("PRAGMA database_list")[2])
        while True:
            await anyio.sleep(FLUSH_DELAY)
            flushed = self.connection.total_changes
            # Commits are appended to this file. SQLite locks only the others, and closing one of
            # those here would drop its locks.
            await disk.flush(path.parent, [f"{path.name}-wal"])
            while self.connection.total_changes == flushed:
                await self._commits.wait()

    def flush(self) -> None:
        """Wait until every commit so far would outlast a power cut."""
        self.connection.execute("PRAGMA synchronous=FULL")
        self.connection.execute(f"PRAGMA user_version={migrations.FORMAT}")  # Any write would do.
        self.connection.execute("PRAGMA synchronous=NORMAL")


@contextmanager
def open_database(
    path: Path,
    *,
    read_only: bool = False,
    clock: Clock = time.time,
    is_full: Callable[[], bool] = lambda: False,
) -> Iterator[Database]:
    """Open and migrate the journal. An SQLite error in the block becomes a `SetupError`.

    A read-only journal of an older format is migrated in memory, and its file is left alone.
    """
    uri = f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}"
    try:
        with (
            closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as file,
            closing(sqlite3.connect(":memory:", isolation_level=None)) as memory,
        ):
            (version,) = file.execute("PRAGMA user_version").fetchone()
            if version > migrations.FORMAT:
                raise SetupError(
                    f"The journal {path} has format {version}, and this release knows "
                    f"{migrations.FORMAT}. Upgrade cotal-codex."
                )
            db = Database(file, clock, is_full)
            if not read_only:
                _prepare(file)
            elif version < migrations.FORMAT:  # The release that wrote it may still be running.
                file.backup(memory)
                db = Database(memory, clock)
            if version < migrations.FORMAT:
                with db.transaction():
                    migrations.bring_up_to_date(db.connection, version)
            yield db
    except sqlite3.DatabaseError as error:
        is_for_room = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        raise (DiskFull if is_for_room else SetupError)(_explain(path, error)) from error


def _prepare(db: sqlite3.Connection) -> None:
    (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    # A commit outlives the process at once, without waiting for the disk on a reply's path.
    db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA cache_size=-512")
    db.execute("PRAGMA foreign_keys=ON")


def _explain(path: Path, error: sqlite3.DatabaseError) -> str:
    if isinstance(error, sqlite3.OperationalError):
        return (
            f"Cannot use the journal {path}: {error}. Free some space or mend the disk, "
            "then start again; unfinished work is kept."
        )
    return (
        f"The journal {path} is damaged: {error}. Restore it, or move it away. That loses the "
        "conversations, their usage, open mentions and attachments. Each unanswered DM is then "
        "read again from the broker, or else its sender is told to send it again."
    )
