"""Where the app-server finds each scope's executor: a WebSocket on loopback, behind a token.

Codex greets an executor and looks about in it at every turn. We answer that much ourselves, so a
scope that only talks has no sandbox and no copy, and a sandbox can be stopped at any time.
"""

import json
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import anyio
from aiohttp import WSMsgType, web
from anyio.streams.memory import MemoryObjectReceiveStream

from connector_codex.app_server import Json
from connector_codex.system.tasks import background

_NOT_FOUND, _INVALID, _UNSUPPORTED, _FAILED = -32004, -32600, -32601, -32603
_REFUSAL_TIMEOUT = 5
_FORWARDED = ("fs/", "process/")
"""The methods that reach an executor.

They leave out `environmentConfig/`, through which a sender's file could give the model an MCP
server.
"""
_PROBED_PATHS = ("/.git", "/.agents/skills")
"""Codex looks for these at every turn. Saying that they are absent saves starting a sandbox."""
_WATCHES = ("fs/watch", "fs/unwatch")
"""These methods are refused, or Codex would start a sandbox only to wait for skills to appear."""


class ExecConnection:
    """One connection from Codex. If we close it, Codex fails what it had begun and reconnects."""

    def __init__(
        self, socket: web.WebSocketResponse, requests: MemoryObjectReceiveStream[tuple[str, Json]]
    ) -> None:
        self._socket = socket
        self.requests = requests

    async def send(self, text: str) -> None:
        with suppress(ConnectionError):
            await self._socket.send_str(text)

    async def pass_on(self, text: str, message: Json) -> None:
        """Send Codex an executor's answer or report. An executor may not ask it for anything."""
        is_report = "id" not in message and str(message.get("method")).startswith(_FORWARDED)
        if is_report or "method" not in message:
            await self.send(text)

    async def answer(self, request: Json, result: Json) -> None:
        await self.send(json.dumps({"id": request["id"], "result": result}))

    async def refuse(self, request: Json, reason: str, code: int = _FAILED) -> None:
        error = {"code": code, "message": reason}
        await self.send(json.dumps({"id": request["id"], "error": error}))


class ExecTarget(Protocol):
    """What a token leads to: a scope's sandbox."""

    @property
    def greeting(self) -> Json: ...

    async def serve(self, connection: ExecConnection) -> None:
        """Serve the requests that need a real executor. Returning closes the connection."""


class Bridge:
    url: str

    def __init__(self) -> None:
        self._targets: dict[str, ExecTarget] = {}
        self._connections: dict[anyio.CancelScope, str] = {}
        self._revoked: set[str] = set()
        """Revoked tokens whose session Codex will try to resume."""

    def admit(self, target: ExecTarget) -> str:
        """Return a new token, with which Codex can reach the target."""
        token = secrets.token_hex(32)
        self._targets[token] = target
        return token

    def revoke(self, token: str) -> None:
        """Close the token's connections, and with them any sandbox that they started."""
        self._targets.pop(token, None)
        for connection, its_token in self._connections.items():
            if its_token == token:
                connection.cancel()
                self._revoked.add(token)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"ws://127.0.0.1:{runner.addresses[0][1]}/"
            yield
        finally:
            for token in [*self._targets]:
                self.revoke(token)
            self._revoked.clear()
            with anyio.CancelScope(shield=True):
                await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in self._targets and token not in self._revoked:
            return web.Response(status=401)
        self._revoked.discard(token)
        socket = web.WebSocketResponse(max_msg_size=0, compress=False, timeout=0.1)
        try:
            await socket.prepare(request)
        except ConnectionError:  # Codex has died since it dialled.
            return web.Response()
        with anyio.CancelScope() as scope:
            self._connections[scope] = token
            try:
                if target := self._targets.get(token):
                    await _relay(socket, target)
                else:
                    await _refuse_resume(socket)
            finally:
                del self._connections[scope]
        return socket


async def _refuse_resume(socket: web.WebSocketResponse) -> None:
    """Tell Codex that its session is gone. After a 401 it would retry ten times a second."""
    with anyio.move_on_after(_REFUSAL_TIMEOUT), suppress(ConnectionError):
        if (frame := await socket.receive()).type is WSMsgType.TEXT:
            error = {"code": _INVALID, "message": "unknown session id"}
            await socket.send_json({"id": json.loads(frame.data).get("id"), "error": error})
            await socket.receive()


async def _relay(socket: web.WebSocketResponse, target: ExecTarget) -> None:
    """Answer or forward each request, until either side ends the connection."""
    sink, requests = anyio.create_memory_object_stream[tuple[str, Json]](math.inf)
    connection = ExecConnection(socket, requests)

    async def read() -> None:
        async for frame in socket:
            if frame.type is WSMsgType.TEXT:
                message = json.loads(frame.data)
                if not await _answer_ourselves(message, connection, target):
                    sink.send_nowait((frame.data, message))
        tasks.cancel_scope.cancel()

    with sink, requests:
        async with background() as tasks:
            tasks.start_soon(read)
            await target.serve(connection)


async def _answer_ourselves(message: Json, connection: ExecConnection, target: ExecTarget) -> bool:
    """Deal with a message that needs no executor. Return False if it needs one."""
    match message:
        case {"method": "initialize", "params": {"resumeSessionId": str(session)}}:
            await connection.refuse(message, f"unknown session id {session}", _INVALID)
        case {"method": "initialize"}:
            session = secrets.token_hex(16)
            await connection.answer(
                message, {"sessionId": session, "environmentInfo": target.greeting}
            )
        case {"method": "environment/info"}:
            await connection.answer(message, target.greeting)
        case {"method": "fs/getMetadata", "params": {"path": str(path)}} if path.endswith(
            _PROBED_PATHS
        ):
            await connection.refuse(message, "No such file or directory", _NOT_FOUND)
        case {"method": str(method)} if method.startswith(_FORWARDED) and not method.startswith(
            _WATCHES
        ):
            return False
        case {"method": _, "id": _}:
            await connection.refuse(message, "not supported", _UNSUPPORTED)
    return True
