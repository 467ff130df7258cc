"""The guard against two programs that answer each other for ever."""

import time
from enum import Enum, auto

from connector_codex.host.store.requests import Journal

MAX_IDLE_TURNS = 25


class Verdict(Enum):
    OPEN = auto()
    PAUSING = auto()
    """The first message past the limit, which gets the one notice."""
    PAUSED = auto()


class LoopGuard:
    def __init__(self, journal: Journal, *, quiet: float) -> None:
        self._journal = journal
        self._quiet = quiet
        self.notice = (
            f"Paused after {MAX_IDLE_TURNS} exchanges with agents that did no work. Further "
            "messages go unanswered until a person writes here, or it has been quiet for "
            f"{quiet / 60:.3g} minutes."
        )

    def count(self, scope: str) -> None:
        """Only agents prompted the exchange, and it ran no command and changed no file."""
        idle_turns = self._journal.scope(scope).idle_turns + 1
        self._journal.update_scope(scope, idle_turns=idle_turns, heard_at=time.time())

    def reset(self, scope: str) -> None:
        if self._journal.scope(scope).idle_turns:
            self._journal.update_scope(scope, idle_turns=0, paused=False)

    def judge(self, scope: str, *, from_agent: bool) -> Verdict:
        record = self._journal.scope(scope)
        if not from_agent or time.time() - record.heard_at >= self._quiet:
            self.reset(scope)
        elif record.idle_turns >= MAX_IDLE_TURNS:
            self._journal.update_scope(scope, paused=True, heard_at=time.time())
            return Verdict.PAUSED if record.paused else Verdict.PAUSING
        return Verdict.OPEN
