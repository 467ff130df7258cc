"""A row for each turn: whose it was, on what model, at what cost, and how it ended."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from connector_codex.host.request import Author, ScopeId
from connector_codex.host.store.database import DAY, HOUR, Database

_NOBODY = Author(principal="", name="")
FIRST_REQUEST = 6_000
"""About the fewest tokens in a thread's first request: Codex's own prompt and its tools."""


class Tokens(NamedTuple):
    """Tokens, in the parts that a provider prices apart."""

    input: int = 0
    """The input that did not come from the provider's cache."""
    cached: int = 0
    output: int = 0
    estimated: int = 0
    """Our estimate for requests that were cut off, for which Codex reports nothing."""

    @classmethod
    def of_a_cut_request(cls, context: int, new_characters: int = 0) -> Self:
        """Estimate a request: it repeats the last one, of `context` tokens, and adds some text."""
        return cls(estimated=(context or FIRST_REQUEST) + new_characters // 4)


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

    def spend(self, scope: ScopeId, tokens: Tokens) -> list[Author]:
        """Charge the scope's latest turn, whose senders pay in equal shares.

        Returns those senders.
        """
        latest = "SELECT id, senders FROM turns WHERE scope = ? ORDER BY id DESC LIMIT 1"
        if not (row := self._db.one(latest, str(scope))):
            return []
        turn, senders = row[0], [*map(Author.model_validate, json.loads(row[1]))] or [_NOBODY]
        rows = []
        for n, each in enumerate(senders):
            share = [(part + n) // len(senders) for part in tokens]
            whose = self._today, each.payer, each.principal, turn, each.name
            rows.append((*whose, sum(share), *share))
        with self._db.transaction():
            self._db.write("UPDATE turns SET tokens = tokens + ? WHERE id = ?", sum(tokens), turn)
            self._db.write_each(
                """INSERT INTO spending VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
                    ON CONFLICT DO UPDATE SET tokens = tokens + excluded.tokens,
                        input = input + excluded.input, cached = cached + excluded.cached,
                        output = output + excluded.output,
                        estimated = estimated + excluded.estimated""",
                rows,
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
        """Mark every running turn as cut off, after Codex or the peer has died.

        Each is charged an estimate, for the request that Codex had yet to report.
        """
        running = """SELECT scope, context FROM turns JOIN threads USING (scope)
            WHERE outcome IS NULL"""
        with self._db.transaction():
            for scope, context in self._db.all(running).fetchall():
                self.spend(ScopeId.parse(scope), Tokens.of_a_cut_request(context))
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
