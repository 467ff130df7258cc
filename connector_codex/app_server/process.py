"""The child process, as lines in and lines out."""

import math
import re
import shutil
import signal
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

from connector_codex.app_server.errors import Gone
from connector_codex.app_server.images import OVERLAP, without_images
from connector_codex.system import processes

EXIT_GRACE = 0.5
"""Seconds to wait for an exit. Codex ends its commands within 100 ms of its input closing."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class CodexProcess:
    def __init__(self, process: Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        assert process.stderr is not None
        self._process = process
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._outbox, self._unsent = anyio.create_memory_object_stream[Iterable[bytes]](math.inf)
        self._stderr_tail = bytearray()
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

    async def stderr_tail(self) -> str:
        """Return the end of stderr, on one line. It may quote anything, so it is not for logs."""
        with anyio.move_on_after(EXIT_GRACE):
            await self._stderr_ended.wait()
        text = self._stderr_tail.decode(errors="replace")
        return " ".join(_COLOUR.sub("", text).split())

    def kill(self) -> None:
        # The whole group, since a launcher script may stand between us and Codex.
        processes.signal_group(self.pid, signal.SIGKILL)

    async def write(self) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError):
            async for line in self._unsent:
                for chunk in line:
                    await self._stdin.send(chunk)

    async def drain_stderr(self) -> None:
        await processes.keep_tail(self._stderr, self._stderr_tail, 2000)
        self._stderr_ended.set()

    async def ask_to_exit(self) -> None:
        """Close its input, and give it a moment to end by itself."""
        self._outbox.close()
        self._unsent.close()
        with anyio.move_on_after(EXIT_GRACE, shield=True):
            await self._stdin.aclose()
            await self._process.wait()


@asynccontextmanager
async def spawn(
    argv: Sequence[str], env: Mapping[str, str], cwd: Path
) -> AsyncIterator[CodexProcess]:
    """Run Codex tethered. A stuck one that outlived us would keep its threads locked."""
    if not shutil.which(argv[0]):
        raise Gone(f"cannot run {argv[0]}: it is missing, or not executable")
    async with AsyncExitStack() as stack:
        command = processes.Invocation(argv, env, cwd, tethered=True)
        try:
            child = CodexProcess(await stack.enter_async_context(processes.spawn(command)))
        except OSError as error:
            raise Gone(f"cannot run {argv[0]}: {error.strerror}") from error
        stack.push_async_callback(child.ask_to_exit)
        yield child


async def _lines(stream: ByteReceiveStream) -> AsyncIterator[bytes]:
    """Yield lines of any length, less their images. A command's output can run to megabytes."""
    begun: list[bytes] = []
    latest = b""
    async for chunk in stream:
        *ends, rest = without_images(latest + chunk).split(b"\n")
        for end in ends:
            yield b"".join([*begun, end])
            begun.clear()
        begun.append(rest[:-OVERLAP])
        latest = rest[-OVERLAP:]
