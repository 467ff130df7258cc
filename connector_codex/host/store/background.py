"""What a scope has heard without being asked, and what it has sent that may yet be answered."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from connector_codex.host.request import Incoming, ScopeId, Text, clip
from connector_codex.host.store.database import Clock, Database

KEPT = 30
"""How many of a scope's latest background messages keep their text."""
KEYS_KEPT = 300
"""How many keep their key. A post's stored copy can come well after the text is dropped."""
MAX_NOTE = 8_000


@dataclass(frozen=True)
class Background:
    """The channel talk and late answers that each scope's next input will include."""

    _db: Database
    _broker_time: Clock = time.time

    def keep(self, scope: ScopeId, said: Incoming) -> bool:
        """Keep a message among the scope's latest. Returns False if it is a copy of one there."""
        parts = (
            said.parts if len(said.text) <= MAX_NOTE else (Text(text=clip(said.text, MAX_NOTE)),)
        )
        note = Incoming(
            asker=said.asker, parts=parts, mentions_us=said.mentions_us, sent_at=said.sent_at
        )
        older = """rowid IN (SELECT rowid FROM background WHERE scope = ?
            ORDER BY at DESC, rowid DESC LIMIT -1 OFFSET ?)"""
        db, name, now = self._db, str(scope), self._db.now()
        with db.transaction():
            row = (
                name,
                said.key,
                said.sent_at or self._date_of_live_talk(name),
                now,
                note.to_json(),
            )
            added = db.all("INSERT OR IGNORE INTO background VALUES (?, ?, ?, ?, ?)", *row).rowcount
            db.write(f"DELETE FROM background WHERE {older}", name, KEYS_KEPT)
            db.write(
                f"UPDATE background SET body = NULL WHERE body NOTNULL AND {older}", name, KEPT
            )
        return added > 0

    def _date_of_live_talk(self, scope: str) -> float:
        """Return a date for a live post by the broker's clock, never before the scope's last."""
        (latest,) = self._db.one("SELECT max(at) FROM background WHERE scope = ?", scope)
        return max(self._broker_time(), float(latest or 0))

    def unread(self, scope: ScopeId) -> list[Incoming]:
        """Return what the model has yet to read, the oldest first."""
        query = "SELECT body FROM background WHERE scope = ? AND body NOTNULL ORDER BY at, rowid"
        return [Incoming.from_json(body) for (body,) in self._db.all(query, str(scope))]

    def mark_read(self, scope: ScopeId, keys: Iterable[str]) -> None:
        rows = [(str(scope), key) for key in keys]
        self._db.write_each("UPDATE background SET body = NULL WHERE scope = ? AND key = ?", rows)

    def forget(self, scope: ScopeId, *, heard_until: float) -> None:
        statement = "UPDATE background SET body = NULL WHERE scope = ? AND heard_at <= ?"
        self._db.write(statement, str(scope), heard_until)


@dataclass(frozen=True)
class SentMessages:
    """The messages that the model sent with tools, so that answers find their scope."""

    _db: Database

    def record(self, key: str, scope: ScopeId, addressee: str, *, awaited: bool = False) -> None:
        row = (key, self._db.now(), str(scope), addressee, awaited or None)
        self._db.write("INSERT INTO sent VALUES (?, ?, ?, ?, ?)", *row)

    def take_awaited(self, key: str) -> bool:
        """Mark a question as answered. Returns True only the first time."""
        statement = "UPDATE sent SET awaited = 0 WHERE key = ? AND awaited"
        with self._db.transaction():
            return self._db.all(statement, key).rowcount > 0

    def await_nothing_from(self, addressee: str) -> None:
        self._db.write("UPDATE sent SET awaited = 0 WHERE addressee = ? AND awaited", addressee)

    def is_spent(self, key: str) -> bool:
        """Whether the message was a question that needs no more answers."""
        return bool(self._db.one("SELECT 1 FROM sent WHERE key = ? AND awaited = 0", key))

    def scope_of(self, key: str, addressees: Sequence[str]) -> ScopeId | None:
        row = self._db.one("SELECT scope, addressee FROM sent WHERE key = ?", key)
        return ScopeId.parse(row[0]) if row and row[1] in addressees else None
