"""A run of an agent's as AG-UI events, in the subset that Cotal's event plane allows."""

import uuid
from collections.abc import Callable, Iterable
from typing import Literal

from mesh.jetstream import Json
from mesh.wire import now_ms

TurnSource = Literal["human", "sdk", "channel", "notification", "auto-continuation"]
Ending = Literal["success", "interrupt", "error", "unstated"]

MAX_NAME = 128


class Run:
    """One run of an agent's, from `EventPlane.start`. Its ids are random, and no method waits.

    There is no way to give a prompt, or a call's arguments or output: the plane forbids them.
    """

    def __init__(
        self, thread: str, source: TurnSource, emit: Callable[["Run", Json], None]
    ) -> None:
        self.thread = thread
        self.id = _new_id()
        self.is_open = True
        self._emit = emit
        self._add("RUN_STARTED", threadId=thread, runId=self.id, cotal={"turnSource": source})

    def say(self, text: str) -> None:
        """Add one whole message."""
        if text:
            id = _new_id()
            self._add("TEXT_MESSAGE_START", messageId=id, role="assistant")
            self._add("TEXT_MESSAGE_CONTENT", messageId=id, delta=text)
            self._add("TEXT_MESSAGE_END", messageId=id)

    def call(self, tool: str) -> str:
        """Report that a tool call has begun, and return its id for `result`."""
        id = _new_id()
        self._add("TOOL_CALL_START", toolCallId=id, toolCallName=tool[:MAX_NAME])
        self._add("TOOL_CALL_END", toolCallId=id)
        return id

    def result(self, call: str, *, failed: bool = False) -> None:
        self._add("CUSTOM", name="cotal.toolResult", value={"toolCallId": call, "isError": failed})

    def end(self, ending: Ending = "success") -> None:
        """End the run. Whatever is added afterwards is left out."""
        ids = {"threadId": self.thread, "runId": self.id}
        match ending:
            case "success":
                self._add("RUN_FINISHED", **ids, outcome={"type": ending})
            case "interrupt":
                why = [{"id": self.id, "reason": "interrupted"}]
                self._add("RUN_FINISHED", **ids, outcome={"type": ending, "interrupts": why})
            case "unstated":
                self._add("RUN_FINISHED", **ids)
            case "error":
                self._add("RUN_ERROR", message="run failed")
        self.is_open = False

    def _add(self, type: str, **fields: object) -> None:
        if self.is_open:
            self._emit(self, _event(type, **fields))


def owed_after(events: Iterable[Json], owed: list[Json]) -> list[Json]:
    """The events that would close all that is open, given those that were owed before these."""
    for event in events:
        match event:
            case {"type": "RUN_STARTED"}:
                owed = [_event("RUN_ERROR", message="run failed")]
            case {"type": "TEXT_MESSAGE_START", "messageId": id}:
                owed = [_event("TEXT_MESSAGE_END", messageId=id), *owed]
            case {"type": "TOOL_CALL_START", "toolCallId": id}:
                owed = [_event("TOOL_CALL_END", toolCallId=id), *owed]
            case {"type": "TEXT_MESSAGE_END" | "TOOL_CALL_END" | "RUN_FINISHED" | "RUN_ERROR"}:
                owed = owed[1:]
    return owed


def _event(type: str, **fields: object) -> Json:
    return {"type": type, "timestamp": now_ms(), **fields}


def _new_id() -> str:
    return uuid.uuid4().hex
