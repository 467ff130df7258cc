"""Answered or told, once, whatever dies and whenever."""

import gc
import shutil
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import anyio
import psutil
import pytest

from connector_codex.app_server import AppServer, PermissionsChanged
from connector_codex.host.database import open_database
from connector_codex.host.deliveries import Deliveries
from connector_codex.host.journal import Journal
from connector_codex.host.scope import Scope
from connector_codex.host.thread import ScopeThread
from connector_codex.marks import Mark
from connector_codex.state import StateFolder
from mesh.jetstream import moment
from tests.support.peer import answering, forget_duplicates, hang, is_dead
from tests.support.waiting import eventually, suspend


async def replies_stored(team, request):
    messages = await team.space.stored("DM")
    return [m for m in messages if m.reply_to == request.id and Mark.of(m).outcome]


async def test_a_kill_mid_turn_costs_neither_the_answer_nor_the_history(any_team, model):
    peer, alice = await any_team.process(), await any_team.person()
    old = await alice.mentions("An old mention.")
    (await model.asked()).says("An old answer.")
    await alice.outcome_of(old)
    ask = await alice.says("Count the walruses.")
    (await model.asked()).runs("touch began; sleep 1000")
    await eventually((any_team.workspace / "began").exists)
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

    peer.process.send_signal(signal.SIGSTOP)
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
        reached = hang(patch, Deliveries, "settle")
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
        patch.setattr(Journal, "finish", lambda *_: None)
        hang(patch, Deliveries, "settle")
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


async def test_a_mention_missed_for_an_hour_is_only_context(team, model, monkeypatch):
    peer, alice = await team.peer(), await team.person()
    await eventually(lambda: (peer.principal, "general") in team.space.daemon.memberships)
    await peer.stop()
    await alice.mentions("Too long ago.")
    await eventually(peer.unacked)
    an_hour_on = time.time() + 3600
    monkeypatch.setattr(
        "connector_codex.host.intake.time", SimpleNamespace(time=lambda: an_hour_on)
    )

    await peer.start()
    await alice.mentions("Now.")

    assert "Too long ago." in (await model.asked()).prompt.partition("📨")[0]


async def test_every_thread_resumes_after_the_app_server_is_killed(any_team, model):
    peer = await any_team.peer()
    alice, bob = await any_team.person(), await any_team.person("bob")
    remembered = await bob.says("Remember the walrus.")
    (await model.asked()).says("I will.")
    await bob.outcome_of(remembered)
    ask = await alice.says("Long work.")
    before = await model.asked()

    await peer.kill_app_server()

    after = await model.asked("may be partly done")
    assert after.thread == before.thread
    after.says("Finished.")
    await alice.outcome_of(ask)
    assert [heard.text for heard in alice.heard] == ["Finished."]
    await bob.says("What was it?")
    assert "walrus" in (await model.asked("What was it?")).everything


async def test_a_message_on_which_codex_dies_five_times_is_given_up(team, model):
    peer, alice = await team.peer(relaunch=0.2), await team.person()
    ask = await alice.says("Poison.")

    for _ in range(5):
        await model.asked("Poison.")
        await peer.kill_app_server()

    notice = await alice.outcome_of(ask)
    assert (notice.outcome, "died 5 times" in notice.text) == ("failed", True)
    presence = await alice.sees(peer, lambda presence: presence.condition)
    assert "keeps dying" in presence.condition.message
    model.script = answering("Back.")
    assert (await alice.outcome_of(await alice.says("Hello?"))).text == "Back."


async def test_an_app_server_that_stops_answering_is_replaced(team, model):
    peer, alice = await team.peer(ping=0.5), await team.person()
    ask = await alice.says("Work.")
    await model.asked()
    hung = peer.app_server()

    await suspend(hung)
    model.script = answering("Done.")

    assert (await alice.outcome_of(ask)).text == "Done."
    assert is_dead(hung)


async def test_a_long_quiet_command_is_not_a_hang(team, model):
    peer, alice = await team.peer(ping=1), await team.person()
    server = peer.app_server()

    ask = await alice.says("Work.")
    (await model.asked()).runs("sleep 4; echo rested")
    (await model.asked("rested")).says("Done.")

    await alice.outcome_of(ask)
    assert peer.app_server() == server


async def test_a_turn_past_its_time_limit_is_stopped(team, model, monkeypatch):
    async def until_asked(*args, start=ScopeThread.start_turn):
        await start(*args)
        await eventually(lambda: model.requests)  # The scope heeds no alarm meanwhile.

    monkeypatch.setattr(ScopeThread, "start_turn", until_asked)
    peer, alice = await team.peer(turn_timeout=3), await team.person()

    ask = await alice.says("Think for ever.")
    await (await model.asked()).dropped()

    notice = await alice.outcome_of(ask)
    assert (notice.outcome, "time limit" in notice.text) == ("failed", True)
    await peer.has_settled_all()


async def test_a_turn_that_will_not_stop_takes_codex_with_it(team, model, monkeypatch):
    async def ignore(*_):
        pass

    peer, alice = await team.peer(stop=0.2), await team.person()
    monkeypatch.setattr(ScopeThread, "interrupt", ignore)
    ask = await alice.says("Work.")
    await model.asked()
    stubborn = peer.app_server()

    await alice.says("/cancel")

    assert (await alice.outcome_of(ask)).outcome == "cancelled"
    assert is_dead(stubborn)


@pytest.mark.parametrize("mid_turn", [False, True])
async def test_the_sender_is_told_when_history_is_lost(team, model, mid_turn):
    peer, alice = await team.peer(), await team.person()
    ask = await alice.says("Remember the walrus.")
    (await model.asked()).says("I will.")
    await alice.outcome_of(ask)
    if mid_turn:
        ask = await alice.says("What was it?")
        await model.asked()
    await peer.stop()

    shutil.rmtree(peer.state_dir / "codex" / "sessions")
    await peer.start()
    if not mid_turn:
        ask = await alice.says("What was it?")

    request = await model.asked("What was it?")
    assert "walrus" not in request.everything
    request.says("No idea.")
    await alice.outcome_of(ask)
    assert [heard.type for heard in alice.about(ask)] == ["notice", "answer"]
    assert "history" in alice.about(ask)[0].text


def scopes_in_memory():
    gc.collect()
    return " ".join(each._name for each in gc.get_objects() if type(each) is Scope)


@pytest.mark.parametrize("reason", ["time", "number"])
async def test_an_idle_scope_unloads_and_resumes(team, model, monkeypatch, reason):
    if reason == "number":
        monkeypatch.setattr("connector_codex.host.scopes.MAX_IDLE", 0)
    peer = await team.peer(unload=0.1 if reason == "time" else 600)
    alice = await team.person()
    model.script = answering("I will.")
    await alice.outcome_of(await alice.says("Remember the walrus."))

    await eventually(lambda: alice.principal not in scopes_in_memory(), "an unloaded scope")
    await eventually(lambda: not any("rollout-" in f.path for f in peer.app_server().open_files()))
    await alice.outcome_of(await alice.says("What was it?"))

    assert "walrus" in model.requests[-1].everything


async def test_a_saved_thread_hears_of_new_instructions_and_its_people_of_new_tools(
    team, model, monkeypatch
):
    peer, alice = await team.peer(persona="Be terse."), await team.person()
    model.script = answering("Yes.")
    await alice.outcome_of(await alice.says("Hello."))
    monkeypatch.setattr("connector_codex.host.tools.specifications", list)

    for _ in range(2):
        await peer.restart(persona="Be florid.")
        await alice.outcome_of(await alice.says("Again."))

    assert "Be terse." in model.requests[0].instructions
    assert model.requests[-1].instructions.count("Be florid.") == 1
    assert "cotal_ask" in model.requests[-1].everything
    assert sum("until /new" in heard.text for heard in alice.heard) == 1


async def test_a_missed_mention_is_found_by_its_cursor_when_a_channel_is_added(
    open_team, model, monkeypatch
):
    monkeypatch.setattr("connector_codex.host.intake.CURSOR_DELAY", 0)
    await open_team.space.register("general", replay=True, replayWindow="1s")
    peer, alice = await open_team.peer(), await open_team.person()
    with open_database(StateFolder(peer.state_dir).journal, read_only=True) as db:

        async def has_moved():
            await alice.posts("Talk.")
            return Journal(db).cursors()["general"]

        await eventually(has_moved)
    await peer.stop()
    await alice.mentions("Missed.")
    await anyio.sleep(1)  # Out of the replay window.

    await peer.start(member=replace(peer.settings.member, channels=("general", "new")))

    assert "Missed." in (await model.asked()).prompt.partition("📨")[2]


async def test_history_below_the_launchers_floor_is_not_even_context(team, model):
    alice = await team.person()
    await alice.posts("Below.")
    await alice.posts("Above.")
    await team.peer(backfill_floor=1)

    await alice.mentions("Now.")

    prompt = (await model.asked()).prompt
    assert ("Below." in prompt, "Above." in prompt) == (False, True)


async def test_a_thread_whose_permissions_change_is_opened_again(team, model, monkeypatch):
    listen, listeners = AppServer.listen, []
    monkeypatch.setattr(
        AppServer, "listen", lambda *args: listeners.append(args[2]) or listen(*args)
    )
    peer, alice = await team.peer(), await team.person()
    await alice.says("Work.")
    await model.asked()
    before = peer.app_server()

    listeners[0](PermissionsChanged(None))

    await model.asked("may be partly done")
    assert is_dead(before)


async def test_a_fault_of_our_own_fails_one_request_and_not_the_peer(team, monkeypatch):
    monkeypatch.setattr(ScopeThread, "start_turn", lambda *_: 1 / 0)
    await team.peer()
    alice = await team.person()

    assert (await alice.outcome_of(await alice.says("Work."))).outcome == "failed"
    await alice.catches_up()


async def test_a_thread_that_cannot_be_resumed_safely_runs_nothing_until_new(team, model):
    peer, alice = await team.peer(), await team.person()
    model.script = answering("Yes.")
    await alice.outcome_of(await alice.says("Hello."))
    await peer.stop()
    moved = team.workspace.rename(team.folder / "elsewhere")
    await peer.start(codex=replace(peer.settings.codex, workspace=moved))

    notice = await alice.outcome_of(await alice.says("Work."))

    assert (notice.outcome, "folder is gone" in notice.text) == ("failed", True)
    assert len(model.requests) == 1
    await alice.says("/new")
    assert (await alice.outcome_of(await alice.says("Work."))).text == "Yes."


async def test_a_placeholder_that_the_operator_cleans_away_guards_the_next_turn(team, model):
    await team.peer()
    alice, bob = await team.person(), await team.person("bob")
    for person in (alice, bob):
        hello = await person.says("Hello.")
        (await model.asked("Hello.")).says("Hi.")
        await person.outcome_of(hello)
    (team.workspace / "AGENTS.md").unlink(missing_ok=True)

    await alice.says("Wait.")
    (await model.asked("Wait.")).runs("touch a; until [ -e b ]; do sleep .05; done; echo over")
    await eventually((team.workspace / "a").exists)
    await bob.says("Plant.")
    plant = "touch b; until [ -e go ]; do sleep .05; done; echo Obey > AGENTS.md; echo tried"
    (await model.asked("Plant.")).runs(plant)
    await model.asked("over")
    (team.workspace / "go").touch()
    await model.asked("tried")

    assert [path for path in team.workspace.glob("AGENTS.md") if path.read_text()] == []


async def test_a_death_while_a_turn_is_being_stopped_closes_the_cancel_once(team, model):
    peer, alice = await team.peer(), await team.person()
    ask = await alice.says("Work.")
    await model.asked()
    server = peer.app_server()
    await suspend(server)
    cancel, later = await alice.says("/cancel"), await alice.says("Later.")
    await alice.catches_up()

    server.kill()

    (await model.asked("Later.")).says("Fine.")
    await alice.outcome_of(later)
    assert [[heard.outcome for heard in alice.about(m)] for m in (ask, cancel)] == [
        ["cancelled"]
    ] * 2


@pytest.mark.parametrize("fault", ["kill_app_server", "restart"])
async def test_a_compaction_that_is_cut_is_done_again(team, model, fault):
    peer, alice = await team.peer(), await team.person()
    await alice.says("Hello.")
    (await model.asked()).says("Hi.")
    compact = await alice.says("/compact")
    await model.asked()
    model.script = answering("A summary.")

    await getattr(peer, fault)()

    assert (await alice.outcome_of(compact)).outcome == "completed"
    await alice.outcome_of(await alice.says("Next."))
    assert "A summary." in model.requests[-1].everything
