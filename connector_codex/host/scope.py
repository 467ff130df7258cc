"""The task behind an active scope: it feeds events to the conversation and performs its effects."""

import math
import sqlite3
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
from connector_codex.host.attendant import Attendant
from connector_codex.host.bookkeeping import keep_books
from connector_codex.host.conversation import vocabulary as v
from connector_codex.host.conversation.faults import Fault, Severity
from connector_codex.host.conversation.jobs import askers_of
from connector_codex.host.conversation.phases import Conversation, Idle, Resting, Stopping, Waiting
from connector_codex.host.conversation.transitions import step
from connector_codex.host.naming import parent_of
from connector_codex.host.requests import Request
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
            event = self._interpret(mail := await self._next_mail())
            while event:
                self._state, effects = step(self._state, event)
                event = None
                for effect in effects:
                    event = await self._perform(effect) or event
            if self._attendant and isinstance(mail, v.Arrived):
                self._attendant.heard(mail.jobs)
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
                if self._is_granted():  # The request for this slot may have been withdrawn since.
                    self._thread.server = mail
                    return v.Granted()
            case v.Alarm() if self._is_granted():
                return None  # The wait is over, and the news of that is in the mailbox.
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

    def _is_granted(self) -> bool:
        return isinstance(self._state.phase, Waiting) and self._services.slots.holds(self._name)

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

    async def _perform(self, effect: v.Effect) -> v.Event | None:
        services = self._services
        match effect:
            case v.Acquire(needs_slot, new_work):
                limit = services.settings.limits.turns_per_hour
                if new_work and not services.journal.count_turn(parent_of(self._name), limit=limit):
                    return v.OverLimit()
                services.slots.request(self._name, self.post, exempt=not needs_slot)
            case v.Release():
                self._dismiss_attendant()
                services.slots.release(self._name)
            case v.SetAlarm(seconds):
                self._alarm = anyio.current_time() + seconds
            case v.AwaitAccount():
                delay = services.health.next_attempt(services.chosen_model(self._name))
                self._alarm = anyio.current_time() + delay
            case _ if isinstance(effect, v.Bookkeeping):
                await keep_books(effect, self._name, services)
            case _:
                return await self._try_with_codex(effect)
        return None

    async def _try_with_codex(self, effect: v.CodexEffect) -> v.Event | None:
        try:
            return await self._with_codex(effect)
        except codex.Gone:
            return None  # `Died` is on its way.
        except (codex.Refused, OSError) as error:
            return v.Failed(Fault(Severity.PASSING, str(error)))
        except SetupError as error:
            if isinstance(effect, v.Perform):
                return v.Performed(str(error), "refused")
            log.error("scope.refused", scope=self._name, cause=str(error))
            return v.Failed(Fault(Severity.PERMANENT, str(error)))
        except sqlite3.Error:
            raise
        except Exception:
            # The request is in the journal, so a fault that ended the peer would at every start.
            log.exception("scope.fault", scope=self._name)
            return v.Failed(Fault(Severity.PERMANENT, "a fault in this peer, which its log shows"))

    async def _with_codex(self, effect: v.CodexEffect) -> v.Event | None:
        thread = self._thread
        match effect:
            case v.Recall(jobs):
                return v.Recalled(await thread.recall(askers_of(jobs)))
            case v.StartTurn(jobs):
                self._attendant = Attendant(self._name, self._services, self._tasks, jobs)
                await thread.start_turn(jobs)
            case v.Steer(turn, jobs):
                await thread.steer(turn, jobs)
                if self._attendant:
                    self._attendant.steered(jobs)
            case v.Perform(request):
                return await commands.perform(request, thread, self._services)
            case v.Interrupt(turn):
                self._dismiss_attendant()
                await thread.interrupt(turn)
            case v.EndCommands():
                await thread.end_commands()
                return v.CommandsEnded()
            case v.RestartCodex():
                self._services.supervisor.restart(thread.server)
            case v.Unload():
                self._unloaded = True
                await thread.unload()
        return None

    def _dismiss_attendant(self) -> None:
        if self._attendant:
            self._attendant.dismiss()
            self._attendant = None

    def _doing(self) -> str:
        match self._state.phase:
            case Idle():
                return "idle"
            case Waiting():
                return f"waiting for {self._services.slots.shortage}"
            case Resting():
                return "waiting to try again after a fault"
            case Stopping():
                return "stopping"
        return f"working ({self._attendant.doing})" if self._attendant else "working"
