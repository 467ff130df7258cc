"""One `codex exec-server` in its sandbox. A command can take it over, so we trust none of it."""

import json
import os
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

import anyio
import psutil
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox.overlay import MountNamespace, mounted
from connector_codex.runtime.sandbox.plan import Launcher, Plan
from connector_codex.system.processes import keep_tail, spawn
from connector_codex.system.tasks import background

MAX_LINE = 32 * 2**20
"""The most bytes in a line. A file that is patched or viewed travels as one, in base64."""
MAX_VALUES = 2**20
"""The most JSON values in a line. Parsed, each takes some thirty times the size of its text."""
START_TIMEOUT = 60

_KILLED = (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGKILL, 128 + signal.SIGTERM)
"""The exit codes of a launcher that was killed, and of one whose child was."""
_HELLO = {"id": 0, "method": "initialize", "params": {"clientName": "codex-environment"}}


class Executor:
    greeting: Json
    """The executor's `environmentInfo`, given before any command could have touched it."""

    def __init__(
        self, process: Process, namespace: MountNamespace | None = None, views: Sequence[int] = ()
    ) -> None:
        assert process.stdin
        assert process.stdout
        self.pid = process.pid
        self._input = process.stdin
        self._output = BufferedByteReceiveStream(process.stdout)
        self._namespace, self._views = namespace, views

    async def refresh_views(self) -> None:
        """Let commands see what the operator has installed or fetched since they last looked."""
        if self._namespace and self._views:
            await self._namespace.refresh(self._views)

    async def send(self, line: str) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError):
            await self._input.send(f"{line}\n".encode())

    async def receive(self) -> tuple[str, Json] | None:
        """Return the next line and its JSON, or None if the executor is dead or sends nonsense."""
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, ValueError, RecursionError):
            line = (await self._output.receive_until(b"\n", MAX_LINE)).decode()
            if sum(map(line.count, ",[{")) > MAX_VALUES:
                return None
            if isinstance(message := json.loads(line), dict):
                return line, message
        return None

    def helpers(self) -> list[psutil.Process]:
        """List the processes of a sandbox that has run nothing yet, the innermost last."""
        return sorted(psutil.Process(self.pid).children(recursive=True), key=_depth)


def _depth(process: psutil.Process) -> int:
    return len(process.parents())


@asynccontextmanager
async def start(
    launcher: Launcher, plan: Plan, *, before: Sequence[str] = ()
) -> AsyncIterator[Executor]:
    """Run an executor in a new sandbox for as long as the block.

    `before` is a command that runs first, in the sandbox, and then becomes the executor.
    """
    complaint = bytearray()
    async with AsyncExitStack() as stack:
        namespace = await stack.enter_async_context(mounted(plan.overlays, plan.namespace))
        views = []  # They are opened now, since a command could put a link on the way to one.
        for overlay in plan.overlays:
            assert namespace
            views.append(os.open(namespace.view_of(overlay.upper), os.O_RDONLY))
            stack.callback(os.close, views[-1])
        argv = [*before, *launcher.executor]
        command = stack.enter_context(launcher.wrap(replace(plan, namespace=namespace), argv))
        async with spawn(command) as process, background() as tasks:
            assert process.stderr
            executor = Executor(process, namespace, views)
            await executor.send(json.dumps(_HELLO))
            with anyio.move_on_after(START_TIMEOUT):
                match await executor.receive():
                    case _, {"result": {"environmentInfo": dict(greeting)}}:
                        executor.greeting = greeting
                    case _:
                        await keep_tail(process.stderr, complaint)
                        await process.wait()
            if not hasattr(executor, "greeting"):
                if process.returncode in _KILLED:
                    remedy = "Try again. If it lasts, the peer's machine may be out of memory."
                    raise SetupError("The sandbox was killed as it started", remedy)
                cause = complaint.decode(errors="replace") or "it gave no answer"
                raise SetupError(f"The sandbox does not start: {cause}", launcher.remedy)
            tasks.start_soon(keep_tail, process.stderr, complaint)
            await executor.send(json.dumps({"method": "initialized", "params": {}}))
            yield executor
