"""How the model provider and Codex are doing, for every scope alike, and our presence."""

from collections.abc import Callable, Iterator

import anyio
import structlog

from connector_codex.host.capacity.slots import Slots
from connector_codex.host.conversation.faults import USAGE_LIMIT, Fault, Severity
from connector_codex.settings import Timing
from mesh import Client, Condition
from mesh.tasks import Signal

log = structlog.get_logger()

LONGEST_ACCOUNT_RETRY = 300


def doubling(first: float, longest: float) -> Iterator[float]:
    while True:
        yield first
        first = min(2 * first, longest)


class Outage:
    """A time in which the account cannot be used. The scopes that wait try again together."""

    def __init__(self, fault: Fault, first_delay: float) -> None:
        self.fault = fault
        self._delays = doubling(first_delay, LONGEST_ACCOUNT_RETRY)
        self._retry_at = 0.0

    @property
    def remaining(self) -> float:
        return max(0, self._retry_at - anyio.current_time())

    def extend(self, fault: Fault) -> None:
        self.fault = fault
        if not self.remaining:
            self._retry_at = anyio.current_time() + next(self._delays)


class Health:
    def __init__(self, timing: Timing, changes: Signal) -> None:
        self.deaths = 0
        """Of Codex, since it last did anything useful."""
        self.on_restored: Callable[[], None] = lambda: None
        self._last_fault: Fault | None = None
        self._outages: dict[str | None, Outage] = {}
        """By the chosen model whose usage limit it is. Under None is the whole peer's."""
        self._timing = timing
        self._changes = changes

    @property
    def outage(self) -> Outage | None:
        return self._outages.get(None)

    def limit_lasts(self, chosen_model: str | None) -> float:
        """Seconds until a model that has a limit of its own is tried again."""
        outage = self._outages.get(chosen_model) if chosen_model else None
        return outage.remaining if outage else 0

    def next_attempt(self, chosen_model: str | None) -> float:
        return max(self.limit_lasts(chosen_model), self.outage.remaining if self.outage else 0)

    def report(self, fault: Fault | None, chosen_model: str | None) -> None:
        self._last_fault = fault
        if fault is None:
            self.deaths = 0
            if over := self._outages.keys() & {chosen_model, None}:
                for model in over:
                    del self._outages[model]
                log.info("account.restored")
                self.on_restored()
        else:
            log.warning("turn.failed", condition=fault.condition, severity=fault.severity.name)
            if fault.severity is Severity.ACCOUNT:
                model = chosen_model if fault is USAGE_LIMIT else None
                first = Outage(fault, self._timing.account_retry)
                self._outages.setdefault(model, first).extend(fault)
        self._changes.fire()

    def condition(self, *, codex_up: bool) -> Condition | None:
        if not codex_up and self.deaths > 1:
            return Condition(code="failed", message="Codex keeps dying; starting it again")
        if self.outage:
            return Condition(code=self.outage.fault.condition, message=self.outage.fault.cause)
        # A provider's own words can quote the conversation, and everyone reads presence.
        return Condition(code=self._last_fault.condition) if self._last_fault else None


async def show_presence(client: Client, slots: Slots, health: Health, changes: Signal) -> None:
    shown = None
    while True:
        now = (slots.working, slots.waiting, health.condition(codex_up=bool(slots.server)))
        if now != shown:
            working, waiting, condition = shown = now
            if working:
                client.set_presence("working", f"{working} turn{'s' * (working > 1)}", condition)
            elif waiting:
                client.set_presence("waiting", "for a teammate", condition)
            else:
                client.set_presence("waiting" if health.outage else "idle", None, condition)
        await changes.wait()
