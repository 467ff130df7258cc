"""`status`: whether a peer can serve, and its scopes with their open requests and usage."""

import json
from dataclasses import asdict
from pathlib import Path

import anyio

from connector_codex.cli.config.flags import StatusFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.control import call
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import find_peer
from connector_codex.cli.tables import local_time, table
from connector_codex.errors import SetupError
from connector_codex.host.store.status import ScopeStatus, read_status
from connector_codex.system import disk

PATIENCE = 15
"""Seconds for a running peer to say how it is."""

_STOPPED = "it is stopped"


def run(flags: Sources[StatusFlags]) -> ExitCode:
    state_dir = find_peer(flags)
    report = read_status(state_dir)
    fault = anyio.run(_fault, state_dir, report.running)
    code = ExitCode.FAILED if fault else ExitCode.DONE
    if flags.merged.json:
        print(json.dumps({**asdict(report), "fault": fault, "state_dir": str(state_dir)}))
        return code
    peer = f"{report.name} ({report.principal}) is {'running' if report.running else 'stopped'}"
    if fault and fault != _STOPPED:
        peer += f", and cannot serve: {fault}"
    print(table([("Peer", peer), ("State", state_dir)]), end="\n\n")
    headings = (
        "NAME",
        "SCOPE",
        "SUBJECT",
        "BRANCH",
        "WORK",
        "OPEN",
        "TURNS",
        "TOKENS",
        "MODEL",
        "LAST ACTIVE",
    )
    print(table([headings, *map(_row, report.scopes)]) if report.scopes else "No messages yet.")
    return code


async def _fault(state_dir: Path, is_running: bool) -> str | None:
    """Return why the peer cannot serve, or None if it can."""
    if disk.free_space(state_dir) < (disk.FULL if is_running else disk.ENOUGH):
        return "its disk is full"
    if not is_running:
        return _STOPPED
    with anyio.move_on_after(PATIENCE):
        try:
            fault: str | None = (await call(state_dir, "/health"))["fault"]
        except SetupError as error:
            return str(error)
        return fault
    return f"it has not answered in {PATIENCE} s"


def _row(scope: ScopeStatus) -> tuple[object, ...]:
    when = scope.last_active and local_time(scope.last_active)
    counts = scope.open_requests, scope.turns, f"{scope.tokens:,}"
    return (
        scope.name,
        scope.scope,
        scope.subject,
        scope.branch,
        scope.work,
        *counts,
        scope.model,
        when,
    )
