"""What each conversation is about and how its work stands, for `/list` and `status`."""

from dataclasses import dataclass
from pathlib import Path

from connector_codex.host.request import ScopeId, clip
from connector_codex.host.store.database import Database
from connector_codex.host.store.pulls import has_unseen_merge
from connector_codex.runtime.workspace import branch_of, state_of_work
from connector_codex.text import one_line

MAX_SUBJECT = 50

_FIRST_MESSAGE = """SELECT substr(text, 1, 1000) FROM turns JOIN entries ON turn = turns.id
    WHERE scope = ?1 AND kind = 'message'
        AND (SELECT has_history FROM threads WHERE scope = ?1)
        AND turns.id >= (SELECT coalesce(max(id), 0) FROM turns
            WHERE scope = ?1 AND count_before = 0)
    ORDER BY turns.id, entries.id LIMIT 1"""
"""The thread began with the last turn before which Codex had counted no tokens."""
_WITH_A_PARENT = """SELECT scope, max(at) FROM (
        SELECT scope, last_active AS at FROM threads WHERE last_active
        UNION ALL SELECT scope, json_extract(body, '$.received_at') FROM requests
            WHERE key != ?2 AND (scope = ?1 OR scope BETWEEN ?1 || '#' AND ?1 || '$'))
    WHERE scope = ?1 OR scope BETWEEN ?1 || '#' AND ?1 || '$'
    GROUP BY scope ORDER BY 2 DESC"""
_AN_OPEN_REQUEST = """SELECT 1 FROM requests
    WHERE scope = ? AND key != ? AND key NOT IN (SELECT key FROM parked)"""


@dataclass(frozen=True)
class ConversationSummary:
    subject: str | None
    """The start of the first message since the last `/new`."""
    branch: str | None
    work: str
    """`working`, `uncommitted`, `committed`, `merged` or `no changes`."""


@dataclass(frozen=True)
class Conversations:
    """Reads the journal and the tasks' records. It loads no scope, and runs no git."""

    _db: Database
    _state_dir: Path

    def beside(self, scope: ScopeId, *, ignoring: str) -> dict[ScopeId, float]:
        """Return the scopes of the same sender or channel with their last use, the latest first.

        The request whose key is `ignoring` does not count as a use.
        """
        rows = self._db.all(_WITH_A_PARENT, str(scope.parent), ignoring)
        return {ScopeId.parse(name): at for name, at in rows}

    def exists(self, scope: ScopeId, *, ignoring: str) -> bool:
        has_a_thread = self._db.one("SELECT 1 FROM threads WHERE scope = ?", str(scope))
        return bool(has_a_thread or self._db.one(_AN_OPEN_REQUEST, str(scope), ignoring))

    def summary(self, scope: ScopeId, *, ignoring: str = "") -> ConversationSummary:
        first = self._db.one(_FIRST_MESSAGE, str(scope))
        is_busy = self._db.one(_AN_OPEN_REQUEST, str(scope), ignoring)
        branch = branch_of(self._state_dir, scope.slug)
        work = "working" if is_busy else state_of_work(self._state_dir, scope.slug)
        is_merged = work == "committed" and has_unseen_merge(self._db, scope, branch)
        return ConversationSummary(
            subject=clip(one_line(first[0]), MAX_SUBJECT) if first else None,
            branch=branch,
            work="merged" if is_merged else work,
        )
