"""The scopes that are in memory. Each is a task that waits only for its mail."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol
from uuid import uuid4

import anyio
from anyio.abc import TaskGroup

from connector_codex import app_server as codex
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.state import Conversation, Unloaded
from connector_codex.host.conversation.transitions import doing, step
from connector_codex.host.request import ScopeId
from connector_codex.host.scopes.books import Books
from connector_codex.host.scopes.crew import Crew
from connector_codex.settings import Limits, Timing
from connector_codex.system.tasks import Signal

MAX_IDLE = 64
"""Each loaded thread costs Codex memory and file descriptors."""


@dataclass(frozen=True)
class Work:
    """What a scope has in hand, for the operator's eyes."""

    scope: str
    doing: str
    serving: list[str]
    queued: int


class Hire(Protocol):
    def __call__(self, scope: ScopeId, listener: Callable[[codex.Event], None]) -> Crew: ...


class Runner:
    def __init__(
        self, tasks: TaskGroup, books: Books, hire: Hire, limits: Limits, timing: Timing
    ) -> None:
        self._tasks = tasks
        self._books = books
        self._hire = hire
        self._limits = limits
        self._timing = timing
        self._loaded: dict[ScopeId, Scope] = {}
        self._spare: dict[ScopeId, None] = {}
        """Those that are idle, or that wait with a thread open. The oldest first."""
        self._held: dict[ScopeId, list[on.Event]] = {}
        self._unloads = Signal()

    def work(self) -> list[Work]:
        return [work for scope in self._loaded.values() if (work := scope.work).doing != "idle"]

    @asynccontextmanager
    async def vacated(self, name: ScopeId) -> AsyncIterator[bool]:
        """Unload an idle scope, and hold back its mail during the block. False if it stays."""
        held = self._held[name] = []
        try:
            if scope := self._loaded.get(name):
                scope.post(on.Crowded())
            with anyio.move_on_after(self._timing.stop):
                await self._unloads.until(lambda: name not in self._loaded)
            yield name not in self._loaded and not held
        finally:
            for event in self._held.pop(name):
                self.post(name, event)

    def post(self, name: ScopeId, event: on.Event) -> None:
        if name in self._held:
            self._spare.pop(name, None)
            self._held[name].append(event)
            return
        if name not in self._loaded:
            state = Conversation(
                uuid4().hex, self._limits, self._timing, self._books.cancels.last(name)
            )
            self._loaded[name] = Scope(name, state, self._tasks, self._books, self._hire)
            self._tasks.start_soon(self._run, name)
        self._spare.pop(name, None)
        self._loaded[name].post(event)

    async def _run(self, name: ScopeId) -> None:
        await self._loaded[name].run(settled=partial(self._settled, name))
        del self._loaded[name]
        self._unloads.fire()
        self._spare.pop(name, None)

    def _settled(self, name: ScopeId, is_spare: bool) -> None:
        self._spare.pop(name, None)
        if is_spare:
            self._spare[name] = None
        if len(self._spare) > MAX_IDLE:
            self.post(next(iter(self._spare)), on.Crowded())


class Scope:
    def __init__(
        self, name: ScopeId, state: Conversation, tasks: TaskGroup, books: Books, hire: Hire
    ) -> None:
        self.name = name
        self._state = state
        self._tasks = tasks
        self._books = books
        self._gate = books.gate
        self._crew = hire(name, self.post)
        self._mailbox: deque[on.Event | codex.Event] = deque()
        self._delivered = Signal()
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def work(self) -> Work:
        state, turn = self._state, self._crew.attendant.turn
        serving = [*dict.fromkeys(asker.sender.name for asker in turn.askers)] if turn else []
        return Work(str(self.name), self._in_detail(doing(state.phase)), serving, len(state.queue))

    def post(self, mail: on.Event | codex.Event) -> None:
        """Messages that are waiting together become one event, and so one input."""
        last = self._mailbox[-1] if self._mailbox else None
        if isinstance(mail, on.Arrived) and isinstance(last, on.Arrived):
            self._mailbox[-1] = on.Arrived(last.jobs + mail.jobs)
        else:
            self._mailbox.append(mail)
        self._delivered.fire()

    async def run(self, settled: Callable[[bool], None]) -> None:
        """Return once the scope is unloaded and has no mail."""
        self._tasks.start_soon(self._crew.worker.run, self.post)
        try:
            with self._gate.informing(self.post):
                while self._mailbox or not isinstance(self._state.phase, Unloaded):
                    await self._delivered.until(lambda: self._mailbox)
                    self._read(self._mailbox.popleft())
                    if not self._mailbox:
                        settled(self._state.is_spare)
        finally:
            self._crew.worker.close()
            if self._alarm:
                self._alarm.cancel()

    def _read(self, mail: on.Event | codex.Event) -> None:
        if isinstance(mail, on.Arrived):
            self._crew.heard(mail.jobs)
        elif isinstance(mail, on.Died):
            self._crew.scribe.lost_codex()
        if event := self._crew.observe(mail) if isinstance(mail, codex.Event) else mail:
            self._state, effects = step(self._state, event)
            for effect in effects:
                self._perform(effect)

    def _perform(self, effect: do.Effect) -> None:
        gate, thread = self._gate, self._crew.thread
        match effect:
            case do.Acquire(ticket, needs_slot, new_work):
                senders = (job.request.asker.sender for job in self._state.queue if job.costs)
                for excess in gate.budget.exceeded(senders):
                    self.post(excess)  # Ahead of the grant, which it makes stale.
                answer = partial(self._answer, ticket)
                gate.request(
                    self.name, answer, thread.own_model, needs_slot=needs_slot, new_work=new_work
                )
            case do.Release():
                self._crew.release()
                gate.release(self.name)
            case do.SetAlarm(ticket, seconds):
                if self._alarm:
                    self._alarm.cancel()
                delay = gate.outages.next_attempt(thread.own_model) if seconds is None else seconds
                loop = asyncio.get_running_loop()
                self._alarm = loop.call_later(delay, self._answer, ticket, on.Alarm())
            case do.ShowStatus():
                self._tasks.start_soon(self._show_status, effect)
            case do.RestartCodex():
                gate.supervisor.restart()
            case _ if isinstance(effect, do.Healing):
                self._crew.healer.enter(effect)
            case _ if isinstance(effect, do.Call):
                self._crew.submit(effect)
            case _:
                self._books.enter(effect, self.name, thread, self._crew.scribe.labour)

    async def _show_status(self, asked: do.ShowStatus) -> None:
        now = self._in_detail(asked.doing)
        text = await self._crew.worker.status(asked.request, now, asked.queued)
        self._books.outbox.close([asked.request.asker], "completed", text)

    def _in_detail(self, doing: str) -> str:
        if doing == "waiting":
            return f"waiting for {self._gate.shortage}"
        if doing == "working" and (turn := self._crew.attendant.turn):
            return f"working ({turn.doing})"
        return doing

    def _answer(self, ticket: int, result: on.Result) -> None:
        self.post(on.Answered(ticket, result))
