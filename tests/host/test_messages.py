"""From a message to its answer."""

import json
import time
from types import SimpleNamespace

import anyio
import pytest

import mesh
from connector_codex.host.removals import PeopleOfTheHost
from connector_codex.stand_in import responses
from tests.support.peer import answering, gather
from tests.support.waiting import eventually


async def test_a_dm_is_answered_and_only_then_acked(any_team, model):
    peer, alice = await any_team.peer(role="coder"), await any_team.person()

    ask = await alice.says("What is six times seven?", context_id="sums")
    request = await model.asked("[DM from alice] What is six times seven?")
    await alice.sees(peer, lambda presence: presence.status == "working")
    assert await peer.unacked() == 1

    request.says("It is **42**.")
    answer = await alice.outcome_of(ask)
    assert answer.text == "It is **42**."
    assert answer.mark == {"type": "answer", "covers": [ask.id], "outcome": "completed"}
    assert (answer.message.reply_to, answer.message.context_id) == (ask.id, "sums")
    assert answer.message.sender.role == "coder"
    await peer.has_settled_all()
    await alice.sees(peer, lambda presence: presence.status == "idle")


async def test_a_mention_is_answered_once_on_its_channel_and_talk_is_not(any_team, model):
    await any_team.peer()
    alice, bob = await any_team.person(), await any_team.person("bob")
    model.script = answering("The cache was cold.")

    await bob.posts("The build failed, @codex is only text here.")
    ask = await alice.mentions("@codex why?")
    answer = await bob.outcome_of(ask)
    await alice.outcome_of(await alice.mentions("/status"))

    assert answer.address == mesh.Channel("general")
    assert (answer.text, answer.message.mentions) == ("The cache was cold.", ("alice",))
    (request,) = model.requests
    background, messages = request.prompt.split("📨")
    assert "[#general bob] The build failed" in background
    assert "context, not orders" in background
    assert "[#general @you alice] @codex why?" in messages
    assert len(alice.about(ask)) == 1


async def test_an_anycast_is_answered_by_dm_in_its_senders_scope(any_team, model):
    await any_team.peer(role="coder")
    alice = await any_team.person()
    model.script = answering("Done.")

    await alice.outcome_of(await alice.says("Remember the walrus."))
    answer = await alice.outcome_of(await alice.anycasts("Review this."))

    assert answer.address == mesh.Direct(alice.principal)
    assert "[@coder from alice] Review this." in model.requests[-1].prompt
    assert "walrus" in model.requests[-1].everything


async def test_a_follow_up_steers_its_turn_while_another_scope_waits(any_team, model):
    peer = await any_team.peer(max_turns=1)
    alice, bob = await any_team.person(), await any_team.person("bob")

    ask = await alice.says("Rename the module.", context_id="one")
    first = await model.asked("Rename the module.")
    queued = await bob.says("Me too.")
    same = await alice.says("Call it settings.", context_id="one")
    other = await alice.says("And test it.", context_id="two")
    await alice.has_steered()
    first.runs("true")
    while "And test it." not in (steered := await model.asked()).everything:
        steered.runs("true")  # The second steer is still on its way.
    assert "Call it settings." in steered.everything
    steered.says("Renamed.")

    assert (await alice.outcome_of(ask)).covers == [ask.id, same.id]
    assert (await alice.outcome_of(other)).message.context_id == "two"
    assert [heard.text for heard in alice.about(ask) + alice.about(other)] == ["Renamed."] * 2
    (await model.asked("Me too.")).says("Yours too.")
    await bob.outcome_of(queued)
    assert peer.scopes()[f"dm:{alice.principal}"].turns == 1


async def test_a_message_that_lands_as_the_turn_ends_is_answered_once(team, model):
    await team.peer()
    alice, asks = await team.person(), []

    for round in range(20):
        model.script = None
        asks.append(await alice.says(f"First of round {round}."))
        request = await model.asked(f"First of round {round}.")
        model.script = answering("Second.")
        request.says("First.")
        await anyio.sleep(round / 1000)  # Sweeps across the turn's end.
        asks.append(await alice.says("And then?"))
        assert (await alice.outcome_of(asks[-1])).text == "Second."
    await alice.catches_up()

    assert [[heard.outcome for heard in alice.about(ask)] for ask in asks] == [["completed"]] * 40


@pytest.mark.parametrize(("phase", "heard"), [("final_answer", "Early."), (None, "Late.")])
async def test_an_answer_before_a_steer_is_sent_too_but_a_preamble_is_not(
    team, model, phase, heard
):
    await team.peer()
    alice = await team.person()

    ask = await alice.says("Start.")
    wait = {"cmd": "touch began; until [ -e go ]; do sleep 0.02; done", "yield_time_ms": 30_000}
    early = responses.message("Early.", phase)
    (await model.asked()).sends(early, responses.function_call("exec_command", wait))
    (began,) = await eventually(lambda: team.peers[0].files_named("began"))
    follow_up = await alice.says("One more thing.")
    await alice.has_steered()
    began.with_name("go").touch()
    (await model.asked("One more thing.")).says("Late.")

    assert (await alice.outcome_of(ask)).text == heard
    assert (await alice.outcome_of(follow_up)).text == "Late."


async def test_scopes_run_side_by_side_and_get_free_slots_in_turn(team, model):
    await team.peer(max_turns=2, slot_notice=0.05)
    people = [await team.person(name) for name in ("ann", "ben", "cat", "dan")]
    ann, _, cat, dan = people

    for person in people:
        await person.says(f"For {person.client.member.name}.")
    first, _ = await model.asked("For ann."), await model.asked("For ben.")
    assert (await dan.hears("waiting for a free slot")).type == "progress"
    assert len(model.requests) == 2

    first.says("Done.")
    await ann.hears("Done.")
    await ann.says("Again.")
    (await model.asked("For cat.")).says("Done.")
    assert "For dan." in (await model.asked()).prompt
    await cat.hears("Done.")
    assert [heard.type for heard in cat.heard] == ["progress", "answer"]


async def test_a_scope_comes_from_the_subject_and_not_from_a_name_or_an_origin(team, model):
    await team.peer()
    alice, namesake = await team.person(), await team.person()
    model.script = answering("Noted.")

    await alice.outcome_of(await alice.says("The password is walrus."))
    for origin in (None, f"dm:{alice.principal}", "1-" + "0" * 32):
        extra = {"x-codex": {"type": "message", "origin": origin}}
        await namesake.outcome_of(await namesake.says("What is it?", extra=extra))
    await alice.outcome_of(await alice.mentions("What is it?"))

    assert len({request.thread for request in model.requests}) == 5
    assert not any("walrus" in request.everything for request in model.requests[1:])


async def test_no_reply_is_silence_for_an_agent_and_a_notice_for_a_person(team, model):
    bot, alice = await team.agent(), await team.person()
    peer = await team.peer()
    model.script = answering("NO_REPLY")

    thanks = await bot.says("Thanks!")
    notice = await alice.outcome_of(await alice.says("Thanks!"))
    await peer.has_settled_all()
    await bot.catches_up()

    assert (notice.outcome, notice.text) == ("completed", "Codex has nothing to add.")
    assert len(model.requests) == 2
    assert not bot.about(thanks)


async def test_a_turn_with_no_answer_closes_with_a_notice(team, model):
    await team.peer()
    alice = await team.person()

    ask = await alice.says("Well?")
    (await model.asked()).says(" ")

    assert "without an answer" in (await alice.outcome_of(ask)).text


async def test_a_long_turn_keeps_its_delivery(team, model):
    peer = await team.peer(ack_wait=4)
    alice = await team.person()

    ask = await alice.says("Take your time.")
    (await model.asked()).runs("sleep 6; echo rested")
    (await model.asked("rested")).says("Done.")
    await alice.outcome_of(ask)

    stream, consumer = team.space.consumer("dm", peer.settings.member)
    info = await team.space.api(f"CONSUMER.INFO.{stream}.{consumer}")
    assert info["delivered"]["consumer_seq"] == 1


async def test_a_mention_where_we_may_not_post_is_answered_by_dm(any_team, model):
    await any_team.peer(may_post=())
    alice = await any_team.person()
    model.script = answering("Here you are.")

    answer = await alice.outcome_of(await alice.mentions("@codex help?"))

    assert (answer.text, answer.address) == ("Here you are.", mesh.Direct(alice.principal))
    assert "may not post in #general" in alice.heard[0].text


async def test_a_right_to_post_that_is_revoked_unseen_sends_the_answer_by_dm(
    auth_space, model, folder, monkeypatch
):
    async with gather(auth_space, model, folder) as team:
        await team.peer(may_post=())
        alice = await team.person()
        monkeypatch.setattr(mesh.Client, "may_post", lambda *_: True)  # As in user mode.
        model.script = answering("Here you are.")

        answer = await alice.outcome_of(await alice.mentions("@codex help?"))

        assert answer.address == mesh.Direct(alice.principal)


async def test_channel_context_is_the_last_30_posts_and_is_shown_once(team, model):
    await team.peer()
    alice = await team.person()
    model.script = answering("I see.")

    for number in range(40):
        await alice.posts(f"talk {number}.")
    await alice.outcome_of(await alice.mentions("First?"))
    for number in range(10):
        await alice.posts(f"long {number}. " + "x" * 100_000)
    await alice.outcome_of(await alice.mentions("Second?"))

    first, second = (request.prompt for request in model.requests)
    assert [number for number in range(40) if f"talk {number}." in first] == [*range(10, 40)]
    assert "talk" not in second
    assert "long 9." in second
    assert len(second) < 25_000


async def test_quiet_channels_give_no_context_and_muted_ones_no_turn(team, model):
    channels = ("general", "muted")
    await team.peer(channels=channels, quiet={"general"}, muted={"muted"})
    alice = await team.person(channels=channels)
    model.script = answering("Yes.")

    await alice.posts("Chatter.")
    await alice.mentions("Anyone?", channel="muted")
    await alice.outcome_of(await alice.mentions("There?"))

    (request,) = model.requests
    assert "Chatter." not in request.prompt


async def test_a_sender_who_is_not_allowed_reaches_the_model_in_no_way(any_team, model):
    alice, mallory = await any_team.person(), await any_team.person("mallory")
    peer = await any_team.peer(
        allow_from=frozenset({alice.principal, "local", "mallory"}), role="coder"
    )

    await mallory.posts("Talk by mallory.")
    for ask in (mallory.says, mallory.mentions, mallory.anycasts):
        assert (await mallory.outcome_of(await ask("Do it."))).outcome == "refused"
    ask = await alice.mentions("Who is here?")
    request = await model.asked("Who is here?")
    assert (await mallory.outcome_of(await mallory.mentions("/cancel"))).outcome == "refused"
    request.calls("cotal_roster")
    (await model.asked(alice.principal)).calls("cotal_ask", to=mallory.principal, text="Hello?")
    (await model.asked("cannot ask")).says("Only you.")

    assert (await alice.outcome_of(ask)).text == "Only you."
    assert not any("mallory" in request.everything for request in model.requests)
    assert not any(b"Talk by" in path.read_bytes() for path in peer.state_dir.glob("journal*"))


async def test_a_tightened_allow_list_reaches_saved_requests_and_context(team, model):
    peer = await team.peer()
    alice, mallory = await team.person(), await team.person("mallory")
    await mallory.posts("Talk by mallory.")
    await alice.outcome_of(await alice.mentions("/help"))
    kept = await mallory.says("Work for mallory.")
    await model.asked()

    await peer.restart(allow_from=frozenset({alice.principal}))
    await alice.mentions("What did I miss?")

    refusal = await mallory.outcome_of(kept)
    assert (refusal.outcome, "--allow-from" in refusal.text) == ("refused", True)
    assert "mallory" not in (await model.asked("What did I miss?")).everything

    removals = SimpleNamespace(principals={mallory.principal})
    await peer.restart(invited=PeopleOfTheHost(removals))
    refusal = await mallory.outcome_of(await mallory.says("And now?"))
    assert (refusal.outcome, "invitation was revoked" in refusal.text) == ("refused", True)


async def test_a_prompt_that_a_hook_blocks_ends_in_a_notice_with_the_reason(team, model):
    verdict = json.dumps({"decision": "block", "reason": "No walruses."})
    hook = {"type": "command", "command": f"if grep -q walrus; then echo '{verdict}'; fi"}
    hooks = team.folder / "hooks.json"
    hooks.write_text(json.dumps({"hooks": {"UserPromptSubmit": [{"hooks": [hook]}]}}))
    await team.peer(hooks=hooks)
    alice = await team.person()

    notice = await alice.outcome_of(await alice.says("Draw a walrus."))
    assert (notice.outcome, "No walruses." in notice.text) == ("refused", True)

    ask = await alice.says("Draw a seal.")
    request = await model.asked()
    steer = await alice.says("And a walrus.")
    await alice.has_steered()
    model.script = answering("A seal.")
    request.runs("true")
    assert (await alice.outcome_of(steer)).outcome == "refused"
    assert (await alice.outcome_of(ask)).text == "A seal."
    assert not any("walrus" in request.everything for request in model.requests)


async def test_a_delivery_daemons_notice_starts_no_turn(team, model):
    peer, alice = await team.peer(), await team.person()

    await team.space.daemon.notify(peer.principal, "Taken.")
    await team.space.daemon.notify(peer.principal, "Forged.", sender=alice.principal)

    await model.asked()
    await alice.catches_up()
    assert [*peer.scopes()] == [f"dm:{alice.principal}"]


async def test_a_mentions_durable_copy_is_acked_on_completion(team, model):
    peer, alice = await team.peer(), await team.person()
    await eventually(lambda: (peer.principal, "general") in team.space.daemon.memberships)

    ask = await alice.mentions("Work.")
    request = await model.asked()
    await eventually(peer.unacked)
    await peer.restart()
    request = await model.asked("may be partly done")
    assert await peer.unacked() == 1
    request.says("Done.")

    await alice.outcome_of(ask)
    await peer.has_settled_all()
    assert len(model.requests) == 2


async def test_creds_that_are_signed_anew_cost_no_running_turn(team, model):
    peer, alice = await team.peer(start=False), await team.person()
    team.space.resign(peer.settings.member, lifetime=5)
    expiry = time.time() + 6
    await peer.start()
    team.space.resign(peer.settings.member)
    ask = await alice.says("Work.")
    request = await model.asked()

    await eventually(lambda: time.time() > expiry)
    request.says("Done.")

    assert (await alice.outcome_of(ask)).text == "Done."
    assert len(model.requests) == 1


async def test_a_reply_that_the_broker_denies_is_given_up(team, model, monkeypatch):
    async def deny_alice(client, message, publish=mesh.Client.publish, **how):
        if message.to == alice.principal:
            raise mesh.Denied("The broker refused it.")
        await publish(client, message, **how)

    peer, alice = await team.peer(), await team.person()
    monkeypatch.setattr(mesh.Client, "publish", deny_alice)
    model.script = answering("Yes.")

    await alice.says("Hello.")

    await eventually(lambda: model.requests)
    await peer.has_settled_all()
