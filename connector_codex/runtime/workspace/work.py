"""Telling a task's work from whatever else the model has done with git.

Usually the copy's HEAD is `start` or descends from it, and its files simply are the task's files.
But the model may check out an old commit to answer a question, or branch from `origin/main`. A
checkout is not work. So the work is what differs from the *fork*: the newest commit beneath HEAD
that the model did not make. It is carried from there onto `start` by a merge.

    base ── start              the task's files = start + (fork → files on disk)
      \\
       fork ── the model's commits ── files on disk

Only on the task's own branch does going back count, as when the model amends or resets a commit
that `/commit` made. Commits that are not beneath HEAD are *aside*. They are never delivered, and
so are always named.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import anyio

from connector_codex.errors import SetupError, ungrouped
from connector_codex.runtime.git import EMAIL
from connector_codex.runtime.workspace import filters
from connector_codex.runtime.workspace.checkout import Checkout, GitState, Unreadable
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import (
    DISPLACED,
    Commit,
    CommitId,
    ObjectStore,
    TreeId,
)
from connector_codex.runtime.workspace.project import Project
from connector_codex.runtime.workspace.task import Revision, Task

MAX_COMMITS = 500
"""If the model has made more, they are delivered as one."""
MAX_ASIDE = 20

_KEPT_BY_AMEND = ("parents", "email", "date")


class ModelNeeded(SetupError):
    """The work cannot go on or go home until the model has finished something in the copy."""

    def __init__(self, cause: str, files: Sequence[str] = ()) -> None:
        super().__init__(cause, "Send /sync in that conversation, to have Codex finish.")
        self.files = files
        """Those that conflict."""


@dataclass(frozen=True, kw_only=True)
class TaskChanges:
    files: TreeId
    """The task's `given` files with all its changes. Commits are only history: this decides."""
    commits: Sequence[Commit] = ()
    """The model's, as they would be on `start`. Their `parents` are what they merged, if any."""
    conflicts: Sequence[str] = ()
    on_disk: TreeId
    history: GitState = field(default_factory=GitState)
    elsewhere: CommitId | None = None
    """The fork, if it is a commit of the project's other than the task's base."""
    is_backport: bool = False
    """Whether the model has made changes there that `start` has already, so `files` shows none."""
    aside: Mapping[str, CommitId] = field(default_factory=dict)


async def read_work(
    task: Task, checkout: Checkout, store: ObjectStore, *, trusts_watch: bool = False
) -> TaskChanges:
    """Read the copy. A task that has none has done nothing since `start`."""
    start = task.start
    if not checkout.exists:
        return TaskChanges(files=start.files, on_disk=start.files)
    read_files = partial(
        checkout.read_files, start.files, not_work=task.ignored_copies, trusts_watch=trusts_watch
    )
    on_disk: TreeId | None = None

    async def read_as_if_nothing_were_staged() -> None:
        nonlocal on_disk
        with suppress(Unreadable):  # What is staged may leave out a file that is too large.
            on_disk = await read_files({})

    with ungrouped():  # Each read needs a sandbox, so they run side by side.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read_as_if_nothing_were_staged)
            history = await checkout.read_history([start.commit, *await store.parents(task.shown)])
    substituted = await store.changes(start.commit, start.files) if history else {}
    staged = (
        {p: s for p, s in history.staged.items() if not beneath(p, substituted)} if history else {}
    )
    if not (on_disk and await _shows(staged, start.files, on_disk, store)):
        on_disk = await read_files(staged)
    if history is None:  # With no history to go by, every difference is work.
        return TaskChanges(files=on_disk, on_disk=on_disk)
    work = TaskChanges(files=on_disk, on_disk=on_disk, history=history)
    if history.head != start.commit:
        work = await _from_fork(task, work, store, substituted)
    return replace(work, aside=await _aside(task, work, store))


async def _shows(staged: Mapping[str, bool], old: TreeId, new: TreeId, store: ObjectStore) -> bool:
    """Whether `new` has gained and lost the paths that the model has begun and ceased to track."""
    changes = await store.changes(old, new) if staged else {}
    return all(p in changes and bool(changes[p]) == is_tracked for p, is_tracked in staged.items())


async def marked_files(task: Task, work: TaskChanges, project: Project) -> list[str]:
    """The files that have gained conflict markers, in their text or in their name.

    As in git, a file that is meant to hold such lines says so with `conflict-marker-size`.
    """
    store, old, new = project.store, task.start.files, work.files
    if old == new:
        return []
    suspects = await store.git.fields("diff-tree", "-r", "--name-only", "-G^<<<<<<< ", old, new)
    if repository := project.repository:
        sizes = await filters.attribute("conflict-marker-size", suspects, repository, store, new)
        suspects = [path for path in suspects if path not in sizes]

    async def count(tree: TreeId, path: str) -> int:
        patterns = ("--all-match", "-e", "^<<<<<<< ", "-e", "^>>>>>>> ")
        return int(await store.git("grep", "-ch", *patterns, tree, "--", path, ok=(0, 1)) or 0)

    marked = [path for path in suspects if await count(new, path) > await count(old, path)]
    return sorted({*marked, *filter(DISPLACED.search, await store.lost_files(new, old))})


async def _from_fork(
    task: Task, work: TaskChanges, store: ObjectStore, substituted: Mapping[str, object]
) -> TaskChanges:
    start, base, head = task.start, task.base.commit, work.history.head
    commits = await store.log(head, since=[task.shown]) if head else []
    if not head or (commits and not commits[0].parents):
        unrelated = "a branch that shares no history with the project"
        return replace(work, files=start.files, history=replace(work.history, unfinished=unrelated))
    fork = commits[0].parents[0] if commits else head
    if not await store.contains(fork, start.commit) and await store.contains(head, start.commit):
        fork, commits = start.commit, []  # It merged the task into a branch from elsewhere.
    elif commits and work.history.on == task.on:
        fork = await _amended(commits[0], task, store) or fork
    commits = [await _with_merged(each, task, store) for each in commits[: MAX_COMMITS + 1]]
    commits = commits if len(commits) <= MAX_COMMITS else []
    if fork == start.commit:
        return replace(work, commits=commits)

    is_the_tasks = await store.contains(start.commit, fork) and await store.contains(fork, base)
    old, new = fork, start
    if is_the_tasks and work.history.on == task.on:
        # The task's own commits may be gone on purpose. The operator's uncommitted work is not.
        old, new = base, task.given
    old_files = await store.replace_paths(old, substituted, new.files)
    merged = await store.merge(old_files, work.on_disk, new.files)
    is_elsewhere = not is_the_tasks and (merged.tree != work.on_disk or bool(merged.conflicts))
    is_backport = (
        (is_elsewhere or (not is_the_tasks and bool(commits) and work.history.on != task.on))
        and merged.tree == start.files
        and work.on_disk != old_files
    )
    return replace(
        work,
        files=merged.tree,
        conflicts=merged.conflicts,
        commits=await carry(commits, old, new, store),
        elsewhere=fork if is_elsewhere or is_backport else None,
        is_backport=is_backport,
    )


async def _amended(commit: Commit, task: Task, store: ObjectStore) -> CommitId | None:
    """The given commit that this one is an amended form of. Codex's own are not looked for."""
    for each in await store.log(task.start.commit, since=[*commit.parents[:1]], most=MAX_COMMITS):
        is_alike = all(getattr(each, part) == getattr(commit, part) for part in _KEPT_BY_AMEND)
        if is_alike and each.email != EMAIL:
            return each.id
    return None


async def carry(
    commits: Sequence[Commit], old: CommitId, new: Revision, store: ObjectStore
) -> list[Commit]:
    """The commits as they would be on `new`. One that conflicts goes into the next."""
    merges = [(each, await store.merge(old, each.tree, new.commit)) for each in commits]
    return [replace(each, tree=merged.tree) for each, merged in merges if not merged.conflicts]


async def _with_merged(commit: Commit, task: Task, store: ObjectStore) -> Commit:
    """Set `parents` to the given commits that a merge brought in, and that `start` lacks."""
    found = await store.merge_bases(commit.id, task.shown) if len(commit.parents) > 1 else []
    merged = [each for each in found if not await store.contains(task.start.commit, each)]
    return replace(commit, parents=tuple(merged))


async def _aside(task: Task, work: TaskChanges, store: ObjectStore) -> dict[str, CommitId]:
    head, found = work.history.head, dict[str, CommitId]()
    for name, tip in work.history.tips.items():
        if name.startswith("worktrees/") and len(found) < MAX_ASIDE:
            found[name] = tip  # Its files may have edits, and may be outside the copy.
            continue
        if tip in (head, task.start.commit) or tip in found.values() or len(found) == MAX_ASIDE:
            continue
        if not await store.present([tip]):  # The reflog can name a commit that is gone.
            continue
        own = await store.log(tip, since=[task.shown, *filter(None, [head])])
        fork = own[0].parents[0] if own and own[0].parents else None
        if own and (
            name == "refs/stash"
            or not fork
            or not await store.holds(work.files, fork, tip)
            or await _is_backport(task, fork, tip, store)
        ):
            found[name] = tip
    return found


async def _is_backport(task: Task, fork: CommitId, tip: CommitId, store: ObjectStore) -> bool:
    """Whether the commits since the fork bring to older code what the task's base has already."""
    base = task.base.commit
    return not await store.contains(fork, base) and await store.holds(
        await store.tree_of(base), fork, tip
    )
