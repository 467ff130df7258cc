"""A double of Cotal's delivery daemon: durable memberships, backstop copies, and takes.

Unlike the real one it copies posts from a live subscription, and forgets when it stops.
"""

import json
import uuid

PRINCIPAL = "local.delivery"


class Daemon:
    def __init__(self, space):
        self.memberships = {}
        """Generations, by (principal, channel)."""
        self.takes = []
        """Every take that was asked for."""
        self.verdicts = []
        """Refusal codes for the next takes. Once they run out, a take is judged on its merits."""
        self._space = space
        self._prefix = f"cotal.{space.name}"
        self._subscriptions = []

    async def start(self):
        admin = await self._space.admin()
        served = {"ctl.delivery.*.*": self._control, "take.*.*.*": self._take, "chat.>": self._copy}
        self._subscriptions = [
            await admin.subscribe(f"{self._prefix}.{subject}", cb=serve)
            for subject, serve in served.items()
        ]
        lease = {"holder": PRINCIPAL, "since": 0, "ready": True}
        await self._space.publish_raw(f"$KV.cotal_delivery_{self._space.name}.lease.0", lease)

    async def stop(self):
        while self._subscriptions:
            await self._subscriptions.pop().unsubscribe()
        await self._space.api("INFO")

    async def notify(self, principal, text, sender=PRINCIPAL):
        """DM a notice, as the daemon does when a request is taken."""
        parts = [
            {"kind": "text", "text": text},
            {"kind": "data", "data": {"cotalAnycastNotice": {"state": "taken"}}},
        ]
        notice = self._space.envelope(sender, text, to=principal, parts=parts)
        await self._space.publish_raw(f"{self._prefix}.inst.{principal}.{sender}", notice)

    async def _control(self, msg):
        request = json.loads(msg.data)
        membership = request["from"]["id"], request["args"]["channel"]
        if request["op"] == "durableJoin":
            generation = self.memberships.setdefault(membership, uuid.uuid4().int % 1000)
            await _answer(msg, ok=True, data={"durable": True, "generation": generation})
        elif self.memberships.get(membership) == request["args"]["generation"]:
            del self.memberships[membership]
            await _answer(msg, ok=True, data={"channel": membership[1]})
        else:
            await _answer(msg, ok=False, error="stale generation")

    async def _take(self, msg):
        self.takes.append(take := json.loads(msg.data))
        created = (await self._space.api(f"STREAM.INFO.TASK_{self._space.name}"))["created"]
        if self.verdicts:
            await _answer(msg, ok=False, code=self.verdicts.pop(0), error="as scripted")
        elif take["epoch"] != created or not msg.subject.endswith(take["from"]["id"]):
            await _answer(msg, ok=False, code="mismatch", error="another queue, or another sender")
        else:
            await _answer(msg, ok=True)

    async def _copy(self, msg):
        channel = msg.subject.split(".", 5)[5]
        frame = {"version": 1, "channel": channel, "msg": json.loads(msg.data)}
        for principal, joined in list(self.memberships):
            if channel == joined or (joined.endswith(">") and channel.startswith(joined[:-1])):
                subject = f"{self._prefix}.dlv.{principal}.{self._space.seats[principal].uid}"
                await self._space.publish_raw(subject, frame, {"Cotal-Delivery-Frame": "1"})


async def _answer(msg, **answer):
    if msg.reply.startswith(f"{msg.subject}.reply."):
        await msg.respond(json.dumps(answer).encode())
