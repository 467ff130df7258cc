"""Holds the model's scripts to `--max-memory`.

Most models call their tools from JavaScript. Codex runs that outside the sandbox, in one process
for all threads, which offers it no files and no network. The process cannot say whose script holds
what, so the limit is on all of them together. If it is killed, Codex starts another, and answers
each thread's next script by telling the model to try again.
"""

from contextlib import suppress

import anyio
import psutil
import structlog

from connector_codex.app_server import AppServer, Json
from connector_codex.system.processes import descendants_of
from connector_codex.system.tasks import Signal, poll_until

log = structlog.get_logger()

SCRIPT_HOST = "codex-code-mode-host"
INTERVAL = 0.2
"""Seconds between two looks."""


async def limit_scripts(server: AppServer, max_memory: int) -> None:
    """Kill the process that runs the scripts whenever it holds too much. This never returns."""
    running: set[str] = set()
    changes = Signal()

    def follow_turns(method: str, params: Json) -> None:
        if method == "turn/started":
            running.add(params["threadId"])
            changes.fire()
        elif method == "turn/completed":
            running.discard(params["threadId"])

    with server.tapped(follow_turns):
        while True:
            # Only a turn starts the process, and the search for it reads every process's entry.
            await changes.until(lambda: running)
            await anyio.sleep(INTERVAL)
            with suppress(psutil.Error):
                for process in descendants_of(server.pid):
                    if process.name() == SCRIPT_HOST:
                        await _watch(process, max_memory)


async def _watch(host: psutil.Process, max_memory: int) -> None:
    """Return, or raise `psutil.Error`, once the process has ended."""
    await poll_until(lambda: not 0 < host.memory_info().rss <= max_memory, every=INTERVAL)
    if held := host.memory_info().rss:  # A dead process holds nothing.
        log.warning("scripts.over_memory", held=held, limit=max_memory)
        host.kill()
