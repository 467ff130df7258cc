"""A scope's thread over time: lost, unloaded, resumed, and kept within its sandbox."""

import gc
import shutil
from dataclasses import replace

import pytest

from connector_codex.host.scopes.scope import Scope
from tests.support.peer import answering
from tests.support.waiting import eventually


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
    return " ".join(str(each.name) for each in gc.get_objects() if type(each) is Scope)


@pytest.mark.parametrize("reason", ["time", "number"])
async def test_an_idle_scope_unloads_and_resumes(team, model, monkeypatch, reason):
    if reason == "number":
        monkeypatch.setattr("connector_codex.host.scopes.loaded.MAX_IDLE", 0)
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
    monkeypatch.setattr("connector_codex.host.scopes.tools.specifications", list)

    for _ in range(2):
        await peer.restart(persona="Be florid.")
        await alice.outcome_of(await alice.says("Again."))

    assert "Be terse." in model.requests[0].instructions
    assert model.requests[-1].instructions.count("Be florid.") == 1
    assert "cotal_ask" in model.requests[-1].everything
    assert sum("until /new" in heard.text for heard in alice.heard) == 1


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
