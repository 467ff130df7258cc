"""`attach`: Codex's own terminal interface, on one of the peer's conversations."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio

from connector_codex.cli.config.flags import WhichPeerFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.control import call
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import saved_settings
from connector_codex.cli.scopes import label, one_scope
from connector_codex.errors import SetupError
from connector_codex.host.control.keys import ControlKeys
from connector_codex.host.request import ScopeId
from connector_codex.runtime.config.binary import find_binary
from connector_codex.settings import FORGE_TOKEN, CodexSettings
from connector_codex.state import StateFolder

_TUI_CONFIG = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
history.persistence = "none"
tui.show_tooltips = false
"""
_OFFLINE = {"HTTPS_PROXY": "http://127.0.0.1:0", "NO_PROXY": "", "no_proxy": ""}
"""A proxy that cannot be reached. No setting keeps the interface from asking GitHub for news."""


def run(named: str | None, flags: Sources[WhichPeerFlags]) -> ExitCode:
    settings = saved_settings(flags)
    return _open_interface(settings, anyio.run(_thread_to_attach, settings.state_dir, named))


async def _thread_to_attach(state_dir: Path, named: str | None) -> str:
    await call(state_dir, "/work")
    scope = one_scope(state_dir, named)
    if not scope.thread:
        raise SetupError(f"{label(scope)} has no thread just now", "Attach once it has a turn.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise SetupError("`attach` needs a terminal", "`watch` and `history` do not.")
    print(f"{label(scope)}: Esc or Ctrl-C stops its turn, and /quit leaves.", file=sys.stderr)
    return ControlKeys.of(StateFolder(state_dir)).thread_of(ScopeId.parse(scope.scope))


def _open_interface(settings: CodexSettings, thread: str) -> ExitCode:
    """Run Codex's interface with an empty home, so that it has no login, tools or history."""
    program = find_binary(settings.codex_bin).path
    with (
        StateFolder(settings.state_dir).socket_address() as address,
        tempfile.TemporaryDirectory(prefix="attach-", dir=settings.state_dir) as home,
    ):
        Path(home, "config.toml").write_text(_TUI_CONFIG)
        argv = [str(program), "resume", thread, "--remote", f"unix://{address}"]
        env = os.environ | _OFFLINE | {"CODEX_HOME": home}
        env.pop(FORGE_TOKEN, None)
        with subprocess.Popen(argv, env=env, cwd=home) as tui:
            for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(each, lambda number, _: tui.send_signal(number))
    print("That address is closed now. Use `cotal-codex attach` or `cancel`.", file=sys.stderr)
    return ExitCode.CANNOT_RUN if tui.returncode else ExitCode.DONE
