"""An operator's machine, made up: a home, a workspace and a profile, with the real Codex on it."""

import math
import os
import subprocess
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from itertools import count

import anyio
import pytest

from connector_codex.app_server import TurnCompleted
from connector_codex.host.scopes import work_commands
from connector_codex.runtime import Codex, Person
from connector_codex.settings import CodexSettings, WorkspaceMode
from tests.support.model import CODEX_BIN, PATIENCE

_numbers = count()

ADA = Person("ada", "local.ada")


def put(path, text="", mode=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if mode:
        path.chmod(mode)
    return path


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def program(path, body):
    return put(path, f"#!/bin/sh\n{body}\n", 0o755)


def git(folder, *arguments):
    identity = ["-c", "user.name=Operator", "-c", "user.email=operator@example.invalid"]
    command = ["git", "-C", folder, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def repository(folder, files=None):
    for name, text in (files or {"app.py": "one\n"}).items():
        put(folder / name, text)
    git(folder, "init", "-b", "main")
    git(folder, "add", "--all")
    git(folder, "commit", "-m", "Begin")
    return folder


class Minder:
    """Stands where the host would, and notes what it would tell the scope's people."""

    def __init__(self):
        self.told, self.refused = [], []

    def tell(self, text):
        self.told.append(text)

    async def may_reach(self, host):
        self.refused.append(host)
        return False

    async def may_use(self, server, tool, arguments):
        self.refused.append(tool)
        return False

    def waiting(self, reason):
        return nullcontext()


class Commands:
    """The commands on a workspace's work, each returning the reply that its sender would get."""

    def __init__(self, workspace):
        self.workspace = workspace

    async def status(self):
        return work_commands.status(await self.workspace.status())

    async def diff(self, stat=False, path=""):
        return work_commands.diffed(await self.workspace.diff(stat=stat, path=path), stat=stat)

    async def commit(self, message="Work", branch=None, by=ADA):
        return work_commands.committed(await self.workspace.commit(branch, message, by))

    async def sync(self):
        return work_commands.synced(await self.workspace.sync())

    async def new(self, base=None, by=ADA):
        return work_commands.started(await self.workspace.start_task(base, by))

    async def discard(self):
        return work_commands.discarded(await self.workspace.discard())

    async def apply(self):
        return [*(await self.workspace.apply()).changes]


class Talk:
    """One open thread in its workspace, and the scripted model behind it."""

    def __init__(self, server, model, thread, workspace, minder, copy):
        self.server, self.model, self.thread = server, model, thread
        self.workspace, self.files, self.minder = workspace, Commands(workspace), minder
        self.copy = copy
        """Where the scope's copy is on the host."""
        self.note = self.changed = None
        """What the last turn was to be told of its files, and whether it changed any."""
        self.events = []
        self._sink, self._unread = anyio.create_memory_object_stream(math.inf)
        server.listen(thread.id, self._sink.send_nowait)

    async def send(self, text):
        self.note = await self.workspace.begin_turn()
        how = {"client_id": f"m{next(_numbers)}", "environment": self.thread.environment}
        return await self.server.start_turn(self.thread.id, text, **how)

    async def ask(self, text=""):
        """Start a turn, and return the request that the model gets."""
        text = f"{text} (request {next(_numbers)})"
        await self.send(text)
        return await self.model.asked(text)

    async def next(self, kind):
        with anyio.fail_after(PATIENCE):
            while True:
                self.events.append(await self._unread.receive())
                if isinstance(self.events[-1], kind):
                    return self.events[-1]

    async def finish(self, request):
        request.says("Done.")
        assert (await self.next(TurnCompleted)).status == "completed"
        self.changed = await self.workspace.end_turn([ADA])
        return request

    async def diff(self, **view):
        return await self.files.diff(**view)

    async def commit(self, message="", branch=None):
        return await self.files.commit(message, branch)

    async def chat(self, text=""):
        return await self.finish(await self.ask(text))

    async def patch(self, *changes):
        """Apply each as a patch of its own, in one turn. Returns the last request."""
        request = await self.ask()
        for change in changes:
            request.patches(f"*** Begin Patch\n{change}\n*** End Patch")
            request = await self.model.asked()
        return await self.finish(request)

    async def call(self, tool, **arguments):
        """Use one tool in one turn. Returns the request that carries its result."""
        (await self.ask()).calls(tool, **arguments)
        return await self.finish(await self.model.asked())

    async def run(self, *commands):
        """Run the commands one after another in one turn, and return all that they printed."""
        request, output = await self.ask(), []
        for command in commands:
            request.runs(f"{command}\necho end-of-$((1 + 1))")
            request = await self.model.asked()
            # Codex turns some commands down unrun, and then their silence would prove nothing.
            assert "end-of-2" in request.tool_output, request.tool_output
            output.append(request.tool_output)
        await self.finish(request)
        return "\n".join(output)


class Running:
    def __init__(self, codex, server, model):
        self.codex, self.server, self.model = codex, server, model

    async def open(self, scope="alice", *, resume=None, instructions="", tools=(), model=None):
        """`resume` is an earlier `Talk`."""
        minder = Minder()
        workspace = self.codex.workspace(scope, resume and resume.workspace.folder, minder)
        thread = await self.codex.open_thread(
            self.server,
            workspace,
            thread_id=resume and resume.thread.id,
            instructions=f"{instructions}\n\n{await workspace.instructions()}",
            tools=tools,
            model=model,
        )
        copy = self.codex.workspaces.state / "copies" / scope
        return Talk(self.server, self.model, thread, workspace, minder, copy)


class Machine:
    def __init__(self, folder, model, monkeypatch):
        self.folder, self.model, self.monkeypatch = folder, model, monkeypatch
        self.home = folder / "home"
        self.workspace = self.home / "project"
        self.state = self.home / ".local/state/peer"
        self.workspace.mkdir(parents=True)
        self.profile = model.profile(self.home)
        self._settings = CodexSettings(
            state_dir=self.state,
            workspace=self.workspace,
            codex_home=self.profile,
            codex_bin=CODEX_BIN,
        )
        for name in os.environ.keys() - {"PYTEST_CURRENT_TEST"}:
            monkeypatch.delenv(name)
        self.export(HOME=self.home, PATH="/usr/bin:/bin")

    def use(self, **changes):
        """For every later start."""
        self._settings = self.settings(**changes)

    def export(self, **variables):
        for name, value in variables.items():
            self.monkeypatch.setenv(name, str(value))

    def put_on_path(self, *folders):
        self.export(PATH=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))

    def settings(self, **changes):
        return replace(self._settings, **changes)

    def prepare(self, **changes):
        return Codex.prepare(self.settings(**changes))

    @asynccontextmanager
    async def running(self, **changes):
        codex = self.prepare(**changes)
        async with codex.launch() as server:
            yield Running(codex, server, self.model)

    async def run(self, *commands, **changes):
        """Start Codex with these settings, run the commands in one turn, and stop."""
        async with self.running(**changes) as peer:
            return await (await peer.open()).run(*commands)

    def state_files_holding(self, text):
        files = (path for path in self.state.rglob("*") if not path.is_symlink())
        return [path for path in files if path.is_file() and text.encode() in path.read_bytes()]


@pytest.fixture
def machine(folder, model, monkeypatch):
    return Machine(folder, model, monkeypatch)


@pytest.fixture
def shared(machine):
    machine.use(workspace_mode=WorkspaceMode.SHARED)
    return machine


@pytest.fixture
def any_machine(folder, any_model, monkeypatch):
    return Machine(folder, any_model, monkeypatch)
