"""The record of a scope's task. It is kept beside the copy, where no command can change it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from connector_codex.runtime.faults import writing
from connector_codex.runtime.workspace.objects import CommitId, TreeId, Treeish
from connector_codex.state import write_whole


class _Record(BaseModel, frozen=True, defer_build=True):
    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Base(_Record, frozen=True):
    """The commit of the project's that a task builds on."""

    commit: CommitId
    ref: str | None = None
    """The branch that `/sync` follows, such as `refs/heads/main`. A tag or a commit has none."""
    name: str = ""
    """What people call it. It is empty for a detached HEAD, and for a folder with no git."""
    is_chosen: bool = False
    """Whether a sender chose it, with `--from`."""
    needs_allow_ref: bool = False
    """Whether only `--allow-ref` let them, so that it closes again when that flag goes."""


class Revision(_Record, frozen=True):
    """A commit, and the files that a folder holds when that commit is checked out.

    The two differ at the *substituted* paths. There a folder has a submodule's files or an LFS
    file's content in place of what git stores, or lacks a file that is withheld.
    """

    commit: CommitId
    files: TreeId


class Branch(_Record, frozen=True):
    """The task's branch as we last wrote or read it: on the remote, or else the operator's."""

    ref: str
    tip: CommitId | None = None
    """None from choosing the branch's name until the branch is made."""
    fork: CommitId
    """The commit of the project's that `tip` builds on."""
    merged: CommitId | None = None
    """The head of its pull request, once a forge has said that it is merged."""


class PendingCheckout(_Record, frozen=True):
    """A change to the copy that is decided and may be half made. Making it twice does no harm."""

    before: TreeId
    after: TreeId
    head: CommitId
    known: tuple[CommitId, ...] = ()
    """Commits that the copy was given earlier."""
    refs: dict[str, CommitId] = {}
    """The other refs to set in the copy."""
    is_fresh: bool = False
    """Whether the copy's own branches, tags and stashes go."""


class Task(_Record, frozen=True):
    """One piece of work, from its base until it is delivered or discarded.

    The package's docstring draws how these commits relate.
    """

    folder: str
    """The operator's folder that the task belongs to."""
    base: Base
    given: Revision
    """The base with the operator's uncommitted work. All that differs from it is the task's."""
    committed: CommitId
    """The base with the commits that `/commit` has made, and any that a reviewer has added."""
    start: Revision
    """`committed` with the operator's uncommitted work. The model's commits go on top."""
    shown: CommitId
    """A commit whose history holds every commit that the copy was given and did not make."""
    on: str
    """The copy's own branch that was last set to `start`."""
    branch: Branch | None = None
    is_published: bool = True
    """Whether the last `/commit` got as far as the remote, or else the operator's repository."""
    pushing: Branch | None = None
    """The branch as it is if the last push has arrived, for as long as that is not known."""
    applied: tuple[TreeId, ...] = ()
    """The files that `apply` last merged into the operator's folder, then others they may have."""
    conflicts: tuple[str, ...] = ()
    """The conflicts that have no markers, such as in a binary file, until the model's next turn."""
    pending: PendingCheckout | None = None
    is_edited: bool = False
    """Whether the copy differed from `start` at the last look. Only reports rely on it."""
    credits: tuple[str, ...] = ()
    """Who asked for the work that is not committed yet."""
    ignored_copies: dict[str, str] = {}
    """What git ignores and the copy got all the same, each with its fingerprint at the time."""
    size: int = 0
    """The bytes of the copy that came from the project."""

    @property
    def has_commits(self) -> bool:
        return self.committed != self.base.commit

    def objects(self) -> Iterator[Treeish]:
        """All that the store must keep for the task."""
        yield from (self.base.commit, self.committed, self.shown)
        yield from self.applied
        for revision in (self.given, self.start):
            yield revision.commit
            yield revision.files
        for branch in filter(None, (self.branch, self.pushing)):
            if branch.tip:
                yield from filter(None, (branch.tip, branch.fork, branch.merged))
        if self.pending:
            yield from (self.pending.before, self.pending.after)
            yield self.pending.head


@dataclass(frozen=True)
class ScopePaths:
    """Where one scope's things are in the state folder."""

    state: Path
    scope: str
    """A name that is safe in a path and in a git ref."""

    @property
    def copy(self) -> Path:
        return self.state / "copies" / self.scope

    @property
    def home(self) -> Path:
        return self.state / "scratch" / self.scope

    @property
    def temp(self) -> Path:
        return self.state / "tmp" / self.scope

    @property
    def records(self) -> Path:
        return self.state / "records" / self.scope

    @property
    def store_ref(self) -> str:
        """The name under which the store keeps the task's objects, and a backup of its record."""
        return f"scope-{self.scope}"

    def read_task(self) -> Task | None:
        """None if the record is missing or damaged, in which case `upgrade` rebuilds it."""
        try:
            return Task.model_validate(json.loads((self.records / "task.json").read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def delete_task(self) -> None:
        (self.records / "task.json").unlink(missing_ok=True)

    def write_task(self, task: Task) -> None:
        with writing(self.records):
            write_whole(self.records / "task.json", as_json(task), durably=True)


def as_json(task: Task) -> str:
    return json.dumps(task.model_dump())  # Pydantic's own writer refuses a path that is not UTF-8.
