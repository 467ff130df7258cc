"""Running other programs, so that none of them outlives its caller."""

import os
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import anyio
import psutil
from anyio.abc import ByteReceiveStream, Process

from connector_codex.errors import SetupError
from mesh.tasks import background

Stream = IO[bytes] | int

_TETHER = '(read _ <"/dev/fd/$0"; kill -KILL 0) </dev/null >/dev/null 2>&1 & exec "$@"'
"""Leaves a shell beside the program, which kills the process group when we close a pipe, or die.
Bubblewrap's own `--die-with-parent` misses a death in the instant that it starts."""


@dataclass(frozen=True)
class Invocation:
    argv: Sequence[str | Path]
    env: Mapping[str, str]
    cwd: Path = Path("/")
    descriptors: Sequence[int] = ()
    tethered: bool = False
    """For what might run long: it ends even if we are killed."""


@dataclass(frozen=True)
class Finished:
    code: int
    out: bytes
    complaint: str
    """The end of stderr."""


def system(program: str, *arguments: str | Path, tethered: bool = False) -> Invocation:
    """One of the POSIX utilities, which a sender's file on PATH must not stand in for."""
    path = shutil.which(program, path=f"{os.defpath}:/run/current-system/sw/bin")
    if path is None:
        raise SetupError(f"The program {program} is not installed", "Install it.")
    return Invocation([path, *arguments], {"LC_ALL": "C"}, tethered=tethered)


@asynccontextmanager
async def spawn(
    command: Invocation, *, stdin: Stream = subprocess.PIPE, stdout: Stream = subprocess.PIPE
) -> AsyncIterator[Process]:
    """When the block is left, the process and all that it started are gone."""
    argv, descriptors = command.argv, command.descriptors
    with ExitStack() as pipe:
        if command.tethered:
            theirs, ours = os.pipe()
            pipe.callback(os.close, theirs)
            pipe.callback(os.close, ours)
            argv, descriptors = (
                ["/bin/sh", "-c", _TETHER, str(theirs), *argv],
                [*descriptors, theirs],
            )
        with anyio.CancelScope(shield=True):  # Else a cancel could lose a process that has begun.
            process = await anyio.open_process(
                argv,
                env=command.env,
                cwd=command.cwd,
                stdin=stdin,
                stdout=stdout,
                pass_fds=descriptors,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with anyio.CancelScope(shield=True):
                if process.returncode is None:
                    await _kill(process.pid)
                await process.aclose()


async def run(
    command: Invocation, *, stdin: bytes | IO[bytes] = b"", stdout: Stream = subprocess.PIPE
) -> Finished:
    out, err = bytearray(), bytearray()
    source = (subprocess.PIPE if stdin else subprocess.DEVNULL) if type(stdin) is bytes else stdin
    assert not isinstance(source, bytes)
    async with spawn(command, stdin=source, stdout=stdout) as process, background() as tasks:
        assert process.stderr
        if isinstance(stdin, bytes) and stdin:
            tasks.start_soon(_feed, process, stdin)
        async with anyio.create_task_group() as readers:
            readers.start_soon(keep_tail, process.stderr, err)
            if process.stdout:
                async for chunk in process.stdout:
                    out += chunk
        code = await process.wait()
    return Finished(code, bytes(out), err.decode(errors="replace").strip())


async def keep_tail(stream: ByteReceiveStream, tail: bytearray) -> None:
    async for chunk in stream:
        tail[:] = (tail + chunk)[-500:]


async def remove(*paths: Path) -> None:
    """Delete trees that a sender arranged. If the caller is cancelled, the deleting goes on."""

    def call(command: Invocation) -> int:
        return subprocess.run(command.argv, env=command.env, capture_output=True).returncode

    def delete(present: list[Path]) -> None:
        # These tools follow no link and stop at no depth, unlike `shutil.rmtree`.
        if call(system("rm", "-rf", *present)):
            # Go's module cache, for one, leaves folders that not even their owner may empty.
            call(system("chmod", "-R", "u+rwX", *(p for p in present if not p.is_symlink())))
            call(system("rm", "-rf", *present))

    if present := [path for path in paths if os.path.lexists(path)]:
        await anyio.to_thread.run_sync(delete, present, abandon_on_cancel=True)


def descendants_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


async def _feed(process: Process, data: bytes) -> None:
    assert process.stdin
    with suppress(anyio.BrokenResourceError, ConnectionError):  # Its exit code will say why.
        await process.stdin.send(data)
        await process.stdin.aclose()


async def _kill(pid: int) -> None:
    descendants = descendants_of(pid)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for each in descendants:
        with suppress(psutil.Error):
            each.kill()
    with anyio.move_on_after(5):
        for each in descendants:
            with suppress(psutil.Error):
                while each.is_running() and each.status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
                    await anyio.sleep(0.002)
