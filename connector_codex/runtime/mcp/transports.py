"""The two ways to reach a server: a program's pipes, and HTTP. Neither reads without bound.

The SDK's own transport for a program reads a message of any size into memory, and leaves the
program running if the peer is killed.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import anyio
import httpx2
from anyio.abc import ByteReceiveStream, ByteSendStream, ObjectReceiveStream, ObjectSendStream
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp.client._transport import TransportStreams
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from connector_codex.runtime.mcp.listing import Listing
from connector_codex.system.processes import Invocation, keep_tail, spawn
from connector_codex.system.tasks import background

MAX_MESSAGE = 16 * 2**20
EXIT_WAIT = 2
"""Seconds that a program has to leave by itself, once its input is closed."""


@dataclass
class Trouble:
    """What a transport knows of a failure. The SDK reports only that the connection is gone."""

    stderr: bytearray = field(default_factory=bytearray)
    """The end of what the program has complained of."""
    overflowed: bool = False
    """Whether a message was given up for passing `MAX_MESSAGE`."""


@asynccontextmanager
async def by_pipes(command: Invocation, trouble: Trouble) -> AsyncIterator[TransportStreams]:
    heard, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, to_say = anyio.create_memory_object_stream[SessionMessage]()
    with heard, incoming, outgoing, to_say:
        async with spawn(command) as process, background() as tasks:
            assert process.stdin and process.stdout and process.stderr  # noqa: PT018
            tasks.start_soon(keep_tail, process.stderr, trouble.stderr)
            tasks.start_soon(_read, process.stdout, heard, trouble)
            tasks.start_soon(_write, to_say, process.stdin)
            try:
                yield incoming, outgoing
            finally:
                with anyio.move_on_after(EXIT_WAIT, shield=True):
                    await process.stdin.aclose()
                    await process.wait()


async def _read(
    stdout: ByteReceiveStream, heard: ObjectSendStream[SessionMessage], trouble: Trouble
) -> None:
    lines = BufferedByteReceiveStream(stdout)
    async with heard:
        try:
            while True:
                line = await lines.receive_until(b"\n", MAX_MESSAGE)
                with suppress(ValueError):  # Many servers print other things there too.
                    text = line.decode(errors="replace")
                    message = jsonrpc_message_adapter.validate_json(text, by_name=False)
                    await heard.send(SessionMessage(message))
        except anyio.DelimiterNotFound:
            trouble.overflowed = True
        except (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError):
            pass


async def _write(to_say: ObjectReceiveStream[SessionMessage], stdin: ByteSendStream) -> None:
    async for each in to_say:
        line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError):
            await stdin.send(f"{line}\n".encode())  # The reader reports a program that has gone.


@asynccontextmanager
async def by_http(listing: Listing, trouble: Trouble) -> AsyncIterator[TransportStreams]:
    async def check(response: httpx2.Response) -> None:
        if response.request.method != "POST":
            return
        if response.status_code in (401, 403):  # The SDK would say only that there was an error.
            cause = f"it refuses the credentials (HTTP {response.status_code})"
            raise httpx2.RequestError(cause, request=response.request)
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _BoundedBody(response.stream, trouble)

    if (name := listing.bearer_token_env_var) and not os.environ.get(name, "").strip():
        raise LookupError(f"{name} is not set")
    authorities = httpx2.create_ssl_context()
    if more := os.environ.get("CODEX_CA_CERTIFICATE"):
        authorities.load_verify_locations(more)
    http = httpx2.AsyncClient(
        # A compressed body would pass the limit unseen.
        headers={"Accept-Encoding": "identity", **listing.headers},
        verify=authorities,
        timeout=None,
        event_hooks={"response": [check]},
    )
    transport = streamable_http_client(
        str(listing.url),
        http_client=http,
        keep_open_on_network_error=True,
        max_sse_event_size=2 * MAX_MESSAGE,  # An answer meets our own limit first.
    )
    async with http, transport as streams:
        yield streams


class _BoundedBody(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream, trouble: Trouble) -> None:
        self._body = body
        self._trouble = trouble

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            if (size := size + len(chunk)) > MAX_MESSAGE:
                self._trouble.overflowed = True
                raise httpx2.StreamError("the message is too large")
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()
