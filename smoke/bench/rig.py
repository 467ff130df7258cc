"""The benchmark's two sides: a peer on a broker, and bare Codex in its default sandbox."""

import json
import os
import re
import shlex
import sys
import uuid
from contextlib import asynccontextmanager
from itertools import count
from subprocess import DEVNULL

import anyio
import psutil
import structlog

from connector_codex import app_server
from connector_codex.host.request import ScopeId
from connector_codex.host.scopes import prompt, tools
from connector_codex.protocol import RequestOptions
from connector_codex.runtime.config.binary import find_binary
from tests.support.broker import Broker
from tests.support.folders import scratch_folder
from tests.support.machine import repository
from tests.support.model import CODEX_BIN, ScriptedModel
from tests.support.peer import COMMAND, ROOT, gather
from tests.support.space import OpenSpace

OFFLINE = """
check_for_update_on_startup = false
analytics.enabled = false
features = { apps = false, plugins = false }
"""
"""All that bare Codex's settings differ in from its defaults. These would call OpenAI."""

WITHOUT_OVERLAYS = """
import runpy, sys
from connector_codex.runtime.sandbox import overlay
assert overlay._MOUNT
overlay._MOUNT = "echo The benchmark has turned them off >&2; false"
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
"""Runs the peer with every overlay mount refused, as Ubuntu 24.04 refuses them."""


class Model(ScriptedModel):
    """Answers at once, unless the prompt says otherwise."""

    def __init__(self):
        super().__init__(script=self._play)

    async def _play(self, request):
        self.requests.clear()
        request.yield_time_ms = 3_600_000  # A large project's first copy takes minutes.
        if "Take a second." in request.prompt:
            await anyio.sleep(1)
        if "Run a command." in request.prompt:
            request.runs("cat app.py")
        elif "List the files." in request.prompt:
            request.runs("ls")
        elif added := re.search("Add a line to `(.+?)`", request.prompt):
            request.runs(f"echo >> {shlex.quote(added[1])}")
        elif "Start a server." in request.prompt:
            request.runs("setsid -f sleep 1008 >/dev/null 2>&1; sleep 0.1")
        elif "Make a patch." in request.prompt:
            request.patches(f"*** Begin Patch\n*** Add File: {uuid.uuid4()}\n+x\n*** End Patch")
        elif "Hold this." not in request.prompt:
            output = request.tool_output
            assert not output or output == "{}" or "code 0" in output, output
            request.says("Done.")


class Rig:
    def __init__(self, team, peer, server, bare_home, bare_project):
        self.model = team.model
        self.peer = peer
        self.bare_home = bare_home
        self.bare_project = bare_project
        self._space = team.space
        self._server = server
        self._threads = {}
        self._answers = {}
        self._failures = []
        self._numbers = count()

    def new_scope(self):
        return f"scope{next(self._numbers)}"

    async def listen(self):
        async def heard(message):
            mark = json.loads(message.data).get("x-codex", {})
            for id in mark["covers"] if "outcome" in mark else ():
                if mark["outcome"] not in ("completed", "cancelled"):
                    self._failures.append(message.data)
                if id in self._answers:
                    self._answers.pop(id).set()

        self._nats = await self._space.admin()
        await self._nats.subscribe(f"cotal.main.inst.*.*.{self.peer.principal}", cb=heard)

    async def send(self, scope, text):
        """Returns an event that is set when the message has its outcome."""
        sender, to = f"local.{scope}", self.peer.principal
        body = self._space.envelope(sender, text, to=to)
        body |= RequestOptions(files="content").as_extra()
        answered = self._answers[body["id"]] = anyio.Event()
        await self._space.publish_raw(f"cotal.main.inst.{to}.{sender}", body)
        return answered

    async def through_peer(self, scope, text="Hello."):
        await (await self.send(scope, text)).wait()
        assert not self._failures

    async def directly(self, scope, text="Hello."):
        if scope not in self._threads:
            self._threads[scope] = await self._open(scope)
        thread, done = self._threads[scope], anyio.Event()

        def listener(event):
            if isinstance(event, app_server.TurnCompleted):
                assert event.status == "completed", event
                done.set()

        self._server.listen(thread, listener)
        turn = {"threadId": thread, "input": [{"type": "text", "text": text}]}
        await self._server._call("turn/start", turn)
        await done.wait()

    async def ask_new(self, text):
        server = self.peer.settings.access.servers[0]
        argv = [COMMAND, "ask", "--new", f"--server={server}", "--space=main", "--name=ada", text]
        await self._run(argv, PYTHONPATH=str(ROOT))

    async def codex_exec(self, text):
        argv = [find_binary(CODEX_BIN).path, "exec", "--sandbox=workspace-write", text]
        await self._run(argv, CODEX_HOME=str(self.bare_home))

    async def _run(self, argv, **env):
        env |= {"HOME": str(self.bare_home.parent), "PATH": os.environ["PATH"]}
        options = {"cwd": self.bare_project, "env": env, "stdin": DEVNULL, "check": False}
        result = await anyio.run_process(argv, **options)
        assert result.stdout.strip() == b"Done.", result

    def cpu_time(self):
        """The seconds that the peer has used, with the programs that it has run to their end."""
        return sum(psutil.Process(self.peer.pid).cpu_times()[:4])

    async def settle(self):
        """Wait until the peer has done what it does ahead of need, such as making a spare copy."""

        def state():
            return self.cpu_time(), psutil.Process(self.peer.pid).children()

        while True:
            used, children = state()
            await anyio.sleep(3)  # The peer waits 2 s before it replaces a spare.
            used_now, children_now = state()
            is_copying = any(child.name() in ("git", "cp") for child in children_now)
            if used_now - used < 0.1 and children == children_now and not is_copying:
                return

    async def _open(self, scope):
        instructions = prompt.scope_instructions(
            ScopeId("dm", scope), "codex", "", turn_timeout=3600
        )
        settings = {"cwd": str(self.bare_project), "permissions": ":workspace"}
        settings |= {"developerInstructions": instructions}
        return (await self._server.start_thread(settings, tools.specifications())).id


@asynccontextmanager
async def rig(project=None, *, overlays=True):
    """Each side gets a twin of `project`, or else a repository of one file."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with scratch_folder() as folder, Broker(folder / "broker") as broker:
        async with (
            OpenSpace(broker) as space,
            Model() as model,
            gather(space, model, folder) as team,
        ):
            home, twin = model.profile(folder / "bare"), folder / "bare/project"
            for place in (team.workspace, twin):
                await anyio.to_thread.run_sync(project.write if project else repository, place)
            peer = await team.process(max_turns=32, start=False)
            if not overlays:
                peer.prefix = (sys.executable, "-P", "-c", WITHOUT_OVERLAYS)
            await peer.start()
            (home / "config.toml").write_text(OFFLINE + (home / "config.toml").read_text())
            async with app_server.launch(
                [str(find_binary(CODEX_BIN).path), "app-server"],
                env={"CODEX_HOME": str(home), "HOME": str(home.parent), "PATH": os.environ["PATH"]},
                cwd=twin,
                name="bench",
                version="1",
            ) as server:
                ready = Rig(team, peer, server, home, twin)
                await ready.listen()
                yield ready
