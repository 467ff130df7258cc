"""What was said and done in each turn, and reading it back with what it cost."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from connector_codex.host.request import Author, ScopeId, clip, well_formed
from connector_codex.host.store.database import DAY, Database

MAX_ENTRY = 20_000
"""The most characters in an entry. Codex's thread, which `attach` shows, has the whole text."""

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
class HistoryEntry:
    """One thing that was said or done in a turn."""

    kind: Kind
    text: str
    who: str | None = None
    """The name of a message's sender."""


@dataclass(frozen=True)
class TurnRecord:
    """One turn, as `cotal-codex history` lists it."""

    id: int
    at: float
    scope: str
    model: str | None
    outcome: str
    tokens: int
    commands: int
    files: list[str]
    senders: list[Author]


@dataclass(frozen=True)
class Spending:
    """The turns and tokens of one person, scope, model or day."""

    key: str | None
    name: str | None
    """For a person, the name that they last gave."""
    turns: int
    tokens: int
    input: int
    """This and the next three are the parts of `tokens`, as the ledger's `Tokens` names them."""
    cached: int
    output: int
    estimated: int


@dataclass(frozen=True)
class TurnHistory:
    """Writes each turn's entries, and reads turns back for `history` and `usage`."""

    _db: Database

    def add(self, scope: ScopeId, entries: Iterable[HistoryEntry]) -> None:
        """Add entries to the scope's latest turn."""
        self._db.write_each(
            """INSERT INTO entries (turn, kind, text, who)
                SELECT id, ?, ?, ? FROM turns WHERE scope = ? ORDER BY id DESC LIMIT 1""",
            ((e.kind, well_formed(clip(e.text, MAX_ENTRY)), e.who, str(scope)) for e in entries),
        )

    def turns(self, *, since: float, scopes: Collection[str] | None = None) -> Iterator[TurnRecord]:
        """Return the turns since a time, the oldest first."""
        rows = self._db.all(f"{_TURNS} AND at >= ? ORDER BY id", since)
        return (turn for turn in map(_turn, rows) if scopes is None or turn.scope in scopes)

    def latest(self, scopes: Collection[str]) -> TurnRecord | None:
        query = f"{_TURNS} AND scope IN (SELECT value FROM json_each(?)) ORDER BY id DESC LIMIT 1"
        row = self._db.one(query, json.dumps([*scopes]))
        return _turn(row) if row else None

    def entries(self, turn: int) -> list[HistoryEntry]:
        query = "SELECT kind, text, who FROM entries WHERE turn = ? AND kind != 'file' ORDER BY id"
        return [HistoryEntry(*row) for row in self._db.all(query, turn)]

    def spent(self, by: Heading, *, since: float) -> list[Spending]:
        """Return the spending since a time, grouped.

        Days are in order; else the dearest is first.
        """
        query = f"""SELECT {_GROUPS[by]}, name, count(DISTINCT turn), sum(spending.tokens),
                sum(input), sum(cached), sum(output), sum(estimated), max(turn)
            FROM spending JOIN turns ON id = turn WHERE at >= ?
            GROUP BY 1 ORDER BY {"1" if by == "day" else "4 DESC, 1"}"""
        rows = self._db.all(query, since)  # SQLite takes `name` from the row that has the `max`.
        return [
            Spending(key, name if by == "person" else None, *counts)
            for key, name, *counts, _ in rows
        ]


def _turn(row: Any) -> TurnRecord:
    id, at, scope, model, outcome, tokens, commands, files, senders = row
    who = [*map(Author.model_validate, json.loads(senders))]
    return TurnRecord(id, at, scope, model, outcome, tokens, commands, json.loads(files), who)
