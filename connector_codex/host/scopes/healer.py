"""Does to a thread what the ladder has decided.

Each decision is journalled first, and carried out when the thread is next needed. Every step can
be repeated, so a crash in any of them only means that it is taken again.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

import anyio

from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation.healing import Rung
from connector_codex.host.request import MAX_TEXT, ScopeId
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

Tell = Callable[[str], None]


class Healer:
    """The only writer of the scope's row in `health`."""

    def __init__(self, scope: ScopeId, thread: ScopeThread, healths: Healths) -> None:
        self.health = healths.of(scope)
        self._scope = scope
        self._thread = thread
        self._healths = healths
        self._recap_is_in: str | None = None

    def enter(self, decision: do.Healing, tell: Tell) -> None:
        match decision:
            case do.Spoil(rung):
                self._save(spoiled=rung)
            case do.Strike():
                self._save(strikes=self.health.strikes + 1)
            case do.Thrived(jobs):
                rung = self.health.trial or max(job.rung for job in jobs)
                if rung is Rung.AGAIN or self.health.trial:
                    tell(_LOSSES[rung])
                recap = () if self.health.recap_was_read else self.health.recap
                self._save(strikes=0, trial=None, recap=recap, recap_was_read=False)

    async def open(self, tell: Tell) -> None:
        if self._thread.is_cut_short():  # A resume makes the file grow again, so note it first.
            self._save(cut_short=self._thread.saved.id)
        await self._thread.open(tell)

    async def mend(self, rung: Rung, size: int, tell: Tell) -> None:
        """Open the thread that is to take `size` characters of requests on that rung."""
        with anyio.CancelScope(shield=True):  # Or the next call could overtake one of these.
            if self.health.trial not in (None, rung):
                await self._give_up_the_trial()
            await self.open(tell)
            await self._drop_spoiled_turns(tell)
            former = self.health.former
            if former and not self.health.trial and former.id != self._thread.saved.id:
                await self._thread.delete(former.id)
                self._save(former=None, former_recap=())
            if rung.is_a_trial or self.health.cut_short:
                await self._start_again(rung, MAX_TEXT - size, tell)

    def with_recap(self, text: str, batch: str | None) -> str:
        """A turn's input, after whatever the thread has yet to be retold."""
        recap = retelling.framed(self.health.recap)
        if not self.health.recap or self.health.recap_was_read or len(recap + text) > MAX_TEXT:
            return text
        self._recap_is_in = batch
        return f"{recap}\n\n{text}"

    def was_read(self, batch: str | None) -> None:
        if batch and batch == self._recap_is_in:
            self._save(recap_was_read=True)

    async def forget(self) -> None:
        """The next message starts a new thread, and the old one leaves the disk."""
        old = {saved.id for saved in (self._thread.saved, self.health.former) if saved}
        self._save(**vars(Health()))
        await self._thread.forget()
        for thread in old:
            await self._thread.delete(thread)

    async def _drop_spoiled_turns(self, tell: Tell) -> None:
        if not (rung := self.health.spoiled):
            return
        turns = await self._thread.turns(RETOLD_TURNS)
        if not self.health.cut_before:
            failed = [*takewhile(lambda turn: turn.status == "failed", turns)]
            doomed = turns[: len(failed) + (rung is Rung.SHORTEN)][::-1]
            entries = [*self.health.recap, *chain(*map(retelling.answered, doomed))]
            if rung is Rung.CLEAN and failed:
                entries += retelling.done(failed[-1])
            recap = retelling.fit(entries, ROOM[Rung.BRIEF])
            if self.health.recap and len(entries) == len(self.health.recap):
                recap = self.health.recap
            self._save(cut_before=doomed[0].id if doomed else None, recap=recap)
        ids = [turn.id for turn in turns]
        if self.health.cut_before in ids:
            await self._thread.revert(turns[: ids.index(self.health.cut_before) + 1], len(turns))
        if rung is Rung.SHORTEN:
            tell(_SHORTENED)
        self._save(spoiled=None, cut_before=None, recap_was_read=False)

    async def _start_again(self, rung: Rung, room: int, tell: Tell) -> None:
        health, saved = self.health, self._thread.saved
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
            tell(_CUT_SHORT)
        if self.health.former and self.health.former.id == saved.id:
            await self._thread.change_for(None)
            await self._thread.open(tell)
        self._save(cut_short=None)

    async def _give_up_the_trial(self) -> None:
        """The history was not at fault."""
        former, on_trial = self.health.former, self._thread.saved.id
        assert former
        if on_trial != former.id:
            await self._thread.change_for(former)
            await self._thread.delete(on_trial)
        self._save(**vars(Health(strikes=self.health.strikes, recap=self.health.former_recap)))

    def _save(self, **changes: Any) -> None:
        if (health := replace(self.health, **changes)) != self.health:
            self._healths.save(self._scope, health)
            self.health = health
