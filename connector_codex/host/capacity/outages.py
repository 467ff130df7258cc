"""Tracks the times in which the account cannot be used, such as after a refused login.

An outage holds up every scope, except that a usage limit on a scope's own `/model` holds up only
those on that model. One scope at a time tries the provider again, after a delay that doubles. Its
first answer ends the outage for all.
"""

import math

import anyio
import structlog

from connector_codex.host.conversation.faults import USAGE_LIMIT, Fault, Severity
from connector_codex.host.request import ScopeId

log = structlog.get_logger()

LONGEST_ACCOUNT_RETRY = 300


def doubled(first: float, times: int, longest: float) -> float:
    """Return `first` doubled that many times, but no more than `longest`."""
    return min(first * 2.0 ** min(times, 30), longest)


class Outage:
    """A time in which the account cannot be used. One scope at a time tries it, for all."""

    def __init__(self, fault: Fault, first_delay: float) -> None:
        self.fault = fault
        self.tried_by: ScopeId | None = None
        self._first_delay = first_delay
        self._attempts = 0
        self._retry_at = 0.0

    @property
    def remaining(self) -> float:
        return max(0, self._retry_at - anyio.current_time())

    def extend(self, fault: Fault) -> None:
        self.fault = fault
        if not self.remaining:
            delay = doubled(self._first_delay, self._attempts, LONGEST_ACCOUNT_RETRY)
            self._attempts, self._retry_at = self._attempts + 1, anyio.current_time() + delay


class Outages:
    """The current outages, by model. A `model` is a scope's own choice, or None for the peer's."""

    def __init__(self, first_delay: float) -> None:
        self.last_fault: Fault | None = None
        self.worked_at = -math.inf
        self._first_delay = first_delay
        self._outages: dict[str | None, Outage] = {}

    @property
    def general(self) -> Outage | None:
        return self._outages.get(None)

    def limit_lasts(self, model: str | None) -> float:
        """Return the seconds until a model that has a limit of its own is tried again."""
        outage = self._outages.get(model) if model else None
        return outage.remaining if outage else 0

    def next_attempt(self, model: str | None) -> float:
        return max(self.limit_lasts(model), self.general.remaining if self.general else 0)

    def holds(self, scope: ScopeId, model: str | None) -> Fault | None:
        """Return the fault that the scope must wait out, if another scope is testing the account.

        If none is, this scope becomes the one that tests it.
        """
        for outage in filter(None, map(self._outages.get, {model, None})):
            if outage.tried_by not in (None, scope):
                outage.extend(outage.fault)
                return outage.fault
            outage.tried_by = scope
        return None

    def is_tried_by(self, scope: ScopeId) -> bool:
        return any(outage.tried_by == scope for outage in self._outages.values())

    def release(self, scope: ScopeId) -> None:
        for outage in self._outages.values():
            if outage.tried_by == scope:
                outage.tried_by = None

    def report(self, fault: Fault | None, model: str | None) -> bool:
        """Note a turn's fault, or with None its success. Returns whether that ended an outage."""
        self.last_fault = fault
        if fault is None:
            self.worked_at = anyio.current_time()
            return any([self._outages.pop(each, None) for each in (model, None)])  # noqa: C419
        log.warning("turn.failed", condition=fault.condition, severity=fault.severity.name)
        if fault.severity is Severity.ACCOUNT:
            whose = model if fault is USAGE_LIMIT else None
            self._outages.setdefault(whose, Outage(fault, self._first_delay)).extend(fault)
        return False
