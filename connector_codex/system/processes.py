"""Running other programs, so that none of them outlives its caller.

`spawn` starts a program in a session of its own, where the terminal's Ctrl-C does not reach it,
and ends it with all its descendants when the block is left. No block is left if this process is
killed, so a program that may run long is also *tethered*: a shell waits beside it on a pipe that
only we hold open, and signals the whole process group when the kernel closes our end.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import anyio
import psutil
from anyio.abc import ByteReceiveStream, Process

from connector_codex.errors import SetupError
from connector_codex.system.tasks import background, poll_until

Stream = IO[bytes] | int

_TETHER = '(read _ <"/dev/fd/{pipe}"; kill -{signal} 0) </dev/null >/dev/null 2>&1 & exec "$@"'
"""The shell starts the watcher and then becomes the program, so the program never runs unwatched.
Bubblewrap's own `--die-with-parent` misses a death in the instant that it starts."""
_KILL_TIMEOUT = 5
"""Seconds to wait for killed processes to go. One that is stuck in the kernel may never."""


@dataclass(frozen=True)
class Invocation:
    """A program to run, with all that it inherits."""

    argv: Sequence[str | Path]
    env: Mapping[str, str]
    cwd: Path = Path("/")
    descriptors: Sequence[int] = ()
    tethered: bool = False
    """Whether the program must end even if this process is killed."""
    grace: float = 0
    """Seconds that the program gets to stop after SIGTERM. With none, it gets SIGKILL at once."""


@dataclass(frozen=True)
class Finished:
    code: int
    out: bytes
    complaint: str
    """The end of stderr."""


def utility(program: str, *arguments: str | Path, tethered: bool = False) -> Invocation:
    """Name a POSIX utility in the system's own folders. PATH could lead to a sender's file."""
    path = shutil.which(program, path=f"{os.defpath}:/run/current-system/sw/bin")
    if path is None:
        raise SetupError(f"The program {program} is not installed", "Install it.")
    return Invocation([path, *arguments], {"LC_ALL": "C"}, tethered=tethered)


@asynccontextmanager
async def spawn(
    command: Invocation, *, stdin: Stream = subprocess.PIPE, stdout: Stream = subprocess.PIPE
) -> AsyncIterator[Process]:
    """Run a program for as long as the block. Afterwards it and all that it started are gone."""
    with _with_tether(command) as wrapped:
        with anyio.CancelScope(shield=True):  # Else a cancel could lose a process that has begun.
            process = await anyio.open_process(
                wrapped.argv,
                env=wrapped.env,
                cwd=wrapped.cwd,
                stdin=stdin,
                stdout=stdout,
                pass_fds=wrapped.descriptors,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with anyio.CancelScope(shield=True):
                await _end(process, command.grace)


async def run(
    command: Invocation, *, stdin: bytes | IO[bytes] = b"", stdout: Stream = subprocess.PIPE
) -> Finished:
    """Run a program to its end. A failure is in the result, and raises nothing."""
    out, err = bytearray(), bytearray()
    source: Stream
    if isinstance(stdin, bytes):
        source = subprocess.PIPE if stdin else subprocess.DEVNULL
    else:
        source = stdin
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


async def keep_tail(stream: ByteReceiveStream, tail: bytearray, size: int = 500) -> None:
    """Read a stream to its end, and keep its last `size` bytes in `tail`."""
    async for chunk in stream:
        tail[:] = (tail + chunk)[-size:]


def signal_group(leader: int, number: signal.Signals) -> None:
    """Signal a spawned program and the rest of its process group, if any of them is left."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def descendants_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


@contextmanager
def _with_tether(command: Invocation) -> Iterator[Invocation]:
    if not command.tethered:
        yield command
        return
    command = _keeping_odd_variables(command)
    theirs, ours = os.pipe()
    script = _TETHER.format(pipe=theirs, signal="TERM" if command.grace else "KILL")
    try:
        yield replace(
            command,
            argv=["/bin/sh", "-c", script, "sh", *command.argv],
            descriptors=[*command.descriptors, theirs],
        )
    finally:
        os.close(theirs)
        os.close(ours)


def _keeping_odd_variables(command: Invocation) -> Invocation:
    """Get variables such as `MY-KEY` past the tether's shell, which drops names it cannot spell.

    Each travels under an alias, and `env` renames it. No value appears in an argument, where other
    users could read it.
    """
    odd = [name for name in command.env if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)]
    if not odd:
        return command
    aliases = {f"COTAL_ALIAS_{number}": name for number, name in enumerate(odd)}
    renames = " ".join(f"{shlex.quote(name)}=${{{alias}}}" for alias, name in aliases.items())
    env = {**command.env, **{alias: command.env[name] for alias, name in aliases.items()}}
    return replace(command, argv=["/usr/bin/env", "-S", renames, *command.argv], env=env)


async def _feed(process: Process, data: bytes) -> None:
    assert process.stdin
    with suppress(anyio.BrokenResourceError, ConnectionError):  # Its exit code will say why.
        await process.stdin.send(data)
        await process.stdin.aclose()


async def _end(process: Process, grace: float) -> None:
    if grace and process.returncode is None:
        signal_group(process.pid, signal.SIGTERM)
        with anyio.move_on_after(grace):
            await process.wait()
    if process.returncode is None:
        await _kill_tree(process.pid)
    await process.aclose()


async def _kill_tree(pid: int) -> None:
    descendants = descendants_of(pid)  # Some may have left the process group.
    signal_group(pid, signal.SIGKILL)
    for each in descendants:
        with suppress(psutil.Error):
            each.kill()
    with anyio.move_on_after(_KILL_TIMEOUT):
        await poll_until(lambda: not any(map(_is_alive, descendants)), every=0.002)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
