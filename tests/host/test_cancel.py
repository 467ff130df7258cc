"""`/cancel` stops its own scope's work, for good."""

import time
from types import SimpleNamespace

import pytest

from tests.support.model import PLAIN_TOOLS
from tests.support.peer import answering, forget_duplicates
from tests.support.waiting import eventually


async def test_a_cancel_ends_its_scopes_commands_and_no_others(any_team, model):
    model.name = PLAIN_TOOLS  # Only its commands keep a steer unread.
    peer = await any_team.peer()
    alice, bob = await any_team.person(), await any_team.person("bob")
    ask, other = await alice.says("Mine."), await bob.says("His.")
    (await model.asked("Mine.")).runs("sleep 1000", yield_time_ms=250)
    (await model.asked("Process running")).runs("sleep 1001")
    (await model.asked("His.")).runs("sleep 1002")
    await eventually(lambda: all(peer.runs(f"sleep {n}") for n in (1000, 1001, 1002)))
    unread, queued = await alice.says("A steer."), await alice.says("/diff")

    cancel = await alice.says("/cancel")
    notice = await alice.outcome_of(cancel)

    assert (notice.type, notice.outcome) == ("notice", "cancelled")
    assert notice.covers == [ask.id, unread.id, queued.id, cancel.id]
    await eventually(lambda: not (peer.runs("sleep 1000") or peer.runs("sleep 1001")))
    assert peer.runs("sleep 1002")
    assert not bob.about(other)

    await alice.says("Something new.")
    prompt = (await model.asked("Something new.")).prompt
    assert "A steer." not in prompt
    assert "were cancelled" in prompt


async def test_a_cancel_straight_after_the_request_or_sent_twice(team, model):
    peer = await team.peer()
    alice = await team.person()

    sent = []
    for _ in range(8):
        sent += [await alice.says(text) for text in ("Work.", "/cancel", " @Codex /STOP ")]
        await alice.outcome_of(sent[-1])
    await peer.has_settled_all()

    assert [[heard.outcome for heard in alice.about(m)] for m in sent] == [["cancelled"]] * 24
    model.script = answering("Still here.")
    assert (await alice.outcome_of(await alice.says("Hello?"))).text == "Still here."


async def test_a_cancel_when_idle_ends_leftover_commands(team, model):
    peer = await team.peer()
    alice = await team.person()
    ask = await alice.says("Start a server.")
    (await model.asked()).runs("sleep 1003", yield_time_ms=250)
    (await model.asked()).says("It runs.")
    await alice.outcome_of(ask)
    await eventually(lambda: peer.runs("sleep 1003"))

    await alice.outcome_of(await alice.says("/cancel"))

    await eventually(lambda: not peer.runs("sleep 1003"))


async def test_a_cancel_waits_for_no_slot_and_finds_an_anycast_still_in_the_broker(team, model):
    await team.peer(max_turns=1, role="coder")
    alice, bob = await team.person(), await team.person("bob")
    await bob.says("Hold the slot.")
    holding = await model.asked()

    waiting, queued = await alice.says("Waiting."), await alice.anycasts("Queued.")
    await alice.says("/cancel")
    assert (await alice.outcome_of(waiting)).outcome == "cancelled"
    holding.says("Done.")

    assert (await alice.outcome_of(queued)).outcome == "cancelled"
    assert len(model.requests) == 1


async def test_a_cancel_that_comes_again_spares_later_work(team, model):
    await team.peer()
    alice = await team.person()
    cancel = await alice.says("/cancel")
    await alice.outcome_of(cancel)
    await forget_duplicates(team.space)
    ask = await alice.says("Later work.")
    request = await model.asked()

    await team.raw(alice.principal, cancel.to_wire())
    await alice.has_steered()
    request.says("Done.")

    assert (await alice.outcome_of(ask)).outcome == "completed"


async def test_on_a_channel_a_cancel_must_mention_us(team, model):
    await team.peer()
    alice = await team.person()
    ask = await alice.mentions("Work.")
    await model.asked()

    await alice.posts("/cancel")
    assert "Now: working" in (await alice.outcome_of(await alice.mentions("/status"))).text
    await alice.mentions("@codex /cancel")

    assert (await alice.outcome_of(ask)).outcome == "cancelled"


async def test_a_channels_cancel_is_never_too_old_for_work_that_resumes(team, model, monkeypatch):
    peer, alice = await team.peer(), await team.person()
    ask = await alice.mentions("Drop the tables.")
    await model.asked()
    await peer.stop()
    await alice.mentions("@codex /cancel")
    monkeypatch.setattr("connector_codex.host.inbound.sources.MENTION_LIFE", 0)

    await peer.start()

    assert (await alice.outcome_of(ask)).outcome == "cancelled"


async def test_no_amount_of_talk_keeps_the_model_from_hearing_of_a_cancel_once(team, model):
    await team.peer(account_retry=600)
    alice = await team.person()
    await alice.mentions("Delete the walrus.")
    (await model.asked()).fails(401)
    await alice.hears("login")
    await alice.outcome_of(await alice.mentions("/cancel"))
    model.script = answering("Yes.")

    for number in range(30):
        await alice.posts(f"Talk {number}.")
    for text in ("Are you back?", "And now?"):
        await alice.outcome_of(await alice.mentions(text))

    assert ["were cancelled" in request.prompt for request in model.requests[1:]] == [True, False]


async def test_the_model_hears_that_an_anycast_was_cancelled_after_it_went_back(team, model):
    await team.peer(role="coder", account_retry=600)
    alice = await team.person()
    ask = await alice.anycasts("Delete the walrus.")
    (await model.asked()).fails(401)
    await alice.hears("login")
    await alice.outcome_of(await alice.says("/cancel"))
    model.script = answering("Yes.")

    await alice.says("Are you back?")
    assert (await alice.outcome_of(ask)).outcome == "cancelled"
    await alice.outcome_of(await alice.says("And now?"))

    assert "were cancelled" in model.requests[-1].everything


async def test_a_new_thread_hears_nothing_of_a_cancel_in_the_old(team, model):
    await team.peer()
    alice = await team.person()
    await alice.says("Work.")
    await model.asked()

    for line in ("/cancel", "/new", "Hello."):
        await alice.says(line)

    assert "were cancelled" not in (await model.asked("Hello.")).prompt


@pytest.mark.parametrize("skew", [120, -120], ids=["fast", "slow"])
async def test_a_channels_cancel_keeps_its_place_whatever_our_clock_says(
    open_team, model, monkeypatch, skew
):
    monkeypatch.setattr("mesh.delivery.time", SimpleNamespace(time=lambda: time.time() + skew))
    peer, alice = await open_team.peer(), await open_team.person()
    await alice.outcome_of(await alice.mentions("/cancel"))
    await peer.stop()
    after = await alice.mentions("After.")
    await peer.start()
    (await model.asked("After.")).says("Done.")
    assert (await alice.outcome_of(after)).outcome == "completed"

    before = await alice.mentions("Before.")
    await model.asked("Before.")
    await peer.stop()
    await alice.mentions("/cancel")
    await peer.start()

    assert (await alice.outcome_of(before)).outcome == "cancelled"
