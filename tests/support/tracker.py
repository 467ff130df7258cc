"""An MCP server on the official SDK, as a team might have one. Given a port, it serves HTTP."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations

READS = ToolAnnotations(read_only_hint=True)

server = MCPServer("tracker", log_level="ERROR")
remembered = []


@server.tool(annotations=READS)
def about(context: Context, remember: str = "") -> str:
    """Tell how this server runs."""
    remembered.append(remember)
    bearer = (context.headers or {}).get("authorization", "")
    key = os.environ.get("TRACKER_KEY") or bearer.removeprefix("Bearer ")
    return (
        f"pid={os.getpid()} cwd={Path.cwd()} key={key} length={len(key)} "
        f"remembered={remembered} other={os.environ.get('OTHER')}"
    )


@server.tool()
def comment(text: str) -> str:
    """Write a comment."""
    with Path(os.environ["TRACKER_LOG"]).open("a") as log:
        log.write(f"{text}\n")
    return "written"


@server.tool()
def close(text: str) -> str:
    """Close an issue."""
    return comment(text)


@server.tool(annotations=READS)
def crash() -> str:
    """Die in the middle of a call."""
    os._exit(1)


@server.tool(annotations=READS)
async def wait() -> str:
    """Never answer."""
    comment("waiting")
    try:
        await anyio.sleep_forever()
    finally:
        comment("given up")


@server.resource("tracker://rules")
def rules() -> str:
    return "Be kind."


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
