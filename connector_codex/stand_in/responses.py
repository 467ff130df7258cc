"""The serving end of the Responses API, as far as Codex needs it to take us for a model."""

import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

Item = dict[str, Any]

MAX_REQUEST_BYTES = 256 * 2**20
"""The largest request. It is large, since each carries the thread's whole history."""


@asynccontextmanager
async def serve(
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]],
) -> AsyncIterator[str]:
    """Listen on a free loopback port, and yield the provider's base URL."""
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.router.add_post("/v1/responses", handler)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


def response(*items: Item, usage: Item | None = None) -> web.Response:
    events: list[Item] = [{"type": "response.output_item.done", "item": item} for item in items]
    events.append({"type": "response.completed", "response": {"id": new_id(), "usage": usage}})
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=body, content_type="text/event-stream")


def message(text: str, phase: str | None = "final_answer") -> Item:
    content = [{"type": "output_text", "text": text}]
    return {
        "type": "message",
        "role": "assistant",
        "id": new_id(),
        "phase": phase,
        "content": content,
    }


def function_call(name: str, arguments: object) -> Item:
    return {
        "type": "function_call",
        "call_id": new_id(),
        "name": name,
        "arguments": json.dumps(arguments),
    }


def text_of(item: Item) -> str:
    """The text of a message or of a tool's output, from a request's `input`."""
    content = item.get("content") or item.get("output") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def new_id() -> str:
    return uuid.uuid4().hex
