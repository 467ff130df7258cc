"""Codex's log database. Codex traces over 50 kB of each turn there, and no setting stops it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import structlog

log = structlog.get_logger()

_ONLY_WARNINGS = """CREATE TRIGGER only_warnings BEFORE INSERT ON logs
    WHEN NEW.level NOT IN ('WARN', 'ERROR') BEGIN SELECT RAISE(IGNORE); END"""


def delete(home: Path) -> None:
    """While Codex is stopped. It makes a new one as it starts."""
    for path in home.glob("logs_*.sqlite*"):
        path.unlink()


def quieten(home: Path) -> None:
    """Otherwise it takes over twice the disk that the conversations themselves do."""
    for path in home.glob("logs_*.sqlite"):
        try:
            with closing(sqlite3.connect(path)) as database:
                database.execute(_ONLY_WARNINGS)
        except sqlite3.Error as error:
            log.warning("codex.log_not_quietened", cause=str(error))
