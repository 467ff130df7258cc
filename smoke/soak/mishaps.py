"""What the soak does to its peers, their links, their Codex, and all that they depend on."""

import random
import re
import time
from collections import defaultdict
from contextlib import suppress

import anyio
import psutil

from smoke.soak.evidence import ACK_WAIT, Mishap
from smoke.soak.provider import REFUSALS

KINDS = (
    "kill peer",
    "kill codex",
    "kill broker",
    "kill sandbox",
    "freeze peer",
    "freeze codex",
    "freeze broker",
    "throttle link",
    "cut link",
    "refuse provider",
    "hide remote",
    "advance project",
    "switch project",
    "revoke colleague",
)
SLOW_LINK = 20_000
"""Bytes a second."""

_TRACEBACK = re.compile(r'^Traceback|"exception":')


class Mishaps:
    """Those with different victims overlap. Every kind comes once before any comes again."""

    def __init__(self, space, links, provider, project, senders, evidence, seed):
        """`links` is each peer's relay."""
        self.problems = []
        self.logs = []
        self._space = space
        self._broker = space.broker
        self._links = links
        self._provider = provider
        self._evidence = evidence
        self._project = project
        self._senders = senders
        self._plan = random.Random(seed)
        self._kinds = _in_rounds(KINDS, self._plan)
        self._refusals = _in_rounds(REFUSALS, self._plan)
        self._busy = defaultdict(lambda: anyio.Semaphore(1), broker=senders.broker_is_spared)
        self._killed = set()

    async def strike(self, task_status):
        kind, peer = next(self._kinds), self._plan.choice([*self._links])
        # One in three outlasts the broker's patience with a delivery.
        seconds = self._plan.choice([0.1, 0.5, ACK_WAIT + 0.5]) + self._plan.random() * 0.2
        victim = kind.split()[1]
        is_shared = victim not in ("peer", "codex", "sandbox", "link")
        async with self._busy[victim if is_shared else (victim, peer)]:
            task_status.started()
            began = time.time()
            await getattr(self, f"_{kind.replace(' ', '_')}")(peer, seconds)
        peers = tuple(each.principal for each in (self._links if is_shared else [peer]))
        self._evidence.mishaps.append(Mishap(kind, peers, began, time.time()))

    async def keep_running(self, peer):
        """Be its service manager. A peer that starts with no broker exits, but no other may."""
        while True:
            await peer.process.wait()
            if peer.process not in self._killed and _has_logged(peer, "peer.online"):
                self.problems.append(f"a peer exited: {peer.log[-10:]}")
            self.read_log(peer)
            await peer.start(wait=False)

    def read_log(self, peer):
        self.logs += [f"{peer.principal} {line}" for line in peer.log]
        self.problems += [line for line in peer.log if _TRACEBACK.search(line)]

    async def _kill_peer(self, peer, _):
        await _until(lambda: peer.process.returncode is None and peer.app_server())
        self._killed.add(process := peer.process)
        process.kill()
        await process.wait()

    async def _kill_codex(self, peer, _):
        with suppress(psutil.NoSuchProcess):
            (await _codex_of(peer)).kill()

    async def _kill_broker(self, _, seconds):
        self._broker.kill()
        await anyio.sleep(seconds / 3)
        await anyio.to_thread.run_sync(self._broker.start)
        await self._space.api("INFO")  # Waits for our own connection.

    async def _kill_sandbox(self, peer, _):
        while not _kill_a_sandbox(peer):
            self._provider.must_work = True
            await self._senders.prompt(peer)
            await anyio.sleep(0.5)
        self._provider.must_work = False

    async def _freeze_peer(self, peer, seconds):
        await _freeze(peer.pid, seconds)

    async def _freeze_codex(self, peer, seconds):
        await _freeze((await _codex_of(peer)).pid, seconds)

    async def _freeze_broker(self, _, seconds):
        await _freeze(self._broker.process.pid, seconds)

    async def _throttle_link(self, peer, seconds):
        link = self._links[peer]
        link.rate = SLOW_LINK
        await anyio.sleep(seconds)
        link.rate = None

    async def _cut_link(self, peer, seconds):
        """It swallows what is sent for a while, and only then closes."""
        link = self._links[peer]
        link.silence()
        await anyio.sleep(seconds)
        link.cut()
        for record in (link.sent, link.swallowed):
            record.clear()

    async def _refuse_provider(self, *_):
        self._provider.refuse(next(self._refusals), times=self._plan.randint(1, 3))

    async def _hide_remote(self, _, seconds):
        with self._project.remote_away():
            await anyio.sleep(seconds)

    async def _advance_project(self, *_):
        await anyio.to_thread.run_sync(self._project.commit)

    async def _switch_project(self, *_):
        await anyio.to_thread.run_sync(self._project.switch)

    async def _revoke_colleague(self, _, seconds):
        await self._senders.revoke_one(after=seconds)


def _in_rounds(things, plan):
    while True:
        yield from plan.sample([*things], len(things))


def _has_logged(peer, event):
    return any(event in line for line in peer.log)


async def _codex_of(peer):
    """A first Codex that dies is one that did not start, and rightly ends the peer."""
    return await _until(lambda: _has_logged(peer, "peer.online") and peer.app_server())


def _kill_a_sandbox(peer):
    """The newest, which is the likeliest to be at work."""
    with suppress(psutil.Error):
        for child in sorted(psutil.Process(peer.pid).children(), key=lambda each: -each.pid):
            if "exec-server" in child.cmdline():
                child.kill()
                return True
    return False


async def _freeze(pid, seconds):
    with suppress(psutil.NoSuchProcess):
        (process := psutil.Process(pid)).suspend()
        try:
            await anyio.sleep(seconds)
        finally:
            process.resume()


async def _until(look):
    while True:
        with suppress(psutil.Error):
            if found := look():
                return found
        await anyio.sleep(0.05)
