"""The messages that a person has sent and received on one mesh, saved between runs.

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

from connector_codex.client.questions import SentQuestion
from connector_codex.folders import label
from connector_codex.state import write_whole
from mesh import Channel, Delivery, Direct, Message, Role

MAX_MESSAGES = 100
"""The number of messages that are saved for each channel or conversation."""
MAX_IDLE = 90 * 24 * 3600
"""Seconds for which a place is remembered after its last message."""

Place = Channel | str | None
"""A channel, or a conversation by its name."""


@dataclass(frozen=True)
class ChatHistory:
    folder: Path

    @property
    def typed_lines(self) -> Path:
        return self.folder / "typed"

    def save(self, place: Place, delivery: Delivery) -> None:
        folder, message = self._folder_of(place), delivery.message
        name = label("", delivery.sender, message.id or str(message.ts))
        if not any(folder.glob(f"*-{name}.json")):  # Each copy of a post has its own date.
            record = {"message": message.to_wire(), "by": delivery.sender, "at": delivery.sent_at}
            _write(folder / f"{delivery.sent_at:018.6f}-{name}.json", record)
            for old in sorted(folder.glob("*.json"))[:-MAX_MESSAGES]:
                old.unlink(missing_ok=True)

    def knows(self, place: Place) -> bool:
        return self._folder_of(place).exists()

    def find(self, sender: str, message_id: str) -> Message | None:
        """Return this message, from whichever channel or conversation has it."""
        record = next(self._newest(f"*/*-{label('', sender, message_id)}.json"), None)
        return Message.from_wire(record["message"]) if record else None

    def messages(self, place: Place) -> Iterator[Delivery]:
        """Yield the saved messages of a channel or conversation, the oldest first."""
        for record in filter(None, map(_read, sorted(self._folder_of(place).glob("*.json")))):
            message = Message.from_wire(record["message"])
            yield Delivery(message, record["by"], message.address, "history", sent_at=record["at"])

    def save_question(self, conversation: str | None, question: SentQuestion) -> None:
        asked = question.asked
        whom = {"role": asked.name} if isinstance(asked, Role) else {"principal": asked.principal}
        record = {"message": question.message.to_wire(), "at": question.asked_at, **whom}
        _write(self._folder_of(conversation) / "asked", record)

    def last_question(self, conversation: str | None) -> SentQuestion | None:
        """Return what `ask` last sent in the conversation or, given None, in any conversation."""
        among = self._folder_of(conversation).name if conversation else "*"
        if not (record := next(self._newest(f"{among}/asked"), None)):
            return None
        asked = Role(record["role"]) if "role" in record else Direct(record["principal"])
        return SentQuestion(Message.from_wire(record["message"]), asked, record["at"])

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
        """Return how far that conversation's chat has read the channels, and when."""
        record = _read(self._folder_of(conversation) / "read-to")
        return (record["mark"], record["at"]) if record else None

    def save_channel_mark(self, conversation: str | None, mark: int, at: float) -> None:
        _write(self._folder_of(conversation) / "read-to", {"mark": mark, "at": at})

    def open(self) -> None:
        """Make the private folder, and delete the history of places that have long been idle."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in self.folder.glob("*/"):
            with suppress(OSError):
                if folder.stat().st_mtime < time.time() - MAX_IDLE:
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
