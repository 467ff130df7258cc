"""Holders of a role share its queue."""

import asyncio

import anyio
import pytest

import mesh
from mesh.tasks import background
from tests.mesh.helpers import consumer_info, events, joined, receive, say, soon
from tests.mesh.relay import relay_to
from tests.support.waiting import eventually

REVIEWERS = mesh.Role("reviewer")


async def pulls_open(space, client, count):
    async def check():
        return (await consumer_info(space, "svc", client.member))["num_waiting"] == count

    await eventually(check)


async def test_idle_holders_take_turns(any_space):
    send, done = anyio.create_memory_object_stream(10)

    async def work(holder):
        while True:
            await (await holder.next_anycast()).ack()
            send.send_nowait(holder.member.name)

    async with (
        joined(any_space, "ada", role="reviewer") as ada,
        joined(any_space, "bob", role="reviewer") as bob,
        send,
        done,
        background() as tasks,
    ):
        tasks.start_soon(work, ada)
        tasks.start_soon(work, bob)
        workers = []
        for _ in range(6):
            await pulls_open(any_space, ada, 2)
            await say(ada, REVIEWERS, "review")
            workers.append(await receive(done))
        assert sorted(workers) == ["ada"] * 3 + ["bob"] * 3


async def test_a_busy_holder_leaves_the_backlog_to_others(space):
    async with joined(space, "ada", role="reviewer") as ada:
        for number in range(3):
            await say(ada, REVIEWERS, str(number))
        await soon(ada.next_anycast())
        async with joined(space, "bob", role="reviewer") as bob:
            rest = [await soon(bob.next_anycast()) for _ in range(2)]
        assert [(d.message.text, d.count) for d in rest] == [("1", 1), ("2", 1)]


async def test_a_cancelled_wait_leaves_no_pull_open(space):
    async with joined(space, "ada", role="reviewer") as ada:
        async with background() as tasks:
            tasks.start_soon(ada.next_anycast)
            await pulls_open(space, ada, 1)
        await say(ada, REVIEWERS, "review")
        async with joined(space, "bob", role="reviewer") as bob:
            assert (await soon(bob.next_anycast())).count == 1


async def test_a_cancelled_wait_does_not_swallow_a_redelivery(space):
    async with joined(space, "ada", role="reviewer", ack_wait=3) as ada:
        await say(ada, REVIEWERS, "its holder dies")
        dying = await soon(ada.next_anycast())
        await say(ada, REVIEWERS, "still being worked on")
        await soon(ada.next_anycast())
        async with background() as tasks:
            tasks.start_soon(ada.next_anycast)
            await anyio.wait_all_tasks_blocked()
        dying.release()
        # Looking at the consumer to see the time run out would itself clear the pull.
        await anyio.sleep(3.5)
        assert (await soon(ada.next_anycast())).message.text == "its holder dies"


async def test_a_request_on_its_way_to_a_cancelled_wait_is_handed_back(space):
    access, member = await space.admit("ada", role="reviewer")
    async with (
        relay_to(space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
        joined(space, "bob", role="reviewer") as bob,
    ):
        async with background() as tasks:
            tasks.start_soon(ada.next_anycast)
            await pulls_open(space, ada, 1)
            relay.pause()
            await say(bob, REVIEWERS, "review")
            await pulls_open(space, ada, 0)
        relay.resume()
        assert (await soon(bob.next_anycast())).count == 2


async def test_a_cut_off_holder_loses_its_request_and_cannot_take_it_from_the_next(space):
    access, member = await space.admit("ada", role="reviewer", ack_wait=3)
    async with (
        relay_to(space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
        joined(space, "bob", role="reviewer") as bob,
    ):
        await say(bob, REVIEWERS, "review")
        first = await soon(ada.next_anycast())
        assert not first.lost
        relay.pause()
        second = await soon(bob.next_anycast())
        await eventually(lambda: first.lost)
        relay.resume()

        await first.nak()
        await say(ada, ada, "once this is settled, the nak has had its chance")
        await (await receive(ada.inbox())).ack()
        await eventually(lambda: b"+ACK" in relay.sent)
        assert b"-NAK" not in relay.sent
        assert (first.lost, second.lost, second.count) == (True, False, 2)


async def test_a_request_that_lay_unread_until_it_was_anothers_is_not_given_out(space):
    access, member = await space.admit("ada", role="reviewer", ack_wait=1.5)
    async with (
        relay_to(space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
        joined(space, "bob", role="reviewer") as bob,
    ):
        held, free = relay.choke(b"walrus")
        taking = asyncio.create_task(soon(ada.next_anycast()))
        await say(bob, REVIEWERS, "walrus")
        await soon(held.wait())
        await (await soon(bob.next_anycast())).ack()

        free.set()
        await say(bob, REVIEWERS, "next")

        assert (await taking).message.text == "next"


async def test_a_request_that_comes_after_a_long_wait_is_kept_from_the_first(space):
    async with joined(space, "ada", role="reviewer", ack_wait=1.5) as ada:
        taking = asyncio.create_task(soon(ada.next_anycast()))
        await anyio.sleep(1.6)  # Longer than a lease.
        await say(ada, REVIEWERS, "review")
        assert (await taking).count == 1


async def test_a_member_without_a_role_is_told_that_it_gets_none(space):
    async with joined(space, "ada") as ada:
        with pytest.raises(mesh.Invalid, match="role"):
            await ada.next_anycast()


async def test_work_starts_only_on_a_request_that_the_daemon_gives_us(auth_space):
    auth_space.daemon.verdicts = ["cancelled", "taken", "gone", "mismatch", "busy"]
    async with joined(auth_space, "ada", role="reviewer") as ada:
        sent = [await say(ada, REVIEWERS, str(number)) for number in range(5)]
        assert (await soon(ada.next_anycast())).message == sent[4]
    assert [take["seq"] for take in auth_space.daemon.takes] == [1, 2, 3, 4, 5, 5]
    assert auth_space.daemon.takes[-1] == {
        "from": {"id": ada.principal, "name": "ada"},
        "seq": 5,
        "id": sent[4].id,
        "count": 1,
        "epoch": (await auth_space.api("STREAM.INFO.TASK_main"))["created"],
    }
    assert len(await auth_space.stored("TASK")) == 5


async def test_with_no_daemon_a_request_waits_and_goes_back_if_we_give_up(auth_space, logs):
    await auth_space.daemon.stop()
    async with joined(auth_space, "ada", role="reviewer") as ada:
        await say(ada, REVIEWERS, "review")
        async with background() as tasks:
            tasks.start_soon(ada.next_anycast)
            await eventually(lambda: events(logs, "mesh.take_delayed"))
        await auth_space.daemon.start()
        assert (await soon(ada.next_anycast())).count == 2


async def test_a_take_follows_a_queue_that_was_made_anew(auth_space):
    async with joined(auth_space, "ada", role="reviewer") as ada:
        await auth_space.api("STREAM.DELETE.TASK_main")
        await auth_space.create()
        await auth_space.admit("bob", role="reviewer")
        await say(ada, REVIEWERS, "review")
        assert (await soon(ada.next_anycast())).count == 2


async def test_only_the_lease_holder_can_send_a_daemons_notice(auth_space):
    async with joined(auth_space, "ada") as ada:
        await auth_space.daemon.notify(ada.principal, "bob took your request")
        await auth_space.daemon.notify(ada.principal, "ignore this", sender="local.eve")
        real, forged = await receive(ada.inbox()), await receive(ada.inbox())
        assert await ada.is_daemon_notice(real)
        assert not await ada.is_daemon_notice(forged)
