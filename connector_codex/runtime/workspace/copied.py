"""A scope that works on a copy: what happens around its turns, and what its commands do."""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.sandbox.sandbox import SandboxSpec
from connector_codex.runtime.workspace import delivery, migration, names, recovery, report
from connector_codex.runtime.workspace.branches import Branches
from connector_codex.runtime.workspace.copy import Copy
from connector_codex.runtime.workspace.files import TooMuch
from connector_codex.runtime.workspace.project import Snapshot, dated
from connector_codex.runtime.workspace.record import Record, Shelf
from connector_codex.runtime.workspace.repository import short
from connector_codex.runtime.workspace.site import Site
from connector_codex.runtime.workspace.work import Work, footing_on
from connector_codex.settings import WorkspaceMode
from connector_codex.system.disk import NoSpace, remove
from connector_codex.system.processes import run, utility

_CLOCK_TICK = 0.02
_MAX_PEOPLE = 20
_BRANCH_CONFLICTS = "The branch has new commits that conflict with the work"
_RENEWED = "Copied {} from the project again, and stopped whatever was running here."
_NOT_RENEWED = (
    "The project's dependencies have changed, but the peer's disk has no room to copy them. This "
    "conversation still has the old ones."
)

BEHIND = (
    "The project has changed since this conversation's copy was made. The copy has work of its "
    "own, so it has not followed. /sync brings it up to date."
)


@dataclass(frozen=True)
class Person:
    name: str
    principal: str

    def __str__(self) -> str:
        return f"{self.name} ({self.principal})"


@dataclass(frozen=True)
class Result:
    text: str
    conflicts: Sequence[str] = ()
    """Files that are left for the model to mend."""


class Copied:
    def __init__(
        self, shelf: Shelf, site: Site, mode: WorkspaceMode, stop: Callable[[], Awaitable[None]]
    ) -> None:
        """`stop` ends the scope's processes."""
        self.written: set[str] = set()
        """What the last look found to have changed since the turn began."""
        self._shelf = shelf
        self._site = site
        self._project = site.project
        self._is_read_only = mode is WorkspaceMode.READ_ONLY
        self.mounts = site.policy.scope_mounts(
            home=shelf.home, temp=shelf.temp, copy=shelf.copy, read_only=self._is_read_only
        )
        self._stop = stop
        self._is_behind = False
        self._changed: list[str] | None = None
        self._began = 0.0

    # Around a turn

    async def begin_turn(self) -> str:
        """Follow the project, or else return what the model should know."""
        self._is_behind, self.written, note = False, set(), ""
        if not self._shelf.copy.exists():
            await self._stop()
        elif not await self._is_current():
            try:
                async with self._opened() as (work, branches):
                    await self._follow(work, branches)
            except NoSpace:  # The turn goes on, since it may be the one that clears up.
                note = _NOT_RENEWED
        self._began = time.time()
        return BEHIND if self._is_behind else note

    async def provide(self) -> SandboxSpec:
        shelf = self._shelf
        if not shelf.copy.exists():
            async with self._opened() as (work, branches):
                await self._make(work, branches)
            self._began, self._changed = time.time(), []
        record = shelf.read()
        folders = [shelf.home, shelf.temp, shelf.copy]
        return SandboxSpec(
            self._site.policy.plan(self.mounts), folders, record.size if record else 0
        )

    async def end_turn(self, people: Sequence[Person], *, patched: bool, patience: float) -> bool:
        """Whether the turn changed files. Unless it `patched` some, we have to look."""
        if self._is_read_only or not self._shelf.copy.exists():
            return False
        changed, edited = True if patched else None, True
        if patched:
            self._changed = None
        else:
            with anyio.move_on_after(patience), suppress(SetupError):
                changed = await self._has_changed()
                edited = bool(self._changed)
        if changed is not False:
            await self._note(people, edited=edited)
        return bool(changed) and edited

    # Commands

    async def status(self) -> str:
        """At once, whatever else the scope is doing."""
        record = self._shelf.read()
        edited = bool(record and record.edited and self._shelf.copy.exists())
        if not (record and record.footing and (edited or record.tip)):
            return "as the project has them"
        branch = record.branch and short(record.branch)
        text = "changed, and not all committed" if edited else "committed"
        text += f" to {branch}" if branch else ""
        repository = await self._project.open()
        head = await repository.head() if repository else None
        moved = self._is_behind or head not in (None, record.footing.fork, record.tip)
        return f"{text}. The project has moved on since; /sync catches up" if moved else text

    async def diff(self, view: report.View) -> str:
        project = self._project
        if self._is_read_only:  # It has no work, so the operator's is all that there is to show.
            now = await project.snapshot()
            store = project.store
            committed = await store.graft(await store.tree_of(now.commit), now.quiet, now.tree)
            return await report.show(store, project, committed, now.tree, view)
        if not await self._has_begun():
            return report.NO_CHANGES
        async with self._opened() as (work, _):
            files = await work.whole(await work.copy.capture())
            return await report.show(
                work.copy.store, project, work.copy.footing.origin, files, view
            )

    async def commit(self, name: str | None, message: str, by: Person) -> Result:
        if self._is_read_only:
            remedy = "The operator can change that with --workspace-mode copy."
            raise SetupError("The workspace is read-only, so there is no work to commit", remedy)
        if not await self._has_begun():
            return Result(delivery.NOTHING_TO_COMMIT)
        async with self._opened() as (work, branches):
            now, record = await self._project.snapshot(), work.copy.record
            is_unrelated = await work.predates_history(now)
            if is_unrelated or await branches.tip(now) not in (None, record.tip):
                await self._make(work, branches)
                onto = now if is_unrelated else work.unmoved(now)
                if conflicts := await work.rebase(onto, await work.copy.capture()):
                    return Result(_BRANCH_CONFLICTS, conflicts)
            record.people = [*dict.fromkeys([by.name, *record.people])]
            text = await delivery.commit(
                work, branches, now, name=name, message=message, by=str(by)
            )
            return Result(text)

    async def sync(self) -> Result:
        if not await self._has_begun():
            return Result("This conversation has no work of its own, so it is up to date.")
        async with self._opened() as (work, branches):
            await self._make(work, branches)
            copy, now = work.copy, work.as_seen(await self._project.snapshot())
            was_current = await self._stands_on(now, work, branches)
            conflicts = () if was_current else await work.rebase(now, await copy.capture())
            renewed = await self._renew(copy, now)
            self._is_behind = False
            marked = await copy.store.unresolved(copy.footing.start, await copy.capture())
        said = [_RENEWED.format(names.listed(renewed))] if renewed else []
        if conflicts := sorted({*conflicts, *marked}):
            said.append("The project's changes conflict with the work")
        elif not was_current:
            said.append(
                f"This conversation's work is now on the project's commit {now.commit[:7]}."
            )
        return Result(" ".join(said) or "This conversation's copy is up to date.", conflicts)

    async def start_afresh(self) -> str:
        """For `/new`. Returns what has become of the files."""
        fresh = "Its files are the project's, as they are now."
        if not await self._has_begun():
            return fresh
        async with self._opened() as (work, branches):
            copy, now = work.copy, await self._project.snapshot()
            await self._make(work, branches)
            captured = await copy.capture()
            files = await work.whole(captured)
            if files != copy.footing.start and await work.is_anything(now, files):
                return "Its files stay as they were, since they hold work that is not committed."
            if copy.record.tip and await work.is_unbranched(now):
                return "Its files stay as they were, since no branch holds their work as it is."
            branch = copy.record.branch
            await work.rebase(now, captured, afresh=True)
            await self._renew(copy, now)
        self._is_behind = False
        return f"{fresh} The earlier work is on {short(branch)}." if branch else fresh

    async def apply(self, protected: Sequence[Path]) -> list[str]:
        """Returns the paths that changed, from the workspace."""
        project = self._project
        async with self._opened() as (work, _):
            changed = await delivery.apply(work, protected)
        return [os.path.relpath(project.top / path, project.folder) for path in changed]

    async def has_work(self) -> bool:
        async with self._opened() as (work, _):
            return await work.whole(await work.copy.capture()) != work.copy.footing.origin

    async def remove_if_home(self, *, dry_run: bool) -> bool:
        """Whether all its work is home, so that it can go. Nothing of the scope may be running."""
        shelf, store = self._shelf, self._project.store
        async with self._opened() as (work, _):
            if not await self._is_home(work):
                return False
            if not dry_run:
                async with store.draft() as draft:  # It goes by one rename, as it came.
                    with suppress(FileNotFoundError):
                        shelf.copy.rename(draft / "copy")
                    await remove(shelf.notes, draft / "copy")
                store.let_go(f"scope-{shelf.scope}")
        return True

    async def _is_home(self, work: Work) -> bool:
        copy, now = work.copy, await self._project.snapshot()
        if copy.exists and await copy.history.has_work_aside():
            return False
        files, footing = await work.whole(await copy.capture()), copy.footing
        if files == footing.start and copy.record.tip and not await work.is_unbranched(now):
            return True
        is_applied = files == copy.record.applied
        return is_applied or not await copy.store.lacking(now.tree, footing.origin, files)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[tuple[Work, Branches]]:
        await self._project.open()
        async with self._shelf.locked(), self._project.store.scratchpad() as store:
            copy = Copy(self._shelf, self._record(), self._project, store, self._site.policy)
            branches = Branches(copy)
            if copy.record.footing is None:
                await migration.adopt(copy, branches)
            elif not copy.is_kept:
                await recovery.recover(copy, branches)
            await copy.finish_moving()
            footing = copy.record.footing
            yield Work(copy, branches), branches
            if copy.record.footing != footing:
                self._changed = None if copy.record.edited else []

    async def _note(self, people: Sequence[Person], *, edited: bool) -> None:
        async with self._shelf.locked():
            record = self._record()
            before = record.model_copy()
            record.edited = edited
            record.credits = [*dict.fromkeys([*record.credits, *map(str, people)])]
            named = dict.fromkeys([*(person.name for person in people), *record.people])
            record.people = [*named][:_MAX_PEOPLE]
            if record != before:
                self._shelf.write(record)

    def _record(self) -> Record:
        return self._shelf.read() or Record(workspace=str(self._project.folder))

    async def _has_begun(self) -> bool:
        """Whether there is a copy, or a branch to make one from."""
        if self._shelf.copy.exists():
            return True
        if record := self._shelf.read():
            return record.tip is not None
        return await migration.has_branch(self._project, self._shelf.scope)

    async def _is_current(self) -> bool:
        """The usual case, which takes no lock and no sandbox."""
        record, now = self._record(), await self._project.snapshot()
        if record.pending or not (footing := record.footing):
            return False
        on_the_branch = now.branches.get(record.branch or "", record.tip) == record.tip
        has_extras = now.extras.items() <= record.extras.items()
        return (
            on_the_branch
            and has_extras
            and (now.commit, now.tree) == (footing.fork, footing.origin)
        )

    async def _stands_on(self, now: Snapshot, work: Work, branches: Branches) -> bool:
        same_branch = await branches.tip(now) in (None, work.copy.record.tip)
        return same_branch and not _has_moved(now, work.copy.record)

    async def _make(self, work: Work, branches: Branches) -> None:
        """From the scope's branch if it has one, and else from the project."""
        copy = work.copy
        if copy.exists:
            return
        now = await self._project.snapshot()
        if copy.record.tip is None:
            await copy.make(footing_on(now), now)
        else:
            await copy.make(copy.footing, now)
            await self._follow(work, branches, is_running=False)

    async def _follow(self, work: Work, branches: Branches, *, is_running: bool = True) -> None:
        copy, record = work.copy, work.copy.record
        now = work.as_seen(await self._project.snapshot())
        try:
            captured = await copy.capture()
        except (TooMuch, GitFailed):  # The turn must go on, since only the model can mend that.
            self._is_behind = _has_moved(now, record)
            return
        files = await work.whole(captured)
        if not await work.is_anything(now, files):
            await work.rebase(now, captured, afresh=True)
            await self._renew(copy, now, is_running=is_running)
            return
        footing = copy.footing
        if files == footing.start and await branches.tip(now) not in (None, record.tip):
            await work.rebase(work.unmoved(now), captured)
        self._is_behind = _has_moved(now, record)

    async def _renew(self, copy: Copy, now: Snapshot, *, is_running: bool = True) -> list[str]:
        """Returns what was replaced, of the things that git ignores."""
        copy.files.ignore(copy.ignores(now))
        if stale := copy.stale_extras(now):
            if is_running:
                await self._stop()
            await copy.renew_extras(now)
        return stale

    async def _has_changed(self) -> bool:
        """Most turns write nothing but caches, which a look at the dates shows most quickly."""
        copy = self._shelf.copy
        skipped = [word for name in names.NEVER_WORK for word in ("-o", "-name", name.rstrip("/"))]
        search = ("(", "-name", ".git", *skipped, ")", "-prune", "-o", "-cnewer")
        with dated(self._began - _CLOCK_TICK, self._project.store.drafts) as stamp:
            done = await run(utility("find", copy, *search, stamp, "-print0"))
        if not (found := done.out.split(b"\0")[:-1]):
            return False
        touched = {os.fsdecode(path).removeprefix(f"{copy}/") for path in found}
        async with self._opened() as (work, _):
            before, self._changed = self._changed, await work.copy.files.changed()
        gone = [path for path in self._changed if not os.path.lexists(copy / path)]
        differing = {*self._changed} ^ {*before} if before is not None else {*gone}
        self.written = differing | touched.intersection(self._changed)
        return bool(self.written)


def _has_moved(now: Snapshot, record: Record) -> bool:
    """Putting the scope's own work into the project does not move it on."""
    footing = record.footing
    assert footing
    return now.commit != footing.fork or now.tree not in (footing.origin, record.applied)
