"""The task behind an active scope: it feeds events to the conversation and performs its effects."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from uuid import uuid4

import anyio
import structlog
from anyio.abc import TaskGroup

from connector_codex import app_server as codex
from connector_codex.errors import SetupError
from connector_codex.host import commands
from connector_codex.host import vocabulary as v
from connector_codex.host.attendant import Attendant
from connector_codex.host.conversation import step
from connector_codex.host.faults import Fault, Severity
from connector_codex.host.jobs import Jobs
from connector_codex.host.naming import parent_of
from connector_codex.host.phases import Conversation, Idle, Resting, Stopping, Waiting
from connector_codex.host.requests import Asker, Request
from connector_codex.host.services import Services
from connector_codex.host.thread import ScopeThread
from mesh.tasks import Signal

log = structlog.get_logger()


@dataclass(frozen=True)
class StatusAsked:
    request: Request


@dataclass(frozen=True)
class Crowded:
    """Too many idle scopes are loaded, and this is the oldest."""


Mail = v.Event | codex.Event | codex.AppServer | StatusAsked | Crowded
"""An `AppServer` is the grant of a slot on it."""


class Scope:
    def __init__(
        self, name: str, services: Services, tasks: TaskGroup, on_idle: Callable[[str], None]
    ) -> None:
        self._name = name
        self._services = services
        self._tasks = tasks
        self._on_idle = on_idle
        self._state = Conversation(uuid4().hex, services.settings.limits, services.settings.timing)
        self._thread = ScopeThread(name, services, self.post)
        self._attendant: Attendant | None = None
        self._mailbox: deque[Mail] = deque()
        self._delivered = Signal()
        self._alarm = anyio.current_time() + services.settings.timing.unload
        self._unloaded = False

    def post(self, mail: Mail) -> None:
        """Messages that are waiting together become one event, and so one input."""
        last = self._mailbox[-1] if self._mailbox else None
        if isinstance(mail, v.Arrived) and isinstance(last, v.Arrived):
            mail = v.Arrived(last.jobs + mail.jobs)
            self._mailbox.pop()
        self._mailbox.append(mail)
        self._delivered.fire()

    async def run(self) -> None:
        """Return once the scope is unloaded and has no mail."""
        while self._mailbox or not self._unloaded:
            self._unloaded = False
            event = self._interpret(await self._next_mail())
            while event:
                self._state, effects = step(self._state, event)
                event = None
                for effect in effects:
                    event = await self._attempt(effect) or event
            if isinstance(self._state.phase, Idle) and not (self._mailbox or self._unloaded):
                self._on_idle(self._name)

    async def _next_mail(self) -> Mail:
        if not self._mailbox:
            with anyio.CancelScope(deadline=self._alarm):
                await self._delivered.wait()
        if self._mailbox and anyio.current_time() < self._alarm:
            return self._mailbox.popleft()
        self._alarm = math.inf
        return v.Alarm()

    def _interpret(self, mail: Mail) -> v.Event | None:
        """See to what the conversation has no say in, and pass on the rest."""
        match mail:
            case codex.AppServer():
                # The request for this slot may have been withdrawn since.
                if isinstance(self._state.phase, Waiting) and self._services.slots.holds(
                    self._name
                ):
                    self._thread.server = mail
                    return v.Granted()
            case StatusAsked(request):
                queued = len(self._state.queue)
                text = commands.status(self._doing(), queued, self._thread, self._services)
                self._services.outbox.close([request.asker], "completed", text)
            case Crowded():
                return v.Alarm() if isinstance(self._state.phase, Idle) else None
            case v.Died():
                self._thread.lost()
                return mail
            case _ if isinstance(mail, v.Event):
                return mail
            case _:
                return self._observe(mail)
        return None

    def _observe(self, event: codex.Event) -> v.Event | None:
        if self._attendant:
            self._attendant.observe(event)
        elif isinstance(event, codex.ToolCall | codex.ApprovalRequest | codex.Question):
            event.decline()
        match event:
            case codex.ItemCompleted(turn, codex.UserMessage(batch) as item):
                self._thread.was_read(batch)
                return v.Produced(turn, item)
            case codex.ItemCompleted(turn, codex.AgentMessage() as item):
                return v.Produced(turn, item)
            case codex.ItemStarted(turn, item):
                is_message = isinstance(item, codex.UserMessage | codex.AgentMessage)
                return None if is_message else v.Produced(turn, item)
            case codex.TokenUsage(total=total):
                self._thread.count_tokens(total)
            case codex.PermissionsChanged():
                log.error("thread.permissions_changed", scope=self._name)
                self._services.supervisor.restart(self._thread.server)
        return None

    async def _attempt(self, effect: v.Effect) -> v.Event | None:
        try:
            return await self._perform(effect)
        except codex.Gone:
            return None  # `Died` is on its way.
        except (codex.Refused, OSError) as error:
            return v.Failed(Fault(Severity.PASSING, str(error)))
        except SetupError as error:
            if isinstance(effect, v.Perform):
                return v.Performed(str(error), "refused")
            log.error("scope.refused", scope=self._name, cause=str(error))
            return v.Failed(Fault(Severity.PERMANENT, str(error)))

    async def _perform(self, effect: v.Effect) -> v.Event | None:
        services, thread = self._services, self._thread
        match effect:
            case v.Acquire(needs_slot, new_work):
                limit = services.settings.limits.turns_per_hour
                if new_work and not services.journal.count_turn(parent_of(self._name), limit=limit):
                    return v.OverLimit()
                services.slots.request(self._name, self.post, exempt=not needs_slot)
            case v.Release():
                self._dismiss_attendant()
                services.slots.release(self._name)
            case v.Recall(jobs):
                return v.Recalled(await thread.recall(_askers(jobs)))
            case v.StartTurn(jobs):
                self._attendant = Attendant(self._name, services, self._tasks, jobs)
                await thread.start_turn(jobs)
            case v.Steer(turn, jobs):
                await thread.steer(turn, jobs)
                if self._attendant:
                    self._attendant.steered(jobs)
            case v.Perform(request):
                return await commands.perform(request, thread, services)
            case v.Interrupt(turn):
                self._dismiss_attendant()
                await thread.interrupt(turn)
            case v.EndCommands():
                await thread.end_commands()
                return v.CommandsEnded()
            case v.RestartCodex():
                services.supervisor.restart(thread.server)
            case v.Answer(jobs, text):
                await services.outbox.answer(_askers(jobs), text)
            case v.Close(jobs, outcome, text):
                services.outbox.close(_askers(jobs), outcome, text)
            case v.CloseCancelled(jobs, by):
                self._close_cancelled(jobs, by)
            case v.TellWaiting(jobs):
                people = [asker for asker in _askers(jobs) if not asker.is_agent]
                services.outbox.remark(people, "progress", f"Your request is {self._doing()}.")
            case v.AwaitAccount(jobs, fault):
                self._await_account(jobs, fault)
            case v.HandBack(jobs):
                keys = [job.request.key for job in jobs]
                services.journal.park(keys)
                await services.deliveries.hand_back(keys)
            case v.Tally(jobs, worked):
                if worked or not all(asker.is_agent for asker in _askers(jobs)):
                    services.loop_guard.reset(self._name)
                elif jobs:
                    services.loop_guard.count(self._name)
            case v.Report(fault):
                services.health.report(fault)
            case v.SetAlarm(seconds):
                self._alarm = anyio.current_time() + seconds
            case v.Unload():
                self._unloaded = True
                await thread.unload()
        return None

    def _dismiss_attendant(self) -> None:
        if self._attendant:
            self._attendant.dismiss()
            self._attendant = None

    def _close_cancelled(self, jobs: Jobs, by: Request) -> None:
        if any(job.batch for job in jobs):
            remark = "The unfinished requests above were cancelled. Do not take them up again."
            self._services.context.keep_remark(self._name, by.key, remark)
        text = f"Cancelled {len(jobs)} request{'s' * (len(jobs) > 1)}."
        self._services.outbox.close_as_one(
            [*_askers(jobs), by.asker], "cancelled", text if jobs else "Nothing was in hand."
        )

    def _await_account(self, jobs: Jobs, fault: Fault) -> None:
        outage = self._services.health.outage
        assert outage
        self._alarm = anyio.current_time() + outage.remaining
        if self._name not in outage.told:
            outage.told.add(self._name)
            text = (
                f"I cannot work just now: {fault.cause}. Your request is kept and will be retried."
            )
            self._services.outbox.remark(_askers(jobs), "notice", text)

    def _doing(self) -> str:
        match self._state.phase:
            case Idle():
                return "idle"
            case Waiting() if self._services.slots.server:
                return "waiting for a free slot"
            case Waiting():
                return "waiting for Codex to start again"
            case Resting():
                return "waiting to try again after a fault"
            case Stopping():
                return "stopping"
        return f"working ({self._attendant.doing})" if self._attendant else "working"


def _askers(jobs: Jobs) -> list[Asker]:
    return [job.request.asker for job in jobs]
