"""The broker goes away, and comes back with less than it had."""

from dataclasses import replace
from datetime import timedelta

import anyio
import psutil
import pytest

import mesh
from mesh.session import BrokerSession
from mesh.tasks import background, retry_until_done
from mesh.transport import Transport
from tests.mesh.helpers import events, joined, receive, say, sees, soon, texts
from tests.mesh.relay import relay_to
from tests.support.broker import Broker
from tests.support.cluster import FAILOVER, ReplicatedSpace
from tests.support.waiting import eventually, suspend

DEV, REVIEWERS = mesh.Channel("dev"), mesh.Role("reviewer")


async def test_everything_resumes_after_a_restart_and_an_ack_made_meanwhile_counts(any_space, logs):
    async with (
        joined(any_space, "ada", role="reviewer", channels=["dev"]) as ada,
        joined(any_space, "bob") as bob,
        ada.present(),
    ):
        posts = ada.posts()
        await say(bob, ada, "before")
        before = await receive(ada.inbox())
        any_space.broker.stop()
        await eventually(lambda: events(logs, "mesh.unreachable"))
        await before.ack()
        ada.set_presence("working")
        any_space.broker.start()
        if any_space.authenticated:
            await any_space.create()

        await any_space.settled(ada.member)
        for address in (ada, DEV, REVIEWERS):
            await say(bob, address, "after")
        assert await texts(ada.inbox(), 1) == await texts(posts, 1) == ["after"]
        assert (await soon(ada.next_anycast())).message.text == "after"
        await sees(bob, lambda roster: [peer.status for peer in roster.peers()] == ["working"])


async def test_dialling_never_gives_up_and_an_outage_is_logged_once(space, logs, monkeypatch):
    monkeypatch.setattr("mesh.tasks.FIRST_PAUSE", 0)
    async with joined(space, "ada") as ada:
        dials, dial = [], Transport.dial

        async def counted(self, server, **options):
            dials.append(server)
            await dial(self, server, **options)

        monkeypatch.setattr(Transport, "dial", counted)
        space.broker.kill()
        await eventually(lambda: len(dials) > 200)
        space.broker.start()
        await say(ada, ada, "back")
    assert 1 <= len(events(logs, "mesh.unreachable")) <= 3  # Reset, refused, and reset again.


async def test_a_publish_waits_out_a_short_outage_and_reports_a_long_one(space, monkeypatch):
    async with joined(space, "ada") as ada:
        space.broker.kill()
        with monkeypatch.context() as impatient:
            impatient.setattr("mesh.client.PUBLISH_TIMEOUT", 0.1)
            with pytest.raises(mesh.Unavailable):
                await say(ada, ada, "never sent")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(say, ada, ada, "waited")
            await anyio.wait_all_tasks_blocked()
            space.broker.start()
    assert [message.text for message in await space.stored("DM")] == ["waited"]


async def test_with_an_empty_store_we_start_afresh_and_old_verdicts_settle_nothing(space):
    async with joined(space, "ada", role="reviewer", channels=["dev"]) as ada:
        posts = ada.posts()
        await space.publish_raw("cotal.main.chat.local.bob.dev", space.envelope("local.bob", "old"))
        await receive(posts)
        assert await ada.channel_mark() == 1
        await say(ada, ada, "done")
        await (await receive(ada.inbox())).ack()
        await space.settled(ada.member)
        await say(ada, ada, "old")
        old = await receive(ada.inbox())

        # Another server fills the new store, so that it has messages before ada is back.
        space.broker.kill()
        space.broker.wipe()
        with Broker(space.broker.folder) as other:
            access = replace(space.access, servers=(other.url,))
            async with mesh.connect(access, mesh.Member("bob")) as bob:
                for address in (ada, ada, DEV, DEV, REVIEWERS):
                    await say(bob, address, "new")
            other.stop()
        space.broker.start()

        assert (await receive(ada.inbox())).sequence == 1
        new = await receive(ada.inbox())
        assert (new.message.text, new.sequence) == ("new", old.sequence)
        assert [(await receive(posts)).sequence for _ in range(2)] == [1, 2]
        await (await soon(ada.next_anycast())).ack()
        await old.ack()
        await new.nak()
        assert (await receive(ada.inbox())).count == 2


@pytest.mark.parametrize("since", [None, 1])
async def test_a_lost_inbox_is_made_again_from_the_first_message_not_done(
    space, monkeypatch, since
):
    monkeypatch.setattr("mesh.durable.PULL_WAIT", 0.2)
    async with joined(space, "ada", inbox_since=since) as ada:
        await say(ada, ada, "done")
        await (await receive(ada.inbox())).ack()
        await space.settled(ada.member)
        await say(ada, ada, "held")
        await receive(ada.inbox())

        await space.api("CONSUMER.DELETE.{}.{}".format(*space.consumer("dm", ada.member)))
        await say(ada, ada, "sent to no inbox")
        assert await texts(ada.inbox(), 2) == ["held", "sent to no inbox"]


async def test_a_retired_inbox_is_reported_and_never_made_by_us(auth_space, logs, monkeypatch):
    monkeypatch.setattr("mesh.durable.PULL_WAIT", 0.2)
    monkeypatch.setattr("mesh.durable.CREATED_JITTER", timedelta(0))
    async with joined(auth_space, "ada") as ada:
        await say(ada, ada, "old")
        old = await receive(ada.inbox())
        await auth_space.api("CONSUMER.DELETE.{}.{}".format(*auth_space.consumer("dm", ada.member)))
        await eventually(lambda: "--provision" in str(events(logs, "mesh.inbox_stalled")))

        await auth_space.api("STREAM.DELETE.DM_main")
        await auth_space.create()
        await auth_space.provision(ada.member)
        await say(ada, ada, "new")
        new = await receive(ada.inbox())
        await old.ack()
        await new.nak()
        assert await texts(ada.inbox(), 1) == ["new"]
    assert auth_space.violations == []


async def test_a_deleted_presence_bucket_is_made_again_and_watched_again(space, monkeypatch):
    monkeypatch.setattr("mesh.roster.SILENCE", 0.2)
    async with joined(space, "ada") as ada, ada.present():
        await space.api("STREAM.DELETE.KV_cotal_presence_main")
        ada.set_presence("working")
        await sees(ada, lambda roster: [peer.status for peer in roster.peers()] == ["working"])


async def test_a_silent_link_is_given_up_and_what_it_swallowed_is_taken_back(space, monkeypatch):
    monkeypatch.setattr("mesh.transport.PING_INTERVAL", 0.5)
    monkeypatch.setattr("mesh.durable.PULL_WAIT", 0.9)
    access, member = await space.admit("ada")
    async with (
        relay_to(space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
        joined(space, "bob") as bob,
    ):
        await say(bob, ada, "held")
        await receive(ada.inbox())
        relay.silence()
        await say(bob, ada, "swallowed")
        assert await texts(ada.inbox(), 1) == ["swallowed"]


async def test_leaving_does_not_wait_for_a_broker_that_says_nothing(space, monkeypatch):
    monkeypatch.undo()  # The real limits on leaving.
    monkeypatch.setattr("mesh.session.REQUEST_TIMEOUT", 3600)
    monkeypatch.setattr("mesh.transport.PING_INTERVAL", 3600)
    access, member = await space.admit("ada")
    async with relay_to(space.broker) as relay:
        with anyio.fail_after(30):
            async with mesh.connect(relay.reroute(access), member) as ada, ada.present():
                await say(ada, ada, "held")
                await receive(ada.inbox())
                relay.silence()
        assert b"offline" in relay.swallowed


async def test_closing_a_connection_that_was_just_reset_raises_nothing(broker):
    session = BrokerSession("ada")
    await session.open(broker.url, access=mesh.Access((broker.url,), "main"))
    await suspend(psutil.Process(broker.process.pid))
    await session.send("unread", b"so that the socket is reset rather than closed")
    await anyio.wait_all_tasks_blocked()
    broker.kill()
    await session.send("unsent", b"")
    await session.close()
    assert session.lost.is_set()


async def test_an_error_in_the_block_comes_out_as_itself(space):
    with pytest.raises(KeyError):
        async with joined(space, "ada") as ada, ada.present(), background():
            raise KeyError


async def test_nothing_is_lost_when_a_cluster_loses_the_only_node_that_we_were_told_of(cluster):
    ours, theirs, _ = cluster

    async def send(address, text):
        message = bob.compose(address, text)
        with anyio.fail_after(FAILOVER):
            await retry_until_done("retrying", lambda: bob.publish(message))

    async def arrives(text, next_delivery):
        with anyio.fail_after(FAILOVER):
            while (delivery := await next_delivery()).message.text != text:
                await delivery.ack()
            await delivery.ack()

    async with ReplicatedSpace(theirs) as space, joined(space, "bob") as bob:
        access, member = await space.admit("ada", role="reviewer", channels=["dev"])
        async with mesh.connect(replace(access, servers=(ours.url,)), member) as ada:
            posts = ada.posts()
            await send(mesh.Direct(ada.principal), "before")
            held = await receive(ada.inbox())
            ours.kill()
            await held.ack()
            async with anyio.create_task_group() as tasks:
                for address in (mesh.Direct(ada.principal), DEV, REVIEWERS):
                    tasks.start_soon(send, address, "after")
                for source in (ada.inbox().__anext__, posts.__anext__, ada.next_anycast):
                    tasks.start_soon(arrives, "after", source)
            await space.settled(member)
