"""A busy link is not a dead one, and what waits for the reader is bounded in bytes."""

import tracemalloc

import pytest

import mesh
from tests.mesh.helpers import consumer_info, events, joined, receive, say, texts
from tests.mesh.relay import relay_to
from tests.support.broker import Broker
from tests.support.space import OpenSpace

DEV = mesh.Channel("dev")
LARGE = "x" * 600_000


@pytest.mark.parametrize("way", ["up", "down"])
async def test_a_message_that_outlasts_every_timeout_crosses_once(space, logs, monkeypatch, way):
    for limit in ("transport.PING_INTERVAL", "session.REQUEST_TIMEOUT", "durable.PULL_WAIT"):
        monkeypatch.setattr(f"mesh.{limit}", 0.4)
    monkeypatch.setattr("mesh.client.PUBLISH_TIMEOUT", 0.4)
    access, member = await space.admit("ada")
    async with (
        relay_to(space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
        joined(space, "bob") as bob,
    ):
        relay.rate, text = 50_000, "walrus" + "x" * 100_000
        sender, reader = (ada, bob) if way == "up" else (bob, ada)
        await say(sender, reader, text)
        assert await texts(reader.inbox(), 1) == [text]
        await say(sender, reader, "after")
        assert await texts(reader.inbox(), 1) == ["after"]
        assert (relay.sent + relay.received).count(b"walrus") == 1
        assert not events(logs, "mesh.disconnected") + events(logs, "mesh.inbox_stalled")


async def test_a_large_message_goes_though_the_broker_allows_no_second_connection(space):
    access, member = await space.admit("ada")
    async with relay_to(space.broker) as relay, mesh.connect(relay.reroute(access), member) as ada:
        relay.accepting = False
        await say(ada, ada, LARGE)
        assert await texts(ada.inbox(), 1) == [LARGE]


async def test_large_dms_are_fetched_few_at_a_time_and_reclaimed_in_order(space):
    access, member = await space.admit("ada")
    async with mesh.connect(access, member) as ada:
        sent = [(await say(ada, ada, f"{number}{LARGE}")).text for number in range(6)]
        await receive(ada.inbox())
        assert (await consumer_info(space, "dm", member))["num_ack_pending"] <= 2
        await texts(ada.inbox(), 5)
    async with mesh.connect(access, member) as ada:
        await ada.reclaim_inbox()
        assert await texts(ada.inbox(), 6) == sent


async def test_a_dm_that_was_stored_under_a_higher_limit_still_comes(folder):
    with Broker(folder) as broker:
        async with OpenSpace(broker) as space:
            access, member = await space.admit("ada")
            async with mesh.connect(access, member) as ada:
                await say(ada, ada, LARGE)
            broker.config = "max_payload: 100000"
            broker.restart()
            async with mesh.connect(access, member) as ada:
                assert await texts(ada.inbox(), 1) == [LARGE]


@pytest.mark.parametrize("source", ["history", "live", "anycast"])
async def test_few_bodies_are_in_memory_however_many_were_sent(space, monkeypatch, source):
    monkeypatch.setattr("mesh.posts.BUFFER_BYTES", len(LARGE) * 2)
    access, member = await space.admit("ada", role="reviewer", channels=["dev"])

    async def send():
        async with joined(space, "bob") as bob:
            for _ in range(24):
                await say(bob, mesh.Role("reviewer") if source == "anycast" else DEV, LARGE)

    if source != "live":
        await send()
    async with mesh.connect(access, member) as ada:
        posts = ada.posts(0)
        tracemalloc.start()
        try:
            if source == "live":
                await send()
            for _ in range(24):
                await (ada.next_anycast() if source == "anycast" else receive(posts))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 20 * len(LARGE)
