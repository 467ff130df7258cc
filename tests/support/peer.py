"""A team on a real mesh: peers with the real Codex behind them, and those who talk to them."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
import psutil
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

import mesh
from connector_codex.host.peer import serve
from connector_codex.host.store.status import read_status
from connector_codex.settings import CodexSettings, Limits, Settings, Timing
from mesh.tasks import Signal
from tests.support.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("cotal-codex")
QUICK = Timing(retries=(0.05, 0.05), account_retry=0.2, relaunch=0.05, slot_notice=600)


@dataclass(frozen=True)
class Heard:
    message: mesh.Message
    sender: str
    address: mesh.Address

    @property
    def text(self):
        return self.message.text

    @property
    def mark(self):
        return self.message.model_extra.get("x-codex", {})

    @property
    def type(self):
        return self.mark.get("type")

    @property
    def outcome(self):
        return self.mark.get("outcome")

    @property
    def covers(self):
        return self.mark.get("covers", [])


class Teammate:
    """A person or a foreign agent, who remembers all that they hear."""

    def __init__(self, client, team):
        self.client = client
        self.principal = client.principal
        self.heard = []
        self.on_heard = None
        self._team = team
        self._changes = Signal()

    async def says(self, text, to=None, **fields):
        return await self.sends(mesh.Direct((to or self._team.peers[0]).principal), text, **fields)

    async def mentions(self, text, channel="general", **fields):
        return await self.sends(mesh.Channel(channel), text, mentions=["codex"], **fields)

    async def posts(self, text, channel="general", **fields):
        return await self.sends(mesh.Channel(channel), text, **fields)

    async def anycasts(self, text, role="coder", **fields):
        return await self.sends(mesh.Role(role), text, **fields)

    async def answers(self, heard, text):
        """As an official client does."""
        fields = {"reply_to": heard.message.id, "context_id": heard.message.context_id}
        return await self.sends(mesh.Direct(heard.sender), text, **fields)

    async def sends(self, address, text, **fields):
        message = self.client.compose(address, text, **fields)
        await self.client.publish(message)
        return message

    async def hears(self, text):
        return await self._hears(lambda heard: text in heard.text, repr(text))

    async def outcome_of(self, request):
        def closes(heard):
            return heard.outcome and request.id in heard.covers

        return await self._hears(closes, f"an outcome for {request.text[:50]!r}")

    def about(self, request):
        return [heard for heard in self.heard if request.id in heard.covers]

    async def sees(self, peer, test):
        """Wait until the peer's presence passes the test, and return it."""
        roster = self.client.roster
        with anyio.fail_after(PATIENCE):
            while not ((presence := roster.get(peer.principal)) and test(presence)):
                await roster.changed()
        return presence

    async def catches_up(self, peer=None):
        """Return when the peer has routed our earlier DMs, and we have heard its earlier ones."""
        await self.outcome_of(await self.says("/help", to=peer))

    async def has_steered(self):
        """Return when our scope has acted on our earlier DMs: `/status` queues behind them."""
        return (await self.outcome_of(await self.says("/status"))).text

    async def listen(self, deliveries):
        async for delivery in deliveries:
            await delivery.ack()
            if all(delivery.message.id != heard.message.id for heard in self.heard[-200:]):
                self.heard.append(
                    heard := Heard(delivery.message, delivery.sender, delivery.address)
                )
                self._changes.fire()
                if self.on_heard:
                    await self.on_heard(heard)

    async def _hears(self, test, what):
        with anyio.move_on_after(PATIENCE):
            await self._changes.until(lambda: any(map(test, self.heard)))
            return next(filter(test, self.heard))
        said = [(heard.mark, heard.text[:200]) for heard in self.heard[-10:]]
        raise AssertionError(f"{self.client.member.name} did not hear {what}, only {said}")


class Peer:
    """The host, in this process, so that a test can shorten its waits."""

    def __init__(self, team, settings):
        self.settings = settings
        self.principal = f"local.{settings.member.actor}"
        self.workspace = settings.codex.workspace
        self.state_dir = settings.codex.state_dir
        self.clock = time.time
        self._team = team

    @property
    def pid(self):
        return os.getpid()

    async def start(self, **changes):
        self.settings = replace(self.settings, **changes)
        self._running, self._stopped = anyio.CancelScope(), anyio.Event()
        await self._team.tasks.start(self._run)

    async def stop(self):
        self._running.cancel()
        await self._stopped.wait()

    async def restart(self, **changes):
        await self.stop()
        await self.start(**changes)

    async def _run(self, task_status):
        try:
            with self._running:
                await serve(self.settings, clock=self.clock, task_status=task_status)
        finally:
            self._stopped.set()

    def app_server(self):
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.Error):
                if "app-server" in child.cmdline() and self.state_dir in Path(child.cwd()).parents:
                    return child
        return None

    def runs(self, command):
        for child in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.Error):
                if child.cmdline() == command.split():
                    return True
        return False

    async def kill_app_server(self):
        (await eventually(self.app_server, "an app-server's presence")).kill()

    async def unacked(self):
        return await self._team.space.unacked(self.settings.member)

    async def has_settled_all(self):
        await self._team.space.settled(self.settings.member)

    def files_named(self, name):
        """In any scope's copy of the project."""
        return list(self.state_dir.glob(f"copies/*/{name}"))

    def scopes(self):
        return {scope.scope: scope for scope in read_status(self.state_dir).scopes}


class PeerProcess(Peer):
    """The installed command, for what only a process can show."""

    flags = ()
    prefix = ()

    @property
    def pid(self):
        return self.process.pid

    async def start(self, *, wait=True):
        settings, member = self.settings, self.settings.member
        options = {
            "--server": ",".join(settings.access.servers),
            "--space": settings.access.space,
            "--creds": getattr(settings.access.auth, "path", None),
            "--name": member.name,
            "--role": member.role,
            "--state-dir": self.state_dir,
            "--workspace": self.workspace,
            "--codex-home": settings.codex.codex_home,
            "--max-turns": settings.limits.max_turns,
            "--turns-per-hour": settings.limits.turns_per_hour,
            "--log-format": "json",
        }
        flags = [f"{name}={value}" for name, value in options.items() if value]
        flags += [f"--channel={channel}" for channel in member.channels]
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._team.folder / "home"),
            "PYTHONPATH": str(ROOT),
            "COTAL_ID": member.actor,
            "COTAL_LIFECYCLE_UID": member.lifecycle_uid,
        }
        argv = [*self.prefix, COMMAND, "join", *flags, *self.flags]
        self.process = await anyio.open_process(argv, env=env, stderr=subprocess.STDOUT)
        self.log, self._logged = [], Signal()
        self._team.tasks.start_soon(self._watch, self.process, self.log)
        if wait:
            await self.logs("peer.online")

    async def stop(self, signal=signal.SIGTERM):
        self.process.send_signal(signal)
        with anyio.fail_after(PATIENCE):
            return await self.process.wait()

    async def kill(self):
        await self.stop(signal.SIGKILL)

    async def logs(self, text):
        with anyio.move_on_after(PATIENCE):
            await self._logged.until(lambda: any(text in line for line in self.log))
            return
        raise AssertionError(f"{text} is not in the log: {self.log[-20:]}")

    async def _watch(self, process, log):
        output = BufferedByteReceiveStream(process.stdout)
        try:
            with suppress(anyio.IncompleteRead):
                while True:
                    log.append((await output.receive_until(b"\n", 1 << 20)).decode())
                    self._logged.fire()
            await process.wait()
        finally:
            with anyio.CancelScope(shield=True), suppress(ProcessLookupError):
                process.kill()
                await process.aclose()


class Team:
    def __init__(self, space, model, folder, tasks):
        self.space = space
        self.model = model
        self.folder = folder
        self.tasks = tasks
        self.peers = []
        self.workspace = folder / "project"
        self.workspace.mkdir()
        (folder / "home").mkdir()

    async def peer(self, name="codex", *, start=True, kind=Peer, **options):
        """`options` go to whichever of the admission and the settings has them."""

        def taken(*names):
            return {name: options.pop(name) for name in names if name in options}

        admission = {"channels": ("general",)} | taken("role", "channels", "may_post", "ack_wait")
        access, member = await self.space.admit(name, kind="agent", **admission)
        codex = CodexSettings(
            state_dir=self.folder / f"state{len(self.peers)}",
            workspace=self.workspace,
            codex_home=self.model.profile(self.folder),
            **taken(*CodexSettings.__dataclass_fields__),
        )
        limits = Limits(**taken(*Limits.__dataclass_fields__))
        timing = replace(QUICK, **taken(*Timing.__dataclass_fields__))
        settings = Settings(
            access=access, member=member, codex=codex, limits=limits, timing=timing, **options
        )
        self.peers.append(peer := kind(self, settings))
        if start:
            await peer.start()
        return peer

    async def process(self, name="codex", **options):
        return await self.peer(name, kind=PeerProcess, **options)

    async def person(self, name="alice", *, kind="endpoint", channels=("general",), **admission):
        access, member = await self.space.admit(name, kind=kind, channels=channels, **admission)
        return await self.tasks.start(self._take_part, access, member)

    async def agent(self, name="bot", **admission):
        """A foreign agent. Peers that have started know it by its presence once this returns."""
        agent = await self.person(name, kind="agent", **admission)
        await agent.sees(agent, bool)
        return agent

    async def raw(self, sender, body, *, to=None):
        """A DM as `sender`'s subject would carry it, with any body at all."""
        subject = f"cotal.{self.peers[0].settings.access.space}.inst"
        subject += f".{(to or self.peers[0]).principal}.{sender}"
        if isinstance(body, dict):
            usual = {"ts": 1, "space": "main", "from": {"id": sender, "name": "raw"}}
            body = json.dumps(usual | body).encode()
        await self.space.publish_raw(subject, body)

    async def _take_part(self, access, member, task_status):
        async with (
            mesh.connect(access, member) as client,
            client.present(),
            anyio.create_task_group() as tasks,
        ):
            teammate = Teammate(client, self)
            tasks.start_soon(teammate.listen, client.inbox())
            tasks.start_soon(teammate.listen, client.posts(client.joined_at))
            task_status.started(teammate)


@asynccontextmanager
async def gather(space, model, folder):
    async with anyio.create_task_group() as tasks:
        yield Team(space, model, folder, tasks)
        tasks.cancel_scope.cancel()


async def forget_duplicates(space):
    """As if the broker's two minutes for knowing a resent DM had passed."""
    name = f"DM_{space.name}"
    config = (await space.api(f"STREAM.INFO.{name}"))["config"]
    window = 0.1
    await space.api(f"STREAM.UPDATE.{name}", config | {"duplicate_window": int(window * 1e9)})
    await anyio.sleep(window)
    space.broker.restart()  # It works out what is in the window as it starts.


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hang(monkeypatch, owner, method):
    """Make the peer stop for good on reaching the method. Returns an event that says it has."""
    reached = anyio.Event()

    async def never(*_, **__):
        reached.set()
        await anyio.sleep_forever()

    monkeypatch.setattr(owner, method, never)
    return reached


def answering(text):
    """A script for the model: the same answer to everything."""

    async def script(request):
        request.says(text)

    return script


@pytest.fixture
async def team(auth_space, model, folder):
    """Under an agent's grants, which it must never overstep."""
    async with gather(auth_space, model, folder) as team:
        yield team
    assert auth_space.violations == []


@pytest.fixture
async def open_team(space, model, folder):
    async with gather(space, model, folder) as team:
        yield team


@pytest.fixture
async def any_team(any_space, model, folder):
    """On an open mesh, and under an agent's grants of each age."""
    async with gather(any_space, model, folder) as team:
        yield team


@pytest.fixture
async def installed(space, any_model, folder):
    """With the model in each of its two modes."""
    async with gather(space, any_model, folder) as team:
        yield team
