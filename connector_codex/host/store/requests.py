"""All that the peer must remember through a crash. Each method is one transaction."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from connector_codex.host.conversation.jobs import Job, Past
from connector_codex.host.replies import Reply
from connector_codex.host.request import Asker, Command, Request
from connector_codex.protocol import Outcome

HOUR = 3600
DAY = 24 * HOUR
RETENTION = 7 * DAY
KEYS_KEPT = 10_000
"""However old. Far more than the broker can have unacked, so any redelivery is recognised."""
CONTEXT_KEPT = 30
CONTEXT_KEYS_KEPT = 300
"""A post's durable copy can come well after the post has been crowded out."""


@dataclass(frozen=True)
class ScopeRecord:
    name: str
    thread: str | None = None
    cwd: str | None = None
    has_history: bool = False
    """Codex keeps nothing of a thread before its first input, so until then nothing can be lost."""
    instructions: str | None = None
    """A digest of those that the thread was last shown."""
    tools: str | None = None
    """A digest of those that were on offer when the thread was last opened."""
    chosen_model: str | None = None
    model: str | None = None
    turns: int = 0
    tokens: int = 0
    thread_tokens: int = 0
    has_scratch: bool = False
    last_active: float = 0
    cancelled_at: float = 0
    """By the broker's clock."""
    cancel_untold: bool = False
    """Whether the thread holds cancelled work, and the model has yet to read that."""
    idle_turns: int = 0
    paused: bool = False
    heard_at: float = 0


@dataclass(frozen=True)
class Known:
    """How far a request that we have seen before has got."""

    job: Job | None
    """Until it has an outcome."""
    parked: bool
    outcome: Outcome | None
    done: bool


@dataclass(frozen=True)
class Queued:
    reply: Reply
    place: int
    since: float
    sent: int
    """Characters of its text that the broker has stored."""


@dataclass(frozen=True)
class Note:
    key: str
    sender: str
    text: str


_JOB = "body, batch, past, told"
_OPEN = "outcome IS NULL AND NOT parked"
_SCOPE_COLUMNS = ", ".join(field.name for field in fields(ScopeRecord))


class Journal:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    # Scopes

    def scope(self, name: str) -> ScopeRecord:
        row = self._one(f"SELECT {_SCOPE_COLUMNS} FROM scopes WHERE name = ?", name)
        return ScopeRecord(*row) if row else ScopeRecord(name)

    def scopes(self) -> Iterator[ScopeRecord]:
        rows = self._db.execute(f"SELECT {_SCOPE_COLUMNS} FROM scopes ORDER BY last_active DESC")
        return (ScopeRecord(*row) for row in rows)

    def update_scope(self, name: str, **changes: Any) -> None:
        values = tuple(vars(replace(self.scope(name), **changes)).values())
        marks = ", ".join("?" * len(values))
        self._write(f"REPLACE INTO scopes ({_SCOPE_COLUMNS}) VALUES ({marks})", values)

    def forget_thread(self, scope: str) -> None:
        reset = "thread = NULL, has_history = 0, thread_tokens = 0, cancel_untold = 0"
        with self._db:
            self._db.execute(f"UPDATE scopes SET {reset} WHERE name = ?", (scope,))
            self._db.execute(
                "UPDATE requests SET past = ? WHERE scope = ? AND past = ?",
                (Past.FAILED.name, scope, Past.HELD.name),
            )

    def count_turn(self, scope: str, *, limit: int) -> bool:
        """Count a turn against the scope's hour, unless that is used up."""
        now = time.time()
        (used,) = self._one("SELECT count(*) FROM turns WHERE scope=? AND at>?", scope, now - HOUR)
        if used < limit:
            self._write("INSERT INTO turns VALUES (?, ?)", (scope, now))
        return bool(used < limit)

    # Requests

    def find(self, key: str) -> Known | None:
        query = f"SELECT parked, outcome, done_at, {_JOB} FROM requests WHERE key = ?"
        if (row := self._one(query, key)) is None:
            return None
        parked, outcome, done_at, *job = row
        return Known(None if outcome else _job(*job), parked, outcome, done_at is not None)

    def is_held(self, key: str) -> bool:
        return bool(self._one("SELECT 1 FROM requests WHERE key=? AND past=?", key, Past.HELD.name))

    def open_jobs(self) -> list[Job]:
        """In order of arrival."""
        query = f"SELECT {_JOB} FROM requests WHERE {_OPEN} ORDER BY +arrival"
        return [_job(*row) for row in self._db.execute(query)]

    def open_count(self, scope: str) -> int:
        return int(self._one(f"SELECT count(*) FROM requests WHERE scope=? AND {_OPEN}", scope)[0])

    def park(self, keys: Iterable[str], *, parked: bool = True) -> None:
        """An anycast that we do not hold is not open here: another peer may be doing it."""
        self._write("UPDATE requests SET parked = ? WHERE key = ?", *((parked, k) for k in keys))

    def record(self, request: Request) -> None:
        row = (request.key, request.scope, time.time(), _json(request))
        self._write("INSERT INTO requests (key, scope, at, body) VALUES (?, ?, ?, ?)", row)

    def submit(self, jobs: Iterable[Job]) -> None:
        """Note which input carries the jobs, before Codex can act on it."""
        rows = [(job.batch, job.request.key) for job in jobs]
        self._write("UPDATE requests SET batch = ?, past = NULL WHERE key = ?", *rows)

    def remember(self, jobs: Iterable[Job]) -> None:
        rows = [(job.past.name, job.told, job.request.key) for job in jobs]
        self._write("UPDATE requests SET past = ?, told = ? WHERE key = ?", *rows)

    def close(self, keys: Iterable[str], outcome: Outcome, replies: Iterable[Reply]) -> None:
        """Decide the requests' outcome for good. With no reply to wait for, they are done."""
        replies = list(replies)
        done_at = None if replies else time.time()
        with self._db:
            self._db.executemany(
                "UPDATE requests SET outcome = ?, body = NULL, done_at = ? WHERE key = ?",
                [(outcome, done_at, key) for key in keys],
            )
            self._enqueue(replies)

    # The outbox

    def enqueue(self, replies: Iterable[Reply], *, instead_of: int | None = None) -> None:
        with self._db:
            self._db.execute("DELETE FROM outbox WHERE place = ?", (instead_of,))
            self._enqueue(replies)

    def next_reply(self, *, after: int) -> Queued | None:
        query = "SELECT body, place, at, sent FROM outbox WHERE place > ? ORDER BY place LIMIT 1"
        row = self._one(query, after)
        return Queued(_reply(row[0]), *row[1:]) if row else None

    def advance(self, place: int, sent: int) -> None:
        self._write("UPDATE outbox SET sent = ? WHERE place = ?", (sent, place))

    def finish(self, place: int, closed: Iterable[str]) -> None:
        rows = [(time.time(), key) for key in closed]
        with self._db:
            self._db.execute("DELETE FROM outbox WHERE place = ?", (place,))
            self._db.executemany("UPDATE requests SET done_at = ? WHERE key = ?", rows)

    # Context

    def add_context(self, scope: str, note: Note, *, at: float) -> bool:
        """Keep the note among the scope's latest. False if it is a copy."""
        newest = "SELECT rowid FROM context WHERE scope = ?1 ORDER BY at DESC, rowid DESC LIMIT ?2"
        older = f"scope = ?1 AND rowid NOT IN ({newest})"
        with self._db:
            added = self._db.execute(
                "INSERT OR IGNORE INTO context VALUES (?, ?, ?, ?, ?)",
                (scope, note.key, at, note.sender, note.text),
            )
            self._db.execute(f"DELETE FROM context WHERE {older}", (scope, CONTEXT_KEYS_KEPT))
            self._db.execute(
                f"UPDATE context SET text = NULL WHERE text NOTNULL AND {older}",
                (scope, CONTEXT_KEPT),
            )
        return added.rowcount > 0

    def context(self, scope: str) -> list[Note]:
        """What the model has not read, oldest first."""
        query = "SELECT key, sender, text FROM context WHERE scope = ? AND text NOTNULL"
        return [Note(*row) for row in self._db.execute(f"{query} ORDER BY at, rowid", (scope,))]

    def context_read(self, scope: str, keys: Iterable[str]) -> None:
        rows = [(scope, key) for key in keys]
        self._write("UPDATE context SET text = NULL WHERE scope = ? AND key = ?", *rows)

    def forget_context(self, scope: str, *, until: float) -> None:
        self._write("UPDATE context SET text = NULL WHERE scope = ? AND at <= ?", (scope, until))

    # What the model sent

    def record_sent(self, key: str, scope: str, addressee: str) -> None:
        self._write("INSERT INTO sent VALUES (?, ?, ?, ?)", (key, time.time(), scope, addressee))

    def scope_that_sent(self, key: str, addressees: Sequence[str]) -> str | None:
        row = self._one("SELECT scope, addressee FROM sent WHERE key = ?", key)
        return row[0] if row and row[1] in addressees else None

    # The peer

    def cursors(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT pattern, sequence FROM cursors"))

    def save_cursors(self, cursors: Mapping[str, int]) -> None:
        with self._db:
            self._db.execute("DELETE FROM cursors")
            self._db.executemany("INSERT INTO cursors VALUES (?, ?)", cursors.items())

    def inbox_read_to(self, lifecycle_uid: str | None) -> float | None:
        row = self._one("SELECT read_to FROM inbox WHERE lifecycle_uid = ?", lifecycle_uid)
        return row[0] if row else None

    def save_inbox(self, lifecycle_uid: str | None, *, read_to: float) -> None:
        statement = "REPLACE INTO inbox (rowid, lifecycle_uid, read_to) VALUES (1, ?, ?)"
        self._write(statement, (lifecycle_uid, read_to))

    def peer(self) -> tuple[str, str]:
        """Its name and principal when it last joined."""
        name, principal = self._one("SELECT name, principal FROM peer") or ("", "")
        return name, principal

    def save_peer(self, name: str, principal: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM peer")
            self._db.execute("INSERT INTO peer VALUES (?, ?)", (name, principal))

    def prune(self, *, now: float) -> None:
        """Forget what can no longer matter."""
        values = {"old": now - RETENTION, "hour": now - HOUR}
        with self._db:
            for statement in _PRUNING:
                self._db.execute(statement, values)

    def _enqueue(self, replies: Iterable[Reply]) -> None:
        rows = [(time.time(), _json(reply)) for reply in replies]
        self._db.executemany("INSERT INTO outbox (at, body) VALUES (?, ?)", rows)

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()

    def _write(self, statement: str, *rows: Sequence[object]) -> None:
        with self._db:
            self._db.executemany(statement, rows)


_PRUNING = (
    f"""DELETE FROM requests WHERE done_at < :old
        AND arrival <= (SELECT max(arrival) - {KEYS_KEPT} FROM requests)""",
    # An anycast that the broker has not given back in a week was finished by another peer.
    "DELETE FROM requests WHERE parked AND at < :old",
    "DELETE FROM context WHERE at < :old",
    "DELETE FROM sent WHERE at < :old",
    "DELETE FROM turns WHERE at < :hour",
    "DELETE FROM scopes WHERE last_active = 0 AND max(heard_at, cancelled_at) < :old",
)


def _json(value: Request | Reply) -> str:
    return json.dumps(value, default=vars)


def _job(body: str, batch: str | None, past: str | None, told: bool) -> Job:
    saved = json.loads(body)
    saved["asker"] = Asker(**saved["asker"])
    saved["command"] = saved["command"] and Command(saved["command"])
    unrecorded = Past.UNKNOWN if batch else Past.NONE
    return Job(Request(**saved), batch, Past[past] if past else unrecorded, told=bool(told))


def _reply(body: str) -> Reply:
    saved = json.loads(body)
    return Reply(**saved | {"askers": tuple(Asker(**asker) for asker in saved["askers"])})
