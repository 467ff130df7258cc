"""A conversation's calls to Codex and to its workspace: one at a time, in order, off its task."""

import math
from collections.abc import Callable

import anyio

from connector_codex import app_server as codex
from connector_codex.errors import SetupError
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.healing import Rung
from connector_codex.host.conversation.state import askers_of
from connector_codex.host.discretion import without_places
from connector_codex.host.request import Request
from connector_codex.host.scopes.commands import Commands, person
from connector_codex.host.scopes.healer import Healer
from connector_codex.host.scopes.inputs import Inputs
from connector_codex.host.scopes.scribe import Scribe
from connector_codex.host.scopes.thread import ScopeThread

RECALLED_TURNS = 10
"""A cut turn is the last one, unless it was an anycast's and the broker took a while over it."""

_Queued = tuple[do.Call, anyio.CancelScope]

_SLOW = (do.Prepare, do.Perform, do.WrapUp)
"""These work on files, which can take minutes. They are safe to abandon at any point."""


class Worker:
    def __init__(
        self,
        thread: ScopeThread,
        healer: Healer,
        inputs: Inputs,
        commands: Commands,
        scribe: Scribe,
    ) -> None:
        self._thread = thread
        self._healer = healer
        self._inputs = inputs
        self._commands = commands
        self._scribe = scribe
        self._queue, self._queued = anyio.create_memory_object_stream[_Queued](math.inf)
        self._slow: set[anyio.CancelScope] = set()

    def submit(self, call: do.Call) -> None:
        scope = anyio.CancelScope()
        if isinstance(call, _SLOW):
            self._slow.add(scope)
        self._queue.send_nowait((call, scope))

    def abandon_slow_calls(self) -> None:
        while self._slow:
            self._slow.pop().cancel()

    def close(self) -> None:
        self._queue.close()

    async def run(self, post: Callable[[on.Event], None]) -> None:
        with self._queued:
            async for call, scope in self._queued:
                with scope:
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    result = await self._try(call)
                    if result and not isinstance(call, do.Steer | do.Interrupt):
                        post(on.Answered(call.ticket, result))

    async def status(self, request: Request, doing: str, queued: int) -> str:
        """It does not queue, since it reports on the calls that do."""
        try:
            return await self._commands.status(request, doing, queued)
        except Exception as error:
            return f"Now: {doing}. The rest is not known: {self._scribe.fault_of(error).cause}"

    async def _try(self, call: do.Call) -> on.Result | None:
        try:
            return await self._make(call)
        except codex.Gone:
            return None  # `Died` is on its way.
        except Exception as error:
            if isinstance(error, SetupError) and isinstance(call, do.Perform):
                return on.Performed(without_places(str(error)), "refused")
            return on.Failed(self._scribe.fault_of(error))

    async def _make(self, call: do.Call) -> on.Result | None:
        thread, healer, scribe = self._thread, self._healer, self._scribe
        match call:
            case do.Recall(jobs=jobs):
                await healer.open(askers_of(jobs))  # Only a resume says clearly that it is gone.
                return on.Recalled(await thread.turns(RECALLED_TURNS))
            case do.Prepare(jobs=jobs):
                size = sum(job.request.size for job in jobs)
                await healer.mend(jobs[0].rung, size, askers_of(jobs))
                note = await thread.workspace.begin_turn()
                return on.Prepared(thread.name, note, healer.history(scribe.fails_alone))
            case do.StartTurn(jobs=jobs, note=note):
                return on.Accepted(await self._inputs.start_turn(jobs, note))
            case do.Steer(turn, jobs):
                await self._inputs.steer(turn, jobs)
            case do.Compact(request=request):
                if thread.saved.has_history:
                    await healer.mend(Rung.NONE, 0, [request.asker])
                if not thread.saved.has_history:
                    return on.Performed("There is nothing to compact yet.")
                await thread.compact()
                return on.Accepted(None)
            case do.Perform(request=request):
                return await self._commands.perform(request)
            case do.WrapUp():
                people = [*map(person, scribe.askers)]
                changed = await thread.workspace.end_turn(people, patched=scribe.only_patched)
                scribe.note_files()
                return on.WrappedUp(changed)
            case do.Interrupt(turn):
                await thread.interrupt(turn)
            case do.EndCommands():
                if workspace := thread.used_workspace:
                    was_busy = workspace.sandbox.is_busy
                    await workspace.stop([*map(person, scribe.askers)])
                    scribe.note_files()
                    return on.Done(ended_commands=was_busy)
                return on.Done()
            case do.Unload():
                await thread.unload()
                return on.Done()
        return None
