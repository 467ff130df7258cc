"""Writes down what a scope's turns do and cost: for the ledger, the log and those who watch."""

import math
from collections.abc import Sequence

import anyio
import structlog

from connector_codex import app_server as codex
from connector_codex.errors import SetupError
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.conversation.faults import Fault, Severity
from connector_codex.host.discretion import Discretion, without_places
from connector_codex.host.request import Asker, ScopeId
from connector_codex.host.scopes.chronicle import Chronicle
from connector_codex.host.scopes.observers import Observers
from connector_codex.host.scopes.summary import Labour
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.store.database import JournalError

log = structlog.get_logger()


class Scribe:
    def __init__(
        self,
        scope: ScopeId,
        *,
        thread: ScopeThread,
        gate: Gate,
        observers: Observers,
        chronicle: Chronicle,
        discretion: Discretion,
    ) -> None:
        self.askers: Sequence[Asker] = ()
        """Of the turn in hand, or else of the last."""
        self.labour: Labour | None = None
        self._scope = scope
        self._thread = thread
        self._gate = gate
        self._observers = observers
        self._chronicle = chronicle
        self._discretion = discretion
        self._live: str | None = None
        self._patched: set[str] = set()
        self._ran_commands = False
        self._failing_since = math.inf

    @property
    def only_patched(self) -> bool:
        """Whether the turn's reports show that it changed files, with no need to look."""
        return bool(self._patched) and not self._ran_commands

    @property
    def fails_alone(self) -> bool:
        return self._failing_since < self._gate.outages.worked_at

    def serve(self, askers: Sequence[Asker]) -> None:
        """Those whose requests are in the turn now, or are about to start one."""
        self.askers = askers

    def begin_labour(self, key: str) -> None:
        if not (self.labour and self.labour.key == key):
            self.labour = Labour(key)

    def observe(self, event: codex.Event) -> None:
        scope, thread, gate = self._scope, self._thread, self._gate
        askers = self.askers if gate.slots.holds(scope) else ()
        self._observers.show(scope, askers, event)
        match event:
            case codex.TurnStarted(turn):
                self._live, self._patched, self._ran_commands = turn, set(), False
                senders, model = (
                    [each.sender for each in askers],
                    thread.model or thread.saved.model,
                )
                gate.turn_began(scope, senders, model, turn, thread.saved.tokens)
            case codex.TurnCompleted():
                self._turn_ended(event)
            case codex.TokenUsage():
                spent = thread.spent(event, is_a_replay=event.turn != self._live)
                gate.turn_spent(scope, spent, thread.own_model)
                if self.labour:
                    self.labour.tokens += spent
            case codex.ItemCompleted(item=codex.UserMessage()):
                gate.turn_joined(scope, (asker.sender for asker in askers))
            case codex.ItemCompleted(item=codex.Other("contextCompaction")):
                thread.was_compacted()
            case codex.ItemCompleted(item=codex.FileChange(paths, succeeded=True)):
                self._patched.update(paths)
            case codex.ItemStarted(item=codex.CommandRun()):
                self._ran_commands = True

    def note_files(self) -> None:
        """Once the workspace has looked at what the turn left."""
        written = self._thread.workspace.written(self._patched)
        self._chronicle.wrote(self._scope, written)
        if self.labour:
            self.labour.files.update(written)

    def lost_codex(self) -> None:
        if turn := self._live:
            ending, self._live = codex.TurnCompleted(turn, "failed", None), None
            self._observers.show(self._scope, self.askers, ending)

    def fault_of(self, error: Exception) -> Fault:
        """Log a call's failure in full. Returns what a sender may be told of it."""
        scope, cause = str(self._scope), self._discretion.for_the_log(str(error))
        match error:
            case JournalError():
                raise error
            case codex.Refused():
                log.warning("codex.refused", scope=scope, cause=cause)
                return Fault(Severity.PASSING, "it refused a call, for a reason that the log shows")
            case OSError():
                log.warning("scope.failed", scope=scope, cause=str(error))
                return Fault(Severity.PASSING, error.strerror or "the system refused a call")
            case SetupError():
                log.error("scope.refused", scope=scope, cause=str(error))
                return Fault(Severity.PERMANENT, without_places(str(error)))
        # The request is in the journal, so a fault that ended the peer would at every start.
        log.error("scope.fault", scope=scope, exc_info=error)
        return Fault(Severity.PERMANENT, "a fault in this peer, which its log shows")

    def _turn_ended(self, ending: codex.TurnCompleted) -> None:
        self._live = None
        self._thread.turn_ended()
        self._gate.turn_ended(self._scope, ending.status)
        if error := ending.error:
            self._failing_since = min(self._failing_since, anyio.current_time())
            said = self._discretion.for_the_log(error.message)
            log.warning("provider.error", scope=str(self._scope), code=error.code, said=said)
        else:
            self._failing_since = math.inf
