"""Joining channels, their history, and the daemon's backstop."""

import json
import random
from dataclasses import replace

import anyio
import pytest

import mesh
from mesh import Channel, ChannelInfo
from tests.mesh.helpers import events, joined, receive, say, texts
from tests.mesh.relay import relay_to
from tests.support.waiting import eventually

DEV = Channel("dev")
FRAMED = {"Cotal-Delivery-Frame": "1"}


def backstop_of(client):
    return f"cotal.main.dlv.{client.principal}.{client.member.lifecycle_uid}"


async def test_a_pattern_brings_the_history_and_talk_that_it_covers_but_not_our_own(any_space):
    async with joined(any_space, "bob") as bob:
        for name in ("team", "team.a", "other", "team.a.b"):
            await say(bob, Channel(name), f"old {name}")
        async with joined(any_space, "ada", channels=["team.>"]) as ada:
            await say(ada, Channel("team.a"), "our own")
            await say(bob, Channel("team"), "not covered")
            await say(bob, Channel("team.c"), "new")
            posts = ada.posts()
            assert await texts(posts, 2) == ["old team.a", "old team.a.b"]
            new = await receive(posts)
            assert (new.message.text, new.source) == ("new", "live")


@pytest.mark.parametrize(
    ("defaults", "entry", "first"),
    [
        ({}, {"replay": False}, "new"),
        ({"replay": False}, {"replay": None}, "new"),
        ({"replay": False}, {"replay": True}, "old"),
        ({"replayWindow": "0s"}, {}, "new"),
        ({}, {"replayWindow": "1h"}, "old"),
    ],
)
async def test_the_registry_decides_what_a_newcomer_is_replayed(space, defaults, entry, first):
    await space.register("=defaults", **defaults)
    await space.register("dev", **entry)
    async with joined(space, "bob") as bob:
        await say(bob, DEV, "old")
        async with joined(space, "ada", channels=["dev"]) as ada:
            await say(bob, DEV, "new")
            assert await texts(ada.posts(), 1) == [first]


async def test_the_next_run_reads_on_from_the_mark(any_space):
    access, member = await any_space.admit("ada", channels=["dev"])
    async with joined(any_space, "bob") as bob:
        async with mesh.connect(access, member) as ada:
            await say(bob, DEV, "seen")
            await receive(ada.posts())
            mark = await ada.channel_mark()
        missed = [(await say(bob, DEV, str(number))).text for number in range(150)]
        async with mesh.connect(access, member) as ada:
            assert await texts(ada.posts(mark), 150) == missed


async def test_the_mark_never_passes_a_post_that_has_not_been_given_out(space):
    async with joined(space, "bob") as bob:
        await say(bob, DEV, "1")
        await say(bob, DEV, "2")
        async with joined(space, "ada", channels=["dev"]) as ada:
            assert await ada.channel_mark() == 0
            posts = ada.posts(0)
            await receive(posts)
            assert await ada.channel_mark() <= 1
            await say(bob, DEV, "3")
            await say(bob, DEV, "4")
            assert await texts(posts, 2) == ["2", "3"]
            assert await ada.channel_mark() <= 3
            await receive(posts)
            assert await ada.channel_mark() == 4


async def test_a_mark_from_a_store_that_is_gone_hides_nothing(space):
    async with joined(space, "bob") as bob:
        await say(bob, DEV, "first in the new store")
    async with joined(space, "ada", channels=["dev"]) as ada:
        assert await texts(ada.posts(since=99), 1) == ["first in the new store"]


async def test_posts_missed_between_two_connections_come_from_history(space):
    access, member = await space.admit("ada", channels=["dev"])
    async with (
        relay_to(space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
        joined(space, "bob") as bob,
    ):
        posts = ada.posts()
        await say(bob, DEV, "before")
        await receive(posts)
        await ada.channel_mark()
        relay.accepting = False
        relay.cut()
        await say(bob, DEV, "missed")
        assert await ada.channel_mark() == 1
        relay.accepting = True

        missed = await receive(posts)
        assert (missed.message.text, missed.source) == ("missed", "history")
        await say(bob, DEV, "after")
        assert (await receive(posts)).source == "live"


async def test_talk_goes_on_while_history_cannot_be_read(space):
    config = (await space.api("STREAM.INFO.CHAT_main"))["config"]
    await space.api("STREAM.DELETE.CHAT_main")
    await space.api("STREAM.CREATE.CHAT_main", config | {"max_consumers": 1})
    hog = {"stream_name": "CHAT_main", "config": {"durable_name": "hog", "ack_policy": "explicit"}}
    await space.api("CONSUMER.DURABLE.CREATE.CHAT_main.hog", hog)
    async with joined(space, "bob") as bob:
        await say(bob, DEV, "old")
        async with joined(space, "ada", channels=["dev"]) as ada:
            posts = ada.posts(0)
            await say(bob, DEV, "new")
            assert await texts(posts, 1) == ["new"]
            assert await ada.channel_mark() == 0
            await space.api("CONSUMER.DELETE.CHAT_main.hog")
            assert await texts(posts, 1) == ["old"]


async def test_a_reader_that_falls_behind_misses_nothing(space, monkeypatch):
    monkeypatch.setattr("mesh.posts.LIVE_BUFFER", 4)
    async with joined(space, "ada", channels=["dev"]) as ada, joined(space, "bob") as bob:
        posts = ada.posts()
        sent = [(await say(bob, DEV, str(number))).text for number in range(20)]
        assert await ada.channel_mark() == 0
        assert await texts(posts, 20) == sent


async def test_forged_posts_are_dropped_live_and_in_history(space):
    forged = space.envelope("local.bob", "forged", channel="dev")
    async with joined(space, "bob") as bob:
        await space.publish_raw("cotal.main.chat.local.eve.dev", forged)
        async with joined(space, "ada", channels=["dev"]) as ada:
            await space.publish_raw("cotal.main.chat.local.eve.dev", forged)
            await say(bob, DEV, "real")
            assert await texts(ada.posts(), 1) == ["real"]


async def test_channels_are_described_from_the_registry_and_our_rights(any_space):
    await any_space.register("dev", description="Builds")
    await any_space.register("chat", deliveryClass="live")
    await any_space.publish_raw("$KV.cotal_channels_main.ops", b"not json")
    async with joined(any_space, "ada", channels=["dev", "chat"], may_post=["dev"]) as ada:
        durable = any_space.authenticated
        expected = [
            ChannelInfo("chat", None, joined=True, may_post=False, durable=False),
            ChannelInfo("dev", "Builds", joined=True, may_post=True, durable=durable),
            ChannelInfo("ops", None, joined=False, may_post=False, durable=False),
        ]

        async def described():
            return await ada.describe_channels() == expected

        await eventually(described)
        with pytest.raises(mesh.Denied, match="may not post to #chat"):
            await say(ada, Channel("chat"), "hello")


async def test_what_is_posted_while_we_are_away_comes_as_a_backstop_copy(auth_space):
    access, member = await auth_space.admit("ada", channels=["team.>", "*"])
    async with mesh.connect(access, member) as ada:
        await eventually(lambda: auth_space.daemon.memberships)
        await say(ada, Channel("team.a"), "our own")
    assert list(auth_space.daemon.memberships) == [(ada.principal, "team.>")]
    async with joined(auth_space, "bob") as bob:
        await say(bob, Channel("team.a"), "look", mentions=["ada"])

    async with mesh.connect(access, member) as ada:
        copy = await receive(ada.posts(ada.joined_at))
        assert (copy.source, copy.sender, copy.mentions_us) == ("backstop", bob.principal, True)
        assert copy.address == Channel("team.a")
        await copy.ack()
        await auth_space.settled(member)
    assert auth_space.violations == []


async def test_a_backstop_copy_must_be_framed_and_within_what_we_may_read(auth_space, logs):
    def frame(channel, text="bad", sender="local.bob"):
        post = auth_space.envelope(sender, text, channel=channel)
        return {"version": 1, "channel": channel, "msg": post}

    async with joined(auth_space, "ada", may_read=["dev"]) as ada:
        bad = [
            (frame("dev"), None),
            (frame("dev") | {"version": 2}, FRAMED),
            (frame("dev") | {"more": 1}, FRAMED),
            (frame("ops") | {"channel": "dev"}, FRAMED),
            (frame("dev", sender="nobody"), FRAMED),
            (frame("dev")["msg"], FRAMED),
            (frame("ops"), FRAMED),
        ]
        for body, headers in [*bad, (frame("dev", "a mention, though not joined"), FRAMED)]:
            await auth_space.publish_raw(backstop_of(ada), json.dumps(body), headers)
        copy = await receive(ada.posts())
        assert copy.message.text == "a mention, though not joined"
        await copy.ack()
        await auth_space.settled(ada.member)
    assert len(events(logs, "mesh.rejected")) == len(bad)


async def test_with_no_daemon_we_work_live_say_so_once_and_keep_asking(auth_space, logs):
    await auth_space.daemon.stop()
    async with joined(auth_space, "ada", channels=["dev"]) as ada, joined(auth_space, "bob") as bob:
        await say(bob, DEV, "live")
        assert await texts(ada.posts(), 1) == ["live"]
        await eventually(lambda: events(logs, "mesh.backstop_missing"))
        assert not (await ada.describe_channels())[0].durable

        await auth_space.daemon.start()
        await eventually(lambda: events(logs, "mesh.backstop_ready"))
        assert (await ada.describe_channels())[0].durable
    assert len(events(logs, "mesh.backstop_missing")) == 1


async def test_a_join_that_the_broker_refuses_fails_the_start(auth_space):
    access, member = await auth_space.admit("ada", channels=["dev"], user_mode=True)
    with anyio.fail_after(30), pytest.raises(mesh.Denied, match="refused #Ops"):
        async with mesh.connect(access, replace(member, channels=("dev", "Ops"))):
            pass


async def test_a_late_refusal_ends_the_join_and_its_membership(auth_space):
    access, member = await auth_space.admit("ada", channels=["dev", "ops"])
    async with (
        relay_to(auth_space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
    ):
        await eventually(lambda: len(auth_space.daemon.memberships) == 2)
        await eventually(lambda: all_durable(ada))
        auth_space.seats[ada.principal].read = ("dev",)
        auth_space.resign(member)
        relay.cut()

        await eventually(lambda: list(auth_space.daemon.memberships) == [(ada.principal, "dev")])
        assert ada.channels == ("dev",)


async def all_durable(client):
    return all(channel.durable for channel in await client.describe_channels())


async def test_history_is_whole_from_any_cursor_whatever_the_server_counts(space):
    """Server 2.9.10 miscounts what is pending when a wildcard filter starts mid-stream."""
    rooms, plan = ["a", "b", "c"], random.Random(1)
    access, member = await space.admit("ada", channels=rooms)
    for number in range(1, 41):
        sender, room = f"local.p{plan.randrange(4)}", plan.choice(rooms)
        post = space.envelope(sender, str(number), channel=room)
        await space.publish_raw(f"cotal.main.chat.{sender}.{room}", post)

    for since in range(4, 40, 5):
        async with mesh.connect(access, member) as ada:
            read = await texts(ada.posts(since), 40 - since)
        assert sorted(map(int, read)) == [*range(since + 1, 41)]
