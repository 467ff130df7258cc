"""A scope's workspace as the host sees it: its sandbox, its turns, and the commands on its work.

The commands return values, and the caller words them. A refusal is a `SetupError`.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import anyio

from connector_codex import locks
from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import EMAIL, NAME
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.sandbox.pool import SandboxPool
from connector_codex.runtime.sandbox.sandbox import Sandbox, SandboxSpec, TurnHooks
from connector_codex.runtime.workspace import briefing, commands, names, reading, unused, upgrade
from connector_codex.runtime.workspace.apply import NotApplied
from connector_codex.runtime.workspace.bases import Bases, NoSuchBase
from connector_codex.runtime.workspace.branch import Branches, BranchMoved, Person
from connector_codex.runtime.workspace.checkout import Checkout, Renewal, SharedParts
from connector_codex.runtime.workspace.commit import BranchUpdater
from connector_codex.runtime.workspace.current import CurrentTask, Stop
from connector_codex.runtime.workspace.fetching import Fetcher
from connector_codex.runtime.workspace.following import follow
from connector_codex.runtime.workspace.instructions import Instructions
from connector_codex.runtime.workspace.outcomes import (
    Applied,
    Committed,
    Diffed,
    Discarded,
    Patched,
    Started,
    Synced,
    TaskStatus,
)
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.push import Pusher
from connector_codex.runtime.workspace.repository import PREFIX, short
from connector_codex.runtime.workspace.shared_folder import SharedFolder
from connector_codex.runtime.workspace.task import ScopePaths
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.system import disk

COMMIT_ATTEMPTS = 3
"""How often `/commit` starts again from a branch that others keep moving."""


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
        self._changes: Mapping[str, str | None] | None = None
        """How the copy differed from `start` at the last look. None until there is one."""
        self._written: set[str] = set()
        self._not_applied = ""
        self._shared_folder = SharedFolder(services.instructions)
        self._fetcher = Fetcher(services.project, paths)
        self._news = briefing.News(paths, is_shared=self._is_shared)
        self._note = ""
        """What the model is to be told of a move that was made after its last turn."""
        self._lock_files: Sequence[str] = ()
        """Those that the model knows to differ from the operator's."""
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

    async def instructions(self, *, is_pull_request: bool = False) -> str:
        await self._services.policy.try_overlays()
        projects = await self._services.instructions.read()
        caches = self._services.policy.caches.note_for_the_model()
        ours = f"{briefing.briefing(self._settings, is_pull_request=is_pull_request)} {caches}"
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
        if notice := await self._fetcher.before_a_turn():
            self._hooks.tell(notice)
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
            await self._note_earlier_work()
        self._written = set()
        self.sandbox.begin_turn()
        earlier, self._note = self._note, ""
        notes = [*news, *self._news.take(), earlier, note, await self._note_on_lock_files()]
        return "\n".join(dict.fromkeys(filter(None, notes)))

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
        self._project.require_folder()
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
            is_merged=bool(task.branch and task.branch.merged),
            is_edited=is_edited or not (task.is_published or mirror),
            is_unpushed=bool(mirror and not task.is_published),
            is_behind=has_moved and (is_edited or task.has_commits),
            operators_branch=short(on) if on and on != base.ref and not self._is_shared else None,
        )

    async def diff(self, *, stat: bool = False, path: str = "") -> Diffed:
        """All the task's changes. Where a scope keeps none, the operator's uncommitted ones."""
        async with self._opened() as current:
            return await commands.show_diff(current, stat=stat, path=path)

    async def patch(self, *, limit: int) -> Patched:
        """Up to `limit` bytes of all the task's changes, as a patch for a clone of its base."""
        async with self._opened() as current:
            return await commands.make_patch(current, limit=limit)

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
        outage = await self._fetcher.fetch()

        async def attempt() -> Committed:
            async with self._opened() as current:
                updater = BranchUpdater(current, self._services.pusher, outage, only_to)
                return await commands.commit(updater, branch, message, by)

        for _ in range(COMMIT_ATTEMPTS - 1):
            with suppress(BranchMoved):
                result = await attempt()
                push = result.published and result.published.push
                if not (push and push.was_overtaken):
                    return result
        return await attempt()

    async def sync(self) -> Synced:
        """Move the task onto its base's newest commit. Raises `ModelNeeded` for a conflict."""
        await self._fetcher.require()
        self._project.fingerprints.expire()
        async with self._opened() as current:
            synced = await commands.sync(current, self._halt, self._tell_of)
        self._news.note_renewal(synced.renewed)
        return synced

    async def start_task(self, named: str | None, by: Person) -> Started:
        """Start a task on the base that is named, or the default. Undelivered work stays.

        If work stands in the way of a named base, nothing changes and that is an error.
        """
        if named and self._is_shared:
            raise SetupError(
                "The workspace is shared, so every task builds on what it holds",
                "Leave out --from.",
            )
        outage = await self._fetcher.fetch(named)
        self._lock_files = ()  # The next turn is a new thread's.
        self._project.fingerprints.expire()
        try:
            async with self._opened() as current:
                started = await commands.start_task(current, self._halt, named, by)
        except NoSuchBase as unknown:
            raise outage or unknown from None
        return replace(started, not_fetched=outage.cause if outage else None)

    async def join_branch(self, branch: str, base: str, by: Person) -> None:
        """Make the scope's task that of a `codex/` branch on the remote, unless it is already.

        `base` is the branch that it is to be merged into. Raises `ModelNeeded` if others' new
        commits conflict with work that is not pushed, or if the base's conflict with the branch.
        The copy then has them, with conflict markers.
        """
        await self._fetcher.require()
        async with self._opened() as current:
            await commands.join_branch(current, self._halt, branch, base, by)
            if await commands.conflicts_with_base(current):
                await commands.sync(current, self._halt, self._tell_of)

    async def note_merged(self, branch: str, number: int, head: str) -> bool:
        """Note that pull request `number` was merged with the branch at the commit `head`.

        It touches no file. The task ends at its next turn or command, and any later work goes on
        to a new branch. Returns whether the task was on that branch.
        """
        task = self._paths.read_task()
        if not (task and task.branch and short(task.branch.ref) == branch):
            return False
        await self._fetcher.require(f"#{number}")
        async with self._opened() as current:
            return await commands.note_merged(current, branch, head)

    async def discard(self) -> Discarded:
        """Delete the copy with all that is in it, and end the task. Its branch stays."""
        await self._halt()
        self._shared_folder.forget()
        self._note = ""
        async with self._opened(rebuilds=False) as current:
            return await commands.discard(current)

    # The operator's commands

    async def has_work(self) -> bool:
        """Whether `apply` might have anything to do or to say."""
        async with self._opened() as current:
            return await commands.has_work(current)

    async def apply(self) -> Applied:
        """Merge the task's work into the operator's folder: all of it, or none."""
        async with self._opened() as current:
            return await commands.apply(current)

    async def remove_if_delivered(self, *, dry_run: bool) -> Sequence[str] | None:
        """Delete the copy if a branch or the folder has all its work. Nothing may be running.

        Returns what goes with it that git ignores, or None if the copy stays.
        """
        async with self._opened() as current:
            return await unused.remove_if_delivered(current, dry_run=dry_run)

    async def prepare_as_spare(self) -> None:
        """Make this scope's copy what a new task would be given."""
        async with self._opened() as current:
            await unused.prepare_as_spare(current)

    async def remove_if_untouched(
        self, is_still_idle: Callable[[], bool], *, needs_room: bool
    ) -> None:
        """Delete the copy if nothing but caches was written in it. A base that was chosen stays."""
        task = self._paths.read_task()
        if task and not (task.is_edited or task.has_commits or task.applied):
            async with self._opened() as current:
                await unused.remove_if_untouched(
                    current, self._halt, is_still_idle, needs_room=needs_room
                )

    # Inside

    async def _make_copy(self) -> None:
        async with self._opened() as current:
            if self._others and await self._others.take_spare(current):
                await self._follow(current, stop=anyio.lowlevel.checkpoint)
            else:
                await current.make_copy(lambda: self._follow(current))
        self._changes = {}

    def _note_use(self) -> None:
        if self._others:
            self._others.note_use(self._paths.scope)

    def _tell_of(self, renewal: Renewal) -> None:
        self._news.note_renewal(renewal)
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
                    self._settings.workspace_mode,
                    services.policy.protected,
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
                    self._changes = None

    async def _follow(self, current: CurrentTask, stop: Stop | None = None) -> str:
        return await follow(current, stop or self._halt, self._tell_of)

    async def _note_on_lock_files(self) -> str:
        """A task that starts from the operator's own files has their lock files too."""
        project, task, stale = self._project, self._paths.read_task(), list[str]()
        if project.mirror or (task and task.base.is_chosen):
            with suppress(SetupError):  # The first command will say what is wrong.
                async with project.store_in_use():
                    now = await project.snapshot()
                    is_settled = task and (self.has_copy or task.base.is_chosen or task.has_commits)
                    start = (
                        task.start
                        if task and is_settled
                        else await self._services.bases.default(now)
                    )
                    stale = await project.other_lock_files(start.commit, now)
        told, self._lock_files = self._lock_files, stale
        return briefing.other_lock_files(stale) if stale and stale != told else ""

    async def _apply_unreviewed(self) -> str:
        """Apply what needs no review. Returns what the scope's people should know of the rest."""
        task = self._paths.read_task()
        if task and not (
            await self._checkout.may_have_changed(task.ignored_copies) or task.is_edited
        ):
            return ""
        self._checkout.forget_last_look()
        async with self._opened() as current:
            self._written, said = await self._shared_folder.apply(current)
        if self._written:
            # What was applied is now the operator's. If they revert it, it must not come back.
            with suppress(SetupError):
                async with self._opened() as current:
                    self._note = await self._follow(current)
        return said

    async def _note_earlier_work(self) -> None:
        """After a move or a restart, keep what the copy holds from passing for this turn's."""
        if self._changes is not None or self._is_shared:
            return
        self._changes = {}
        if (task := self._paths.read_task()) and task.is_edited:
            with suppress(SetupError):
                async with self._project.store_in_use():
                    changes = await self._checkout.changes(task.start.files, task.ignored_copies)
                self._changes = changes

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
                changes = await self._checkout.changes(task.start.files, task.ignored_copies)
        if changes is None:
            self._checkout.forget_last_look()
        else:
            before, self._changes = self._changes or {}, changes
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

    async def _halt(self) -> None:
        self._masks = None
        await self.sandbox.stop()
