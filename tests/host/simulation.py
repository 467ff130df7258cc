"""A broker and a Codex in memory, on a clock that skips whatever it would wait for.

They reach orders of events that the real ones produce once in a million. Everything between them
is the real host.
"""

import asyncio
import json
import re
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import anyio

import mesh
from connector_codex import app_server as codex
from connector_codex.runtime import Thread, workspace
from connector_codex.runtime.workspace.diff import Patch
from mesh.message import routed
from mesh.tasks import Signal

US = "local.peer"
TOKEN = re.compile(r"<(\w+)>")
ERRORS = [
    codex.TurnError("overloaded", "serverOverloaded", 503),
    codex.TurnError("no such model", "modelNotFound", 404),
    codex.TurnError("too long", "contextWindowExceeded", None),
    codex.TurnError("no", "other", None),
    codex.TurnError("who are you", "httpConnectionFailed", 401),
]


class HastyLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self._now, select = 1e6, self._selector.select

        def skip(timeout):
            assert timeout is not None, "everything waits for ever"
            self._now += timeout
            return select(0)

        self._selector.select = skip
        self._clock_resolution = 1e-6

    def time(self):
        return self._now


class Chance:
    def __init__(self, random):
        self.random = random
        self.is_calm = False

    def of(self, odds):
        return not self.is_calm and self.random.random() < odds

    async def pause(self, usual=0.01, rare=5):
        await anyio.sleep(self.random.uniform(0, rare if self.of(0.05) else usual))


@dataclass
class Stored:
    message: mesh.Message
    sent_at: float
    sequence: int
    due: float = 0
    """When the broker may hand it out. Never, while a peer holds it."""
    settled: bool = False


class Broker:
    """Stores replies by id, as the real one does, and checks each ack against what it has."""

    def __init__(self, chance):
        self.chance = chance
        self.is_up = True
        self.requests = {}
        self.replies = {}
        self.changes = Signal()
        self.principal, self.joined_at, self.last_post_at = US, 0, 0
        self.connected, self.broker_time = True, anyio.current_time
        self.member = mesh.Member(name="codex", role="coder")
        self.roster = mesh.Roster()

    def send(self, who, text, address, context=None):
        id = f"m{len(self.requests)}"
        fields = {"id": id, "from": {"id": f"local.{who}", "name": who}, "contextId": context}
        fields["parts"] = [{"kind": "text", "text": text.format(id=id)}]
        at = anyio.current_time() + len(self.requests) * 1e-5
        self.requests[id] = Stored(routed(fields, address), at, len(self.requests) + 1)
        self.changes.fire()

    def closings(self, id):
        marks = ((reply, reply.model_extra["x-codex"]) for reply in self.replies.values())
        return [reply for reply, mark in marks if id in mark["covers"] and "outcome" in mark]

    @asynccontextmanager
    async def serving(self, controls):
        yield mesh.Turns()

    def lose_the_peer(self):
        for stored in self.requests.values():
            stored.due = 0

    def compose(self, to, text, *, id, extra, **_):
        parts = [{"kind": "text", "text": text}]
        return routed({"id": id, "from": {"id": US, "name": "codex"}, "parts": parts, **extra}, to)

    def spare(self, message):
        return 1000

    def set_presence(self, *_):
        pass

    async def until_connected(self):
        pass

    async def publish(self, message, **_):
        await self.chance.pause()
        if not self.is_up:
            raise mesh.Unavailable("away")
        assert self.replies.setdefault(message.id, message) == message, "one id, two answers"
        await self.chance.pause()  # A crash can come before the peer hears back.

    async def reclaim_inbox(self):
        pass

    async def is_daemon_notice(self, delivery):
        return False

    async def inbox(self):
        while True:
            yield await self._next("inbox", mesh.Direct(US))

    async def next_anycast(self):
        return await self._next("anycast", mesh.Role("coder"))

    async def posts(self, since):
        await anyio.sleep_forever()
        yield

    async def _next(self, source, address):
        await self.chance.pause()
        while True:
            for stored in self.requests.values():
                is_due = not stored.settled and stored.due <= anyio.current_time()
                if is_due and stored.message.address == address:
                    return self._hand_out(stored, source)
            await self.changes.wait(5)

    def _hand_out(self, stored, source):
        def settle(_, verdict):
            if verdict.startswith(b"-NAK"):
                stored.due = anyio.current_time() + 1
                return
            assert self.closings(stored.message.id), "settled before its reply was stored"
            stored.settled = True

        stored.due, message = float("inf"), stored.message
        lease = SimpleNamespace(lost=False, leases=SimpleNamespace(settle=settle, release=id))
        place = (source, stored.sequence, stored.sent_at)
        return mesh.Delivery(message, message.sender.id, message.address, *place, _lease=lease)


@dataclass
class Turn:
    id: str
    unread: deque
    announced: bool = False
    interrupted: bool = False
    status: str = "inProgress"
    read: list = field(default_factory=list)
    items: list = field(default_factory=list)


class Files:
    """A scope's workspace, where anything can take long."""

    is_elsewhere = False

    folder = cwd = Path("/project")
    is_busy = False

    def __init__(self, scope, chance, witness):
        self.scope, self.chance, self.witness = scope, chance, witness
        self.sandbox = self

    async def instructions(self, is_pull_request):
        return ""

    async def skills_named_in(self, text):
        return {}

    def release(self):
        pass

    def written(self, patched):
        return []

    async def _work(self, *_, **__):
        await self.chance.pause(rare=100)
        return ""

    async def _stop(self, *_):
        await self.chance.pause()

    async def diff(self, **_):
        await self._work()
        return workspace.Diffed(patch=Patch(""))

    async def sync(self):
        await self._work()
        if self.chance.of(0.5):
            raise workspace.ModelNeeded("It conflicts", ["app.py"])
        return workspace.Synced()

    async def status(self):
        await self._work()
        return workspace.TaskStatus(base="main")

    async def start_task(self, *_):
        await self._work()
        return workspace.Started()

    async def end_turn(self, *_):
        await self._work()
        self.witness.applied(self.scope)
        return False

    def not_applied(self):
        return ""

    begin_turn = _work
    apply_if_shared = end_turn
    stop = close = _stop


class Codex:
    """What is on disk outlives each of its processes."""

    model, effort, secrets, databases = "model", None, (), ()

    def __init__(self, chance, witness):
        self.chance, self.witness = chance, witness
        self.threads, self.owners = {}, {}
        self.server, self.numbers = None, count()

    @asynccontextmanager
    async def launch(self):
        await self.chance.pause()
        async with anyio.create_task_group() as tasks:
            self.server = Server(self, tasks)
            try:
                yield self.server
            finally:
                self.server.retry_after_death()

    def has_new_login(self):
        return False

    def workspace(self, scope, saved, minder):
        return Files(scope, self.chance, self.witness)

    async def open_thread(self, server, workspace, *, thread_id, instructions, **_):
        await server.call(rare=10)
        id = thread_id or f"thread{len(self.threads)}"
        self.threads.setdefault(id, [])
        assert self.owners.setdefault(id, workspace.scope) == workspace.scope
        return Thread(id, None, "", self.model, instructions)

    def revoke(self, thread):
        pass


class Server:
    def __init__(self, disk, tasks):
        self.disk, self.chance, self.tasks = disk, disk.chance, tasks
        self.listeners, self.rate_windows = {}, {}
        self.dead = anyio.Event()

    def retry_after_death(self):
        self.dead.set()
        self.tasks.cancel_scope.cancel()
        for thread in self.disk.threads:
            if turn := self.running(thread):
                turn.status = "interrupted"

    def running(self, thread):
        turns = self.disk.threads[thread]
        return turns[-1] if turns and turns[-1].status == "inProgress" else None

    def listen(self, thread, listener):
        self.listeners[thread] = listener

    def unlisten(self, thread):
        self.listeners.pop(thread, None)

    async def closed(self):
        await self.dead.wait()

    async def call(self, *_, rare=1, **__):
        await self.chance.pause(rare=rare)
        if self.dead.is_set():
            raise codex.Gone("dead")

    ping = unsubscribe = unload_now = add_instructions = delete = call

    async def revert(self, thread, *, before):
        await self.call()
        turns = self.disk.threads[thread]
        del turns[[turn.id for turn in turns].index(before) :]
        await self.call()

    async def compact(self, thread):
        await self.call()
        self.submit(thread, None, "")

    async def start_turn(self, thread, text, *, client_id, **_):
        await self.call()
        if self.chance.of(0.05):
            self.intrude(thread)
            await self.call()
        turn = self.submit(thread, client_id, text)
        await self.call()  # The turn's events can overtake the response.
        return turn.id

    async def steer(self, thread, turn, text, *, client_id, **_):
        await self.call()
        if not ((running := self.running(thread)) and running.id == turn):
            raise codex.Refused(0, "no active turn")
        self.submit(thread, client_id, text)

    async def interrupt(self, thread, turn):
        await self.call()
        if not ((running := self.running(thread)) and running.id == turn):
            raise codex.Refused(0, "no active turn")
        assert running.announced, "Codex would refuse this interrupt"
        running.interrupted = True

    async def recent_turns(self, thread, limit):
        await self.call()
        turns = self.disk.threads[thread][::-1][:limit]
        return [codex.PastTurn(turn.id, turn.status, None, [*turn.items]) for turn in turns]

    def intrude(self, thread):
        """Another client starts a turn, or steers the one that runs."""
        if not self.dead.is_set():
            self.submit(thread, "not ours", "")

    def submit(self, thread, batch, text):
        tokens = TOKEN.findall(text.rpartition("📨")[2])
        self.disk.witness.submitted(self.disk.owners[thread], tokens)
        if not (turn := self.running(thread)):
            turns = self.disk.threads[thread]
            turns.append(turn := Turn(f"{thread}.{next(self.disk.numbers)}", deque()))
            self.tasks.start_soon(self._work, thread, turn)
        turn.unread.append((batch, tokens))
        return turn

    async def _work(self, thread, turn):
        def report(event):
            self.listeners.get(thread, id)(event)

        def produce(item):
            turn.items.append(item)
            report(codex.ItemCompleted(turn.id, item))

        await self.chance.pause()
        turn.announced, error = True, None
        report(codex.TurnStarted(turn.id))
        while turn.status == "inProgress":
            await self.chance.pause(usual=0.3, rare=100)
            if turn.interrupted and not self.chance.of(0.2):
                turn.status = "interrupted"
            elif self.chance.of(0.05):
                turn.status, error = "failed", self.chance.random.choice(ERRORS)
            elif turn.unread and not (turn.items and self.chance.of(0.3)):
                batch, tokens = turn.unread.popleft()
                turn.read += tokens
                produce(codex.UserMessage(batch))
            else:
                produce(codex.AgentMessage(json.dumps(turn.read), "answer"))
                if not self.chance.of(0.5):  # It may end with steers unread.
                    turn.status = "completed"
                    self.disk.witness.answered.update(turn.read)
        report(codex.TurnCompleted(turn.id, turn.status, error))
