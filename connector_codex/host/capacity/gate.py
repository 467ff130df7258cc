"""Decides whether a scope may use Codex now, and records what each turn costs.

Everything that costs tokens passes here. A scope asks with `request`, and is answered once:

- `OverHourlyLimit`, at once, if it has started too many turns this hour;
- `AccountDown`, when its slot comes, if the account has failed and another scope is testing it;
- `SlotGranted` otherwise, when Codex is running and one of the `--max-turns` slots is free.

The scope calls `release` when it is done. The gate is the only writer of the ledger, and it tells
its subscribers when Codex dies, an outage ends or a budget runs out.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

import anyio
import structlog

from connector_codex.app_server import AppServer, Gone, RateWindow
from connector_codex.host.capacity.budget import Budget
from connector_codex.host.capacity.outages import Outages
from connector_codex.host.capacity.slots import Slots
from connector_codex.host.capacity.supervisor import Supervisor
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.faults import Fault
from connector_codex.host.request import Author, ScopeId
from connector_codex.host.store.ledger import Tokens, TurnLedger, Usage
from connector_codex.runtime import Codex
from connector_codex.settings import Limits, Timing
from connector_codex.system.tasks import Signal, background
from mesh import Condition

log = structlog.get_logger()


class Gate:
    """The peer's one way to Codex: its process, the slots, the outages and the budgets."""

    def __init__(self, codex: Codex, ledger: TurnLedger, limits: Limits, timing: Timing) -> None:
        self.changes = Signal()
        self.slots = Slots(limits.max_turns, self.changes)
        self.outages = Outages(timing.account_retry)
        self.supervisor = Supervisor(codex, self.outages, timing)
        self.budget = Budget(ledger, limits)
        self._ledger = ledger
        self._now = ledger.now
        self._limits = limits
        self._server: AppServer | None = None
        self._reserved: dict[ScopeId, None] = {}
        """Scopes that have been let in with new work, and whose turn is not in the ledger yet."""
        self._listeners: dict[Callable[[on.Event], None], None] = {}

    async def run(self) -> None:
        self._ledger.cut_all()
        async with background() as tasks:
            tasks.start_soon(self._watch_for_midnight)
            await self.supervisor.run(self._use)

    @contextmanager
    def subscribed(self, listener: Callable[[on.Event], None]) -> Iterator[None]:
        """Tell `listener` of Codex's deaths, ended outages and spent budgets, during the block."""
        self._listeners[listener] = None
        try:
            yield
        finally:
            del self._listeners[listener]

    @property
    def server(self) -> AppServer:
        if self._server is None:
            raise Gone("Codex is starting again")
        return self._server

    def renew(self, meanwhile: Callable[[], Awaitable[None]]) -> None:
        """Stop a Codex that is idle, run `meanwhile`, and start another. New work waits for it."""
        if self._server:
            self._use(None)
            self.supervisor.restart(meanwhile)

    @property
    def waiting_for(self) -> str:
        """What the scopes in the line are waiting for, in words for their senders."""
        return "a free slot" if self._server else "Codex to start again"

    @property
    def fullest_window(self) -> RateWindow | None:
        """The provider's most used rate limit, leaving out any that has reset since."""
        windows = self._server.rate_windows.values() if self._server else ()
        current = (each for each in windows if (each.resets_at or math.inf) > self._now())
        return max(current, key=lambda each: (each.used_percent, each.resets_at or 0), default=None)

    @property
    def obstacle(self) -> Condition | None:
        """What keeps every scope from working, if anything does."""
        if self._server is None and self.supervisor.deaths > 1:
            return Condition(code="failed", message="Codex keeps dying; starting it again")
        if outage := self.outages.general:
            return Condition(code=outage.fault.condition, message=outage.fault.cause)
        if self.budget.is_spent:
            return Condition(code="billing", message="this peer has used its tokens for today")
        return None

    @property
    def condition(self) -> Condition | None:
        if obstacle := self.obstacle:
            return obstacle
        # A provider's own words can quote the conversation, and everyone reads presence.
        fault = self.outages.last_fault
        return Condition(code=fault.condition) if fault else None

    def request(
        self,
        scope: ScopeId,
        answer: Callable[[on.SlotGranted | on.OverHourlyLimit | on.AccountDown], None],
        model: str | None,
        *,
        needs_slot: bool,
        new_work: bool,
    ) -> None:
        """Ask for the use of Codex. `answer` is called once, now or when a slot is free.

        Only `new_work` counts against the hourly limit. A command that runs no turn needs no slot.
        """
        if new_work:
            reserved = Counter(each.parent for each in self._reserved)[scope.parent]
            if self._ledger.charged_this_hour(scope) + reserved >= self._limits.turns_per_hour:
                turns = self._limits.turns_per_hour
                text = (
                    f"This conversation has used its {turns} turns for the hour. Ask again later."
                )
                answer(on.OverHourlyLimit(text))
                return
            self._reserved[scope] = None

        def grant() -> None:
            fault = self.outages.holds(scope, model) if needs_slot else None
            answer(on.AccountDown(fault) if fault else on.SlotGranted())

        self.slots.request(scope, grant, exempt=not needs_slot)

    def release(self, scope: ScopeId) -> None:
        self._reserved.pop(scope, None)
        self.outages.release(scope)
        self.slots.release(scope)

    def lend(self, scope: ScopeId) -> AbstractAsyncContextManager[None]:
        return self.slots.lend(scope)

    def report(self, fault: Fault | None, model: str | None) -> None:
        """Note how the provider last behaved. None means that it answered."""
        if fault is None:
            self.supervisor.deaths = 0
        if self.outages.report(fault, model):
            log.info("account.restored")
            self._tell_all(on.AccountRestored())
        self.changes.fire()

    def turn_began(
        self,
        scope: ScopeId,
        senders: Iterable[Author],
        model: str | None,
        turn: str,
        count: int | None,
    ) -> None:
        """Enter a turn in the ledger. A retry does not count against the hourly limit."""
        self._ledger.begin(scope, senders, model, turn, count, charged=scope in self._reserved)
        self._reserved.pop(scope, None)

    def turn_joined(self, scope: ScopeId, senders: Iterable[Author]) -> None:
        self._ledger.join(scope, senders)

    def turn_spent(self, scope: ScopeId, tokens: Tokens, model: str | None) -> None:
        if not any(tokens):
            return
        for excess in self.budget.exceeded(self._ledger.spend(scope, tokens)):
            self._tell_all(excess)
        # The account works again, so the held scopes need not wait for this turn to end.
        if not tokens.estimated and self.outages.is_tried_by(scope):
            self.report(None, model)

    def turn_ended(self, scope: ScopeId, outcome: str) -> None:
        self._ledger.end(scope, outcome)

    def count_before(self, scope: ScopeId, turn: str) -> int | None:
        return self._ledger.count_before(scope, turn)

    def usage(self, scope: ScopeId) -> Usage:
        return self._ledger.usage(scope)

    async def _watch_for_midnight(self) -> None:
        while self.budget.per_day:
            await anyio.sleep(min(self.budget.resets_in, 60))  # The machine may be suspended.
            self.changes.fire()

    def _use(self, server: AppServer | None) -> None:
        self._server = server
        self.slots.open(server is not None)
        if server is None:
            self._ledger.cut_all()
            self._tell_all(on.CodexDied())

    def _tell_all(self, event: on.Event) -> None:
        for listener in self._listeners:
            listener(event)
