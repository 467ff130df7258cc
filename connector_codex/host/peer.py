"""Puts the host together, runs it, and takes it apart."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import anyio
import structlog
from anyio.abc import TaskStatus

import mesh
from connector_codex.errors import SetupError, first_of
from connector_codex.host.access import People
from connector_codex.host.approvals import Approvals
from connector_codex.host.asks import Correspondence
from connector_codex.host.capacity.outages import Health, show_presence
from connector_codex.host.capacity.slots import Slots
from connector_codex.host.capacity.supervisor import Supervisor
from connector_codex.host.context import Context
from connector_codex.host.deliveries import Deliveries
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.inbound.loops import LoopGuard
from connector_codex.host.inbound.router import Router
from connector_codex.host.inbound.sources import Anycasts, Channels, Inbox
from connector_codex.host.naming import Signer
from connector_codex.host.outbox import Outbox
from connector_codex.host.replies import Composer
from connector_codex.host.scopes.runner import Scopes
from connector_codex.host.services import Services
from connector_codex.host.store.database import open_database
from connector_codex.host.store.requests import Journal
from connector_codex.host.upkeep import keep_tidy
from connector_codex.runtime import Codex, check_workspace
from connector_codex.settings import Settings
from connector_codex.state import Identity, StateFolder
from mesh.tasks import Signal

log = structlog.get_logger()


@dataclass(frozen=True)
class Online:
    principal: str
    account: str
    model: str | None


async def serve(
    settings: Settings, *, task_status: TaskStatus[Online] = anyio.TASK_STATUS_IGNORED
) -> None:
    """Be a teammate until cancelled. Raises `SetupError` or `MeshError`.

    A stop needs no steps of its own: Codex's turns end with its process, the mesh client hands
    back what it holds, and the next start reads the journal as it would after a crash.
    """
    check_workspace(settings.codex.workspace, settings.codex.state_dir)  # Before any writing.
    folder = StateFolder(settings.codex.state_dir)
    with folder.lock(), open_database(folder.journal) as db, _first_cause():
        journal, identity, changes = Journal(db), folder.identity(), Signal()
        sandboxes = max(settings.codex.max_sandboxes, settings.limits.max_turns)
        codex = Codex.prepare(replace(settings.codex, max_sandboxes=sandboxes))
        slots = Slots(settings.limits.max_turns, changes)
        health = Health(settings.timing, changes)
        supervisor = Supervisor(codex, slots, health, settings.timing)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervisor.run)
            member = _member(settings, identity, codex, journal)
            async with mesh.connect(settings.access, member) as client:
                await supervisor.started.wait()
                signer, deliveries = Signer(identity.secret), Deliveries(changes)
                people = People(client.roster, settings.allow_from, settings.operators)
                outbox = Outbox(journal, deliveries, Composer(client, signer))
                context = Context(journal, people)
                services = Services(
                    settings=settings,
                    journal=journal,
                    codex=codex,
                    supervisor=supervisor,
                    slots=slots,
                    health=health,
                    client=client,
                    people=people,
                    deliveries=deliveries,
                    outbox=outbox,
                    context=context,
                    correspondence=Correspondence(client, journal, context, signer),
                    approvals=Approvals(people, outbox, patience=settings.timing.decision),
                    loop_guard=LoopGuard(journal, quiet=settings.timing.pause),
                )
                await _work(services, changes, task_status)


async def _work(services: Services, changes: Signal, task_status: TaskStatus[Online]) -> None:
    client, codex = services.client, services.codex
    services.journal.save_peer(client.member.name, client.principal)
    async with anyio.create_task_group() as tasks:
        admission = Admission(services, Scopes(services, tasks))
        admission.resume()
        router = Router(services, admission)
        tasks.start_soon(services.outbox.run)
        tasks.start_soon(Inbox(services, router, changes).run)
        tasks.start_soon(Channels(services, router).run)
        if client.member.role:
            tasks.start_soon(Anycasts(services, router, changes).run)
        tasks.start_soon(show_presence, client, services.slots, services.health, changes)
        tasks.start_soon(keep_tidy, services)
        async with client.present():
            online = Online(client.principal, codex.account.description, codex.model)
            log.info("peer.online", **vars(online))
            task_status.started(online)
            await anyio.sleep_forever()


def _member(settings: Settings, identity: Identity, codex: Codex, journal: Journal) -> mesh.Member:
    member = settings.member
    meta = {"connector": "codex-app-server"} | ({"model": codex.model} if codex.model else {})
    member = replace(member, meta={**member.meta, **meta}, inbox_expiry=None)
    if settings.access.authenticated:
        return member
    lifecycle_uid = member.lifecycle_uid or identity.lifecycle_uid
    return replace(
        member,
        actor=member.actor or identity.actor,
        lifecycle_uid=lifecycle_uid,
        inbox_since=journal.inbox_read_to(lifecycle_uid),
    )


@contextmanager
def _first_cause() -> Iterator[None]:
    """Raise a failure that the operator can act on by itself, out of its tasks' groups."""
    try:
        yield
    except ExceptionGroup as group:
        cause = first_of(group)
        if isinstance(cause, SetupError | mesh.MeshError | sqlite3.DatabaseError):
            raise cause from cause.__cause__
        raise
