"""Talking to a listed server, through the official SDK."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import anyio
import structlog
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, MCPError
from mcp.client import MCPMessage, SendNext
from mcp.types import Tool
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from connector_codex.app_server import Json
from connector_codex.errors import SetupError, first_of
from connector_codex.runtime.config.secrets import hidden
from connector_codex.runtime.mcp.placement import Server
from connector_codex.runtime.mcp.transports import Trouble, by_http, by_pipes
from connector_codex.system.tasks import background

log = structlog.get_logger()
for _name in ("mcp", "client"):  # The SDK's own log quotes messages, and so what senders wrote.
    logging.getLogger(_name).addHandler(logging.NullHandler())

T = TypeVar("T")

_STRICTEST_PROTOCOL = "2025-11-25"


class ResultTooLarge(Exception):
    """A request was made, and its answer was given up for its size."""


class ServerUnavailable(SetupError):
    """A server does not start or answer. The text is for the operator alone."""

    def __init__(self, server: Server, fault: str, *causes: str) -> None:
        super().__init__(
            hidden(": ".join([f"{server.name} {fault}", *causes]), server.listing.secrets),
            f"Check [mcp_servers.{server.name}] in the config file.",
        )


@dataclass(frozen=True)
class Offer:
    """What a server says that it has."""

    tools: dict[str, Tool]
    """All the server's tools, even those that the listing leaves out."""
    instructions: str | None
    has_resources: bool


def only_reads(tool: Tool) -> bool:
    """Whether the server claims that the tool changes nothing."""
    return bool(tool.annotations and tool.annotations.read_only_hint)


async def fetch_offer(server: Server) -> Offer:
    """Ask a server what it has, in a new session that no sender has touched."""
    try:
        async with background() as tasks:
            return await McpSession(server, tasks).call(_offer)
    except TimeoutError:
        cause = f"no answer in {server.listing.tool_timeout_sec:g} s (tool_timeout_sec)"
    except ValidationError:
        cause = "its answer is not a list of tools"
    except ResultTooLarge:
        cause = "the list is too large"
    except MCPError as error:
        cause = error.message
    raise ServerUnavailable(server, "does not list its tools", cause)


async def _offer(client: Client) -> Offer:
    tools: list[Tool] = []
    more, cursor = client.server_capabilities.tools is not None, None
    while more:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        more = bool(cursor := page.next_cursor)
    has_resources = client.server_capabilities.resources is not None
    return Offer({tool.name: tool for tool in tools}, client.instructions, has_resources)


class McpSession:
    """A session with one server. It opens at the first call, and again if the server has gone."""

    def __init__(self, server: Server, tasks: TaskGroup) -> None:
        self._server = server
        self._tasks = tasks
        self._lock = anyio.Lock()
        self._client: Client | None = None
        self._life = anyio.CancelScope()
        self._trouble = Trouble()
        self._calls = 0
        """The calls under way. Codex makes those that only read side by side."""

    async def call(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Make a request once at most, since one that was cut off may have had its effect."""
        client = await self._working_client()
        trouble = self._trouble
        self._calls += 1
        try:
            with anyio.fail_after(self._server.listing.tool_timeout_sec):
                return await request(client)
        except MCPError:
            if not trouble.overflowed:
                raise
            if client is self._client:
                self.close()
            raise ResultTooLarge from None
        finally:
            self._calls -= 1

    async def _working_client(self) -> Client:
        async with self._lock:
            # A server that is busy with another call may not answer a test, and must not be ended.
            if not (self._client and (self._calls or await self._is_alive(self._client))):
                self.close()
                self._life, self._trouble = anyio.CancelScope(), Trouble()
                await self._tasks.start(self._stay_connected, self._life)
            assert self._client
            return self._client

    def close(self) -> None:
        self._client = None
        self._life.cancel()

    async def _is_alive(self, client: Client) -> bool:
        """Try the server. Nothing else tells of one that has died or hung since the last call."""
        has_tools = client.server_capabilities.tools is not None
        with anyio.move_on_after(self._server.listing.startup_timeout_sec), suppress(MCPError):
            await (client.list_tools() if has_tools else client.list_resources())
            return True
        log.warning("mcp.restarting", server=self._server.name)
        return False

    async def _stay_connected(
        self, life: anyio.CancelScope, *, task_status: TaskStatus[None]
    ) -> None:
        server, trouble, started = self._server, self._trouble, False
        life.deadline = anyio.current_time() + server.listing.startup_timeout_sec
        cause = f"no answer in {server.listing.startup_timeout_sec:g} s (startup_timeout_sec)"
        try:
            with life:
                async with _client(server, trouble) as self._client:
                    life.deadline, started = float("inf"), True
                    task_status.started()
                    await anyio.sleep_forever()
        except Exception as error:  # Pipes, HTTP and the handshake each have their own.
            cause = str(first_of(error)) or type(first_of(error)).__name__
        if not started:
            said = trouble.stderr.decode(errors="replace").strip().splitlines()[-1:]
            raise ServerUnavailable(server, "does not start", cause, *said)


def _client(server: Server, trouble: Trouble) -> Client:
    if command := server.command:
        if not server.listing.cwd:
            command.cwd.mkdir(mode=0o700, parents=True, exist_ok=True)
        transport = by_pipes(command, trouble)
    else:
        transport = by_http(server.listing, trouble)
    middleware = [partial(_accept_loose_schemas, server.name)]
    # Results are the server's own business, and a cached list would hide its death.
    return Client(transport, cache=None, validate_tool_results=False, middleware=middleware)


async def _accept_loose_schemas(server: str, message: MCPMessage, send: SendNext) -> Json:
    """Mend a list of tools before the SDK checks it, since it refuses all for the flaw of one."""
    result = await send(message)
    if message.method != "tools/list" or not isinstance(tools := result.get("tools"), list):
        return result
    usable = []
    for tool in tools:
        if _is_valid(tool) or _is_valid(tool := _tightened(tool)):
            usable.append(tool)
        else:
            _log_left_out(server, str(tool.get("name")))
    return result | {"tools": usable}


def _is_valid(tool: object) -> bool:
    try:
        validate_server_result("tools/list", _STRICTEST_PROTOCOL, {"tools": [tool]})
    except ValidationError:
        return False
    return True


def _tightened(tool: object) -> Json:
    """Spell out what Codex assumes of a loose schema, and drop what a call does not need."""
    if not isinstance(tool, dict):
        return {}
    given = tool.get("inputSchema")
    schema = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if isinstance(properties := schema.pop("properties", None), dict):
        schema["properties"] = {k: v if isinstance(v, dict) else {} for k, v in properties.items()}
    if not isinstance(schema.get("required"), list):
        schema.pop("required", None)
    kept = {key: tool[key] for key in ("name", "description", "annotations") if key in tool}
    return kept | {"inputSchema": schema | {"type": "object"}}


@cache
def _log_left_out(server: str, tool: str) -> None:
    log.warning("mcp.tool_left_out", server=server, tool=tool, cause="its listing is malformed")
