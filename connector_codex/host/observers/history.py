"""Writes down what each turn read, did and answered, for `cotal-codex history`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from connector_codex import app_server as codex
from connector_codex.host.redaction import Redactor
from connector_codex.host.request import ReplyAddress, ScopeId
from connector_codex.host.store.history import HistoryEntry, TurnHistory
from connector_codex.host.store.requests import Requests


@dataclass(frozen=True)
class HistoryRecorder:
    """Observes turns, and adds their messages, commands, files and answers to the journal."""

    history: TurnHistory
    requests: Requests
    redactor: Redactor

    def observe(self, scope: ScopeId, askers: Sequence[ReplyAddress], event: codex.Event) -> None:
        if entries := [*self._entries(event)]:
            self.history.add(scope, entries)

    def wrote(self, scope: ScopeId, paths: Iterable[str]) -> None:
        self.history.add(scope, (HistoryEntry("file", path) for path in paths))

    def _entries(self, event: codex.Event) -> Iterable[HistoryEntry]:
        match event:
            case codex.ItemCompleted(item=codex.UserMessage(str(batch))):
                for request in self.requests.sent_as(batch):
                    command = request.command
                    text = f"/{command.name} {request.text}" if command else request.text
                    yield HistoryEntry("message", text, request.asker.sender.name)
            case codex.ItemCompleted(
                item=codex.AgentMessage(text, "answer" | "partial" | "unlabelled")
            ):
                yield HistoryEntry("answer", text)
            case codex.ItemStarted(item=codex.CommandRun(command)):
                yield HistoryEntry("command", command)
            case codex.ItemStarted(item=codex.ToolUse(name=name)):
                yield HistoryEntry("tool", name)
            case codex.TurnCompleted(error=codex.TurnError(message)):
                yield HistoryEntry("error", self.redactor.for_the_log(message))
