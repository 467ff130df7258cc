"""`cancel`, `attach` and `prune`: stepping into a peer's work, through its control socket."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp

from connector_codex.cli.exits import ExitCode
from connector_codex.cli.records import scopes_called
from connector_codex.errors import SetupError
from connector_codex.host.cleanup import Pruned, prune_at_rest
from connector_codex.host.control.keys import Keys
from connector_codex.host.request import ScopeId
from connector_codex.host.store.status import ScopeStatus, read_status, reading
from connector_codex.runtime.config.binary import find_binary
from connector_codex.settings import CodexSettings
from connector_codex.state import StateFolder
from connector_codex.text import one_line

_TUI_CONFIG = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
history.persistence = "none"
tui.show_tooltips = false
"""


async def call(state_dir: Path, path: str, **body: object) -> Any:
    folder = StateFolder(state_dir)
    if not folder.in_use():
        remedy = "Start it, or give this command the flags that you give `join`."
        raise SetupError(f"No peer is running on {state_dir}", remedy)
    headers = {"Authorization": Keys.of(folder).authorization}
    try:
        with folder.socket_address() as address:
            async with (
                aiohttp.ClientSession(
                    connector=aiohttp.UnixConnector(address), timeout=aiohttp.ClientTimeout()
                ) as session,
                session.post(f"http://peer{path}", json=body, headers=headers) as response,
            ):
                if not response.ok:
                    raise SetupError(await response.text())
                return await response.json()
    except aiohttp.ClientError:
        remedy = "If it is starting or stopping, try again. Otherwise restart it."
        raise SetupError(f"The peer on {state_dir} does not answer", remedy) from None


async def cancel(state_dir: Path, named: str) -> None:
    scope = _meant(state_dir, named)
    print(one_line((await call(state_dir, "/cancel", scope=scope.scope))["text"]))


async def thread_to_attach(state_dir: Path, named: str | None) -> str:
    await call(state_dir, "/work")
    scope = _meant(state_dir, named)
    if not scope.thread:
        raise SetupError(f"{_label(scope)} has no thread just now", "Attach once it has a turn.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise SetupError("`attach` needs a terminal", "`watch` and `history` do not.")
    print(f"{_label(scope)}: Esc or Ctrl-C stops its turn, and /quit leaves.", file=sys.stderr)
    return Keys.of(StateFolder(state_dir)).thread_of(ScopeId.parse(scope.scope))


def attach(settings: CodexSettings, thread: str) -> ExitCode:
    """The interface gets an empty home: it is to have no login, tools or history of its own."""
    program = find_binary(settings.codex_bin).path
    with (
        StateFolder(settings.state_dir).socket_address() as address,
        tempfile.TemporaryDirectory(prefix="attach-", dir=settings.state_dir) as home,
    ):
        Path(home, "config.toml").write_text(_TUI_CONFIG)
        argv = [str(program), "resume", thread, "--remote", f"unix://{address}"]
        with subprocess.Popen(argv, env=os.environ | {"CODEX_HOME": home}, cwd=home) as tui:
            for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(each, lambda number, _: tui.send_signal(number))
    print("That address is closed now. Use `cotal-codex attach` or `cancel`.", file=sys.stderr)
    return ExitCode.CANNOT_RUN if tui.returncode else ExitCode.DONE


def _meant(state_dir: Path, named: str | None) -> ScopeStatus:
    """Of those that the name fits, the one with work in hand, or else the latest."""
    scopes = read_status(state_dir).scopes
    if named is not None:
        with reading(state_dir) as db:
            called = {*map(str, scopes_called(db, named))}
        scopes = [each for each in scopes if each.scope in called]
    busy = [each for each in scopes if each.open_requests]
    if len(busy) > 1:
        choices = ", ".join(map(_label, busy))
        raise SetupError(f"Several conversations have work in hand. Name one by its id: {choices}.")
    if not scopes:
        raise SetupError("There is no conversation yet", "Send the peer a message first.")
    return (busy or scopes)[0]


def _label(scope: ScopeStatus) -> str:
    return one_line(f"{scope.name} ({scope.scope})" if scope.name else scope.scope)


async def prune(settings: CodexSettings, *, age: float, dry_run: bool) -> None:
    status, before = read_status(settings.state_dir), time.time() - age
    if status.running:
        pruned = Pruned(**await call(settings.state_dir, "/prune", before=before, dry_run=dry_run))
    else:
        pruned = await prune_at_rest(settings, before=before, dry_run=dry_run)
    labels = {each.scope: _label(each) for each in status.scopes}
    removed, keeps = ("Would remove", "Would keep") if dry_run else ("Removed", "Kept")
    lines = [
        *(f"{removed} the thread of {labels.get(each, each)}." for each in pruned.conversations),
        *(f"{removed} the copy of {labels.get(each, each)}." for each in pruned.copies),
    ]
    if count := pruned.stray_threads:
        lines.append(f"{removed} {count:,} abandoned thread{'s' * (count > 1)}.")
    if count := pruned.turns:
        lines.append(f"{removed} the text of {count:,} turn{'s' * (count > 1)} from the history.")
    lines += [
        f"{keeps} the copy of {labels.get(each, each)}. {why}" for each, why in pruned.kept.items()
    ]
    print("\n".join(map(one_line, lines)) or "Nothing is that old.")
