"""Nothing rests on two machines' clocks agreeing."""

import time
from types import SimpleNamespace

import pytest

import mesh
from connector_codex.client.ask import _Connection
from connector_codex.host.store.background import Background
from connector_codex.host.store.database import open_database
from connector_codex.host.store.pruning import JournalPruner
from connector_codex.protocol import RequestOptions
from mesh import jetstream
from mesh.wire import now_ms
from tests.host.records import SCOPE, request
from tests.host.test_limits import chatter
from tests.mesh.helpers import joined, receive, say, texts
from tests.support.peer import answering
from tests.support.waiting import eventually

DAY = 24 * 3600


@pytest.fixture(params=[DAY, -DAY], ids=["fast", "slow"])
def wrong_clock(request, monkeypatch):
    """For all but the broker."""

    def now():
        return time.time() + request.param

    skewed = SimpleNamespace(time=now, time_ns=lambda: int(now() * 1e9), monotonic=time.monotonic)
    for module in ("clock", "delivery", "durable", "history", "leases", "login", "roster", "wire"):
        monkeypatch.setattr(f"mesh.{module}.time", skewed, raising=False)
    return now


async def test_a_bot_whose_clock_is_behind_is_paused_like_any_other(team, model, monkeypatch):
    monkeypatch.setattr("connector_codex.host.loop_guard.MAX_IDLE_TURNS", 2)
    monkeypatch.setattr("mesh.presence.now_ms", lambda: now_ms() - 10_000)
    bot = await team.person("bot", kind="agent")
    model.script = answering("Fine.")

    await chatter(bot, await team.peer())

    assert len(model.requests) == 2


async def test_what_was_sent_to_a_stopped_peer_is_answered(open_team, model, wrong_clock):
    space, model.script = open_team.space, answering("Here.")
    peer, alice = await open_team.peer(start=False), await open_team.person()
    deletion = "CONSUMER.DELETE.{}.{}".format(*space.consumer("dm", peer.settings.member))
    await space.api(deletion)
    early = await alice.says("To nobody yet.")
    peer.clock = wrong_clock
    await peer.start()
    await peer.stop()
    await space.api(deletion)
    asks = [await alice.says("A DM."), await alice.mentions("A mention.")]

    await peer.start()

    assert [(await alice.outcome_of(ask)).text for ask in asks] == ["Here."] * 2
    assert not alice.about(early)


@pytest.mark.parametrize(("window", "first"), [("1h", "old"), ("0s", "new")])
@pytest.mark.parametrize("watch", [True, False])
async def test_the_roster_and_a_replay_window_go_by_the_broker(
    space, wrong_clock, window, first, watch
):
    await space.register("dev", replayWindow=window)
    async with joined(space, "bob") as bob, bob.present():
        await say(bob, mesh.Channel("dev"), "old")
        async with mesh.connect(
            *await space.admit("ada", channels=["dev"]), watch_roster=watch
        ) as ada:
            await say(bob, mesh.Channel("dev"), "new")
            await ada.roster.refresh()
            assert ada.roster.get(bob.principal)
            assert await texts(ada.posts(), 1) == [first]


@pytest.mark.parametrize("user_mode", [False, True], ids=["creds", "bearer"])
async def test_credentials_are_used_and_renewed_by_the_brokers_clock(
    auth_space, wrong_clock, monkeypatch, user_mode
):
    access, member = await auth_space.admit("ada", user_mode=user_mode, lifetime=1.5)
    auth_space.resign(member, lifetime=600, age=3600)
    monkeypatch.setattr("mesh.login.LONGEST_WAIT", 0.25)
    async with mesh.connect(access, member) as ada:
        first = ada._connection.latest
        auth_space.resign(member)
        await eventually(lambda: ada._connection.latest is not first)


async def test_the_brokers_clock_is_followed_when_it_steps(space):
    async with joined(space, "ada") as ada, joined(space, "bob") as bob:
        ada._connection.clock.set(time.time() + DAY)
        async with bob.present():
            await eventually(lambda: ada.roster.get(bob.principal))


async def test_records_that_overtake_the_brokers_time_wait_for_it(space, wrong_clock, monkeypatch):
    async def overtaken(session, *args, create=jetstream.create_consumer):
        info = await create(session, *args)
        await session.catch_up()
        return info

    async with joined(space, "bob") as bob, bob.present():
        monkeypatch.setattr(jetstream, "create_consumer", overtaken)
        before = time.time()
        async with joined(space, "ada") as ada:
            assert ada.roster.get(bob.principal)
            assert before < ada.broker_time() < before + DAY / 2


async def test_a_plain_reply_is_one_that_was_stored_after_the_question(space, wrong_clock):
    access, member = await space.admit("ada")
    async with joined(space, "bob") as bob:
        await say(bob, mesh.Direct(space.principal(member)), "Before.")
        async with mesh.connect(access, member) as ada:
            question = _Connection(ada, None, None, None, None, False)._question(
                mesh.Direct(bob.principal), "Well?", RequestOptions()
            )
            await ada.publish(question.message)
            await say(bob, ada, "After.")
            heard = [await receive(ada.inbox()) for _ in range(2)]
    assert [*map(question.is_replied_to_by, heard)] == [False, True]


async def test_live_and_stored_talk_are_kept_in_order_and_for_a_week(tmp_path):
    with open_database(tmp_path / "journal") as db:
        readings = iter([20, 19])
        background = Background(db, lambda: next(readings))
        for key, at in (("b", None), ("c", None), ("a", 10), ("d", 30)):
            background.keep(SCOPE, request(key, sent_at=at))
        await JournalPruner(db).prune(as_of=db.now())
        assert [said.key for said in background.unread(SCOPE)] == [*"abcd"]
