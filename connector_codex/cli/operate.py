"""`status`, `doctor` and `login`: looking after a peer from outside."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import mesh
from connector_codex.broker.record import running_in
from connector_codex.cli.config.connection import names_a_mesh
from connector_codex.cli.config.destination import person_member
from connector_codex.cli.config.flags import MeshFlags
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.programs import find_nats_server
from connector_codex.cli.records import moment
from connector_codex.cli.tables import table
from connector_codex.errors import SetupError
from connector_codex.host.store.status import ScopeStatus, read_status
from connector_codex.runtime import Check, check_workspace, diagnose, login_command
from connector_codex.settings import CodexSettings, Settings
from connector_codex.state import StateFolder
from mesh import Access, MeshError


def status(state_dir: Path, *, as_json: bool) -> None:
    report = read_status(state_dir)
    if as_json:
        print(json.dumps({**asdict(report), "state_dir": str(state_dir)}))
        return
    peer = f"{report.name} ({report.principal}) is {'running' if report.running else 'stopped'}"
    print(table([("Peer", peer), ("State", state_dir)]), end="\n\n")
    headings = ("NAME", "SCOPE", "OPEN", "TURNS", "TOKENS", "MODEL", "LAST ACTIVE")
    print(table([headings, *map(_row, report.scopes)]) if report.scopes else "No messages yet.")


def _row(scope: ScopeStatus) -> tuple[object, ...]:
    when = scope.last_active and moment(scope.last_active)
    counts = scope.open_requests, scope.turns, f"{scope.tokens:,}"
    return scope.name, scope.scope, *counts, scope.model, when


async def doctor(settings: Settings, where: MeshFlags, *, as_json: bool) -> ExitCode:
    checks = [
        *_check_state(settings.codex),
        *await diagnose(settings.codex),
        await _check_broker(settings, where),
    ]
    healthy = all(check.ok for check in checks)
    if as_json:
        print(json.dumps({"ok": healthy, "checks": [asdict(check) for check in checks]}))
    else:
        print(table(("ok" if c.ok else "FAIL", c.name, _finding(c)) for c in checks))
    return ExitCode.DONE if healthy else ExitCode.CANNOT_RUN


def _finding(check: Check) -> str:
    return f"{check.detail}. {check.remedy}" if check.remedy else check.detail


def _check_state(settings: CodexSettings) -> list[Check]:
    try:
        check_workspace(settings.workspace, settings.state_dir)
    except SetupError:
        return []  # It may be no place to write to, which the workspace's check says.
    folder = StateFolder(settings.state_dir)
    try:
        folder.create()
        in_use = folder.in_use()
    except SetupError as error:
        return [Check("state folder", False, str(error))]
    return [Check("state folder", True, f"{folder.path}{', in use' if in_use else ''}")]


async def _check_broker(settings: Settings, where: MeshFlags) -> Check:
    try:
        if not (access := _mesh_meant(settings, where)):
            return Check("broker", True, f"none is named; `up` starts {find_nats_server()}")
        # On an open mesh a stranger, so as to leave the peer's own inbox alone.
        member = settings.member if access.authenticated else person_member(access, "doctor")
        async with mesh.connect(access, member):
            servers = ", ".join(map(access.spelled, access.servers))
            return Check("broker", True, f"space {access.space} on {servers}")
    except (MeshError, SetupError) as error:
        return Check("broker", False, str(error))


def _mesh_meant(settings: Settings, where: MeshFlags) -> Access | None:
    if names_a_mesh(where):
        return settings.access
    if running := running_in(settings.codex.workspace):
        return running[1].access
    return mesh.local_mesh()


def login(settings: Settings, arguments: list[str]) -> NoReturn:
    argv, env = login_command(settings.codex)
    print(f"Logging in the peer of {settings.codex.state_dir}", file=sys.stderr)
    os.execve(argv[0], [*argv, *arguments], env)
