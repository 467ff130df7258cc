"""What the commands on a task report. The caller words it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from connector_codex.app_server import Json
from connector_codex.runtime.workspace.checkout import Renewal
from connector_codex.runtime.workspace.commit import BranchUpdate
from connector_codex.runtime.workspace.current import CurrentTask
from connector_codex.runtime.workspace.diff import Patch
from connector_codex.runtime.workspace.repository import short
from connector_codex.runtime.workspace.work import TaskChanges


@dataclass(frozen=True, kw_only=True)
class TaskStatus:
    base: str
    """Its name. A folder with no git has none."""
    branch: str | None = None
    is_branch_deleted: bool = False
    is_merged: bool = False
    is_edited: bool = False
    is_unpushed: bool = False
    is_behind: bool = False
    operators_branch: str | None = None
    """What the operator has checked out, if a new task would start there and this one did not."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What every command on the work reports."""

    base: str = ""
    aside: Sequence[str] = ()
    """The copy's branches, commits and stash whose changes are not in its files."""
    elsewhere: str | None = None
    """What the model has checked out or rebased onto, if that is not the task's base."""
    renewed: Renewal = field(default_factory=Renewal)
    is_backport: bool = False
    """Whether it has made changes there that the base has already, and `--from` would keep."""
    not_fetched: str | None = None
    """Why the remote's refs are as they were at an earlier fetch."""


@dataclass(frozen=True, kw_only=True)
class Diffed(Outcome):
    patch: Patch


@dataclass(frozen=True, kw_only=True)
class Patched(Outcome):
    content: bytes = b""
    commit: str | None = None
    """What the patch applies to. A folder with no git has none."""


@dataclass(frozen=True, kw_only=True)
class Committed(Outcome):
    published: BranchUpdate | None = None
    leaves_changes: bool = False
    """Whether the task changes files although it has nothing for a branch."""
    is_unsigned: bool = False
    """Whether the operator signs their own commits, which these are not."""


@dataclass(frozen=True, kw_only=True)
class Synced(Outcome):
    commit: str | None = None
    """What the task is now on, if it moved."""
    in_lost_folders: Sequence[str] = ()
    """The files that the task adds to folders which the project no longer has."""


@dataclass(frozen=True, kw_only=True)
class Started(Outcome):
    keeps_work: bool = False
    is_unpushed: bool = False
    """Whether that work is committed, and only the remote lacks it."""
    earlier_branch: str | None = None
    continued_branch: str | None = None


@dataclass(frozen=True, kw_only=True)
class Discarded(Outcome):
    files: Sequence[str] | None = ()
    """The changed files that went. None if the copy could not be read."""
    ignored: Sequence[str] = ()
    branch: str | None = None
    """The task's branch, which stays."""
    was_applied: bool = False


@dataclass(frozen=True, kw_only=True)
class Applied(Outcome):
    changes: Mapping[str, bool]
    """For each path from the workspace, whether it was written or else deleted."""


async def outcome_of(current: CurrentTask, work: TaskChanges | None) -> Json:
    """The fields of `Outcome` that any look at the work can fill."""
    if not (work and current.saved):
        return {}
    elsewhere = await current.name_of(work.elsewhere) if work.elsewhere else None
    return {
        "base": current.task.base.name,
        "aside": aside_of(work),
        "elsewhere": elsewhere,
        "is_backport": work.is_backport and not current.is_shared,
    }


def aside_of(work: TaskChanges) -> list[str]:
    def described(name: str) -> str:
        if name.startswith("refs/heads/"):
            return f"the branch {short(name)}"
        if name.startswith("worktrees/"):
            return f"the worktree {name.removeprefix('worktrees/')}"
        return "the stash" if name == "refs/stash" else f"the commit {name[:7]}"

    return [*map(described, work.aside)]
