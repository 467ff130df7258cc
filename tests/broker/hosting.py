"""The broker and the gateway of `up`, with no peer, and a client that writes raw lines."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream

import mesh
from connector_codex.broker.gateway.protocol import read_frame
from connector_codex.broker.gateway.server import disconnect_removed, run_gateway
from connector_codex.broker.people import PeopleFile
from connector_codex.broker.record import BrokerRecord
from connector_codex.broker.server import run_broker
from mesh import pinning
from mesh.connection import Connection
from mesh.login import login_for
from tests.support.waiting import PATIENCE


@asynccontextmanager
async def token_session(access):
    connection = Connection(access, login_for(access, "test"))
    async with connection.opened():
        yield connection.latest


@asynccontextmanager
async def hosting(program, state_dir, listener=None):
    async with run_broker(Path(program), state_dir, state_dir, "codex", (), listener) as record:
        await mesh.create_space(record.access)
        async with run_gateway(record, state_dir, "local.operator", listener):
            yield Host(record, state_dir)


@dataclass
class Host:
    record: BrokerRecord
    state_dir: Path

    async def invite(self, name, role=None, *, reusable=False):
        """Each person's actor is their name."""
        async with PeopleFile(self.state_dir).changing() as people:
            ticket = people.find_or_add(name, name).add_ticket(role, reusable=reusable)
        invitation = mesh.Invitation(name, ticket, name, role, self.record.pin)
        return mesh.Access((self.record.gateway_address,), "main", invitation)

    async def revoke(self, name):
        async with PeopleFile(self.state_dir).changing() as people:
            people.named(name).removed_at = 1
        await disconnect_removed(self.record)

    async def dial(self):
        socket = await anyio.connect_tcp("127.0.0.1", self.record.gateway_port)
        assert self.record.token.encode() not in await socket.receive()
        return socket

    @asynccontextmanager
    async def raw(self, access=None):
        """A TLS connection, which has logged in if there is an `access`."""
        context = pinning.trusting(self.record.pin)
        async with await self.dial() as socket:
            how = {"server_side": False, "ssl_context": context, "standard_compatible": False}
            client = Raw(await TLSStream.wrap(socket, **how))
            if access:
                login = await login_for(access, "raw").options()
                options = json.dumps({"user": login["user"], "pass": login["password"]})
                assert await client.says(f"CONNECT {options}\r\n".encode()) == b""
            yield client


class Raw:
    def __init__(self, stream):
        self._stream, self._incoming = stream, BufferedByteReceiveStream(stream)

    async def says(self, lines):
        """Send lines and a ping. Return what came before the pong, or before a fatal error."""
        await self._stream.send(lines + b"PING\r\n")
        heard = b""
        with anyio.fail_after(PATIENCE):
            while (frame := await read_frame(self._incoming)) != b"PONG\r\n":
                if frame != b"PING\r\n":
                    heard += frame
                if frame.startswith(b"-ERR") and b"Permissions" not in frame:
                    break
        return heard


def pub(subject, body=b"", reply="_INBOX_eve.a", headers=b""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    if not headers:
        return f"PUB {subject} {reply} {len(body)}\r\n".encode() + body + b"\r\n"
    block = b"NATS/1.0\r\n" + headers + b"\r\n\r\n"
    line = f"HPUB {subject} {reply} {len(block)} {len(block) + len(body)}\r\n"
    return line.encode() + block + body + b"\r\n"


def create(stream, name, subject, /, **config):
    config = {"name": name, "filter_subject": subject, "ack_policy": "none"} | config
    body = {"stream_name": config.pop("stream_name", stream), "config": config}
    return pub(f"$JS.API.CONSUMER.CREATE.{stream}.{name}.{subject}", body)


UID = "0" * 32
EVES, ADAS = f"dm_local-eve-{UID}", f"dm_local-ada-{UID}"
TO_EVE, TO_ADA = "cotal.main.inst.local.eve.>", "cotal.main.inst.local.ada.>"
DM, PRESENCE = "cotal.main.inst.local.ada.local.eve", "KV_cotal_presence_main"
MESSAGE = {"id": "1", "from": {"id": "local.eve"}, "parts": []}
PULL = {"batch": 1, "expires": 10**6}
QUEUE = {"durable_name": "svc_review", "ack_policy": "explicit", "ack_wait": 60 * 10**9}
OWN_KEY = {"last_by_subj": "$KV.cotal_presence_main.local.eve"}

ALLOWED = [
    pub(DM, MESSAGE, headers=b"Nats-Msg-Id: 1"),
    pub("cotal.main.chat.local.eve.general", MESSAGE),
    pub("cotal.main.svc.review.local.eve", MESSAGE),
    pub("$KV.cotal_presence_main.local.eve", {"card": {}}),
    pub(f"$JS.API.DIRECT.GET.{PRESENCE}", OWN_KEY),
    create("DM_main", EVES, TO_EVE, deliver_subject="_INBOX_eve.b"),
    create("TASK_main", "svc_review", "cotal.main.svc.review.>", **QUEUE),
    pub(f"$JS.API.CONSUMER.MSG.NEXT.DM_main.{EVES}", PULL),
    pub(f"$JS.ACK.DM_main.{EVES}.1.1.1.1.0", b"+ACK"),
    pub("$JS.API.STREAM.INFO.DM_main"),
    pub("$JS.API.STREAM.MSG.GET.DM_main", {"seq": 1, "next_by_subj": TO_EVE}),
    b"SUB cotal.main.chat.*.*.team.>  7\r\nUNSUB 7 \r\n",
]
"""What eve, who holds the role `review`, may send. Each forbidden line is near one of these."""

FORBIDDEN = {
    "another's DMs": b"SUB cotal.main.inst.> 1\r\n",
    "everything": b"SUB > 1\r\n",
    "another's inbox": b"SUB _INBOX_ada.a.* 1\r\n",
    "an inbox with her prefix": b"SUB _INBOX_eve2.a 1\r\n",
    "anycasts": b"SUB cotal.main.svc.> 1\r\n",
    "a malformed pattern": b"SUB cotal.main.chat.*.*.>.a 1\r\n",
    "a DM as another": pub("cotal.main.inst.local.bo.local.ada", MESSAGE),
    "a post as another": pub("cotal.main.chat.local.ada.general", MESSAGE),
    "an anycast as another": pub("cotal.main.svc.review.local.ada", MESSAGE),
    "a DM to a wildcard": pub("cotal.main.inst.*.*.local.eve", MESSAGE),
    "another's presence": pub("$KV.cotal_presence_main.local.ada", {"card": {}}),
    "a huge presence": pub("$KV.cotal_presence_main.local.eve", {"card": {}, "a": "a" * 40_000}),
    "the channel registry": pub("$KV.cotal_channels_main.general", {}),
    "an answer to another": pub("_INBOX_ada.a"),
    "the gateway's own subject": pub("cotal-codex.people-changed"),
    "an editor's call": pub("cotal.main.ep.prin.agent.local.codex", {}),
    "a body that is no message": pub(DM, b"[]"),
    "a message with no sender": pub(DM, {"id": "1"}),
    "a rollup of the roster": pub(
        "$KV.cotal_presence_main.local.eve", {"card": {}}, headers=b"Nats-Rollup: all"
    ),
    "a second header": pub(DM, MESSAGE, headers=b"Nats-Msg-Id: 1\r\nNats-Rollup: all"),
    "a header on a request": pub("$JS.API.INFO", headers=b"Nats-Request-Info: {}"),
    "a purge by an ack": pub(DM, MESSAGE, reply="$JS.API.STREAM.PURGE.DM_main"),
    "a stored body aimed at a DM": pub(
        f"$JS.API.DIRECT.GET.{PRESENCE}", OWN_KEY, reply="cotal.main.inst.local.bo.local.ada"
    ),
    "a purge": pub("$JS.API.STREAM.PURGE.DM_main"),
    "a new stream": pub("$JS.API.STREAM.CREATE.X", {"name": "X"}),
    "a stored DM": pub("$JS.API.STREAM.MSG.GET.DM_main", {"seq": 1}),
    "a search of another's": pub(
        "$JS.API.STREAM.MSG.GET.DM_main", {"seq": 1, "next_by_subj": TO_ADA}
    ),
    "a removal of another": pub("cotal-codex.removals", {"principals": ["local.ada"]}),
    "who writes to whom": pub("$JS.API.STREAM.INFO.DM_main", {"subjects_filter": ">"}),
    "the consumers": pub("$JS.API.CONSUMER.LIST.DM_main"),
    "a pull of another's": pub(f"$JS.API.CONSUMER.MSG.NEXT.DM_main.{ADAS}", PULL),
    "a look at another's": pub(f"$JS.API.CONSUMER.INFO.DM_main.{ADAS}"),
    "deleting another's": pub(f"$JS.API.CONSUMER.DELETE.DM_main.{ADAS}"),
    "an ack of another's": pub(f"$JS.ACK.DM_main.{ADAS}.1.1.1.1.0", b"+ACK"),
    "an ack in the long form": pub(f"$JS.ACK.DM_main.{EVES}.DM_main.{ADAS}.1.1.1.1.0", b"+ACK"),
    "an ack that pulls": pub(f"$JS.ACK.DM_main.{EVES}.1.1.1.1.0", b"+NXT"),
    "another's name": create("DM_main", ADAS, TO_EVE),
    "another's filter": create("DM_main", EVES, TO_ADA),
    "a filter in the body": create("DM_main", EVES, TO_EVE, filter_subject=TO_ADA),
    "more filters": create("DM_main", EVES, TO_EVE, filter_subjects=[TO_ADA]),
    "a stream in the body": create("DM_main", EVES, TO_EVE, stream_name="TASK_main"),
    "another's durable name": create("DM_main", EVES, TO_EVE, durable_name=ADAS),
    "delivery elsewhere": create("DM_main", EVES, TO_EVE, deliver_subject="_INBOX_ada.a"),
    "a key in capitals": create("DM_main", EVES, TO_EVE, Deliver_Subject="_INBOX_ada.a"),
    "a flood of heartbeats": create("DM_main", EVES, TO_EVE, idle_heartbeat=1),
    "a nameless reader": create(PRESENCE, "roster_1", "$KV.cotal_presence_main.>"),
    "another role's queue": pub("$JS.API.CONSUMER.MSG.NEXT.TASK_main.svc_deploy", PULL),
    "deleting her role's queue": pub("$JS.API.CONSUMER.DELETE.TASK_main.svc_review"),
    "tuning her role's queue": create(
        "TASK_main", "svc_review", "cotal.main.svc.review.>", **QUEUE, inactive_threshold=1
    ),
}
