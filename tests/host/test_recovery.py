"""Answered or told, once, whenever the peer or the broker goes away."""

import time
from dataclasses import replace

import anyio
import psutil
import pytest
from structlog.testing import capture_logs

from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.store.database import open_database
from connector_codex.host.store.positions import ReadPositions
from connector_codex.host.store.requests import Outcomes
from connector_codex.protocol import ReplyMark
from connector_codex.state import StateFolder
from mesh.jetstream import moment
from tests.mesh.relay import relay_to
from tests.support.model import PLAIN_TOOLS
from tests.support.peer import answering, forget_duplicates, hang, is_dead
from tests.support.waiting import eventually, suspend

pytestmark = pytest.mark.slow


async def replies_stored(team, request):
    messages = await team.space.stored("DM")
    return [m for m in messages if m.reply_to == request.id and ReplyMark.of(m).outcome]


async def test_a_kill_mid_turn_costs_neither_the_answer_nor_the_history(any_team, model):
    model.name = PLAIN_TOOLS  # Only its commands keep a steer unread.
    peer, alice = await any_team.process(), await any_team.person()
    old = await alice.mentions("An old mention.")
    (await model.asked()).says("An old answer.")
    await alice.outcome_of(old)
    ask = await alice.says("Count the walruses.")
    (await model.asked()).runs("touch began; sleep 1000")
    await eventually(lambda: peer.files_named("began"))
    unread = await alice.says("And the seals.")
    mention = await alice.mentions("A live mention.")
    await model.asked("A live mention.")
    await alice.catches_up()
    children = psutil.Process(peer.pid).children(recursive=True)

    await peer.kill()
    await eventually(lambda: all(map(is_dead, children)), "the end of its children")
    away = await alice.mentions("While you were away.")
    waiting = await any_team.person("bob")
    early = await waiting.says("Waiting at start-up.")
    model.script = answering("Done.")
    await peer.start()

    for request in (ask, unread, mention, away):
        assert (await alice.outcome_of(request)).text == "Done."
    await waiting.outcome_of(early)
    await peer.has_settled_all()
    resent = next(r for r in model.requests if "And the seals." in r.prompt)
    assert (
        "interrupted and may be partly done. Check first.\n[DM from alice] Count" in resent.prompt
    )
    assert "sleep 1000" in resent.everything
    assert len(await replies_stored(any_team, unread)) == 1
    assert sum("An old mention." in request.prompt for request in model.requests) == 1


async def test_a_turn_that_completed_unseen_is_not_run_again(team, model):
    peer, alice = await team.process(), await team.person()
    ask = await alice.says("Pay the bill.")
    request = await model.asked()

    await suspend(psutil.Process(peer.pid))
    request.says("Paid.")
    (rollout,) = peer.state_dir.rglob("rollout-*.jsonl")
    await eventually(lambda: "task_complete" in rollout.read_text())
    await peer.kill()
    await peer.start()

    assert (await alice.outcome_of(ask)).text == "Paid."
    assert len(model.requests) == 1


async def test_an_answer_outlives_the_broker_and_then_the_peer(any_team, model):
    peer, alice = await any_team.process(), await any_team.person()
    ask = await alice.says("Pay the bill.")
    request = await model.asked()

    any_team.space.broker.stop()
    request.says("Paid.")
    await peer.logs("requests.closed")
    await peer.kill()
    any_team.space.broker.start()
    await peer.start()

    assert (await alice.outcome_of(ask)).text == "Paid."
    await peer.has_settled_all()
    assert len(model.requests) == len(await replies_stored(any_team, ask)) == 1


async def test_a_broker_that_is_away_as_the_turn_ends_gets_one_answer(any_team, model):
    peer, alice = await any_team.peer(), await any_team.person()
    ask = await alice.says("Pay the bill.")
    request = await model.asked()

    any_team.space.broker.kill()
    request.says("Paid.")
    await eventually(lambda: not peer.scopes()[f"dm:{alice.principal}"].open_requests)
    any_team.space.broker.start()

    assert (await alice.outcome_of(ask)).text == "Paid."
    await peer.has_settled_all()
    assert len(model.requests) == len(await replies_stored(any_team, ask)) == 1


@pytest.mark.parametrize("earlier", [[], ["One.", "Two."]])
@pytest.mark.parametrize("loss", ["inbox", "stream"])
async def test_a_dm_outlives_an_inbox_that_is_lost_while_the_peer_is_stopped(
    open_team, model, loss, earlier
):
    space, model.script = open_team.space, answering("Here.")
    peer, alice = await open_team.peer(start=False), await open_team.person()
    stream, inbox = space.consumer("dm", peer.settings.member)
    await space.api(f"CONSUMER.DELETE.{stream}.{inbox}")
    await alice.says("To nobody yet.")
    after = time.time()
    await peer.start()
    for text in earlier:
        after = time.time()
        await alice.outcome_of(await alice.says(text))
    await peer.has_settled_all()
    before = time.time()
    await peer.restart()
    await peer.stop()

    await space.api(
        f"CONSUMER.DELETE.{stream}.{inbox}" if loss == "inbox" else f"STREAM.DELETE.{stream}"
    )
    ask = await alice.says("Meanwhile.")
    await peer.start()

    await alice.outcome_of(ask)
    assert len(alice.heard) == len(earlier) + 1
    assert "nobody yet" not in model.requests[-1].everything
    config = (await space.api(f"CONSUMER.INFO.{stream}.{inbox}"))["config"]
    assert after < moment(config["opt_start_time"]).timestamp() < before


async def test_a_new_lifecycle_gets_no_dm_from_before_it_began(open_team, model):
    model.script = answering("Here.")
    peer, alice = await open_team.peer(), await open_team.person()
    await peer.stop()
    await alice.says("To the old one.")

    await peer.start(member=replace(peer.settings.member, lifecycle_uid="2" * 26))

    await alice.outcome_of(await alice.says("To the new one."))
    assert "the old one" not in model.requests[-1].everything


async def test_a_stop_between_the_answer_and_the_ack_sends_nothing_again(team, model, monkeypatch):
    peer, alice = await team.peer(), await team.person()
    model.script = answering("Paid.")
    with monkeypatch.context() as patch:
        reached = anyio.Event()
        patch.setattr(Deliveries, "settle", lambda *_: reached.set())
        ask = await alice.says("Pay the bill.")
        await reached.wait()
        await peer.stop()
    assert await peer.unacked() == 1
    await forget_duplicates(team.space)

    await peer.start()

    await peer.has_settled_all()
    await alice.catches_up()
    assert len(model.requests) == len(await replies_stored(team, ask)) == 1


async def test_an_answer_published_but_not_yet_noted_is_resent_under_its_id(
    team, model, monkeypatch
):
    peer, alice = await team.peer(), await team.person()
    model.script = answering("Paid.")
    with monkeypatch.context() as patch:
        patch.setattr(Outcomes, "finish", lambda *_: None)
        patch.setattr(Deliveries, "settle", lambda *_: None)
        ask = await alice.says("Pay the bill.")
        await alice.outcome_of(ask)
        await peer.stop()
    await forget_duplicates(team.space)

    await peer.start()

    await peer.has_settled_all()
    first, second = await replies_stored(team, ask)
    assert (first.id, first.text) == (second.id, second.text)
    assert len(model.requests) == 1


async def test_a_stop_in_the_middle_of_a_cancel_does_not_revive_the_work(team, model, monkeypatch):
    peer, alice = await team.peer(), await team.person()
    ask = await alice.says("Delete everything.")
    await model.asked()
    with monkeypatch.context() as patch:
        reached = hang(patch, ScopeThread, "interrupt")
        await alice.says("/cancel")
        await reached.wait()
        later = await alice.says("Just tidy up.")
        await alice.catches_up()
        await peer.stop()

    await peer.start()

    assert (await alice.outcome_of(ask)).outcome == "cancelled"
    request = await model.asked("Just tidy up.")
    assert "Delete everything." not in request.prompt.rpartition("📨")[2]
    request.says("Tidy.")
    assert (await alice.outcome_of(later)).text == "Tidy."
    assert len(model.requests) == 2


async def test_a_first_join_of_a_channel_answers_none_of_its_history(open_team, model):
    alice = await open_team.person(channels=("general", "extra"))
    model.script = answering("Hello.")
    await alice.mentions("Before your time.")
    peer = await open_team.peer()
    await alice.outcome_of(await alice.mentions("Now."))
    await peer.stop()
    await alice.mentions("Before your time.", channel="extra")

    await peer.start(member=replace(peer.settings.member, channels=("general", "extra")))
    await alice.outcome_of(await alice.mentions("Now.", channel="extra"))

    assert len(model.requests) == 2
    assert all("Before your time." in r.prompt.partition("📨")[0] for r in model.requests)


async def test_a_mention_missed_for_an_hour_is_told_and_kept_as_context(team, model, monkeypatch):
    peer, alice = await team.peer(), await team.person()
    await eventually(lambda: (peer.principal, "general") in team.space.daemon.memberships)
    await peer.stop()
    missed = await alice.mentions("Too long ago.")
    await eventually(peer.unacked)
    monkeypatch.setattr("connector_codex.host.inbound.sources.MENTION_LIFE", 0)

    await peer.start()
    assert "Ask again" in (await alice.outcome_of(missed)).text
    await alice.mentions("Now.")

    assert "Too long ago." in (await model.asked()).prompt.partition("📨")[0]


async def test_a_missed_mention_is_found_by_its_cursor_when_a_channel_is_added(
    open_team, model, monkeypatch
):
    monkeypatch.setattr("connector_codex.host.inbound.sources.CURSOR_DELAY", 0)
    await open_team.space.register("general", replay=True, replayWindow="1s")
    peer, alice = await open_team.peer(), await open_team.person()
    with open_database(StateFolder(peer.state_dir).journal, read_only=True) as db:

        async def has_moved():
            await alice.posts("Talk.")
            return ReadPositions(db).cursors()["general"].sequence

        await eventually(has_moved)
    await peer.stop()
    await alice.mentions("Missed.")
    await anyio.sleep(1)  # Out of the replay window.

    await peer.start(member=replace(peer.settings.member, channels=("general", "new")))

    assert "Missed." in (await model.asked()).prompt.partition("📨")[2]


@pytest.mark.parametrize("stopped", [True, False], ids=["stopped", "cut off"])
async def test_a_mention_in_a_new_store_is_not_taken_for_an_old_one(open_team, model, stopped):
    space, model.script = open_team.space, answering("Here.")
    alice = await open_team.person()
    for _ in range(2):
        await alice.posts("Talk.")
    peer = await open_team.peer(start=False, backfill_floor=2)
    async with relay_to(space.broker) as relay:
        await peer.start(access=relay.reroute(peer.settings.access))
        if stopped:
            await peer.stop()
        relay.accepting = False
        relay.cut()
        await space.api("STREAM.DELETE.CHAT_main")
        await space.create()
        ask = await alice.mentions("Are you there?")
        for _ in range(2):
            await alice.posts("Talk.")

        relay.accepting = True
        if stopped:
            await peer.start()

        assert (await alice.outcome_of(ask)).text == "Here."


async def test_a_progress_note_that_an_outage_has_made_stale_is_dropped(open_team, model):
    space, alice = open_team.space, await open_team.person()
    peer = await open_team.peer(start=False, progress=0.05)
    async with relay_to(space.broker) as relay:
        await peer.start(access=relay.reroute(peer.settings.access))
        held, free = relay.choke(b"Still working")
        ask = await alice.says("Work.")
        request = await model.asked()
        await held.wait()
        relay.accepting = False
        relay.cut()
        free.set()
        with open_database(StateFolder(peer.state_dir).journal, read_only=True) as db:
            await eventually(lambda: len([*Outcomes(db).unsent()]) > 3)
        request.says("Done.")
        await eventually(lambda: not peer.scopes()[f"dm:{alice.principal}"].open_requests)

        relay.accepting = True

        await alice.outcome_of(ask)
        assert [heard.text for heard in alice.heard] == ["Done."]


async def test_even_the_latest_progress_note_is_dropped_once_it_is_old(team, model, monkeypatch):
    monkeypatch.setattr("connector_codex.host.outbound.outbox.NOTE_LIFE", -1)
    await team.peer(max_turns=1, slot_notice=0)
    alice, bob = await team.person(), await team.person("bob")
    await alice.says("Hold the slot.")
    await model.asked()

    with capture_logs() as logs:
        ask = await bob.says("Work.")
        await eventually(lambda: any(line["event"] == "reply.stale" for line in logs))

    await bob.catches_up()
    assert not bob.about(ask)


async def test_history_below_the_launchers_floor_is_not_even_context(team, model):
    alice = await team.person()
    await alice.posts("Below.")
    await alice.posts("Above.")
    await team.peer(backfill_floor=1)

    await alice.mentions("Now.")

    prompt = (await model.asked()).prompt
    assert ("Below." in prompt, "Above." in prompt) == (False, True)
