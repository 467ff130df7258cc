"""Does to a thread what the ladder has decided.

Each decision is journalled first, and carried out when the thread is next needed. Every step can
be repeated, so a crash in any of them only means that it is taken again.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from typing import Any

import anyio

from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation.healing import Rung, ThreadHistory
from connector_codex.host.conversation.state import askers_of
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import MAX_TEXT, Asker, ScopeId
from connector_codex.host.scopes import retelling
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.store.scopes import Health, Healths

RETOLD_TURNS = 100
ROOM = {Rung.RETOLD: 200_000, Rung.BRIEF: 6_000, Rung.BLANK: 0}
"""Characters of history that a new thread is given."""

_CUT_SHORT = (
    "Part of this conversation's history is missing from the disk. "
    "It goes on from the questions and answers that are left."
)
_SHORTENED = "This conversation outgrew the model's window, so I have summarised its history."
_LOSSES = {
    Rung.AGAIN: _SHORTENED,
    Rung.RETOLD: (
        "The model provider refused this conversation's history. It goes on from the latest "
        "questions and answers as text, without images, reasoning or the output of commands."
    ),
    Rung.BRIEF: (
        "This conversation outgrew the model's window. "
        "It goes on from the last few questions and answers alone."
    ),
    Rung.BLANK: (
        "The model provider refused this conversation's history in any form, so it starts afresh. "
        "Its files are kept."
    ),
}

Askers = Sequence[Asker]
"""Those who are told of whatever the thread loses."""


class Healer:
    """The only writer of the scope's row in `health`."""

    def __init__(
        self, scope: ScopeId, thread: ScopeThread, healths: Healths, outbox: Outbox
    ) -> None:
        self._health = healths.of(scope)
        self._scope = scope
        self._thread = thread
        self._healths = healths
        self._outbox = outbox
        self._recap_is_in: str | None = None

    def history(self, fails_alone: bool) -> ThreadHistory:
        saved, health = self._thread.saved, self._health
        return ThreadHistory(
            exists=bool(saved.has_history or health.trial or health.recap),
            tokens=saved.context,
            strikes=health.strikes,
            fails_alone=fails_alone,
        )

    def enter(self, decision: do.Healing) -> None:
        match decision:
            case do.Spoil(rung):
                self._save(spoiled=rung)
            case do.Strike():
                self._save(strikes=self._health.strikes + 1)
            case do.Thrived(jobs):
                rung = self._health.trial or max(job.rung for job in jobs)
                if rung is Rung.AGAIN or self._health.trial:
                    self._tell(askers_of(jobs), _LOSSES[rung])
                recap = () if self._health.recap_was_read else self._health.recap
                self._save(strikes=0, trial=None, recap=recap, recap_was_read=False)

    async def open(self, askers: Askers) -> None:
        if self._thread.is_cut_short():  # A resume makes the file grow again, so note it first.
            self._save(cut_short=self._thread.saved.id)
        await self._thread.open(partial(self._tell, askers))

    async def mend(self, rung: Rung, size: int, askers: Askers) -> None:
        """Open the thread that is to take `size` characters of requests on that rung."""
        with anyio.CancelScope(shield=True):  # Or the next call could overtake one of these.
            if self._health.trial not in (None, rung):
                await self._give_up_the_trial()
            await self.open(askers)
            await self._drop_spoiled_turns(askers)
            former = self._health.former
            if former and not self._health.trial and former.id != self._thread.saved.id:
                await self._thread.delete(former.id)
                self._save(former=None, former_recap=())
            if rung.is_a_trial or self._health.cut_short:
                await self._start_again(rung, MAX_TEXT - size, askers)

    def with_recap(self, text: str, batch: str | None) -> str:
        """A turn's input, after whatever the thread has yet to be retold."""
        recap = retelling.framed(self._health.recap)
        if not self._health.recap or self._health.recap_was_read or len(recap + text) > MAX_TEXT:
            return text
        self._recap_is_in = batch
        return f"{recap}\n\n{text}"

    def was_read(self, batch: str | None) -> None:
        if batch and batch == self._recap_is_in:
            self._save(recap_was_read=True)

    async def forget(self) -> None:
        """The next message starts a new thread, and the old one leaves the disk."""
        old = {saved.id for saved in (self._thread.saved, self._health.former) if saved}
        self._save(**vars(Health()))
        await self._thread.forget()
        for thread in old:
            await self._thread.delete(thread)

    async def _drop_spoiled_turns(self, askers: Askers) -> None:
        if not (rung := self._health.spoiled):
            return
        turns = await self._thread.turns(RETOLD_TURNS)
        if not self._health.cut_before:
            failed = [*takewhile(lambda turn: turn.status == "failed", turns)]
            doomed = turns[: len(failed) + (rung is Rung.SHORTEN)][::-1]
            lost = [*chain(*map(retelling.answered, doomed))]
            if rung is Rung.CLEAN and failed:
                lost += retelling.done(failed[-1])
            recap = self._health.recap
            if lost:
                recap = retelling.fit([*recap, *lost], ROOM[Rung.BRIEF])
            self._save(cut_before=doomed[0].id if doomed else None, recap=recap)
        ids = [turn.id for turn in turns]
        if self._health.cut_before in ids:
            await self._thread.revert(turns[: ids.index(self._health.cut_before) + 1], len(turns))
        if rung is Rung.SHORTEN:
            self._tell(askers, _SHORTENED)
        self._save(spoiled=None, cut_before=None, recap_was_read=False)

    async def _start_again(self, rung: Rung, room: int, askers: Askers) -> None:
        health, saved = self._health, self._thread.saved
        is_damaged = health.cut_short == saved.id
        if not health.former and (is_damaged or rung.is_a_trial):
            turns = await self._thread.turns(RETOLD_TURNS)
            entries = [*chain(*map(retelling.answered, reversed(turns))), *health.recap]
            room = min(room, ROOM.get(rung, ROOM[Rung.RETOLD]))
            self._save(
                former=saved,
                former_recap=health.recap,
                recap=retelling.fit(entries, room) if room > 0 else (),
                recap_was_read=False,
                trial=None if is_damaged else rung,
            )
        if is_damaged:
            self._tell(askers, _CUT_SHORT)
        if self._health.former and self._health.former.id == saved.id:
            await self._thread.change_for(None)
            await self._thread.open(partial(self._tell, askers))
        self._save(cut_short=None)

    async def _give_up_the_trial(self) -> None:
        """The history was not at fault."""
        former, on_trial = self._health.former, self._thread.saved.id
        assert former
        if on_trial != former.id:
            await self._thread.change_for(former)
            await self._thread.delete(on_trial)
        self._save(**vars(Health(strikes=self._health.strikes, recap=self._health.former_recap)))

    def _tell(self, askers: Askers, text: str) -> None:
        self._outbox.remark(askers, "notice", text)

    def _save(self, **changes: Any) -> None:
        if (health := replace(self._health, **changes)) != self._health:
            self._healths.save(self._scope, health)
            self._health = health
