"""Sets the soak up, sends its requests and faults, and gathers the evidence."""

import base64
import json
import os
import random
import re
import sys
import tempfile
import time
from dataclasses import replace
from unittest import mock
from urllib.parse import urlsplit

import anyio
from structlog.testing import capture_logs

import mesh
from mesh.tasks import Signal, background
from smoke.soak.audit import audit, closed_by
from smoke.soak.evidence import ACK_WAIT, Evidence
from smoke.soak.gateway import gateway_to
from smoke.soak.mishaps import Mishaps
from smoke.soak.project import Project
from smoke.soak.provider import Provider
from smoke.soak.senders import ROLE, Senders
from tests.mesh.relay import relay_to
from tests.support.broker import Broker
from tests.support.folders import scratch_folder
from tests.support.model import ScriptedModel
from tests.support.peer import gather
from tests.support.space import OpenSpace

BACKLOG = 150
"""Open requests, beyond which the senders wait. With a burst, it is under a scope's limit."""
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
    def __init__(self, team, gateway, seed, scopes):
        self.team = team
        self.space = team.space
        self.gateway = gateway
        self.seed = seed
        self.plan = random.Random(f"faults {seed}")
        self.project = Project(team.workspace)
        self.evidence = Evidence(project=self.project.folder, remote=self.project.remote)
        self.provider = Provider(team.model, self.evidence, seed)
        self.senders = Senders(self.space, gateway, self.provider, self.evidence, seed, scopes)
        self.links = {}
        self.closings = Signal()
        self.read_to = {"DM": 0, "CHAT": 0}

    async def add_direct_peer(self, link):
        """One that is on the broker itself, and works from the remote."""
        peer = await self.add_peer("codex", link, tapped=link)
        peer.flags = ["--remote=origin"]
        self.evidence.pushers.add(peer.principal)

    async def add_guest_peer(self, link, behind_gateway):
        """One that has an invitation, and works from the operator's folder."""
        self.guest = peer = await self.add_peer("guest", link, tapped=behind_gateway)
        access = await self.gateway.invite("guest", peer.settings.member.actor, ROLE)
        peer.flags = [f"--link={mesh.Link(link.reroute(access))}"]

    async def add_peer(self, name, link, tapped):
        options = {"role": ROLE, "channels": self.senders.channels, "ack_wait": ACK_WAIT}
        peer = await self.team.process(name, start=False, turns_per_hour=10**6, **options)
        peer.settings = replace(peer.settings, access=link.reroute(peer.settings.access))
        self.evidence.peers[peer.principal] = name
        self.links[peer] = link
        tapped.received = Tap(peer.principal, self.evidence.deliveries)
        return peer

    async def run(self, messages, faults, burst, enough):
        parts = (self.provider, self.project, self.senders, self.evidence)
        self.mishaps = Mishaps(self.space, self.links, *parts, self.seed)
        async with anyio.create_task_group() as starting:
            for peer in self.links:
                starting.start_soon(peer.start)
        async with background() as tasks:
            for peer in self.links:
                tasks.start_soon(self.mishaps.keep_running, peer)
            await self.senders.arrive(self.guest, tasks)
            with anyio.move_on_after(STALL) as self.patience:
                tasks.start_soon(self.follow)
                await self.send_all(messages, faults, burst, enough)
                await self.closings.until(lambda: not self.senders.open)
                await self.until_settled()
        for peer in self.links:
            self.mishaps.read_log(peer)
            self.evidence.folders += peer.state_dir.glob("copies/*")
            self.evidence.folders += peer.state_dir.glob("scratch/*")
            self.evidence.folders += peer.state_dir.glob("tmp/*")
        await self.read_streams()
        report = audit(self.evidence)
        report.problems += self.provider.problems + self.mishaps.problems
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

    async def send_all(self, messages, faults, burst, enough):
        moments = sorted(self.plan.sample(range(messages), faults), reverse=True)
        sent = 0
        async with anyio.create_task_group() as striking:
            while sent < messages and not enough.is_set():
                before = sent
                sent += await self.senders.burst(self.plan.choice(self.team.peers), 2 * burst - 1)
                while moments and moments[-1] < sent:
                    moments.pop()
                    await striking.start(self.mishaps.strike)
                await self.closings.until(lambda: len(self.senders.open) < BACKLOG)
                if sent // 1000 > before // 1000:
                    print(f"{time.strftime('%X')}: {sent} sent", file=sys.stderr)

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
                for id in self.senders.open.keys() & closed_by(body):
                    del self.senders.open[id]
                    self.patience.deadline = anyio.current_time() + STALL
                    self.closings.fire()

    async def next_record(self, stream):
        query = {"seq": self.read_to[stream] + 1, "next_by_subj": ">"}
        async with self.senders.broker_is_spared:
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


async def soak(*, seed, messages, faults, scopes, burst, enough=None):
    """`burst` is the mean length of a run of messages. The event `enough` ends the sending."""
    with (
        scratch_folder() as folder,
        Broker(folder / "broker") as broker,
        mock.patch.dict(os.environ, XDG_STATE_HOME=str(folder / "colleagues")),
        capture_logs() as gateways_log,
    ):
        async with (
            OpenSpace(broker) as space,
            ScriptedModel() as model,
            relay_to(broker) as direct_link,
            relay_to(broker) as behind_gateway,
            gateway_to(urlsplit(behind_gateway.url).port, folder / "host") as gateway,
            relay_to(gateway) as guests_link,
            gather(space, model, folder) as team,
        ):
            run = Soak(team, gateway, seed, scopes)
            await run.add_direct_peer(direct_link)
            await run.add_guest_peer(guests_link, behind_gateway)
            report = await run.run(messages, faults, burst, enough or anyio.Event())
    report.problems += [str(entry) for entry in gateways_log if entry.get("exc_info")]
    return report
