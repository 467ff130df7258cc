"""The default model's habits: it replies in remarks, asks without waiting, and runs scripts."""

import re

import psutil

from connector_codex.runtime.scripts import SCRIPT_HOST
from connector_codex.stand_in.responses import function_call, message
from tests.host.test_repair import exchange
from tests.runtime.sandbox.watching import attempt, named, works
from tests.support.waiting import eventually

SLEEP = function_call("sleep", {"duration_ms": 600_000}) | {"namespace": "clock"}


def question(title):
    return function_call("request_user_input_async", {"questions": [{"title": title}]})


async def test_a_question_in_mid_turn_gets_its_reply_once(team, model):
    await team.peer()
    alice, bot = await team.person(), await team.agent()
    heard = {}

    for sender in (alice, bot):
        await sender.says("Work.")
        await (await model.asked("Work.")).stalls()
        ask = await sender.says("Which port?")
        reply = message("Port eighty.", "commentary")
        (await model.asked("Which port?")).sends(reply, question("Go on?"))
        request = await model.asked()
        if sender is alice:
            await alice.hears("Port eighty.")
        request.says("Done.")
        await sender.outcome_of(ask)
        heard[sender] = [each.text for each in sender.about(ask)]

    assert heard[alice] == ["Port eighty.", "Codex asks:\nGo on?", "Done."]
    assert heard[bot] == ["Port eighty.\n\nDone."]


async def test_each_question_arrives_at_once_and_the_sleep_for_it_lends_the_slot(team, model):
    peer = await team.peer(max_turns=1)
    alice, bob = await team.person(), await team.person("bob")
    work = await alice.says("Paint it.")
    for title in ("Which wall?", "Which colour?"):
        (await model.asked()).sends(question(title))
        await alice.hears(title)
    (await model.asked()).sends(SLEEP)

    await alice.sees(peer, lambda presence: presence.status == "waiting")
    assert "waiting for an answer to its question" in await alice.has_steered()
    other = await bob.says("Meanwhile.")
    held = await model.asked("Meanwhile.")
    await alice.says("Green.")
    woken = await model.asked("Green.")
    assert "working (thinking)" in await alice.has_steered()
    held.says("Yes.")
    woken.says("Painted.")

    assert (await bob.outcome_of(other)).text == "Yes."
    assert (await alice.outcome_of(work)).text == "Painted."


async def test_the_model_is_woken_if_it_sleeps_for_an_answer_that_nobody_can_give(team, model):
    await team.peer()
    await (await team.agent()).says("Paint it.")
    (await model.asked()).sends(question("Which colour?"))
    (await model.asked()).sends(SLEEP)

    assert "Nobody can answer" in (await model.asked()).instructions


async def test_a_cancel_ends_a_script_that_outlived_its_turn(team, model):
    await team.peer()
    alice = await team.person()
    work = await alice.says("Watch the narwhal.")
    loop = "for (;;) await new Promise(resolve => setTimeout(resolve, 1000));"
    (await model.asked()).evaluates(loop, yield_time_ms=50)
    request = await model.asked("Script running with cell ID")
    cell = request.tool_output.splitlines()[0].split()[-1]
    request.says("Watching.")
    await alice.outcome_of(work)

    await exchange(alice, "/cancel")

    await alice.says("And now?")
    wait = function_call("wait", {"cell_id": cell, "yield_time_ms": 50})
    (await model.asked("And now?")).sends(wait)
    request = await model.asked()
    assert "stale" in request.tool_output
    assert "narwhal" in request.everything


async def test_a_script_is_held_to_the_memory_limit(machine):
    hoard = "const held = new Uint8Array(300 * 2 ** 20).fill(1);"
    wait = "await new Promise(resolve => setTimeout(resolve, 600000)); text(held.length)"
    async with machine.running(max_memory=200 * 2**20) as peer:
        talk = await peer.open()
        assert await works(talk)
        [host] = named(SCRIPT_HOST, psutil.Process(peer.server.pid).children())

        (await talk.ask()).evaluates(hoard + wait)

        await eventually(lambda: not named(SCRIPT_HOST, [host]), "the end of the script")
        request = await peer.model.asked()
        assert re.search("session closed|outcome failed", request.tool_output)
        await talk.finish(request)
        [notice] = talk.minder.told
        assert "200 MB of memory (--max-memory)" in notice
        assert "runtime was replaced" in await attempt(talk, "true")
        assert await works(talk)
