"""A scope's task while one command or turn has it locked. This is the only writer of its record.

Every change is made in the same order, so that a crash at any point loses nothing: the store keeps
the new objects, the record says what is to be done, the copy is changed, and the record says so.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.apply import Applier, NotApplied
from connector_codex.runtime.workspace.bases import Bases
from connector_codex.runtime.workspace.branch import Branches, Person
from connector_codex.runtime.workspace.checkout import Checkout, Renewal, Unreadable
from connector_codex.runtime.workspace.mirror import pull_ref
from connector_codex.runtime.workspace.objects import CommitId, Entries, ObjectStore
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.rebase import Comparison, Rebaser
from connector_codex.runtime.workspace.repository import PREFIX, PULLS, short
from connector_codex.runtime.workspace.task import (
    Base,
    Branch,
    PendingCheckout,
    ScopePaths,
    Task,
    as_json,
)
from connector_codex.runtime.workspace.work import ModelNeeded, TaskChanges, marked_files, read_work
from connector_codex.settings import WorkspaceMode

Stop = Callable[[], Awaitable[None]]
"""Ends every process of the scope."""

_WITHOUT_A_BRANCH = "refs/heads/task"
"""The copy's branch, where the base is a tag or a commit."""


@dataclass
class CurrentTask:
    paths: ScopePaths
    project: Project
    bases: Bases
    branches: Branches
    checkout: Checkout
    mode: WorkspaceMode
    protected: Protected
    now: Snapshot
    saved: Task | None
    """The record. A scope that has only talked has none."""

    @property
    def task(self) -> Task:
        assert self.saved
        return self.saved

    @property
    def store(self) -> ObjectStore:
        return self.project.store

    @property
    def is_shared(self) -> bool:
        return self.mode is WorkspaceMode.SHARED

    @property
    def is_read_only(self) -> bool:
        return self.mode is WorkspaceMode.READ_ONLY

    @property
    def applier(self) -> Applier:
        return Applier(self.project, self.protected, self.now)

    @cached_property
    def rebaser(self) -> Rebaser:
        return Rebaser(self.project, self.now)

    # The record and the copy

    async def save(self, task: Task) -> None:
        had = [*self.saved.objects()] if self.saved else []
        if not {*task.objects()} <= {*had} or not self.store.kept(self.paths.store_ref):
            # The old record's objects too, since a crash could come before the new is written.
            backup = as_json(task.but(pending=None))
            await self.store.keep(self.paths.store_ref, [*task.objects(), *had], backup)
        if task != self.saved:
            self.paths.write_task(task)
        self.saved = task

    async def read(self, *, trusts_watch: bool = False) -> TaskChanges:
        return await read_work(self.task, self.checkout, self.store, trusts_watch=trusts_watch)

    async def move(
        self,
        task: Task,
        work: TaskChanges,
        *,
        is_fresh: bool = False,
        sets_refs: bool = True,
        known: Sequence[CommitId] = (),
    ) -> None:
        """Make the copy hold this work on this task. `work.on_disk` is what it holds now.

        `known` names commits that the copy has, if there is no record yet to say so.
        """
        store, old = self.store, self.saved
        head = task.start.commit
        for commit in work.commits:
            if commit.parents or commit.tree != await store.tree_of(head):
                head = await store.commit(commit, head, *commit.parents)
        given_refs = await self.bases.open_refs(self.now, task.base)
        if task.base.ref in given_refs:
            given_refs[task.base.ref] = task.base.commit
        stays_on = work.history.on
        if (
            stays_on
            and not (is_fresh or work.elsewhere or stays_on in given_refs)
            and old
            and old.on == task.on
        ):
            task = task.but(on=stays_on)
        refs = given_refs if sets_refs else {}
        await self.project.history.copy_in(*refs.values())
        shown = [task.start.commit, *refs.values()]
        if old:
            known = [old.start.commit, *await store.parents(old.shown)]
        if not is_fresh:
            shown += filter(None, [work.history.head, *known])
        for name in work.aside.keys() & {*refs, task.on}:
            refs[f"{name}-{work.aside[name][:7]}"] = work.aside[name]
        marked = await marked_files(task, work, self.project) if work.conflicts else []
        tips = await store.git("merge-base", "--independent", *shown)
        pending = PendingCheckout(
            before=work.on_disk,
            after=work.files,
            head=head,
            known=tuple(known),
            refs=refs,
            is_fresh=is_fresh,
        )
        await self.save(
            task.but(
                shown=await store.empty_commit(*map(CommitId, tips.split())),
                pending=pending,
                conflicts=tuple(sorted({*work.conflicts}.difference(marked))),
                is_edited=work.files != task.start.files,
            )
        )
        await self.finish_move()

    async def finish_move(self) -> None:
        """Also after a crash or a cancel, before anything else looks at the copy."""
        if self.task.pending and self.checkout.exists:
            await self.checkout.check_out(self.task, self.now, await self._refs_within())
            await self.save(self.task.but(pending=None))

    async def make_copy(self, follow: Callable[[], Awaitable[object]]) -> None:
        """Make the copy from what the task has committed, once `follow` has brought that up."""
        if self.saved:
            await follow()
            await self.move(self.task, await self.read(), is_fresh=True)
        else:
            await self.restart(await self.bases.default(self.now), None)
        task = self.task.but(ignored_copies=dict(self.now.ignored_copies))
        await self.save(task)
        size = await self.checkout.create(task, self.now, await self._refs_within())
        await self.save(task.but(pending=None, size=size))

    async def take_over(self, spare: ScopePaths, task: Task) -> bool:
        """Make the spare copy, whose task this is, the scope's. False if it does not fit."""
        own, base = self.saved, await self.bases.default(self.now)
        if task.pending or not self.store.kept(spare.store_ref):
            return False
        if own and (
            own.has_commits or own.applied or own.base.is_chosen or own.base.ref != base.ref
        ):
            return False
        self.store.rename(spare.store_ref, self.paths.store_ref)
        self.paths.write_task(task)
        self.saved = task
        await self.checkout.take_over(spare, task)
        await self.update_spare()
        return True

    async def update_spare(self) -> None:
        """Give a copy in which no command has run the files and refs that a new task would get."""
        task, bases, now = self.task, self.bases, self.now
        base = await bases.default(now)
        refs = await bases.open_refs(now, base)
        within = await bases.refs_within([base.commit, *refs.values()], now)
        is_current = (base, await self.rebaser.project_at(base)) == (task.base, task.given)
        if not (is_current and self.checkout.was_made_with({**within, **refs})):
            await self.restart(base, TaskChanges(files=task.start.files, on_disk=task.start.files))

    async def renew_ignored(
        self,
        stop: Stop,
        *,
        changed: Collection[str] | None = None,
        only_if_damaged: bool = False,
    ) -> Renewal:
        """Copy the dependencies again where the operator's have changed.

        Given the paths that the task has `changed`, it also restores those that are damaged. With
        `only_if_damaged` newer ones are no reason, since the task has not moved to the newer code.
        """
        task, now = self.task, self.now
        if not self.checkout.exists:
            return Renewal()
        paths = await self.checkout.to_renew(task, now, changed, only_if_damaged=only_if_damaged)
        if not paths:
            return Renewal()
        await stop()
        files = task.start.files
        with suppress(Unreadable, GitFailed):  # The model needs its dependencies to mend that.
            files = (await self.read(trusts_watch=True)).on_disk
        renewal = await self.checkout.renew(paths, task, now, files)
        copies = dict(now.ignored_copies)
        await self.save(task.but(ignored_copies=copies, size=task.size + renewal.grown))
        return renewal

    async def remove(self) -> None:
        """Delete the copy and forget the task. Nothing of the scope may be running."""
        await self.checkout.remove()
        self.store.let_go(self.paths.store_ref)
        self.paths.delete_task()
        self.saved = None

    # Starting a task

    async def new_task(self, base: Base, branch: Branch | None = None) -> Task:
        """A task with no work, or with only that of the branch."""
        given = await self.rebaser.project_at(base)
        committed = branch.tip if branch and branch.tip else base.commit
        start = await self.rebaser.start_for(base.commit, given, committed)
        on = _WITHOUT_A_BRANCH if base.name else "refs/heads/main"
        if base.ref and not base.ref.startswith(PULLS):
            on = (
                f"refs/heads/{base.name.partition('/')[2]}"
                if base.ref.startswith("refs/remotes/")
                else base.ref
            )
        old = self.saved
        return Task(
            folder=str(self.project.folder),
            base=base,
            given=given,
            committed=committed,
            start=start,
            shown=start.commit,
            on=on,
            branch=branch,
            ignored_copies=old.ignored_copies if old else {},
            size=old.size if old else 0,
        )

    async def restart(
        self, base: Base, work: TaskChanges | None, branch: Branch | None = None
    ) -> None:
        """End the task, whose work is delivered, and start another. Commits aside stay."""
        task = await self.new_task(base, branch)
        files = task.start.files
        empty = TaskChanges(
            files=files, on_disk=work.on_disk if work else files, aside=work.aside if work else {}
        )
        await self.move(task, empty, is_fresh=not empty.aside)

    async def restart_keeping(self, base: Base, work: TaskChanges) -> None:
        """Start a task on the commit that the model has built on, with what it did there."""
        task, bare = await self.new_task(base), await self.rebaser.revision_of(base.commit)
        task = task.but(given=bare, start=bare, shown=self.task.shown, credits=self.task.credits)
        work = await read_work(task, self.checkout, self.store)
        await self.move(
            *await self.rebaser.rebase(task, work, await self.compare(task, work, base))
        )

    async def own_branch(
        self, word: str, person: Person, onto: str | None = None
    ) -> tuple[Base, Branch] | None:
        """If the word names a branch of the person's own, what a task needs to go on with it.

        `onto` names the branch's base, if the caller knows it.
        """
        refs, word = self.now.refs, self.bases.plain_name(word, self.now)
        ref = word if word.startswith(PREFIX) else f"refs/heads/{word}"
        if head := refs.get(pull_ref(word) or ""):
            heads = [each for each in refs if each.startswith(PREFIX) and refs[each] == head]
            ref = heads[0] if len(heads) == 1 else ref
        if not await self.branches.is_own(ref, self.paths.scope, person, self.now):
            return None
        store, tip, base = self.store, self.now.refs[ref], self.branches.base_of(ref)
        await self.project.history.copy_in(tip)
        if onto and not (base and base.name == onto):
            base = await self.bases.named(onto, self.now, None)
        if not (base and await store.present([base.commit])):
            base = await self.bases.default(self.now)
        latest = await self.bases.latest(base, self.now) or base
        forks = await store.merge_bases(tip, latest.commit)
        is_behind = forks and await store.contains(base.commit, forks[0])
        if forks and not (is_behind and await store.contains(tip, base.commit)):
            base = base.but(commit=forks[0])
        return base.but(is_chosen=True), Branch(ref=ref, tip=tip, fork=base.commit)

    # Keeping up with the project

    async def compare(self, task: Task, work: TaskChanges, base: Base) -> Comparison:
        return await self.rebaser.compare(task, work, base, hand_over=self.bases.follows_folder)

    async def branch_tip(self) -> CommitId | None:
        return await self.branches.tip(self.task, self.paths.scope, self.now)

    async def note_arrived_push(self) -> None:
        """Record a push that a crash, a cancel or an outage kept us from seeing arrive."""
        task, pushed = self.task, self.task.pushing
        if not (pushed and pushed.tip and task.branch and task.branch.ref == pushed.ref):
            return
        if tip := self.now.refs.get(pushed.ref):
            await self.project.history.copy_in(tip)
            if await self.store.contains(tip, pushed.tip):
                is_all = task.committed == pushed.tip
                await self.save(task.but(branch=pushed, pushing=None, is_published=is_all))

    async def with_reviews(self, work: TaskChanges, latest: Base) -> tuple[Task, TaskChanges]:
        """The task and its work, with whatever others have done to its branch. Nothing is saved."""
        task, tip = self.task, await self.branch_tip()
        if not (task.branch and tip) or tip == task.branch.tip:
            return task, work
        return await self.rebaser.adopt_branch(task, work, tip, latest.commit)

    async def take_in_reviews(self) -> None:
        """Bring what others have done to the branch into the copy, once that can take it."""
        task = self.task
        if not task.branch or await self.branch_tip() in (None, task.branch.tip):
            return
        await self.refuse_unfinished(work := await self.read())
        task, work = await self.with_reviews(
            work, await self.bases.latest(task.base, self.now) or task.base
        )
        await self.move(task, work)
        if work.conflicts:
            raise ModelNeeded("The branch has changes that conflict with the work", work.conflicts)

    async def is_delivered(self, work: TaskChanges) -> bool:
        """Whether the task's branch or the project's history has all its changes."""
        task = self.task
        if work.history.unfinished or work.conflicts or work.is_backport:
            return False
        if work.files == task.start.files and task.is_published and await self.branch_tip():
            return True
        base = await self.bases.latest(task.base, self.now) or await self.bases.default(self.now)
        return (await self.compare(task, work, base)).is_all_landed

    async def is_on_operators_branch(self) -> bool:
        """Whether the operator's repository has all that was committed, pushed or not."""
        task, repository = self.task, self.project.repository
        return bool(
            task.branch
            and repository
            and await repository.resolve(task.branch.ref) == task.committed
        )

    # Going home

    async def refuse_unfinished(self, work: TaskChanges) -> None:
        if what := work.history.unfinished:
            raise ModelNeeded(f"Git is still in the middle of {what}")
        if files := sorted(
            {*self.task.conflicts, *await marked_files(self.task, work, self.project)}
            - {*work.conflicts}
        ):
            raise ModelNeeded(f"Conflicts are not yet resolved in {names.listed(files)}", files)

    async def finished_work(self) -> TaskChanges:
        await self.refuse_unfinished(work := await self.read())
        if work.conflicts:
            cause = (
                f"Codex changed {names.listed(work.conflicts)} on another commit than the task's"
            )
            raise ModelNeeded(cause, work.conflicts)
        return work

    async def name_of(self, commit: CommitId) -> str:
        """What a sender can call one of the project's commits that their copy has."""
        refs = await self.bases.refs_within([commit], self.now)
        exact = sorted(ref for ref in refs if self.now.refs.get(ref) == commit)
        return short(exact[-1]) if exact else commit[:10]

    async def apply(self, work: TaskChanges) -> Sequence[str]:
        """Merge the work into the operator's folder. Returns the paths that changed there."""
        applier = self.applier
        plan = await applier.plan(self.task, work)
        applier.check(plan)
        await self._refuse_deleting_untracked(work, plan.changes)
        earlier = self.task.applied
        if plan.changes:
            # The first is what was last applied whole. `given` stands for nothing at all.
            begun = (*(earlier or [self.task.given.files]), work.files)
            await self.save(self.task.but(applied=tuple(dict.fromkeys(begun))))
            await applier.write(plan)
        # An earlier `apply` that the operator committed must still be found in their history.
        landed = {plan.landed} - {work.files, self.task.given.files}
        await self.save(self.task.but(applied=(work.files, *landed)))
        return sorted(plan.changes)

    async def _refuse_deleting_untracked(self, work: TaskChanges, changes: Entries) -> None:
        """Refuse to lose uncommitted edits to a file that the model kept, and has git ignore."""
        deleted = {path for path, entry in changes.items() if not entry}
        if not (deleted and self.project.repository and self.checkout.exists):
            return
        deleted &= {*await self.store.changes(self.now.head, self.now.folder.commit)}
        deleted &= {*await self.store.changes(self.task.given.files, work.files)}
        if not deleted:
            return
        as_now = self.task.but(start=self.task.start.but(files=work.on_disk))
        ignored = {path.rstrip("/") for path in await self.checkout.ignored_results(as_now)}
        if kept := sorted(path for path in deleted if names.beneath(path, ignored)):
            raise NotApplied(
                f"Codex only stopped tracking {names.listed(kept)}, which would be deleted with "
                "its uncommitted changes unless it is moved away first",
                "Move it out of the folder, apply again, and then put it back.",
            )

    async def _refs_within(self) -> dict[str, str]:
        pending = self.task.pending
        if not (pending and (pending.refs or pending.is_fresh)):
            return {}
        return await self.bases.refs_within(
            [self.task.base.commit, *pending.refs.values()], self.now
        )
