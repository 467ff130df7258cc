"""A row for each turn: whose it was, on what model, at what cost, and how it ended."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from connector_codex.host.request import Author, ScopeId
from connector_codex.host.store.database import DAY, HOUR, Database

_NOBODY = Author(principal="", name="")


@dataclass(frozen=True)
class Usage:
    """A scope's turns and tokens so far."""

    turns: int
    tokens: int


@dataclass(frozen=True)
class TurnLedger:
    """Writes each turn and its cost, and sums them for the limits. Only the gate writes here."""

    _db: Database

    def now(self) -> float:
        return self._db.now()

    def begin(
        self,
        scope: ScopeId,
        senders: Iterable[Author],
        model: str | None,
        turn: str,
        count: int | None,
        *,
        charged: bool,
    ) -> None:
        """Enter a turn. `turn` is Codex's id for it, and `count` the thread's tokens before it."""
        self._db.write(
            """INSERT INTO turns (scope, at, charged, senders, model, codex_id, count_before)
                VALUES (?, ?, ?, ?, ?, ?, ?)""",
            *(str(scope), self._db.now(), str(scope.parent) if charged else None),
            *(_as_json(senders), model, turn, count),
        )

    def join(self, scope: ScopeId, senders: Iterable[Author]) -> None:
        """Record all whom the running turn now serves."""
        statement = "UPDATE turns SET senders = ? WHERE scope = ? AND outcome IS NULL"
        self._db.write(statement, _as_json(senders), str(scope))

    def spend(self, scope: ScopeId, tokens: int) -> list[Author]:
        """Charge the scope's latest turn, whose senders pay in equal shares.

        Returns those senders.
        """
        latest = "SELECT id, senders FROM turns WHERE scope = ? ORDER BY id DESC LIMIT 1"
        if not (row := self._db.one(latest, str(scope))):
            return []
        turn, senders = row[0], [*map(Author.model_validate, json.loads(row[1]))] or [_NOBODY]
        shares = (
            (self._today, each.payer, each.principal, turn, each.name, (tokens + n) // len(senders))
            for n, each in enumerate(senders)
        )
        with self._db.transaction():
            self._db.write("UPDATE turns SET tokens = tokens + ? WHERE id = ?", tokens, turn)
            self._db.write_each(
                """INSERT INTO spending VALUES (?, ?, ?, ?, ?, ?)
                    ON CONFLICT DO UPDATE SET tokens = tokens + excluded.tokens""",
                shares,
            )
        return senders

    def spent_today(self, payer: str | None = None) -> int:
        query = "SELECT total(tokens) FROM spending WHERE day = ?"
        if payer is None:
            return int(self._db.one(query, self._today)[0])
        return int(self._db.one(f"{query} AND payer = ?", self._today, payer)[0])

    def end(self, scope: ScopeId, outcome: str) -> None:
        statement = "UPDATE turns SET outcome = ? WHERE scope = ? AND outcome IS NULL"
        self._db.write(statement, outcome, str(scope))

    def cut_all(self) -> None:
        """Mark every running turn as cut off, after Codex or the peer has died."""
        self._db.write("UPDATE turns SET outcome = 'cut' WHERE outcome IS NULL")

    def charged_this_hour(self, scope: ScopeId) -> int:
        query = "SELECT count(*) FROM turns WHERE charged = ? AND at > ?"
        return int(self._db.one(query, str(scope.parent), self._db.now() - HOUR)[0])

    def count_before(self, scope: ScopeId, turn: str) -> int | None:
        query = "SELECT count_before FROM turns WHERE scope = ? AND codex_id = ? ORDER BY id DESC"
        row = self._db.one(query, str(scope), turn)
        return row[0] if row else None

    def usage(self, scope: ScopeId) -> Usage:
        query = "SELECT total(turns), total(tokens) FROM turns WHERE scope = ?"
        return Usage(*map(int, self._db.one(query, str(scope))))

    @property
    def _today(self) -> int:
        return int(self._db.now() // DAY)


def _as_json(senders: Iterable[Author]) -> str:
    """Return the senders as JSON, with each principal once, under its latest name."""
    latest = {sender.principal: sender.model_dump() for sender in senders}
    return json.dumps([*latest.values()])
