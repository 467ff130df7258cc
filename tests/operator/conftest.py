"""An operator at a terminal, beside a peer that runs in the test's own process."""

import fcntl
import json
import os
import pty
import struct
import termios
from contextlib import asynccontextmanager, suppress

import anyio
import pyte
import pytest

from mesh.tasks import Signal, background
from tests.support.user import User
from tests.support.waiting import PATIENCE

ROWS, COLUMNS = 120, 200


class Terminal(pyte.Screen):
    """What a program that draws the whole screen has put there."""

    def __init__(self, process, keyboard):
        super().__init__(COLUMNS, ROWS)
        self.process = process
        self.raw = b""
        self._keyboard = keyboard
        self._changes = Signal()

    @property
    def text(self):
        return "\n".join(filter(None, map(str.rstrip, self.display)))

    def write_process_input(self, data):
        os.write(self._keyboard, data.encode())

    def report_device_status(self, mode, private=False):
        if not private:
            super().report_device_status(mode)

    async def enters(self, line):
        """Pasted, and seen before Enter: keys that come all at once are taken for a paste."""
        seen = self.text.count(line)
        self.write_process_input(f"\x1b[200~{line}\x1b[201~")
        await self.shows(line.removeprefix("!"), times=seen + 1)
        self.write_process_input("\r")

    async def shows(self, text, times=1):
        with anyio.move_on_after(PATIENCE):
            return await self._changes.until(lambda: self.text.count(text) >= times)
        raise AssertionError(f"{text!r} is not on the screen:\n{self.text}")

    async def follow(self):
        stream = pyte.ByteStream(self)
        with suppress(OSError):
            while True:
                await anyio.wait_readable(self._keyboard)
                self.raw += (chunk := os.read(self._keyboard, 65536))
                stream.feed(chunk)
                self._changes.fire()


class Operator:
    def __init__(self, team):
        self.user = User(team.folder / "operator")
        self._team = team

    def flags(self):
        return [f"--state-dir={self._team.peers[0].state_dir}"]

    async def tries(self, *args):
        return await self.user.runs(*args, *self.flags())

    async def runs(self, *args):
        done = await self.tries(*args)
        assert (done.code, done.err) == (0, "")
        return json.loads(done.out) if "--json" in args else done.out

    @asynccontextmanager
    async def attached(self, *args):
        keyboard, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
        argv = [*self.user.program, "attach", *args, *self.flags()]
        streams = {"stdin": device, "stdout": device, "stderr": device}
        process = await anyio.open_process(
            argv, **streams, env=self.user.env, start_new_session=True
        )
        os.close(device)
        try:
            async with background() as tasks:
                tasks.start_soon((terminal := Terminal(process, keyboard)).follow)
                yield terminal
        finally:
            with anyio.move_on_after(PATIENCE, shield=True), suppress(ProcessLookupError):
                process.terminate()
                await process.wait()
            os.close(keyboard)


@pytest.fixture
def operator(team):
    return Operator(team)


async def exchange(person, text):
    return await person.outcome_of(await person.says(text))


def files_holding(folder, word):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return [str(path.relative_to(folder)) for path in files if word.encode() in path.read_bytes()]
