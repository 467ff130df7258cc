"""`watch` and `cancel`, and the socket that they go through."""

import stat
from dataclasses import replace

from connector_codex.protocol import RequestOptions
from connector_codex.state import StateFolder
from tests.support.waiting import eventually


async def test_the_operator_watches_and_cancels_in_a_deep_state_folder(team, model, operator):
    peer, alice = await team.peer(start=False), await team.person()
    peer.state_dir = team.folder / ("deep" * 40) / "state"
    codex = replace(peer.settings.codex, state_dir=peer.state_dir)
    await peer.start(codex=replace(codex, allow_read=(peer.state_dir.parent,)))
    socket = StateFolder(peer.state_dir).socket
    assert stat.filemode(socket.stat().st_mode) == "srw-------"

    work = await alice.says("Wait a while.")
    (await model.asked()).runs(f"test -d {socket.parents[1]} && ! test -e {socket} && echo hidden")
    (await model.asked("hidden")).runs("sleep 987 # \x1b]0;forged\x07", yield_time_ms=250)
    await model.asked()
    queued = await alice.says("/diff")
    mention = await alice.mentions("Meanwhile, here.")
    other = await model.asked("Meanwhile")

    async with operator.user.starts("watch", "ALICE", *operator.flags()) as watch:
        await watch.shows(r"alice +alice +1 +220 +working \(running .*sleep 987")
        assert "220 tokens today" in watch.out
        assert await operator.runs("cancel", "alice") == "The operator cancelled 2 requests.\n"
        await watch.shows("Nothing is in hand.")
        assert "\x1b" not in watch.out
        assert "#general" not in watch.out

    closing = await alice.outcome_of(work)
    assert (closing.outcome, closing.text) == ("cancelled", "The operator cancelled 2 requests.")
    assert closing.covers == [work.id, queued.id]
    await eventually(lambda: not peer.runs("sleep 987"))
    other.says("Here.")
    assert (await alice.outcome_of(mention)).text == "Here."

    await alice.says("Aside.", extra=RequestOptions(conversation="login").as_extra())
    await model.asked("Aside.")
    async with operator.user.starts("watch", *operator.flags()) as watch:
        await watch.shows(r"alice \(login\) +alice ")

    assert "No conversation is called 'nobody'" in (await operator.tries("cancel", "nobody")).err
    await peer.stop()
    assert "No peer is running" in (await operator.tries("cancel", "#general")).err


async def test_a_name_that_two_senders_use_cancels_neither(team, model, operator):
    await team.peer()
    alice, namesake = await team.person(), await team.person("other")
    body = {"id": "1", "from": {"id": namesake.principal, "name": "alice"}}
    await alice.says("Mine.")
    await team.raw(namesake.principal, body | {"parts": [{"kind": "text", "text": "Theirs."}]})
    await model.asked("Mine.")
    theirs = await model.asked("Theirs.")

    refusal = await operator.tries("cancel", "alice")
    assert (refusal.code, f"alice (dm:{namesake.principal})" in refusal.err) == (1, True)
    await operator.runs("cancel", f"dm:{namesake.principal}")
    await theirs.dropped()
    assert "working" in await alice.has_steered()


async def test_the_operator_cancels_while_the_broker_is_away(team, model, operator):
    await team.peer()
    alice = await team.person()
    await alice.says("Work.")
    work = await model.asked()
    team.space.broker.stop()

    assert await operator.runs("cancel", "alice") == "The operator cancelled 1 request.\n"
    await work.dropped()
    team.space.broker.start()


async def test_status_fails_while_a_running_peer_cannot_serve(team, model, operator):
    await team.peer(tokens_per_day=100)
    alice = await team.person()
    ask = await alice.says("Spend it.")
    (await model.asked()).says("Spent.")
    await alice.outcome_of(ask)
    spent = await operator.tries("status")
    team.space.broker.stop()
    cut_off = await operator.tries("status")

    assert (spent.code, "cannot serve: this peer has used its tokens" in spent.out) == (5, True)
    assert (cut_off.code, "cannot serve: its broker" in cut_off.out) == (5, True)
