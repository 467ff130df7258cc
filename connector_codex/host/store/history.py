"""What was said and done in each turn, and reading it back with what it cost."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from connector_codex.host.request import ScopeId, Sender, clip, well_formed
from connector_codex.host.store.database import DAY, Database

MAX_ENTRY = 20_000
"""Characters. The whole text is in Codex's thread, which `attach` shows."""

Kind = Literal["message", "answer", "command", "tool", "file", "error"]
Heading = Literal["person", "scope", "model", "day"]

_TURNS = """SELECT id, at, scope, model, coalesce(outcome, 'running'), tokens,
        (SELECT count(*) FROM entries WHERE turn = turns.id AND kind = 'command'),
        (SELECT json_group_array(DISTINCT text) FROM entries
            WHERE turn = turns.id AND kind = 'file'),
        senders
    FROM turns WHERE outcome IS NOT 'unknown'"""
_GROUPS: dict[Heading, str] = {
    "person": "principal",
    "scope": "scope",
    "model": "model",
    "day": f"date(day * {DAY}, 'unixepoch')",
}


@dataclass(frozen=True)
class Entry:
    kind: Kind
    text: str
    who: str | None = None
    """The name of a message's sender."""


@dataclass(frozen=True)
class TurnRecord:
    id: int
    at: float
    scope: str
    model: str | None
    outcome: str
    tokens: int
    commands: int
    files: list[str]
    senders: list[Sender]


@dataclass(frozen=True)
class Spent:
    key: str | None
    name: str | None
    """The one that a person last gave."""
    turns: int
    tokens: int


@dataclass(frozen=True)
class History:
    _db: Database

    def add(self, scope: ScopeId, entries: Iterable[Entry]) -> None:
        """To the scope's latest turn."""
        self._db.write_each(
            """INSERT INTO entries (turn, kind, text, who)
                SELECT id, ?, ?, ? FROM turns WHERE scope = ? ORDER BY id DESC LIMIT 1""",
            ((e.kind, well_formed(clip(e.text, MAX_ENTRY)), e.who, str(scope)) for e in entries),
        )

    def turns(self, *, since: float, scopes: Collection[str] | None = None) -> Iterator[TurnRecord]:
        """Oldest first."""
        rows = self._db.all(f"{_TURNS} AND at >= ? ORDER BY id", since)
        return (turn for turn in map(_turn, rows) if scopes is None or turn.scope in scopes)

    def latest(self, scopes: Collection[str]) -> TurnRecord | None:
        query = f"{_TURNS} AND scope IN (SELECT value FROM json_each(?)) ORDER BY id DESC LIMIT 1"
        row = self._db.one(query, json.dumps([*scopes]))
        return _turn(row) if row else None

    def entries(self, turn: int) -> list[Entry]:
        query = "SELECT kind, text, who FROM entries WHERE turn = ? AND kind != 'file' ORDER BY id"
        return [Entry(*row) for row in self._db.all(query, turn)]

    def spent(self, by: Heading, *, since: float) -> list[Spent]:
        """Days are in order. All else has the dearest first."""
        query = f"""SELECT {_GROUPS[by]}, name, count(DISTINCT turn), sum(spending.tokens),
                max(turn)
            FROM spending JOIN turns ON id = turn WHERE at >= ?
            GROUP BY 1 ORDER BY {"1" if by == "day" else "4 DESC, 1"}"""
        rows = self._db.all(query, since)  # SQLite takes `name` from the row that has the `max`.
        return [
            Spent(key, name if by == "person" else None, turns, tokens)
            for key, name, turns, tokens, _ in rows
        ]


def _turn(row: Any) -> TurnRecord:
    id, at, scope, model, outcome, tokens, commands, files, senders = row
    who = [*map(Sender.model_validate, json.loads(senders))]
    return TurnRecord(id, at, scope, model, outcome, tokens, commands, json.loads(files), who)
