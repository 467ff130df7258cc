"""Shows the work to those who only watch it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog

from connector_codex.app_server import Event
from connector_codex.host.request import ReplyAddress, ScopeId

log = structlog.get_logger()

Observer = Callable[[ScopeId, Sequence[ReplyAddress], Event], None]
"""Hears each event of each turn in order, with those who asked for the turn. It must not wait.

Every `TurnStarted` is followed by a `TurnCompleted`, even if Codex dies.
"""


@dataclass(frozen=True)
class Observers:
    """None of them can change an outcome, or fail a turn."""

    each: Sequence[Observer] = ()

    def show(self, scope: ScopeId, askers: Sequence[ReplyAddress], event: Event) -> None:
        for observer in self.each:
            try:
                observer(scope, askers, event)
            except Exception:
                log.exception("observer.fault", scope=str(scope))
