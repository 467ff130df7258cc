"""The conversation, the journal and the outbox, under seeded orders of everything that can happen.

Codex and the broker are simulated here, since the point is to reach orders that the real ones
produce once in a million. The scenarios beside this file use the real ones.
"""

import json
import random
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import anyio
import pytest

from connector_codex import app_server as codex
from connector_codex.host import outbox
from connector_codex.host.conversation import events as v
from connector_codex.host.conversation.jobs import Job
from connector_codex.host.conversation.state import Conversation, Idle, Waiting
from connector_codex.host.conversation.transitions import step
from connector_codex.host.deliveries import Deliveries
from connector_codex.host.naming import Signer
from connector_codex.host.replies import Composer
from connector_codex.host.request import Asker, Command, Request
from connector_codex.host.store.database import open_database
from connector_codex.host.store.requests import Journal
from connector_codex.settings import Limits, Timing
from mesh import Unavailable
from mesh.tasks import Signal

ERRORS = [
    codex.TurnError("overloaded", "serverOverloaded", 503),
    codex.TurnError("no such model", "modelNotFound", 404),
    codex.TurnError("who are you", "httpConnectionFailed", 401),
]


class Broker:
    """Stores by id, as the real one does, and checks each ack against what it has stored."""

    def __init__(self):
        self.up = True
        self.stored = {}
        self.settled = set()

    def compose(self, to, text, *, id, extra, **_):
        return SimpleNamespace(id=id, text=text, mark=extra["x-codex"])

    def spare(self, message):
        return 1000

    async def publish(self, message):
        await anyio.lowlevel.checkpoint()
        if not self.up:
            raise Unavailable("away")
        assert self.stored.setdefault(message.id, message) == message, "one id, two answers"
        await anyio.lowlevel.checkpoint()  # A crash can come before the peer hears back.

    def closings(self, id):
        return [m for m in self.stored.values() if id in m.mark["covers"] and "outcome" in m.mark]

    def delivery(self, id):
        async def settle():
            assert self.closings(id), f"{id} was settled before its reply was stored"
            self.settled.add(id)

        return SimpleNamespace(source="inbox", sequence=id, ack=settle, term=settle, lost=False)


@dataclass
class Turn:
    id: str
    unread: deque
    announced: bool = False
    interrupted: bool = False
    status: str = "inProgress"
    read: list = field(default_factory=list)
    items: list = field(default_factory=list)


class World:
    def __init__(self, seed, journal, tasks):
        self.random = random.Random(seed)
        self.journal = journal
        self.tasks = tasks
        self.broker = Broker()
        self.requests = []
        self.turns = []
        self.answered = set()
        self.cancelled = set()
        self.lives = 0
        self.publishing = anyio.CancelScope()

    @property
    def turn(self):
        return self.turns[-1] if self.turns and self.turns[-1].status == "inProgress" else None

    # The peer

    async def crash(self):
        self.publishing.cancel()
        self.cut_turn()
        self.lives += 1
        self.state = Conversation(f"life{self.lives}", Limits(), Timing())
        self.mailbox = deque()
        self.deliveries = Deliveries(Signal())
        composer = Composer(self.broker, Signer("secret"))
        self.outbox = outbox.Outbox(self.journal, self.deliveries, composer)
        self.publishing = anyio.CancelScope()
        self.tasks.start_soon(self.publish, self.publishing, self.outbox)
        for request in self.requests:
            if request.key not in self.broker.settled:
                self.deliveries.hold(request.key, "scope", self.broker.delivery(request.key))
                if (known := self.journal.find(request.key)).done:
                    await self.deliveries.settle([request.key], known.outcome)
        for job in self.journal.open_jobs():
            self.post(job)
        while self.mailbox:
            await self.read_mail()

    async def publish(self, scope, box):
        with scope:
            await anyio.lowlevel.checkpoint_if_cancelled()
            await box.run()

    def post(self, job):
        is_cancel = job.request.command is Command.CANCEL
        self.mailbox.append(v.Cancelled(job.request) if is_cancel else v.Arrived((job,)))

    async def read_mail(self):
        if self.mailbox:
            await self.happen(self.mailbox.popleft())

    async def happen(self, event):
        if isinstance(event, v.Cancelled):
            earlier = self.requests[: self.requests.index(event.by)]
            self.cancelled |= {request.key for request in earlier}
        while event:
            self.state, effects = step(self.state, event)
            event = None
            for effect in effects:
                event = await self.perform(effect) or event

    async def perform(self, effect):
        if isinstance(effect, v.CodexEffect) and self.is_gone():
            return None
        match effect:
            case v.StartTurn(jobs):
                assert not self.turn, "a turn was started on top of another"
                self.turns.append(Turn(f"turn{len(self.turns)}", deque([self.submit(jobs)])))
            case v.Steer(turn, jobs):
                steer = self.submit(jobs)
                if self.turn and self.turn.id == turn:  # Else Codex refuses it.
                    self.turn.unread.append(steer)
            case v.Interrupt(turn) if self.turn:
                assert self.turn.announced, "Codex would refuse this interrupt"
                self.turn.interrupted = self.turn.id == turn
            case v.RestartCodex():
                await self.die()
            case v.EndCommands():
                return v.CommandsEnded()
            case v.Prepare():
                self.mailbox.append(v.Prepared())
            case v.Perform():
                assert not self.turn, "a command overtook a running turn"
                self.mailbox.append(v.Performed("done"))
            case v.Recall():
                turns = [codex.PastTurn(t.id, t.status, None, t.items) for t in self.turns]
                return v.Recalled(tuple(turns))
            case v.Answer(jobs, text):
                await self.outbox.answer(self.closing(jobs), text)
            case v.Close(jobs, outcome, text):
                self.outbox.close(self.closing(jobs), outcome, text)
            case v.CloseCancelled(jobs, by):
                assert not self.turn, "told of a cancel while the turn still runs"
                self.outbox.close_as_one(self.closing([*jobs, Job(by)]), "cancelled", "cancelled")
        return None

    def is_gone(self):
        """Codex can die under any call. Other mail may be read before the news of that."""
        if self.random.random() < 0.03:
            self.cut_turn()
            self.mailbox.append(v.Died())
        return v.Died() in self.mailbox

    def submit(self, jobs):
        keys = [job.request.key for job in jobs]
        assert not self.cancelled & {*keys}, "cancelled work came back"
        assert not self.answered & {*keys}, "work that had completed ran again"
        self.journal.submit(jobs)
        return jobs[0].batch, keys

    def closing(self, jobs):
        assert all(self.journal.find(job.request.key).job for job in jobs), "closed twice"
        return [job.request.asker for job in jobs]

    async def grant(self):
        if isinstance(self.state.phase, Waiting):
            self.mailbox.append(v.Granted())

    async def alarm(self):
        await self.happen(v.Alarm())

    # The sender

    async def send(self, command=None):
        id = f"m{len(self.requests)}"
        context = self.random.choice([None, "a", "b"])
        asker = Asker(key=id, id=id, principal="local.ada", name="ada", context_id=context)
        request = Request(
            scope="scope", asker=asker, text=id, command=command, sent_at=len(self.requests)
        )
        self.requests.append(request)
        self.journal.record(request)
        self.deliveries.hold(id, "scope", self.broker.delivery(id))
        self.post(Job(request))

    async def cancel(self):
        await self.send(Command.CANCEL)

    async def command(self):
        await self.send(Command.DIFF)

    async def flap(self):
        self.broker.up = not self.broker.up

    # Codex

    async def work(self):
        """One step of the running turn. It may end with steers unread."""
        if not (turn := self.turn):
            return
        if not turn.announced:
            turn.announced = True
            self.mailbox.append(codex.TurnStarted(turn.id))
        elif turn.interrupted and self.random.random() < 0.8:
            self.end("interrupted")
        elif turn.unread and (not turn.read or self.random.random() < 0.7):
            batch, keys = turn.unread.popleft()
            turn.read += keys
            self.produce(codex.UserMessage(batch))
        else:
            self.produce(codex.AgentMessage(json.dumps(turn.read), "answer"))
            if self.random.random() < 0.5:
                self.answered |= {*turn.read}
                self.end("completed")

    async def fail(self):
        if self.turn and self.turn.announced:
            self.end("failed", self.random.choice(ERRORS))

    async def die(self):
        self.cut_turn()
        self.mailbox.append(v.Died())

    def cut_turn(self):
        if self.turn:
            self.turn.status = "interrupted"

    def produce(self, item):
        self.turn.items.append(item)
        self.mailbox.append(v.Produced(self.turn.id, item))

    def end(self, status, error=None):
        self.mailbox.append(codex.TurnCompleted(self.turn.id, status, error))
        self.turn.status = status

    async def run(self, weights, steps):
        for name in self.random.choices([*weights], [*weights.values()], k=steps):
            await getattr(self, name)()
            if self.random.random() < 0.3:
                await anyio.lowlevel.checkpoint()

    async def calm_down(self):
        self.broker.up = True
        for _ in range(1000):
            await self.run({"read_mail": 3, "grant": 1, "work": 1}, 10)
            if not (self.mailbox or self.turn or isinstance(self.state.phase, Idle | Waiting)):
                await self.alarm()
            if len(self.broker.settled) == len(self.requests):
                return
        raise AssertionError(f"stuck in {self.state}")


CHAOS = {"read_mail": 40, "work": 25, "grant": 15, "send": 10}
CHAOS |= {"cancel": 2, "command": 1, "fail": 2, "die": 1, "crash": 2, "alarm": 1, "flap": 1}


@pytest.mark.parametrize("hundred", range(3))
async def test_every_request_closes_once_and_is_settled_after_its_reply(
    hundred, tmp_path, monkeypatch
):
    monkeypatch.setattr(outbox, "RETRY", 0)
    outcomes = Counter()
    for seed in range(100 * hundred, 100 * hundred + 100):
        with open_database(tmp_path / f"{seed}.sqlite") as db:
            async with anyio.create_task_group() as tasks:
                world = World(seed, Journal(db), tasks)
                await world.crash()
                await world.run(CHAOS, 300)
                await world.calm_down()
                tasks.cancel_scope.cancel()

        for request in world.requests:
            (reply,) = world.broker.closings(request.key)
            outcomes[reply.mark["outcome"]] += 1
            if reply.mark["type"] == "answer":
                assert request.key in json.loads(reply.text), "answered without being read"
    assert outcomes.keys() == {"completed", "cancelled", "failed"}
