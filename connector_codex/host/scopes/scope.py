"""One loaded scope: its mailbox, and the one place where its effects are carried out.

A `Scope` is a task that reads its mail in order. It passes each piece to the pure `step` of
`conversation/`, and carries out the effects that come back. It waits for nothing but mail, so a
`/cancel` is never stuck behind a slow copy. An effect that takes time goes to the scope's `Worker`,
whose result comes back as more mail.

    mail ─▶ step(state, event) ─▶ effects ─▶ gate, journal, outbox: at once
      ▲                                  └─▶ worker ─▶ Codex, workspace
      └────────── results, and Codex's events ──────────┘
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never
from uuid import uuid4

from anyio.abc import TaskGroup

import mesh
from connector_codex import app_server as codex
from connector_codex.host.access import AccessRules
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.faults import USAGE_LIMIT, Fault
from connector_codex.host.conversation.state import Conversation, PhaseLabel, Unloaded, askers_of
from connector_codex.host.conversation.transitions import step
from connector_codex.host.loop_guard import LoopGuard
from connector_codex.host.observers.broadcast import Observers
from connector_codex.host.observers.history import HistoryRecorder
from connector_codex.host.outbound.approvals import Approvals
from connector_codex.host.outbound.asks import Asks
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.outbound.pull_requests import PullRequests
from connector_codex.host.redaction import Redactor, with_relative_links
from connector_codex.host.request import Request, ScopeId
from connector_codex.host.scopes.answers import AnswerSender
from connector_codex.host.scopes.commands import CommandRunner, in_utc
from connector_codex.host.scopes.prompt import Attachments, Prompts, label, scope_instructions
from connector_codex.host.scopes.pull_requests import PullRequestWork
from connector_codex.host.scopes.repair import ThreadRepair
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.scopes.tools import Toolbox
from connector_codex.host.scopes.turn import CurrentTurn, RunningTurn
from connector_codex.host.scopes.usage import TurnUsage
from connector_codex.host.scopes.worker import Worker
from connector_codex.host.store.background import Background
from connector_codex.host.store.database import Database
from connector_codex.host.store.requests import Attempts, Requests
from connector_codex.host.store.scopes import CancelTimes, RepairStates, Threads
from connector_codex.host.store.uploads import Uploads
from connector_codex.runtime import Codex
from connector_codex.settings import Settings, WorkspaceMode
from connector_codex.system.tasks import Signal
from connector_codex.text import counted


@dataclass(frozen=True, kw_only=True)
class HostServices:
    """The parts of the host that all scopes share."""

    settings: Settings
    tasks: TaskGroup
    db: Database
    codex: Codex
    client: mesh.Client
    gate: Gate
    outbox: Outbox
    deliveries: Deliveries
    background: Background
    people: AccessRules
    asks: Asks
    approvals: Approvals | None
    """None if the settings say to refuse without asking an operator."""
    loop_guard: LoopGuard
    observers: Observers
    history: HistoryRecorder
    redactor: Redactor
    pulls: PullRequests | None
    """None if the peer has no forge."""


@dataclass(frozen=True)
class ScopeActivity:
    """What a busy scope is doing, as `cotal-codex watch` shows it."""

    scope: str
    doing: str
    serving: list[str]
    queued: int


class Scope:
    """The task of one loaded scope. It owns the conversation's state, thread, worker and turn."""

    def __init__(self, name: ScopeId, services: HostServices) -> None:
        settings, db, gate = services.settings, services.db, services.gate
        self.name = name
        self._services = services
        self._state = Conversation(
            uuid4().hex,
            settings.limits,
            settings.timing,
            CancelTimes(db).last(name),
            applies_work=settings.codex.workspace_mode is WorkspaceMode.SHARED
            or name.kind == "pull",
        )
        self._mailbox: deque[on.Event | codex.Event] = deque()
        self._delivered = Signal()
        self._alarm: asyncio.TimerHandle | None = None
        self._current = CurrentTurn(services.outbox)
        self._thread = thread = ScopeThread(
            name,
            codex=services.codex,
            gate=gate,
            threads=Threads(db),
            briefing=scope_instructions(
                name,
                services.client.member.name,
                settings.persona,
                turn_timeout=settings.limits.turn_timeout,
            ),
            clock=db.now,
            listener=self.post,
            hooks=self._current,
        )
        thread.keep_within(settings.limits)
        self._usage = TurnUsage(
            name,
            thread=thread,
            gate=gate,
            observers=services.observers,
            history=services.history,
            redactor=services.redactor,
        )
        self._repair = ThreadRepair(name, thread, RepairStates(db), services.outbox)
        self._prompts = Prompts(name, Requests(db), services.background, services.people)
        pull_requests = PullRequestWork(
            scope=name,
            thread=thread,
            codex=services.codex,
            pulls=services.pulls,
            has_remote=settings.codex.remote is not None,
            redactor=services.redactor,
            our_name=services.client.member.name,
        )
        self._worker = Worker(
            name,
            thread=thread,
            repair=self._repair,
            prompts=self._prompts,
            attachments=Attachments(Uploads(db), Requests(db)),
            current=self._current,
            commands=CommandRunner(
                thread, self._repair, self._prompts, gate, settings.limits, pull_requests
            ),
            pull_requests=pull_requests,
            usage=self._usage,
            redactor=services.redactor,
        )
        self._answers = AnswerSender(thread, self._worker, services.outbox)

    @property
    def activity(self) -> ScopeActivity | None:
        """What the scope is doing, or None if it is idle."""
        state, turn = self._state, self._current.turn
        if state.activity is PhaseLabel.IDLE:
            return None
        serving = [*dict.fromkeys(asker.sender.name for asker in turn.askers)] if turn else []
        doing = self._describe(state.activity)
        return ScopeActivity(str(self.name), doing, serving, len(state.queue))

    def post(self, mail: on.Event | codex.Event) -> None:
        """Add to the mailbox. Messages that wait there together become one event, and one input."""
        last = self._mailbox[-1] if self._mailbox else None
        if isinstance(mail, on.Arrived) and isinstance(last, on.Arrived):
            self._mailbox[-1] = on.Arrived(last.jobs + mail.jobs)
        else:
            self._mailbox.append(mail)
        self._delivered.fire()

    async def run(self, caught_up: Callable[[bool], None]) -> None:
        """Read the mail until the scope is unloaded and has none.

        Whenever the mailbox is empty, `caught_up` is told whether the scope could be unloaded.
        """
        self._services.tasks.start_soon(self._worker.run, self._post_result)
        try:
            with self._services.gate.subscribed(self.post):
                while self._mailbox or not isinstance(self._state.phase, Unloaded):
                    await self._delivered.until(lambda: self._mailbox)
                    self._read(self._mailbox.popleft())
                    if not self._mailbox:
                        caught_up(self._state.can_unload)
        finally:
            self._worker.close()
            if self._alarm:
                self._alarm.cancel()

    def _read(self, mail: on.Event | codex.Event) -> None:
        if isinstance(mail, on.Arrived) and (turn := self._current.turn):
            for job in mail.jobs:
                if not job.command:
                    turn.heard(job.request.asker.sender, partial(self._prompts.text_of, job))
        elif isinstance(mail, on.CodexDied):
            self._usage.lost_codex()
        if event := self._observe(mail) if isinstance(mail, codex.Event) else mail:
            self._state, effects = step(self._state, event)
            for effect in effects:
                self._perform(effect)

    def _observe(self, event: codex.Event) -> on.TurnEvent | None:
        """Pass one of Codex's events round, and return what it means to the conversation.

        A message counts once it is complete, and an action as soon as it starts.
        """
        self._usage.observe(event)
        self._current.observe(event)
        match event:
            case codex.TurnStarted() | codex.TurnCompleted() | codex.PromptBlocked():
                return event
            case codex.ItemCompleted(turn, codex.UserMessage(batch) as item):
                self._prompts.was_read(batch)
                self._thread.was_read(batch)
                self._repair.was_read(batch)
                return on.ItemProduced(turn, item)
            case codex.ItemCompleted(turn, codex.AgentMessage() as item):
                return on.ItemProduced(turn, item)
            case codex.ItemStarted(turn, codex.Action() | codex.Sleep() | codex.Other() as item):
                return on.ItemProduced(turn, item)
        return None

    def _perform(self, effect: do.Effect) -> None:
        """Carry out one effect, without waiting. No other code looks at an effect's type."""
        services, thread, worker = self._services, self._thread, self._worker
        gate, outbox = services.gate, services.outbox
        match effect:
            # The gate and the clock
            case do.AcquireSlot():
                self._acquire_slot(effect)
            case do.ReleaseSlot():
                self._current.end()
                worker.abandon_slow_calls()
                if workspace := thread.used_workspace:
                    workspace.sandbox.release()
                gate.release(self.name)
            case do.SetAlarm(ticket, seconds):
                self._set_alarm(ticket, seconds)
            case do.RestartCodex():
                gate.supervisor.restart()
            case do.ReportProviderHealth(fault):
                gate.report(fault, thread.own_model)

            # Calls to Codex and the workspace, which the worker makes in order
            case do.ReadPastTurns(ticket, jobs):
                worker.submit(ticket, partial(worker.read_past_turns, jobs))
            case do.Prepare(ticket, jobs):
                worker.submit(ticket, partial(worker.prepare, jobs), is_slow=True)
            case do.StartTurn(ticket, jobs, note):
                self._current.turn = self._new_turn([job.request for job in jobs])
                self._usage.askers = askers_of(jobs)
                self._usage.begin_totals(jobs[0].request.key)
                worker.submit(ticket, partial(worker.start_turn, jobs, note))
            case do.Steer(turn, jobs):
                if running := self._current.turn:
                    running.steered([job.request for job in jobs])
                    self._usage.askers = running.askers
                worker.submit(None, partial(worker.steer, turn, jobs))
            case do.CompactThread(ticket, request):
                self._usage.askers = [request.asker]
                worker.submit(ticket, partial(worker.compact, request))
            case do.RunCommand(ticket, request):
                worker.submit(ticket, partial(worker.run_command, request), is_slow=True)
            case do.CollectChanges(ticket, is_answered):
                collect = partial(worker.collect_changes, is_answered=is_answered)
                worker.submit(ticket, collect, is_slow=True)
            case do.Interrupt(turn):
                self._current.end()
                worker.submit(None, partial(worker.interrupt, turn))
            case do.EndProcesses(ticket, applies_work):
                worker.submit(ticket, partial(worker.end_processes, applies_work=applies_work))
            case do.Unload(ticket):
                worker.submit(ticket, worker.unload)

            # Replies
            case do.SendAnswer():
                summary = self._usage.totals.summary() if self._usage.totals else None
                self._answers.send(effect, summary)
            case do.SendEarlyReply(jobs, text):
                if running := self._current.turn:
                    running.leave_out_of_notes(text)
                text = with_relative_links(text, thread.workspace.cwd)
                outbox.remark(askers_of(jobs), "progress", text, lasts=True)
            case do.CloseAbandoned(jobs, outcome, text):
                thread.note_cancelled_work()
                outbox.close(askers_of(jobs), outcome, text)
            case do.Close(jobs, outcome, text, enclosed):
                outbox.close(askers_of(jobs), outcome, text, enclosed)
            case do.CloseSilently(jobs):
                outbox.drop(askers_of(jobs), "completed")
            case do.CloseCancelled(jobs, by):
                if any(job.batch for job in jobs):
                    thread.note_cancelled_work()
                askers = [*askers_of(jobs), by.asker] if by else askers_of(jobs)
                outbox.close_as_one(askers, "cancelled", _cancel_notice(effect))
            case do.Tell(jobs, text):
                outbox.remark(askers_of(jobs), "notice", text)
            case do.TellAccountDown(jobs, fault):
                text = _account_notice(fault, thread.own_model, gate.fullest_window)
                outbox.remark(askers_of(jobs), "notice", text)
            case do.TellWaiting(jobs):
                people = [asker for asker in askers_of(jobs) if not asker.sender.is_agent]
                outbox.remark(people, "progress", f"This is waiting for {gate.waiting_for}.")
            case do.ShowStatus():
                services.tasks.start_soon(self._show_status, effect)
            case do.HandBack(jobs):
                # The peer goes on pulling anycasts while only this scope's model is at its limit.
                delay = gate.outages.limit_lasts(thread.own_model)
                services.deliveries.hand_back([job.request.key for job in jobs], delay=delay)

            # The journal
            case do.SaveAttempts(jobs):
                Attempts(services.db).save(jobs)
            case do.SaveCancelTime(at):
                CancelTimes(services.db).save(self.name, at)
            case do.CountForLoopGuard(jobs, worked):
                if worked or not all(asker.sender.is_agent for asker in askers_of(jobs)):
                    services.loop_guard.reset(self.name)
                elif jobs:
                    services.loop_guard.count(self.name)
            case do.DropFailedTurns(repair_step):
                self._repair.plan_to_drop_failed_turns(repair_step)
            case do.RepairFailed():
                self._repair.failed()
            case do.RepairWorked(jobs):
                self._repair.worked(jobs)
            case _:
                assert_never(effect)

    def _acquire_slot(self, wanted: do.AcquireSlot) -> None:
        gate = self._services.gate
        senders = (job.request.asker.sender for job in self._state.queue if job.costs)
        for excess in gate.budget.exceeded(senders):
            self.post(excess)  # It is read before the grant, which it makes stale.
        gate.request(
            self.name,
            partial(self._post_result, wanted.ticket),
            self._thread.own_model,
            needs_slot=wanted.needs_slot,
            new_work=wanted.new_work,
        )

    def _set_alarm(self, ticket: int, seconds: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        if seconds is None:
            seconds = self._services.gate.outages.next_attempt(self._thread.own_model)
        loop = asyncio.get_running_loop()
        self._alarm = loop.call_later(seconds, self._post_result, ticket, on.Alarm())

    def _new_turn(self, requests: list[Request]) -> RunningTurn:
        shared = self._services
        return RunningTurn(
            self.name,
            requests,
            toolbox=Toolbox(
                self.name, requests, shared.client, shared.people, shared.asks, shared.gate
            ),
            tell_the_model=self._thread.tell_the_model,
            tasks=shared.tasks,
            gate=shared.gate,
            asks=shared.asks,
            outbox=shared.outbox,
            approvals=shared.approvals,
            timing=shared.settings.timing,
        )

    async def _show_status(self, asked: do.ShowStatus) -> None:
        now = self._describe(asked.activity)
        text = await self._worker.status(asked.request, now, asked.queued)
        self._services.outbox.close([asked.request.asker], "completed", text)

    def _describe(self, activity: PhaseLabel) -> str:
        if activity is PhaseLabel.WAITING:
            return f"waiting for {self._services.gate.waiting_for}"
        if activity is PhaseLabel.WORKING and (turn := self._current.turn):
            return f"working ({turn.doing})"
        return str(activity.value)

    def _post_result(self, ticket: int, result: on.Result) -> None:
        self.post(on.EffectEnded(ticket, result))


def _cancel_notice(closing: do.CloseCancelled) -> str:
    by, count = closing.by, len(closing.jobs)
    if not (count or closing.ended_commands):
        return (
            "Nothing of yours was in hand." if by and by.spares_others else "Nothing was in hand."
        )
    requests = counted(count, "request") if count else "the commands left running here"
    if by and by.asker.route.announced_as:
        return f"{by.asker.route.announced_as} cancelled {requests}."
    if by and by.scope.kind == "channel":
        return f"{label(by.asker.sender.name)} cancelled {requests}."
    return f"Cancelled {requests}."


def _account_notice(fault: Fault, model: str | None, window: codex.RateWindow | None) -> str:
    text = f"I cannot work just now: {fault.cause}. Your request is kept and will be retried."
    if fault is USAGE_LIMIT and window and window.used_percent >= 100 and window.resets_at:
        text += f" The limit resets at {in_utc(window.resets_at)}."
    if model and fault is USAGE_LIMIT:
        text += f" If the limit is on {model} alone, you can /cancel, then /model default."
    return text
