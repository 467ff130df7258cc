"""A request's rows from arrival to outcome, and the replies that wait to be published."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from connector_codex.host.conversation.repair_steps import RepairStep
from connector_codex.host.conversation.state import Job, LastAttempt
from connector_codex.host.request import FileContent, Reply, Request, ScopeId
from connector_codex.host.store.database import Database
from connector_codex.host.store.reply_files import ReplyFiles
from connector_codex.protocol import Outcome

_JOBS = """SELECT body, batch, thread, past, failures, deaths, told, rung, task
    FROM requests LEFT JOIN attempts USING (key)"""
_NOT_PARKED = "key NOT IN (SELECT key FROM parked)"


@dataclass(frozen=True)
class RequestProgress:
    """How far a request that we have seen before has got."""

    outcome: Outcome | None = None
    done: bool = False
    """Whether the request's reply has been sent."""
    parked: bool = False


@dataclass(frozen=True)
class QueuedReply:
    """A reply in the outbox, with its place there and how much of it has gone."""

    reply: Reply
    place: int
    since: float
    sent: int
    """Characters of its text that the broker has stored."""


@dataclass(frozen=True)
class Requests:
    """The open requests. A row goes when its request gets an outcome."""

    _db: Database

    def record(self, request: Request) -> None:
        self._db.write(
            "INSERT INTO requests (key, scope, anycast, body) VALUES (?, ?, ?, ?)",
            *(request.key, str(request.scope), request.asker.is_anycast, request.to_json()),
        )

    def find(self, key: str) -> RequestProgress | None:
        if row := self._db.one("SELECT outcome, done_at FROM outcomes WHERE key = ?", key):
            return RequestProgress(row[0], done=row[1] is not None)
        row = self._db.one(f"SELECT {_NOT_PARKED} FROM requests WHERE key = ?", key)
        return RequestProgress(parked=not row[0]) if row else None

    def whole(self, key: str) -> Request:
        """Return an open request with its text, which a `Job` leaves out."""
        return Request.from_json(self._db.one("SELECT body FROM requests WHERE key = ?", key)[0])

    def sent_as(self, batch: str) -> list[Request]:
        """Return the open requests that this input of Codex's carried."""
        query = (
            "SELECT body FROM attempts JOIN requests USING (key) WHERE batch = ? ORDER BY arrival"
        )
        return [Request.from_json(body) for (body,) in self._db.all(query, batch)]

    def job(self, key: str) -> Job:
        return _job(*self._db.one(f"{_JOBS} WHERE key = ?", key))

    def open_jobs(self) -> Iterator[Job]:
        """Yield the open requests as jobs, in order of arrival, without the parked ones."""
        query = f"SELECT key FROM requests WHERE {_NOT_PARKED} ORDER BY arrival"
        return (self.job(key) for (key,) in self._db.all(query).fetchall())

    def open_count(self, scope: ScopeId) -> int:
        query = f"SELECT count(*) FROM requests WHERE scope = ? AND {_NOT_PARKED}"
        return int(self._db.one(query, str(scope))[0])

    def scopes_of_kind(self, kind: str) -> list[ScopeId]:
        """Return the scopes of this kind that have an open request."""
        query = "SELECT DISTINCT scope FROM requests WHERE scope BETWEEN ?1 || ':' AND ?1 || ';'"
        return [ScopeId.parse(scope) for (scope,) in self._db.all(query, kind)]

    def backlog(self) -> int:
        query = "SELECT (SELECT count(*) FROM requests) - (SELECT count(*) FROM parked)"
        return int(self._db.one(query)[0])

    def open_counts(self) -> dict[str, int]:
        return dict(
            self._db.all(f"SELECT scope, count(*) FROM requests WHERE {_NOT_PARKED} GROUP BY 1")
        )


@dataclass(frozen=True)
class Attempts:
    """What has been tried for each open request, so that a restart does not try it afresh."""

    _db: Database

    def save(self, jobs: Iterable[Job]) -> None:
        self._db.write_each(
            "REPLACE INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                (
                    j.request.key,
                    j.batch,
                    j.thread,
                    j.past.name,
                    j.failures,
                    j.deaths,
                    j.told,
                    j.repair_step.name,
                    j.task,
                )
                for j in jobs
            ),
        )


@dataclass(frozen=True)
class ParkedAnycasts:
    """The anycasts that have gone back to the broker, and that another peer may be doing."""

    _db: Database

    def park(self, keys: Iterable[str]) -> None:
        rows = [(self._db.now(), key) for key in keys]
        self._db.write_each("REPLACE INTO parked SELECT key, ? FROM requests WHERE key = ?", rows)

    def park_all(self) -> None:
        statement = "INSERT OR IGNORE INTO parked SELECT key, ? FROM requests WHERE anycast"
        self._db.write(statement, self._db.now())

    def unpark(self, key: str) -> None:
        self._db.write("DELETE FROM parked WHERE key = ?", key)


@dataclass(frozen=True)
class Outcomes:
    """How each request ended, and the replies that are still to be sent."""

    _db: Database

    @property
    def files(self) -> ReplyFiles:
        return ReplyFiles(self._db)

    def close(
        self,
        keys: Iterable[str],
        outcome: Outcome,
        replies: Iterable[Reply],
        files: Iterable[FileContent] = (),
    ) -> list[QueuedReply]:
        """Decide the requests' outcome for good. With no reply to wait for, they are done."""
        replies = list(replies)
        rows = [(key, outcome, None if replies else self._db.now()) for key in keys]
        with self._db.transaction():
            self._db.write_each(
                "INSERT INTO outcomes (key, outcome, done_at) VALUES (?, ?, ?)", rows
            )
            self.files.add(files)
            return self.enqueue(replies)

    def enqueue(
        self, replies: Iterable[Reply], *, instead_of: int | None = None
    ) -> list[QueuedReply]:
        statement, now, queued = "INSERT INTO outbox (at, body) VALUES (?, ?)", self._db.now(), []
        with self._db.transaction():
            self._db.write("DELETE FROM outbox WHERE place = ?", instead_of)
            for reply in replies:
                place = self._db.all(statement, now, reply.to_json()).lastrowid
                assert place
                queued.append(QueuedReply(reply, place, now, 0))
        return queued

    def unsent(self) -> Iterator[QueuedReply]:
        """Yield the replies in the outbox, the oldest first."""
        places = self._db.all("SELECT place FROM outbox ORDER BY place").fetchall()
        return (self.queued(place) for (place,) in places)

    def queued(self, place: int) -> QueuedReply:
        body, *rest = self._db.one(
            "SELECT body, place, at, sent FROM outbox WHERE place = ?", place
        )
        return QueuedReply(Reply.from_json(body), *rest)

    def advance(self, place: int, sent: int) -> None:
        self._db.write("UPDATE outbox SET sent = ? WHERE place = ?", sent, place)

    def finish(self, place: int, closed: Iterable[str]) -> None:
        rows = [(self._db.now(), key) for key in closed]
        with self._db.transaction():
            self._db.write("DELETE FROM outbox WHERE place = ?", place)
            self.files.drop_unused()
            self._db.write_each("UPDATE outcomes SET done_at = ? WHERE key = ?", rows)


def _job(body: str, batch: str | None, thread: str | None, past: str | None, *rest: Any) -> Job:
    job = Job.of(Request.from_json(body))
    if past is None:
        return job
    failures, deaths, told, repair_step, task = rest
    return Job(
        job.request,
        batch,
        thread,
        LastAttempt[past],
        failures,
        deaths,
        bool(told),
        task,
        RepairStep[repair_step],
    )
