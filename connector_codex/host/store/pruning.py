"""Forgetting the rows that can no longer matter, a few at a time."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from anyio.lowlevel import checkpoint

from connector_codex.host.request import ScopeId
from connector_codex.host.store.database import DAY, RETENTION, Database

KEYS_KEPT = 10_000
"""How many outcomes stay however old. The broker cannot have that many left to redeliver."""
PULLS_KEPT = 90 * DAY
"""Seconds for which a pull request is remembered after its merge or closing."""
PAGE = 200
"""How many rows are looked at before the event loop has its turn again."""

_UNCLAIMED_UPLOADS = ("uploads", "rowid", "request IS NULL AND at < :old")
_FORGOTTEN = (
    (
        "outcomes",
        "place",
        f"done_at < :old AND place <= (SELECT max(place) - {KEYS_KEPT} FROM outcomes)",
    ),
    # An anycast that the broker has not given back in a week was finished by another peer.
    ("requests", "arrival", "(SELECT at FROM parked WHERE parked.key = requests.key) < :old"),
    ("background", "rowid", "heard_at < :old"),
    _UNCLAIMED_UPLOADS,
    ("sent", "key", "at < :old"),
    ("pulls", "id", f"ended_at < :old - {PULLS_KEPT - RETENTION}"),
    ("loops", "scope", "heard_at < :old"),
    ("cancels", "scope", "at < :old AND scope NOT IN (SELECT scope FROM threads)"),
)
"""Each table, its key, and which of its rows go."""


@dataclass(frozen=True)
class JournalPruner:
    """Deletes old rows from every table, a page at a time."""

    _db: Database

    def last_round(self) -> float:
        """Return when the last round of clean-up ended. With none, or a future one, that is now."""
        statement = """INSERT INTO upkeep (rowid, at) VALUES (1, ?)
            ON CONFLICT DO UPDATE SET at = excluded.at WHERE at > excluded.at"""
        self._db.write(statement, self._db.now())
        return float(self._db.one("SELECT at FROM upkeep")[0])

    def end_round(self) -> None:
        self._db.write("UPDATE upkeep SET at = ?", self._db.now())

    async def prune(self, *, as_of: float) -> None:
        """Forget what was a week old at that time."""
        for table, key, condition in _FORGOTTEN:
            await self._delete(table, key, condition, old=as_of - RETENTION)

    async def forget_text(self, *, before: float, dry_run: bool) -> int:
        """Delete what was said and done before then, but not its cost. Returns how many turns."""
        old = "(SELECT at < :old AND outcome NOTNULL FROM turns WHERE turns.id = turn)"
        query = f"SELECT count(DISTINCT turn) FROM entries WHERE {old}"
        (turns,) = self._db.connection.execute(query, {"old": before}).fetchone()
        if not dry_run:
            await self._delete("entries", "id", old, old=before)
            await self._delete(*_UNCLAIMED_UPLOADS, old=before)
            self._db.write("UPDATE background SET body = NULL WHERE heard_at < ?", before)
        return int(turns)

    async def idle_scopes(self, *, since: float) -> AsyncIterator[ScopeId]:
        """Yield the scopes idle since then.

        Each has no open request at the moment it is yielded.
        """
        idle = """SELECT scope FROM threads WHERE scope BETWEEN ? AND ? AND last_active < ?
            AND scope NOT IN (SELECT scope FROM requests)"""
        async for first, last in self._pages("threads", "scope"):
            for (scope,) in self._db.all(idle, first, last, since).fetchall():
                await checkpoint()
                if self._db.one(idle, scope, scope, since):
                    yield ScopeId.parse(scope)

    async def _delete(self, table: str, key: str, condition: str, *, old: float) -> None:
        statement = f"DELETE FROM {table} WHERE {key} BETWEEN :first AND :last AND {condition}"
        async for first, last in self._pages(table, key):
            self._db.connection.execute(statement, {"first": first, "last": last, "old": old})

    async def _pages(self, table: str, key: str) -> AsyncIterator[tuple[object, object]]:
        """Yield the first and last key of each page.

        Paging by key bounds the rows that stay, too.
        """
        query = f"SELECT {key} FROM {table} WHERE {key} >= ? ORDER BY {key} LIMIT {PAGE + 1}"
        following = self._db.one(f"SELECT min({key}) FROM {table}")
        while following and (rows := self._db.all(query, *following).fetchall()):
            yield rows[0][0], rows[:PAGE][-1][0]
            following = rows[PAGE] if len(rows) > PAGE else None
            await checkpoint()
