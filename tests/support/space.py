"""A space as its administrator sees it, through plain nats-py."""

import base64
import json
import secrets
import sys
import time
import uuid
from contextlib import suppress

import anyio
import nats

import mesh
from mesh.layout import stream_configs
from mesh.subjects import Space
from tests.support.daemon import Daemon
from tests.support.operator import Key, Seat, sender_grants
from tests.support.waiting import PATIENCE

USER = "u_" + "a" * 26


class OpenSpace:
    """Streams go by their kind (`DM`, `CHAT`, `TASK`, `DLV`) or by their full name."""

    name = "main"
    authenticated = False

    def __init__(self, broker):
        self.broker = broker
        self.access = mesh.Access((broker.url,), self.name)
        self._admin = None
        self._admin_options = {}

    async def __aenter__(self):
        await self.create()
        return self

    async def __aexit__(self, *_):
        if self._admin:
            with suppress(OSError):
                await self._admin.close()

    async def create(self):
        await mesh.create_space(self.access)

    async def admit(
        self, name, kind="agent", role=None, channels=(), may_post=None, ack_wait=None, **more
    ):
        """Provision a member, whose inbox collects from now on. Returns its access and itself."""
        member = mesh.Member(
            name,
            kind,
            role,
            actor=secrets.token_hex(8),
            lifecycle_uid=secrets.token_hex(16),
            channels=tuple(channels),
            may_post=None if may_post is None else tuple(may_post),
            **more,
        )
        await self.provision(member, ack_wait)
        return self.access, member

    def principal(self, member):
        return f"local.{member.actor}"

    def consumer(self, kind, member):
        """The stream and the name of a member's `dm`, `dlv` or `svc` consumer."""
        if kind == "svc":
            return f"TASK_{self.name}", f"svc_{member.role}"
        key = f"{self.principal(member).replace('.', '-')}-{member.lifecycle_uid}"
        return f"{kind.upper()}_{self.name}", f"{kind}_{key}"

    async def unacked(self, member):
        """How many DMs, anycasts and backstop copies it has yet to settle, delivered or not."""
        total = 0
        for kind in ("dm", "dlv", "svc"):
            info = await self.api("CONSUMER.INFO.{}.{}".format(*self.consumer(kind, member)))
            if "error" not in info:
                total += info["num_ack_pending"] + info["num_pending"]
            else:
                assert kind != "dm", info
        return total

    async def settled(self, member):
        """Wait until nothing is unacked."""
        with anyio.fail_after(PATIENCE):
            while await self.unacked(member):  # noqa: ASYNC110 (the broker has no event for it)
                await anyio.sleep(0.02)

    async def stored(self, stream):
        """Every well-formed message that the stream holds, in order."""
        messages = []
        for record in await self.stored_raw(stream):
            with suppress(mesh.Invalid):
                messages.append(mesh.Message.from_json(record["data"]))
        return messages

    async def stored_raw(self, stream):
        """The stream's records, with `subject`, `seq`, and as bytes `hdrs` and `data`."""
        stream = stream if "_" in stream else f"{stream}_{self.name}"
        records, query = [], {"seq": 1, "next_by_subj": ">"}
        while record := (await self.api(f"STREAM.MSG.GET.{stream}", query)).get("message"):
            decoded = {key: base64.b64decode(record.get(key, "")) for key in ("hdrs", "data")}
            records.append(record | decoded)
            query["seq"] = record["seq"] + 1
        return records

    def envelope(self, sender, text, **fields):
        """A message as another client would write it, to spoil and give to `publish_raw`."""
        return {
            "id": str(uuid.uuid4()),
            "ts": int(time.time() * 1000),
            "space": self.name,
            "from": {"id": sender, "name": sender.partition(".")[2]},
            "parts": [{"kind": "text", "text": text}],
            **fields,
        }

    async def publish_raw(self, subject, body, headers=None):
        """Store bytes, text, or anything else as JSON."""
        body = body if isinstance(body, bytes | str) else json.dumps(body)
        data = body if isinstance(body, bytes) else body.encode()
        await (await self.admin()).jetstream().publish(subject, data, PATIENCE, headers=headers)

    async def register(self, channel, **entry):
        await self.publish_raw(f"$KV.cotal_channels_{self.name}.{channel}", entry)

    async def api(self, call, body=None):
        """A JetStream API call. An error is returned like any other answer."""
        data = json.dumps(body).encode() if body else b""
        with anyio.fail_after(PATIENCE):
            while True:
                # The first call after a restart may go out on the connection that it cut.
                with suppress(nats.errors.TimeoutError):
                    answer = await (await self.admin()).request(f"$JS.API.{call}", data, 2)
                    return json.loads(answer.data)

    async def admin(self):
        """A connection that may do anything, and follows the broker through restarts."""
        self._admin = self._admin or await nats.connect(
            list(self.access.servers),
            error_cb=_ignore,
            connect_timeout=PATIENCE,
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.05,
            **self._admin_options,
        )
        return self._admin

    async def provision(self, member, ack_wait=None):
        prefix, principal = f"cotal.{self.name}", self.principal(member)
        last = (await self.api(f"STREAM.INFO.DM_{self.name}"))["state"]["last_seq"]
        start = {"deliver_policy": "by_start_sequence", "opt_start_seq": last + 1} if last else {}
        await self._add("dm", member, f"{prefix}.inst.{principal}.>", ack_wait, **start)
        if member.role:
            await self._add("svc", member, f"{prefix}.svc.{member.role}.>", ack_wait)

    async def _add(self, kind, member, subject, ack_wait, **config):
        stream, name = self.consumer(kind, member)
        if "error" in await self.api(f"CONSUMER.INFO.{stream}.{name}"):
            config |= {"durable_name": name, "filter_subject": subject, "ack_policy": "explicit"}
            config["ack_wait"] = int((ack_wait or 60) * 1e9)
            request = {"stream_name": stream, "config": config}
            created = await self.api(f"CONSUMER.DURABLE.CREATE.{stream}.{name}", request)
            assert "error" not in created, created


class AuthSpace(OpenSpace):
    """Unless told otherwise, a member may read the channels that it joins, and post anywhere."""

    authenticated = True

    def __init__(self, broker, operator, *, later):
        super().__init__(broker)
        self.operator = operator
        self.later = later
        self.daemon = Daemon(self)
        self.seats = {}
        """By principal. Change one, then `resign` its member."""
        self._keys = {}
        admin = operator.mint(broker.folder / "admin.creds", Key())
        self._admin_options = {"user_credentials": admin}

    async def __aenter__(self):
        await self.create()
        await self.daemon.start()
        return self

    @property
    def violations(self):
        return [line for line in self.broker.log.splitlines() if "Violation" in line]

    async def create(self):
        """What `cotal up` does. After a restart it brings back the presence bucket."""
        configs = stream_configs(Space(self.name))
        bucket = f"cotal_delivery_{self.name}"
        lease = {"name": f"KV_{bucket}", "subjects": [f"$KV.{bucket}.>"]}
        for config in (*configs.values(), configs[f"KV_cotal_channels_{self.name}"] | lease):
            created = await self.api(f"STREAM.CREATE.{config['name']}", config)
            assert "error" not in created, created
        await self.register("=defaults", deliveryClass="durable")

    async def admit(
        self,
        name,
        kind="agent",
        role=None,
        channels=(),
        may_post=None,
        ack_wait=None,
        *,
        may_read=None,
        lifetime=24 * 3600,
        provision=True,
        user_mode=False,
        **more,
    ):
        """In `user_mode` the sentinel holds the grants: no auth callout issues them here."""
        key, uid = Key(), secrets.token_hex(16)
        owner, actor = (USER, secrets.token_hex(8)) if user_mode else ("local", key.public)
        read = tuple(channels if may_read is None else may_read)
        post = (">",) if may_post is None else tuple(may_post)
        seat = Seat(self.name, owner, actor, uid, role, read, post, self.later)
        self.seats[seat.principal], self._keys[actor] = seat, key
        member = mesh.Member(name, kind, role, actor, uid, tuple(channels), **more)
        if provision:
            await self.provision(member, ack_wait)
        auth = (
            self._user(seat, lifetime) if user_mode else mesh.Creds(self.resign(member, lifetime))
        )
        return mesh.Access(self.access.servers, self.name, auth), member

    def admit_sender(self):
        """Access with a person's one-shot credential."""
        key = Key()
        path = self.broker.folder / f"{key.public}.creds"
        self.operator.mint(path, key, sender_grants(self.name, key.public), lifetime=300)
        return mesh.Access(self.access.servers, self.name, mesh.Creds(path))

    def resign(self, member, lifetime=24 * 3600, age=0):
        """Write the member's creds file anew, in place. Returns its path."""
        path = self.broker.folder / f"{member.actor}.creds"
        grants = self.seats[self.principal(member)].grants()
        return self.operator.mint(path, self._keys[member.actor], grants, lifetime, age)

    def principal(self, member):
        return next(seat.principal for seat in self.seats.values() if seat.actor == member.actor)

    def _user(self, seat, lifetime):
        # The inbox's name holds a nonce that is not known yet, so any short subject is let in.
        grants = seat.grants(inboxes=["*.*", "*.*.*"])
        path = self.broker.folder / f"{seat.actor}.sentinel"
        sentinel = self.operator.mint(path, self._keys[seat.actor], grants)
        command = bearer_command(seat.owner, seat.actor, lifetime)
        return mesh.UserAuth(seat.owner, seat.actor, sentinel, command)

    async def provision(self, member, ack_wait=None):
        await super().provision(member, ack_wait)
        seat = self.seats[self.principal(member)]
        if seat.read or not self.later:
            await self._add(
                "dlv", member, f"cotal.{self.name}.dlv.{seat.principal}.{seat.uid}", ack_wait
            )


def bearer_command(owner, actor, lifetime):
    """A command that prints a fresh, unsigned bearer token each time."""
    program = (
        "import base64, json, time; now = time.time(); "
        f"claims = dict(sub={owner!r}, act=dict(actor={actor!r}), iat=now, exp=now + {lifetime}); "
        "print('e30', base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().strip('='), "
        "'unsigned', sep='.')"
    )
    return (sys.executable, "-I", "-S", "-c", program)


async def _ignore(error):
    """Tests cut this connection on purpose."""
