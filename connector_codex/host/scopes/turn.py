"""Sees to a running turn: its tool calls, questions and new hosts, and notes on its progress."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import anyio
import structlog
from anyio.abc import TaskGroup

from connector_codex import app_server as codex
from connector_codex.host.conversation.jobs import Jobs, askers_of
from connector_codex.host.request import Asker
from connector_codex.host.scopes import prompt as framing
from connector_codex.host.scopes.tools import Toolbox
from connector_codex.host.services import Services
from connector_codex.settings import Approvals
from mesh.tasks import Signal

log = structlog.get_logger()

MAX_HOSTS = 8
"""Unlisted hosts that one turn may have people asked or told about."""


class Attendant:
    """Lives as long as one turn. Dismissing it ends every wait that the turn began."""

    def __init__(
        self,
        scope: str,
        services: Services,
        tasks: TaskGroup,
        jobs: Jobs,
        tell_the_model: Callable[[str], Awaitable[None]],
    ) -> None:
        self.has_patched = False
        self._scope = scope
        self._services = services
        self._tasks = tasks
        self._running: set[anyio.CancelScope] = set()
        self._toolbox = Toolbox(scope, services, askers_of(jobs))
        self._follow_ups: list[str] = []
        self._changes = Signal()
        self._tell_the_model = tell_the_model
        self._announced: set[str] = set()
        self._hosts: dict[str, bool | None] = {}
        """Whether the turn may reach each that it has tried. None until that is decided."""
        self._commands: list[str] = []
        self._step: str | None = None
        self._retrying = False
        self._remarks: list[str] = []
        self._waiting_for: list[str] = []
        self._spawn(self._report_progress)

    @property
    def doing(self) -> str:
        """What the turn is at, for its own scope's eyes."""
        if self._waiting_for:
            return f"waiting for {self._waiting_for[-1]}"
        if self._retrying:
            return "waiting for the model provider, which is failing"
        command = self._commands and f"running {self._commands[-1]}"
        return (
            framing.clip("; ".join(filter(None, [self._step, command or None])), 300) or "thinking"
        )

    @property
    def askers(self) -> list[Asker]:
        return self._toolbox.askers

    def steered(self, jobs: Jobs) -> None:
        self._toolbox.askers += askers_of(jobs)

    def heard(self, jobs: Jobs) -> None:
        """A message can end a wait even while a command ahead of it keeps it from steering."""
        for request in (job.request for job in jobs if not job.request.command):
            self._services.correspondence.heard_from(self._scope, request.asker.principal)
            if not request.asker.is_agent:
                self._follow_ups.append(request.text)
        self._changes.fire()

    def dismiss(self) -> None:
        for scope in self._running:
            scope.cancel()
        self._hosts = dict.fromkeys(self._hosts, False)
        self._changes.fire()

    def announce(self, text: str) -> None:
        """To the askers and to the model, once."""
        if text not in self._announced:
            self._announced.add(text)
            self._services.outbox.remark(self.askers, "notice", text)
            self._spawn(lambda: self._tell_the_model(text))

    async def may_reach(self, host: str) -> bool:
        """The question outlasts the connection, which a tool may give up and try again."""
        if host not in self._hosts:
            if len(self._hosts) >= MAX_HOSTS:
                return False
            self._hosts[host] = None
            self._spawn(lambda: self._decide(host))
        await self._changes.until(lambda: self._hosts[host] is not None)
        return bool(self._hosts[host])

    def observe(self, event: codex.Event) -> None:
        match event:
            case codex.ToolCall():
                self._spawn(lambda: self._toolbox.call(event))
            case codex.Question():
                self._spawn(lambda: self._put_question(event))
            case codex.PlanUpdated(step=step):
                self._step = step
            case codex.Retrying():
                self._retrying = True
            case codex.TokenUsage():
                self._retrying = False
            case codex.ItemCompleted(item=codex.FileChange(applied=True)):
                self.has_patched = True
            case codex.ItemStarted(item=codex.Command(command)):
                self._commands.append(command)
            case codex.ItemCompleted(item=codex.Command(command)):
                with suppress(ValueError):  # It may be an earlier turn's.
                    self._commands.remove(command)
            case codex.ItemCompleted(item=codex.AgentMessage(text, "aside")):
                self._remarks.append(text)
                self._changes.fire()

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        scope = anyio.CancelScope()
        self._running.add(scope)

        async def run() -> None:
            with scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                await work()
            self._running.remove(scope)

        self._tasks.start_soon(run)

    def _people(self) -> list[Asker]:
        return [asker for asker in self._toolbox.askers if not asker.is_agent]

    async def _report_progress(self) -> None:
        """A note each interval. The first comes early if the model has something to say."""
        interval = self._services.settings.timing.progress
        with anyio.move_on_after(interval):
            await self._changes.until(lambda: self._remarks)
        while True:
            text = "\n\n".join(self._remarks) or f"Still working: {self.doing}"
            self._remarks.clear()
            self._services.outbox.remark(self._people(), "progress", text)
            await anyio.sleep(interval)

    async def _decide(self, host: str) -> None:
        allowed = False
        if self._services.settings.codex.approvals is Approvals.ASK:
            async with self._waiting("an operator's approval"):
                allowed = await self._services.approvals.ask(self._scope, host)
        if allowed:
            await self._tell_the_model(f"An operator has let this turn's commands reach {host}.")
        else:
            log.warning("host.refused", scope=self._scope, host=host)
            self.announce(
                f"A command could not reach {host}. The operator can allow that with "
                f"--allow-host {host}"
            )
        self._hosts[host] = allowed
        self._changes.fire()

    async def _put_question(self, question: codex.Question) -> None:
        """The next thing that a person says answers it. That still steers the turn as well."""
        if not self._people():
            question.decline()
            return
        lines = [
            " ".join([prompt.text, *(f"[{option}]" for option in prompt.options)])
            for prompt in question.questions
        ]
        self._follow_ups.clear()
        heading = f"Codex asks{' (mention me to answer)' * bool(self._people()[0].channel)}:"
        self._services.outbox.remark(self._people(), "notice", "\n".join([heading, *lines]))
        async with self._waiting("an answer to its question"):
            with anyio.move_on_after(self._services.settings.timing.decision):
                await self._changes.until(lambda: self._follow_ups)
        answer = "\n".join(self._follow_ups)
        question.respond({prompt.id: answer for prompt in question.questions if answer})

    @asynccontextmanager
    async def _waiting(self, reason: str) -> AsyncIterator[None]:
        self._waiting_for.append(reason)
        async with self._services.slots.lend(self._scope):
            yield
        self._waiting_for.remove(reason)
