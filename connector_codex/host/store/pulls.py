"""The pull requests that the peer has opened, and what it has dealt with on each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from connector_codex.forge import PullState
from connector_codex.host.request import ReplyAddress, ScopeId, StoredValue
from connector_codex.host.store.database import Database


class Follower(StoredValue, frozen=True):
    """A conversation that has sent `/pr` for a branch or taken it over, and so hears of it."""

    scope: ScopeId
    asker: ReplyAddress
    has_moved_on: bool = False
    """Whether its task has been ended, since the merge."""


class Pull(StoredValue, frozen=True):
    """The journal's record of a pull request."""

    id: int = 0
    repository: str
    branch: str
    base: str
    head: str
    followers: tuple[Follower, ...]
    """The first one opened it, and pays for the work on its failed checks."""
    asked_at: float
    number: int | None = None
    """None from just before the forge is asked to open it, until it is known to exist."""
    url: str = ""
    state: PullState = "open"
    tries: int = 0
    """How often in a row checks have failed, since they last passed or a person asked for work."""
    failing: tuple[str, ...] = ()
    """The names of those checks."""
    round: str | None = None
    """The key of the last request that left work to push."""
    pushed: str | None = None
    """The commit that was pushed for that request, once its followers have been told."""
    unfinished: str = ""
    """What the model must finish before its work can be pushed, such as a conflict."""

    @property
    def scope(self) -> ScopeId:
        return ScopeId("pull", f"{self.repository}/{self.number}")

    def is_followed_by(self, scope: ScopeId) -> bool:
        return any(each.scope == scope and not each.has_moved_on for each in self.followers)


def has_unseen_merge(db: Database, scope: ScopeId, branch: str | None) -> bool:
    """Whether the pull request for the scope's branch was merged, and its task has yet to end."""
    query = """SELECT body FROM pulls
        WHERE json_extract(body, '$.branch') = ? AND json_extract(body, '$.state') = 'merged'"""
    pulls = (Pull.from_json(body) for (body,) in db.all(query, branch))
    return any(pull.scope == scope or pull.is_followed_by(scope) for pull in pulls)


@dataclass(frozen=True)
class Pulls:
    """The records of one repository's pull requests."""

    _db: Database
    repository: str

    def add(self, pull: Pull) -> Pull:
        with self._db.transaction():
            statement = "INSERT INTO pulls (repository, body) VALUES (?, '{}')"
            return self._save(pull.but(id=self._db.all(statement, self.repository).lastrowid))

    def change(self, pull: Pull, **changes: Any) -> Pull:
        """Change only these fields, since the others may have changed while the caller waited."""
        return self._save(self.latest(pull).but(**changes))

    def remove(self, pull: Pull) -> None:
        self._db.write("DELETE FROM pulls WHERE id = ?", pull.id)

    def latest(self, pull: Pull) -> Pull:
        return next(iter(self._where("id = ?", pull.id)), pull)

    def numbered(self, number: int) -> Pull | None:
        return next(iter(self._where("json_extract(body, '$.number') = ?", number)), None)

    def of_scope(self, scope: ScopeId) -> Pull | None:
        repository, _, number = scope.name.rpartition("/")
        is_ours = scope.kind == "pull" and repository == self.repository
        return self.numbered(int(number)) if is_ours else None

    def of_branch(self, branch: str) -> list[Pull]:
        return self._where("json_extract(body, '$.branch') = ?", branch)

    def unmerged(self) -> list[Pull]:
        """Return those that are open, and those that are closed and so could be reopened."""
        return self._where("json_extract(body, '$.state') != 'merged'")

    def merged_for(self, scope: ScopeId) -> list[Pull]:
        """Return the merged ones whose task this conversation has yet to end."""
        follows = """EXISTS (SELECT 1 FROM json_each(body, '$.followers')
            WHERE json_extract(value, '$.scope.name') = ?
                AND NOT json_extract(value, '$.has_moved_on'))"""
        found = self._where(f"ended_at NOTNULL AND {follows}", scope.name)
        return [pull for pull in found if pull.state == "merged" and pull.is_followed_by(scope)]

    def handled(self, pull: Pull) -> set[str]:
        rows = self._db.all("SELECT item FROM pull_items WHERE pull = ?", pull.id)
        return {item for (item,) in rows}

    def mark_handled(self, pull: Pull, items: Iterable[str]) -> None:
        rows = [(pull.id, item) for item in items]
        self._db.write_each("INSERT OR IGNORE INTO pull_items VALUES (?, ?)", rows)

    def _where(self, condition: str, *values: object) -> list[Pull]:
        query = f"SELECT body FROM pulls WHERE repository = ? AND {condition} ORDER BY id"
        return [Pull.from_json(body) for (body,) in self._db.all(query, self.repository, *values)]

    def _save(self, pull: Pull) -> Pull:
        self._db.write(
            """UPDATE pulls SET body = ?, ended_at = iif(?, coalesce(ended_at, ?), NULL)
                WHERE id = ?""",
            *(pull.to_json(), pull.state != "open", self._db.now(), pull.id),
        )
        return pull
