"""The child process, as lines in and lines out."""

import math
import os
import re
import signal
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL

import anyio
from anyio.abc import ByteReceiveStream, Process

from connector_codex.app_server.errors import Gone
from connector_codex.app_server.images import OVERLAP, without_images

EXIT_GRACE = 0.5
"""Seconds. Codex ends its commands and exits within 100 ms of its input closing."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Child:
    def __init__(self, process: Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        assert process.stderr is not None
        self._process = process
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._outbox, self._unsent = anyio.create_memory_object_stream[Iterable[bytes]](math.inf)
        self._stderr_tail = deque[int](maxlen=2000)
        self._stderr_ended = anyio.Event()

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, line: Iterable[bytes]) -> None:
        """Queue a line, in chunks. One task writes all, so a cancelled caller leaves no half."""
        with suppress(anyio.ClosedResourceError):
            self._outbox.send_nowait(line)

    def lines(self) -> AsyncIterator[bytes]:
        return _lines(self._stdout)

    async def last_words(self) -> str:
        """The end of stderr, on one line. It may quote anything, so it is not for logs."""
        with anyio.move_on_after(EXIT_GRACE):
            await self._stderr_ended.wait()
        text = bytes(self._stderr_tail).decode(errors="replace")
        return " ".join(_COLOUR.sub("", text).split())

    def kill(self) -> None:
        # The whole group, since a launcher script may stand between us and Codex.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    async def write(self) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError):
            async for line in self._unsent:
                for chunk in line:
                    await self._stdin.send(chunk)

    async def drain_stderr(self) -> None:
        async for chunk in self._stderr:
            self._stderr_tail.extend(chunk[-2000:])
        self._stderr_ended.set()

    async def stop(self) -> None:
        self._outbox.close()
        self._unsent.close()
        with anyio.move_on_after(EXIT_GRACE, shield=True):
            await self._stdin.aclose()
            await self._process.wait()
        self.kill()
        with anyio.move_on_after(EXIT_GRACE, shield=True):
            await self._process.aclose()


@asynccontextmanager
async def spawn(argv: Sequence[str], env: Mapping[str, str], cwd: Path) -> AsyncIterator[Child]:
    try:
        # A session of its own keeps the terminal's Ctrl-C from ending Codex before we are ready.
        with anyio.CancelScope(shield=True):  # Else a cancel could lose a process that has begun.
            process = await anyio.open_process(argv, env=env, cwd=cwd, start_new_session=True)
    except OSError as error:
        raise Gone(f"cannot run {argv[0]}: {error.strerror}") from error
    child = Child(process)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(child.stop)
        await stack.enter_async_context(_tethered(child))
        yield child


@asynccontextmanager
async def _tethered(child: Child) -> AsyncIterator[None]:
    """Kill it if we are killed. A stuck one would keep its threads locked against the next."""
    argv = ["/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"', str(child.pid)]
    with anyio.CancelScope(shield=True):
        watcher = await anyio.open_process(
            argv, env={}, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
        )
    try:
        yield
    finally:
        with anyio.CancelScope(shield=True), suppress(ProcessLookupError):
            watcher.kill()
            await watcher.aclose()


async def _lines(stream: ByteReceiveStream) -> AsyncIterator[bytes]:
    """Lines of any length: one that carries a command's output runs to many megabytes."""
    begun: list[bytes] = []
    latest = b""
    async for chunk in stream:
        *ends, rest = without_images(latest + chunk).split(b"\n")
        for end in ends:
            yield b"".join([*begun, end])
            begun.clear()
        begun.append(rest[:-OVERLAP])
        latest = rest[-OVERLAP:]
