"""Which folder of the operator's each scope works on, and clearing away what scopes leave."""

import hashlib
import secrets
import sys
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from pathlib import Path

import anyio
import structlog

from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.config.binary import Binary
from connector_codex.runtime.config.hooks import Hooks
from connector_codex.runtime.config.profile import Profile
from connector_codex.runtime.config.skills import operators_skills
from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import Git
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.sandbox.bubblewrap import Bubblewrap
from connector_codex.runtime.sandbox.path_rules import access
from connector_codex.runtime.sandbox.plan import Launcher
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.sandbox.pool import SandboxPool
from connector_codex.runtime.sandbox.sandbox import TurnHooks
from connector_codex.runtime.sandbox.seatbelt import Seatbelt
from connector_codex.runtime.workspace.bases import Bases
from connector_codex.runtime.workspace.branch import Branches, owners_note
from connector_codex.runtime.workspace.checkout import SharedParts
from connector_codex.runtime.workspace.checks import check_workspace
from connector_codex.runtime.workspace.idle_copies import SPARE, IdleCopies
from connector_codex.runtime.workspace.instructions import USUAL, Instructions
from connector_codex.runtime.workspace.listing import Selection
from connector_codex.runtime.workspace.objects import ObjectStore
from connector_codex.runtime.workspace.project import Project
from connector_codex.runtime.workspace.push import Pusher
from connector_codex.runtime.workspace.repository import (
    Repository,
    holds_most_files,
    short,
    top_of,
)
from connector_codex.runtime.workspace.task import ScopePaths
from connector_codex.runtime.workspace.upgrade import released_record
from connector_codex.runtime.workspace.workspace import Services, Workspace
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.system.disk import remove
from connector_codex.system.paths import read_plain_file, real, within

log = structlog.get_logger()

_GONE = "~gone"
"""In the name of a folder that is being deleted."""


class Workspaces:
    def __init__(
        self,
        settings: CodexSettings,
        binary: Binary,
        profile: Profile,
        protected: Protected,
        hooks: Hooks | None = None,
    ) -> None:
        self.state = real(settings.state_dir)
        self.temp = self.state / "drafts"
        """The folder for temporary files, which each start of the peer empties."""
        self._settings = settings
        self._profile = profile
        self._protected = protected.adding(installed=(binary.install, *binary.launchers))
        self._hooks = hooks
        self._launcher = launcher_for(binary, self.temp)
        self._pool = SandboxPool(settings)
        self._services: dict[Path, Services] = {}
        self.usual = self._services_for(real(settings.workspace))
        self.idle = IdleCopies(ScopePaths(self.state, SPARE), self.usual, self.saved)

    def open(self, scope: str, saved: Path | None, hooks: TurnHooks, greeting: Json) -> Workspace:
        """`saved` is the folder that the scope's thread was last in."""
        paths, services = ScopePaths(self.state, scope), self.usual
        saved = project_of(self.state, scope, saved)
        is_pinned = saved and not self._settings.workspace_given and not self._has_moved(saved)
        if saved and is_pinned and saved != services.project.folder:
            self._check_saved(saved)
            services = self._services_for(saved)
        copied, folder = _recorded_folder(paths), services.project.folder
        if copied and copied != folder:
            if self._has_moved(copied):
                self._follow_move(paths)
            elif _set_aside(paths):
                hooks.tell(
                    "I now work on another project. This conversation's earlier files were set "
                    "aside, and my operator can find them in the state folder's copies/."
                )
        workspace = Workspace(
            paths, services, self._settings, self._pool, hooks, greeting, self.idle
        )
        self.idle.loaded[scope] = workspace
        return workspace

    def has_task(self, scope: str) -> bool:
        """Whether the scope has a copy, or a branch to make one from."""
        return ScopePaths(self.state, scope).copy.exists() or bool(branch_of(self.state, scope))

    def saved(self, scope: str) -> Workspace:
        """The scope's workspace for a command of the operator's, which runs no turn."""
        paths = ScopePaths(self.state, scope)
        folder = _recorded_folder(paths) or self.usual.project.folder
        if self._has_moved(folder):
            self._follow_move(paths)
            folder = self.usual.project.folder
        check_workspace(folder, self.state)
        return Workspace(
            paths, self._services_for(folder), self._settings, self._pool, _Nobody(), {}
        )

    async def remote_default_branch(self) -> str | None:
        """Fetch, and name the remote's default branch. Raises `SetupError` if that fails."""
        project = self.usual.project
        if not (mirror := project.mirror):
            return None
        async with project.store_in_use():
            await mirror.fetch()
            return short(mirror.default_branch(await mirror.refs()) or "") or None

    async def clear_temp(self) -> None:
        """Clear up after a crash. Nothing else may be using the state folder."""
        await remove(*self.temp.glob("*"))

    async def clear_scratch(self, scope: str) -> None:
        """Drop a scope's HOME and /tmp, with the files that senders attached. Its copy stays.

        They are renamed before anything waits, so a message that comes meanwhile gets new ones.
        """
        paths, gone = ScopePaths(self.state, scope), f"{scope}{_GONE}{secrets.token_hex(4)}"
        renamed = []
        for folder in (paths.home, paths.temp):
            with suppress(OSError):
                renamed.append(folder.rename(folder.with_name(gone)))
        # In 0.2.0's shared mode the scope had a `.git` there, whose stash may still be wanted.
        await remove(*renamed, paths.records / "attachment", self.state / "histories" / scope)

    async def tidy(self) -> None:
        half_deleted = (
            f for kind in ("scratch", "tmp") for f in self.state.glob(f"{kind}/*{_GONE}*")
        )
        await remove(*await anyio.to_thread.run_sync(lambda: [*half_deleted]))
        for services in [*self._services.values()]:
            await services.project.store.prune()
            await services.shared.remove_unused()
            if services.project.mirror:
                await services.project.mirror.tidy()

    def _services_for(self, folder: Path) -> Services:
        if folder in self._services:
            return self._services[folder]
        settings, profile, mode = self._settings, self._profile, self._settings.workspace_mode
        git = Git.find(outside=folder)
        top = top_of(folder, git)
        skills = operators_skills(settings.skills)
        protected = self._protected.adding(
            trusted=self._hooks.programs(folder) if self._hooks else []
        )
        policy = Policy(
            settings,
            self._launcher,
            protected,
            folder=folder,
            top=top,
            temp=self.temp,
            skills=[*skills],
        )
        selection = Selection(
            folder,
            top,
            secrets=policy.protected.secret,
            includes=[
                *settings.include,
                *(p for p in (*settings.allow_read, *skills) if real(p) != top),
            ],
            gives_uncommitted=mode is not WorkspaceMode.ISOLATED,
        )
        remote = settings.remote if folder == real(settings.workspace) else None
        project = Project(
            selection, git, ObjectStore(self._store_of(folder), git, self.temp), remote
        )
        pusher = None
        if project.mirror and project.repository:
            pusher = Pusher(project.mirror, project.repository, settings.allow_ci_changes)
        bases = Bases(
            project, settings.base, settings.allow_refs, follows_folder=mode is WorkspaceMode.SHARED
        )
        file_names = (*USUAL, *profile.instruction_files)
        instructions = Instructions(
            project, file_names, profile.instruction_bytes, [*skills.values()]
        )
        self._services[folder] = Services(
            project,
            bases,
            Branches(project),
            policy,
            instructions,
            SharedParts(project, policy, self.state),
            pusher,
        )
        return self._services[folder]

    def _store_of(self, folder: Path) -> Path:
        """A project that has moved takes its store with it, and leaves a link in its place."""
        store = self.state / "stores" / _store_name(folder)
        if store.is_symlink() and folder.exists():  # It is back, or this is another project.
            store.unlink()
        for task in () if store.exists() else self.state.glob("records/*"):
            old = _recorded_folder(ScopePaths(self.state, task.name))
            if old and has_moved(self.state, old, folder):
                with writing(self.state):
                    (was := real(store.with_name(_store_name(old)))).rename(store)
                    was.symlink_to(store.name)
                break
        return store

    def _has_moved(self, old: Path) -> bool:
        """Whether the peer's workspace is the project that used to be in this folder."""
        new = self.usual.project
        return (
            old != new.folder and real(new.store.path.with_name(_store_name(old))) == new.store.path
        )

    def _follow_move(self, paths: ScopePaths) -> None:
        if task := paths.read_task():
            paths.write_task(task.but(folder=str(self.usual.project.folder)))

    def _check_saved(self, folder: Path) -> None:
        remedy = "Send /new, or ask the operator to start the peer with --workspace."
        try:
            check_workspace(folder, self.state)
        except SetupError as fault:
            raise SetupError(
                f"This conversation's folder is gone or unsafe: {folder}", remedy
            ) from fault
        # Other scopes could swap such a folder for a link, and so open any place to this one.
        if real(folder) != folder or access(self.usual.policy.rules, folder.parent) == "write":
            raise SetupError(f"This conversation's folder may have been replaced: {folder}", remedy)


def launcher_for(binary: Binary, temp: Path) -> Launcher:
    return Seatbelt(binary, temp) if sys.platform == "darwin" else Bubblewrap(binary)


def project_of(state: Path, scope: str, saved: Path | None) -> Path | None:
    """The folder that a scope is tied to: by its thread, last in `saved`, or else by its work."""
    if saved and not within(saved, [state]):
        return saved
    paths = ScopePaths(state, scope)
    if task := paths.read_task():
        return Path(task.folder) if task.is_edited or task.has_commits else None
    record = released_record(paths)
    has_work = record.get("edited") or record.get("tip") or not record.get("footing")
    return Path(record["workspace"]) if record and has_work else None


def branch_of(state: Path, scope: str) -> str | None:
    """The name of the branch that the scope's task has been committed to."""
    paths = ScopePaths(state, scope)
    task = paths.read_task()
    ref = (task.branch and task.branch.ref) if task else released_record(paths).get("branch")
    return short(ref) if isinstance(ref, str) else None


def scopes_of_branch(state: Path, name: str) -> set[str]:
    """The scopes that have committed to the branch, whatever task they are on now."""
    notes = (owners_note(store, f"refs/heads/{name}") for store in state.glob("stores/*"))
    return {scope for note in notes for scope in read_plain_file(note).split()}


def state_of_work(state: Path, scope: str) -> str:
    """How the scope's work last stood: uncommitted, committed, merged, or no changes."""
    paths = ScopePaths(state, scope)
    if task := paths.read_task():
        is_edited = task.is_edited or not task.is_published
    else:
        is_edited = bool(released_record(paths).get("edited"))
    if is_edited:
        return "uncommitted"
    if task and task.branch and task.branch.merged:
        return "merged"
    return "committed" if branch_of(state, scope) else "no changes"


def has_moved(state: Path, old: Path, new: Path) -> bool:
    """Whether the folder `old` is gone, and `new` has the commits or files last seen there."""
    store = state / "stores" / _store_name(old)
    if old == new or old.exists() or not store.exists():
        return False
    git = Git.find(outside=new)
    repository = Repository.find(git, top_of(new, git))
    git = git.using(GIT_DIR=store)
    return repository.shares_history_with(git) if repository else holds_most_files(new, git)


class _Nobody:
    """The `TurnHooks` of a workspace that runs no turn."""

    async def may_reach(self, host: str) -> bool:
        return False

    async def may_use(self, server: str, tool: str, arguments: Json) -> bool:
        return False

    def tell(self, text: str) -> None:
        log.info("workspace.notice", text=text)

    def waiting(self, reason: str) -> AbstractAsyncContextManager[None]:
        return nullcontext()


def _store_name(folder: Path) -> str:
    return hashlib.sha256(bytes(folder)).hexdigest()[:16]


def _recorded_folder(paths: ScopePaths) -> Path | None:
    folder = task.folder if (task := paths.read_task()) else released_record(paths).get("workspace")
    return Path(folder) if folder else None


def _set_aside(paths: ScopePaths) -> bool:
    """Keep a copy of another project, which may hold work. Returns whether there was one."""
    aside = ScopePaths(paths.state, f"{paths.scope}~{secrets.token_hex(4)}")
    with writing(paths.state):
        if had_copy := paths.copy.exists():
            paths.copy.rename(aside.copy)
            log.warning("copy.set_aside", scope=paths.scope, to=str(aside.copy))
        paths.records.rename(aside.records)
    return had_copy
