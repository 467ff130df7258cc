"""Sends each step of a turn to the clients that asked to see it live.

Steps bypass the journal and the outbox. One that cannot be sent at once is lost, and none can hold
up an answer.
"""

import shlex
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from connector_codex import app_server as codex
from connector_codex.host.redaction import Redactor
from connector_codex.host.request import ReplyAddress, ScopeId, clip, well_formed
from connector_codex.protocol import ReplyMark, Step, StepKind
from connector_codex.system.tasks import Signal
from mesh import Client, Direct, MeshError

MAX_WAITING = 200
"""The most steps that wait, for all clients together. Beyond that the oldest are dropped."""
AT_ONCE = 10
"""The most steps on their way, and so the most that an answer can find ahead of it."""
MAX_STEP = 4_000
"""The most characters in a step."""

_BOXES = {"completed": "[x]", "inProgress": "[>]", "pending": "[ ]"}


class RemarkFinder:
    """Picks out of a turn's events what the model says along the way, before its answer."""

    def __init__(self) -> None:
        self._unlabelled: str | None = None

    def made_in(self, event: codex.Event) -> str | None:
        match event:
            case codex.ItemCompleted(item=codex.AgentMessage(text, "commentary" | "aside")):
                return text.strip()
            case codex.ItemCompleted(item=codex.AgentMessage(text, "unlabelled")):
                self._unlabelled = text.strip()
            # The model acts again, so its unlabelled message was not its answer.
            case codex.ItemStarted(item=codex.Action()):
                remark, self._unlabelled = self._unlabelled, None
                return remark
        return None


class _Watcher(NamedTuple):
    principal: str
    conversation: str | None
    covers: tuple[str, ...]


class LiveSteps:
    """Observes turns, and sends their steps by DM from a task of its own."""

    def __init__(
        self, client: Client, redactor: Redactor, folder_of: Callable[[ScopeId], str | None]
    ) -> None:
        self._client = client
        self._redact = redactor.for_the_mesh
        self._folder_of = folder_of
        self._remarks: dict[ScopeId, RemarkFinder] = {}
        self._waiting: deque[tuple[_Watcher, Step]] = deque(maxlen=MAX_WAITING)
        self._arrivals = Signal()

    def observe(self, scope: ScopeId, askers: Sequence[ReplyAddress], event: codex.Event) -> None:
        if isinstance(event, codex.TurnCompleted):
            self._remarks.pop(scope, None)
        elif watchers := _watchers(askers):
            remark = self._remarks.setdefault(scope, RemarkFinder()).made_in(event)
            steps = self._steps(scope, event)
            if remark:
                steps.insert(0, self._step("remark", remark))
            self._waiting.extend((watcher, step) for watcher in watchers for step in steps)
            self._arrivals.fire()

    async def run(self) -> None:
        while True:
            await self._arrivals.until(lambda: self._waiting)
            taken = [self._waiting.popleft() for _ in range(min(AT_ONCE, len(self._waiting)))]
            for watcher, pairs in groupby(taken, key=lambda pair: pair[0]):
                await self._send(watcher, tuple(step for _, step in pairs))

    async def _send(self, to: _Watcher, steps: tuple[Step, ...]) -> None:
        mark = ReplyMark(
            type="progress", covers=to.covers, conversation=to.conversation, steps=steps
        )
        with suppress(MeshError):
            message = self._client.compose(Direct(to.principal), "", extra=mark.as_extra())
            await self._client.publish(message, now_or_never=True)

    def _steps(self, scope: ScopeId, event: codex.Event) -> list[Step]:
        match event:
            case codex.PlanUpdated(steps=plan):
                lines = (f"{_BOXES[each.status]} {' '.join(each.text.split())}" for each in plan)
                return [self._step("plan", "\n".join(lines))]
            case codex.Retrying():
                return [self._step("tool", "The model provider is failing. Trying again.")]
            case codex.ItemStarted(item=codex.CommandRun(command)):
                return [self._step("command", as_typed(command))]
            case codex.ItemCompleted(item=codex.CommandRun(command, code)):
                return [self._step("exit", as_typed(command), code)]
            case codex.ItemStarted(item=codex.ToolUse(name=name)):
                return [self._step("tool", name)]
            case codex.ItemCompleted(item=codex.FileChange(paths, succeeded=True)):
                return [
                    self._step("file", name) for name in _relative(paths, self._folder_of(scope))
                ]
        return []

    def _step(self, kind: StepKind, text: str, code: int | None = None) -> Step:
        text = self._redact(well_formed(text[: 2 * MAX_STEP]))
        return Step(kind=kind, text=clip(text, MAX_STEP), code=code)


def as_typed(command: str) -> str:
    """Return the command without the shell that Codex has wrapped it in."""
    with suppress(ValueError):
        match shlex.split(command[: 4 * MAX_STEP]):
            case [_, "-c" | "-lc", script]:
                return script
    return command


def _relative(paths: Iterable[str], folder: Path | str | None) -> list[str]:
    """Return the paths relative to the project. Of one outside it, only the name is revealed."""
    return [
        str(path.relative_to(folder)) if folder and path.is_relative_to(folder) else path.name
        for path in map(Path, paths)
    ]


def _watchers(askers: Sequence[ReplyAddress]) -> list[_Watcher]:
    covers: dict[tuple[str, str | None], list[str]] = {}
    for asker in askers:
        if asker.interest == "live":
            covers.setdefault((asker.sender.principal, asker.conversation), []).append(
                asker.route.id
            )
    return [_Watcher(*who, tuple(ids)) for who, ids in covers.items()]
