"""What of a copy is the scope's own work, and carrying that over to newer code.

A copy holds the operator's uncommitted work as well. Merging takes it out, and puts it back.
"""

from collections.abc import Sequence
from dataclasses import replace

from connector_codex.errors import SetupError
from connector_codex.runtime.git import EMAIL
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.branches import Branches
from connector_codex.runtime.workspace.copy import Copy
from connector_codex.runtime.workspace.project import Snapshot
from connector_codex.runtime.workspace.record import Footing
from connector_codex.runtime.workspace.store import Commit, Merged, beneath


class Work:
    def __init__(self, copy: Copy, branches: Branches) -> None:
        self.copy = copy
        self._branches = branches
        self._store = copy.store
        self._record = copy.record

    async def own(self, tree: str) -> Merged:
        """A tree of the copy's without the operator's work. Where the two overlap, it conflicts."""
        footing = self.copy.footing
        return await self._store.merge(footing.start, tree, await self.shown(footing.base))

    async def whole(self, tree: str) -> str:
        """With the operator's work all there, though a `git stash` or `git clean` took some out."""
        store, footing = self._store, self.copy.footing
        if tree == footing.start:
            return tree
        own = await self.own(tree)
        back = await store.merge(await self.shown(footing.base), own.tree, footing.start)
        return await store.graft(back.tree, own.conflicts + back.conflicts, tree)

    async def shown(self, commit: str, footing: Footing | None = None) -> str:
        """A commit's files as the copy would show them."""
        footing = footing or self.copy.footing
        return await self._store.graft(
            await self._store.tree_of(commit), footing.quiet, footing.start
        )

    async def commits(self) -> list[Commit]:
        """The model's, without the operator's work. One that overlaps that goes into the next."""
        store, footing, head = self._store, self.copy.footing, await self.copy.head()
        not_work, commits = [*footing.quiet, *self._record.extras], []
        for commit in await store.log(head, since=[footing.base]) if head else []:
            own = await self.own(await store.graft(commit.tree, not_work, footing.start))
            if not own.conflicts:
                commits.append(replace(commit, tree=own.tree))
        return commits

    async def refuse_markers(self, files: str) -> None:
        if marked := await self._store.unresolved(self.copy.footing.start, files):
            cause = f"Conflicts are still marked in {names.listed(marked)}"
            raise SetupError(cause, "Send /sync to have Codex resolve them.")

    def as_seen(self, now: Snapshot) -> Snapshot:
        """An operator who has checked our branch out to review it has not moved the project on."""
        on_our_branch = now.on == self._record.branch if now.on else now.commit == self._record.tip
        return self.unmoved(now) if on_our_branch else now

    def unmoved(self, now: Snapshot) -> Snapshot:
        footing, extras = self.copy.footing, self._record.extras
        return replace(
            now, commit=footing.fork, tree=footing.origin, quiet=footing.quiet, extras=extras
        )

    async def is_anything(self, now: Snapshot, files: str) -> bool:
        """Whether the scope has work that the project's commit lacks."""
        store, footing = self._store, self.copy.footing
        if files == footing.start:
            tip = await self._branches.tip(now) or self._record.tip
            return tip is not None and not await self._has_landed(tip, now)
        if now.commit == footing.fork:
            return True
        return bool(await store.lacking(await self._committed(now), footing.origin, files))

    async def predates_history(self, now: Snapshot) -> bool:
        """Whether the copy stands on a commit of our making, and the project now has its own."""
        store, fork = self._store, self.copy.footing.fork
        if fork == now.commit or self.copy.project.repository is None:
            return False
        return fork == await store.stand_in(await store.tree_of(fork))

    async def is_unbranched(self, now: Snapshot) -> bool:
        """Whether what was committed is now only here, since its branch has been deleted."""
        return await self._branches.tip(now) is None and not await self._has_landed(
            self.copy.footing.base, now
        )

    async def rebase(self, now: Snapshot, captured: str, *, afresh: bool = False) -> Sequence[str]:
        """Stand on the project as it is now, and on the branch as a reviewer has left it.

        Returns the files that conflict, which are left with markers. `afresh` leaves the branch
        and the model's commits behind.
        """
        store, record, old = self._store, self._record, self.copy.footing
        files, folder = await self.whole(captured), now.tree
        if not afresh:
            now = await self._without_applied(now)
        tip = None if afresh else await self._branches.tip(now) or record.tip
        if tip and await self._has_landed(tip, now):
            tip = None
        base, merged = now.commit, Merged(now.tree)
        if tip:
            base, merged = await self._branch_on(now, old.base if tip == record.tip else tip)
        footing = await self._footing(now, base)
        marked = await store.graft(footing.start, merged.conflicts, merged.tree)
        result = Merged(marked) if afresh else await store.merge(old.start, files, marked)
        if result.conflicts and record.applied:
            # Where the project has taken an earlier state of the work, both sides go on from that.
            lacking = await store.lacking(marked, old.start, record.applied)
            ancestor = await store.graft(old.start, {*result.conflicts} - lacking, record.applied)
            result = await store.merge(ancestor, files, marked)
        head = base
        if not afresh and result.tree != footing.start:
            head, _ = await self._replay(await self.commits(), await self.shown(old.base), base)
        record.branch, record.tip = record.branch if tip else None, tip
        if afresh or folder != old.origin:
            record.applied = None if folder == now.tree else folder
        await self.copy.move(footing, head=head, files=captured, to=result.tree)
        return sorted({*merged.conflicts, *result.conflicts})

    async def _committed(self, now: Snapshot) -> str:
        return await self._store.graft(await self._store.tree_of(now.commit), now.quiet, now.tree)

    async def _without_applied(self, now: Snapshot) -> Snapshot:
        """Applied work is still ours. As the operator's, it would go if they threw it away."""
        store, origin, applied = self._store, self.copy.footing.origin, self._record.applied
        if applied is None:
            return now
        uncommitted = await store.lacking(await self._committed(now), origin, applied)
        ours = uncommitted - await store.lacking(now.tree, origin, applied)
        undone = await store.merge(applied, now.tree, origin)
        tree = await store.graft(now.tree, ours - {*undone.conflicts}, undone.tree)
        return replace(now, tree=tree)

    async def _branch_on(self, now: Snapshot, branch: str) -> tuple[str, Merged]:
        """Our own commits are rebased. Once others have added theirs, the project is merged in."""
        store, fork = self._store, self.copy.footing.fork
        commits = await store.log(branch, since=[fork, now.commit])
        is_all_ours = all(commit.committer == EMAIL for commit in commits)
        # The operator may have left the branch that we began on, whose commits are not our work.
        must_shed = is_all_ours and not await store.contains(now.commit, fork)
        if await store.contains(branch, now.commit) and not must_shed:
            return branch, Merged(branch)
        if is_all_ours:
            tip, complete = await self._replay(commits, await store.tree_of(fork), now.commit)
            if complete:
                return tip, Merged(tip)
        else:
            fork = await store.git("merge-base", branch, now.commit, ok=(0, 1)) or fork
        trees = [await store.tree_of(commit) for commit in (fork, branch, now.commit)]
        merged = await store.merge(*trees)
        tree = await store.graft(merged.tree, merged.conflicts, now.commit)
        merge = Commit(tree, "Merge the project's changes")
        return await store.commit(merge, branch, now.commit), merged

    async def _replay(self, commits: Sequence[Commit], start: str, tip: str) -> tuple[str, bool]:
        """Up to the first that conflicts. Returns the new tip, and whether that was all."""
        store = self._store
        for commit in commits:
            tree = await store.tree_of(tip)
            merged = await store.merge(start, commit.tree, tree)
            if merged.conflicts:
                return tip, False
            if merged.tree != tree:
                tip = await store.commit(replace(commit, tree=merged.tree), tip)
            start = commit.tree
        return tip, True

    async def _footing(self, now: Snapshot, base: str) -> Footing:
        plain = footing_on(now)
        if base == now.commit:
            return plain
        store, old = self._store, self.copy.footing
        project, branch = await self.shown(now.commit, plain), await self.shown(base, plain)
        merged = await store.merge(project, branch, now.tree)
        # Where the operator's uncommitted work clashes with the branch, the copy does without it.
        start = await store.graft(merged.tree, merged.conflicts, branch)
        large = [p for p in await store.changes(now.commit, base) if beneath(p, old.quiet)]
        return Footing(
            fork=now.commit,
            origin=await store.graft(now.tree, merged.conflicts, project),
            base=base,
            start=await store.graft(start, large, old.start),
            quiet=tuple(sorted({*now.quiet, *large})),
        )

    async def _has_landed(self, tip: str, now: Snapshot) -> bool:
        """Whether the branch has been merged into the project, if only by a squash."""
        store = self._store
        if await store.contains(now.commit, tip):
            return True
        if await store.contains(tip, now.commit):
            return False
        fork, project, branch = [
            await store.tree_of(commit) for commit in (self.copy.footing.fork, now.commit, tip)
        ]
        return not await store.lacking(project, fork, branch)


def footing_on(now: Snapshot) -> Footing:
    return Footing(
        fork=now.commit, origin=now.tree, base=now.commit, start=now.tree, quiet=now.quiet
    )
