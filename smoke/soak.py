"""Requests and faults in a seeded order, then an audit of what the broker and the disk hold.

python -m smoke.soak --messages 20000 --faults 600
"""

import argparse
import base64
import itertools
import json
import random
import re
import sys
import tempfile
import time
from dataclasses import replace
from pprint import pprint

import anyio

from mesh.tasks import Signal, background
from smoke.audit import ACK_WAIT, Evidence, audit, closed_by
from smoke.mishaps import Mishaps
from smoke.provider import Provider
from tests.mesh.relay import relay_to
from tests.support.broker import Broker
from tests.support.folders import scratch_folder
from tests.support.machine import repository
from tests.support.model import ScriptedModel
from tests.support.peer import gather
from tests.support.space import OpenSpace

BACKLOG = 8
"""Open requests for each scope, beyond which the senders wait."""
STALL = 120
"""Seconds without an outcome, after which the run ends and reports what is unanswered."""


class Tap:
    """Stands for a relay's record of what a peer receives, and notes each anycast in it."""

    ANYCAST = re.compile(rb'"id": "(request-\d+)"[^\n]*"toService"')

    def __init__(self, peer, deliveries):
        self.peer, self.deliveries, self.rest = peer, deliveries, b""

    def __iadd__(self, chunk):
        lines, _, self.rest = (self.rest + chunk).rpartition(b"\n")
        now = int(time.time() * 1000) / 1000  # As coarse as a message's date.
        for id in self.ANYCAST.findall(lines):
            self.deliveries.setdefault(id.decode(), []).append((now, self.peer))
        return self


class Soak:
    def __init__(self, team, seed, scopes):
        self.team = team
        self.space = team.space
        self.seed = seed
        self.plan = random.Random(seed)
        self.people = [f"local.person{number}" for number in range(scopes - scopes // 5)]
        self.channels = [f"room{number}" for number in range(scopes // 5)]
        self.numbers = itertools.count()
        self.evidence = Evidence()
        self.open = set()
        self.closings = Signal()
        self.read_to = {"DM": 0, "CHAT": 0}

    async def run(self, relays, messages, faults):
        repository(self.team.workspace)
        links = {await self.join(name, relay): relay for name, relay in relays.items()}
        provider = Provider(self.team.model, self.evidence, self.seed)
        self.mishaps = Mishaps(self.space, links, provider, self.evidence, self.seed, self.send)
        async with background() as tasks:
            for peer in links:
                tasks.start_soon(self.mishaps.keep_running, peer)
            with anyio.move_on_after(STALL) as self.patience:
                tasks.start_soon(self.follow)
                await self.send_all(messages, faults)
                await self.closings.until(lambda: not self.open)
                await self.until_settled()
        for peer in links:
            self.mishaps.read_log(peer)
            self.evidence.folders += peer.state_dir.glob("copies/*")
            self.evidence.folders += peer.state_dir.glob("scratch/*")
            self.evidence.folders += peer.state_dir.glob("tmp/*")
        await self.read_streams()
        report = audit(self.evidence)
        report.problems += provider.problems + self.mishaps.problems
        if self.patience.cancelled_caught:
            report.problems.append(f"stalled; unacked: {await self.unsettled()}")
        if report.problems or report.unanswered:
            self.leave_a_trace()
        return report

    def leave_a_trace(self):
        seen = self.evidence
        lines = [*self.mishaps.logs, *seen.mishaps, *seen.messages, *seen.deliveries.items()]
        with tempfile.NamedTemporaryFile("w", prefix="soak-", suffix=".log", delete=False) as file:
            print(*lines, sep="\n", file=file)
        print(f"The logs, faults and messages are in {file.name}", file=sys.stderr)

    async def join(self, name, relay):
        options = {"role": "coder", "channels": self.channels, "ack_wait": ACK_WAIT}
        peer = await self.team.process(name, start=False, turns_per_hour=10**6, **options)
        peer.settings = replace(peer.settings, access=relay.reroute(peer.settings.access))
        self.evidence.peers[peer.principal] = name
        relay.received = Tap(peer.principal, self.evidence.deliveries)
        await peer.start()
        return peer

    async def send_all(self, messages, faults):
        moments = set(self.plan.sample(range(messages), faults))
        backlog = BACKLOG * (len(self.people) + len(self.channels))
        async with anyio.create_task_group() as striking:
            for number in range(messages):
                kind = self.plan.choices(["dm", "anycast", "mention"], [6, 2, 2])[0]
                cancel = kind != "anycast" and self.plan.random() < 0.01
                await self.send(self.plan.choice(self.team.peers), kind, cancel=cancel)
                if number in moments:
                    await striking.start(self.mishaps.strike)
                await self.closings.until(lambda: len(self.open) < backlog)
                if number % 1000 == 999:
                    print(f"{number + 1} sent", file=sys.stderr)

    async def send(self, peer, kind="dm", *, cancel=False):
        number, to = next(self.numbers), peer.principal
        whim = random.Random(f"{self.seed} {number}")
        sender, room = whim.choice(self.people), whim.choice(self.channels)
        mention = {"channel": room, "mentions": [peer.settings.member.name]}
        subject, scope, fields = {
            "dm": (f"inst.{to}.{sender}", sender, {"to": to}),
            "anycast": (f"svc.coder.{sender}", sender, {"toService": "coder"}),
            "mention": (f"chat.{sender}.{room}", room, mention),
        }[kind]
        subject, id = f"cotal.{self.space.name}.{subject}", f"request-{number}"
        async with self.mishaps.broker_is_spared:
            text = "/cancel" if cancel else f"<{scope}|{number}>"
            body = self.space.envelope(sender, text, id=id, **fields)
            self.open.add(id)
            await self.space.publish_raw(subject, body, {"Nats-Msg-Id": id})
        if kind == "anycast":  # The work queue deletes what is acked, so the audit needs a copy.
            self.evidence.messages.append((subject, body))

    async def follow(self):
        while True:
            await self.read_streams()
            await anyio.sleep(0.05)

    async def read_streams(self):
        """As they grow, since a channel keeps only its latest messages."""
        for stream in self.read_to:
            while record := await self.next_record(stream):
                self.read_to[stream] = record["seq"]
                body = json.loads(base64.b64decode(record["data"]))
                self.evidence.messages.append((record["subject"], body))
                if closed := self.open.intersection(closed_by(body)):
                    self.open -= closed
                    self.patience.deadline = anyio.current_time() + STALL
                    self.closings.fire()

    async def next_record(self, stream):
        query = {"seq": self.read_to[stream] + 1, "next_by_subj": ">"}
        async with self.mishaps.broker_is_spared:
            answer = await self.space.api(f"STREAM.MSG.GET.{stream}_{self.space.name}", query)
        return answer.get("message")

    async def until_settled(self):
        """A second outcome could still come from a peer that holds a request.

        Once killed, server 2.9 can count for good an anycast that it has deleted. So it is enough
        that nothing has been renewed or acked for as long as a redelivery would take.
        """
        acks = await (await self.space.admin()).subscribe("$JS.ACK.>")
        quiet_since, heard = time.monotonic(), 0
        while unsettled := await self.unsettled():
            if heard != (heard := acks.delivered):
                quiet_since = time.monotonic()
            if unsettled == {"anycasts in hand"} and time.monotonic() > quiet_since + 2 * ACK_WAIT:
                return
            await anyio.sleep(0.1)

    async def unsettled(self):
        found = set()
        for peer in self.team.peers:
            for kind, what in {"dm": "DMs", "svc": "anycasts"}.items():
                stream, name = self.space.consumer(kind, peer.settings.member)
                state = await self.space.api(f"CONSUMER.INFO.{stream}.{name}")
                counts = {"in hand": state["num_ack_pending"], "to take": state["num_pending"]}
                found |= {f"{what} {where}" for where, count in counts.items() if count}
        return found


async def soak(*, seed, messages, faults, scopes):
    with scratch_folder() as folder, Broker(folder / "broker") as broker:
        async with (
            OpenSpace(broker) as space,
            ScriptedModel() as model,
            relay_to(broker) as first,
            relay_to(broker) as second,
            gather(space, model, folder) as team,
        ):
            relays = {"codex": first, "colleague": second}
            return await Soak(team, seed, scopes).run(relays, messages, faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seed": 1, "messages": 20_000, "faults": 600, "scopes": 50}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    began = time.monotonic()
    report = anyio.run(lambda: soak(**vars(parser.parse_args())))
    pprint(report, width=120)
    print(f"{time.monotonic() - began:.0f} s")
    raise SystemExit(bool(report.problems or report.unanswered))


if __name__ == "__main__":
    main()
