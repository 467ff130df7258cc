"""A delivery is ours until we settle it, and comes back if we do not."""

import anyio

import mesh
from tests.mesh.helpers import consumer_info, joined, receive, say, soon, texts
from tests.mesh.relay import relay_to
from tests.support.waiting import eventually


async def test_the_first_verdict_counts_and_only_a_nak_brings_it_back(any_space):
    async with joined(any_space, "ada") as ada:
        for text in ("done", "hopeless", "later", "again"):
            await say(ada, ada, text)
        done, hopeless, later, again = [await receive(ada.inbox()) for _ in range(4)]
        assert await any_space.unacked(ada.member) == 4

        await done.ack()
        await done.nak()
        await hopeless.term()
        await later.nak(delay=0.3)
        await again.nak()

        back = [await receive(ada.inbox()) for _ in range(2)]
        assert [(d.message.text, d.count) for d in back] == [("again", 2), ("later", 2)]
        await eventually(lambda: unacked_is(any_space, ada.member, 2))


async def unacked_is(space, member, count):
    return await space.unacked(member) == count


async def test_a_held_delivery_is_renewed_and_a_released_one_is_not(space):
    async with joined(space, "ada", ack_wait=5) as ada:
        await say(ada, ada, "held")
        await say(ada, ada, "released")
        await receive(ada.inbox())
        released = await receive(ada.inbox())
        released.release()
        await released.ack()
        # The older one would have been first to come back.
        assert await texts(ada.inbox(), 1) == ["released"]


async def test_leaving_sends_our_verdicts_and_hands_back_the_rest_in_order(any_space):
    access, member = await any_space.admit("ada")
    with anyio.CancelScope() as run:
        async with mesh.connect(access, member) as ada:
            for number in range(5):
                await say(ada, ada, str(number))
            first, _ = await receive(ada.inbox()), await receive(ada.inbox())
            run.cancel()
            await first.ack()
    async with mesh.connect(access, member) as ada:
        assert await texts(ada.inbox(), 4) == ["1", "2", "3", "4"]


async def test_a_delayed_nak_that_falls_due_after_we_left_is_there_on_our_return(space):
    access, member = await space.admit("ada")
    async with mesh.connect(access, member) as ada:
        await say(ada, ada, "later")
        await say(ada, ada, "now")
        later, now = await receive(ada.inbox()), await receive(ada.inbox())
        await later.nak(delay=1)
        await now.ack()
        await eventually(lambda: unacked_is(space, member, 1))
    await anyio.sleep(1.5)  # Looking at the consumer would itself clear the pull that we left.

    async with mesh.connect(access, member) as ada:
        assert await texts(ada.inbox(), 1) == ["later"]


async def test_what_a_killed_run_held_is_reclaimed_at_once_and_in_order(any_space):
    access, member = await any_space.admit("ada")
    async with relay_to(any_space.broker) as relay, joined(any_space, "bob") as bob:
        async with mesh.connect(relay.reroute(access), member) as ada:
            for number in range(4):
                await say(bob, ada, str(number))
                await say(bob, bob, "someone else's")
            held = [await receive(ada.inbox()) for _ in range(4)]
            await held[1].ack()
            await eventually(lambda: unacked_is(any_space, member, 3))
            relay.accepting = False
            relay.cut()
        await say(bob, ada, "new")

        async with mesh.connect(access, member) as ada:
            await ada.reclaim_inbox()
            assert await texts(ada.inbox(), 4) == ["0", "2", "3", "new"]


async def test_nothing_is_delivered_until_it_is_asked_for(space):
    async with joined(space, "ada", role="reviewer") as ada:
        await say(ada, ada, "note")
        await say(ada, mesh.Role("reviewer"), "task")
        for kind in ("dm", "svc"):
            assert (await consumer_info(space, kind, ada.member))["num_pending"] == 1
        assert await space.stored_raw("KV_cotal_presence_main") == []


async def test_a_flood_arrives_whole_and_an_ack_makes_room_in_a_full_inbox(space):
    async with joined(space, "ada") as ada:
        for number in range(1000):
            await say(ada, ada, str(number))
        held = [await receive(ada.inbox()) for _ in range(1000)]
        assert [d.message.text for d in held] == [str(number) for number in range(1000)]

        await say(ada, ada, "/cancel")
        await held[0].ack()
        assert (await soon(anext(ada.inbox()))).message.text == "/cancel"
