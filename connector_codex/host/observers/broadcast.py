"""Passes each of Codex's events to every observer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog

from connector_codex.app_server import Event
from connector_codex.host.request import ReplyAddress, ScopeId

log = structlog.get_logger()

Observer = Callable[[ScopeId, Sequence[ReplyAddress], Event], None]
"""A function that hears each event of each turn, in order, with who asked for the turn.

It must not wait. Every `TurnStarted` is followed by a `TurnCompleted`, even if Codex dies.
"""


@dataclass(frozen=True)
class Observers:
    """All the observers. An error in one is logged, and cannot fail the turn."""

    each: Sequence[Observer] = ()

    def show(self, scope: ScopeId, askers: Sequence[ReplyAddress], event: Event) -> None:
        for observer in self.each:
            try:
                observer(scope, askers, event)
            except Exception:
                log.exception("observer.fault", scope=str(scope))
