"""A user of the command line, whose home folder, state and environment are the test's own."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
COTAL_CODEX = (sys.executable, "-P", "-m", "connector_codex")

_STYLING = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(frozen=True)
class Result:
    code: int
    out: str
    err: str


class Running:
    """A command that is still going, and all that it has printed."""

    def __init__(self, process, keyboard):
        self.process = process
        self.printed = {"out": b"", "err": b""}
        self._keyboard = keyboard
        self._open_streams = 0
        self._changed = anyio.Event()

    @property
    def out(self):
        return self.printed["out"].decode(errors="replace")

    @property
    def err(self):
        return self.printed["err"].decode(errors="replace")

    async def types(self, text):
        if self._keyboard is None:
            await self.process.stdin.send(os.fsencode(text))
        else:
            os.write(self._keyboard, os.fsencode(text))

    async def shows(self, pattern):
        """Wait for a match in either stream, styling aside."""
        with anyio.move_on_after(PATIENCE):
            while True:
                if match := re.search(pattern, _STYLING.sub("", self.out + self.err)):
                    return match
                if not self._open_streams:
                    break
                await self._changed.wait()
        raise AssertionError(f"{pattern!r} is not in:\n{self.out}\n{self.err}")

    async def ends(self):
        with anyio.fail_after(PATIENCE):
            code = await self.process.wait()
            while self._open_streams:
                await self._changed.wait()
        return Result(code, self.out, self.err)

    def record(self, tasks, name, chunks):
        async def read():
            async for chunk in chunks:
                self.printed[name] += chunk
                self._wake()
            self._open_streams -= 1
            self._wake()

        self._open_streams += 1
        tasks.start_soon(read)

    def _wake(self):
        self._changed.set()
        self._changed = anyio.Event()


class User:
    def __init__(self, folder):
        self.home = folder / "home"
        self.workspace = self.home / "project"
        self.workspace.mkdir(parents=True)
        self.program = COTAL_CODEX
        inherited = ("PATH", "LANG", "NATS_SERVER_BIN")
        self.env = {name: os.environ[name] for name in inherited if name in os.environ} | {
            "HOME": str(self.home),
            "XDG_STATE_HOME": str(self.home / "state"),
            "LOGNAME": "ada",
            "PYTHONPATH": str(ROOT),
            "TERM": "xterm-256color",
            "PROMPT_TOOLKIT_NO_CPR": "1",
        }

    def makes_current(self, access):
        """Record a mesh as the official CLI does its current one."""
        meshes = self.home / ".cotal/meshes"
        meshes.mkdir(parents=True)
        (meshes.parent / "current-mesh").write_text(access.space)
        record = {"space": access.space, "server": access.servers[0], "mode": "open"}
        (meshes / f"space.{access.space.encode().hex()}.json").write_text(json.dumps(record))

    async def runs(self, *args, input="", **options):
        async with self.starts(*args, piped=True, **options) as command:
            with suppress(anyio.BrokenResourceError):
                await command.types(input)
            await command.process.stdin.aclose()
            return await command.ends()

    @asynccontextmanager
    async def starts(self, *args, program=None, env=None, cwd=None, terminal=False, piped=False):
        """`ask` would wait for its stdin to end, so it has none unless it is `piped`."""
        keyboard, device = pty.openpty() if terminal else (None, subprocess.PIPE)
        process = await anyio.open_process(
            [*(program or self.program), *map(str, args)],
            stdin=subprocess.DEVNULL
            if args[:1] == ("ask",) and not (piped or terminal)
            else device,
            stdout=device,
            stderr=device,
            env=self.env | (env or {}),
            cwd=cwd or self.workspace,
            start_new_session=True,
        )
        command = Running(process, keyboard)
        try:
            async with anyio.create_task_group() as tasks:
                if terminal:
                    os.close(device)
                    command.record(tasks, "out", _screen(keyboard))
                else:
                    command.record(tasks, "out", process.stdout)
                    command.record(tasks, "err", process.stderr)
                yield command
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True), suppress(ProcessLookupError):
                process.kill()
                await process.aclose()
            if terminal:
                os.close(keyboard)


async def _screen(keyboard):
    with suppress(OSError):  # How Linux says that the other end has closed.
        while True:
            await anyio.wait_readable(keyboard)
            if not (chunk := os.read(keyboard, 65536)):
                return
            yield chunk


@pytest.fixture
def user(folder):
    return User(folder)
