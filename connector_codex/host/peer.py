"""A peer's life: its state folder, its Codex and its connection, from start to stop."""

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import anyio
import structlog
from anyio.abc import TaskStatus

import mesh
from connector_codex.errors import SetupError, ungrouped
from connector_codex.forge import Forge, forge_of
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.full_disk import DiskGuard
from connector_codex.host.inbound.editor import LaunchPrompt
from connector_codex.host.removals import PeopleOfTheHost, end_work_of_the_removed
from connector_codex.host.request import IdSigner
from connector_codex.host.store.database import Clock, Database, open_database
from connector_codex.host.store.ledger import TurnLedger
from connector_codex.host.store.positions import ReadPositions
from connector_codex.host.store.scope_projects import projects_in
from connector_codex.host.wiring import start, start_maintenance
from connector_codex.protocol import CHANNELS_FIELD, OPTIONS_FIELD
from connector_codex.runtime import Codex, check_workspace, has_moved
from connector_codex.runtime.workspace import remote_url
from connector_codex.settings import CodexSettings, EventPlaneMode, Settings, WorkspaceMode
from connector_codex.state import PeerIdentity, StateFolder

log = structlog.get_logger()


@dataclass(frozen=True)
class OnlinePeer:
    """Who the peer is and what it runs on, as `serve` reports once it is online."""

    principal: str
    account: str
    model: str | None


async def serve(
    settings: Settings,
    *,
    clock: Clock = time.time,
    show: Callable[[str], None] = print,
    task_status: TaskStatus[OnlinePeer] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Be a teammate until cancelled. Raises `SetupError` or `MeshError`.

    With events off, the answer to the launcher's prompt goes to `show`.

    A stop needs no steps of its own: Codex's turns end with its process, the mesh client hands
    back what it holds, and the next start reads the journal as it would after a crash.
    """
    check_workspace(settings.codex.workspace, settings.codex.state_dir)  # Nothing is written yet.
    guard = DiskGuard(StateFolder(settings.codex.state_dir), settings.access)
    launch = LaunchPrompt(settings.prompt, show)
    await guard.keep_running(partial(_run, settings, guard, clock, launch, task_status))


async def _run(
    settings: Settings,
    guard: DiskGuard,
    clock: Clock,
    launch: LaunchPrompt,
    task_status: TaskStatus[OnlinePeer],
) -> None:
    folder = guard.folder
    journal = open_database(folder.journal, clock=clock, is_full=guard.is_full)
    with folder.lock(), journal as db, ungrouped():
        identity = folder.identity()
        sandboxes = max(settings.codex.max_sandboxes, settings.limits.max_turns)
        codex = Codex.prepare(replace(settings.codex, max_sandboxes=sandboxes))
        _log_other_projects(db, settings.codex)
        forge = forge_for(settings)
        gate = Gate(codex, TurnLedger(db), settings.limits, settings.timing)
        async with anyio.create_task_group() as supervision:
            supervision.start_soon(gate.run)
            supervision.start_soon(db.keep_flushing)
            member = _member(settings, identity, codex, ReadPositions(db))
            async with (
                mesh.connect(settings.access, member, watch_roster=False) as client,
                _event_plane(client, settings.events, folder) as plane,
                aclosing(forge) if forge else nullcontext(),
                anyio.create_task_group() as tasks,
            ):
                removals = None if settings.invited else await client.follow_removals()
                if removals:
                    settings = replace(settings, invited=PeopleOfTheHost(removals))
                await gate.supervisor.started.wait()
                async with client.present():  # An editor looks for us before it reads our runs.
                    signer = IdSigner(identity.secret)
                    console = start(
                        settings, db, codex, gate, client, signer, tasks, plane, launch, forge
                    )
                    control = start_maintenance(settings, db, codex, gate, client, console, tasks)
                    if removals:
                        tasks.start_soon(end_work_of_the_removed, removals, console)
                    async with control.listening(folder):
                        online = OnlinePeer(
                            client.principal, codex.account.description, codex.model
                        )
                        log.info("peer.online", **vars(online))
                        if not guard.member:
                            task_status.started(online)
                        guard.member = member
                        await anyio.sleep_forever()


def forge_for(settings: Settings) -> Forge | None:
    """Return the forge that the settings name, without contacting it. Raises `SetupError`."""
    if not settings.forge:
        return None
    if not settings.codex.remote:
        raise SetupError("--forge needs a remote to push to", "Add --remote origin.")
    if settings.codex.workspace_mode is WorkspaceMode.READ_ONLY:
        cause = "A read-only peer has no work to open a pull request for"
        raise SetupError(cause, "Leave out --forge, or use --workspace-mode copy.")
    return forge_of(remote_url(settings.codex), settings.forge)


def _log_other_projects(db: Database, codex: CodexSettings) -> None:
    projects = {} if codex.workspace_given else projects_in(db, codex.state_dir)
    for project in projects.keys() - {codex.workspace}:
        if has_moved(codex.state_dir, project, codex.workspace):
            continue
        remedy = "Give --workspace to move them, or another --state-dir to start afresh."
        count = projects[project]
        log.warning("threads.work_elsewhere", folder=str(project), count=count, remedy=remedy)


def _event_plane(
    client: mesh.Client, wanted: EventPlaneMode, folder: StateFolder
) -> AbstractAsyncContextManager[mesh.EventPlane | None]:
    try:
        return nullcontext() if wanted is EventPlaneMode.OFF else client.events(folder.events)
    except mesh.Denied as error:
        if wanted is EventPlaneMode.REQUIRED:
            raise SetupError(f"This mesh requires events. {error}") from None
        log.warning("events.off", cause=str(error))
        return nullcontext()


def _member(
    settings: Settings, identity: PeerIdentity, codex: Codex, positions: ReadPositions
) -> mesh.Member:
    member = settings.member
    meta = {"connector": "codex-app-server", OPTIONS_FIELD: "1"} | (
        {"model": codex.model} if codex.model else {}
    )
    meta[CHANNELS_FIELD] = ",".join(each for each in member.channels if each not in settings.muted)
    member = replace(member, meta={**member.meta, **meta}, attention="dnd", inbox_expiry=None)
    if settings.access.authenticated:
        return member
    lifecycle_uid = member.lifecycle_uid or identity.lifecycle_uid
    return replace(
        member,
        actor=member.actor or identity.actor,
        lifecycle_uid=lifecycle_uid,
        inbox_since=positions.inbox_read_to(lifecycle_uid),
    )
