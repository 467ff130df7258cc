"""What Codex takes for the listed servers: an endpoint on loopback, behind each thread's token.

Each thread has sessions of its own, so what a server remembers of one scope reaches no other.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
import structlog
from aiohttp import web
from anyio.abc import TaskGroup
from mcp import Client, ConnectionClosedError, MCPError
from pydantic import BaseModel, ValidationError

from connector_codex.app_server import Json
from connector_codex.runtime.config.secrets import hidden
from connector_codex.runtime.mcp.client import (
    McpSession,
    Offer,
    ResultTooLarge,
    ServerUnavailable,
    fetch_offer,
    only_reads,
)
from connector_codex.runtime.mcp.placement import Server
from connector_codex.runtime.mcp.transports import MAX_MESSAGE
from connector_codex.runtime.sandbox.sandbox import TurnHooks
from connector_codex.system.tasks import background

log = structlog.get_logger()

HOST = "127.0.0.1"
PROTOCOL = "2025-06-18"
OPENING_WAIT = 20
"""Seconds for which a thread's opening waits to learn of a server's tools."""
REFRESH_INTERVAL = 3600
"""Seconds for which a server's list of tools is taken to hold."""

_UNSUPPORTED, _FAILED = -32601, -32603


class CallRefused(Exception):
    """A call was not made, or its result is lost. The text is for the model."""


class Catalog:
    """What one server offers. Threads share this, so a thread that only talks starts no server."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.offer: Offer | None = None
        self._due = -math.inf
        self._refreshing: anyio.Event | None = None

    async def current(self, tasks: TaskGroup) -> Offer | None:
        if not self._refreshing and anyio.current_time() >= self._due:
            self._refreshing = anyio.Event()
            tasks.start_soon(self._refresh_or_log, self._refreshing)
        if self._refreshing and not self.offer:
            with anyio.move_on_after(OPENING_WAIT):
                await self._refreshing.wait()
        return self.offer

    async def refresh(self) -> None:
        self.offer = await fetch_offer(self.server)
        self._due = anyio.current_time() + REFRESH_INTERVAL
        log.info("mcp.ready", server=self.server.name, tools=len(self.offer.tools))

    async def _refresh_or_log(self, done: anyio.Event) -> None:
        began = anyio.current_time()
        try:
            await self.refresh()
        except ServerUnavailable as fault:
            log.warning("mcp.unavailable", server=self.server.name, cause=fault.cause)
            # So a server that hangs holds up few openings, and one that is back is soon seen.
            self._due = began + 10 * (anyio.current_time() - began)
        finally:
            self._refreshing = None
            done.set()


@dataclass
class _Caller:
    hooks: TurnHooks
    sessions: dict[str, McpSession]
    calls: dict[tuple[str, object], anyio.CancelScope] = field(default_factory=dict)


class McpProxy:
    _url: str
    _tasks: TaskGroup

    def __init__(self, servers: Sequence[Server]) -> None:
        self._catalogs = {server.name: Catalog(server) for server in servers}
        self._secrets = {each for server in servers for each in server.listing.secrets}
        self._callers: dict[str, _Caller] = {}

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        for catalog in self._catalogs.values():
            if catalog.server.listing.required and not catalog.offer:
                await catalog.refresh()
        app = web.Application(client_max_size=MAX_MESSAGE)
        app.router.add_post("/{server}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        async with background() as self._tasks:
            try:
                await web.TCPSite(runner, HOST, 0).start()
                self._url = f"http://{HOST}:{runner.addresses[0][1]}"
                for catalog in self._catalogs.values():
                    self._tasks.start_soon(catalog.current, self._tasks)
                yield
            finally:
                for token in [*self._callers]:
                    self.revoke(token)
                with anyio.CancelScope(shield=True):
                    await runner.cleanup()

    @staticmethod
    def bypassing_http_proxy(env: dict[str, str]) -> dict[str, str]:
        """Exempt loopback, or Codex would send its requests and tokens to the operator's proxy."""
        direct = ",".join(filter(None, [env.get("NO_PROXY") or env.get("no_proxy"), HOST]))
        return env | {"NO_PROXY": direct, "no_proxy": direct}

    def admit(self, token: str, hooks: TurnHooks) -> Json:
        """Accept a token, and return the `mcp_servers` setting of the thread that is to bear it."""
        sessions = {name: McpSession(c.server, self._tasks) for name, c in self._catalogs.items()}
        self._callers[token] = _Caller(hooks, sessions)
        return {
            name: {
                "url": f"{self._url}/{name}",
                "http_headers": {"Authorization": f"Bearer {token}"},
                "required": True,  # Or the first turn would not wait for the tools.
                "startup_timeout_sec": 2 * OPENING_WAIT,
                # The proxy sees to approvals and time limits itself.
                "default_tools_approval_mode": "approve",
                "tool_timeout_sec": 48 * 3600,
            }
            for name in sessions
        }

    def revoke(self, token: str) -> None:
        if caller := self._callers.pop(token, None):
            for call in caller.calls.values():
                call.cancel()
            for session in caller.sessions.values():
                session.close()

    async def _handle(self, request: web.Request) -> web.Response:
        caller = self._callers.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        catalog = self._catalogs.get(name := request.match_info["server"])
        if not (caller and catalog):
            return web.Response(status=403)
        message = await request.json()
        method, params = message.get("method"), message.get("params") or {}
        if "id" not in message:
            if method == "notifications/cancelled":
                caller.calls.get((name, params.get("requestId")), anyio.CancelScope()).cancel()
            return web.Response(status=202)
        answer: Json = {"error": {"code": _FAILED, "message": "The call was cancelled."}}
        with anyio.CancelScope() as caller.calls[name, message["id"]]:
            try:
                answer = {"result": await self._answer(caller, catalog, method, params)}
            except CallRefused as refusal:
                answer = {"error": {"code": _FAILED, "message": str(refusal)}}
            except MCPError as error:
                answer = {"error": {"code": error.code, "message": error.message}}
            finally:
                del caller.calls[name, message["id"]]
        body = {"jsonrpc": "2.0", "id": message["id"], **_without(self._secrets, answer)}
        return web.json_response(body)

    async def _answer(self, caller: _Caller, catalog: Catalog, method: str, params: Json) -> Json:
        name, listing = catalog.server.name, catalog.server.listing
        if method == "initialize" and not await catalog.current(self._tasks):
            caller.hooks.tell(f"The tools of {name} are unavailable. The operator's log says why.")
        offer = catalog.offer or Offer({}, None, has_resources=False)
        tools = {key: tool for key, tool in offer.tools.items() if listing.offers(key)}
        session, cursor = caller.sessions[name], params.get("cursor")
        match method:
            case "initialize":
                return {
                    "protocolVersion": PROTOCOL,
                    "capabilities": {"tools": {}, "resources": {}},
                    "serverInfo": {"name": name, "version": "1"},
                    "instructions": offer.instructions,
                }
            case "ping":
                return {}
            case "tools/list":
                return {"tools": [*map(_plain, tools.values())]}
            case "tools/call" if tool := tools.get(params.get("name", "")):
                arguments = params.get("arguments") or {}
                if listing.needs_approval(tool.name, only_reads=only_reads(tool)):
                    await _get_approval(caller.hooks, name, tool.name, arguments)
                log.info("mcp.call", server=name, tool=tool.name)
                return await _relay(name, session, lambda c: c.call_tool(tool.name, arguments))
            case "resources/list" | "resources/templates/list" if not offer.has_resources:
                return {"resources": [], "resourceTemplates": []}
            case "resources/list":
                return await _relay(name, session, lambda c: c.list_resources(cursor=cursor))
            case "resources/templates/list":
                return await _relay(
                    name, session, lambda c: c.list_resource_templates(cursor=cursor)
                )
            case "resources/read" if offer.has_resources:
                return await _relay(name, session, lambda c: c.read_resource(params["uri"]))
        raise MCPError(_UNSUPPORTED, f"{name} does not offer that.")


async def _get_approval(hooks: TurnHooks, server: str, tool: str, arguments: Json) -> None:
    if not await hooks.may_use(server, tool, arguments):
        raise CallRefused("The operator has not approved this call. It was not made.")


async def _relay(
    name: str, session: McpSession, request: Callable[[Client], Awaitable[BaseModel]]
) -> Json:
    try:
        return _plain(await session.call(request))
    except ServerUnavailable as fault:
        log.warning("mcp.unavailable", server=name, cause=fault.cause)
        raise CallRefused(f"{name} is unavailable. The call was not made.") from None
    except (ConnectionClosedError, TimeoutError, ValidationError) as error:
        log.warning("mcp.call_failed", server=name, cause=type(error).__name__)
        what = "took too long" if isinstance(error, TimeoutError) else "broke down"
        raise CallRefused(f"{name} {what}. The call may or may not have had its effect.") from None
    except ResultTooLarge:
        limit = MAX_MESSAGE >> 20
        raise CallRefused(
            f"The call was made, but its result, or that of one beside it, is over {limit} MB."
        ) from None


def _plain(model: BaseModel) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _without(secrets: set[str], value: Any) -> Any:
    """Hide secrets in a JSON value. A server may quote its key, and the model can pass it on."""
    match value:
        case str():
            return hidden(value, secrets)
        case list():
            return [_without(secrets, each) for each in value]
        case dict():
            return {hidden(key, secrets): _without(secrets, each) for key, each in value.items()}
    return value
