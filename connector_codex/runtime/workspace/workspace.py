"""A scope's workspace as the host sees it: its sandbox, its turns, and the commands on its work.

The commands return values, and the caller words them. A refusal is a `SetupError`.
"""

import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import anyio

from connector_codex import locks
from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import EMAIL, NAME, GitFailed
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.sandbox.pool import SandboxPool
from connector_codex.runtime.sandbox.sandbox import Sandbox, SandboxSpec, TurnHooks
from connector_codex.runtime.workspace import briefing, names, reading, upgrade
from connector_codex.runtime.workspace.apply import Applier, NotApplied
from connector_codex.runtime.workspace.bases import Bases, NoSuchBase
from connector_codex.runtime.workspace.branch import Branches, BranchMoved, Person
from connector_codex.runtime.workspace.checkout import Checkout, Renewal, SharedParts, Unreadable
from connector_codex.runtime.workspace.commit import BranchUpdate, BranchUpdater
from connector_codex.runtime.workspace.current import CurrentTask
from connector_codex.runtime.workspace.diff import Patch, diff
from connector_codex.runtime.workspace.instructions import Instructions
from connector_codex.runtime.workspace.mirror import pull_ref
from connector_codex.runtime.workspace.patch import patch_of
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.push import Pusher
from connector_codex.runtime.workspace.remote import RemoteFailed
from connector_codex.runtime.workspace.repository import PREFIX, PULLS, short
from connector_codex.runtime.workspace.task import ScopePaths
from connector_codex.runtime.workspace.work import ModelNeeded, Work
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.system import disk

COMMIT_ATTEMPTS = 3
"""How often `/commit` starts again from a branch that others keep moving."""
OUTAGE_PAUSE = 60
"""Seconds after a failed fetch in which no turn waits for another."""


@dataclass(frozen=True)
class Services:
    """What all the scopes that work on one folder of the operator's share."""

    project: Project
    bases: Bases
    branches: Branches
    policy: Policy
    instructions: Instructions
    shared: SharedParts
    pusher: Pusher | None


class OtherCopies(Protocol):
    """What a scope that needs a copy can have of those that are not in use."""

    def note_use(self, scope: str) -> None: ...

    async def take_spare(self, current: CurrentTask) -> bool: ...

    async def make_room(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class TaskStatus:
    base: str
    """Its name. A folder with no git has none."""
    branch: str | None = None
    is_branch_deleted: bool = False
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
    """What the model has checked out, if that is not the task's base."""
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


@dataclass(frozen=True, kw_only=True)
class Started(Outcome):
    keeps_work: bool = False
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


class Workspace:
    def __init__(
        self,
        paths: ScopePaths,
        services: Services,
        settings: CodexSettings,
        pool: SandboxPool,
        hooks: TurnHooks,
        greeting: Json,
        others: OtherCopies | None = None,
    ) -> None:
        """A workspace that runs no turn has no `others`."""
        self._others = others
        self._hooks = hooks
        self.folder = services.project.folder
        self.is_elsewhere = self.folder != settings.workspace.resolve()
        """Whether a saved thread has kept the scope in another project than the peer's."""
        self._paths = paths
        self._services = services
        self._project = services.project
        self._settings = settings
        self._is_read_only = settings.workspace_mode is WorkspaceMode.READ_ONLY
        self._is_shared = settings.workspace_mode is WorkspaceMode.SHARED
        self._checkout = Checkout(
            paths, services.project, services.policy, services.shared, mounts=others is not None
        )
        self._masks: list[tuple[Path, int]] | None = None
        self._followed: tuple[Snapshot, str] | None = None
        """The snapshot that the copy was last compared with, and what the model was then told."""
        self._changes: Mapping[str, str | None] = {}
        """How the copy differed from `start` at the last look."""
        self._written: set[str] = set()
        self._not_applied = ""
        self._left_out: Mapping[str, str | None] = {}
        """What a shared folder last did not get, so that the same is not said with every answer."""
        self._news = briefing.News(paths, is_shared=self._is_shared)
        self._note = ""
        """What the model is to be told of a move that was made after its last turn."""
        self._outage: str | None = None
        """What the scope's people were last told of a fetch before a turn."""
        self._mounts = mounts = services.policy.scope_mounts(
            home=paths.home,
            temp=paths.temp,
            copy=self._checkout.folder,
            read_only=self._is_read_only,
        )
        self.cwd = mounts.cwd
        places = {"cwd": self.cwd, "userHomeDir": mounts.home.target, "tempDir": mounts.temp.target}
        self.sandbox = Sandbox(
            paths.scope,
            self,
            hooks,
            greeting=greeting | {name: path.as_uri() for name, path in places.items()},
            launcher=services.policy.launcher,
            pool=pool,
            settings=settings,
        )

    # Around a turn

    async def instructions(self) -> str:
        await self._services.policy.try_overlays()
        projects = await self._services.instructions.read()
        caches = self._services.policy.caches.note_for_the_model()
        ours = f"{briefing.briefing(self._settings)} {caches}"
        return f"{ours.strip()}\n\n{projects}".strip()

    async def skills_named_in(self, text: str) -> dict[str, str]:
        return await self._services.instructions.skills_named_in(text)

    async def begin_turn(self) -> str:
        """Bring the files up to date. Returns what the model should know of them, if anything."""
        self._note_use()
        if self._masks is not None and (
            self.sandbox.disk_full
            or not self._checkout.exists
            or self._masks != self._services.policy.masks()
        ):
            await self._halt()
        await self._fetch_for_a_turn()
        note, news = "", self._news.take()  # Following the project may end the task that has them.
        if self._checkout.exists:
            async with self._project.store_in_use():
                now = await self._project.snapshot()
            if self._followed and self._followed[0] is now:
                note = self._followed[1]
            else:
                async with self._opened(now) as current:
                    note = await self._follow(current) if current.saved else ""
                if note in ("", briefing.BEHIND):
                    self._followed = now, note
        self._written = set()
        self.sandbox.begin_turn()
        earlier, self._note = self._note, ""
        return "\n".join(dict.fromkeys(filter(None, [*news, *self._news.take(), earlier, note])))

    async def provide(self) -> SandboxSpec:
        """Make the folders of the scope's sandbox. A scope that only talks never needs them."""
        paths = self._paths
        with writing(paths.state):
            for folder in (paths.temp, paths.home):
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(0o700)
            with suppress(FileExistsError), (paths.home / ".gitconfig").open("x") as file:
                file.write(f"[user]\n\tname = {NAME}\n\temail = {EMAIL}\n")
        await self._services.policy.try_overlays()
        self._masks = self._services.policy.masks()
        self._note_use()
        if not self._checkout.exists:
            try:
                await self._make_copy()
            except disk.NoSpace:
                if self._others:
                    await self._others.make_room()
                await self._make_copy()
        async with self._project.store_in_use():
            has_lost_its_layer = await self._checkout.has_lost_its_layer()
        if has_lost_its_layer:
            async with self._opened() as current:
                self._tell_of(await current.renew_ignored(anyio.lowlevel.checkpoint))
        self._news.note_first_copy()
        task = paths.read_task()
        folders = [paths.home, paths.temp, self._checkout.folder]
        return SandboxSpec(
            await self._checkout.plan(self._mounts), folders, task.size if task else 0
        )

    async def end_turn(self, people: Sequence[Person] = (), *, patience: float = 10) -> bool:
        """Whether the turn left changes that await `/commit`, as far as `patience` seconds show.

        In `shared` mode it applies them instead, however long that takes.
        """
        self._note_use()
        has_worked = await self.sandbox.end_turn()
        if self._is_read_only or not self._checkout.exists:
            return False
        if self._is_shared:
            await self.apply_if_shared()
            return False
        return has_worked and await self._look(people, patience)

    async def apply_if_shared(self) -> None:
        """Put into a shared folder all the work that needs no review. See `not_applied`."""
        if not (self._is_shared and self._checkout.exists):
            return
        try:
            self._not_applied = await self._apply_unreviewed()
        except NotApplied as refusal:
            self._not_applied = (
                f"The changes are not in the shared folder: {refusal.why}. Each answer tries "
                "again, /sync merges in what others have changed, and /discard drops them."
            )
        except SetupError as refusal:
            self._not_applied = f"The changes are not in the shared folder. {refusal}"

    def not_applied(self) -> str:
        """What the last apply left out of a shared folder, worded for senders. It is given once."""
        text, self._not_applied = self._not_applied, ""
        return text

    def written(self, patched: Iterable[str]) -> list[str]:
        """The paths that the last turn changed, from the project's top. They are given once."""
        top = self._mounts.project.target
        found, self._written = self._written, set()
        return sorted({*found, *(path.removeprefix(f"{top}/") for path in patched)})

    async def stop(self, people: Sequence[Person] = ()) -> None:
        """End every process of the scope."""
        await self._halt()
        if await self.sandbox.end_turn() and self._checkout.exists and not self._is_read_only:
            with anyio.move_on_after(2):  # Another process may hold the scope's lock.
                await self._look(people, patience=0.5, is_finished=False)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.sandbox.close()
            with suppress(SetupError, OSError):
                await self.stop()
            self._checkout.close()

    async def add_attachment(self, name: str, size: int, pieces: Iterable[bytes]) -> Path:
        """Put a file into the scope's temporary folder. Returns where its commands find that."""
        paths, staged = self._paths, self._paths.records / "attachment"
        with writing(paths.state):
            paths.temp.mkdir(mode=0o700, parents=True, exist_ok=True)
            allowed = self._settings.max_disk - await disk.size_of([paths.temp])
            if size > min(allowed, disk.spare_space(paths.state)):
                remedy = "Have Codex clear its $TMPDIR, or ask the operator for more space."
                raise SetupError("There is no room here for the attached file", remedy)
            staged.parent.mkdir(parents=True, exist_ok=True)
            with staged.open("wb") as file:
                file.writelines(pieces)
            staged.replace(paths.temp / name)  # A rename follows no link that a command has left.
        return self._mounts.temp.target / name

    @property
    def has_copy(self) -> bool:
        return self._checkout.exists

    async def read_file(self, path: str, *, limit: int) -> bytes:
        """Up to `limit` bytes of a file, as the scope's commands see it. Raises `NotRead`."""
        masks = self._masks  # They describe the sandbox that is running, which this does not start.
        try:
            plan = (await self.provide()).plan
        finally:
            self._masks = masks
        return await reading.read_file(self._services.policy.launcher, plan, path, limit=limit)

    # A sender's commands

    async def status(self) -> TaskStatus:
        """Report at once, whatever else the scope is doing, from the record alone."""
        if self._paths.read_task() is None and self._checkout.exists and not self.sandbox.in_turn:
            async with self._opened():  # Opening rebuilds a record that is lost or out of date.
                pass
        task, repository, mirror = (
            self._paths.read_task(),
            self._project.upstream,
            self._project.mirror,
        )
        on = await repository.current_branch() if repository and repository.own.exists() else None
        on = None if self._settings.base or (on or "").startswith(PREFIX) else on
        if task is None:
            unnamed = f"the default branch of {mirror.name}" if mirror else ""
            return TaskStatus(base=self._settings.base or short(on or "") or unnamed)
        on = None if mirror else on
        base, is_edited = task.base, task.is_edited and self._checkout.exists
        tip = await repository.resolve(base.ref) if repository and base.ref else base.commit
        has_moved = tip != base.commit or bool(self._followed and self._followed[1])
        branch = task.branch.ref if task.branch and task.branch.tip else None
        unpushed = task.branch.ref if task.branch and mirror else None
        return TaskStatus(
            base=base.name,
            branch=short(branch or unpushed or "") or None,
            is_branch_deleted=bool(branch and repository and not await repository.resolve(branch)),
            is_edited=is_edited or not (task.is_published or mirror),
            is_unpushed=bool(mirror and not task.is_published),
            is_behind=has_moved and (is_edited or task.has_commits),
            operators_branch=short(on) if on and on != base.ref and not self._is_shared else None,
        )

    async def diff(self, *, stat: bool = False, path: str = "") -> Diffed:
        """All the task's changes. Where a scope keeps none, the operator's uncommitted ones."""
        async with self._opened() as current:
            now, work = current.now, await current.read() if current.saved else None
            old = new = now.folder.files
            if work:
                old, new = current.task.given.files, work.files
            if self._is_shared and work:
                onto = await current.compare(current.task, work, await current.bases.default(now))
                new = (await current.rebaser.rebase(current.task, work, onto))[1].files
            if (self._is_read_only and not self._project.mirror) or self._is_shared:
                old = (await current.rebaser.revision_of(now.head)).files
                new = new if self._is_shared else now.folder.files
            patch = await diff(self._project, old, new, stat=stat, path=path)
            return Diffed(patch=patch, **await self._outcome(current, work))

    async def patch(self, *, limit: int) -> Patched:
        """Up to `limit` bytes of all the task's changes, as a patch for a clone of its base."""
        if self._is_shared:
            cause = "There is no patch, because the workspace is shared and has the work already"
            raise SetupError(cause, "/diff shows what is uncommitted there.")
        async with self._opened() as current:
            if not current.saved:
                return Patched()
            try:
                work = await self._finished_work(current)
            except ModelNeeded as needed:  # Only `/commit` and `/sync` go on to the model.
                raise SetupError(needed.cause, needed.remedy) from needed
            return Patched(
                content=await patch_of(self._project, current.task, work.files, limit=limit),
                commit=current.task.base.commit[:10] if self._project.repository else None,
                **await self._outcome(current, work),
            )

    async def commit(
        self, branch: str | None, message: str, by: Person, *, only_to: str | None = None
    ) -> Committed:
        """Put the task's work on its branch. Raises `ModelNeeded` if it is unfinished.

        With `only_to`, it refuses to make a new branch in place of that one on the remote.
        """
        if self._is_read_only or self._is_shared:
            why = "shared, so the work is in it already" if self._is_shared else "read-only"
            remedy = "The operator can change that with --workspace-mode copy."
            raise SetupError(f"There is nothing to commit, because the workspace is {why}", remedy)
        outage = await self._fetch()
        for _ in range(COMMIT_ATTEMPTS - 1):
            with suppress(BranchMoved):
                result = await self._commit(branch, message, by, outage, only_to)
                push = result.published and result.published.push
                if not (push and push.was_overtaken):
                    return result
        return await self._commit(branch, message, by, outage, only_to)

    async def _commit(
        self,
        branch: str | None,
        message: str,
        by: Person,
        outage: RemoteFailed | None,
        only_to: str | None,
    ) -> Committed:
        async with self._opened() as current:
            if not current.saved:
                return Committed()
            await current.refuse_unfinished(work := await current.read())
            updater = BranchUpdater(current, self._services.pusher, outage, only_to)
            published = await updater.commit(work, branch, message, by)
            return Committed(
                published=published,
                leaves_changes=not published
                and work.files != current.task.given.files
                and current.task.is_edited,
                is_unsigned=current.now.is_on("commit.gpgsign"),
                **await self._outcome(current, work),
            )

    async def sync(self) -> Synced:
        """Move the task onto its base's newest commit. Raises `ModelNeeded` for a conflict."""
        if outage := await self._fetch():
            raise outage
        async with self._opened() as current:
            bases, now = current.bases, current.now
            if not current.saved:
                return Synced(base=(await bases.default(now)).name)
            if not self._checkout.exists:
                await current.make_copy(anyio.lowlevel.checkpoint)
            before = current.task
            await current.refuse_unfinished(work := await current.read())
            base = await bases.latest(before.base, now) or await bases.default(now)
            task, work = await current.with_reviews(work, base)
            if not work.conflicts:  # Else the markers would be merged in their turn.
                task, work = await current.rebaser.rebase(
                    task, work, await current.compare(task, work, base)
                )
            has_moved = task != before or work.files != work.on_disk or work.conflicts
            if has_moved or work.elsewhere:
                await current.move(task, work)
            changed = await current.store.changes(task.given.files, work.files)
            renewed = await current.renew_ignored(self._halt, changed=changed)
            if work.conflicts:
                self._tell_of(renewed)
                raise ModelNeeded(
                    "The project's changes conflict with the work",
                    work.conflicts,
                )
            commit = base.commit[:7] if has_moved else None
            return Synced(commit=commit, renewed=renewed, base=base.name, aside=_aside(work))

    async def start_task(self, named: str | None, by: Person) -> Started:
        """Start a task on the base that is named, or the default. Undelivered work stays.

        If work stands in the way of a named base, nothing changes and that is an error.
        """
        if named and self._is_shared:
            raise SetupError(
                "The workspace is shared, so every task builds on what it holds",
                "Leave out --from.",
            )
        outage = await self._fetch(named)
        try:
            started = await self._start_task(named, by)
        except NoSuchBase as unknown:
            raise outage or unknown from None
        return replace(started, not_fetched=outage.cause if outage else None)

    async def join_branch(self, branch: str, base: str, by: Person) -> None:
        """Make the scope's task that of a `codex/` branch on the remote, unless it is already.

        `base` is the branch that it is to be merged into. Raises `ModelNeeded` if others' new
        commits conflict with work that is not pushed.
        """
        if outage := await self._fetch():
            raise outage
        async with self._opened() as current:
            ref = f"refs/heads/{branch}"
            if not (ref.startswith(PREFIX) and ref in current.now.refs):
                raise SetupError(f"The remote has no task's branch {branch}", "Push it again.")
            own = current.saved and current.saved.branch
            if own and own.ref == ref and await current.branch_tip():
                return await current.take_in_reviews()
        await self._start_task(branch, by, onto=base)
        return None

    async def note_merged(self, branch: str, number: int, head: str) -> bool:
        """Note that pull request `number` was merged with the branch at the commit `head`.

        It touches no file. The task ends at its next turn or command, and any later work goes on
        to a new branch. Returns whether the task was on that branch.
        """
        ref, task = f"refs/heads/{branch}", self._paths.read_task()
        if not (task and task.branch and task.branch.ref == ref):
            return False
        if outage := await self._fetch(f"#{number}"):
            raise outage
        async with self._opened() as current:
            own, upstream = current.saved and current.saved.branch, self._project.upstream
            if not (own and own.ref == ref and upstream):
                return False
            # If the remote has dropped that commit, only the files can tell what was merged.
            merged = await upstream.resolve(head) or current.task.base.commit
            await self._project.fetch(merged)
            own = own.but(tip=own.tip or merged, merged=merged)
            await current.save(current.task.but(branch=own, pushing=None))
            return True

    async def _start_task(self, named: str | None, by: Person, onto: str | None = None) -> Started:
        async with self._opened() as current:
            old, now = current.saved, current.now
            if not (old or named):
                return Started(base=(await current.bases.default(now)).name)
            base, branch = (named and await current.own_branch(named, by, onto)) or (None, None)
            if named and not base:
                base = await current.bases.named(named, now, old.base if old else None)
            base = base or await current.bases.default(now)
            work = await current.read() if old else None
            earlier = old.branch if old and old.branch and await current.branch_tip() else None
            if old and work and (work.aside or not await current.is_delivered(work)):
                nothing = replace(work, files=old.start.files, conflicts=(), is_backport=False)
                is_same_base = base.ref == old.base.ref and (
                    base.ref or base.commit == old.base.commit
                )
                if (
                    named
                    and not branch
                    and work.elsewhere == base.commit
                    and await current.is_delivered(nothing)
                ):
                    await current.restart_keeping(base, work)
                elif named and not (
                    branch.ref == (earlier and earlier.ref) if branch else is_same_base
                ):
                    raise _in_the_way(work)
                changed = await current.store.changes(old.given.files, work.files)
                renewed = await current.renew_ignored(
                    self._halt, changed=changed, only_if_damaged=True
                )
                return Started(
                    base=current.task.base.name,
                    aside=_aside(work),
                    keeps_work=True,
                    renewed=renewed,
                )
            if branch:
                owners = [*current.branches.owners(branch.ref), self._paths.scope]
                current.branches.claim(branch.ref, owners, base)
            await current.restart(base, work, branch)
            return Started(
                renewed=await current.renew_ignored(self._halt, changed=()),
                base=base.name,
                earlier_branch=short(earlier.ref) if earlier and not branch else None,
                continued_branch=short(branch.ref) if branch else None,
            )

    async def discard(self) -> Discarded:
        """Delete the copy with all that is in it, and end the task. Its branch stays."""
        await self._halt()
        self._left_out, self._note = {}, ""
        async with self._opened(rebuilds=False) as current:
            report = Discarded(files=None)
            with suppress(Unreadable, GitFailed):  # That is one reason to discard it.
                await upgrade.open_task(current)
                if not current.saved:
                    return Discarded()
                await current.finish_move()
                task, work, tip = current.task, await current.read(), await current.branch_tip()
                kept = task.start if tip and task.is_published else task.given
                report = Discarded(
                    files=sorted(await current.store.changes(kept.files, work.files)),
                    ignored=await self._checkout.ignored_results(task)
                    if self._checkout.exists
                    else (),
                    branch=short(task.branch.ref) if task.branch and tip else None,
                    was_applied=bool(task.applied) and not self._is_shared,
                    aside=_aside(work),
                )
            await current.remove()
            return report

    # The operator's commands

    async def has_work(self) -> bool:
        """Whether `apply` might have anything to do or to say."""
        async with self._opened() as current:
            if not current.saved:
                return False
            task, work = current.task, await current.read()
            states = {work.files, task.start.files, *task.applied}
            return bool(states != {task.given.files} or work.aside or work.history.unfinished)

    async def apply(self) -> Applied:
        """Merge the task's work into the operator's folder: all of it, or none."""
        async with self._opened() as current:
            if not current.saved:
                return Applied(changes={})
            work = await self._finished_work(current)
            top, written = self._project.top, await current.apply(work, self._applier(current))
            changes = {
                os.path.relpath(top / path, self.folder): os.path.lexists(top / path)
                and not (top / path).is_dir()
                for path in written
            }
            return Applied(changes=changes, **await self._outcome(current, work))

    async def remove_if_delivered(self, *, dry_run: bool) -> Sequence[str] | None:
        """Delete the copy if a branch or the folder has all its work. Nothing may be running.

        Returns what goes with it that git ignores, or None if the copy stays.
        """
        async with self._opened() as current:
            if not current.saved:
                return ()
            task, work = current.task, await current.read()
            if work.aside or work.history.unfinished or work.conflicts or work.is_backport:
                return None
            if not await current.is_delivered(work):
                # With no note of an earlier `apply`, only the work itself counts as being there.
                # With it, the undoing of applied work counts as work.
                for each in dict.fromkeys([(), task.applied]):
                    application = await self._applier(current).plan(task.but(applied=each), work)
                    if application.changes or application.conflicts:
                        return None
            ignored = await self._checkout.ignored_results(task) if self._checkout.exists else []
            if not dry_run:
                await current.remove()
            return ignored

    async def prepare_as_spare(self) -> None:
        """Make this scope's copy what a new task would be given."""
        async with self._opened() as current:
            if not self._checkout.exists:
                return await current.make_copy(anyio.lowlevel.checkpoint)
            await current.update_spare()
            if current.now.ignored_copies != current.task.ignored_copies:
                await current.renew_ignored(anyio.lowlevel.checkpoint)
        return None

    async def remove_if_untouched(
        self, is_still_idle: Callable[[], bool], *, needs_room: bool
    ) -> None:
        """Delete the copy if nothing but caches was written in it. A base that was chosen stays."""
        task = self._paths.read_task()
        if not task or task.is_edited or task.has_commits or task.applied:
            return
        async with self._opened() as current:
            task, work = current.task, await current.read()
            has_moved = work.history.head != task.start.commit or work.history.on != task.on
            if work.files != task.start.files or has_moved or work.aside or work.history.unfinished:
                return
            is_default = task.base.ref == (await current.bases.default(current.now)).ref
            only_caches = await self._checkout.holds_only_caches(task, counts_tagged=needs_room)
            if only_caches and is_still_idle():
                await self._halt()
                if is_still_idle():
                    await (
                        current.remove()
                        if is_default and not task.base.is_chosen
                        else self._checkout.remove()
                    )

    # Inside

    async def _make_copy(self) -> None:
        async with self._opened() as current:
            if self._others and await self._others.take_spare(current):
                await self._follow(current, stop=anyio.lowlevel.checkpoint)
            else:
                await current.make_copy(lambda: self._follow(current))
        self._changes = {}

    async def _fetch(self, named: str | None = None) -> RemoteFailed | None:
        """Fetch from the remote, if there is one, with no lock held. Returns why that failed."""
        if not (mirror := self._project.mirror):
            return None
        task = self._paths.read_task()
        refs = (pull_ref(named or ""), task.base.ref if task else None)
        try:
            async with self._project.store_in_use():
                await mirror.fetch(*{ref for ref in refs if ref and ref.startswith(PULLS)})
        except RemoteFailed as outage:
            return outage
        return None

    async def _fetch_for_a_turn(self) -> None:
        """A copy with uncommitted work would not follow, so its turns need not wait for a fetch."""
        mirror, task = self._project.mirror, self._paths.read_task()
        if not mirror or (task and task.is_edited):
            return
        failed_at, outage = mirror.outage or (-math.inf, None)
        if anyio.current_time() > failed_at + OUTAGE_PAUSE:
            outage = await self._fetch()
        if outage and outage.cause != self._outage:
            self._hooks.tell(f"{outage.cause}, so I am working from what was last fetched.")
        self._outage = outage.cause if outage else None

    def _note_use(self) -> None:
        if self._others:
            self._others.note_use(self._paths.scope)

    def _tell_of(self, renewal: Renewal) -> None:
        if renewal.lost:
            self._hooks.tell(
                f"The project's {names.listed([*renewal.paths, *renewal.removed])} replaced this "
                f"conversation's. What only it had installed is gone: {names.listed(renewal.lost)}."
            )

    @asynccontextmanager
    async def _opened(
        self, now: Snapshot | None = None, *, rebuilds: bool = True
    ) -> AsyncIterator[CurrentTask]:
        """Lock the task, since `cotal-codex apply` is another process, and make it whole."""
        paths, services = self._paths, self._services
        self._followed = None
        with writing(paths.records):
            lock = await locks.wait_to_claim(paths.records / "lock")
        with lock:
            async with self._project.store_in_use():
                if not (now and self._project.is_kept(now)):
                    now = await self._project.snapshot()
                current = CurrentTask(
                    paths,
                    self._project,
                    services.bases,
                    services.branches,
                    self._checkout,
                    now,
                    paths.read_task(),
                )
                if rebuilds:
                    await upgrade.open_task(current)
                    if current.saved:
                        await current.finish_move()
                        await current.note_arrived_push()
                before = current.saved
                yield current
                if before and (not current.saved or current.task.start != before.start):
                    self._changes = {}

    async def _follow(
        self, current: CurrentTask, stop: Callable[[], Awaitable[None]] | None = None
    ) -> str:
        """Move a task with no work onto the newest code. Returns a note for the model."""
        task, bases, now = current.task, current.bases, current.now
        base = await bases.latest(task.base, now)
        is_pinned = task.base.is_chosen or (
            task.base.ref and not (bases.fixed or self._is_read_only)
        )
        if not base or not (is_pinned or task.is_edited or task.has_commits):
            base = await bases.default(now)
        is_reviewed = task.branch is not None and await current.branch_tip() not in (
            None,
            task.branch.tip,
        )
        is_current = (base, await current.rebaser.project_at(base)) == (task.base, task.given)
        has_dependencies = now.ignored_copies == task.ignored_copies
        if is_current and has_dependencies and not (is_reviewed or task.applied):
            return ""
        behind = "" if is_current else briefing.BEHIND
        try:
            found = await current.read(trusts_watch=True)
        except (Unreadable, GitFailed):  # The turn must go on, since only the model can mend that.
            return behind
        if found.history.unfinished or (
            found.elsewhere and (found.history.on or found.is_backport) and not self._is_shared
        ):
            return behind
        if found.aside and base == task.base and not (self._is_shared or task.has_commits):
            return behind  # Such a copy keeps each version of the uncommitted work that it gets.
        task, work = await current.with_reviews(found, base)
        onto = await current.compare(task, work, base)
        if onto.is_all_landed:
            if task.branch and task.branch.merged:
                base = await bases.default(now)
            if not is_current or task.applied or task.has_commits:
                await current.restart(base, found)
            note = briefing.RETURNED if found.elsewhere and not is_current else ""
        elif self._is_shared and not task.conflicts:
            task, work = await current.rebaser.rebase(task, work, onto)
            # Unless it starts fresh, a copy keeps each version of the folder that it was given.
            await current.move(task, work, is_fresh=not (work.aside or work.commits))
            note = (
                f"The shared folder has changed. {briefing.how_to_resolve(work.conflicts)}"
                if work.conflicts
                else ""
            )
        else:
            if is_reviewed and found.files == current.task.start.files and not work.conflicts:
                await current.move(task, work)
            has_moved = (base.commit, onto.given.files) != (task.base.commit, task.given.files)
            return briefing.BEHIND if has_moved else ""
        try:
            self._tell_of(await current.renew_ignored(stop or self._halt))
        except disk.NoSpace:  # The turn goes on, since it may be the one that clears up.
            return briefing.NOT_RENEWED
        return note

    async def _look(
        self, people: Sequence[Person], patience: float, *, is_finished: bool = True
    ) -> bool:
        """Note whether the turn changed the task's files, and who asked for that."""
        task, changes = self._paths.read_task(), None
        if task is None:
            return False
        followed = self._followed
        with anyio.move_on_after(patience), suppress(SetupError):
            if not (await self._checkout.may_have_changed(task.ignored_copies) or task.conflicts):
                return False
            async with self._project.store_in_use():
                files = await self._checkout.read_files(task.start.files, {}, task.ignored_copies)
                changes = await self._project.store.changes(task.start.files, files)
        if changes is None:
            self._checkout.forget_last_look()
        else:
            before, self._changes = self._changes, changes
            self._written = {
                p for p in {*before, *changes} if before.get(p, "") != changes.get(p, "")
            }
        is_edited = changes is None or bool(changes)
        credits = map(str, people) if changes is None or self._written else ()
        with await locks.wait_to_claim(self._paths.records / "lock"):
            if task := self._paths.read_task():
                seen = task.but(
                    is_edited=is_edited,
                    credits=tuple(dict.fromkeys([*task.credits, *credits])),
                    conflicts=() if is_finished else task.conflicts,
                )
                if seen != task:
                    self._paths.write_task(seen)
        self._followed = followed if followed and not followed[1] else None
        return bool(changes and self._written)

    async def _apply_unreviewed(self) -> str:
        """Apply what needs no review. Returns what the scope's people should know of the rest."""
        task = self._paths.read_task()
        if task and not (
            await self._checkout.may_have_changed(task.ignored_copies) or task.is_edited
        ):
            return ""
        self._checkout.forget_last_look()
        async with self._opened() as current:
            await current.save(current.task.but(conflicts=()))
            work, applier = await self._finished_work(current), self._applier(current)
            task = current.task
            # Another scope's apply must not come between looking at the folder and writing to it.
            with await locks.wait_to_claim(current.store.path / "shared.lock"):
                held = await applier.needing_review(task, work, self._services.instructions.obeys)
                files = await current.store.replace_paths(work.files, held, task.given.files)
                self._written = {*await current.apply(replace(work, files=files), applier)}
            left_out = {**await current.store.changes(files, work.files), **work.aside}
        if self._written:
            # What was applied is now the operator's. If they revert it, it must not come back.
            with suppress(SetupError):
                async with self._opened() as current:
                    self._note = await self._follow(current)
        is_news = bool(self._written) or left_out != self._left_out
        self._left_out, said = left_out, []
        if held and is_news:
            reasons = "; ".join(
                f"{names.listed([path])} {why}" for path, why in [*held.items()][:10]
            )
            more = f"; and {len(held) - 10:,} more" if len(held) > 10 else ""
            said.append(
                f"Held back from the shared folder: {reasons}{more}. The operator can review them "
                "and run `cotal-codex apply`, or /discard drops them."
            )
        if work.aside and is_news:
            said.append(f"Not in the shared folder: Codex's work on {names.listed(_aside(work))}.")
        return " ".join(said)

    async def _finished_work(self, current: CurrentTask) -> Work:
        await current.refuse_unfinished(work := await current.read())
        if work.conflicts:
            cause = (
                f"Codex changed {names.listed(work.conflicts)} on another commit than the task's"
            )
            raise ModelNeeded(cause, work.conflicts)
        return work

    def _applier(self, current: CurrentTask) -> Applier:
        return Applier(self._project, self._services.policy.protected, current.now)

    async def _outcome(self, current: CurrentTask, work: Work | None) -> Json:
        if not (work and current.saved):
            return {}
        elsewhere = await current.name_of(work.elsewhere) if work.elsewhere else None
        return {
            "base": current.task.base.name,
            "aside": _aside(work),
            "elsewhere": elsewhere,
            "is_backport": work.is_backport and not self._is_shared,
        }

    async def _halt(self) -> None:
        self._masks = None
        await self.sandbox.stop()


def _in_the_way(work: Work) -> SetupError:
    """Refuse another base. `/commit` is no way out for work that it would leave behind."""
    if work.aside:
        return SetupError(
            f"Codex has left work on {names.listed(_aside(work))}, so nothing was changed",
            "Ask it to delete that, or to bring it onto the branch that is checked out for "
            "/commit. Or send /discard to drop all that is not committed. Then send this again.",
        )
    return SetupError(
        "This conversation has work that is on no branch, so nothing was changed",
        "Send /commit to keep it or /discard to drop it, and then this again.",
    )


def _aside(work: Work) -> list[str]:
    def described(name: str) -> str:
        if name.startswith("refs/heads/"):
            return f"the branch {short(name)}"
        if name.startswith("worktrees/"):
            return f"the worktree {name.removeprefix('worktrees/')}"
        return "the stash" if name == "refs/stash" else f"the commit {name[:7]}"

    return [*map(described, work.aside)]
