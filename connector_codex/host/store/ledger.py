"""A row for each turn: whose it was, on what model, at what cost, and how it ended."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from connector_codex.host.request import ScopeId, Sender
from connector_codex.host.store.database import HOUR, Database


@dataclass(frozen=True)
class Usage:
    turns: int
    tokens: int


@dataclass(frozen=True)
class Ledger:
    _db: Database

    def now(self) -> float:
        return self._db.now()

    def begin(
        self, scope: ScopeId, senders: Iterable[Sender], model: str | None, *, charged: bool
    ) -> None:
        who = json.dumps([sender.model_dump() for sender in dict.fromkeys(senders)])
        self._db.write(
            "INSERT INTO turns (scope, at, charged, senders, model) VALUES (?, ?, ?, ?, ?)",
            *(str(scope), self._db.now(), str(scope.parent) if charged else None, who, model),
        )

    def spend(self, scope: ScopeId, tokens: int) -> None:
        latest = "SELECT max(id) FROM turns WHERE scope = ?"
        self._db.write(
            f"UPDATE turns SET tokens = tokens + ? WHERE id = ({latest})", tokens, str(scope)
        )

    def end(self, scope: ScopeId, outcome: str) -> None:
        statement = "UPDATE turns SET outcome = ? WHERE scope = ? AND outcome IS NULL"
        self._db.write(statement, outcome, str(scope))

    def cut_all(self) -> None:
        """Codex or the peer has died, and every turn with it."""
        self._db.write("UPDATE turns SET outcome = 'cut' WHERE outcome IS NULL")

    def charged_this_hour(self, scope: ScopeId) -> int:
        query = "SELECT count(*) FROM turns WHERE charged = ? AND at > ?"
        return int(self._db.one(query, str(scope.parent), self._db.now() - HOUR)[0])

    def usage(self, scope: ScopeId) -> Usage:
        query = "SELECT total(turns), total(tokens) FROM turns WHERE scope = ?"
        return Usage(*map(int, self._db.one(query, str(scope))))
