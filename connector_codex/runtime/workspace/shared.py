"""A scope that edits the operator's folder itself, with only a `.git` of its own."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.sandbox.machine import Provision
from connector_codex.runtime.sandbox.plan import Mount
from connector_codex.runtime.sandbox.policy import Quarters
from connector_codex.runtime.sandbox.rules import access
from connector_codex.runtime.workspace import names, report
from connector_codex.runtime.workspace.copied import Person, Result
from connector_codex.runtime.workspace.copy import tags_of
from connector_codex.runtime.workspace.files import Files
from connector_codex.runtime.workspace.history import History
from connector_codex.runtime.workspace.project import Snapshot
from connector_codex.runtime.workspace.record import Shelf
from connector_codex.runtime.workspace.site import Site
from connector_codex.runtime.workspace.store import beneath
from connector_codex.state import write_whole
from connector_codex.system.disk import size_of
from connector_codex.system.paths import read_plain_file, real, within

_OWN_GIT = Path("/run/git")


class Shared:
    def __init__(self, shelf: Shelf, site: Site, stop: Callable[[], Awaitable[None]]) -> None:
        """`stop` ends the scope's processes."""
        self._shelf = shelf
        self._site = site
        self._project = site.project
        self._stop = stop
        self._history = shelf.history / site.project.store.path.name
        self._covers: dict[Mount, int] | None = None

    @property
    def mount(self) -> Mount:
        folder = self._project.folder
        return Mount(folder, folder, access(self._site.policy.rules, folder) or "read")

    async def begin_turn(self) -> str:
        await self._site.guard.sweep()
        if self._covers is not None:
            if self._covers != await self._site.guard.mounts() or not self._history_is_there():
                await self._stop()
                self._covers = None
            else:
                await self._follow()
        return ""

    async def provide(self) -> Provision:
        shelf = self._shelf
        await self._site.guard.sweep()
        await self._follow()
        self._covers = await self._site.guard.mounts()
        own, env = self._own_git()
        more = [*self._rules_from_above(), *self._covers, *own]
        quarters = Quarters(
            home=shelf.home, temp=shelf.temp, project=self.mount, more=more, env=env
        )
        # What the folder gains while this sandbox lives counts against it, whoever wrote that.
        theirs = [self._project.folder, *[self._history] * self._history.exists()]
        folders = [shelf.home, shelf.temp, *theirs]
        return Provision(self._site.policy.plan(quarters), folders, await size_of(theirs))

    async def end_turn(self, people: Sequence[Person], *, patched: bool, patience: float) -> bool:
        return False

    async def status(self) -> str:
        return "shared with the whole team"

    async def diff(self, view: report.View) -> str:
        """What is not committed, whoever wrote it."""
        project, policy = self._project, self._site.policy
        if await self._site.guard.repository() is None:
            raise SetupError(
                "The workspace is not in a git repository", "There is no diff to show."
            )
        now, covers = await project.snapshot(), await self._site.guard.mounts()
        hidden = [
            *project.withheld,
            *(project.relative(m.target) for m in covers if m.access == "deny"),
        ]
        masks = [m for m in (*policy.host_mounts(), *covers) if within(m.target, [project.folder])]
        view_of_it = [Mount(project.folder, project.folder, "read"), *self._rules_from_above()]
        view_of_it += [mount for mount in masks if mount.access == "deny"]
        async with self._shelf.locked(), project.store.scratchpad() as store:
            files = Files(project.top, self._shelf.notes / "shared", store, policy, view_of_it)
            files.ignore(now.ignores)
            await files.compare_to(now.tree)
            unshown = [*hidden, *await self._submodules(now)]
            paths = [p for p in await files.changed(project.inner) if not beneath(p, unshown)]
            paths = [p for p in paths if names.is_template(p) or not names.is_env_file(p)]
            filtered = await project.repository.filters(paths) if project.repository else {}
            tree = await files.capture(now.tree, [p for p in paths if filtered.get(p) != "lfs"])
            return await report.show(store, project, now.tree, tree, view)

    async def commit(self, name: str | None, message: str, by: Person) -> Result:
        raise SetupError(
            "Only a conversation with a copy of its own can commit",
            "The operator can give it one with --workspace-mode copy.",
        )

    async def sync(self) -> Result:
        return Result("The folder is shared, so it is always up to date.")

    async def start_afresh(self) -> str:
        return "Files are as they were."

    def _history_is_there(self) -> bool:
        return self._project.repository is None or self._history.exists()

    async def _follow(self) -> None:
        """Keep the scope's HEAD at the operator's."""
        project = self._project
        if await self._site.guard.repository() is None:
            return
        note, now = self._shelf.notes / self._history.name, await project.snapshot()
        had = read_plain_file(note)
        if had == now.commit and self._history.exists():
            return
        store, policy = project.store, self._site.policy
        outside = [p for p in await store.entries(now.commit) if not beneath(p, [project.inner])]
        quiet = [*now.quiet, *outside, *await self._submodules(now)]
        if self._history.exists():
            with suppress(GitFailed):  # It is the model's to break.
                await History(self._history, store, policy).move_to(
                    now.commit, had=had, quiet=quiet
                )
        else:
            async with store.draft() as draft:
                (root := draft / "history").mkdir()
                history, tags = History(root, store, policy), await tags_of(project, now.commit)
                await history.create(now.commit, on=now.on, tags=tags, ignores=now.ignores)
                await history.index_as(now.commit, quiet)
                self._history.parent.mkdir(parents=True, exist_ok=True)
                root.rename(self._history)
        write_whole(note, now.commit)

    async def _submodules(self, now: Snapshot) -> list[str]:
        entries = await self._project.store.entries(now.commit)
        return [path for path, entry in entries.items() if entry.startswith("160000")]

    def _own_git(self) -> tuple[list[Mount], dict[str, str]]:
        """It covers the operator's, whose settings may hold a token and whose hooks they run."""
        theirs, own = self._project.top / ".git", self._history / ".git"
        if self._project.repository is None:
            is_there = real(theirs) == theirs and theirs.exists()
            return [Mount(theirs, theirs, "deny")] if is_there else [], {}
        mounts = [Mount(own, theirs, "write")]
        if theirs.is_file() and self._project.top == self._project.folder:  # A linked worktree.
            write_whole(pointer := self._shelf.notes / "pointer", f"gitdir: {_OWN_GIT}\n")
            mounts = [Mount(own, _OWN_GIT, "write"), Mount(pointer, theirs, "read")]
        if self._site.policy.launcher.seen_at(mounts[0]) == own:
            return mounts, {"GIT_DIR": str(own), "GIT_WORK_TREE": str(self._project.top)}
        return mounts, {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}

    def _rules_from_above(self) -> list[Mount]:
        """Of a larger repository's working files, git needs these, and the rest stay hidden."""
        above = self._site.instructions.folders[:-1]
        paths = [folder / name for folder in above for name in (".gitattributes", ".gitignore")]
        return [Mount(p, p, "read") for p in paths if real(p) == p and os.access(p, os.R_OK)]
