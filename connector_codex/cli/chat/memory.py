"""What a person's commands remember of one mesh between runs, since no peer keeps its answers.

Each conversation and channel has a folder, and each message a file in it. So commands that run at
once need no lock. A file that cannot be written or read is only something forgotten.
"""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from connector_codex.cli.chat.questions import Question
from connector_codex.cli.config.folders import label
from connector_codex.state import write_whole
from mesh import Channel, Delivery, Direct, Message, Role

KEPT = 100
"""Messages in each place."""
LIFE = 90 * 24 * 3600
"""Seconds for which a place is remembered after its last message."""

Place = Channel | str | None
"""A channel, or a conversation by its name."""


@dataclass(frozen=True)
class Memory:
    folder: Path

    @property
    def typed_lines(self) -> Path:
        return self.folder / "typed"

    def keep(self, place: Place, delivery: Delivery) -> None:
        folder, message = self._folder_of(place), delivery.message
        name = label("", delivery.sender, message.id or str(message.ts))
        if not any(folder.glob(f"*-{name}.json")):  # Each copy of a post has its own date.
            record = {"message": message.to_wire(), "by": delivery.sender, "at": delivery.sent_at}
            _write(folder / f"{delivery.sent_at:018.6f}-{name}.json", record)
            for old in sorted(folder.glob("*.json"))[:-KEPT]:
                old.unlink(missing_ok=True)

    def knows(self, place: Place) -> bool:
        return self._folder_of(place).exists()

    def recall(self, place: Place) -> Iterator[Delivery]:
        """The oldest first."""
        for record in filter(None, map(_read, sorted(self._folder_of(place).glob("*.json")))):
            message = Message.from_wire(record["message"])
            yield Delivery(message, record["by"], message.address, "history", sent_at=record["at"])

    def keep_question(self, conversation: str | None, question: Question) -> None:
        asked = question.asked
        whom = {"role": asked.name} if isinstance(asked, Role) else {"principal": asked.principal}
        record = {"message": question.message.to_wire(), "at": question.asked_at, **whom}
        _write(self._folder_of(conversation) / "asked", record)

    def last_question(self, conversation: str | None) -> Question | None:
        """That of `ask` in the conversation, or with None in any."""
        among = self._folder_of(conversation).name if conversation else "*"
        if not (record := next(self._newest(f"{among}/asked"), None)):
            return None
        asked = Role(record["role"]) if "role" in record else Direct(record["principal"])
        return Question(Message.from_wire(record["message"]), asked, record["at"])

    def note_wait(self, conversation: str | None, *, given_up: bool) -> None:
        path = self._folder_of(conversation) / "given-up"
        if given_up:
            _write(path, {"conversation": conversation})
        else:
            path.unlink(missing_ok=True)

    def given_up(self) -> list[str | None]:
        """The conversations whose last wait was given up, the latest first."""
        return [record["conversation"] for record in self._newest("*/given-up")]

    def channel_mark(self, conversation: str | None) -> tuple[int, float] | None:
        """How far that conversation's chat has read, and the date of that."""
        record = _read(self._folder_of(conversation) / "read-to")
        return (record["mark"], record["at"]) if record else None

    def keep_channel_mark(self, conversation: str | None, mark: int, at: float) -> None:
        _write(self._folder_of(conversation) / "read-to", {"mark": mark, "at": at})

    def open(self) -> None:
        """Make its private folder, and forget the places that have long been quiet."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in self.folder.glob("*/"):
            with suppress(OSError):
                if folder.stat().st_mtime < time.time() - LIFE:
                    shutil.rmtree(folder)

    def _folder_of(self, place: Place) -> Path:
        return self.folder / label(f"#{place.name}" if isinstance(place, Channel) else place or "")

    def _newest(self, pattern: str) -> Iterator[dict[str, Any]]:
        dated = []
        for path in self.folder.glob(pattern):
            with suppress(OSError):
                dated.append((path.stat().st_mtime_ns, path))
        return filter(None, (_read(path) for _, path in sorted(dated, reverse=True)))


def _write(path: Path, record: dict[str, Any]) -> None:
    with suppress(OSError):
        write_whole(path, json.dumps(record))


def _read(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return None
