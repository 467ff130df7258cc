"""The roster of a member that does not watch it."""

from contextlib import asynccontextmanager

import pytest

import mesh
from mesh import jetstream
from tests.mesh.helpers import joined, receive, say
from tests.mesh.test_presence import BUCKET, put, record
from tests.support.broker import authenticated_space
from tests.support.waiting import eventually


@asynccontextmanager
async def unwatching(space, **how):
    async with mesh.connect(*await space.admit("ada", **how), watch_roster=False) as client:
        yield client


@pytest.fixture
def reads(monkeypatch):
    """The keys that are asked for."""
    keys = []

    async def counted(session, bucket, key, get=jetstream.get_directly):
        keys.append(key)
        return await get(session, bucket, key)

    monkeypatch.setattr(jetstream, "get_directly", counted)
    return keys


async def kind_at_arrival(ada, sender):
    await say(sender, ada, "hello")
    await ada.roster.look_up(await receive(ada.inbox()))
    return ada.roster.kind_of(sender.principal)


async def watchers(space):
    names = (await space.api(f"CONSUMER.NAMES.{BUCKET}"))["consumers"]
    return sum(name.startswith("roster") for name in names)


async def test_it_is_read_when_asked_for_and_nothing_watches(auth_space):
    await put(auth_space, "old", record("old", "old"))
    await auth_space.publish_raw("$KV.cotal_presence_main._cotal_ttl_reconcile", b"x")
    async with unwatching(auth_space) as ada:
        await ada.roster.refresh()
        assert ada.roster.resolve("old") == "local.old"

        await put(auth_space, "new", record("new", "new"))
        await auth_space.api(f"STREAM.PURGE.{BUCKET}", {"filter": "$KV.*.local.old"})
        await ada.roster.refresh()
        assert [peer.card.name for peer in ada.roster.peers()] == ["new"]
        assert await watchers(auth_space) == 0
    assert auth_space.violations == []


async def test_one_who_has_just_joined_is_known_and_is_then_not_waited_for(space, reads):
    async with unwatching(space) as ada, joined(space, "bot") as bot:
        await ada.roster.refresh()
        assert await kind_at_arrival(ada, bot) is None
        await put(space, bot.member.actor, record(bot.member.actor, "bot"))
        assert await kind_at_arrival(ada, bot) == "agent"

        reads.clear()
        assert await kind_at_arrival(ada, bot) == "agent"
        assert reads == []


async def test_a_kind_that_is_remembered_is_checked_afterwards(space, monkeypatch):
    monkeypatch.setattr("mesh.lookup.HEARTBEAT", 0)
    async with unwatching(space) as ada, joined(space, "bot") as bot:
        await put(space, bot.member.actor, record(bot.member.actor, "bot"))
        assert await kind_at_arrival(ada, bot) == "agent"
        await space.api(f"STREAM.PURGE.{BUCKET}")
        assert await kind_at_arrival(ada, bot) == "agent"
        await eventually(lambda: ada.roster.kind_of(bot.principal) is None)


async def test_a_backlog_from_senders_who_have_gone_costs_no_read_each(space, reads):
    for number in range(5):
        sender = f"local.gone{number}"
        await space.publish_raw(f"cotal.main.chat.{sender}.dev", space.envelope(sender, "hi"))
    async with unwatching(space, channels=["dev"]) as ada:
        posts = ada.posts()
        for delivery in [await receive(posts) for _ in range(5)]:
            await ada.roster.look_up(delivery)
    assert reads == [ada.principal]


async def test_a_read_that_fails_is_not_absence(auth_space, monkeypatch):
    monkeypatch.setattr("mesh.lookup.MEMORY", 0)
    async with unwatching(auth_space) as ada, joined(auth_space, "bot") as bot:
        await put(auth_space, bot.member.actor, record(bot.member.actor, "bot"))
        assert await kind_at_arrival(ada, bot) == "agent"
        await auth_space.api(f"STREAM.DELETE.{BUCKET}")
        assert await kind_at_arrival(ada, bot) == "agent"
        with pytest.raises(mesh.Unavailable, match="roster cannot be read"):
            await ada.roster.refresh()


@pytest.mark.parametrize("user_mode", [False, True])
async def test_it_is_watched_where_the_grants_allow_nothing_else(user_mode):
    async with authenticated_space(later=False) as space:
        await put(space, "bob", record("bob", "bob"))
        async with unwatching(space, user_mode=user_mode) as ada:
            await ada.roster.refresh()
            assert (ada.roster.kind_of("local.bob"), await watchers(space)) == ("agent", 1)
        assert user_mode or space.violations == []
