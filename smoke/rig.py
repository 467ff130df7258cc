"""The benchmark's two sides: a peer on a broker, and a Codex set up alike but driven directly."""

import json
import uuid
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import structlog

from connector_codex.app_server import TurnCompleted
from connector_codex.host import framing, tools
from connector_codex.runtime import Codex
from tests.support.broker import Broker
from tests.support.folders import scratch_folder
from tests.support.model import ScriptedModel
from tests.support.peer import gather
from tests.support.space import OpenSpace


class Model(ScriptedModel):
    """Answers at once, unless the prompt says otherwise."""

    def __init__(self):
        super().__init__(script=self._play)

    async def _play(self, request):
        self.requests.clear()
        if "Take a second." in request.prompt:
            await anyio.sleep(1)
        if "Hold this." not in request.prompt:
            request.says("Done.")


class Rig:
    def __init__(self, team, peer, codex, server):
        self.model = team.model
        self.peer = peer
        self.bare_home = team.folder / "bare" / "codex"
        self._space = team.space
        self._codex = codex
        self._server = server
        self._threads = {}
        self._answers = {}

    async def listen(self):
        async def heard(message):
            mark = json.loads(message.data)["x-codex"]
            for id in mark["covers"] if "outcome" in mark else ():
                assert mark["outcome"] in ("completed", "cancelled"), message.data
                if id in self._answers:
                    self._answers.pop(id).set()

        self._nats = await self._space.admin()
        await self._nats.subscribe(f"cotal.main.inst.*.*.{self.peer.principal}", cb=heard)

    async def send(self, scope, text):
        """Returns an event that is set when the message has its outcome."""
        sender, to = f"local.{scope}", self.peer.principal
        body = self._space.envelope(sender, text, to=to)
        answered = self._answers[body["id"]] = anyio.Event()
        await self._space.publish_raw(f"cotal.main.inst.{to}.{sender}", body)
        return answered

    async def through_peer(self, scope, text="Hello."):
        await (await self.send(scope, text)).wait()

    async def directly(self, scope, text="Hello.", *, confined=True):
        if scope not in self._threads:
            self._threads[scope] = await self._open(scope, confined)
        thread, done = self._threads[scope], anyio.Event()

        def listener(event):
            if isinstance(event, TurnCompleted):
                assert event.status == "completed", event
                done.set()

        self._server.listen(thread, listener)
        await self._server.start_turn(thread, text, client_id=uuid.uuid4().hex)
        await done.wait()

    async def _open(self, scope, confined):
        instructions = framing.briefing(self.peer.settings.member, "", f"dm:{scope}")
        if not confined:
            folder = str(self.peer.workspace)
            settings = {"cwd": folder, "permissions": ":workspace"}
            settings |= {"config": {"projects": {folder: {"trust_level": "untrusted"}}}}
            settings |= {"developerInstructions": instructions}
            return (await self._server.start_thread(settings, tools.specifications())).id
        thread = await self._codex.open_thread(
            self._server,
            scope,
            thread_id=None,
            cwd=None,
            instructions=instructions,
            tools=tools.specifications(),
        )
        return thread.id


@asynccontextmanager
async def rig():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with scratch_folder() as folder, Broker(folder / "broker") as broker:
        async with (
            OpenSpace(broker) as space,
            Model() as model,
            gather(space, model, folder) as team,
        ):
            peer = await team.process(max_turns=32)
            codex = Codex.prepare(replace(peer.settings.codex, state_dir=folder / "bare"))
            async with codex.launch() as server:
                ready = Rig(team, peer, codex, server)
                await ready.listen()
                yield ready
