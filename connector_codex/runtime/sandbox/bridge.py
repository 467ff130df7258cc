"""Where the app-server finds each scope's executor: a WebSocket on loopback, behind a token.

Codex greets an executor and looks about in it at every turn. We answer that much ourselves, so a
scope that only talks has no sandbox and no copy, and a sandbox can be stopped at any time.
"""

import json
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import anyio
from aiohttp import WSMsgType, web
from anyio.streams.memory import MemoryObjectReceiveStream

from connector_codex.app_server import Json
from connector_codex.system.tasks import background

_NOT_FOUND, _INVALID, _UNSUPPORTED, _FAILED = -32004, -32600, -32601, -32603
_PATIENCE = 5
_PASSED_ON = ("fs/", "process/")
"""Not `environmentConfig/`, through which a sender's file could give the model an MCP server."""
_LOOKED_FOR = ("/.git", "/.agents/skills")
_WATCHES = ("fs/watch", "fs/unwatch")
"""Codex would wait for the skills to appear, and start a sandbox just for that."""


class ExecConnection:
    """One connection from Codex. If we close it, Codex fails what it had begun, and calls again."""

    def __init__(
        self, socket: web.WebSocketResponse, requests: MemoryObjectReceiveStream[tuple[str, Json]]
    ) -> None:
        self._socket = socket
        self.requests = requests

    async def send(self, text: str) -> None:
        with suppress(ConnectionError):
            await self._socket.send_str(text)

    async def pass_on(self, text: str, message: Json) -> None:
        """An executor may answer and report. It may not ask the app-server for anything."""
        is_report = "id" not in message and str(message.get("method")).startswith(_PASSED_ON)
        if is_report or "method" not in message:
            await self.send(text)

    async def answer(self, request: Json, result: Json) -> None:
        await self.send(json.dumps({"id": request["id"], "result": result}))

    async def refuse(self, request: Json, reason: str, code: int = _FAILED) -> None:
        error = {"code": code, "message": reason}
        await self.send(json.dumps({"id": request["id"], "error": error}))


class Endpoint(Protocol):
    @property
    def greeting(self) -> Json: ...

    @property
    def attend(self) -> Callable[[ExecConnection], Awaitable[None]]:
        """Serve the requests that need a real executor. Returning closes the line."""


class Bridge:
    url: str

    def __init__(self) -> None:
        self._endpoints: dict[str, Endpoint] = {}
        self._lines: dict[anyio.CancelScope, str] = {}
        self._parting: set[str] = set()
        """Revoked tokens whose session Codex will try to resume."""

    def admit(self, endpoint: Endpoint) -> str:
        token = secrets.token_hex(32)
        self._endpoints[token] = endpoint
        return token

    def revoke(self, token: str) -> None:
        """Its lines close too, and with them any sandbox that they started."""
        self._endpoints.pop(token, None)
        for line, its_token in self._lines.items():
            if its_token == token:
                line.cancel()
                self._parting.add(token)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"ws://127.0.0.1:{runner.addresses[0][1]}/"
            yield
        finally:
            for token in [*self._endpoints]:
                self.revoke(token)
            self._parting.clear()
            with anyio.CancelScope(shield=True):
                await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in self._endpoints and token not in self._parting:
            return web.Response(status=401)
        self._parting.discard(token)
        socket = web.WebSocketResponse(max_msg_size=0, compress=False, timeout=0.1)
        try:
            await socket.prepare(request)
        except ConnectionError:  # Codex has died since it dialled.
            return web.Response()
        with anyio.CancelScope() as scope:
            self._lines[scope] = token
            try:
                if endpoint := self._endpoints.get(token):
                    await _converse(socket, endpoint)
                else:
                    await _dismiss(socket)
            finally:
                del self._lines[scope]
        return socket


async def _dismiss(socket: web.WebSocketResponse) -> None:
    """Codex believes this. After a 401 it would go on calling, ten times a second."""
    with anyio.move_on_after(_PATIENCE), suppress(ConnectionError):
        if (frame := await socket.receive()).type is WSMsgType.TEXT:
            error = {"code": _INVALID, "message": "unknown session id"}
            await socket.send_json({"id": json.loads(frame.data).get("id"), "error": error})
            await socket.receive()


async def _converse(socket: web.WebSocketResponse, endpoint: Endpoint) -> None:
    """Until either side ends it."""
    sink, requests = anyio.create_memory_object_stream[tuple[str, Json]](math.inf)
    line = ExecConnection(socket, requests)

    async def read() -> None:
        async for frame in socket:
            if frame.type is WSMsgType.TEXT:
                message = json.loads(frame.data)
                if not await _answer_ourselves(message, line, endpoint):
                    sink.send_nowait((frame.data, message))
        tasks.cancel_scope.cancel()

    with sink, requests:
        async with background() as tasks:
            tasks.start_soon(read)
            await endpoint.attend(line)


async def _answer_ourselves(message: Json, line: ExecConnection, endpoint: Endpoint) -> bool:
    match message:
        case {"method": "initialize", "params": {"resumeSessionId": str(session)}}:
            await line.refuse(message, f"unknown session id {session}", _INVALID)
        case {"method": "initialize"}:
            session = secrets.token_hex(16)
            await line.answer(message, {"sessionId": session, "environmentInfo": endpoint.greeting})
        case {"method": "environment/info"}:
            await line.answer(message, endpoint.greeting)
        case {"method": "fs/getMetadata", "params": {"path": str(path)}} if path.endswith(
            _LOOKED_FOR
        ):
            await line.refuse(message, "No such file or directory", _NOT_FOUND)
        case {"method": str(method)} if method.startswith(_PASSED_ON) and not method.startswith(
            _WATCHES
        ):
            return False
        case {"method": _, "id": _}:
            await line.refuse(message, "not supported", _UNSUPPORTED)
    return True
