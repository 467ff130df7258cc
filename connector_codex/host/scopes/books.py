"""A conversation's effects on the journal, the outbox and the peer's counts. None of them waits."""

from dataclasses import dataclass

from connector_codex.host.capacity.gate import Gate
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation.faults import USAGE_LIMIT, Fault
from connector_codex.host.conversation.state import askers_of
from connector_codex.host.discretion import with_relative_links
from connector_codex.host.loops import LoopGuard
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import ScopeId
from connector_codex.host.scopes.prompt import label
from connector_codex.host.scopes.summary import Labour
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.store.requests import Attempts
from connector_codex.host.store.scopes import Cancels


@dataclass(frozen=True, kw_only=True)
class Books:
    outbox: Outbox
    deliveries: Deliveries
    attempts: Attempts
    cancels: Cancels
    loop_guard: LoopGuard
    gate: Gate

    def enter(
        self, entry: do.Entry, scope: ScopeId, thread: ScopeThread, labour: Labour | None
    ) -> None:
        outbox = self.outbox
        match entry:
            case do.Answer(jobs, text, changed_files):
                text = with_relative_links(text, thread.workspace.cwd)
                summary = labour.summary() if labour else None
                outbox.answer(askers_of(jobs), text, changed_files=changed_files, summary=summary)
            case do.Close(jobs, outcome, text):
                if isinstance(entry, do.Abandon):
                    thread.holds_cancelled_work()
                outbox.close(askers_of(jobs), outcome, text)
            case do.Drop(jobs):
                outbox.drop(askers_of(jobs), "completed")
            case do.CloseCancelled(jobs, by):
                if any(job.batch for job in jobs):
                    thread.holds_cancelled_work()
                askers = [*askers_of(jobs), *([by.asker] if by else [])]
                outbox.close_as_one(askers, "cancelled", _cancelled(entry))
            case do.NoteCancel(at):
                self.cancels.save(scope, at)
            case do.TellHeld(jobs, fault):
                outbox.remark(askers_of(jobs), "notice", _held(fault, thread.own_model))
            case do.TellWaiting(jobs):
                people = [asker for asker in askers_of(jobs) if not asker.sender.is_agent]
                outbox.remark(people, "progress", f"This is waiting for {self.gate.shortage}.")
            case do.Remember(jobs):
                self.attempts.save(jobs)
            case do.HandBack(jobs):
                # The peer goes on pulling anycasts while only this scope's model is at its limit.
                delay = self.gate.outages.limit_lasts(thread.own_model)
                self.deliveries.hand_back([job.request.key for job in jobs], delay=delay)
            case do.Tally(jobs, worked):
                if worked or not all(asker.sender.is_agent for asker in askers_of(jobs)):
                    self.loop_guard.reset(scope)
                elif jobs:
                    self.loop_guard.count(scope)
            case do.Report(fault):
                self.gate.report(fault, thread.own_model)


def _cancelled(closing: do.CloseCancelled) -> str:
    by, count = closing.by, len(closing.jobs)
    requests = f"{count} request{'s' * (count > 1)}" if count else "the commands left running here"
    if not (count or closing.ended_commands):
        return f"Nothing{' of yours' * bool(by and by.spares_others)} was in hand."
    if by and by.asker.sender.at_console:
        return f"The operator cancelled {requests}."
    if by and by.scope.kind == "channel":
        return f"{label(by.asker.sender.name)} cancelled {requests}."
    return f"Cancelled {requests}."


def _held(fault: Fault, model: str | None) -> str:
    text = f"I cannot work just now: {fault.cause}. Your request is kept and will be retried."
    if model and fault is USAGE_LIMIT:
        text += f" If the limit is on {model} alone, you can /cancel, then /model default."
    return text
