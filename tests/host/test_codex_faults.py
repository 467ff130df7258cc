"""When Codex dies, hangs or will not stop, the work goes on or its sender is told."""

from contextlib import suppress

import psutil
import pytest

from connector_codex.host.scopes.thread import ScopeThread
from tests.support.peer import answering, is_dead
from tests.support.waiting import eventually, suspend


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
        turn = await start(*args)
        await eventually(lambda: model.requests)  # The turn cannot be interrupted meanwhile.
        return turn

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


async def test_a_fault_of_our_own_fails_one_request_and_not_the_peer(team, monkeypatch):
    monkeypatch.setattr(ScopeThread, "start_turn", lambda *_: 1 / 0)
    await team.peer()
    alice = await team.person()

    assert (await alice.outcome_of(await alice.says("Work."))).outcome == "failed"
    await alice.catches_up()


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


async def test_a_stuck_codex_dies_with_its_peer_and_leaves_its_threads_to_the_next(team, model):
    peer, alice = await team.process(), await team.person()
    ask = await alice.says("Work.")
    await model.asked()
    await suspend(stuck := peer.app_server())

    try:
        await peer.kill()
        await eventually(lambda: is_dead(stuck))
    finally:
        with suppress(psutil.NoSuchProcess):
            stuck.kill()
    await peer.start()

    (await model.asked("Work.")).says("Done.")
    assert (await alice.outcome_of(ask)).text == "Done."
