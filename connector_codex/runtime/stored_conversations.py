"""What Codex and the sandboxes have left in a state folder, for whoever comes to clear it out."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from connector_codex import app_server
from connector_codex.errors import SetupError
from connector_codex.runtime.codex import CLIENT, databases_in
from connector_codex.runtime.config.binary import find_binary
from connector_codex.runtime.config.profile import Profile
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.workspace import Workspaces
from connector_codex.settings import CodexSettings
from connector_codex.state import StateFolder
from connector_codex.system.disk import remove
from connector_codex.system.paths import real


@dataclass(frozen=True)
class StoredConversations:
    """A peer's Codex home and workspaces, for `prune` and `apply`, which may run without it."""

    settings: CodexSettings

    @property
    def _home(self) -> Path:
        return real(self.settings.state_dir) / "codex"

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[app_server.AppServer]:
        """Run a Codex on the private home as the peer left it.

        It needs no login, and runs no turn.
        """
        argv = [str(find_binary(self.settings.codex_bin).path), "app-server"]
        async with AsyncExitStack() as stack:
            # An empty home would later be taken for one that 0.1.0 left.
            if not (home := self._home).exists():
                home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home.parent)))
            env = {"CODEX_HOME": str(home), "HOME": str(home), "PATH": os.defpath}
            try:
                launch = app_server.launch(argv, env=env, cwd=home, **CLIENT)
                server = await stack.enter_async_context(launch)
            except app_server.AppServerError as error:
                remedy = "Run `cotal-codex doctor`."
                raise SetupError(f"Codex did not start: {error}", remedy) from error
            yield server

    def databases(self) -> list[Path]:
        return databases_in(self._home)

    def workspaces(self) -> Workspaces:
        """Open the scopes' copies as the peer does, with all the paths that it protects."""
        protected = Protected.named_in(
            StateFolder(self.settings.state_dir).load_settings(self.settings)
        )
        return Workspaces(
            self.settings, find_binary(self.settings.codex_bin), Profile({}), protected
        )


async def drop_leftovers(state: Path) -> None:
    """Delete what the next launch would delete anyway. No peer may be running on the folder."""
    await remove(*state.glob("drafts/*"), *state.glob("codex/logs_*.sqlite*"))
