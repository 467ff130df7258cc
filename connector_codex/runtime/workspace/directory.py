"""Which workspace each scope has, and clearing away what they leave."""

import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import structlog

from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.config.binary import Binary
from connector_codex.runtime.config.hooks import Hooks
from connector_codex.runtime.config.profile import Profile
from connector_codex.runtime.faults import writing
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.sandbox.bubblewrap import Bubblewrap
from connector_codex.runtime.sandbox.plan import Launcher
from connector_codex.runtime.sandbox.pool import SandboxPool
from connector_codex.runtime.sandbox.rules import access
from connector_codex.runtime.sandbox.sandbox import TurnHooks
from connector_codex.runtime.sandbox.seatbelt import Seatbelt
from connector_codex.runtime.workspace.migration import project_of_checkout
from connector_codex.runtime.workspace.record import Shelf
from connector_codex.runtime.workspace.scope import Workspace
from connector_codex.runtime.workspace.site import Site, check_workspace
from connector_codex.settings import CodexSettings
from connector_codex.system.disk import remove
from connector_codex.system.paths import real, within

log = structlog.get_logger()

_GONE = "~gone"
"""In the name of a folder that is being deleted."""


def launcher_for(binary: Binary, drafts: Path) -> Launcher:
    return Seatbelt(binary, drafts) if sys.platform == "darwin" else Bubblewrap(binary)


def project_of(state: Path, scope: str, saved: Path | None) -> Path | None:
    """The folder that a scope is tied to: by its thread, last in `saved`, or else by its work."""
    if saved and not within(saved, [state]):
        return saved
    if not (record := Shelf(state, scope).read()):
        return project_of_checkout(state, scope)
    return Path(record.workspace) if record.edited or record.tip or not record.footing else None


class Directory:
    """`scope`, wherever it appears, is a name that is safe in a path and in a git branch."""

    def __init__(
        self,
        settings: CodexSettings,
        binary: Binary,
        profile: Profile,
        protected: Protected,
        hooks: Hooks | None = None,
    ) -> None:
        self.state = real(settings.state_dir)
        self.drafts = self.state / "drafts"
        self._settings = settings
        self._pool = SandboxPool(settings.max_sandboxes)
        self._sites: dict[Path, Site] = {}
        self._site_at = partial(
            Site.at,
            settings=settings,
            binary=binary,
            launcher=launcher_for(binary, self.drafts),
            profile=profile,
            protected=protected,
            hooks=hooks,
        )
        self.usual = self.site(real(settings.workspace))

    def site(self, folder: Path) -> Site:
        if folder not in self._sites:
            self._sites[folder] = self._site_at(folder)
        return self._sites[folder]

    def open(self, scope: str, saved: Path | None, hooks: TurnHooks, greeting: Json) -> Workspace:
        """`saved` is the folder that the scope's thread was last in."""
        shelf = Shelf(self.state, scope)
        record, saved = shelf.read(), project_of(self.state, scope, saved)
        copied = Path(record.workspace) if record else None
        site = self.usual
        if saved and saved != site.project.folder and not self._settings.workspace_given:
            self._check_saved(saved)
            site = self.site(saved)
        if copied and copied != site.project.folder:
            _set_aside(shelf)
        return Workspace(shelf, site, self._settings, self._pool, hooks, greeting)

    async def recover(self) -> None:
        """Clear up after a crash. Nothing else may be using the state folder's drafts."""
        await remove(*self.drafts.glob("*"))

    async def discard(self, scope: str) -> None:
        """Drop a long idle scope's HOME and /tmp. Its copy stays.

        They are renamed before anything waits, so a message that comes meanwhile gets new ones.
        """
        shelf, gone = Shelf(self.state, scope), f"{scope}{_GONE}{time.time_ns()}"
        renamed = []
        for folder in (shelf.home, shelf.temp, shelf.history):
            with suppress(OSError):
                renamed.append(folder.rename(folder.with_name(gone)))
        await remove(*renamed)

    async def tidy(self) -> None:
        half_deleted = (
            folder
            for kind in ("scratch", "tmp", "histories")
            for folder in self.state.glob(f"{kind}/*{_GONE}*")
        )
        await remove(*await anyio.to_thread.run_sync(lambda: [*half_deleted]))
        for store in [site.project.store for site in self._sites.values()]:
            if store.path.exists():
                try:
                    await store.tidy()
                except SetupError as fault:
                    log.warning("store.not_tidied", cause=str(fault))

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


def _set_aside(shelf: Shelf) -> None:
    """A copy of another project may hold work that is nowhere else."""
    aside = Shelf(shelf.state, f"{shelf.scope}~{time.time_ns()}")
    with writing(shelf.state):
        if shelf.copy.exists():
            shelf.copy.rename(aside.copy)
            log.warning("copy.set_aside", scope=shelf.scope, to=str(aside.copy))
        shelf.notes.rename(aside.notes)
