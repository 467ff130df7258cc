"""`history`, `usage` and the daily budgets."""

import time
from dataclasses import replace

from connector_codex.host.store.database import DAY
from connector_codex.host.store.history import TurnHistory
from connector_codex.host.store.status import reading
from connector_codex.stand_in import responses
from tests.host.test_repair import FLAGGED, OPENAI, refuse
from tests.operator.conftest import exchange
from tests.support.model import PLAIN_TOOLS
from tests.support.peer import answering
from tests.support.waiting import eventually

PATCH = "*** Begin Patch\n*** Add File: patched.txt\n+Hello.\n*** End Patch"


async def test_history_and_usage_say_what_was_done_for_whom(team, model, operator):
    peer, alice, bob = await team.peer(), await team.person(), await team.person("bob")
    ask = await alice.says("Write two files.\n2027-01-01 forged \x1b[2J")
    (await model.asked()).patches(PATCH)
    (await model.asked()).runs("touch touched.txt")
    (await model.asked()).says("Both are there.")
    await alice.outcome_of(ask)

    shared = await alice.mentions("Plan the release.")
    (await model.asked()).runs("true")
    await (await model.asked()).stalls()
    await bob.mentions("And the notes.")
    (await model.asked("the notes")).sends(responses.message("Planned.", None), tokens=51)
    await alice.outcome_of(shared)

    direct, channel = await operator.runs("history", "--json")
    assert direct["files"] == ["patched.txt", "touched.txt"]
    assert "touch touched.txt" in direct["commands"][0]
    assert (direct["outcome"], direct["tokens"]) == ("completed", 330)
    assert [sender["name"] for sender in channel["senders"]] == ["alice", "bob"]
    model.script = answering("A summary.")
    await exchange(alice, "/compact")
    await peer.stop()

    told = await operator.runs("history", "alice")
    assert "  alice: Write two files.\n      2027-01-01 forged \ufffd[2J\n" in told
    assert "  Codex: Both are there.\n  changed: patched.txt, touched.txt" in told
    assert ("Plan the release" in told, told.count("changed:")) == (False, 1)
    spent = await operator.runs("usage", "--json")
    assert [(row["name"], row["turns"], row["input"], row["output"]) for row in spent["rows"]] == [
        ("alice", 3, 520, 55),
        ("bob", 1, 21, 5),
    ]
    cut = spent["rows"][0]["estimated"]  # Her request, which his steer cut off.
    assert (cut, spent["tokens"]) == (110, 711)
    by_scope = (await operator.runs("usage", "--by=scope")).splitlines()
    assert by_scope[2].split() == [
        "#general",
        "channel:general",
        "1",
        "271",
        "141",
        "0",
        "20",
        "110",
    ]
    assert {scope.name for scope in peer.scopes().values()} == {"alice", "#general"}
    with reading(peer.state_dir) as db:
        assert [(each.key, each.tokens) for each in TurnHistory(db).spent("model", since=1)] == [
            (model.name, 711)
        ]
        assert TurnHistory(db).spent("day", since=time.time()) == []


async def test_a_senders_budget_stops_only_them_and_only_for_the_day(team, model):
    peer = await team.peer(start=False, sender_tokens_per_day=200, tokens_per_day=500)
    alice, bob = await team.person(), await team.person("bob")
    to_noon = DAY / 2 - time.time() % DAY
    peer.clock = lambda: time.time() + to_noon
    await peer.start()

    ask = await alice.says("Dig deep.")
    (await model.asked()).runs("true")
    (await model.asked()).runs("true")
    stop = await alice.outcome_of(ask)
    assert (stop.outcome, "your 200 tokens for today" in stop.text) == ("failed", True)
    assert "resets at 00:00 UTC, in 1" in stop.text

    await peer.restart()
    model.script = answering("Yes.")
    assert (await exchange(alice, "Again?")).outcome == "refused"
    model.script = None
    his = await bob.mentions("Start here.")
    held = await model.asked()
    assert (await alice.outcome_of(await alice.mentions("Add mine."))).outcome == "refused"
    held.says("Only his.")
    assert (await bob.outcome_of(his)).text == "Only his."
    assert "Add mine." not in model.requests[-1].everything
    assert (await exchange(alice, "/diff")).outcome == "completed"

    async def lavish(request):
        request.sends(responses.message("Paid for.", "final_answer"), tokens=400)

    model.script = lavish
    assert (await exchange(bob, "Me?")).text == "Paid for."
    assert "This peer has used its 500 tokens" in (await exchange(bob, "More?")).text

    peer.clock = lambda: time.time() + to_noon + DAY
    await peer.restart()
    assert (await exchange(alice, "Today?")).text == "Paid for."

    # What is open already does not start again under a budget that has been lowered.
    model.script = None
    ask = await bob.says("Half done.")
    await model.asked()
    asked = len(model.requests)
    await peer.restart(limits=replace(peer.settings.limits, tokens_per_day=400))
    assert "used its 400 tokens" in (await bob.outcome_of(ask)).text
    assert len(model.requests) == asked


async def test_every_token_is_counted_once_whatever_befalls_the_thread(team, model):
    """A provider that reports its rate limits makes Codex repeat its last count."""
    peer, alice = await team.peer(), await team.person()
    billed, refusals = [], {"vile": FLAGGED}

    async def script(request):
        if how := next((how for word, how in refusals.items() if word in request.everything), None):
            refuse(request, how)
        else:
            billed.append(100 + 7 * len(billed))
            request.sends(responses.message("Yes.", "final_answer"), tokens=billed[-1])
        request.response.headers.update({"x-codex-primary-used-percent": "12"})

    async def check(*texts):
        for text in texts:
            await exchange(alice, text)
        with reading(peer.state_dir) as db:
            (spent,) = TurnHistory(db).spent("person", since=1)
        (scope,) = peer.scopes().values()
        assert spent.tokens == scope.tokens == sum(billed), texts

    model.script = script
    await check("One.", "Two.", "/compact", "Three.")
    await check("Something vile.", "Also vile.", "After a revert.")
    await exchange(alice, "Once more vile.")
    await peer.restart()
    await check("After a revert and a restart.")
    refusals["haystack"] = OPENAI
    await check("A haystack.", "After an overflow.")
    refusals["Yes"] = refusals[""] = (400, {"message": "Unknown parameter."})
    await check("A fresh thread fails too.")
    del refusals["Yes"], refusals[""]
    await check("Back on the old one.")
    refusals["Back on"] = (422, {"detail": "no"})
    await check("Now a fresh one helps.", "/new", "A new one.")
    await peer.kill_app_server()
    await check("After Codex died.")

    model.script = None
    await alice.says("Cancelled in the middle of a command.")
    (await model.asked()).runs("sleep 986")
    billed.append(110)
    await eventually(lambda: peer.runs("sleep 986"))
    await check("/cancel")


async def test_the_history_keeps_no_key_that_the_provider_quoted(team, model):
    peer, alice = await team.peer(), await team.person()
    await alice.says("Work.")
    refuse(await model.asked(), (403, {"message": "sk-narwhal may not do that."}))
    await alice.hears("forbade")
    with reading(peer.state_dir) as db:
        (error,) = (each.text for each in TurnHistory(db).entries(1) if each.kind == "error")
    assert ("may not do that" in error, "narwhal" in error) == (True, False)


async def test_requests_that_are_cut_off_count_against_the_budget(team, model, operator):
    peer, alice = await team.peer(tokens_per_day=20_000), await team.person()

    async def spent():
        (row,) = (await operator.runs("usage", "--json"))["rows"]
        return [row[part] for part in ("input", "cached", "output", "estimated")]

    await alice.says("Run it.")
    usage = {"input_tokens": 3900, "output_tokens": 100, "total_tokens": 4000}
    usage["input_tokens_details"] = {"cached_tokens": 3000}
    (await model.asked())._answer(responses.response(responses.message("Ran.", None), usage=usage))
    await alice.hears("Ran.")

    await alice.says("Cancelled.")
    await (await model.asked("Cancelled.")).stalls()
    await exchange(alice, "/cancel")
    await alice.says("Crashed.")
    await (await model.asked("Crashed.")).stalls()
    await peer.kill_app_server()
    request = await model.asked("Crashed.")
    *reported, estimated = await spent()
    assert (reported, estimated // 1000) == ([900, 3000, 100], 8)

    await request.stalls()
    await alice.says("Steered once.")
    await (await model.asked("Steered once.")).stalls()
    stop = await exchange(alice, "Steered twice.")
    assert "used its 20,000 tokens" in stop.text


async def test_a_steer_during_a_command_cuts_nothing_off(team, model):
    model.name = PLAIN_TOOLS  # Only its commands keep a steer unread.
    peer, alice = await team.peer(), await team.person()
    ask = await alice.says("Run it.")
    (await model.asked()).runs("until [ -e go ]; do sleep 0.05; done")
    await eventually(lambda: peer.runs("sleep 0.05"))
    for text in ("And this.", "And that."):
        await alice.says(text)
        await alice.has_steered()
    model.script = answering("Done.")
    next(peer.state_dir.glob("copies/*")).joinpath("go").touch()
    await alice.outcome_of(ask)
    (scope,) = peer.scopes().values()
    assert scope.tokens == 110 * len(model.requests)
