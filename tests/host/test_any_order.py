"""The real host over several scopes, under seeded orders of everything that can happen."""

import json
import os
import random
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import anyio
import pytest
import structlog.testing

import mesh
from connector_codex import commands
from connector_codex.host import peer
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.request import IdSigner, ScopeId, digest
from connector_codex.host.store.database import open_database
from connector_codex.host.store.ledger import TurnLedger
from connector_codex.host.store.requests import Requests
from connector_codex.host.store.scopes import Threads
from connector_codex.settings import CodexSettings, Limits, Settings, Timing, WorkspaceMode
from tests.host.simulation import US, Broker, Chance, Codex, HastyLoop

PEOPLE = ("ada", "bob", "cy")
SETTINGS = Settings(
    access=None,
    member=None,
    codex=CodexSettings(state_dir=Path(), workspace=Path(), codex_home=Path()),
    limits=Limits(max_turns=2, turn_timeout=60),
    timing=Timing(unload=3, ping=600),
)
CHAOS = {"message": 30, "anycast": 6, "cancel": 4, "command": 6, "intrude": 2}
CHAOS |= {"kill_codex": 2, "crash": 3, "flap": 2, "operator_types": 4, "operator_stops": 4}


class World:
    def __init__(self, seed, db, tasks):
        self.random = random.Random(seed)
        self.chance = Chance(self.random)
        self.db, self.tasks = db, tasks
        self.broker, self.codex = Broker(self.chance), Codex(self.chance, self)
        self.answered = set()
        self.life = self.console = None
        self.stopped = set()
        self.is_shared = seed % 2 == 1
        self.in_copy, self.in_folder = defaultdict(set), set()

    def applied(self, scope):
        self.in_folder |= self.in_copy[scope]

    def submitted(self, scope, ids):
        self.in_copy[scope].update(ids)
        for id in ids:
            sender = self.broker.requests[id].message.sender.id
            assert scope == ScopeId("dm", sender).slug, "text reached another scope's thread"
            assert not Requests(self.db).find(self.key_of(id)).outcome, "closed work came back"
        assert not self.answered & {*ids}, "work that had completed ran again"

    def key_of(self, id):
        sender = self.broker.requests[id].message.sender.id
        return digest(f"dm:{sender}", sender, id)

    async def live(self, life, over):
        mode = WorkspaceMode.SHARED if self.is_shared else WorkspaceMode.COPY
        settings = replace(SETTINGS, codex=replace(SETTINGS.codex, workspace_mode=mode))
        with life:
            async with anyio.create_task_group() as tasks:
                self.gate = gate = Gate(
                    self.codex, TurnLedger(self.db), SETTINGS.limits, SETTINGS.timing
                )
                tasks.start_soon(gate.run)
                await gate.supervisor.started.wait()
                self.console = peer.start(
                    settings, self.db, self.codex, gate, self.broker, IdSigner("secret"), tasks
                )
        over.set()

    async def crash(self):
        if self.life:
            self.life.cancel()
            await self.over.wait()
        self.console = None
        self.broker.lose_the_peer()
        self.life, self.over = anyio.CancelScope(), anyio.Event()
        self.tasks.start_soon(self.live, self.life, self.over)

    def send(self, text, to=None):
        who, context = self.random.choice(PEOPLE), self.random.choice([None, "a", "b"])
        self.broker.send(who, text, to or mesh.Direct(US), context)

    async def message(self):
        self.send("<{id}>")

    async def anycast(self):
        self.send("<{id}>", mesh.Role("coder"))

    async def cancel(self):
        self.send("/cancel")

    async def command(self):
        self.send(self.random.choice(["/diff", "/status", "/sync"]))

    async def intrude(self):
        if (server := self.codex.server) and server.listeners:
            server.intrude(self.random.choice([*server.listeners]))

    async def operator_types(self):
        if self.console:
            self.console.ask(self.any_scope(), "Mine.", None, id)

    async def operator_stops(self):
        if not (self.console and self.codex.server):
            return
        self.stopped.add((scope := self.any_scope()).name)
        thread = Threads(self.db).of(scope).id
        if thread and (turn := self.codex.server.running(thread)):
            self.console.interrupt(scope, turn.id)
        else:
            self.console.ask(scope, "", commands.Cancel, id)

    def any_scope(self):
        return ScopeId("dm", f"local.{self.random.choice(PEOPLE)}")

    async def kill_codex(self):
        if self.codex.server:
            self.codex.server.retry_after_death()

    async def flap(self):
        self.broker.is_up = not self.broker.is_up

    async def run(self):
        await self.crash()
        for name in self.random.choices([*CHAOS], [*CHAOS.values()], k=60):
            await getattr(self, name)()
            await anyio.sleep(self.random.choice([0, 0.005, 0.1, 1, 4]))
        self.chance.is_calm = self.broker.is_up = True
        with anyio.fail_after(3000):
            while not all(stored.settled for stored in self.broker.requests.values()):  # noqa: ASYNC110
                await anyio.sleep(10)
        await anyio.sleep(200)

    def check(self):
        """Returns the outcomes."""
        assert self.gate.slots.working == 0, "a slot has leaked"
        assert not Requests(self.db).open_counts()
        requests = self.broker.requests
        cancels = [stored for stored in requests.values() if stored.message.text == "/cancel"]
        for id, stored in requests.items():
            (reply,) = self.broker.closings(id)
            mark, sender = reply.model_extra["x-codex"], stored.message.sender.id
            assert reply.to == sender
            if mark["type"] == "answer" and stored.message.text != "/sync":
                assert id in json.loads(reply.text), "answered without being read"
                assert id in self.in_folder or not self.is_shared, "answered but never applied"
            if reply.text.startswith("The operator"):
                assert sender in self.stopped
            elif mark["outcome"] == "cancelled":
                later = (each for each in cancels if each.sent_at >= stored.sent_at)
                assert sender in {each.message.sender.id for each in later}, "nobody cancelled it"
            yield mark["outcome"]


async def play(seed, path):
    with open_database(path, clock=anyio.current_time) as db:
        async with anyio.create_task_group() as tasks:
            world = World(seed, db, tasks)
            await world.run()
            outcomes = [*world.check()]
            tasks.cancel_scope.cancel()
    return outcomes


async def without_a_thread(function, *arguments, **_):
    """A thread takes real time, in which the simulated clock would run on by chance."""
    return function(*arguments)


@pytest.mark.parametrize("seeds", [range(30), range(30, 60)], ids=str)
def test_every_request_closes_once_and_is_settled_after_its_reply(seeds, tmp_path, monkeypatch):
    monkeypatch.setattr(anyio.to_thread, "run_sync", without_a_thread)
    monkeypatch.setattr(os, "fsync", id)
    outcomes = Counter()
    with structlog.testing.capture_logs() as logs:
        for seed in seeds:
            print("seed", seed)
            path, options = tmp_path / f"{seed}.sqlite", {"loop_factory": HastyLoop}
            outcomes.update(anyio.run(play, seed, path, backend_options=options))
    assert not [log for log in logs if log["log_level"] == "error"]
    assert outcomes.keys() == {"completed", "cancelled", "failed"}
