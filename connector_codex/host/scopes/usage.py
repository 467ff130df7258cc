"""Records what a scope's turns do and cost: for the ledger, the log and the observers.

Codex reports a model request's tokens once the request and its tool calls are over. It reports none
for a request that a steer or an interrupt cuts off, though the provider bills it. So if we steer or
interrupt, and that takes effect with no report in between, we charge an estimate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import anyio
import structlog

from connector_codex import app_server as codex
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.observers.broadcast import Observers
from connector_codex.host.observers.history import HistoryRecorder
from connector_codex.host.redaction import Redactor
from connector_codex.host.request import ReplyAddress, ScopeId, well_formed
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.store.ledger import Tokens
from connector_codex.protocol import Summary

log = structlog.get_logger()

MAX_NAMES = 20_000
"""The most characters of file names in a summary."""


@dataclass
class RequestTotals:
    """The time, tokens and files of one request, summed over its retries, for its summary."""

    key: str
    began: float = field(default_factory=anyio.current_time)
    tokens: int = 0
    files: set[str] = field(default_factory=set)

    def summary(self) -> Summary:
        # A patch outside the project, such as in the sandbox's /tmp, has a full path.
        names = sorted(well_formed(name) for name in self.files if not name.startswith("/"))
        fitting = sum(size <= MAX_NAMES for size in accumulate(map(len, names)))
        return Summary(
            seconds=round(anyio.current_time() - self.began, 1),
            tokens=self.tokens,
            files=tuple(names[:fitting]),
            more_files=len(names) - fitting,
        )


class TurnUsage:
    """Follows one scope's turns, and charges their tokens to those who asked for them."""

    def __init__(
        self,
        scope: ScopeId,
        *,
        thread: ScopeThread,
        gate: Gate,
        observers: Observers,
        history: HistoryRecorder,
        redactor: Redactor,
    ) -> None:
        self.askers: Sequence[ReplyAddress] = ()
        """Those whom the running turn serves, or else those whom the last one did."""
        self.totals: RequestTotals | None = None
        self._scope = scope
        self._thread = thread
        self._gate = gate
        self._observers = observers
        self._history = history
        self._redactor = redactor
        self._live: str | None = None
        self._patched: set[str] = set()
        self._failing_since = math.inf
        self._has_asked = False
        """Whether the running turn has got as far as a request to the model."""
        self._expects_a_cut = False
        self._unreported_characters = 0

    @property
    def fails_alone(self) -> bool:
        """Whether the provider has answered another scope since this one began to fail."""
        return self._failing_since < self._gate.outages.worked_at

    def begin_totals(self, key: str) -> None:
        if not (self.totals and self.totals.key == key):
            self.totals = RequestTotals(key)

    def expect_a_cut(self) -> None:
        """Note that Codex is about to be steered or interrupted."""
        self._expects_a_cut = self._has_asked

    def observe(self, event: codex.Event) -> None:
        scope, thread, gate = self._scope, self._thread, self._gate
        askers = self.askers if gate.slots.holds(scope) else ()
        self._observers.show(scope, askers, event)
        match event:
            case codex.TurnStarted(turn):
                self._live, self._patched = turn, set()
                self._has_asked = self._expects_a_cut = False
                senders, model = (
                    [each.sender for each in askers],
                    thread.model or thread.saved.model,
                )
                gate.turn_began(scope, senders, model, turn, thread.saved.tokens)
            case codex.TurnCompleted():
                self._turn_ended(event)
            case codex.TokenUsage():
                if spent := thread.spent(event, is_a_replay=event.turn != self._live):
                    self._expects_a_cut, self._unreported_characters = False, 0
                    output = min(event.last_output, spent)
                    cached = min(event.last_cached, spent - output)
                    self._charge(Tokens(spent - cached - output, cached, output))
            case codex.ItemStarted(item=codex.Other("contextCompaction")):
                self._has_asked = True
            case codex.ItemCompleted(item=codex.UserMessage(text=text)):
                self._charge_for_a_cut()
                self._has_asked = True
                self._unreported_characters += len(text)
                gate.turn_joined(scope, (asker.sender for asker in askers))
            case codex.ItemCompleted(item=codex.Other("contextCompaction")):
                thread.was_compacted()
            case codex.ItemCompleted(item=codex.FileChange(paths, succeeded=True)):
                self._patched.update(paths)

    def note_files(self) -> None:
        """Record the files that the turn changed. Call it once the workspace has looked at them."""
        written = self._thread.workspace.written(self._patched)
        self._history.wrote(self._scope, written)
        if self.totals:
            self.totals.files.update(written)

    def lost_codex(self) -> None:
        """Show the observers an end to the turn that Codex died in."""
        if turn := self._live:
            ending, self._live = codex.TurnCompleted(turn, "failed", None), None
            self._observers.show(self._scope, self.askers, ending)

    def _charge(self, tokens: Tokens) -> None:
        self._gate.turn_spent(self._scope, tokens, self._thread.own_model)
        if self.totals:
            self.totals.tokens += sum(tokens)

    def _charge_for_a_cut(self) -> None:
        if self._expects_a_cut:
            self._expects_a_cut = False
            context = self._thread.saved.context
            self._charge(Tokens.of_a_cut_request(context, self._unreported_characters))

    def _turn_ended(self, ending: codex.TurnCompleted) -> None:
        if ending.status == "interrupted":
            self._charge_for_a_cut()
        else:
            self._unreported_characters = 0
        self._live = None
        self._thread.turn_ended(ending.status)
        self._gate.turn_ended(self._scope, ending.status)
        if error := ending.error:
            self._failing_since = min(self._failing_since, anyio.current_time())
            said = self._redactor.for_the_log(error.message)
            log.warning("provider.error", scope=str(self._scope), code=error.code, said=said)
        else:
            self._failing_since = math.inf
