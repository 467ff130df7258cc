"""What a scope has heard without being asked: channel talk and late answers."""

from collections.abc import Iterable
from itertools import accumulate

from connector_codex.host.access import People
from connector_codex.host.naming import key_of
from connector_codex.host.scopes import prompt as framing
from connector_codex.host.store.requests import Journal, Note
from mesh import Delivery

MAX_NOTE = 8_000
MAX_TOTAL = 24_000
"""Characters of background in one input. The newest are kept."""


class Context:
    def __init__(self, journal: Journal, people: People) -> None:
        self._journal = journal
        self._people = people

    def keep(self, scope: str, delivery: Delivery) -> bool:
        """False if the scope has had a copy of it already."""
        text = framing.clip(framing.entry(delivery), MAX_NOTE)
        note = Note(key_of(delivery), delivery.sender, text)
        return self._journal.add_context(scope, note, at=delivery.sent_at)

    def unread(self, scope: str) -> list[Note]:
        # The allow-list may have been tightened since they were kept.
        return [note for note in self._journal.context(scope) if self._people.admits(note.sender)]

    def mark_read(self, scope: str, keys: Iterable[str]) -> None:
        self._journal.context_read(scope, keys)

    def forget(self, scope: str, *, until: float) -> None:
        self._journal.forget_context(scope, until=until)


def newest_that_fit(notes: list[Note]) -> list[str]:
    sizes = accumulate(len(note.text) for note in reversed(notes))
    too_old = sum(size > MAX_TOTAL for size in sizes)
    return [note.text for note in notes[too_old:]]
