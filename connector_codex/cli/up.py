"""`up`: a local mesh, a peer on it and a chat with that peer, in one process."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskStatus

import mesh
from connector_codex.cli.apply import apply
from connector_codex.cli.chat.person import own_name, seated
from connector_codex.cli.chat.teammate import converse
from connector_codex.cli.config import folders
from connector_codex.cli.config.file import key_of
from connector_codex.cli.config.flags import CardFlags, CodexFlags, RunFlags, UpFlags
from connector_codex.cli.config.resolve import peer_settings, typed_persona, workspace_of
from connector_codex.cli.door import Door, address
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.local_mesh import find_nats_server, run_local_mesh
from connector_codex.cli.logs import log_to
from connector_codex.cli.tables import table
from connector_codex.cli.text import one_line
from connector_codex.errors import SetupError
from connector_codex.host.peer import Online, serve
from connector_codex.host.store.status import waiting_askers
from connector_codex.runtime import LoggedOut, check_workspace
from connector_codex.runtime.config.profile import STAND_IN
from connector_codex.settings import Settings
from connector_codex.state import StateFolder
from connector_codex.system import disk
from mesh import Link

DEFAULT_CHANNEL = "general"
OFFICIAL_CLIENTS_NEED = (2, 12)
STAND_IN_HINT = """
Codex is not logged in, so a stand-in answers. It runs a line that starts
with ! and echoes the rest. For the real model, set OPENAI_API_KEY, or
run `cotal-codex login` (in a clone, `scripts/run login`).
"""
TOKEN_WARNING = """
Whoever has the link can use Codex on your account, read the project, read
everyone's messages, direct ones too, and pose as anyone. To tell people apart,
`join` a mesh that gives each their own credentials.
"""
PLAIN_WARNING = """\
The token and the messages are not encrypted on the way. Give --tls-cert, or
keep to a network that you trust.
"""
_FOR_JOIN = ("server", "link", "space", "creds", "allow-from", "operator", "approvals")

Banner = Callable[[Online], str]


async def up(hosting: UpFlags, card: CardFlags, codex: CodexFlags, run: RunFlags) -> ExitCode:
    program, workspace = find_nats_server(), workspace_of(codex)
    persona, door = typed_persona(card, codex), Door.asked_for(hosting)
    channels = (DEFAULT_CHANNEL,) if persona.subscribe is None else persona.subscribe
    persona = replace(persona, subscribe=channels)
    codex = replace(codex, protect=[*(codex.protect or ()), program])
    state_dir = (codex.state_dir or folders.up_folder(workspace)).resolve()
    check_workspace(workspace, state_dir)
    StateFolder(state_dir).create()
    if disk.free_space(state_dir) < disk.ENOUGH:  # A peer would wait, but its broker cannot.
        raise SetupError(f"The disk of {state_dir} is full", "Free some space.")
    async with run_local_mesh(program, state_dir, workspace, persona.name, channels, door) as local:
        version = await mesh.create_space(local.access)
        settings = _guarding(door, peer_settings(local.access, persona, codex, run, state_dir))
        banner = partial(_banner, settings, hosting, door, version)
        if hosting.headless:
            log_to(sys.stderr, run.log_format)
            return await _serve_alone(settings, banner)
        with (state_dir / "peer.log").open("w", encoding="utf-8") as log:
            log_to(log, run.log_format)
            return await _chat_with_peer(settings, banner)


def _guarding(door: Door | None, settings: Settings) -> Settings:
    if not (door and door.tls):
        return settings
    tls, codex = door.tls, settings.codex
    codex = replace(codex, secrets=(*codex.secrets, tls.key), trusted=(*codex.trusted, tls.chain))
    return replace(settings, codex=codex)


async def _serve_alone(settings: Settings, banner: Banner) -> ExitCode:
    """Never with the stand-in: nobody is there to see that it is not Codex who answers."""
    async with anyio.create_task_group() as tasks:
        print(banner(await tasks.start(serve, settings)), flush=True)
    return ExitCode.DONE


async def _chat_with_peer(settings: Settings, banner: Banner) -> ExitCode:
    access, peer = settings.access, settings.member
    async with (
        # The person joins first, so that an answer left over from the last run finds an inbox.
        seated(access, "chat", own_name(None, peer.name), peer.channels) as seat,
        mesh.connect(access, seat.member) as client,
        anyio.create_task_group() as tasks,
    ):
        online: Online = await tasks.start(_serve, settings)
        while not client.roster.get(online.principal):
            await client.roster.changed()
        print(banner(online), file=sys.stderr)
        code = await converse(
            client,
            seat,
            peer.name,
            peer.name,
            partial(apply, settings.codex),
            partial(_reason_to_stay, settings, (client.principal, seat.conversation)),
        )
        tasks.cancel_scope.cancel()
    return code


def _reason_to_stay(settings: Settings, this_chat: tuple[str, str | None]) -> str | None:
    others = [
        one_line(each.sender.name)
        for each in waiting_askers(settings.codex.state_dir)
        if (each.sender.principal, each.conversation) != this_chat
    ]
    if not others:
        return None
    names = ", ".join(dict.fromkeys(others))
    return f"Codex is working for {names}. Leaving stops that until `up` runs here again."


async def _serve(settings: Settings, *, task_status: TaskStatus[Online]) -> None:
    try:
        await serve(settings, task_status=task_status)
    except LoggedOut:
        from connector_codex.stand_in import model as stand_in

        async with stand_in.serve() as url:
            codex = replace(settings.codex, stand_in_url=url)
            await serve(replace(settings, codex=codex), task_status=task_status)


def _banner(
    settings: Settings, hosting: UpFlags, door: Door | None, server_version: str, online: Online
) -> str:
    codex, access = settings.codex, settings.access
    if door:
        access = replace(access, servers=(address(door.name, door.port),), tls=bool(door.tls))
    rows = [
        ("Model", online.model or "Codex's default"),
        ("Account", online.account),
        ("Workspace", f"{_from_home(codex.workspace)} ({codex.workspace_mode})"),
        ("Join link", str(Link(access, settings.member.channels))),
    ]
    if tuple(map(int, re.findall(r"\d+", server_version)[:2])) < OFFICIAL_CLIENTS_NEED:
        rows.append(("Broker", f"nats-server {server_version}; official Cotal clients need 2.12"))
    if unused := [key for key in hosting.config.entries if key_of(key) in _FOR_JOIN]:
        rows.append(("Not used", f"{', '.join(unused)}: those keys are for `join`"))
    if hosting.headless:
        rows.append(("To stop", f"Ctrl-C, or kill {os.getpid()}"))
    hint = STAND_IN_HINT if online.model == STAND_IN else ""
    if door:
        hint += TOKEN_WARNING if door.tls else TOKEN_WARNING + PLAIN_WARNING
    return f"{settings.member.name} is online.\n{table(rows)}\n{hint}"


def _from_home(path: Path) -> Path:
    home = Path.home().resolve()
    return "~" / path.relative_to(home) if path.is_relative_to(home) else path
