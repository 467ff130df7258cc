"""JSON-RPC as Codex speaks it: one object a line, with requests going both ways.

One task reads, and only routes, so events keep their order. A call ends in a result, in `Refused`,
or in `Gone`. There is no time-out that leaves Codex running: it might still act on the call, so a
Codex that does not answer is killed.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from uuid import uuid4

import anyio
import structlog

from connector_codex.app_server.errors import Gone, Refused, RolloutGone
from connector_codex.app_server.events import Json
from connector_codex.app_server.images import Picture
from connector_codex.app_server.process import CodexProcess

log = structlog.get_logger()

CALL_TIMEOUT = 60.0
"""Seconds for an answer. No call waits for a model, and the slowest take under a second."""

MAX_IN_FLIGHT = 24
"""With a few hundred calls outstanding, Codex refuses some and never answers others."""

METHOD_NOT_FOUND = -32601

_PLACEHOLDER = uuid4().hex
"""This marks an image's place in a line. It never leaves the process, so no text can hold it."""
_SURROGATE = re.compile("[\ud800-\udfff]")
_CANNOT_CONTINUE = re.compile(
    "no rollout found|missing source rollout|thread not loaded|invalid (session|thread) id"
    "|failed to read session metadata"
    "|^This chat uses model provider|Cannot change this thread's model provider"
)
"""Nearly every error has the same code, so only the text tells these from the rest."""


@dataclass
class _Call:
    done: anyio.Event = field(default_factory=anyio.Event)
    response: Json | None = None


class Responder:
    """The means to answer one request from Codex, once."""

    def __init__(self, send: Callable[[Json], None], request_id: int | str) -> None:
        self._send = send
        self._id = request_id
        self._answered = False

    def result(self, result: Json) -> None:
        self._answer({"result": result})

    def unsupported(self) -> None:
        self._answer({"error": {"code": METHOD_NOT_FOUND, "message": "not supported"}})

    def _answer(self, body: Json) -> None:
        if not self._answered:
            self._answered = True
            self._send({"id": self._id, **body})


class RpcConnection:
    def __init__(self, child: CodexProcess) -> None:
        self.child = child
        self.closed = anyio.Event()
        self._cause = "Codex exited"
        self._ids = count(1)
        self._calls: dict[int, _Call] = {}
        self._slots = anyio.Semaphore(MAX_IN_FLIGHT, fast_acquire=True)

    async def call(self, method: str, params: Json | None, *, timeout: float | None = None) -> Json:
        async with self._slots:
            response = await self._exchange(method, params, timeout or CALL_TIMEOUT)
        match response:
            case {"result": dict(result)}:
                return result
            case {"error": {"code": int(code), "message": str(message)}}:
                kind = RolloutGone if _CANNOT_CONTINUE.search(message) else Refused
                raise kind(code, message)
        raise Gone(self._cause)

    def send(self, message: Json) -> None:
        self.child.send(_encode(message))

    async def read(
        self,
        on_notification: Callable[[str, Json], None],
        on_request: Callable[[str, Json, Responder], None],
    ) -> None:
        """Route what Codex sends, in order and without ever waiting, until it is gone."""
        try:
            async for line in self.child.lines():
                # Codex's request ids overlap ours, so `method` tells the kinds apart.
                match message := _decode(line):
                    case {"method": str(method), "id": request_id}:
                        responder = Responder(self.send, request_id)
                        on_request(method, message.get("params") or {}, responder)
                    case {"method": str(method)}:
                        on_notification(method, message.get("params") or {})
                    case {"id": int(call_id)} if call := self._calls.get(call_id):
                        call.response = message
                        call.done.set()
        finally:
            self._close()

    async def _exchange(self, method: str, params: Json | None, timeout: float) -> Json | None:
        if self.closed.is_set():
            return None
        call_id = next(self._ids)
        call = self._calls[call_id] = _Call()
        try:
            self.send({"id": call_id, "method": method, "params": params})
            with anyio.move_on_after(timeout):
                await call.done.wait()
        finally:
            del self._calls[call_id]
        if not call.done.is_set():
            # It might yet act on the call. Only its death makes the outcome something we can read.
            log.error("codex.hung", method=method, seconds=timeout)
            self._cause = f"Codex did not answer {method} within {timeout:g} s"
            self.child.kill()
            self._close()
        return call.response

    def _close(self) -> None:
        self.closed.set()
        for call in self._calls.values():
            call.done.set()


def _encode(message: Json) -> Iterable[bytes]:
    """Write a line in chunks. Each `Picture` is read, as a data URL, only when it is reached."""
    pictures: list[Picture] = []

    def placeholder_for(picture: Picture) -> str:
        pictures.append(picture)
        return _PLACEHOLDER

    text = json.dumps(message, ensure_ascii=False, separators=(",", ":"), default=placeholder_for)
    # Codex cannot parse a line with a lone surrogate, and drops it without a word.
    first, *rest = _SURROGATE.sub("\ufffd", f"{text}\n").encode().split(_PLACEHOLDER.encode())
    filled = (chain(each.data_url(), [after]) for each, after in zip(pictures, rest, strict=True))
    return chain([first], *filled)


def _decode(line: bytes) -> Json:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        message = None
    if isinstance(message, dict):
        return message
    log.warning("codex.unreadable_line", size=len(line))
    return {}
