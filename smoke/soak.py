"""Messages, cancels and kills in a seeded order, then an audit of what the broker has stored.

python -m smoke.soak --messages 10000 --faults 300
"""

import argparse
import json
import random
import re
import sys
import time
from collections import Counter
from contextlib import suppress

import anyio
import psutil

from smoke.audit import TAG, audit
from tests.support.broker import Broker
from tests.support.folders import scratch_folder
from tests.support.model import ScriptedModel
from tests.support.peer import gather
from tests.support.space import OpenSpace

ACK_WAIT = 5
"""Seconds. An anycast that a kill has cut waits this long, and upstream's 60 would be slow."""
BACKLOG = 3
"""Unsettled DMs and anycasts for each scope, beyond which the senders wait."""
DRAIN = 300


class Soak:
    def __init__(self, team, seed, scopes):
        self.team = team
        self.space = team.space
        self.plan = random.Random(seed)
        self.whims = random.Random(seed)
        self.people = [f"local.person{number}" for number in range(scopes - scopes // 5)]
        self.channels = [f"room{number}" for number in range(scopes // 5)]
        self.anycasts = []
        self.faults = Counter()
        self.problems = []

    async def run(self, messages, faults):
        self.team.model.script = self.play_the_model
        options = {"role": "coder", "channels": self.channels, "ack_wait": ACK_WAIT}
        self.peer = await self.team.process(turns_per_hour=messages, **options)
        moments = set(self.plan.sample(range(messages), faults))
        for number in range(messages):
            await self.send(number)
            if number in moments:
                await self.break_something()
            await self.wait_until(self.is_keeping_up)
            if number % 1000 == 999:
                print(f"{number + 1} sent", file=sys.stderr)
        with anyio.move_on_after(DRAIN / 2):  # Else the report names what is unanswered.
            await self.wait_until(self.is_finished, pause=0.5)
        assert await self.peer.stop() == 0
        return await self.audit()

    async def play_the_model(self, request):
        """Name the latest tags in the thread, so that a leak shows in the answer as well."""
        self.team.model.requests.clear()
        tags = list(dict.fromkeys(match[0] for match in TAG.finditer(request.everything)))
        if len({TAG.match(tag)["scope"] for tag in tags}) > 1:
            self.problems.append(f"a model request mixes scopes: {tags}")
        await anyio.sleep(self.whims.random() * 0.2)
        if self.whims.random() < 0.1:
            request.runs("true")
        else:
            request.says(" ".join(tags[-250:]))

    async def send(self, number):
        sender, peer = self.plan.choice(self.people), self.peer.principal
        kind = self.plan.choices(["dm", "anycast", "mention"], [7, 1, 2])[0]
        channel = self.plan.choice(self.channels)
        subject, scope, fields = {
            "dm": (f"inst.{peer}.{sender}", sender, {"to": peer}),
            "anycast": (f"svc.coder.{sender}", sender, {"toService": "coder"}),
            "mention": (f"chat.{sender}.{channel}", channel, {"channel": channel}),
        }[kind]
        if kind == "mention":
            fields["mentions"] = ["codex"]
        cancel = kind != "anycast" and self.plan.random() < 0.03
        text = "/cancel" if cancel else f"<{scope}|{number}>"
        body = self.space.envelope(sender, text, id=f"request-{number}", **fields)
        subject = f"cotal.{self.space.name}.{subject}"
        await self.space.api("INFO")  # Waits for our own connection after a broker's restart.
        await self.space.publish_raw(subject, body, {"Nats-Msg-Id": body["id"]})
        if kind == "anycast":  # The work queue deletes what is acked, so the audit needs a copy.
            self.anycasts.append((subject, body))

    async def break_something(self):
        victim = self.plan.choice(["peer", "app-server", "broker"])
        before, away = self.plan.random() * 0.3, self.plan.random()
        await anyio.sleep(before)
        if victim == "peer":
            await self.wait_until(self.app_server)
            await self.peer.kill()
            await self.peer.start(wait=False)
        elif victim == "app-server":
            (await self.wait_until(self.app_server)).kill()
        else:
            self.space.broker.kill()
            await anyio.sleep(away)
            self.space.broker.start()
        self.faults[victim] += 1

    async def app_server(self):
        with suppress(psutil.NoSuchProcess):
            return self.peer.app_server()

    async def is_keeping_up(self):
        return await self.peer.unacked() < BACKLOG * (len(self.people) + len(self.channels))

    async def is_finished(self):
        return not await self.peer.unacked() and not (await self.audit()).unanswered

    async def wait_until(self, look, pause=0.05):
        """Meanwhile be the service manager: a peer that starts with no broker exits."""
        deadline = time.monotonic() + DRAIN
        while not (result := await look()):
            assert time.monotonic() < deadline, (self.peer.log[-20:], await self.audit())
            await anyio.sleep(pause)
            if self.peer.process.returncode is not None:
                if re.search("peer.online|Traceback", "".join(self.peer.log)):
                    self.problems.append(f"the peer exited: {self.peer.log[-20:]}")
                await self.peer.start(wait=False)
        return result

    async def audit(self):
        records = await self.space.stored_raw("DM") + await self.space.stored_raw("CHAT")
        stored = [(record["subject"], json.loads(record["data"])) for record in records]
        report = audit(self.peer.principal, stored + self.anycasts)
        report.problems += self.problems
        report.faults = self.faults
        return report


async def soak(*, seed, messages, faults, scopes):
    with scratch_folder() as folder, Broker(folder / "broker") as broker:
        async with (
            OpenSpace(broker) as space,
            ScriptedModel() as model,
            gather(space, model, folder) as team,
        ):
            return await Soak(team, seed, scopes).run(messages, faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seed": 1, "messages": 10_000, "faults": 300, "scopes": 50}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    began = time.monotonic()
    report = anyio.run(lambda: soak(**vars(parser.parse_args())))
    print(report, f"\n{time.monotonic() - began:.0f} s")
    raise SystemExit(bool(report.problems or report.unanswered))


if __name__ == "__main__":
    main()
