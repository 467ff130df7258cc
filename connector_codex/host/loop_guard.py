"""The guard against two programs that answer each other for ever."""

from enum import Enum, auto

from connector_codex.host.request import ScopeId
from connector_codex.host.store.database import Clock
from connector_codex.host.store.scopes import LoopCount, LoopCounts

MAX_IDLE_TURNS = 25


class LoopState(Enum):
    """Whether a scope takes messages from agents."""

    OPEN = auto()
    PAUSING = auto()
    """This is the first message past the limit, which gets the only notice."""
    PAUSED = auto()


class LoopGuard:
    """Pauses a scope after too many turns in a row that only agents prompted and did no work."""

    def __init__(self, loops: LoopCounts, clock: Clock, *, quiet: float) -> None:
        self._loops = loops
        self._now = clock
        self._quiet = quiet
        self.notice = (
            f"Paused after {MAX_IDLE_TURNS} exchanges with agents that did no work. Further "
            "messages go unanswered until a person writes here, or it has been quiet for "
            f"{quiet / 60:.3g} minutes."
        )

    def count(self, scope: ScopeId) -> None:
        """Count an exchange that only agents prompted, and that did no work."""
        count = self._loops.of(scope)
        self._loops.save(scope, LoopCount(count.idle_turns + 1, count.paused, self._now()))

    def reset(self, scope: ScopeId) -> None:
        if self._loops.of(scope).idle_turns:
            self._loops.save(scope, LoopCount())

    def judge(self, scope: ScopeId, *, from_agent: bool) -> LoopState:
        """Return whether a new message may be answered. A person or a long silence ends a pause."""
        count = self._loops.of(scope)
        if not from_agent or self._now() - count.heard_at >= self._quiet:
            self.reset(scope)
        elif count.idle_turns >= MAX_IDLE_TURNS:
            self._loops.save(scope, LoopCount(count.idle_turns, True, self._now()))
            return LoopState.PAUSED if count.paused else LoopState.PAUSING
        return LoopState.OPEN
