"""The parts that serve one loaded scope, and which of them hears of what."""

from dataclasses import dataclass
from functools import partial

from connector_codex import app_server as codex
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.state import Jobs, askers_of
from connector_codex.host.scopes.attendant import Attendant
from connector_codex.host.scopes.healer import Healer
from connector_codex.host.scopes.inputs import Inputs
from connector_codex.host.scopes.scribe import Scribe
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.scopes.worker import Worker


@dataclass(frozen=True, kw_only=True)
class Crew:
    thread: ScopeThread
    healer: Healer
    inputs: Inputs
    attendant: Attendant
    scribe: Scribe
    worker: Worker

    def submit(self, call: do.Call) -> None:
        """The worker makes the call in its turn. The others hear of it at once."""
        match call:
            case do.StartTurn(jobs=jobs):
                self.attendant.begin([job.request for job in jobs], self.thread.tell_the_model)
                self.scribe.serve(askers_of(jobs))
                self.scribe.begin_labour(jobs[0].request.key)
            case do.Steer(jobs=jobs) if turn := self.attendant.turn:
                turn.steered([job.request for job in jobs])
                self.scribe.serve(turn.askers)
            case do.Compact(request=request):
                self.scribe.serve([request.asker])
            case do.Interrupt():
                self.attendant.dismiss()
        self.worker.submit(call)

    def release(self) -> None:
        """The conversation has moved on from whatever it was doing."""
        self.attendant.dismiss()
        self.worker.abandon_slow_calls()
        if workspace := self.thread.used_workspace:
            workspace.sandbox.release()

    def heard(self, jobs: Jobs) -> None:
        if turn := self.attendant.turn:
            for job in (job for job in jobs if not job.command):
                turn.heard(job.request.asker.sender, partial(self.inputs.prompts.text_of, job))

    def observe(self, event: codex.Event) -> on.TurnEvent | None:
        """Returns what it means to the conversation: a message once whole, an action at once."""
        self.scribe.observe(event)
        self.attendant.observe(event)
        match event:
            case codex.TurnStarted() | codex.TurnCompleted() | codex.PromptBlocked():
                return event
            case codex.ItemCompleted(turn, codex.UserMessage(batch) as item):
                self.inputs.was_read(batch)
                return on.Produced(turn, item)
            case codex.ItemCompleted(turn, codex.AgentMessage() as item):
                return on.Produced(turn, item)
            case codex.ItemStarted(turn, codex.Action() | codex.Other() as item):
                return on.Produced(turn, item)
        return None
