"""Puts the host together, runs it, and takes it apart."""

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anyio
import structlog
from anyio.abc import TaskGroup, TaskStatus

import mesh
from connector_codex.app_server import Event
from connector_codex.errors import SetupError, ungrouped
from connector_codex.host.access import People
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.control.console import Console
from connector_codex.host.control.retention import Retention
from connector_codex.host.control.server import Control
from connector_codex.host.discretion import Discretion, with_relative_links
from connector_codex.host.full_disk import DiskGuard
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.inbound.reading import Reader
from connector_codex.host.inbound.router import Router
from connector_codex.host.inbound.seat import Launch, Seat
from connector_codex.host.inbound.sources import Anycasts, Channels, Inbox
from connector_codex.host.loops import LoopGuard
from connector_codex.host.outbound.approvals import Approvals
from connector_codex.host.outbound.asks import Asks
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.live import Live
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.outbound.replies import Composer
from connector_codex.host.presence import show_presence
from connector_codex.host.request import Request, ScopeId, Signer
from connector_codex.host.runs import Runs
from connector_codex.host.scopes.attachments import Attachments
from connector_codex.host.scopes.books import Books
from connector_codex.host.scopes.chronicle import Chronicle
from connector_codex.host.scopes.healer import Healer
from connector_codex.host.scopes.observers import Observers
from connector_codex.host.scopes.prompt import Briefing, Prompts
from connector_codex.host.scopes.runner import Runner
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.scopes.tools import Toolbox
from connector_codex.host.scopes.turn import Turn, Watch
from connector_codex.host.scopes.worker import Worker
from connector_codex.host.store.background import Background, Sent
from connector_codex.host.store.database import Clock, Database, open_database
from connector_codex.host.store.history import History
from connector_codex.host.store.ledger import Ledger
from connector_codex.host.store.positions import Positions
from connector_codex.host.store.projects import projects_in
from connector_codex.host.store.pruning import Pruning
from connector_codex.host.store.requests import Attempts, Outcomes, Parking, Requests
from connector_codex.host.store.scopes import Cancels, Healths, Loops, Threads
from connector_codex.host.store.uploads import Uploads
from connector_codex.host.upkeep import Upkeep
from connector_codex.protocol import WISHES
from connector_codex.runtime import Codex, check_workspace
from connector_codex.settings import ApprovalMode, CodexSettings, Events, Settings
from connector_codex.state import Identity, StateFolder

log = structlog.get_logger()


@dataclass(frozen=True)
class Online:
    principal: str
    account: str
    model: str | None


async def serve(
    settings: Settings,
    *,
    clock: Clock = time.time,
    show: Callable[[str], None] = print,
    task_status: TaskStatus[Online] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Be a teammate until cancelled. Raises `SetupError` or `MeshError`.

    With events off, the answer to the launcher's prompt goes to `show`.

    A stop needs no steps of its own: Codex's turns end with its process, the mesh client hands
    back what it holds, and the next start reads the journal as it would after a crash.
    """
    check_workspace(settings.codex.workspace, settings.codex.state_dir)  # Before any writing.
    guard = DiskGuard(StateFolder(settings.codex.state_dir), settings.access)
    launch = Launch(settings.prompt, show)
    await guard.keep_running(partial(_run, settings, guard, clock, launch, task_status))


async def _run(
    settings: Settings,
    guard: DiskGuard,
    clock: Clock,
    launch: Launch,
    task_status: TaskStatus[Online],
) -> None:
    folder = guard.folder
    journal = open_database(folder.journal, clock=clock, is_full=guard.is_full)
    with folder.lock(), journal as db, ungrouped():
        identity = folder.identity()
        sandboxes = max(settings.codex.max_sandboxes, settings.limits.max_turns)
        codex = Codex.prepare(replace(settings.codex, max_sandboxes=sandboxes))
        _log_other_projects(db, settings.codex)
        gate = Gate(codex, Ledger(db), settings.limits, settings.timing)
        async with anyio.create_task_group() as supervision:
            supervision.start_soon(gate.run)
            member = _member(settings, identity, codex, Positions(db))
            async with (
                mesh.connect(settings.access, member, watch_roster=False) as client,
                _event_plane(client, settings.events, folder) as plane,
                anyio.create_task_group() as tasks,
            ):
                await gate.supervisor.started.wait()
                async with client.present():  # An editor looks for us before it reads our runs.
                    signer = Signer(identity.secret)
                    console = start(settings, db, codex, gate, client, signer, tasks, plane, launch)
                    control = _look_after(settings, db, codex, gate, console, tasks)
                    async with control.listening(folder):
                        online = Online(client.principal, codex.account.description, codex.model)
                        log.info("peer.online", **vars(online))
                        if not guard.member:
                            task_status.started(online)
                        guard.member = member
                        await anyio.sleep_forever()


def _look_after(
    settings: Settings, db: Database, codex: Codex, gate: Gate, console: Console, tasks: TaskGroup
) -> Control:
    """Set the clean-up going. Returns what the operator's commands talk to."""
    retention = Retention(db, settings.codex, lambda: gate.server, console.runner.vacated)
    if age := settings.limits.prune_after:
        tasks.start_soon(retention.run, age)
    upkeep = Upkeep(Pruning(db), console.outbox, codex.workspaces, db.now, settings.timing.tidy)
    tasks.start_soon(upkeep.run)
    return Control(db, gate, console, retention)


def start(
    settings: Settings,
    db: Database,
    codex: Codex,
    gate: Gate,
    client: mesh.Client,
    signer: Signer,
    tasks: TaskGroup,
    plane: mesh.EventPlane | None = None,
    launch: Launch | None = None,
) -> Console:
    """Build each part from those that it may touch, and set it going among `tasks`."""
    timing, name, launch = settings.timing, client.member.name, launch or Launch()
    requests, positions = Requests(db), Positions(db)
    background = Background(db, client.broker_time)
    positions.save_peer(name, client.principal)
    people = People(client.roster, settings.allow_from, settings.operators)
    loop_guard = LoopGuard(Loops(db), db.now, quiet=timing.pause)
    deliveries = Deliveries(Parking(db), db.flush)
    discretion = Discretion(lambda: codex.secrets, _places(settings.codex))
    seat_scope = ScopeId("seat", str(client.member.lifecycle_uid))

    def for_the_plane(text: str) -> str:
        folder = Path(Threads(db).of(seat_scope).cwd or settings.codex.workspace)
        return discretion.for_the_mesh(with_relative_links(text, folder))

    runs = Runs(
        plane, seat_scope, launch.show, gate.changes, for_the_plane=for_the_plane, rest=timing.rest
    )
    outbox = Outbox(
        Outcomes(db), deliveries, Composer(client, signer), db.now, discretion, runs.deliver
    )
    asks = Asks(client, Sent(db), background, signer)
    approvals = Approvals(people, outbox, patience=timing.decision)
    asked = approvals if settings.codex.approvals is ApprovalMode.ASK else None
    chronicle = Chronicle(History(db), requests, discretion)
    live = Live(client, discretion, lambda scope: Threads(db).of(scope).cwd)
    observers = Observers([runs.observe, live.observe, chronicle.observe])

    def attend(thread: ScopeThread, scope: ScopeId, requests: list[Request]) -> Turn:
        toolbox = Toolbox(scope, requests, client, people, asks, gate)
        tell = thread.tell_the_model
        return Turn(toolbox, tasks, tell, outbox=outbox, approvals=asked, timing=timing)

    def hire(scope: ScopeId, listener: Callable[[Event], None]) -> Worker:
        thread = ScopeThread(
            scope,
            codex=codex,
            gate=gate,
            threads=Threads(db),
            briefing=Briefing(name, settings.persona).for_scope(scope),
            clock=db.now,
            listener=listener,
            minder=(watch := Watch()),
        )
        return Worker(
            scope,
            thread=thread,
            healer=Healer(scope, thread, Healths(db)),
            prompts=Prompts(scope, requests, background, people),
            attachments=Attachments(Uploads(db), requests),
            watch=watch,
            attend=partial(attend, thread, scope),
            gate=gate,
            outbox=outbox,
            observers=observers,
            chronicle=chronicle,
            discretion=discretion,
        )

    books = Books(
        outbox=outbox,
        deliveries=deliveries,
        attempts=Attempts(db),
        cancels=Cancels(db),
        loop_guard=loop_guard,
        gate=gate,
    )
    admission = Admission(
        requests=requests,
        uploads=Uploads(db),
        background=background,
        deliveries=deliveries,
        outbox=outbox,
        approvals=approvals,
        people=people,
        loop_guard=loop_guard,
        budget=gate.budget,
        runner=Runner(tasks, books, hire, settings.limits, timing),
    )
    router = Router(
        reader=Reader(name, people, db.now),
        admission=admission,
        asks=asks,
        background=background,
        loop_guard=loop_guard,
        people=people,
        quiet=settings.quiet,
        muted=settings.muted,
    )
    seat = Seat(
        client=client,
        admission=admission,
        requests=requests,
        uploads=Uploads(db),
        outbox=outbox,
        runs=runs,
        people=people,
        now=db.now,
    )
    tasks.start_soon(seat.run, seat.left_open(), launch)
    admission.resume()
    inbox = Inbox(client, router, deliveries, outbox, positions)
    tasks.start_soon(outbox.run)
    tasks.start_soon(live.run)
    tasks.start_soon(inbox.run)
    tasks.start_soon(Channels(client, router, positions, floor=settings.backfill_floor).run)
    if client.member.role:
        tasks.start_soon(Anycasts(client, router, deliveries, gate).run)
    tasks.start_soon(show_presence, client, gate, runs)
    tasks.start_soon(runs.show_outlines)
    return Console(admission, outbox, admission.runner, db.now)


def _places(settings: CodexSettings) -> dict[Path, str]:
    named = {
        Path.home(): "~",
        settings.codex_home: "[the Codex profile]",
        settings.state_dir: "[the state folder]",
        settings.workspace: ".",
    }
    return named | {path.resolve(): name for path, name in named.items()}


def _log_other_projects(db: Database, codex: CodexSettings) -> None:
    projects = {} if codex.workspace_given else projects_in(db, codex.state_dir)
    for project in projects.keys() - {codex.workspace}:
        remedy = "Give --workspace to move them, or another --state-dir to start afresh."
        count = projects[project]
        log.warning("threads.work_elsewhere", folder=str(project), count=count, remedy=remedy)


def _event_plane(
    client: mesh.Client, wanted: Events, folder: StateFolder
) -> AbstractAsyncContextManager[mesh.EventPlane | None]:
    try:
        return nullcontext() if wanted is Events.OFF else client.events(folder.events)
    except mesh.Denied as error:
        if wanted is Events.REQUIRED:
            raise SetupError(f"This mesh requires events. {error}") from None
        log.warning("events.off", cause=str(error))
        return nullcontext()


def _member(
    settings: Settings, identity: Identity, codex: Codex, positions: Positions
) -> mesh.Member:
    member = settings.member
    meta = {"connector": "codex-app-server", WISHES: "1"} | (
        {"model": codex.model} if codex.model else {}
    )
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
