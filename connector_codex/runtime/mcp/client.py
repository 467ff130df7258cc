"""Talking to a listed server, through the official SDK."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TextIO, TypeVar

import anyio
import httpx2
import structlog
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Tool
from pydantic import ValidationError

from connector_codex.errors import SetupError, first_of
from connector_codex.runtime.config.secrets import hidden
from connector_codex.runtime.mcp.placement import Server
from connector_codex.system.processes import Invocation
from connector_codex.system.tasks import background

log = structlog.get_logger()
for _name in ("mcp", "client"):  # The SDK's own log quotes messages, and so what senders wrote.
    logging.getLogger(_name).addHandler(logging.NullHandler())

T = TypeVar("T")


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

    async def call(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Make a request once at most, since one that was cut off may have had its effect."""
        async with self._lock:
            if not (self._client and await self._is_alive(self._client)):
                self.close()
                self._life = anyio.CancelScope()
                await self._tasks.start(self._stay_connected, self._life)
            assert self._client
            with anyio.fail_after(self._server.listing.tool_timeout_sec):
                return await request(self._client)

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
        server, complaint, started = self._server, bytearray(), False
        life.deadline = anyio.current_time() + server.listing.startup_timeout_sec
        cause = f"no answer in {server.listing.startup_timeout_sec:g} s (startup_timeout_sec)"
        try:
            with life:
                async with _connect(server, complaint) as self._client:
                    life.deadline, started = float("inf"), True
                    task_status.started()
                    await anyio.sleep_forever()
        except Exception as error:  # Pipes, HTTP and the handshake each have their own.
            cause = str(first_of(error)) or type(first_of(error)).__name__
        if not started:
            said = complaint.decode(errors="replace").strip().splitlines()[-1:]
            raise ServerUnavailable(server, "does not start", cause, *said)


@asynccontextmanager
async def _connect(server: Server, complaint: bytearray) -> AsyncIterator[Client]:
    listing = server.listing
    async with AsyncExitStack() as stack:
        if command := server.command:
            if not listing.cwd:
                command.cwd.mkdir(mode=0o700, parents=True, exist_ok=True)
            errlog = await stack.enter_async_context(_pipe_into(complaint))
            transport = stdio_client(_parameters(command), errlog)
        else:
            if (name := listing.bearer_token_env_var) and not os.environ.get(name, "").strip():
                raise LookupError(f"{name} is not set")
            hooks = {"response": [_check_admitted]}
            http = httpx2.AsyncClient(headers=listing.headers, timeout=None, event_hooks=hooks)
            transport = streamable_http_client(
                str(listing.url),
                http_client=await stack.enter_async_context(http),
                keep_open_on_network_error=True,
            )
        # Results are the server's own business, and a cached list would hide its death.
        client = Client(transport, cache=None, validate_tool_results=False)
        yield await stack.enter_async_context(client)


async def _check_admitted(response: httpx2.Response) -> None:
    """The SDK would say only that the server returned an error."""
    if response.status_code in (401, 403) and response.request.method == "POST":
        cause = f"it refuses the credentials (HTTP {response.status_code})"
        raise httpx2.RequestError(cause, request=response.request)


def _parameters(command: Invocation) -> StdioServerParameters:
    program, *arguments = map(str, command.argv)
    return StdioServerParameters(
        command=program, args=arguments, env=dict(command.env), cwd=command.cwd
    )


@asynccontextmanager
async def _pipe_into(tail: bytearray) -> AsyncIterator[TextIO]:
    """Give a file to write to, of which only the end is kept, in `tail`."""
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)

    def read() -> None:
        with suppress(BlockingIOError):
            tail[:] = (tail + os.read(ours, 2**16))[-500:]

    async def follow() -> None:
        while True:
            await anyio.wait_readable(ours)
            read()

    try:
        async with background() as tasks:
            tasks.start_soon(follow)
            with os.fdopen(theirs, "w", closefd=False) as file:
                yield file
    finally:
        read()
        os.close(ours)
        os.close(theirs)
