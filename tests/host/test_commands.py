"""Slash commands, and what a long turn says of itself."""

import pytest

from connector_codex.stand_in import responses
from tests.support.model import CODE_MODE, PLAIN_TOOLS
from tests.support.peer import answering
from tests.support.waiting import eventually


async def run(person, command):
    return (await person.outcome_of(await person.says(command))).text


async def test_new_keeps_its_place_among_the_messages_and_to_its_scope(team, model):
    await team.peer()
    alice, bob = await team.person(), await team.person("bob")
    await bob.says("Remember the seal.")
    (await model.asked()).says("I will.")

    sent = [await alice.says(text) for text in ("Remember the walrus.", "/new", "What was it?")]
    before = await model.asked("walrus")
    assert "Queued: 2" in await alice.has_steered()
    before.says("I will.")
    after = await model.asked("What was it?")
    after.says("No idea.")

    await alice.outcome_of(sent[-1])
    assert "walrus" not in after.everything
    assert [heard.covers for heard in alice.heard[1:]] == [[message.id] for message in sent]
    await bob.says("And mine?")
    assert "seal" in (await model.asked()).everything


async def test_commands_wait_for_no_slot(team, model):
    await team.peer(max_turns=1)
    alice, bob = await team.person(), await team.person("bob")
    await bob.says("Hold the slot.")
    await model.asked()

    assert "/cancel" in await run(alice, "/help")
    assert "Now: idle" in await run(alice, "/status")
    assert "nothing to compact" in await run(alice, "/compact")
    assert "Nothing to commit" in await run(alice, "/commit")
    assert "new conversation" in await run(alice, "/new")


async def test_status_tells_the_work_the_model_and_the_tokens(team, model):
    await team.peer()
    alice = await team.person()
    await alice.says("Work.")
    (await model.asked()).runs("sleep 1000")

    async def shows_the_command():
        return "sleep 1000" in (status := await run(alice, "/status")) and status

    assert f"Model: {model.name}" in await eventually(shows_the_command)
    await run(alice, "/cancel")
    model.script = answering("Done.")
    await run(alice, "More.")
    assert "2 turns, 220 tokens" in await run(alice, "/status")


async def test_status_tells_the_rate_limit_that_the_provider_reported(team, model):
    async def answer(request):
        request.says("Done.")
        request.response.headers["x-codex-primary-used-percent"] = "42"

    await team.peer()
    alice = await team.person()
    model.script = answer
    assert "Rate limit: none reported" in await run(alice, "/status")

    await run(alice, "Work.")

    assert "Rate limit: 42% used" in await run(alice, "/status")


async def test_a_model_is_chosen_for_one_scope_and_kept(team, model):
    peer = await team.peer()
    alice, bob = await team.person(), await team.person("bob")
    model.script = answering("Yes.")
    await run(alice, "Hello.")

    assert "not a model's name" in await run(alice, "/model $(reboot)")
    assert "now my-model" in await run(alice, "/model my-model")
    await run(alice, "Hello.")
    await run(bob, "Hello.")
    await peer.restart()
    await run(alice, "Hello.")
    assert "is my-model" in await run(alice, "/model")
    await run(alice, "/model default")
    await run(alice, "Hello.")

    used = [request.model for request in model.requests if "📨" in request.prompt]
    assert used == [model.name, "my-model", model.name, "my-model", model.name]


async def test_compact_shortens_the_history_and_holds_back_what_follows(team, model):
    await team.peer(persona="Be terse.")
    alice = await team.person()
    await alice.says("Hello.")
    (await model.asked()).says("A rambling walrus of a greeting.")

    compact, after = await alice.says("/compact"), await alice.says("And now?")
    summarising = await model.asked()
    assert "And now?" not in summarising.everything
    summarising.says("They greeted each other.")
    request = await model.asked("And now?")
    request.says("Fine.")

    assert "Compacted" in (await alice.outcome_of(compact)).text
    assert (await alice.outcome_of(after)).text == "Fine."
    assert "They greeted each other." in request.everything
    assert "walrus" not in request.everything
    assert "Be terse." in request.instructions


async def test_a_long_turn_tells_people_of_its_progress_and_agents_nothing(team, model):
    alice, bot = await team.person(), await team.agent()
    peer = await team.peer(progress=0.3)
    ask, _ = await alice.says("A secret job."), await bot.says("A job.")
    (await model.asked("A job.")).runs("sleep 1000")

    plan = [{"step": "Rest well", "status": "in_progress"}]
    (await model.asked("secret")).calls("update_plan", plan=plan)
    (await model.asked()).runs("sleep 1000 # secret")

    note = await alice.hears("sleep 1000")
    assert "Rest well" in note.text
    assert note.mark == {"type": "progress", "covers": [ask.id]}
    presence = await bot.sees(peer, lambda presence: presence.activity == "2 turns")
    assert "secret" not in presence.to_json()
    await bot.catches_up()
    assert len(bot.heard) == 1


async def test_what_the_model_tells_its_people_waits_for_the_next_note_or_the_end(team, model):
    await team.peer()
    alice = await team.person()
    ask = await alice.says("Work.")

    for remark in ("Halfway.", "Nearly.", "Shall I push?"):
        call = responses.function_call("send_message_to_user_async", {"message": remark})
        (await model.asked()).sends(call)
        await alice.hears("Halfway.")
    (await model.asked()).says("Done.")

    await alice.outcome_of(ask)
    assert [(h.type, h.text) for h in alice.heard] == [
        ("progress", "Halfway."),
        ("progress", "Nearly.\n\nShall I push?"),
        ("answer", "Done."),
    ]


@pytest.mark.parametrize("then", ["Hello.", "/compact"])
@pytest.mark.parametrize("back", ["default", CODE_MODE])
async def test_a_wrong_model_is_taken_back_at_once(team, model, back, then):
    async def only_the_usual(request):
        is_known = request.model == model.name
        request.says("Yes.") if is_known else request.fails(404, "model_not_found")

    await team.peer()
    alice = await team.person()
    model.script = only_the_usual
    for line in ("Hello.", "/model typo", "Hello.", f"/model {back}"):
        await run(alice, line)

    assert (await alice.outcome_of(await alice.says(then))).outcome == "completed"


async def test_a_queued_new_keeps_the_talk_that_came_after_it(team, model):
    await team.peer()
    alice = await team.person()
    await alice.mentions("A long job.")
    first = await model.asked()

    await alice.posts("A seal.")
    await alice.mentions("/new")
    await alice.posts("A walrus.")
    await alice.mentions("What was that?")
    await alice.outcome_of(await alice.mentions("/status"))
    first.says("Done.")

    prompt = (await model.asked("What was that?")).prompt
    assert ("A seal." in prompt, "A walrus." in prompt) == (False, True)


@pytest.mark.parametrize("used", [100, 150_000])
async def test_tokens_are_counted_truly_through_a_full_context_window(team, model, used):
    async def answer(request):
        request.sends(responses.message("Yes."), tokens=used)

    await team.peer()
    alice = await team.person()
    model.script = answer
    await run(alice, "One.")
    await run(alice, "One more.")
    model.script = None
    ask = await alice.says("Two.")
    overflowing = await model.asked()
    model.script = answer

    overflowing.breaks_off("context_length_exceeded")

    await alice.outcome_of(ask)
    assert f" {used * (len(model.requests) - 1):,} tokens" in await run(alice, "/status")


async def test_each_person_who_waits_for_a_slot_is_told_once(team, model):
    await team.peer(max_turns=1, slot_notice=0.1)
    alice, bob = await team.person(), await team.person("bob")
    await alice.says("Hold the slot.")
    await model.asked()
    first = await alice.mentions("First.")
    await alice.hears("waiting for a free slot")

    await alice.mentions("And more.")
    second = await bob.mentions("Second.")

    await eventually(lambda: alice.about(second))
    assert [h.covers for h in alice.heard if h.type == "progress"] == [[first.id], [second.id]]


async def test_nobody_is_told_of_a_wait_for_a_slot_that_was_free(team, model):
    await team.peer(slot_notice=0)
    alice = await team.person()
    model.script = answering("Yes.")

    await run(alice, "Hello.")

    assert [heard.type for heard in alice.heard] == ["answer"]


async def test_an_effort_does_not_outlast_a_change_to_a_model_that_lacks_it(team, model):
    model.name = PLAIN_TOOLS
    await team.peer()
    alice, model.script = await team.person(), answering("Yes.")
    for text in (f"/model {CODE_MODE}", "/effort max", "Hello.", "/model default", "Again."):
        await alice.outcome_of(await alice.says(text))

    first, *_, last = (each.body["reasoning"]["effort"] for each in model.requests)
    assert (first, last) == ("max", "medium")
    await alice.hears("so that is now medium")


@pytest.mark.parametrize("text", ["/cancel please", "/stop now!"])
async def test_a_cancel_with_more_words_still_cancels(team, model, text):
    await team.peer()
    alice = await team.person()
    work = await alice.says("Work.")
    await model.asked()

    await alice.says(text)

    assert (await alice.outcome_of(work)).outcome == "cancelled"


async def test_a_bad_argument_never_reaches_the_model_but_a_path_does(team, model):
    await team.peer()
    alice, model.script = await team.person(), answering("Yes.")

    for text in ("/new other topic", "/sync main", "/diff a b"):
        refusal = await alice.outcome_of(await alice.says(text))
        assert refusal.outcome == "refused"
        assert f"Usage: {text.split()[0]}" in refusal.text
    assert model.requests == []

    for text in ("/tmp is full", "Read: /new other topic"):
        assert await run(alice, text) == "Yes."
        assert text in model.requests[-1].prompt
