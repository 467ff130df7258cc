"""The journal's file: opening it, its format version, and what its failures mean."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path

from connector_codex.errors import SetupError

FORMAT = 1


@contextmanager
def open_database(path: Path, *, read_only: bool = False) -> Iterator[sqlite3.Connection]:
    """A failure of the file, at any time inside the block, leaves it as a `SetupError`."""
    uri = f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise SetupError(
                    f"The journal {path} has format {version}, and this release knows {FORMAT}. "
                    "Upgrade cotal-codex."
                )
            if not read_only:
                _prepare(db, version)
            yield db
    except sqlite3.DatabaseError as error:
        raise SetupError(_explain(path, error)) from error


def _prepare(db: sqlite3.Connection, version: int) -> None:
    (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    # A commit outlives the process at once, without waiting for the disk on a reply's path.
    db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA cache_size=-512")
    if version == 0:
        schema = files(__package__).joinpath("schema.sql").read_text(encoding="utf-8")
        db.executescript(f"BEGIN; {schema}; PRAGMA user_version={FORMAT}; COMMIT")


def _explain(path: Path, error: sqlite3.DatabaseError) -> str:
    if isinstance(error, sqlite3.OperationalError):
        return (
            f"Cannot use the journal {path}: {error}. Free some space or mend the disk, "
            "then start again; unfinished work is kept."
        )
    return (
        f"The journal {path} is damaged: {error}. Restore it, or move it away to start with "
        "new conversations; the broker still holds unanswered DMs."
    )
