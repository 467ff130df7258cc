"""Builds each part of the host from those that it may touch, and sets it going."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from anyio.abc import TaskGroup

import mesh
from connector_codex.app_server import Event
from connector_codex.host.access import People
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.control.console import Console
from connector_codex.host.control.retention import Retention
from connector_codex.host.control.server import Control
from connector_codex.host.discretion import Discretion, with_relative_links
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
from connector_codex.host.scopes.attendant import Attendant, TellTheModel
from connector_codex.host.scopes.books import Books
from connector_codex.host.scopes.chronicle import Chronicle
from connector_codex.host.scopes.commands import Commands
from connector_codex.host.scopes.crew import Crew
from connector_codex.host.scopes.healer import Healer
from connector_codex.host.scopes.inputs import Inputs
from connector_codex.host.scopes.observers import Observers
from connector_codex.host.scopes.prompt import Briefing, Prompts
from connector_codex.host.scopes.runner import Runner
from connector_codex.host.scopes.scribe import Scribe
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.scopes.tools import Toolbox
from connector_codex.host.scopes.turn import Turn
from connector_codex.host.scopes.worker import Worker
from connector_codex.host.store.background import Background, Sent
from connector_codex.host.store.database import Database
from connector_codex.host.store.history import History
from connector_codex.host.store.positions import Positions
from connector_codex.host.store.pruning import Pruning
from connector_codex.host.store.requests import Attempts, Outcomes, Parking, Requests
from connector_codex.host.store.scopes import Cancels, Healths, Loops, Threads
from connector_codex.host.store.uploads import Uploads
from connector_codex.host.upkeep import Upkeep
from connector_codex.runtime import Codex
from connector_codex.settings import ApprovalMode, CodexSettings, Settings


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
    """All that takes and answers requests. Returns the operator's way to make one."""
    timing, name, launch = settings.timing, client.member.name, launch or Launch()
    requests, uploads, positions = Requests(db), Uploads(db), Positions(db)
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

    def attend(scope: ScopeId, requests: list[Request], tell: TellTheModel) -> Turn:
        toolbox = Toolbox(scope, requests, client, people, asks, gate)
        return Turn(toolbox, tasks, tell, outbox=outbox, approvals=asked, timing=timing)

    def hire(scope: ScopeId, listener: Callable[[Event], None]) -> Crew:
        attendant = Attendant(partial(attend, scope), outbox)
        thread = ScopeThread(
            scope,
            codex=codex,
            gate=gate,
            threads=Threads(db),
            briefing=Briefing(name, settings.persona).for_scope(scope),
            clock=db.now,
            listener=listener,
            minder=attendant,
        )
        scribe = Scribe(
            scope,
            thread=thread,
            gate=gate,
            observers=observers,
            chronicle=chronicle,
            discretion=discretion,
        )
        healer = Healer(scope, thread, Healths(db), outbox)
        prompts = Prompts(scope, requests, background, people)
        inputs = Inputs(thread, prompts, Attachments(uploads, requests), healer, attendant)
        worker = Worker(thread, healer, inputs, Commands(thread, healer, prompts, gate), scribe)
        return Crew(
            thread=thread,
            healer=healer,
            inputs=inputs,
            attendant=attendant,
            scribe=scribe,
            worker=worker,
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
        uploads=uploads,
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
        uploads=uploads,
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
        uploads=uploads,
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


def look_after(
    settings: Settings, db: Database, codex: Codex, gate: Gate, console: Console, tasks: TaskGroup
) -> Control:
    """Set the clean-up going. Returns what the operator's commands talk to."""
    retention = Retention(db, settings.codex, lambda: gate.server, console.runner.vacated)
    if age := settings.limits.prune_after:
        tasks.start_soon(retention.run, age)
    upkeep = Upkeep(Pruning(db), console.outbox, codex.workspaces, db.now, settings.timing.tidy)
    tasks.start_soon(upkeep.run)
    return Control(db, gate, console, retention)
