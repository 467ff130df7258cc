"""`up`: a local mesh, a peer on it and a chat with that peer, in one process."""

import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskStatus

import mesh
from connector_codex import folders
from connector_codex.broker.erasing import erasing
from connector_codex.broker.gateway.server import run_gateway
from connector_codex.broker.listener import Listener
from connector_codex.broker.people import InvitedPeople, PeopleFile
from connector_codex.broker.record import BrokerRecord, saved_record
from connector_codex.broker.server import run_broker
from connector_codex.broker.tls import Certificate
from connector_codex.broker.upgrade import finish_upgrade
from connector_codex.cli.commands.apply import apply
from connector_codex.cli.commands.chat import converse
from connector_codex.cli.config import variables
from connector_codex.cli.config.destination import person_member
from connector_codex.cli.config.file import key_of
from connector_codex.cli.config.flags import UpFlags
from connector_codex.cli.config.resolve import (
    for_local_up,
    peer_settings,
    up_persona,
    workspace_of,
)
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode, tell
from connector_codex.cli.logs import log_to
from connector_codex.cli.programs import on_path
from connector_codex.cli.tables import table
from connector_codex.client.identity import move_identity, open_identity, own_name, own_principal
from connector_codex.errors import SetupError
from connector_codex.host.access import principal_named
from connector_codex.host.peer import OnlinePeer, serve
from connector_codex.host.store.status import posts_read_to, waiting_askers
from connector_codex.runtime import LoggedOut, check_workspace, has_moved
from connector_codex.runtime.config.profile import STAND_IN
from connector_codex.settings import ApprovalMode, CodexSettings, Settings
from connector_codex.state import StateFolder
from connector_codex.system import disk
from connector_codex.text import one_line

DEFAULT_CHANNEL = "general"
OFFICIAL_CLIENTS_NEED = (2, 12)
STAND_IN_HINT = """
Codex is not logged in, so a stand-in answers. It runs a line that starts
with ! and echoes the rest. For the real model, set OPENAI_API_KEY, or
run `cotal-codex login` (in a clone, `scripts/run login`).
"""
UPGRADED = """\
The link that 0.2.0 printed no longer works. Give each colleague their own, with
their conversations: cotal-codex invite NAME --adopt NAME"""
_FOR_JOIN = ("server", "link", "space", "creds")

Banner = Callable[[OnlinePeer], str]


def run(flags: Sources[UpFlags]) -> ExitCode:
    if flags.merged.headless:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It outlasts the terminal that started it.
    return run_until_stopped(partial(_up, flags), stopped=ExitCode.DONE)


def find_nats_server() -> Path:
    if chosen := variables.path("NATS_SERVER_BIN"):
        if not chosen.is_file():
            raise SetupError(f"NATS_SERVER_BIN names {chosen}, which is no file. Fix or unset it.")
        return chosen
    for program in on_path("nats-server", "/usr/sbin", "/opt/homebrew/bin", "/usr/local/bin"):
        return program
    raise SetupError(
        "nats-server is not installed. Run `apt-get install nats-server` or "
        "`brew install nats-server`, or set NATS_SERVER_BIN."
    )


async def _up(flags: Sources[UpFlags]) -> ExitCode:
    merged = flags.merged
    program, workspace = find_nats_server(), workspace_of(merged)
    persona, listener = up_persona(flags), _listener(merged)
    channels = (DEFAULT_CHANNEL,) if persona.subscribe is None else persona.subscribe
    persona = replace(persona, subscribe=channels)
    state_dir = (merged.state_dir or folders.up_folder(workspace)).resolve()
    check_workspace(workspace, state_dir)
    if not (merged.state_dir or state_dir.exists()):
        state_dir = _folder_before_move(workspace) or state_dir
    StateFolder(state_dir).create()
    if disk.free_space(state_dir) < disk.ENOUGH:  # A peer would wait, but its broker cannot.
        raise SetupError(f"The disk of {state_dir} is full", "Free some space.")
    people = PeopleFile(state_dir)
    if namesake := people.read().named(persona.name):
        raise SetupError(f"{namesake.name} is someone whom you invited", "Give another --name.")
    async with AsyncExitStack() as running:
        broker = await running.enter_async_context(
            run_broker(program, state_dir, workspace, persona.name, channels, listener)
        )
        version = await mesh.create_space(broker.access)
        if await finish_upgrade(state_dir, broker.access, move_identity):
            tell(UPGRADED)
        own = await own_principal(broker.access)
        await running.enter_async_context(run_gateway(broker, state_dir, own, listener))
        settings = peer_settings(broker.access, persona, flags, state_dir)
        if not listener:
            settings = for_local_up(settings, merged)
        settings = _protecting_broker(settings, program, listener)
        settings = _with_trust(settings, merged, people, own)
        banner = partial(_banner, settings, flags, broker, version)
        read_to = partial(posts_read_to, state_dir)
        await running.enter_async_context(
            erasing(broker.access, state_dir, settings.limits.prune_after, read_to)
        )
        if merged.headless:
            log_to(sys.stderr, merged.log_format)
            return await _serve_headless(settings, banner)
        with (state_dir / "peer.log").open("w", encoding="utf-8") as log:
            log_to(log, merged.log_format)
            return await _chat_with_peer(settings, banner)


def _folder_before_move(workspace: Path) -> Path | None:
    """Take over the state folder that this project had at its last path, if it has been moved."""
    for folder in folders.all_state_folders():
        if not (record := saved_record(folder)):
            continue
        old = Path(record.workspace)
        if folder != folders.up_folder(old):
            continue
        if has_moved(folder, old, workspace):
            if StateFolder(folder).in_use():
                raise SetupError(f"`up` still runs for this project's old path, {old}", "Stop it.")
            folders.hand_over_up_folder(old, workspace)
            tell(f"This project was at {old}. Its conversations and their work have followed it.")
            return folder
        if not old.exists() and any(folder.glob("copies/*")):
            tell(f"{old} is gone. Any work that its conversations left is in {folder}/copies.")
    return None


def _listener(flags: UpFlags) -> Listener | None:
    if flags.tls_key and not flags.tls_cert:
        raise SetupError("--tls-key has no certificate", "Give --tls-cert too.")
    if not flags.listen:
        if flags.tls_cert:
            raise SetupError("--tls-cert is for other machines", "Give --listen too.")
        return None
    chain = flags.tls_cert
    tls = Certificate.read(chain, flags.tls_key or chain) if chain else None
    return Listener.resolve(flags.listen.host, flags.listen.port, tls)


def _protecting_broker(settings: Settings, program: Path, listener: Listener | None) -> Settings:
    """Keep senders from changing nats-server or its certificate, and from reading its key."""
    secrets, trusted = [*settings.codex.secrets], [*settings.codex.trusted, program]
    if listener and listener.tls:
        secrets.append(listener.tls.key)
        trusted.append(listener.tls.chain)
    codex = replace(settings.codex, secrets=tuple(secrets), trusted=tuple(trusted))
    return replace(settings, codex=codex)


def _with_trust(settings: Settings, flags: UpFlags, people: PeopleFile, own: str) -> Settings:
    """Add who may ask and approve. The operator's own chat may always do both."""
    return replace(
        settings,
        codex=replace(settings.codex, approvals=flags.approvals or ApprovalMode.NEVER),
        allow_from=frozenset([own, *flags.allow_from] if flags.allow_from else ()),
        operators=frozenset([own, *(flags.operator or ())]),
        invited=InvitedPeople(people, operator=own),
    )


async def _serve_headless(settings: Settings, banner: Banner) -> ExitCode:
    """Serve with no chat, and never with the stand-in, which nobody would be there to notice."""
    async with anyio.create_task_group() as tasks:
        print(banner(await tasks.start(serve, settings)), flush=True)
    return ExitCode.DONE


async def _chat_with_peer(settings: Settings, banner: Banner) -> ExitCode:
    access, peer = settings.access, settings.member
    person = person_member(access, own_name(None, peer.name), peer.channels)
    async with (
        # The person joins first, so that an answer left over from the last run finds an inbox.
        open_identity(access, person, "chat", tell=tell) as identity,
        mesh.connect(access, identity.member) as client,
        anyio.create_task_group() as tasks,
    ):
        online: OnlinePeer = await tasks.start(_serve_or_stand_in, settings)
        while not client.roster.get(online.principal):
            await client.roster.changed()
        print(banner(online), file=sys.stderr)
        code = await converse(
            client,
            identity,
            peer.name,
            peer.name,
            partial(_apply, settings.codex),
            partial(_reason_to_stay, settings, (client.principal, identity.conversation)),
        )
        tasks.cancel_scope.cancel()
    return code


async def _apply(settings: CodexSettings, scope: str) -> str:
    """Apply a scope's work under the saved settings, which list all that the peer protects."""
    return await apply(StateFolder(settings.state_dir).load_settings(settings), scope)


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


async def _serve_or_stand_in(settings: Settings, *, task_status: TaskStatus[OnlinePeer]) -> None:
    try:
        await serve(settings, task_status=task_status)
    except LoggedOut:
        from connector_codex.stand_in import model as stand_in

        async with stand_in.serve() as url:
            codex = replace(settings.codex, stand_in_url=url)
            await serve(replace(settings, codex=codex), task_status=task_status)


def _banner(
    settings: Settings,
    flags: Sources[UpFlags],
    broker: BrokerRecord,
    server_version: str,
    online: OnlinePeer,
) -> str:
    codex = settings.codex
    reach = "this machine only" if broker.gateway_is_local else broker.gateway_address
    rows = [
        ("Model", online.model or "Codex's default"),
        ("Account", online.account),
        ("Workspace", f"{_from_home(codex.workspace)} ({codex.workspace_mode})"),
        ("To invite", f"cotal-codex invite NAME ({reach})"),
    ]
    listed = sorted(settings.allow_from | settings.operators)
    if unknown := [each for each in listed if not principal_named(each, settings.invited)]:
        rows.append(("Not invited", f"{', '.join(unknown)}, of --allow-from or --operator"))
    if tuple(map(int, re.findall(r"\d+", server_version)[:2])) < OFFICIAL_CLIENTS_NEED:
        rows.append(("Broker", f"nats-server {server_version}; official Cotal clients need 2.12"))
    if unused := [key for key in flags.file.entries if key_of(key) in _FOR_JOIN]:
        rows.append(("Not used", f"{', '.join(unused)}: those keys are for `join`"))
    if flags.merged.headless:
        rows.append(("To stop", f"Ctrl-C, or kill {os.getpid()}"))
    hint = STAND_IN_HINT if online.model == STAND_IN else ""
    return f"{settings.member.name} is online.\n{table(rows)}\n{hint}"


def _from_home(path: Path) -> Path:
    home = Path.home().resolve()
    return "~" / path.relative_to(home) if path.is_relative_to(home) else path
