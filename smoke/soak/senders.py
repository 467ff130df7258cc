"""Those who write to the soak's peers: people on the broker, and colleagues at its gateway."""

import itertools
import json
import random
import time

import anyio

import mesh
from smoke.soak.evidence import COLLEAGUE, Mishap
from smoke.soak.gateway import Colleague

ROLE = "coder"
KINDS = {"dm": 6, "anycast": 2, "mention": 2}
ENDINGS = {None: 75, "/commit": 18, "/new": 3, "/sync": 2, "/cancel": 2}
"""What follows a burst of DMs or mentions, by weight."""


class Senders:
    def __init__(self, space, gateway, provider, evidence, seed, scopes):
        self.channels = [f"room{number}" for number in range(scopes // 5)]
        self.open = {}
        """The sender of each open anycast, and None for each other open request, by id."""
        self.broker_is_spared = anyio.Semaphore(1)
        """To hold while sending, since a sender's own retries are not on trial."""
        self._space = space
        self._gateway = gateway
        self._provider = provider
        self._evidence = evidence
        self._plans = (random.Random(f"{seed} {number}") for number in itertools.count())
        """One for each burst, so that the timing of faults changes no later one."""
        self._people = [f"local.person{number}" for number in range(scopes - 2 * (scopes // 5))]
        self._seats = scopes // 5
        self._colleagues = {}
        self._writing = anyio.Lock()
        """Held for a burst, so that nobody is revoked in the middle of theirs."""
        self._numbers, self._invitations = itertools.count(), itertools.count()

    async def arrive(self, guest, tasks):
        """`guest` is the peer that has an invitation, and so hears of removals."""
        self._guest, self._tasks = guest, tasks
        for _ in range(self._seats):
            await self._invite()

    async def burst(self, peer, most):
        """Send a run of messages to one scope, and perhaps a command. Returns how many."""
        plan = next(self._plans)
        kind, ending = (plan.choices([*each], each.values())[0] for each in (KINDS, ENDINGS))
        count, room = plan.randint(1, most), plan.choice(self.channels)
        if kind == "anycast":  # A peer takes one at a time, so each costs a turn.
            count, ending = 1, None
        async with self._writing:
            sender = plan.choice([*self._people, *self._colleagues])
            tags = [await self._send(sender, kind, peer, room) for _ in range(count)]
            if ending == "/commit":
                self._provider.to_write.add(tags[-1])
            if ending:
                await self._send(sender, kind, peer, room, ending)
        return count + bool(ending)

    async def prompt(self, peer):
        await self._send(self._people[0], "dm", peer)

    async def revoke_one(self, after):
        """Revoke a colleague whose turn would never end otherwise, and invite another."""
        principal, to = next(iter(self._colleagues)), mesh.Direct(self._guest.principal)
        colleague = self._colleagues[principal]
        async with self._writing:
            self._provider.endless.add(await self._send(principal, "dm", self._guest))
            del self._colleagues[principal]
        await anyio.sleep(after)
        async with self.broker_is_spared:
            began = time.time()
            await self._gateway.revoke(colleague.name)
            await colleague.is_shut_out.wait()
            self._evidence.removals[principal] = Mishap("revoke", (), began, time.time())
            await colleague.try_again(to, "Am I still in?")
            await self._invite()
        self.open = {id: sender for id, sender in self.open.items() if sender != principal}

    async def _invite(self):
        actor = f"{COLLEAGUE}{next(self._invitations)}".removeprefix("local.")
        colleague = Colleague(await self._gateway.invite(actor, actor))
        await self._tasks.start(colleague.stay)
        self._colleagues[colleague.principal] = colleague

    async def _send(self, sender, kind, peer, room=None, command=None):
        """Returns the request's tag, which is its text, or the message of its `/commit`."""
        number, to = next(self._numbers), peer.principal
        mention = {"channel": room, "mentions": [peer.settings.member.name]}
        subject, scope, fields = {
            "dm": (f"inst.{to}.{sender}", sender, {"to": to}),
            "anycast": (f"svc.{ROLE}.{sender}", sender, {"toService": ROLE}),
            "mention": (f"chat.{sender}.{room}", room, mention),
        }[kind]
        subject, id = f"cotal.{self._space.name}.{subject}", f"request-{number}"
        tag = f"<{scope}|{number}>"
        text = f"/commit {tag}" if command == "/commit" else command or tag
        async with self.broker_is_spared:
            body = self._space.envelope(sender, text, id=id, **fields)
            self.open[id] = sender if kind == "anycast" else None
            if colleague := self._colleagues.get(sender):
                await colleague.publish(mesh.Message.from_json(json.dumps(body).encode()))
            else:
                await self._space.publish_raw(subject, body, {"Nats-Msg-Id": id})
        if kind == "anycast":  # The work queue deletes what is acked, so the audit needs a copy.
            self._evidence.messages.append((subject, body))
        return tag
