"""Serves a running turn: its tool calls, its questions, its approvals, and its progress notes.

Each of these may wait for a teammate or an operator, so each runs as a task of its own. While one
waits, the turn lends out its slot, since whoever it waits for may need one. When the turn ends, all
of them are cancelled, and whatever was undecided counts as refused.

The model has two ways to ask. In one, Codex waits for our response. In the other the model goes on,
or sleeps until the next input. Codex wakes it without asking us, so that turn takes its slot back
at once, even if the others are all in use.
"""

import json
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup

from connector_codex import app_server as codex
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.observers.live import RemarkFinder, as_typed
from connector_codex.host.outbound.approvals import Approvals
from connector_codex.host.outbound.asks import Asks
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import Author, ReplyAddress, Request, ScopeId, clip
from connector_codex.host.scopes.tools import Toolbox
from connector_codex.host.store.database import JournalError
from connector_codex.settings import Timing
from connector_codex.system.tasks import Signal

log = structlog.get_logger()

MAX_HOSTS = 8
"""The most unlisted hosts that one turn may have people asked or told about."""
MAX_UNTOLD = 5
"""Notices from between turns that are kept for the next."""
MAX_DENIALS = 3
"""The most tool calls that an operator may have to deny in one turn."""
MAX_COMMENTS = 3
"""How many of the model's latest remarks go into a progress note."""
MAX_COMMENT = 1000
"""The most characters of each."""

_FOR_AN_ANSWER = "an answer to its question"
_NOBODY_TO_ASK = (
    "Nobody can answer your question while this turn runs. Go on without the answer, or end the "
    "turn with the question."
)


class RunningTurn:
    """The host's side of one turn of Codex's, from its input until `end`."""

    def __init__(
        self,
        scope: ScopeId,
        requests: list[Request],
        *,
        toolbox: Toolbox,
        tell_the_model: Callable[[str], Awaitable[None]],
        tasks: TaskGroup,
        gate: Gate,
        asks: Asks,
        outbox: Outbox,
        approvals: Approvals | None,
        timing: Timing,
    ) -> None:
        self._scope = scope
        self._requests = requests
        """Those that the turn serves. The toolbox has the same list, so it sees each steer."""
        self._toolbox = toolbox
        self._gate = gate
        self._asks = asks
        self._tasks = tasks
        self._tell_the_model = tell_the_model
        self._outbox = outbox
        self._approvals = approvals
        self._timing = timing
        self._running: set[anyio.CancelScope] = set()
        self._changes = Signal()
        self._follow_ups: list[str] = []
        self._announced: set[str] = set()
        self._hosts: dict[str, bool | None] = {}
        """By host, whether the turn may reach it. The value is None until that is decided."""
        self._denials = 0
        self._commands: list[str] = []
        self._step: str | None = None
        self._retrying = False
        self._asides: list[str] = []
        self._remarks = RemarkFinder()
        self._comments: deque[str] = deque(maxlen=MAX_COMMENTS)
        self._waiting_for: list[str] = []
        self._has_asked = False
        """Whether the model has asked a question, and read no input since."""
        self._is_asleep = False
        self._spawn(self._report_progress)

    @property
    def askers(self) -> list[ReplyAddress]:
        return [request.asker for request in self._requests]

    @property
    def doing(self) -> str:
        """What the turn is doing.

        It can quote a command, so only the turn's own scope may see it.
        """
        if self._waiting_for:
            return f"waiting for {self._waiting_for[-1]}"
        if self._is_asleep:
            return "waiting for some time to pass"
        if self._retrying:
            return "waiting for the model provider, which is failing"
        command = f"running {as_typed(self._commands[-1])}" if self._commands else None
        return clip("; ".join(filter(None, [self._step, command])), 300) or "thinking"

    def steered(self, requests: Sequence[Request]) -> None:
        who = requests[0].asker.route.announced_as
        if who and not any(asker.route.announced_as == who for asker in self.askers):
            self._outbox.remark(self._people(), "notice", f"{who} is steering this work.")
        self._requests += requests

    def heard(self, sender: Author, text: Callable[[], str]) -> None:
        """Let a new message end the turn's waits, even if a queued command holds it back."""
        self._asks.heard_from(self._scope, sender.principal)
        if self._waiting_for and not sender.is_agent:
            self._follow_ups.append(text())
            self._changes.fire()

    def leave_out_of_notes(self, remark: str) -> None:
        """Keep a remark that has been sent by itself from being sent again."""
        with suppress(ValueError):
            self._asides.remove(remark)
        with suppress(ValueError):
            self._comments.remove(clip(remark.strip(), MAX_COMMENT))

    def end(self) -> None:
        self._pass_on_asides()
        for scope in self._running:
            scope.cancel()
        self._hosts = dict.fromkeys(self._hosts, False)
        self._changes.fire()

    def announce(self, text: str) -> None:
        """Tell the turn's senders and the model, unless this turn has already said the same."""
        if text not in self._announced:
            self._announced.add(text)
            self._outbox.remark(self.askers, "notice", text)
            self._spawn(partial(self._tell_the_model, text))

    async def may_reach(self, host: str) -> bool:
        """Return whether commands may reach an unlisted host, asking at most once in a turn.

        The question outlasts the connection, which a tool may give up and try again.
        """
        if host not in self._hosts:
            if len(self._hosts) >= MAX_HOSTS:
                return False
            self._hosts[host] = None
            self._spawn(
                partial(self._decide, host), if_it_fails=partial(self._decided, host, False)
            )
        await self._changes.until(lambda: self._hosts[host] is not None)
        return bool(self._hosts[host])

    async def may_use(self, server: str, tool: str, arguments: codex.Json) -> bool:
        """Return whether an operator approves this one MCP call, having seen all its arguments."""
        allowed, scope = False, self._scope
        if not self._approvals:
            setting = f'tools.{tool}.approval_mode = "approve"'
            remedy = f"The operator can allow that with `{setting}` under [mcp_servers.{server}]."
            self.announce(f"Codex may not use {tool} of {server}. {remedy}")
        elif self._denials < MAX_DENIALS:
            question = f"Codex asks to call {tool} of {server}, once:\n{_shown(arguments)}"
            with anyio.CancelScope() as waiting:
                self._running.add(waiting)
                async with self.waiting("an operator's approval"):
                    approved = await self._approvals.ask(scope, question)
                # This is skipped if the turn ends while it waits to get its slot back.
                allowed = approved
            self._running.remove(waiting)
            if not allowed:
                self._denials += 1
        if not allowed:
            log.warning("mcp.refused", scope=str(scope), server=server, tool=tool)
        return allowed

    def observe(self, event: codex.Event) -> None:
        match event:
            case codex.ToolCall():
                text = "The call failed through a fault in this peer."
                failure = partial(event.respond, text, success=False)
                self._spawn(partial(self._toolbox.call, event), if_it_fails=failure)
            case codex.UserInputRequest():
                self._spawn(partial(self._put_question, event), if_it_fails=event.decline)
            case codex.TurnCompleted():
                self._pass_on_asides()
            case codex.PlanUpdated():
                self._step = event.in_progress
            case codex.Retrying():
                self._retrying = True
            case codex.TokenUsage():
                self._retrying = False
            case codex.ItemStarted(item=codex.CommandRun(command)):
                self._commands.append(command)
            case codex.ItemCompleted(item=codex.CommandRun(command)):
                with suppress(ValueError):  # It may be an earlier turn's.
                    self._commands.remove(command)
            case codex.ItemCompleted(item=codex.AgentMessage(text, "question")):
                self._has_asked = True
                self._ask_people(text)
            case codex.ItemCompleted(item=codex.UserMessage()):
                self._has_asked = False
                self._wake()
            case codex.ItemStarted(item=codex.Sleep()):
                self._is_asleep = True
                if self._has_asked and self._people():
                    self._spawn(self._lend_while_asleep)
                elif self._has_asked:
                    self._has_asked = False
                    self._spawn(partial(self._tell_the_model, _NOBODY_TO_ASK))
            case codex.ItemCompleted(item=codex.Sleep()):
                self._wake()
            case codex.ItemCompleted(item=codex.AgentMessage(text, "aside")):
                self._asides.append(text)
                self._changes.fire()
                return
        if comment := self._remarks.made_in(event):
            self._comments.append(clip(comment, MAX_COMMENT))

    def _spawn(
        self, work: Callable[[], Awaitable[None]], if_it_fails: Callable[[], None] = lambda: None
    ) -> None:
        scope = anyio.CancelScope()
        self._running.add(scope)

        async def run() -> None:
            with scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                try:
                    await work()
                except JournalError:
                    raise
                except Exception:
                    # Ending the peer would not help: the next start would do it again.
                    log.exception("turn.fault", scope=str(self._scope))
                    if_it_fails()
            self._running.remove(scope)

        self._tasks.start_soon(run)

    def _people(self) -> list[ReplyAddress]:
        """Return the askers who are people and can write while the turn runs."""
        return [
            each for each in self.askers if each.route.takes_follow_ups and not each.sender.is_agent
        ]

    async def _report_progress(self) -> None:
        """Send a note each interval. The first comes early if the model addresses its people."""
        with anyio.move_on_after(self._timing.progress):
            await self._changes.until(lambda: self._asides)
        while True:
            self._send_a_note()
            await anyio.sleep(self._timing.progress)

    def _pass_on_asides(self) -> None:
        """Send what the model addressed to its people now, since there will be no next note."""
        if self._asides:
            self._send_a_note()

    def _send_a_note(self) -> None:
        asides, self._asides = self._asides, []
        said = [*self._comments, *(asides or [f"Still working: {self.doing}"])]
        self._comments.clear()
        unaware = [each for each in self._people() if each.route.channel or each.interest != "live"]
        self._outbox.remark(unaware, "progress", "\n\n".join(said), lasts=bool(asides))

    async def _decide(self, host: str) -> None:
        allowed, scope = False, self._scope
        if self._approvals:
            question = f"a command asks to reach {host} for the rest of its turn."
            async with self.waiting("an operator's approval"):
                allowed = await self._approvals.ask(scope, question)
        if allowed:
            await self._tell_the_model(f"An operator has let this turn's commands reach {host}.")
        else:
            log.warning("host.refused", scope=str(scope), host=host)
            remedy = f"The operator can allow that with --allow-host {host}"
            self.announce(f"A command could not reach {host}. {remedy}")
        self._decided(host, allowed)

    def _decided(self, host: str, allowed: bool) -> None:
        self._hosts[host] = allowed
        self._changes.fire()

    async def _put_question(self, question: codex.UserInputRequest) -> None:
        """Ask the turn's people Codex's question. Their next message answers it, and steers too."""
        lines = [
            " ".join([prompt.text, *(f"[{option}]" for option in prompt.options)])
            for prompt in question.questions
        ]
        if not self._ask_people("\n".join(lines)):
            question.decline()
            return
        self._follow_ups.clear()
        async with self.waiting(_FOR_AN_ANSWER):
            with anyio.move_on_after(self._timing.decision):
                await self._changes.until(lambda: self._follow_ups)
        answer = "\n".join(self._follow_ups)
        question.respond({prompt.id: answer for prompt in question.questions if answer})

    def _ask_people(self, question: str) -> bool:
        """Send the turn's people a question. Returns False if it has none who could answer."""
        if not (people := self._people()):
            return False
        self._pass_on_asides()
        heading = "Codex asks (mention me to answer):" if people[0].route.channel else "Codex asks:"
        self._outbox.remark(people, "notice", f"{heading}\n{question}")
        return True

    async def _lend_while_asleep(self) -> None:
        with anyio.CancelScope() as lending:
            async with self.waiting(_FOR_AN_ANSWER):
                await self._changes.until(lambda: not self._is_asleep)
                lending.cancel()  # The model is at work already, so there is no waiting for a slot.
                await anyio.lowlevel.checkpoint()

    def _wake(self) -> None:
        self._is_asleep = False
        self._changes.fire()

    @asynccontextmanager
    async def waiting(self, reason: str) -> AsyncIterator[None]:
        """Show what the turn waits for, and lend out its slot, during the block."""
        self._waiting_for.append(reason)
        try:
            async with self._gate.lend(self._scope):
                yield
        finally:
            self._waiting_for.remove(reason)


class CurrentTurn:
    """The scope's running turn if it has one, for the sandbox and the MCP servers to call on.

    They outlive turns. Between turns their questions are refused, and their notices are kept.
    """

    def __init__(self, outbox: Outbox) -> None:
        self.turn: RunningTurn | None = None
        self._outbox = outbox
        self._untold: list[str] = []

    def end(self) -> None:
        turn, self.turn = self.turn, None
        if turn:
            turn.end()

    def observe(self, event: codex.Event) -> None:
        if self.turn:
            self.turn.observe(event)
        elif isinstance(event, codex.ToolCall | codex.UserInputRequest):
            event.decline()

    def tell_backlog(self, askers: Sequence[ReplyAddress]) -> list[str]:
        """Send the askers the notices from between turns, and return those for the model."""
        untold, self._untold = self._untold, []
        for text in untold:
            self._outbox.remark(askers, "notice", text)
        return untold

    def tell(self, text: str) -> None:
        if self.turn:
            self.turn.announce(text)
        elif text not in self._untold:
            self._untold = [*self._untold, text][-MAX_UNTOLD:]

    async def may_reach(self, host: str) -> bool:
        """Ask the running turn. Between turns there is nobody to ask, so the answer is no."""
        return await self.turn.may_reach(host) if self.turn else False

    def waiting(self, reason: str) -> AbstractAsyncContextManager[None]:
        return self.turn.waiting(reason) if self.turn else nullcontext()

    async def may_use(self, server: str, tool: str, arguments: codex.Json) -> bool:
        return await self.turn.may_use(server, tool, arguments) if self.turn else False


def _shown(arguments: codex.Json) -> str:
    """Return a call's arguments fenced and escaped, so that none can hide or pass for our words."""
    text = json.dumps(arguments, indent=2, ensure_ascii=False)
    text = "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
    return f"```json\n{text}\n```"
