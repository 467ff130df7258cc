"""Codex's log database. Codex traces over 50 kB of each turn there, and no setting stops it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import structlog

log = structlog.get_logger()

_ONLY_WARNINGS = """CREATE TRIGGER only_warnings BEFORE INSERT ON logs
    WHEN NEW.level NOT IN ('WARN', 'ERROR') BEGIN SELECT RAISE(IGNORE); END"""
"""A trigger that drops traces as Codex inserts them.

Changing Codex's own database is safe here. It is in the private home and holds only logs, an
ignored insert is no error to Codex, and the file is deleted before each launch, so no migration of
Codex's ever meets the trigger. If the table changes shape, we warn and the traces stay.
"""


def delete(home: Path) -> None:
    """Delete the database, while Codex is stopped. Codex makes a new one as it starts."""
    for path in home.glob("logs_*.sqlite*"):
        path.unlink()


def keep_only_warnings(home: Path) -> None:
    """Keep traces out, or they would take over twice the disk that conversations do."""
    for path in home.glob("logs_*.sqlite"):
        try:
            with closing(sqlite3.connect(path)) as database:
                database.execute(_ONLY_WARNINGS)
        except sqlite3.Error as error:
            log.warning("codex.log_not_quietened", cause=str(error))
