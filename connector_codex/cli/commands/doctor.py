"""`doctor`: check a peer's set-up, and spend no tokens."""

import json
from dataclasses import asdict
from functools import partial

import mesh
from connector_codex import folders
from connector_codex.broker.record import LOOPBACK, running_in
from connector_codex.cli.commands.up import find_nats_server
from connector_codex.cli.config.connection import stated
from connector_codex.cli.config.destination import person_member
from connector_codex.cli.config.flags import DoctorFlags, MeshFlags, UpFlags
from connector_codex.cli.config.resolve import for_the_operator_alone
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import settings_to_start
from connector_codex.cli.tables import table
from connector_codex.errors import SetupError
from connector_codex.runtime import Check, check_workspace, diagnose
from connector_codex.settings import CodexSettings, Settings
from connector_codex.state import StateFolder
from mesh import Access, MeshError


def run(flags: Sources[DoctorFlags]) -> ExitCode:
    settings = settings_to_start(flags)
    if _is_for_local_up(settings.codex, flags):
        settings = for_the_operator_alone(settings, flags.merged)
    return run_until_stopped(partial(_check_all, settings, flags))


def _is_for_local_up(settings: CodexSettings, flags: Sources[DoctorFlags]) -> bool:
    """Whether the peer to check is that of an `up` which listens only on this machine."""
    if running := running_in(settings.workspace):
        return running[0] == settings.state_dir and running[1].host == LOOPBACK
    is_ups = settings.state_dir == folders.up_folder(settings.workspace)
    return is_ups and not flags.file.flags(UpFlags, "up").listen


async def _check_all(settings: Settings, flags: Sources[DoctorFlags]) -> ExitCode:
    checks = [
        *_check_state(settings.codex),
        *await diagnose(settings.codex),
        await _check_broker(settings, flags),
    ]
    healthy = all(check.ok for check in checks)
    if flags.merged.json:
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


async def _check_broker(settings: Settings, flags: Sources[MeshFlags]) -> Check:
    try:
        if not (access := _mesh_to_check(settings, flags)):
            return Check("broker", True, f"none is named; `up` starts {find_nats_server()}")
        # On an open mesh, join under another identity, to leave the peer's inbox alone.
        member = settings.member if access.authenticated else person_member(access, "doctor")
        async with mesh.connect(access, member):
            servers = ", ".join(map(access.spelled, access.servers))
            return Check("broker", True, f"space {access.space} on {servers}")
    except (MeshError, SetupError) as error:
        return Check("broker", False, str(error))


def _mesh_to_check(settings: Settings, flags: Sources[MeshFlags]) -> Access | None:
    if stated(flags):
        return settings.access
    if running := running_in(settings.codex.workspace):
        return running[1].access
    return mesh.local_mesh()
