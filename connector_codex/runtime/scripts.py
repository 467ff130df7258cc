"""Holds the model's scripts to `--max-memory`.

Most models call their tools from JavaScript. Codex runs that outside the sandbox, in one process
for all threads, which offers it no files and no network. The process cannot say whose script holds
what, so the limit is on all of them together. If it is killed, Codex starts another, and answers
each thread's next script by telling the model to try again. A script that was under way gets only
an error of Codex's transport, so every running turn is told the reason.
"""

from collections.abc import Callable
from contextlib import suppress

import anyio
import psutil
import structlog

from connector_codex.app_server import AppServer, Json
from connector_codex.settings import spell_size
from connector_codex.system.processes import descendants_of
from connector_codex.system.tasks import Signal, poll_until

log = structlog.get_logger()

SCRIPT_HOST = "codex-code-mode-host"
INTERVAL = 0.2
"""Seconds between two looks."""

_STOPPED = (
    "Codex's JavaScript for calling tools was stopped, because that of all conversations together "
    "passed {limit} of memory (--max-memory). A script that was running here has failed."
)


async def limit_scripts(
    server: AppServer, max_memory: int, tell: Callable[[str, str], None]
) -> None:
    """Kill the process that runs the scripts whenever it holds too much. This never returns.

    `tell` takes a thread's id, and a notice for its people and its model.
    """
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
                    if process.name() == SCRIPT_HOST and await _outgrows(process, max_memory):
                        for thread in running:
                            tell(thread, _STOPPED.format(limit=spell_size(max_memory)))
                        process.kill()


async def _outgrows(host: psutil.Process, max_memory: int) -> bool:
    """Wait until the process holds too much. If it ends, return False or raise `psutil.Error`."""
    await poll_until(lambda: not 0 < host.memory_info().rss <= max_memory, every=INTERVAL)
    if held := host.memory_info().rss:  # A dead process holds nothing.
        log.warning("scripts.over_memory", held=held, limit=max_memory)
    return bool(held)
