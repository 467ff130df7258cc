"""Who the peer is on its mesh, and how far it has read."""

from collections.abc import Mapping
from dataclasses import dataclass

from connector_codex.host.store.database import Database


@dataclass(frozen=True)
class Cursor:
    """A place in the stream of channel posts."""

    sequence: int
    as_of: float | None
    """When the broker had stored its last post. This tells the stream from one that replaces it."""


@dataclass(frozen=True)
class ReadPositions:
    """Stores how far the inbox and the channels are read, and who the peer last was."""

    _db: Database

    def cursors(self) -> dict[str, Cursor]:
        return {
            pattern: Cursor(*place) for pattern, *place in self._db.all("SELECT * FROM cursors")
        }

    def save_cursors(self, cursors: Mapping[str, Cursor]) -> None:
        rows = [(pattern, at.sequence, at.as_of) for pattern, at in cursors.items()]
        with self._db.transaction():
            self._db.write("DELETE FROM cursors")
            self._db.write_each("INSERT INTO cursors VALUES (?, ?, ?)", rows)

    def inbox_read_to(self, lifecycle_uid: str | None) -> float | None:
        row = self._db.one("SELECT read_to FROM inbox WHERE lifecycle_uid = ?", lifecycle_uid)
        return row[0] if row else None

    def save_inbox(self, lifecycle_uid: str | None, *, read_to: float) -> None:
        statement = "REPLACE INTO inbox (rowid, lifecycle_uid, read_to) VALUES (1, ?, ?)"
        self._db.write(statement, lifecycle_uid, read_to)

    def peer(self) -> tuple[str, str]:
        """Return the peer's name and principal when it last joined."""
        name, principal = self._db.one("SELECT name, principal FROM peer") or ("", "")
        return name, principal

    def save_peer(self, name: str, principal: str) -> None:
        self._db.write(
            "REPLACE INTO peer (rowid, name, principal) VALUES (1, ?, ?)", name, principal
        )
