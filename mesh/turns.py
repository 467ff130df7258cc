"""The turns that an agent's owner has queued, and how far each has got."""

import base64
import secrets
from collections import deque
from dataclasses import dataclass, field

from mesh.contract import CommandRefused, TurnImage
from mesh.jetstream import Json
from mesh.tasks import Signal

MAX_QUEUED = 8
REMEMBERED = 32
MAX_MESSAGE = 2048


def _new_id() -> str:
    return base64.b32encode(secrets.token_bytes(20)).decode().lower()[:26]


@dataclass(frozen=True)
class Turn:
    """The owner's own words. The answer goes on the event plane."""

    text: str
    images: tuple[TurnImage, ...]
    caller: str
    """The caller's principal, as the subject proves it."""
    caller_name: str
    """The name that the caller claims."""
    id: str = field(default_factory=_new_id)


class Turns:
    """Take each with `async for`, and say at once whether it has `started` or is `refused`."""

    def __init__(self) -> None:
        self._queued: dict[str, Turn] = {}
        self._states: dict[str, Json] = {}
        self._ended: deque[str] = deque()
        self._added = Signal()

    def __aiter__(self) -> "Turns":
        return self

    async def __anext__(self) -> Turn:
        await self._added.until(lambda: self._queued)
        turn = self._queued.pop(next(iter(self._queued)))
        self._states[turn.id] = {"kind": "taken"}
        return turn

    def started(self, turn: Turn) -> None:
        """Mark a turn as started.

        Do so before its run, or an editor will not know that for its own.
        """
        self._end(turn.id, kind="started")

    def refused(self, turn: Turn, reason: str, code: str = "failed-precondition") -> None:
        self._end(turn.id, kind="refused", code=code, message=reason[:MAX_MESSAGE])

    def add(self, turn: Turn) -> str:
        if len(self._queued) >= MAX_QUEUED:
            raise CommandRefused("resource-exhausted", f"{MAX_QUEUED} turns are waiting already.")
        self._queued[turn.id], self._states[turn.id] = turn, {"kind": "queued"}
        self._added.fire()
        return turn.id

    def state(self, id: str) -> Json:
        if id not in self._states:
            raise CommandRefused("not-found", "This agent knows no turn by that id.")
        return self._states[id]

    def cancel(self, id: str) -> Json:
        if id in self._queued:
            self._end(id, kind="cancelled")
        if (state := self.state(id))["kind"] != "cancelled":
            detail = {"kind": "ai.cotal.agent.command-state", "state": state}
            raise CommandRefused(
                "conflict", "That turn has left the queue. Use `interrupt`.", detail
            )
        return state

    def refuse_all(self, reason: str) -> int:
        turns = list(self._queued.values())
        for turn in turns:
            self.refused(turn, reason, "unavailable")
        return len(turns)

    def _end(self, id: str, **state: str) -> None:
        if self._states.get(id, {}).get("kind") in ("queued", "taken"):
            self._queued.pop(id, None)
            self._states[id] = state
            self._ended.append(id)
            if len(self._ended) > REMEMBERED:
                del self._states[self._ended.popleft()]
