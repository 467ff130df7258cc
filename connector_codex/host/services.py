"""The parts that all scopes share."""

from dataclasses import dataclass

from connector_codex.host.access import People
from connector_codex.host.approvals import Approvals
from connector_codex.host.asks import Correspondence
from connector_codex.host.capacity.outages import Health
from connector_codex.host.capacity.slots import Slots
from connector_codex.host.capacity.supervisor import Supervisor
from connector_codex.host.context import Context
from connector_codex.host.deliveries import Deliveries
from connector_codex.host.inbound.loops import LoopGuard
from connector_codex.host.outbox import Outbox
from connector_codex.host.store.requests import Journal
from connector_codex.runtime import Codex
from connector_codex.settings import Settings
from mesh import Client


@dataclass(frozen=True, kw_only=True)
class Services:
    settings: Settings
    journal: Journal

    codex: Codex
    supervisor: Supervisor
    slots: Slots
    health: Health

    client: Client
    people: People
    deliveries: Deliveries
    outbox: Outbox

    context: Context
    correspondence: Correspondence
    approvals: Approvals
    loop_guard: LoopGuard

    def chosen_model(self, scope: str) -> str | None:
        """The scope's `/model`, if that is another than the peer's."""
        model = self.journal.scope(scope).chosen_model
        return None if model == self.codex.model else model
