"""An editor on `cotal acp` and the dashboard: who calls the `agent` endpoint, and who reads events.

Subjects, grants and digests are upstream's, written out. Nothing here comes from `mesh`.
"""

import json
import secrets
from contextlib import asynccontextmanager, suppress

import anyio
import nats
from ag_ui.core import Event
from pydantic import TypeAdapter

from tests.support.operator import Key
from tests.support.waiting import PATIENCE, eventually

_NOTHING = "8948b2a9ab3712be1ead1b9a1c854f68ab27a9a1f3edeb6df118929542e0e03b"
_ID = "bb07c000ec3e9bcc83704aa3223975807f3166f54419c9740547ce655d976c60"
_STATE = "068d996da24025ca1309ba7c5a40ba706ecf9b74cfc9a2b4f613c18b940f0a04"
DIGESTS = {
    "prompts": (_NOTHING, "096783fb82bc2358c488c75f377884db0b649a878058c9bda80dd1582d1c6ba4"),
    "prompt": (_ID, "e77b1fe12fabca0580fd1b7efe61282cd00576d7e5b3a7683f9b48204022ff0e"),
    "commands": (_NOTHING, "2e724afa8475ffedbbe17c424dae4b2760e7455a1122e0624c6a09afa174ad63"),
    "command": ("fdc3c27418acaaa1523b9dd09ba28fd286cf81b6a4800465c2602af1f8f30d84", _ID),
    "command-cancel": (_ID, _STATE),
    "command-state": (_ID, _STATE),
    "interrupt": (_NOTHING, "bf65a2642e114250208a88177d578566786f6fe9e25d81a5585c40dc09fafc20"),
    "turn": ("c40dc1184919deca541df170031b6bef70f14789bc9e9bb978e143c762886ce9", _ID),
    "usage": (_NOTHING, "e4d103d5c1d891e72ba393aedaf676be052738bab4d2d45259d9e663ef09798a"),
}
ABSENT = object()
ENDINGS = ("RUN_FINISHED", "RUN_ERROR")


async def presence_of(space, principal):
    """The record as it was written, or nothing."""
    for record in reversed(await space.stored_raw("KV_cotal_presence_main")):
        if record["subject"] == f"$KV.cotal_presence_main.{principal}":
            return json.loads(record["data"])
    return {}


async def serving(space, principal):
    """The record, once it offers the endpoint."""

    async def look():
        return "agentEndpoint" in (record := await presence_of(space, principal)) and record

    return await eventually(look, "an endpoint in presence")


class Editor:
    def __init__(self, connection, principal, uid):
        self.connection = connection
        self.principal = principal
        self.replies = {}
        """By nonce: the subject and the body."""
        self._caller = f"{principal}.{uid}"

    async def finds(self, space, principal):
        record = await serving(space, principal)
        self._agent = f"{principal}.{record['lifecycleUid']}.{record['runtime']['id']}"
        return record

    def envelope(self, command, args, **changes):
        op = {"endpoint": "agent", "command": command}
        if digests := DIGESTS.get(command):
            op |= {"inputDigest": f"sha256:{digests[0]}", "outputDigest": f"sha256:{digests[1]}"}
        usual = {"v": 1, "id": "q7", "op": op, "class": "ephemeral", "replyExpected": True}
        usual |= {"deadlineMs": 20000, "from": {"id": self.principal, "name": "acp"}, "args": args}
        return {key: value for key, value in (usual | changes).items() if value is not ABSENT}

    async def sends(self, command, body, *, authority="owner", nonce=None, headers=None):
        nonce = nonce or secrets.token_urlsafe(18)
        await self.connection.publish(
            f"cotal.main.ep.prin.agent.{self._agent}.{command}.{authority}.{self._caller}.{nonce}",
            body if isinstance(body, bytes) else json.dumps(body).encode(),
            f"cotal.main.ep.prin-reply._nr._nr._nr._nr._nr.{self._caller}.{nonce}",
            headers,
        )
        return nonce

    async def reply_to(self, command, body, **how):
        nonce = await self.sends(command, body, **how)
        subject, reply = await eventually(lambda: self.replies.get(nonce), f"a reply to {command}")
        assert subject == f"cotal.main.ep.prin-reply.agent.{self._agent}.{self._caller}.{nonce}"
        assert set(reply) == {"v", "id", "ok", "data" if reply["ok"] else "error"}
        return reply

    async def calls(self, command, **args):
        reply = await self.reply_to(command, self.envelope(command, args))
        assert (reply["ok"], reply["id"]) == (True, "q7"), reply
        return reply["data"]

    async def is_refused(self, command, **args):
        return (await self.reply_to(command, self.envelope(command, args)))["error"]

    async def asks(self, text, **more):
        return (await self.calls("turn", text=text, **more))["id"]

    async def state_of(self, id):
        return (await self.calls("command-state", id=id))["state"]

    async def hear(self, message):
        self.replies[message.subject.rpartition(".")[2]] = message.subject, json.loads(message.data)


@asynccontextmanager
async def editor_on(space, *, actor=None, authority="owner"):
    """Under the rows of upstream's `agent-caller` profile, if the mesh has grants."""
    key, uid, options = Key(), secrets.token_hex(16), {}
    me = f"local.{actor or key.public}"
    replies = f"cotal.main.ep.prin-reply.*.*.*.*.*.{me}.{uid}.*"
    if space.authenticated:
        rows = [
            f"cotal.main.ep.prin.agent.local.*.*.*.{command}.{authority}.{me}.{uid}.*"
            for command in (*DIGESTS, "describe")
        ]
        grants = {"pub": {"allow": rows}, "sub": {"allow": [replies]}}
        path = space.broker.folder / f"{key.public}.creds"
        options["user_credentials"] = space.operator.mint(path, key, grants)
    connection = await nats.connect(
        space.broker.url, connect_timeout=PATIENCE, reconnect_time_wait=0.05, **options
    )
    try:
        editor = Editor(connection, me, uid)
        await connection.subscribe(replies, cb=editor.hear)
        yield editor
    finally:
        with anyio.CancelScope(shield=True), suppress(OSError):
            await connection.close()


class Run(list):
    """Its events."""

    def __init__(self, thread):
        self.thread = thread
        self.frames = 0

    @property
    def source(self):
        return self[0]["cotal"]["turnSource"]

    @property
    def messages(self):
        texts = {}
        for event in self:
            if "delta" in event:
                texts[event["messageId"]] = texts.get(event["messageId"], "") + event["delta"]
        return list(texts.values())

    @property
    def calls(self):
        """Each call's tool, and whether it failed."""
        failed = {e["value"]["toolCallId"]: e["value"]["isError"] for e in self if "value" in e}
        return [
            (e["toolCallName"], failed.get(e["toolCallId"])) for e in self if "toolCallName" in e
        ]

    @property
    def ending(self):
        if self[-1]["type"] == "RUN_FINISHED":
            return self[-1].get("outcome", {"type": "unstated"})["type"]
        return "error" if self[-1]["type"] == "RUN_ERROR" else None


class Dashboard:
    """Reads an agent's event channel, and checks all of it each time."""

    def __init__(self, space, principal):
        self._space = space
        self._principal = principal

    async def raw(self):
        subject = f"cotal.main.chat.{self._principal}.events.{self._principal}"
        stored = await self._space.stored_raw("CHAT")
        return [record["data"] for record in stored if record["subject"] == subject]

    async def runs(self):
        return _runs_in([self._frame_of(json.loads(data)) for data in await self.raw()])

    async def shows(self, test):
        async def look():
            return (runs := await self.runs()) and test(runs) and runs

        return await eventually(look, "the runs that were expected")

    async def ended(self, count):
        return await self.shows(lambda runs: len(runs) >= count and runs[count - 1].ending)

    def _frame_of(self, message):
        assert set(message) == {"id", "ts", "space", "from", "channel", "parts"}
        assert message["from"]["id"] == self._principal
        assert message["channel"] == f"events.{self._principal}"
        [frame] = message["parts"]
        assert set(frame) == {"kind", "protocol", "threadId", "runId", "epoch", "seq", "events"}
        assert (frame["kind"], frame["protocol"]) == ("ag-ui.frame", "ag-ui/0.0.57")
        assert all(frame.values())
        return frame


_EVENT = TypeAdapter(Event)


def _runs_in(frames):
    assert len({(frame["epoch"], frame["seq"]) for frame in frames}) == len(frames)
    runs, current, open_ids, used_ids = [], None, set(), set()
    for frame in frames:
        for event in frame["events"]:
            parsed = _EVENT.validate_python(event)
            assert set(parsed.model_extra or ()) <= {"cotal"}, event
            type, id = event["type"], event.get("messageId") or event.get("toolCallId")
            assert (current is None) == (type == "RUN_STARTED"), f"{type} is out of place"
            if type == "RUN_STARTED":
                current = event["threadId"], event["runId"]
                runs.append(Run(event["threadId"]))
            assert current == (frame["threadId"], frame["runId"])
            runs[-1].append(event)
            if type.endswith("_START"):
                assert id not in used_ids
                open_ids.add(id)
                used_ids.add(id)
            elif type.endswith("_END"):
                open_ids.remove(id)
            elif type == "CUSTOM":
                assert event["name"] == "cotal.toolResult"
                assert event["value"]["toolCallId"] in used_ids - open_ids
            elif type in ENDINGS:
                assert not open_ids
                assert event.get("message", "run failed") == "run failed"
                current = None
            elif type != "RUN_STARTED":
                assert (type, id in open_ids) == ("TEXT_MESSAGE_CONTENT", True)
        runs[-1].frames += 1
    return runs
