"""A scope's Codex thread: started once, then resumed whenever Codex does not have it loaded.

`saved` is what the journal knows of the thread, and it outlives both Codex and the peer. `_loaded`
ties the thread to one app-server process, and is renewed by `open` after Codex restarts. A thread
cannot be given new instructions or another model on resuming, so each turn first adds what has
changed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
import structlog

from connector_codex.app_server import (
    AppServer,
    AppServerError,
    Event,
    Json,
    PastTurn,
    Picture,
    Refused,
    RolloutGone,
    TokenUsage,
    TurnStatus,
    UserMessage,
)
from connector_codex.errors import SetupError
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.request import ScopeId, digest
from connector_codex.host.scopes import prompt, tools
from connector_codex.host.store.database import Clock
from connector_codex.host.store.scopes import SavedThread, Threads
from connector_codex.host.store.secure_delete import scrub_in_a_thread
from connector_codex.runtime import Codex, Thread, TurnHooks, Workspace
from connector_codex.settings import Limits

log = structlog.get_logger()

_HISTORY_LOST = "Codex no longer has this conversation's history, so it starts afresh."
_NEW_TOOLS = "This peer's tools have changed. This conversation keeps its old ones until /new."
_RENEWED = "These instructions replace the earlier ones."


@dataclass
class _Loaded:
    server: AppServer
    thread: Thread
    model: str
    is_new: bool
    may_run_scripts: bool = False
    """Whether a script could have outlived its turn. Codex does not report that."""


class ScopeThread:
    """One scope's thread and workspace. While it is loaded, only this writes its `threads` row."""

    def __init__(
        self,
        scope: ScopeId,
        *,
        codex: Codex,
        gate: Gate,
        threads: Threads,
        briefing: str,
        clock: Clock,
        listener: Callable[[Event], None],
        hooks: TurnHooks,
    ) -> None:
        self.saved = threads.of(scope)
        self._scope = scope
        self._codex = codex
        self._gate = gate
        self._threads = threads
        self._briefing = briefing
        self._now = clock
        self._listener = listener
        self._hooks = hooks
        self._workspace: Workspace | None = None
        self._loaded: _Loaded | None = None
        self._tells_of_cancel: str | None = None
        """The id of the last input that told the model of cancelled work."""

    @property
    def workspace(self) -> Workspace:
        if self._workspace is None:
            folder = Path(self.saved.cwd) if self.saved.cwd else None
            self._workspace = self._codex.workspace(self._scope.slug, folder, self._hooks)
        return self._workspace

    @property
    def used_workspace(self) -> Workspace | None:
        return self._workspace

    @property
    def model(self) -> str | None:
        """The model that turns are to run on. None leaves the choice to Codex."""
        return self.saved.chosen_model or self._codex.model

    @property
    def lists_models(self) -> bool:
        return self._codex.lists_models

    @property
    def own_model(self) -> str | None:
        """The scope's `/model`, if that is another than the peer's."""
        return None if self.model == self._codex.model else self.model

    def choose_model(self, model: str | None, known: Sequence[str]) -> None:
        """Set the scope's model, or with None go back to the peer's.

        A thread remembers its last model, so going back to Codex's default takes the first `known`
        name.
        """
        chosen = model or (None if self._codex.model else next(iter(known), None))
        now = chosen or self._codex.model
        self._save(replace(self.saved, chosen_model=chosen, model=now, last_active=self._now()))

    def keep_within(self, limits: Limits) -> None:
        """Replace a saved choice that the operator has since ruled out.

        A thread remembers its last model and effort, so each is replaced by name.
        """
        model, effort = self.saved.chosen_model, self.saved.effort
        if limits.models and model not in (None, *limits.models):
            self.saved = replace(self.saved, chosen_model=self._codex.model or limits.models[0])
        if limits.efforts and effort not in (None, *limits.efforts):
            self.saved = replace(self.saved, effort=self._codex.effort or limits.efforts[0])

    @property
    def effort(self) -> str | None:
        return self.saved.effort or self._codex.effort

    def choose_effort(self, effort: str | None, models_own: str) -> None:
        """Set the scope's effort, or with None go back to the peer's, or else to `models_own`."""
        chosen = effort or (None if self._codex.effort else models_own)
        self._save(replace(self.saved, effort=chosen, last_active=self._now()))

    @property
    def name(self) -> str:
        """A name for the thread that changes whenever it may have lost something it read."""
        saved = self.saved
        return f"{saved.id}#{saved.reverts}" if saved.reverts else str(saved.id)

    def is_cut_short(self) -> bool:
        """Whether the thread's file has lost its end. Codex would resume it without a word."""
        return not self._is_open and 0 < self._rollout_size() < self.saved.rollout_size

    async def open(self, tell: Callable[[str], None]) -> None:
        """Resume or start the thread. `tell` gets a notice if it is not as its people left it."""
        if self._is_open:
            return
        # If this were abandoned, Codex would keep a thread that we never heard of.
        with anyio.CancelScope(shield=True):
            try:
                self._loaded = await self._load(tell)
            except RolloutGone:
                if self.saved.has_history:
                    tell(_HISTORY_LOST)
                self._start_afresh()
                self._loaded = await self._load(tell)

    async def start_turn(
        self, text: str, batch: str, images: Sequence[Picture], schema: Json | None
    ) -> str:
        loaded = self._current
        await self._renew_instructions(loaded)
        if self.saved.cancel_untold:
            text, self._tells_of_cancel = f"{prompt.aside(prompt.CANCELLED)}\n\n{text}", batch
        await self._follow_model(loaded)
        thread = loaded.thread
        turn = await loaded.server.start_turn(
            thread.id,
            text,
            client_id=batch,
            environment=thread.environment,
            images=images,
            output_schema=schema,
            effort=self.effort,
        )
        self._save(replace(self.saved, last_active=self._now()))
        return turn

    async def steer(self, turn: str, text: str, batch: str, images: Sequence[Picture]) -> None:
        loaded = self._current
        with suppress(Refused):  # The turn has just ended.
            await loaded.server.steer(loaded.thread.id, turn, text, client_id=batch, images=images)

    async def interrupt(self, turn: str) -> None:
        with suppress(Refused):  # The turn has just ended.
            await self._current.server.interrupt(self._current.thread.id, turn)

    async def end_scripts(self) -> None:
        """End the JavaScript that earlier turns left running, by unloading the thread."""
        if (loaded := self._loaded) and loaded.may_run_scripts:
            with suppress(AppServerError):
                await loaded.server.unload_now(loaded.thread.id)
            await self._let_go()

    async def compact(self) -> None:
        await self._follow_model(loaded := self._current)
        await loaded.server.compact(loaded.thread.id)

    async def tell_the_model(self, text: str) -> None:
        with suppress(AppServerError):
            await self._current.server.add_instructions(self._current.thread.id, prompt.aside(text))

    async def turns(self, limit: int) -> tuple[PastTurn, ...]:
        """Return the thread's latest turns, the newest first."""
        loaded = self._current
        if loaded.is_new and not self.saved.has_history:  # It has no turns to list.
            return ()
        return tuple(await loaded.server.recent_turns(loaded.thread.id, limit))

    async def revert(self, dropped: Sequence[PastTurn], of: int) -> None:
        """Drop the newest of the thread's `of` turns. What they told the model is told again."""
        inputs = (i.text for turn in dropped for i in turn.items if isinstance(i, UserMessage))
        lost = replace(
            self.saved,
            reverts=self.saved.reverts + 1,
            tokens=None,
            rollout_size=0,
            cancel_untold=self.saved.cancel_untold or any(prompt.CANCELLED in i for i in inputs),
            instructions=self.saved.instructions if len(dropped) == 1 else None,
        )
        self._save(lost)
        loaded = self._current
        rollout = await loaded.server.revert(loaded.thread.id, before=dropped[-1].id)
        count = self._gate.count_before(self._scope, dropped[-1].id)
        self._save(
            replace(self.saved, rollout=rollout, has_history=len(dropped) < of, tokens=count)
        )

    async def change_for(self, other: SavedThread | None) -> None:
        """Switch to a former thread, or with None to a new one. The files and the sandbox stay."""
        if other:
            ours = self.saved
            choices = replace(other, chosen_model=ours.chosen_model, effort=ours.effort)
            self._save(replace(choices, model=ours.model))
        else:
            self._start_afresh()
        await self._let_go()

    async def delete(self, thread: str | None) -> None:
        if thread:
            try:
                await self._gate.server.delete(thread)
                await scrub_in_a_thread(self._codex.databases, only_if_quick=True)
            except (AppServerError, SetupError) as error:
                log.warning("thread.not_deleted", thread=thread, cause=str(error))

    async def unload(self) -> None:
        workspace, self._workspace = self._workspace, None
        await self._let_go(workspace)

    async def _let_go(self, workspace: Workspace | None = None) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            self._codex.revoke(loaded.thread)
            loaded.server.unlisten(loaded.thread.id)
        if workspace:
            await workspace.close()
        if loaded:
            with suppress(AppServerError):
                await loaded.server.unsubscribe(loaded.thread.id)

    async def forget(self) -> None:
        """Let go of the thread and the workspace, so that the next message starts a new thread."""
        self._start_afresh()
        self._save(replace(self.saved, cwd=None))
        await self.unload()

    def was_read(self, batch: str | None) -> None:
        untold = self.saved.cancel_untold and batch != self._tells_of_cancel
        self._save(replace(self.saved, has_history=True, cancel_untold=untold))

    def was_compacted(self) -> None:
        if self._loaded:
            self._save(replace(self.saved, instructions=digest(self._loaded.thread.instructions)))

    def note_cancelled_work(self) -> None:
        self._save(replace(self.saved, cancel_untold=True))

    def turn_ended(self, status: TurnStatus) -> None:
        if self._loaded:  # An interrupt ends the scripts of earlier turns too.
            self._loaded.may_run_scripts = status != "interrupted"
        self._save(replace(self.saved, rollout_size=self._rollout_size()))

    def spent(self, usage: TokenUsage, *, is_a_replay: bool) -> int:
        """Save Codex's count of the thread's tokens, and return how many are new.

        Codex counts from the thread's start, or from the last overflow of its window.
        """
        before, context = self.saved.tokens, usage.last or self.saved.context
        self._save(replace(self.saved, tokens=usage.total, context=context))
        if before is None:
            return 0 if is_a_replay else usage.last
        return max(usage.total - before, 0)

    @property
    def _is_open(self) -> bool:
        return bool(self._loaded and self._loaded.server is self._gate.server)

    @property
    def _current(self) -> _Loaded:
        """The loaded thread. If its Codex has died since, every call on it raises `Gone`."""
        assert self._loaded, "the conversation opens its thread before it uses it"
        return self._loaded

    async def _load(self, tell: Callable[[str], None]) -> _Loaded:
        server, before = self._gate.server, self.saved
        on_offer = tools.specifications() if self._scope.is_on_the_mesh else []
        thread = await self._codex.open_thread(
            server,
            self.workspace,
            thread_id=before.id,
            instructions=await self._instructions(),
            tools=on_offer,
            model=before.chosen_model,
        )
        server.listen(thread.id, self._listener)
        if before.id and before.tools != digest(on_offer):
            tell(_NEW_TOOLS)
        opened = replace(
            self.saved,
            id=thread.id,
            cwd=str(self.workspace.folder),
            model=thread.model,
            instructions=before.instructions if before.id else digest(thread.instructions),
            tools=digest(on_offer),
            last_active=self._now(),
            rollout=thread.rollout,
        )
        self._save(opened)
        log.info("thread.opened", scope=str(self._scope), thread=thread.id, resumed=bool(before.id))
        return _Loaded(server, thread, thread.model, is_new=before.id is None)

    async def _instructions(self) -> str:
        files = await self.workspace.instructions(is_pull_request=self._scope.kind == "pull")
        return f"{self._briefing}\n\n{files}"

    async def _renew_instructions(self, loaded: _Loaded) -> None:
        """Add changed instructions to the history. A begun thread sees them in no other way."""
        instructions = await self._instructions()
        if digest(instructions) != self.saved.instructions:
            await loaded.server.add_instructions(loaded.thread.id, f"{_RENEWED}\n\n{instructions}")
            self._save(replace(self.saved, instructions=digest(instructions)))

    async def _follow_model(self, loaded: _Loaded) -> None:
        if (model := self.model) and model != loaded.model:
            await loaded.server.use_model(loaded.thread.id, model)
            loaded.model = model

    def _start_afresh(self) -> None:
        self._save(self.saved.afresh())

    def _rollout_size(self) -> int:
        with suppress(OSError):
            return Path(self.saved.rollout).stat().st_size if self.saved.rollout else 0
        return 0

    def _save(self, saved: SavedThread) -> None:
        if saved != self.saved:
            self._threads.save(self._scope, saved)
            self.saved = saved
