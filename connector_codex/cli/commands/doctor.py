"""`doctor`: check a peer's set-up, and spend no tokens."""

import json
from contextlib import aclosing
from dataclasses import asdict, fields
from functools import partial

import mesh
from connector_codex import folders
from connector_codex.broker.record import running_in
from connector_codex.cli.commands.up import find_nats_server
from connector_codex.cli.config.connection import stated
from connector_codex.cli.config.destination import find_destination, person_member
from connector_codex.cli.config.flags import DoctorFlags, MeshFlags, PeerFlags, UpFlags
from connector_codex.cli.config.resolve import for_local_up
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import guests_invitation, settings_to_start, with_peers_table
from connector_codex.cli.tables import table
from connector_codex.errors import SetupError
from connector_codex.forge import ForgeRefused
from connector_codex.host.peer import forge_for
from connector_codex.runtime import Check, check_workspace, diagnose
from connector_codex.settings import CodexSettings, Settings
from connector_codex.state import StateFolder
from mesh import Access, Invitation, MeshError


def run(flags: Sources[DoctorFlags]) -> ExitCode:
    flags = with_peers_table(flags)
    settings = settings_to_start(flags)
    if _is_for_local_up(settings.codex, flags):
        settings = for_local_up(settings, flags.merged)
    return run_until_stopped(partial(_check_all, settings, flags))


def _is_for_local_up(settings: CodexSettings, flags: Sources[DoctorFlags]) -> bool:
    """Whether the peer to check is that of an `up` which listens only on this machine."""
    if running := running_in(settings.workspace):
        return running[0] == settings.state_dir and running[1].gateway_is_local
    is_ups = settings.state_dir == folders.up_folder(settings.workspace)
    is_ups = is_ups or flags.file.started_by == "up"
    return is_ups and not flags.file.flags(UpFlags, "up").listen


async def _check_all(settings: Settings, flags: Sources[DoctorFlags]) -> ExitCode:
    is_a_guest = guests_invitation(flags, settings.codex.state_dir) is not None
    if is_a_guest and not _describes_a_peer(settings, flags):
        return _report([await _check_invitation(flags)], flags)
    checks = [
        *_check_state(settings.codex),
        *await diagnose(settings.codex),
        *await _check_forge(settings),
        await _check_broker(settings, flags),
    ]
    return _report(checks, flags)


def _describes_a_peer(settings: Settings, flags: Sources[DoctorFlags]) -> bool:
    """Whether a role, or a flag that only a peer has, shows that `join` or `up` is meant."""
    auth = settings.access.auth
    given = (
        getattr(flags.merged, each.name) for each in fields(PeerFlags) if each.name != "config"
    )
    return any(given) or (isinstance(auth, Invitation) and auth.role is not None)


async def _check_invitation(flags: Sources[DoctorFlags]) -> Check:
    destination = find_destination(flags)
    access, peer = destination.access, destination.peer
    try:
        async with mesh.connect(access, person_member(access, "doctor")) as client:
            here = [each.card.name for each in client.roster.peers() if each.status != "offline"]
    except MeshError as error:
        return Check("invitation", False, str(error))
    found = f"you are {client.member.name} on {access.spelled(access.servers[0])}"
    if peer in here:
        return Check("invitation", True, f"{found}, and {peer} is online")
    return Check("invitation", False, f"{found}, but {peer} is not online", "Tell its host.")


def _report(checks: list[Check], flags: Sources[DoctorFlags]) -> ExitCode:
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


async def _check_forge(settings: Settings) -> list[Check]:
    """Make the calls that a poll makes, as far as they need no pull request of ours."""
    try:
        if not (forge := forge_for(settings)):
            return []
        async with aclosing(forge):
            access = await forge.access()
            for latest in (await forge.updated_since(None))[:1]:
                await forge.discussion(latest.number)
                await forge.checks(latest.head)
    except SetupError as error:
        remedy = "Check that the token may read the repository, its pull requests and its checks."
        is_refusal = isinstance(error, ForgeRefused)
        return [Check("forge", False, error.cause, remedy if is_refusal else error.remedy)]
    found = f"{forge.repository}, as {access.account.login}"
    if not access.may_write:
        return [Check("forge", False, f"{found}, who may not write to it", "Give them that right.")]
    if not access.knows_writers:
        detail = f"{found}, who cannot tell everyone who may write from those who may only read"
        return [Check("forge", False, detail, "Make that account an admin of the repository.")]
    return [Check("forge", True, found)]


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
    if stated(flags) and flags.file.started_by != "up":
        return settings.access
    if running := running_in(settings.codex.workspace):
        return running[1].access
    return mesh.local_mesh()
