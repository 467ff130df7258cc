"""Moving a task onto newer code. It touches no file and no record: trees in, trees out.

The task's files move by one three-way merge, from the old `given` to the new. Its commits are
then rebased as far as they will go, and whatever they lack shows as uncommitted. So a conflict in
the history can cost a commit's message, and never a change.

The hard part is that the project may already have some of the task's work: merged, squashed,
applied, or applied and then partly thrown away. That part must not be merged in a second time,
must not pass for the operator's own uncommitted work, and must be taken out again if the model
has since undone it. So each earlier *state* of the task's files is compared with the project, and
what the project has of them goes into the merge's ancestor.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from connector_codex.runtime.git import EMAIL, GitFailed, terminated
from connector_codex.runtime.workspace.names import beneath, folders_of
from connector_codex.runtime.workspace.objects import Commit, CommitId, Merged, TreeId, Treeish
from connector_codex.runtime.workspace.project import (
    Project,
    Snapshot,
    with_uncommitted,
)
from connector_codex.runtime.workspace.project_history import NotFetched
from connector_codex.runtime.workspace.task import Base, Branch, Revision, Task
from connector_codex.runtime.workspace.work import TaskChanges, carry

MAX_STATES = 10
"""How many of a branch's last commits are looked for in the project."""
MAX_SEARCHED = 50
"""How many of the project's commits to the task's files are searched for a squash of it."""


@dataclass(frozen=True)
class AlreadyInBase:
    """What a commit of the project's has had of a task."""

    files: TreeId
    """The task's `given` files with those changes."""
    commit: CommitId | None = None
    """The newest of the branch's commits that it has had whole."""


@dataclass(frozen=True)
class Comparison:
    """How a task stands to a newer base."""

    base: Base
    given: Revision
    """What the task would be given there: the project as it is, less the task's applied work."""
    landed: AlreadyInBase
    in_folder: TreeId
    """The old `given` files with what the operator's folder has of the task, committed or not."""
    is_all_landed: bool
    """Whether nothing of the task would be left."""


class Rebaser:
    def __init__(self, project: Project, now: Snapshot) -> None:
        self._project = project
        self._store = project.store
        self._now = now
        self._revisions: dict[CommitId, Revision] = {}

    async def project_at(self, base: Base) -> Revision:
        """The base, with the operator's uncommitted work if they have that base checked out."""
        now = self._now
        is_checked_out = base.commit == now.head and base.ref == now.on
        if is_checked_out and (base.ref or not base.is_chosen) and not self._project.mirror:
            return now.folder
        return await self.revision_of(base.commit)

    async def revision_of(self, commit: CommitId) -> Revision:
        if commit not in self._revisions:
            self._revisions[commit] = await self._project.revision_of(commit, self._now)
        return self._revisions[commit]

    async def start_for(self, base: CommitId, given: Revision, committed: CommitId) -> Revision:
        """Put the operator's uncommitted work on top of the task's commits, where it fits."""
        return await self._carry_revision(given, base, committed)

    async def compare(
        self, task: Task, work: TaskChanges, base: Base, *, hand_over: bool
    ) -> Comparison:
        """With `hand_over`, applied work becomes the operator's. Otherwise it stays the task's."""
        store, project = self._store, await self.project_at(base)
        landed = await self.landed(task, work, base.commit)
        in_folder = await self.held_by(project.files, task, work, landed.files)
        given = project
        if hand_over:
            landed = replace(landed, files=in_folder)
        elif in_folder != landed.files:
            without = await store.merge(in_folder, project.files, landed.files)
            as_before = await self._given_at(task, base.commit)
            files = await store.replace_paths(without.tree, without.conflicts, as_before)
            given = await self.with_files(project, base.commit, files)
        committed = (await self.revision_of(base.commit)).files
        is_all_landed = (
            not work.conflicts
            and (not task.has_commits or landed.commit == task.committed)
            and await store.holds(project.files, in_folder, work.files)
            and (hand_over or await store.holds(committed, landed.files, work.files))
        )
        return Comparison(base, given, landed, in_folder, is_all_landed)

    async def rebase(
        self, task: Task, work: TaskChanges, onto: Comparison
    ) -> tuple[Task, TaskChanges]:
        """Move the task and its work. Files that conflict are left with markers."""
        store, base, given, landed = self._store, onto.base, onto.given, onto.landed
        merged = await store.merge(landed.files, work.files, given.files)
        committed = await self._move_commits(
            task, task.committed, task.base.commit, base.commit, landed.commit
        )
        if onto.in_folder != landed.files:
            applied = [await store.merge_taking_theirs(landed.files, given.files, onto.in_folder)]
        else:  # The operator may have it in a stash, or on another branch.
            applied = [
                await store.merge_taking_theirs(task.given.files, a, given.files)
                for a in task.applied
            ]
        has_ended = task.has_commits and landed.commit == task.committed
        has_ended |= bool(task.branch and task.branch.merged)
        moved = task.but(
            base=base,
            given=given,
            branch=None if has_ended else task.branch,
            is_published=committed == base.commit if has_ended else task.is_published,
            applied=tuple(each for each in applied if each != given.files),
        )
        return await self._restart(task, moved, committed, work, merged)

    async def adopt_branch(
        self, task: Task, work: TaskChanges, tip: CommitId, latest: CommitId
    ) -> tuple[Task, TaskChanges]:
        """Take in what a reviewer has done to the task's branch, which is now at `tip`.

        They may have added, amended or dropped commits, or moved it towards the `latest` base.
        """
        store, branch = self._store, task.branch
        assert branch
        is_ahead = not branch.tip or (
            task.has_commits and await store.contains(tip, task.committed)
        )
        old, fork = (task.committed, task.base.commit) if is_ahead else (branch.tip, branch.fork)
        assert old
        before, after = await self.revision_of(old), await self.revision_of(tip)
        merged = await store.merge(before.files, work.files, after.files)
        base, given, applied = task.base, task.given, task.applied
        for newer in (await store.merge_bases(tip, latest))[:1]:
            fork = fork if await store.contains(fork, newer) else newer
            if fork == newer and not await store.contains(base.commit, fork):
                given = await self._carry_revision(given, base.commit, fork)
                applied = tuple(
                    [
                        await store.merge_taking_theirs(task.given.files, a, given.files)
                        for a in applied
                    ]
                )
                base = base.but(commit=fork)
        adopted = task.but(
            base=base,
            given=given,
            applied=applied,
            branch=Branch(ref=branch.ref, tip=tip, fork=fork),
        )
        theirs = committed = await self._move_commits(adopted, tip, fork, base.commit, None)
        if not task.is_published and await store.contains(task.committed, old):
            unsent = await store.log(task.committed, since=[old, task.base.commit])
            committed, _ = await self._replay(unsent, theirs)
        adopted = adopted.but(is_published=committed == theirs)
        return await self._restart(task, adopted, committed, work, merged)

    async def landed(self, task: Task, work: TaskChanges, commit: CommitId) -> AlreadyInBase:
        """What the project's history up to `commit` has had of the task.

        A squash shares no commit with the branch, and the same lines may have changed again since.
        So each state is looked for in each commit that touched the task's files.
        """
        store, base, given = self._store, task.base.commit, task.given.files
        states = self._states(task, work)
        if commit == base or not (states or task.has_commits):
            return AlreadyInBase(given)
        paths = {path for each in states for path in await store.changes(given, each)}
        with suppress(NotFetched):
            renames = await store.renames(given, (await self.revision_of(commit)).files)
            paths |= {renames[path] for path in paths & renames.keys()}
        paths = {path for path in paths if "\n" not in path}
        question = terminated([commit, f"^{base}", "--", *sorted(paths)[:1000]], "\n")
        walk = ("rev-list", "--first-parent", "--reverse", "--stdin")
        try:
            touching = (await store.git(*walk, stdin=question)).split()
        except GitFailed:  # A partial clone may lack the trees of the commits between.
            touching = [commit]
        searched = [CommitId(each) for each in touching[:MAX_SEARCHED] if paths]
        trees = []
        for at in dict.fromkeys([*searched, commit] if searched else []):
            with suppress(NotFetched):
                trees.append(await self._given_at(task, at))

        async def was_had(state: TreeId) -> bool:
            for tree in trees:
                if await store.holds(tree, given, state):
                    return True
            return False

        files, newest = given, None
        # A forge's word holds for the remote's base, and not for the operator's older checkout.
        is_latest = commit == self._now.refs.get(task.base.ref or "")
        head = task.branch.merged if task.branch and is_latest else None
        for each in reversed(await store.log(task.committed, since=[base], most=MAX_STATES)):
            is_merged = await store.contains(commit, each.id) or (
                head is not None and await store.contains(head, each.id)
            )
            if not (is_merged or trees):
                continue
            state = await self._given_at(task, each.id)
            if is_merged or (state != given and await was_had(state)):
                files, newest = state, each.id
                break
        for tree in trees:
            files = await self.held_by(tree, task, work, files)
        return AlreadyInBase(files, newest)

    async def held_by(self, tree: TreeId, task: Task, work: TaskChanges, landed: TreeId) -> TreeId:
        """`landed`, with what else a folder or a commit of the project's has of the task."""
        store, given, found = self._store, task.given.files, landed
        for applied in task.applied[:1]:
            if await self._is_kept(tree, given, applied):
                found = await store.merge_taking_theirs(given, applied, landed)
            else:
                found = await store.merge_taking_theirs(
                    given, await self._with_kept_new_files(tree, given, applied), landed
                )
        found = await self._adding_held(tree, given, self._states(task, work), found)
        if landed in (given, work.files):
            return found
        # Undoing what has landed is a change too, though not from `given`.
        return await self._adding_held(tree, landed, [work.files], found)

    async def _is_kept(self, tree: TreeId, given: TreeId, applied: TreeId) -> bool:
        """Whether the tree has all the applied work, perhaps with the operator's touches on it.

        A file that conflicts was touched if it is nearer to the work than to what the work
        replaced. Otherwise the work may have been thrown away, and the file edited afresh.
        """
        merged = await self._store.merge(given, applied, tree)
        if {*await self._store.changes(tree, merged.tree)} - {*merged.conflicts}:
            return False
        for path in merged.conflicts:
            if not await self._is_nearer(tree, applied, given, path):
                return False
        return True

    async def _with_kept_new_files(self, tree: TreeId, given: TreeId, applied: TreeId) -> TreeId:
        """`given`, with the applied work's new files that the tree has in a touched form.

        No merge can find those, and without them a later removal of one would not arrive.
        """
        store = self._store
        new = await store.lost_files(applied, given) - {
            *(await store.renames(given, applied)).values()
        }
        touched = (
            p for p, entry in (await store.changes(applied, tree)).items() if entry and p in new
        )
        kept = [path for path in touched if await self._is_nearer(tree, applied, given, path)]
        return await store.replace_paths(given, kept, applied)

    async def _is_nearer(self, tree: TreeId, one: TreeId, other: TreeId, path: str) -> bool:
        return await self._distance(one, tree, path) < await self._distance(other, tree, path)

    async def _distance(self, old: TreeId, new: TreeId, path: str) -> int:
        """How many words of the file differ."""
        options = ("--word-diff=porcelain", "--word-diff-regex=[[:alnum:]]+", "-U0", "-r")
        patch = await self._store.git("diff-tree", *options, old, new, "--", path)
        changed = (
            line for line in patch.partition("\n@@")[2].split("\n") if line.startswith(("+", "-"))
        )
        return sum(len(re.findall(r"[^\W_]+", line)) for line in changed)

    def _states(self, task: Task, work: TaskChanges) -> list[TreeId]:
        states = dict.fromkeys([task.start.files, *task.applied, work.files])
        return [each for each in states if each != task.given.files]

    async def _adding_held(
        self, tree: TreeId, given: TreeId, states: Sequence[TreeId], found: TreeId
    ) -> TreeId:
        """Add to `found` each hunk of each state that the tree has."""
        store = self._store
        for state in states:
            whole = await store.merge(given, state, tree)
            # `whole` is the tree plus the hunks that it lacks. Taking those out leaves the rest.
            held = (
                Merged(state) if whole.tree == tree else await store.merge(whole.tree, state, tree)
            )
            unsure = {*whole.conflicts, *held.conflicts}
            sides = (state, tree) if unsure else ()
            # A file that either side renamed conflicts only under its new name. Any file that a
            # side lacks may be its old one.
            if any([unsure & await store.lost_files(side, given) for side in sides]):
                unsure = unsure.union(*[await store.lost_files(given, side) for side in sides])
            wanted = await store.changes(given, state)
            changes = await store.changes(given, held.tree)
            # Git follows a rename, so someone else's edit to the old file can show up here too.
            alike = (p for p in wanted.keys() & changes if bool(changes[p]) == bool(wanted[p]))
            above = folders_of(unsure)  # A file in a folder's place would delete all that is in it.
            sure = {p: changes[p] for p in alike if not (beneath(p, unsure) or p in above)}
            found = await store.merge_taking_theirs(given, found, await store.write(sure, given))
        return found

    async def _given_at(self, task: Task, commit: CommitId) -> TreeId:
        """The task's `given` files, with the changes from its base to the commit."""
        old, new = await self.revision_of(task.base.commit), await self.revision_of(commit)
        return await self._store.merge_taking_theirs(old.files, task.given.files, new.files)

    async def _carry_revision(self, given: Revision, old: CommitId, new: CommitId) -> Revision:
        if old == new:
            return given
        store = self._store
        before, after = await self.revision_of(old), await self.revision_of(new)
        tree = await store.merge_taking_theirs(old, given.commit, new)
        files = await store.merge_taking_theirs(before.files, given.files, after.files)
        return Revision(commit=await with_uncommitted(store, new, tree), files=files)

    async def with_files(self, project: Revision, base: CommitId, files: TreeId) -> Revision:
        """The project with other files, and so with another commit of uncommitted work."""
        store = self._store
        changes = await store.changes(project.files, files)
        substituted = await store.changes(project.commit, project.files)
        uncommitted = await store.changes((await self.revision_of(base)).files, files)
        stored = {path: e for path, e in changes.items() if not beneath(path, substituted)}
        tree: Treeish = await store.write(stored, project.commit)
        tree = await store.replace_paths(tree, stored.keys() - uncommitted.keys(), base)
        return Revision(commit=await with_uncommitted(store, base, tree), files=files)

    async def _restart(
        self, old: Task, new: Task, committed: CommitId, work: TaskChanges, merged: Merged
    ) -> tuple[Task, TaskChanges]:
        start = await self.start_for(new.base.commit, new.given, committed)
        return new.but(committed=committed, start=start), replace(
            work,
            files=merged.tree,
            commits=await carry(work.commits, old.start.commit, start, self._store),
            conflicts=sorted({*work.conflicts, *merged.conflicts}),
        )

    async def _move_commits(
        self, task: Task, tip: CommitId, fork: CommitId, onto: CommitId, landed: CommitId | None
    ) -> CommitId:
        """Rebase our own commits. Once they are pushed, or others have added theirs, merge instead.

        A merge would bring back whatever the project has dropped from its history or squashed, so
        then the commits are rebased whoever made them.
        """
        store = self._store
        if tip in (fork, landed):
            return onto
        is_rewritten = not await store.contains(onto, landed or fork)
        if not is_rewritten and await store.contains(tip, onto):
            return tip
        commits = await store.log(tip, since=[fork, onto, *filter(None, [landed])])
        is_pushed = self._project.mirror and task.branch and task.branch.tip
        are_ours = all(each.committer == EMAIL and len(each.parents) == 1 for each in commits)
        if is_rewritten or (are_ours and not is_pushed):
            rebased, is_whole = await self._replay(commits, onto)
            if is_whole or is_rewritten:
                return rebased
        ancestor = next(iter(await store.merge_bases(tip, onto)), fork)
        tree = await store.merge_taking_theirs(ancestor, tip, onto)
        return await store.commit(Commit(tree, "Merge the project's changes"), tip, onto)

    async def _replay(self, commits: Sequence[Commit], tip: CommitId) -> tuple[CommitId, bool]:
        """Rebase until a commit conflicts. Returns the new tip, and whether none did."""
        store = self._store
        for commit in (each for each in commits if len(each.parents) == 1):
            merged = await store.merge(commit.parents[0], commit.tree, tip)
            if merged.conflicts:
                return tip, False
            if merged.tree != await store.tree_of(tip):
                tip = await store.commit(replace(commit, tree=merged.tree), tip)
        return tip, True
