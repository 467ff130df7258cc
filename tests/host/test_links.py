"""Slow links, large messages and bursts."""

import asyncio
import gc

from connector_codex.host.inbound.router import Router
from mesh import Message
from tests.mesh.relay import relay_to
from tests.support.peer import answering
from tests.support.waiting import eventually


async def test_others_are_answered_while_a_large_answer_is_on_its_way(team, model):
    peer, alice, bob = await team.peer(start=False), await team.person(), await team.person("bob")
    text = "walrus " * 50_000 + "end"
    model.script = answering(text)
    async with relay_to(team.space.broker) as relay:
        await peer.start(access=relay.reroute(peer.settings.access))
        held, free = relay.choke(b"walrus")
        ask = await alice.says("Tell me all.")
        await held.wait()

        await bob.catches_up()

        free.set()
        assert (await alice.outcome_of(ask)).text == text
        assert len(text) < len(relay.sent) < 2 * len(text)  # It was sent once.


async def test_a_dm_that_waits_for_a_slot_has_its_text_only_in_the_journal(team, model):
    await team.peer(max_turns=1)
    alice, bob = await team.person(), await team.person("bob")
    await alice.says("Hold the slot.")
    await model.asked()

    for _ in range(3):
        await bob.says("A narwhal.")
    await bob.catches_up()

    gc.collect()
    assert not [
        each for each in gc.get_objects() if type(each) is Message and "narwhal" in each.text
    ]


async def test_mentions_outlive_a_burst_that_the_stream_does_not_keep(
    open_team, model, monkeypatch
):
    monkeypatch.setattr("mesh.posts.LIVE_BUFFER", 4)
    space, model.script = open_team.space, answering("Here.")
    config = (await space.api("STREAM.INFO.CHAT_main"))["config"]
    await space.api("STREAM.DELETE.CHAT_main")
    await space.api("STREAM.CREATE.CHAT_main", config | {"max_msgs_per_subject": 4})
    peer, alice = await open_team.peer(start=False), await open_team.person()
    async with relay_to(space.broker) as relay:
        await peer.start(access=relay.reroute(peer.settings.access))
        relay.pause()
        asks = []
        for _ in range(3):
            asks.append(await alice.mentions("Are you there?"))
            for _ in range(10):
                await alice.posts("Talk.")

        relay.resume()

        assert [(await alice.outcome_of(ask)).text for ask in asks] == ["Here."] * 3


async def test_other_work_goes_on_between_the_posts_of_a_burst(open_team, monkeypatch):
    alice, order = await open_team.person(), []
    for _ in range(5):
        await alice.posts("Talk.")

    def route(*_, **__):
        order.append("post")
        asyncio.get_running_loop().call_soon(order.append, "other")

    monkeypatch.setattr(Router, "route", route)
    await open_team.peer()

    await eventually(lambda: len(order) == 10)
    assert order == ["post", "other"] * 5


async def test_a_lapsed_anycast_stays_out_of_an_answer_that_another_brings_back(team, model):
    peer, alice = await team.peer(role="coder", max_turns=2, ack_wait=1), await team.person()
    first = await alice.anycasts("One.")
    await (await model.asked()).stalls()
    second = await alice.anycasts("Two.")
    request = await model.asked("Two.")

    team.space.broker.stop()
    await asyncio.sleep(1.5)  # Past both deadlines.
    request.says("Done.")
    await eventually(lambda: not peer.scopes()[f"dm:{alice.principal}"].open_requests)
    team.space.broker.start()

    covers = [(await alice.outcome_of(ask)).covers for ask in (first, second)]
    assert covers == [[first.id], [second.id]]
