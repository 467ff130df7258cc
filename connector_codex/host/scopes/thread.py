"""A scope's Codex thread: started once, then resumed whenever Codex does not have it loaded."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import structlog

from connector_codex.app_server import (
    AppServer,
    AppServerError,
    Event,
    PastTurn,
    Refused,
    RolloutGone,
)
from connector_codex.host.context import newest_that_fit
from connector_codex.host.conversation.jobs import Job, Jobs, Past, askers_of
from connector_codex.host.naming import digest, slug_of
from connector_codex.host.request import Asker
from connector_codex.host.scopes import prompt as framing
from connector_codex.host.scopes import tools
from connector_codex.host.services import Services
from connector_codex.host.store.requests import ScopeRecord
from connector_codex.runtime import Person, Thread, Workspace, digest_of
from connector_codex.runtime.sandbox.machine import Minder

log = structlog.get_logger()

RECALLED_TURNS = 10
"""A cut turn is the last one, unless it was an anycast's and the broker took a while over it."""

_HISTORY_LOST = "Codex no longer has this conversation's history, so it starts afresh."
_RENEWED = "These instructions replace the earlier ones."
_NEW_TOOLS = "This peer's tools have changed. This conversation keeps its old ones until /new."


def person(asker: Asker) -> Person:
    return Person(framing.label(asker.name), asker.principal)


class ScopeThread:
    server: AppServer
    """The one that the scope was last granted. If that has died since, calls raise `Gone`."""

    def __init__(
        self, scope: str, services: Services, listener: Callable[[Event], None], minder: Minder
    ) -> None:
        self._scope = scope
        self._services = services
        self._listener = listener
        self._minder = minder
        self._workspace: Workspace | None = None
        self._loaded: Thread | None = None
        self._is_new = False
        self._runs_on: str | None = None
        self._context_in: dict[str | None, list[str]] = {}
        self._tells_of_cancel = ""
        """The id of the last input that did."""

    @property
    def record(self) -> ScopeRecord:
        return self._services.journal.scope(self._scope)

    @property
    def model(self) -> str | None:
        """What turns are to run on. None leaves it to Codex."""
        return self.record.chosen_model or self._services.codex.model

    @property
    def workspace(self) -> Workspace:
        if self._workspace is None:
            saved = self.record.cwd
            self._workspace = self._services.codex.workspace(
                slug_of(self._scope), Path(saved) if saved else None, self._minder
            )
        return self._workspace

    def release(self) -> None:
        """However the turn ended, or failed to begin, its sandbox may now be reaped."""
        if self._workspace:
            self._workspace.machine.release()

    def lost(self) -> None:
        self._loaded = None

    async def open(self, askers: Sequence[Asker]) -> Thread:
        """`askers` are told if the thread is not quite the one that they left."""
        if self._loaded is None:
            record = self.record
            try:
                thread = await self._load(record)
            except RolloutGone:
                if record.has_history:
                    self._services.outbox.remark(askers, "notice", _HISTORY_LOST)
                self._services.journal.forget_thread(self._scope)
                return await self.open(askers)
            self.server.listen(thread.id, self._listener)
            self._loaded, self._is_new = thread, record.thread is None
            self._runs_on = thread.model
            self._bring_up_to_date(thread, record, askers)
        return self._loaded

    async def start_turn(self, jobs: Jobs, notes: Sequence[str]) -> None:
        thread = await self.open(askers_of(jobs))
        await self._renew_instructions(thread)
        record = self.record
        self._context_in.clear()
        text, batch = self._submit(tuple(map(self._as_this_thread_has_it, jobs)))
        text = "\n\n".join([*map(framing.aside, notes), text])
        if record.cancel_untold:
            text, self._tells_of_cancel = f"{framing.CANCELLED}\n\n{text}", batch
        await self._follow_model(thread)
        await self.server.start_turn(
            thread.id, text, client_id=batch, environment=thread.environment
        )
        self._update(turns=record.turns + 1, last_active=time.time())

    async def compact(self, thread: Thread) -> None:
        await self._follow_model(thread)
        await self.server.compact(thread.id)

    async def steer(self, turn: str, jobs: Jobs) -> None:
        assert self._loaded
        text, batch = self._submit(jobs)
        with suppress(Refused):  # The turn has just ended.
            await self.server.steer(self._loaded.id, turn, text, client_id=batch)

    async def interrupt(self, turn: str) -> None:
        assert self._loaded
        with suppress(Refused):  # The turn has just ended.
            await self.server.interrupt(self._loaded.id, turn)

    async def end_commands(self, askers: Sequence[Asker] = ()) -> None:
        if self._workspace:
            await self._workspace.stop([*map(person, askers)])

    async def tell_the_model(self, text: str) -> None:
        if self._loaded:
            with suppress(AppServerError):
                await self.server.add_instructions(self._loaded.id, framing.aside(text))

    def was_compacted(self) -> None:
        if self._loaded:
            self._update(instructions=digest_of(self._loaded.instructions))

    async def recall(self, askers: Sequence[Asker]) -> tuple[PastTurn, ...]:
        # Only a resume says clearly that the rollout is gone. A new thread has no turns to list.
        thread = await self.open(askers)
        if self._is_new and not self.record.has_history:
            return ()
        return tuple(await self.server.recent_turns(thread.id, RECALLED_TURNS))

    async def unload(self) -> None:
        thread, workspace = self._loaded, self._workspace
        self._loaded = self._workspace = None
        if thread:
            self._services.codex.revoke(thread)
            self.server.unlisten(thread.id)
        if workspace:
            await workspace.close()
        if thread:
            with suppress(Refused):
                await self.server.unsubscribe(thread.id)

    async def forget(self) -> None:
        """The next message starts a new thread."""
        self._services.journal.forget_thread(self._scope)
        self._update(cwd=None)
        await self.unload()

    def was_read(self, batch: str | None) -> None:
        self._services.context.mark_read(self._scope, self._context_in.pop(batch, ()))
        if not self.record.has_history:
            self._update(has_history=True)
        if batch == self._tells_of_cancel:
            self._update(cancel_untold=False)

    def count_tokens(self, thread_total: int) -> None:
        record = self.record
        if spent := thread_total - record.thread_tokens:
            self._update(tokens=record.tokens + max(spent, 0), thread_tokens=thread_total)

    async def _follow_model(self, thread: Thread) -> None:
        if (model := self.model) and model != self._runs_on:
            await self.server.use_model(thread.id, model)
            self._runs_on = model

    def _as_this_thread_has_it(self, job: Job) -> Job:
        """A held request is not repeated in full, unless the thread that had it is gone."""
        is_lost = job.past is Past.HELD and not self._services.journal.is_held(job.request.key)
        return replace(job, past=Past.FAILED) if is_lost else job

    def _submit(self, jobs: Jobs) -> tuple[str, str]:
        """The text and the id of the input for these jobs."""
        batch = jobs[0].batch
        assert batch
        self._services.journal.submit(jobs)
        on_the_way = {key for keys in self._context_in.values() for key in keys}
        notes = [n for n in self._services.context.unread(self._scope) if n.key not in on_the_way]
        self._context_in[batch] = [note.key for note in notes]
        return framing.prompt(jobs, newest_that_fit(notes)), batch

    async def _load(self, record: ScopeRecord) -> Thread:
        services = self._services
        return await services.codex.open_thread(
            self.server,
            self.workspace,
            thread_id=record.thread,
            instructions=self._instructions(),
            tools=tools.specifications(),
            model=record.chosen_model,
        )

    def _instructions(self) -> str:
        member, persona = self._services.client.member, self._services.settings.persona
        return (
            f"{framing.briefing(member, persona, self._scope)}\n\n{self.workspace.instructions()}"
        )

    async def _renew_instructions(self, thread: Thread) -> None:
        """A thread that has begun sees new ones only if they are added to its history."""
        instructions = self._instructions()
        if digest_of(instructions) != self.record.instructions:
            await self.server.add_instructions(thread.id, f"{_RENEWED}\n\n{instructions}")
            self._update(instructions=digest_of(instructions))

    def _bring_up_to_date(
        self, thread: Thread, before: ScopeRecord, askers: Sequence[Asker]
    ) -> None:
        on_offer = digest(tools.specifications())
        if before.thread and before.tools != on_offer:
            self._services.outbox.remark(askers, "notice", _NEW_TOOLS)
        self._update(
            thread=thread.id,
            cwd=str(self.workspace.folder),
            model=thread.model,
            instructions=before.instructions if before.thread else digest_of(thread.instructions),
            tools=on_offer,
            has_scratch=True,
            last_active=time.time(),
        )
        log.info("thread.opened", scope=self._scope, thread=thread.id, resumed=bool(before.thread))

    def _update(self, **changes: object) -> None:
        self._services.journal.update_scope(self._scope, **changes)
