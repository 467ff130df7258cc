"""The steps of `/commit`: catching up, writing commits, moving the branch, and pushing it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace.branch import (
    OR_APPLY,
    BranchMoved,
    Committer,
    Person,
    credited_in,
    with_credits,
)
from connector_codex.runtime.workspace.current import CurrentTask
from connector_codex.runtime.workspace.objects import Commit, CommitId
from connector_codex.runtime.workspace.project import with_uncommitted
from connector_codex.runtime.workspace.push import Push, Pusher
from connector_codex.runtime.workspace.rebase import AlreadyInBase
from connector_codex.runtime.workspace.remote import RemoteFailed
from connector_codex.runtime.workspace.repository import short
from connector_codex.runtime.workspace.task import Branch, Revision
from connector_codex.runtime.workspace.work import ModelNeeded, TaskChanges

MAX_SUBJECTS = 250


@dataclass(frozen=True, kw_only=True)
class BranchUpdate:
    """What a `/commit` has put on a branch."""

    branch: str
    commit: CommitId
    summary: str | None
    """Git's count of the changes. None if the branch had them already."""
    target: str | None
    """The branch that it builds on. None if the base is a tag, a commit or a pull request."""
    subjects: Sequence[str]
    """Those of all the branch's commits but merges, oldest first."""
    requested_by: Sequence[str]
    """Whom those commits credit, each as `name (principal)`."""
    push: Push | None = None
    """None without `--remote`."""
    replaces: str | None = None
    """The task's earlier branch, if going on with that would have overwritten pushed commits."""
    is_local: bool = True
    """Whether the operator's repository has the branch at this commit."""


@dataclass(frozen=True)
class BranchUpdater:
    current: CurrentTask
    pusher: Pusher | None
    outage: RemoteFailed | None = None
    """Why the fetch before it failed, if it did. Then nothing is pushed."""
    only_to: str | None = None
    """The remote's branch that the work must go to, if no new one may be made."""

    async def commit(
        self, work: TaskChanges, name: str | None, message: str, by: Person
    ) -> BranchUpdate | None:
        """Put all the work on the task's branch. Returns None if there is none to put."""
        current, pusher, branches = self.current, self.pusher, self.current.branches
        repository, store, scope = current.project.repository, current.store, current.paths.scope
        if repository is None:
            raise SetupError(
                "The project is not in a git repository, so it has no branches", OR_APPLY
            )
        work = await self._ready_to_commit(work)
        task, was = current.task, await current.branch_tip()
        committer = Committer(current.project, repository, current.bases, current.now, task)
        tip, start = await committer.commit(work, message, [*task.credits, str(by)])
        if tip == task.base.commit:
            return None
        is_free = task.branch and (was or task.branch.ref not in current.now.refs)
        own, replaced = task.branch.ref if task.branch and is_free else None, None
        if pusher:
            if own and was and not await store.contains(tip, was):
                replaced = short(own)
                own = was = None
            if self.only_to and not (own and was and short(own) == self.only_to):
                cause = f"{self.only_to} has been deleted, merged or rewritten on the remote"
                raise SetupError(cause, "Nothing was pushed.")
            tip, start = await self._fit_to_push(pusher, tip, start, was, message)
        hints = (message, *(each.message for each in work.commits), by.name)
        async with branches.naming:
            ref, found = await branches.choose(own, name, hints, scope, tip)
            if ref == own and found != was:
                raise BranchMoved(ref)
            branches.claim(ref, [*(branches.owners(ref) if found else []), scope], task.base)
            earlier = task.branch if task.branch and ref == own and found else None
            branch = earlier or Branch(ref=ref, tip=found, fork=task.base.commit)
            task = task.but(committed=tip, start=start, branch=branch, is_published=found == tip)
            if task != current.task:
                await current.move(task, replace(work, commits=()), sets_refs=False)
            is_local = await pusher.copy_to_operator(ref, tip) if pusher else True
            if found != tip and not pusher:
                await repository.put(store, ref, tip, was=found, on=task.base.commit)
        moved = Branch(ref=ref, tip=tip, fork=task.base.commit)
        push = await self._push(pusher, moved, found) if pusher else None
        if not (push and push.failure):
            await current.save(
                current.task.but(branch=moved, pushing=None, is_published=True, credits=())
            )
        is_same_fork = earlier and earlier.fork == task.base.commit
        update = await self._describe(ref, tip, found if is_same_fork else None)
        summary = None if found == tip else update.summary
        return replace(update, summary=summary, push=push, replaces=replaced, is_local=is_local)

    async def _push(self, pusher: Pusher, branch: Branch, was: CommitId | None) -> Push:
        current, push = self.current, Push(pusher.mirror.name)
        assert branch.tip
        if self.outage:
            return pusher.not_pushed(self.outage)
        if branch.tip != was:
            await current.save(current.task.but(pushing=branch))
            push = await pusher.push(branch.ref, branch.tip, was)
        if push.failure:
            return push
        return replace(push, link=current.branches.link(branch.ref, push.link))

    async def _fit_to_push(
        self, pusher: Pusher, tip: CommitId, start: Revision, was: CommitId | None, message: str
    ) -> tuple[CommitId, Revision]:
        """Give the mirror the commits. If they change a CI file and undo that, make them one."""
        store, base = self.current.store, self.current.task.base.commit
        await pusher.mirror.receive(tip)
        if not await pusher.held_back(tip):
            return tip, start
        parents = [was] if was and await store.contains(was, base) else [*filter(None, [was]), base]
        commits = await store.log(tip, since=parents)
        subjects = dict.fromkeys(filter(None, [*map(_subject, commits), message]))
        text = with_credits("\n\n".join(subjects), credited_in(commits))
        one = await store.commit(Commit(await store.tree_of(tip), text), *parents)
        await pusher.mirror.receive(one)
        if await pusher.held_back(one):
            return tip, start
        head = await with_uncommitted(store, one, await store.tree_of(start.commit))
        return one, start.but(commit=head)

    async def _describe(self, ref: str, tip: CommitId, since: CommitId | None) -> BranchUpdate:
        store, base = self.current.store, self.current.task.base
        summary = await store.git("diff-tree", "--shortstat", since or base.commit, tip)
        commits = await store.log(tip, since=[base.commit], most=MAX_SUBJECTS)
        return BranchUpdate(
            branch=short(ref),
            commit=tip,
            summary=summary.strip() or "no change",
            target=short(base.ref) if base.ref and base.ref.startswith("refs/heads/") else None,
            subjects=[_subject(each) for each in commits if len(each.parents) == 1],
            requested_by=credited_in(commits),
        )

    async def _ready_to_commit(self, work: TaskChanges) -> TaskChanges:
        """Catch up with the branch, and with a base that has dropped commits or taken work."""
        current = self.current
        base = current.task.base
        name = base.name or base.commit[:7]
        if work.elsewhere and (work.is_backport or work.files != current.task.start.files):
            other = await current.name_of(work.elsewhere)
            raise SetupError(
                f"Codex made its changes on {other}, but this task builds on {name}",
                f"Send /new --from {other} to keep them there, or /sync to move them.",
            )
        if (latest := await current.bases.latest(base, current.now)) is None:
            default = await current.bases.default(current.now)
            raise SetupError(
                f"This task builds on {name}, which the project no longer has or allows",
                f"Send /sync to move the work onto {default.name or 'its current commit'}.",
            )
        task, work = await current.with_reviews(work, latest)
        is_dropped = latest.ref != base.ref or not await current.store.contains(
            latest.commit, task.base.commit
        )
        is_merged = task.branch and task.branch.merged
        if not work.conflicts and (  # Else the markers would be merged in their turn.
            is_dropped
            or is_merged
            or await current.rebaser.landed(task, work, latest.commit)
            != AlreadyInBase(task.given.files)
        ):
            task, work = await current.rebaser.rebase(
                task, work, await current.compare(task, work, latest)
            )
        if task != current.task or work.conflicts:
            await current.move(task, work)
            work = replace(work, on_disk=work.files, elsewhere=None)
        if work.conflicts:
            raise ModelNeeded(
                "The project or the branch has changes that conflict with the work", work.conflicts
            )
        return work


def _subject(commit: Commit) -> str:
    return commit.message.partition("\n")[0]
