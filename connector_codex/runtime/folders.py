"""Which folder each scope works in, and the sandbox around it."""

from pathlib import Path

import structlog

from connector_codex.runtime import scratch
from connector_codex.runtime.config.hooks import Hooks
from connector_codex.runtime.faults import Fault, writing
from connector_codex.runtime.git import Checkout
from connector_codex.runtime.paths import real, within
from connector_codex.runtime.rules import access
from connector_codex.runtime.sandbox import Confinement, Sandbox
from connector_codex.runtime.workspace import check_workspace
from connector_codex.settings import CodexSettings, WorkspaceMode

log = structlog.get_logger()


def check_folders(settings: CodexSettings) -> None:
    workspace = real(settings.workspace)
    check_workspace(workspace, settings.state_dir)
    if settings.workspace_mode is WorkspaceMode.ISOLATED and not (workspace / ".git").exists():
        raise Fault(
            f"--workspace-mode isolated clones the workspace, but {workspace} has no .git",
            "Name the top of a git repository with --workspace.",
        )


class Folders:
    def __init__(self, settings: CodexSettings, sandbox: Sandbox, hooks: Hooks | None) -> None:
        self.isolated = settings.workspace_mode is WorkspaceMode.ISOLATED
        self._state = real(settings.state_dir)
        self._workspace = real(settings.workspace)
        self._moves_threads = settings.workspace_given
        self._sandbox = sandbox
        self._hooks = hooks
        self.usual = self._confine(self._workspace)
        """The sandbox around the workspace, worked out once for all the scopes that share it."""
        sandbox.check_flags(self.usual)
        shared = settings.workspace_mode is WorkspaceMode.SHARED
        if shared and access(self.usual.rules, self._workspace) != "write":
            log.warning("workspace.top_read_only", why="it is on PATH, or on the peer's sys.path")

    def confinement(self, scope: str, saved: Path | None) -> Confinement:
        """`saved` is the folder that the scope's thread was last in."""
        if self.isolated:
            checkout = self.checkout(scope)
            return self._confine(checkout.folder, checkout.repository)
        if (
            saved is None
            or saved == self._workspace
            or self._moves_threads
            or within(saved, [self.checkout(scope).root])
        ):
            return self.usual
        self._check_saved(saved)
        return self._confine(saved)

    def scratch(self, scope: str, confinement: Confinement) -> Path:
        own = self._state / "scratch" / scope
        scratch.create(own, confinement.git_files)
        return own

    def discard(self, scope: str) -> None:
        scratch.remove(self._state / "scratch" / scope)

    def checkout(self, scope: str) -> Checkout:
        return Checkout(self._state / "checkouts" / scope)

    async def provide_checkout(self, scope: str) -> None:
        checkout = self.checkout(scope)
        if checkout.root.exists():
            if checkout.repository == self._workspace or not self._moves_threads:
                return
            checkout.set_aside()
        await checkout.create(self._workspace)

    def _confine(self, folder: Path, origin: Path | None = None) -> Confinement:
        with writing(self._state):
            trusted = self._hooks.programs(folder) if self._hooks else ()
            return self._sandbox.around(folder, project=origin or folder, trusted=trusted)

    def _check_saved(self, folder: Path) -> None:
        remedy = "Send /new, or ask the operator to start the peer with --workspace."
        try:
            check_workspace(folder, self._state)
        except Fault as fault:
            raise Fault(
                f"This conversation's folder is gone or unsafe: {folder}", remedy
            ) from fault
        # Other scopes could swap such a folder for a link, and so open any place to this one.
        if real(folder) != folder or access(self.usual.rules, folder.parent) == "write":
            raise Fault(f"This conversation's folder may have been replaced: {folder}", remedy)
