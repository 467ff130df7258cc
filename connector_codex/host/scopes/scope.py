"""The task behind an active scope: it feeds events to the conversation and performs its effects."""

import math
import sqlite3
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

import anyio
import structlog
from anyio.abc import TaskGroup

from connector_codex import app_server as codex
from connector_codex.errors import SetupError
from connector_codex.host.bookkeeping import keep_books
from connector_codex.host.conversation import events as v
from connector_codex.host.conversation.faults import Fault, Severity
from connector_codex.host.conversation.jobs import Jobs, askers_of
from connector_codex.host.conversation.state import Conversation, Idle, Resting, Stopping, Waiting
from connector_codex.host.conversation.transitions import step
from connector_codex.host.naming import parent_of
from connector_codex.host.request import Asker, Command, Request
from connector_codex.host.scopes import commands
from connector_codex.host.scopes.thread import ScopeThread, person
from connector_codex.host.scopes.turn import Attendant
from connector_codex.host.services import Services
from connector_codex.host.watch import Watch
from mesh.tasks import Signal

log = structlog.get_logger()


@dataclass(frozen=True)
class StatusAsked:
    request: Request


@dataclass(frozen=True)
class Crowded:
    """Too many idle scopes are loaded, and this is the oldest."""


@dataclass(frozen=True)
class WrappedUp:
    """A turn has ended, and we have seen to the files that it left."""

    ending: codex.TurnCompleted


Mail = v.Event | codex.Event | codex.AppServer | StatusAsked | Crowded | WrappedUp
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
        self._watch = Watch()
        self._thread = ScopeThread(name, services, self.post, self._watch)
        self._errand = anyio.CancelScope()
        """Around the slow work in hand, which must not keep a cancel waiting."""
        self._askers: list[Asker] = []
        """Of the last turn."""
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
            event = await self._interpret(mail := await self._next_mail())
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

    async def _interpret(self, mail: Mail) -> v.Event | None:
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
                text = await commands.status(self._doing(), queued, self._thread, self._services)
                self._services.outbox.close([request.asker], "completed", text)
            case Crowded():
                return v.Alarm() if isinstance(self._state.phase, Idle) else None
            case v.Died():
                self._thread.lost()
                return mail
            case codex.TurnCompleted() if self._attendant:
                return await self._wrap_up(mail, self._attendant)
            case WrappedUp(ending):
                return ending
            case _ if isinstance(mail, v.Event):
                return mail
            case _:
                return self._observe(mail)
        return None

    async def _wrap_up(self, ending: codex.TurnCompleted, attendant: Attendant) -> v.Event | None:
        workspace = self._thread.workspace
        if not workspace.machine.has_worked:
            await workspace.end_turn()
            return ending

        async def look() -> v.Event | None:
            people = [*map(person, attendant.askers)]
            with suppress(SetupError, OSError):  # The answer matters more.
                if await workspace.end_turn(people, patched=attendant.has_patched):
                    return v.FilesChanged(ending.turn)
            return None

        self._send_off(look, then=WrappedUp(ending))
        return None

    def _send_off(
        self, work: Callable[[], Awaitable[v.Event | None]], then: Mail | None = None
    ) -> None:
        """Its result comes by mail, unless it is abandoned. `then` comes either way."""
        self._errand = errand = anyio.CancelScope()

        async def run() -> None:
            with errand:
                await anyio.lowlevel.checkpoint_if_cancelled()
                if (result := await work()) and not errand.cancel_called:
                    self.post(result)
            if then:
                self.post(then)

        self._tasks.start_soon(run)

    def _is_granted(self) -> bool:
        return isinstance(self._state.phase, Waiting) and self._services.slots.holds(self._name)

    def _observe(self, event: codex.Event) -> v.Event | None:
        if self._attendant:
            self._attendant.observe(event)
        elif isinstance(event, codex.ToolCall | codex.Question):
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
            case codex.ItemCompleted(item=codex.Other("contextCompaction")):
                self._thread.was_compacted()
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
                self._thread.release()
                services.slots.release(self._name)
            case v.SetAlarm(seconds):
                self._alarm = anyio.current_time() + seconds
            case v.AwaitAccount():
                delay = services.health.next_attempt(services.chosen_model(self._name))
                self._alarm = anyio.current_time() + delay
            case _ if isinstance(effect, v.Bookkeeping):
                await keep_books(effect, self._name, services)
            case v.Prepare() | v.Perform() if not _compacts(effect):
                self._send_off(partial(self._try_with_codex, effect))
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
            case v.Prepare():
                return v.Prepared(await thread.workspace.begin_turn())
            case v.StartTurn(jobs, note):
                await self._start_turn(jobs, note)
            case v.Steer(turn, jobs):
                await thread.steer(turn, jobs)
                if self._attendant:
                    self._attendant.steered(jobs)
            case v.Perform(request) if _compacts(effect):
                return await commands.compact(request, thread)
            case v.Perform(request):
                return await commands.perform(request, thread, self._services)
            case v.Interrupt(turn):
                self._dismiss_attendant()
                await thread.interrupt(turn)
            case v.EndCommands():
                await thread.end_commands(self._askers)
                return v.CommandsEnded()
            case v.RestartCodex():
                self._services.supervisor.restart(thread.server)
            case v.Unload():
                self._unloaded = True
                await thread.unload()
        return None

    async def _start_turn(self, jobs: Jobs, note: str) -> None:
        services, thread = self._services, self._thread
        self._attendant = Attendant(self._name, services, self._tasks, jobs, thread.tell_the_model)
        self._askers = self._attendant.askers
        self._watch.attended_by(self._attendant)
        untold = self._watch.catch_up()
        for text in untold:
            services.outbox.remark(self._askers, "notice", text)
        await thread.start_turn(jobs, [*untold, *filter(None, [note])])

    def _dismiss_attendant(self) -> None:
        self._errand.cancel()
        self._watch.attended_by(None)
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


def _compacts(effect: v.Effect) -> bool:
    """That starts a turn, so it must not be abandoned half way."""
    return isinstance(effect, v.Perform) and effect.request.command is Command.COMPACT
