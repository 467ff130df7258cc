"""Builds each part of the host from those that it may touch, and sets it going."""

from pathlib import Path

from anyio.abc import TaskGroup

import mesh
from connector_codex.forge import Forge
from connector_codex.host.access import AccessRules
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.cleanup import CleanupSchedule, ConversationPruner
from connector_codex.host.control.console import Console
from connector_codex.host.control.server import ControlServer
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.inbound.editor import EditorSource, LaunchPrompt
from connector_codex.host.inbound.forge import ForgeSource
from connector_codex.host.inbound.listing import ConversationList
from connector_codex.host.inbound.parsing import MessageParser
from connector_codex.host.inbound.router import Router
from connector_codex.host.inbound.sources import AnycastSource, ChannelSource, InboxSource
from connector_codex.host.loop_guard import LoopGuard
from connector_codex.host.observers.broadcast import Observers
from connector_codex.host.observers.dashboard import DashboardFeed
from connector_codex.host.observers.history import HistoryRecorder
from connector_codex.host.observers.live import LiveSteps
from connector_codex.host.observers.presence import show_presence
from connector_codex.host.outbound.approvals import Approvals
from connector_codex.host.outbound.asks import Asks
from connector_codex.host.outbound.comments import CommentSender
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.outbound.pull_requests import PullRequests
from connector_codex.host.outbound.replies import ReplyComposer
from connector_codex.host.outbound.routes import (
    ConsoleSender,
    EditorSender,
    MeshSender,
    ReplySender,
)
from connector_codex.host.redaction import Redactor, with_relative_links
from connector_codex.host.request import IdSigner, RouteKind, ScopeId
from connector_codex.host.scopes.loaded import LoadedScopes
from connector_codex.host.scopes.scope import HostServices
from connector_codex.host.store.background import Background, SentMessages
from connector_codex.host.store.backlog import AckedBacklog
from connector_codex.host.store.conversations import Conversations
from connector_codex.host.store.database import Database
from connector_codex.host.store.history import TurnHistory
from connector_codex.host.store.positions import ReadPositions
from connector_codex.host.store.pruning import JournalPruner
from connector_codex.host.store.requests import Outcomes, ParkedAnycasts, Requests
from connector_codex.host.store.scopes import LoopCounts, Threads
from connector_codex.host.store.uploads import Uploads
from connector_codex.runtime import Codex
from connector_codex.settings import ApprovalMode, CodexSettings, Settings
from connector_codex.state import StateFolder
from connector_codex.system.memory import keep_trimming


def start(
    settings: Settings,
    db: Database,
    codex: Codex,
    gate: Gate,
    client: mesh.Client,
    signer: IdSigner,
    tasks: TaskGroup,
    plane: mesh.EventPlane | None = None,
    launch: LaunchPrompt | None = None,
    forge: Forge | None = None,
) -> Console:
    """Start everything that takes and answers requests. Returns the operator's way to make one."""
    timing, name, launch = settings.timing, client.member.name, launch or LaunchPrompt()
    requests, uploads, positions = Requests(db), Uploads(db), ReadPositions(db)
    background = Background(db, client.broker_time)
    positions.save_peer(name, client.principal)
    people = AccessRules(client.roster, settings.allow_from, settings.operators, settings.invited)
    loop_guard = LoopGuard(LoopCounts(db), db.now, quiet=timing.pause)
    acked = AckedBacklog(StateFolder(settings.codex.state_dir).backlog)
    deliveries = Deliveries(ParkedAnycasts(db), acked, db.flush)
    tokens = [settings.forge.token] if settings.forge else []
    redactor = Redactor(lambda: {*codex.secrets, *tokens}, _places(settings.codex))
    seat_scope = ScopeId("seat", str(client.member.lifecycle_uid))

    def for_the_plane(text: str) -> str:
        folder = Path(Threads(db).of(seat_scope).cwd or settings.codex.workspace)
        return redactor.for_the_mesh(with_relative_links(text, folder))

    dashboard = DashboardFeed(
        plane, seat_scope, launch.show, gate.changes, for_the_plane=for_the_plane, rest=timing.rest
    )
    to_console = ConsoleSender()
    senders: dict[RouteKind, ReplySender] = {
        "message": MeshSender(client, ReplyComposer(client, signer), Outcomes(db), deliveries),
        "seat": EditorSender(client, dashboard),
        "console": to_console,
        "pull": CommentSender(forge, db, signer, redactor, name),
    }
    outbox = Outbox(Outcomes(db), deliveries, senders, db.now, redactor)
    pulls = PullRequests(forge, db, outbox, people) if forge else None
    asks = Asks(client, SentMessages(db), background, signer)
    approvals = Approvals(people, outbox, timeout=timing.decision)
    history = HistoryRecorder(TurnHistory(db), requests, redactor)
    live = LiveSteps(client, redactor, lambda scope: Threads(db).of(scope).cwd)
    services = HostServices(
        settings=settings,
        tasks=tasks,
        db=db,
        codex=codex,
        client=client,
        gate=gate,
        outbox=outbox,
        deliveries=deliveries,
        background=background,
        people=people,
        asks=asks,
        approvals=approvals if settings.codex.approvals is ApprovalMode.ASK else None,
        loop_guard=loop_guard,
        observers=Observers([dashboard.observe, live.observe, history.observe]),
        history=history,
        redactor=redactor,
        pulls=pulls,
    )
    admission = Admission(
        requests=requests,
        uploads=uploads,
        background=background,
        deliveries=deliveries,
        outbox=outbox,
        approvals=approvals,
        people=people,
        loop_guard=loop_guard,
        budget=gate.budget,
        listing=ConversationList(Conversations(db, settings.codex.state_dir), db.now),
        scopes=LoadedScopes(services),
    )
    router = Router(
        parser=MessageParser(name, people, db.now),
        admission=admission,
        uploads=uploads,
        asks=asks,
        background=background,
        loop_guard=loop_guard,
        people=people,
        quiet=settings.quiet,
        muted=settings.muted,
    )
    seat = EditorSource(
        client=client,
        admission=admission,
        requests=requests,
        uploads=uploads,
        outbox=outbox,
        dashboard=dashboard,
        people=people,
        now=db.now,
    )
    tasks.start_soon(seat.run, seat.left_open(), launch)
    admission.resume()
    inbox = InboxSource(client, router, deliveries, outbox, positions)
    tasks.start_soon(outbox.run)
    tasks.start_soon(live.run)
    tasks.start_soon(inbox.run)
    tasks.start_soon(ChannelSource(client, router, positions, floor=settings.backfill_floor).run)
    if client.member.role:
        tasks.start_soon(AnycastSource(client, router, deliveries, outbox, gate).run)
    if pulls and settings.forge:
        tasks.start_soon(ForgeSource(pulls, admission, redactor, name).run, settings.forge.poll)
    tasks.start_soon(show_presence, client, gate, dashboard)
    tasks.start_soon(dashboard.show_outlines)
    return Console(admission, to_console, admission.scopes, db.now)


def _places(settings: CodexSettings) -> dict[Path, str]:
    named = {
        Path.home(): "~",
        settings.codex_home: "[the Codex profile]",
        settings.state_dir: "[the state folder]",
        settings.workspace: ".",
    }
    return named | {path.resolve(): name for path, name in named.items()}


def start_maintenance(
    settings: Settings,
    db: Database,
    codex: Codex,
    gate: Gate,
    client: mesh.Client,
    console: Console,
    tasks: TaskGroup,
) -> ControlServer:
    """Start the clean-up schedule. Returns the server that the operator's commands talk to."""
    pruner = ConversationPruner(
        db, settings.codex, codex.workspaces, lambda: gate.server, console.scopes.kept_unloaded
    )
    schedule = CleanupSchedule(
        journal=JournalPruner(db),
        conversations=pruner,
        outbox=console.admission.outbox,
        gate=gate,
        loaded_scopes=console.scopes.names,
        busy_scopes=console.scopes.activities,
        workspaces=codex.workspaces,
        now=db.now,
        interval=settings.timing.tidy,
        prune_after=settings.limits.prune_after,
    )
    tasks.start_soon(schedule.run)
    tasks.start_soon(keep_trimming)
    tasks.start_soon(codex.workspaces.idle.run)
    return ControlServer(db, gate, console, pruner, client)
