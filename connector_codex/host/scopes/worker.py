"""Makes a scope's calls to Codex and to its workspace, one at a time and in order.

The scope's own task must never wait, so it submits each call here with the ticket of the phase that
wants it. The result goes back under that ticket, and so does any failure, as `Failed`.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import anyio
import structlog

from connector_codex import app_server as codex
from connector_codex.commands import Queued
from connector_codex.errors import SetupError
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.faults import Fault, Severity
from connector_codex.host.conversation.queue import answer, exchanges_of
from connector_codex.host.conversation.repair_steps import RepairStep
from connector_codex.host.conversation.state import Jobs, askers_of
from connector_codex.host.redaction import Redactor, without_paths
from connector_codex.host.request import ReplyAddress, Request, ScopeId
from connector_codex.host.scopes.commands import CommandRunner
from connector_codex.host.scopes.prompt import Attachments, Prompts, person
from connector_codex.host.scopes.pull_requests import PullRequestWork
from connector_codex.host.scopes.repair import ThreadRepair
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.scopes.turn import CurrentTurn
from connector_codex.host.scopes.usage import TurnUsage
from connector_codex.host.store.database import JournalError

log = structlog.get_logger()

PAST_TURNS = 10
"""Turns that are read after a crash. The one that it cut is usually the last, but later turns can
run before the broker delivers an anycast again."""

_ENDED_WHEN_IDLE = (
    "What this conversation had left running was stopped, since the conversation was idle. "
    "Its files are as they were."
)

Call = Callable[[], Awaitable[on.Result | None]]


@dataclass(frozen=True)
class _Submitted:
    ticket: int | None
    call: Call
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Worker:
    """One scope's queue of calls, and the calls that can be put on it."""

    def __init__(
        self,
        scope: ScopeId,
        *,
        thread: ScopeThread,
        repair: ThreadRepair,
        prompts: Prompts,
        attachments: Attachments,
        current: CurrentTurn,
        commands: CommandRunner,
        pull_requests: PullRequestWork,
        usage: TurnUsage,
        redactor: Redactor,
    ) -> None:
        self._scope = scope
        self._thread = thread
        self._repair = repair
        self._prompts = prompts
        self._attachments = attachments
        self._current = current
        self._commands = commands
        self._pull_requests = pull_requests
        self._usage = usage
        self._redactor = redactor
        self._queue, self._queued = anyio.create_memory_object_stream[_Submitted](math.inf)
        self._slow: set[anyio.CancelScope] = set()

    def submit(self, ticket: int | None, call: Call, *, is_slow: bool = False) -> None:
        """Queue a call. With no ticket, its result is dropped.

        A slow call works on files, which can take minutes, and must be safe to abandon anywhere.
        """
        submitted = _Submitted(ticket, call)
        if is_slow:
            self._slow.add(submitted.cancel_scope)
        self._queue.send_nowait(submitted)

    def abandon_slow_calls(self) -> None:
        while self._slow:
            self._slow.pop().cancel()

    def close(self) -> None:
        self._queue.close()

    async def run(self, post_result: Callable[[int, on.Result], None]) -> None:
        with self._queued:
            async for submitted in self._queued:
                with submitted.cancel_scope:
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    result = await self._try(submitted.call)
                    if result and submitted.ticket is not None:
                        post_result(submitted.ticket, result)

    async def status(self, request: Request, doing: str, queued: int) -> str:
        """Word the reply to `/status`. Await it directly, since it reports on the queued calls."""
        try:
            return await self._commands.status(request, doing, queued)
        except Exception as error:
            return f"Now: {doing}. The rest is not known: {self._fault_of(error).cause}"

    # The calls

    async def read_past_turns(self, jobs: Jobs) -> on.Result:
        # Only a resume says clearly that Codex has lost the thread.
        await self._repair.open(askers_of(jobs))
        turns = await self._thread.turns(PAST_TURNS)
        _, unanswered = answer(jobs, [each for turn in turns for each in exchanges_of(turn)])
        if len(unanswered) == len(jobs):
            return on.PastTurnsRead(turns)
        await self._thread.workspace.apply_if_shared()
        return on.PastTurnsRead(turns, await self._deliver(askers_of(jobs), is_answered=True))

    async def prepare(self, jobs: Jobs) -> on.Result:
        size = sum(job.request.size for job in jobs)
        await self._repair.apply(jobs[0].repair_step, size, askers_of(jobs))
        of_the_branch = await self._pull_requests.before_a_turn(askers_of(jobs))
        note = "\n".join(filter(None, [of_the_branch, await self._thread.workspace.begin_turn()]))
        return on.Prepared(self._thread.name, note, self._repair.history(self._usage.fails_alone))

    async def start_turn(self, jobs: Jobs, note: str) -> on.Result:
        """Start a turn on the jobs. `note` is what the model should know of the files."""
        notes = self._current.tell_backlog(askers_of(jobs))
        if note:
            notes.append(note)
        attached = await self._attachments.show(jobs, self._thread.workspace)
        text = attached.preface + self._prompts.for_a_new_turn(jobs, notes)
        text = self._repair.with_recap(text, jobs[0].batch)
        schema = self._attachments.schema_of(jobs[0])
        turn = await self._thread.start_turn(text, str(jobs[0].batch), attached.images, schema)
        return on.InputAccepted(turn)

    async def steer(self, turn: str, jobs: Jobs) -> None:
        attached = await self._attachments.show(jobs, self._thread.workspace)
        text = attached.preface + self._prompts.for_a_steer(jobs)
        self._usage.expect_a_cut()
        await self._thread.steer(turn, text, str(jobs[0].batch), attached.images)

    async def interrupt(self, turn: str) -> None:
        self._usage.expect_a_cut()
        await self._thread.interrupt(turn)

    async def compact(self, request: Request) -> on.Result:
        if self._thread.saved.has_history:
            await self._repair.apply(RepairStep.NONE, 0, [request.asker])
        if not self._thread.saved.has_history:  # Opening it can show that the history is lost.
            return on.CommandDone("There is nothing to compact yet.")
        await self._thread.compact()
        return on.InputAccepted(None)

    async def run_command(self, request: Request) -> on.Result:
        command = request.parsed_command()
        assert isinstance(command, Queued), "admission and the conversation take the others"
        try:
            return await self._commands.run(command, request)
        except SetupError as error:
            return on.CommandDone(without_paths(str(error)), "refused")

    async def collect_changes(self, *, is_answered: bool) -> on.Result:
        people = [*map(person, self._usage.askers)]
        changed = await self._thread.workspace.end_turn(people)
        self._usage.note_files()
        said = await self._deliver(self._usage.askers, is_answered=is_answered)
        return on.ChangesCollected(changed, said)

    async def end_processes(self, *, applies_work: bool) -> on.Result:
        if not (workspace := self._thread.used_workspace):
            return on.TeardownDone()
        was_busy = workspace.sandbox.is_busy
        await self._thread.end_scripts()  # They go first, since they could start more commands.
        await workspace.stop([*map(person, self._usage.askers)])
        if applies_work:
            await workspace.apply_if_shared()
        self._usage.note_files()
        return on.TeardownDone(was_busy, await self._deliver(self._usage.askers, is_answered=False))

    async def unload(self) -> on.Result:
        workspace = self._thread.used_workspace
        if workspace and workspace.sandbox.is_busy:
            self._current.tell(_ENDED_WHEN_IDLE)
        await self._thread.unload()
        # The scope will not remember its notices, so they cannot wait for the next turn.
        self._current.tell_backlog([a for a in self._usage.askers if a.route.takes_follow_ups])
        return on.TeardownDone()

    async def _deliver(self, askers: Sequence[ReplyAddress], *, is_answered: bool) -> str:
        """Push a pull request's work. Returns what an answer must say of that, or of an apply."""
        if self._scope.kind != "pull":
            return without_paths(self._thread.workspace.not_applied())
        try:
            return await self._pull_requests.push(askers, is_answered=is_answered)
        except Exception as error:
            return f"**Not pushed:** {self._fault_of(error).cause.rstrip('.')}."

    # Their failures

    async def _try(self, call: Call) -> on.Result | None:
        try:
            return await call()
        except codex.Gone:
            return None  # The gate posts `CodexDied` in place of a result.
        except Exception as error:
            return on.Failed(self._fault_of(error))

    def _fault_of(self, error: Exception) -> Fault:
        """Log a call's failure in full. Returns what a sender may be told of it."""
        scope, cause = str(self._scope), self._redactor.for_the_log(str(error))
        match error:
            case JournalError():
                raise error
            case codex.Refused():
                log.warning("codex.refused", scope=scope, cause=cause)
                return Fault(Severity.PASSING, "it refused a call, for a reason that the log shows")
            case OSError():
                log.warning("scope.failed", scope=scope, cause=str(error))
                return Fault(Severity.PASSING, error.strerror or "the system refused a call")
            case SetupError():
                log.error("scope.refused", scope=scope, cause=str(error))
                return Fault(Severity.PERMANENT, without_paths(str(error)))
        # The request is in the journal, so a bug that ended the peer would end it at every start.
        log.error("scope.fault", scope=scope, exc_info=error)
        return Fault(Severity.PERMANENT, "a fault in this peer, which its log shows")
