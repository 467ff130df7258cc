"""The model talks to teammates, and their answers find the scope that asked."""

import json

import pytest

import mesh
from connector_codex.host.scopes.tools import MAX_HOPS, MAX_SENDS, ListRoster
from connector_codex.stand_in import responses
from tests.support.peer import answering


async def result_of(model, request, tool, **arguments):
    request.calls(tool, **arguments)
    return await model.asked()


async def test_messages_go_out_under_our_identity_and_say_nothing_of_their_scope(any_team, model):
    peer = await any_team.peer()
    alice, bot = await any_team.person(), await any_team.agent(role="reviewer")
    await alice.says("Spread the word.")
    request = await model.asked()

    request = await result_of(model, request, "cotal_roster")
    rows = {row["name"]: row for row in map(json.loads, request.tool_output.splitlines())}
    assert (rows.keys(), rows["bot"]["role"]) == ({"alice", "bot"}, "reviewer")
    request = await result_of(model, request, "cotal_channels")
    assert json.loads(request.tool_output)["name"] == "general"
    request = await result_of(model, request, "cotal_send", text="To all.", mentions=["Bot"])
    request = await result_of(model, request, "cotal_dm", to="bot", text="To you.")
    await result_of(model, request, "cotal_anycast", role="reviewer", text="To any.")

    post, dm = await bot.hears("To all."), await bot.hears("To you.")
    anycast = await bot.client.next_anycast()
    assert (post.address, post.message.mentions) == (mesh.Channel("general"), ("bot",))
    assert (anycast.sender, anycast.message.text) == (peer.principal, "To any.")
    assert dm.mark.keys() == {"type", "origin"}
    assert (dm.type, dm.mark) == ("message", post.mark)
    assert alice.principal not in dm.message.to_json()


async def test_calls_that_cannot_be_made_tell_the_model_why(team, model):
    peer = await team.peer(may_post=("general",), role="coder")
    alice, _ = await team.person(), await team.agent(role="coder")
    await alice.says("Try things.")
    request = await model.asked()

    for tool, arguments, why in [
        ("cotal_dm", {"to": "alice"}, "text: Field required"),
        ("cotal_dm", {"to": "alice", "text": 5}, "text: Input should be a valid string"),
        ("cotal_roster", {"scope": "all"}, "scope: Extra inputs"),
        ("cotal_dm", {"to": "nobody", "text": "Hi."}, "Nobody named"),
        ("cotal_dm", {"to": "alice", "text": "Hi.", "replyTo": "x"}, "replyTo"),
        ("cotal_dm", {"to": "Codex", "text": "Hi."}, "That is you"),
        ("cotal_ask", {"to": peer.principal, "text": "Hi."}, "That is you"),
        ("cotal_ask", {"to": "alice", "text": "Hi.", "timeout_s": -1}, "timeout_s"),
        ("cotal_anycast", {"role": "coder", "text": "Hi."}, "your own role"),
        ("cotal_anycast", {"role": "a.b >", "text": "Hi."}, "role"),
        ("cotal_send", {"channel": "secret", "text": "Hi."}, "may not post"),
        ("cotal_send", {"channel": "general.>", "text": "Hi."}, "channel"),
        ("cotal_send", {"text": "Hi.", "mentions": ["alice", "nobody"]}, "Nobody named"),
    ]:
        request = await result_of(model, request, tool, **arguments)
        assert why in request.tool_output, (tool, arguments)

    await alice.catches_up()
    assert len(alice.heard) == 1


async def test_a_turn_can_send_only_so_much(team, model):
    await team.peer()
    alice = await team.person()
    await alice.says("Spam.")
    spam = {"to": "alice", "text": "Spam."}

    (await model.asked()).sends(*(responses.function_call("cotal_dm", spam) for _ in range(15)))

    assert (await model.asked()).tool_output.count("A turn may send") == 15 - MAX_SENDS
    await alice.catches_up()
    assert sum(heard.type == "message" for heard in alice.heard) == MAX_SENDS


async def test_an_ask_waits_for_the_one_who_was_asked(any_team, model):
    peer = await any_team.peer()
    alice, bot, mallory = [await any_team.person(name) for name in ("alice", "bot", "mallory")]
    await alice.says("Find out.")
    (await model.asked()).calls("cotal_ask", to=bot.principal, text="Which animal?")
    question = await bot.hears("Which animal?")
    await alice.sees(peer, lambda presence: presence.status == "waiting")

    await mallory.answers(question, "A weasel.")
    assert (await model.asked("A weasel.")).thread != model.requests[0].thread
    await bot.answers(question, "A walrus.")

    request = await model.asked("A walrus.")
    assert request.thread == model.requests[0].thread
    assert "weasel" not in request.everything
    assert f"dm:{bot.principal}" not in peer.scopes()
    request.says("It is a walrus.")
    await alice.hears("It is a walrus.")
    await alice.says("Thanks.")
    assert "walrus" not in (await model.asked("Thanks.")).prompt


async def test_the_answer_to_an_anycast_counts_from_a_holder_of_the_role(team, model):
    await team.peer()
    alice, bob = await team.person(), await team.person("bob", role="reviewer")
    ask = await alice.says("Get a review.")
    (await model.asked()).calls("cotal_anycast", role="reviewer", text="Review it.")
    (await model.asked()).says("Asked.")
    await alice.outcome_of(ask)

    await bob.answers(await bob.client.next_anycast(), "Looks good.")
    await alice.says("Well?")

    assert "Looks good." in (await model.asked()).prompt.partition("📨")[0]


@pytest.mark.parametrize("tool", ["cotal_ask", "cotal_dm"])
async def test_a_person_who_is_written_to_can_just_carry_on(team, model, tool):
    await team.peer()
    alice = await team.person()
    await alice.says("Set it up.")
    (await model.asked()).calls(tool, to="alice", text="Which port?")
    question = await alice.hears("Which port?")

    if tool == "cotal_dm":
        (await model.asked()).says("I have asked.")
    reply = await (alice.says("8080.") if tool == "cotal_ask" else alice.answers(question, "8080."))

    (await model.asked("[DM from alice] 8080.")).says("Set up.")
    assert (await alice.outcome_of(reply)).text == "Set up."


async def test_two_scopes_that_ask_one_of_our_peers_stay_apart_there(team, model):
    await team.peer()
    await team.peer("expert", progress=0.01)
    alice, bob = await team.person(), await team.person("bob")
    long_answer = "x" * 1_100_000

    await alice.says("Ask about walruses.")
    (await model.asked()).calls("cotal_ask", to="expert", text="What do walruses eat?")
    walruses = await model.asked("What do walruses eat?")
    await bob.says("Ask about seals.")
    (await model.asked("seals")).calls("cotal_ask", to="expert", text="What do seals eat?")
    seals = await model.asked("What do seals eat?")

    assert "walrus" not in seals.everything
    seals.fails(400, "invalid_request_error")
    assert "could not answer" in (await model.asked("[notice from")).tool_output
    walruses.says(f"Clams. {long_answer} The end.")
    answer = await model.asked("Clams.")
    assert answer.thread == model.requests[0].thread
    assert "Still working" not in answer.everything


async def test_two_peers_with_one_slot_each_can_ask_each_other(team, model):
    one, two = await team.peer("one", max_turns=1), await team.peer("two", max_turns=1)
    alice = await team.person()
    asks = [await alice.says("Ask two.", to=one), await alice.says("Ask one.", to=two)]
    held = {name: await model.asked(f"Ask {name}.") for name in ("one", "two")}
    model.script = answering("Here.")

    for name, request in held.items():
        request.calls("cotal_ask", to=name, text="Are you there?")

    assert [(await alice.outcome_of(ask)).text for ask in asks] == ["Here."] * 2
    assert sum("[answer from" in request.tool_output for request in model.requests) == 2


async def test_two_peers_cannot_pass_a_request_back_and_forth_for_ever(team, model):
    async def pass_it_on(request):
        if request.tool_output:
            request.says(request.tool_output)
        else:
            other = "two" if "You are one," in request.instructions else "one"
            request.calls("cotal_ask", to=other, text="You do it.")

    await team.peer("one")
    await team.peer("two")
    alice = await team.person()
    model.script = pass_it_on

    answer = await alice.outcome_of(await alice.says("Do it."))

    assert "Answer it yourself" in answer.text
    assert len({request.thread for request in model.requests}) == MAX_HOPS + 1


async def test_a_cancel_ends_an_ask_and_gives_its_slot_back(team, model):
    peer = await team.peer(max_turns=1)
    alice, bot = await team.person(), await team.agent()
    ask = await alice.says("Find out.")
    (await model.asked()).calls("cotal_ask", to="bot", text="Which port?")
    await bot.hears("Which port?")

    await alice.says("/cancel")

    assert (await alice.outcome_of(ask)).outcome == "cancelled"
    await alice.sees(peer, lambda presence: presence.status == "idle")


async def test_an_answer_outlives_a_restart_while_its_turn_waits_for_a_slot(team, model):
    peer = await team.peer(max_turns=1)
    alice, bob, bot = await team.person(), await team.person("bob"), await team.agent()
    await alice.says("Find out.")
    (await model.asked()).calls("cotal_ask", to=bot.principal, text="Which animal?")
    question = await bot.hears("Which animal?")
    await bob.says("Hold the slot.")
    await model.asked("Hold the slot.")
    await bot.answers(question, "A walrus.")
    await bot.catches_up()
    model.script = answering("Yes.")

    await peer.restart()

    await alice.hears("Yes.")
    assert any("walrus" in request.prompt for request in model.requests)


async def test_a_notice_that_an_answer_has_overtaken_is_not_kept_as_background(team, model):
    await team.peer()
    await team.peer("expert")
    alice = await team.person()
    ask = await alice.says("Find out.")
    (await model.asked()).calls("cotal_ask", to=team.peers[1].principal, text="Which animal?")
    (await model.asked("Which animal?")).fails(401)
    (await model.asked("Which animal?")).says("A walrus.")
    (await model.asked("A walrus.")).says("Found.")
    await alice.outcome_of(ask)

    await alice.says("Thanks.")

    assert "Background" not in (await model.asked("Thanks.")).prompt


async def test_a_channel_answer_that_mentions_us_reaches_the_scope_that_asked_too(team, model):
    await team.peer()
    alice, bot = await team.person(), await team.agent()
    ask = await alice.says("Ask the channel.")
    (await model.asked()).calls("cotal_send", text="Which animal?")
    (await model.asked()).says("Asked.")
    await alice.outcome_of(ask)
    post = (await bot.hears("Which animal?")).message

    await bot.mentions("A walrus.", reply_to=post.id)
    await model.asked("A walrus.")
    await alice.says("Well?")

    assert "A walrus." in (await model.asked("Well?")).prompt


async def test_a_dm_can_reply_to_a_message_of_the_turn(team, model):
    await team.peer()
    alice = await team.person()
    ask = await alice.says("Work.", context_id="job")
    note = {"to": alice.principal, "text": "Halfway."}

    request = await result_of(model, await model.asked(), "cotal_dm", replyTo="?", **note)
    assert ask.id in request.tool_output
    request.calls("cotal_dm", replyTo=ask.id, **note)

    reply = (await alice.hears("Halfway.")).message
    assert (reply.reply_to, reply.context_id) == (ask.id, "job")


async def test_a_sender_who_is_not_allowed_cannot_answer_a_post_by_mentioning_us(team, model):
    alice, mallory = await team.person(), await team.person("mallory")
    peer = await team.peer(allow_from=frozenset({alice.principal}))
    ask = await alice.says("Ask the channel.")
    (await model.asked()).calls("cotal_send", text="Which animal?")
    (await model.asked()).says("Asked.")
    await alice.outcome_of(ask)
    post = (await mallory.hears("Which animal?")).message

    await mallory.outcome_of(await mallory.mentions("A weasel.", reply_to=post.id))

    await peer.restart(allow_from=frozenset())
    await alice.says("Well?")
    assert "weasel" not in (await model.asked("Well?")).everything


async def test_an_answer_that_mentions_us_where_it_was_asked_is_read_once(team, model):
    await team.peer()
    alice = await team.person()
    ask = await alice.mentions("Ask here.")
    (await model.asked()).calls("cotal_send", text="Which animal?")
    (await model.asked()).says("Asked.")
    await alice.outcome_of(ask)

    await alice.mentions("A walrus.", reply_to=(await alice.hears("Which animal?")).message.id)

    assert (await model.asked("A walrus.")).prompt.count("A walrus.") == 1


async def test_a_bug_in_a_tool_fails_that_call_and_nothing_else(team, model, monkeypatch):
    monkeypatch.setattr(ListRoster, "run", lambda *_: {}["missing"])
    await team.peer()
    alice = await team.person()
    ask = await alice.says("Who is here?")

    (await model.asked()).calls("cotal_roster")

    (await model.asked("a fault in this peer")).says("I cannot tell.")
    assert (await alice.outcome_of(ask)).text == "I cannot tell."


@pytest.mark.parametrize("hops", [1, MAX_HOPS])
async def test_a_request_that_comes_by_a_channel_keeps_its_count_of_hops(team, model, hops):
    bot, bob = await team.agent(), await team.person("bob")
    await team.peer()
    origin = {"x-codex": {"type": "message", "origin": f"{hops}-{'0' * 32}"}}
    await bot.mentions("Pass it on.", extra=origin)

    (await model.asked()).calls("cotal_dm", to=bob.principal, text="Yours.")

    if hops == MAX_HOPS:
        assert "passed on" in (await model.asked()).tool_output
    else:
        assert (await bob.hears("Yours.")).mark["origin"].startswith("2-")


async def test_an_answer_that_begins_like_a_command_is_still_the_answer(team, model):
    await team.peer()
    alice, bob = await team.person(), await team.person("bob")
    await alice.says("Ask Bob.")
    (await model.asked()).calls("cotal_ask", to="bob", text="Which endpoint fails?")
    question = await bob.hears("Which endpoint")

    await bob.says("/status returns an error", reply_to=question.message.id)

    assert "/status returns an error" in (await model.asked()).tool_output
