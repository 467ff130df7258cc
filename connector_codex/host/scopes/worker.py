"""A conversation's calls to Codex and to its workspace: one at a time, in order, off its task."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import anyio
import structlog

from connector_codex import app_server as codex
from connector_codex.errors import SetupError
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.faults import Fault, Severity
from connector_codex.host.conversation.healing import History, Rung
from connector_codex.host.conversation.state import Jobs, askers_of
from connector_codex.host.discretion import Discretion, without_places
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import Asker, Request, ScopeId
from connector_codex.host.scopes.attachments import Attachments
from connector_codex.host.scopes.chronicle import Chronicle
from connector_codex.host.scopes.commands import Commands, person
from connector_codex.host.scopes.healer import Healer
from connector_codex.host.scopes.observers import Observers
from connector_codex.host.scopes.prompt import Prompts
from connector_codex.host.scopes.summary import Labour
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.scopes.turn import Turn, Watch
from connector_codex.host.store.database import JournalError

log = structlog.get_logger()

RECALLED_TURNS = 10
"""A cut turn is the last one, unless it was an anycast's and the broker took a while over it."""

_Queued = tuple[do.Call, anyio.CancelScope]

_SLOW = (do.Prepare, do.Perform, do.WrapUp)
"""These work on files, which can take minutes. They are safe to abandon at any point."""


class Worker:
    def __init__(
        self,
        scope: ScopeId,
        *,
        thread: ScopeThread,
        healer: Healer,
        prompts: Prompts,
        attachments: Attachments,
        watch: Watch,
        attend: Callable[[list[Request]], Turn],
        gate: Gate,
        outbox: Outbox,
        observers: Observers,
        chronicle: Chronicle,
        discretion: Discretion,
    ) -> None:
        self.thread = thread
        self.labour: Labour | None = None
        self._scope = scope
        self._prompts = prompts
        self._attachments = attachments
        self._healer = healer
        self._discretion = discretion
        self._commands = Commands(thread, healer, prompts, gate)
        self._watch = watch
        self._attend = attend
        self._gate = gate
        self._outbox = outbox
        self._observers = observers
        self._chronicle = chronicle
        self._patched: set[str] = set()
        self._ran_commands = False
        self._askers: Sequence[Asker] = ()
        """Of the turn in hand, or else of the last."""
        self._queue, self._queued = anyio.create_memory_object_stream[_Queued](math.inf)
        self._live: str | None = None
        self._failing_since = math.inf
        self._slow: set[anyio.CancelScope] = set()

    def submit(self, call: do.Call) -> None:
        match call:
            case do.StartTurn(jobs=jobs):
                self._watch.turn = self._attend([job.request for job in jobs])
                self._askers = askers_of(jobs)
                if not (self.labour and self.labour.key == jobs[0].request.key):
                    self.labour = Labour(jobs[0].request.key)
            case do.Steer(jobs=jobs) if self._watch.turn:
                self._watch.turn.steered([job.request for job in jobs])
                self._askers = self._watch.turn.askers
            case do.Compact(request=request):
                self._askers = [request.asker]
            case do.Interrupt():
                self._dismiss()
        scope = anyio.CancelScope()
        if isinstance(call, _SLOW):
            self._slow.add(scope)
        self._queue.send_nowait((call, scope))

    def release(self) -> None:
        """The conversation has moved on from whatever it was doing."""
        self._dismiss()
        while self._slow:
            self._slow.pop().cancel()
        if workspace := self.thread.used_workspace:
            workspace.machine.release()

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

    def heard(self, jobs: Jobs) -> None:
        if turn := self._watch.turn:
            for job in (job for job in jobs if not job.command):
                turn.heard(job.request.asker.sender, partial(self._prompts.text_of, job))

    def observe(self, event: codex.Event) -> on.Event | None:
        """Keep the books that the conversation has no say in, and pass on the rest."""
        askers = self._askers if self._gate.slots.holds(self._scope) else ()
        self._observers.show(self._scope, askers, event)
        if turn := self._watch.turn:
            turn.observe(event)
        elif isinstance(event, codex.ToolCall | codex.Question):
            event.decline()
        match event:
            case codex.TurnStarted():
                self._live, self._patched, self._ran_commands = event.turn, set(), False
                senders = [asker.sender for asker in askers]
                saved = self.thread.saved
                model = self.thread.model or saved.model
                self._gate.turn_began(self._scope, senders, model, event.turn, saved.tokens)
                return event
            case codex.TurnCompleted():
                self._turn_ended(event)
                return event
            case codex.PromptBlocked():
                return event
            case codex.TokenUsage():
                spent = self.thread.spent(event, is_a_replay=event.turn != self._live)
                self._gate.turn_spent(self._scope, spent, self.thread.own_model)
                if self.labour:
                    self.labour.tokens += spent
            case codex.ItemCompleted(turn_id, codex.UserMessage(batch) as item):
                self._gate.turn_joined(self._scope, (asker.sender for asker in askers))
                self._prompts.was_read(batch)
                self.thread.was_read(batch)
                self._healer.was_read(batch)
                return on.Produced(turn_id, item)
            case codex.ItemCompleted(turn_id, codex.AgentMessage() as item):
                return on.Produced(turn_id, item)
            case codex.ItemCompleted(item=codex.Other("contextCompaction")):
                self.thread.was_compacted()
            case codex.ItemCompleted(item=codex.FileChange(paths, succeeded=True)):
                self._patched.update(paths)
            case codex.ItemStarted(turn_id, item):
                self._ran_commands |= isinstance(item, codex.CommandRun)
                is_message = isinstance(item, codex.UserMessage | codex.AgentMessage)
                return None if is_message else on.Produced(turn_id, item)
        return None

    def heal(self, decision: do.Healing) -> None:
        jobs = decision.jobs if isinstance(decision, do.Thrived) else ()
        self._healer.enter(decision, self._teller(askers_of(jobs)))

    def lost_codex(self) -> None:
        if turn := self._live:
            ending, self._live = codex.TurnCompleted(turn, "failed", None), None
            self._observers.show(self._scope, self._askers, ending)

    @property
    def serving(self) -> list[str]:
        askers = self._watch.turn.askers if self._watch.turn else ()
        return [*dict.fromkeys(asker.sender.name for asker in askers)]

    def in_detail(self, doing: str) -> str:
        if doing == "waiting":
            return f"waiting for {self._gate.shortage}"
        if doing == "working" and self._watch.turn:
            return f"working ({self._watch.turn.doing})"
        return doing

    async def show_status(self, asked: do.ShowStatus) -> None:
        doing = self.in_detail(asked.doing)
        try:
            text = await self._commands.status(asked.request, doing, asked.queued)
        except Exception as error:
            text = f"Now: {doing}. The rest is not known: {self._fault_of(error).cause}"
        self._outbox.close([asked.request.asker], "completed", text)

    async def _try(self, call: do.Call) -> on.Result | None:
        try:
            return await self._make(call)
        except codex.Gone:
            return None  # `Died` is on its way.
        except SetupError as error:
            if isinstance(call, do.Perform):
                return on.Performed(without_places(str(error)), "refused")
            return on.Failed(self._fault_of(error))
        except Exception as error:
            return on.Failed(self._fault_of(error))

    async def _make(self, call: do.Call) -> on.Result | None:
        thread = self.thread
        match call:
            case do.Recall(jobs=jobs):
                # Only a resume says clearly that it is gone.
                await self._healer.open(self._teller(askers_of(jobs)))
                return on.Recalled(await thread.turns(RECALLED_TURNS))
            case do.Prepare(jobs=jobs):
                size = sum(job.request.size for job in jobs)
                await self._healer.mend(jobs[0].rung, size, self._teller(askers_of(jobs)))
                note = await thread.workspace.begin_turn()
                return on.Prepared(thread.name, note, self._history())
            case do.StartTurn(jobs=jobs, note=note):
                return on.Accepted(await self._start_turn(jobs, note))
            case do.Steer(turn, jobs):
                shown = await self._attachments.show(jobs, thread.workspace)
                text = shown.preface + self._prompts.for_a_steer(jobs)
                await thread.steer(turn, text, str(jobs[0].batch), shown.images)
            case do.Compact(request=request):
                if thread.saved.has_history:
                    await self._healer.mend(Rung.NONE, 0, self._teller([request.asker]))
                if not thread.saved.has_history:
                    return on.Performed("There is nothing to compact yet.")
                await thread.compact()
                return on.Accepted(None)
            case do.Perform(request=request):
                return await self._commands.perform(request)
            case do.WrapUp():
                patched = bool(self._patched) and not self._ran_commands  # Else we must look.
                people = [*map(person, self._askers)]
                changed = await thread.workspace.end_turn(people, patched=patched)
                written = thread.workspace.written(self._patched)
                self._chronicle.wrote(self._scope, written)
                if self.labour:
                    self.labour.files.update(written)
                return on.WrappedUp(changed)
            case do.Interrupt(turn):
                await thread.interrupt(turn)
            case do.EndCommands():
                if workspace := thread.used_workspace:
                    was_busy = workspace.machine.is_busy
                    await workspace.stop([*map(person, self._askers)])
                    self._chronicle.wrote(self._scope, workspace.written(self._patched))
                    return on.Done(ended_commands=was_busy)
                return on.Done()
            case do.Unload():
                await thread.unload()
                return on.Done()
        return None

    def _teller(self, askers: Sequence[Asker]) -> Callable[[str], None]:
        return partial(self._outbox.remark, askers, "notice")

    def _history(self) -> History:
        saved, health = self.thread.saved, self._healer.health
        return History(
            exists=bool(saved.has_history or health.trial or health.recap),
            tokens=saved.context,
            strikes=health.strikes,
            fails_alone=self._failing_since < self._gate.outages.worked_at,
        )

    def _turn_ended(self, ending: codex.TurnCompleted) -> None:
        self._live = None
        self.thread.turn_ended()
        self._gate.turn_ended(self._scope, ending.status)
        if error := ending.error:
            self._failing_since = min(self._failing_since, anyio.current_time())
            said = self._discretion.for_the_log(error.message)
            log.warning("provider.error", scope=str(self._scope), code=error.code, said=said)
        else:
            self._failing_since = math.inf

    async def _start_turn(self, jobs: Jobs, note: str) -> str:
        untold = self._watch.catch_up()
        for text in untold:
            self._outbox.remark(askers_of(jobs), "notice", text)
        shown = await self._attachments.show(jobs, self.thread.workspace)
        text = shown.preface + self._prompts.for_a_new_turn(jobs, [*untold, *filter(None, [note])])
        text = self._healer.with_recap(text, jobs[0].batch)
        schema = self._attachments.schema_of(jobs[0])
        return await self.thread.start_turn(text, str(jobs[0].batch), shown.images, schema)

    def _dismiss(self) -> None:
        if turn := self._watch.turn:
            self._watch.turn = None
            turn.dismiss()

    def _fault_of(self, error: Exception) -> Fault:
        scope, cause = str(self._scope), self._discretion.for_the_log(str(error))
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
                return Fault(Severity.PERMANENT, without_places(str(error)))
        # The request is in the journal, so a fault that ended the peer would at every start.
        log.error("scope.fault", scope=str(self._scope), exc_info=error)
        return Fault(Severity.PERMANENT, "a fault in this peer, which its log shows")
