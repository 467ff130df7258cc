"""No conversation stays dead, whatever the provider comes to refuse in its thread."""

import base64
import os
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
from aiohttp import web

from connector_codex.app_server import AppServer
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.stand_in import responses
from tests.support.model import PLAIN_TOOLS
from tests.support.peer import answering, hang
from tests.support.waiting import eventually

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlE"
    "QVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
OPENAI = (400, {"code": "context_length_exceeded", "message": "Your input exceeds the window."})
LLAMA = (400, {"message": "the request exceeds the available context size"})
SEALED = (400, {"code": "invalid_encrypted_content", "message": "It could not be verified."})
FLAGGED = (400, {"code": "invalid_prompt", "message": "Invalid prompt: it was flagged."})


def refuse(request, how):
    status, error = how
    request._answer(web.json_response({"error": error}, status=status))


def refusing(how, test, otherwise=None):
    async def script(request):
        if test(request):
            refuse(request, how)
        else:
            await (otherwise or answering("Yes."))(request)

    return script


def holds(text):
    return lambda request: text in request.everything


async def exchange(person, text):
    return await person.outcome_of(await person.says(text))


@pytest.fixture
async def alice(team, model):
    """Who has a conversation with a history."""
    await team.peer()
    alice = await team.person()
    model.script = answering("Noted the walrus.")
    await exchange(alice, "Remember the narwhal.")
    return alice


def remembers(request):
    return "narwhal" in request.everything and "walrus" in request.everything


def notices(person):
    return " ".join(heard.text for heard in person.heard if heard.type == "notice")


def threads_on_disk(peer):
    return {path.name[28:64] for path in peer.state_dir.glob("codex/sessions/**/rollout-*")}


@pytest.mark.parametrize("how", [OPENAI, LLAMA, (413, {})], ids=["openai", "llama", "413"])
async def test_a_paste_that_overflows_costs_no_history(team, model, alice, how):
    model.script = refusing(how, holds("haystack"))

    told = await exchange(alice, "haystack " * 20_000)
    answer = await exchange(alice, "Hello.")

    assert (told.outcome, "too long" in told.text, answer.text) == ("failed", True, "Yes.")
    first, *tries, last = model.requests
    assert (len(tries), last.thread, remembers(last)) == (2, first.thread, True)
    assert threads_on_disk(team.peers[0]) == {first.thread}
    assert last.instructions.count("a teammate on a Cotal mesh") == 1


@pytest.mark.parametrize("how", [OPENAI, LLAMA], ids=["openai", "llama"])
async def test_a_history_that_has_outgrown_the_window_is_summarised(model, alice, how):
    async def script(request):
        if "haystack" in request.everything:
            refuse(request, how)
        elif request.prompt.endswith("did not do."):
            request.says("Yes.")
        else:
            request.says("A summary of the walrus.")

    model.script = None
    ask = await alice.says("Look for the needle.")
    (await model.asked()).sends(
        responses.message("haystack", "commentary"), responses.message("It is gone."), tokens=9000
    )
    await alice.outcome_of(ask)
    model.script = script

    assert (await exchange(alice, "Hello.")).text == "Yes."

    last = model.requests[-1]
    assert last.thread == model.requests[0].thread
    assert ("A summary" in last.everything, "the needle" in last.everything) == (True, True)
    assert "summarised" in notices(alice)


async def test_output_that_overflows_is_dropped_and_the_model_hears_what_it_ran(team, model, alice):
    async def dig(request):
        if "you ran" in request.prompt:
            request.says("Found it.")
        else:
            request.runs("echo hay''stack")

    model.script = refusing(LLAMA, holds("haystack"), dig)

    assert (await exchange(alice, "Dig.")).text == "Found it."
    assert remembers(model.requests[-1])
    assert model.requests[-1].everything.count("Dig.") == 1
    assert team.peers[0].scopes()[f"dm:{alice.principal}"].tokens == 3 * 110


async def with_sealed_reasoning(model, alice):
    model.script = None
    ask = await alice.says("Think.")
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "OLD-KEY"}
    (await model.asked()).sends(thought, responses.message("I have."))
    await alice.outcome_of(ask)
    model.script = refusing(SEALED, holds("OLD-KEY"))


async def test_reasoning_under_an_old_key_gives_way_to_the_history_as_text(team, model, alice):
    await with_sealed_reasoning(model, alice)

    answers = [(await exchange(alice, text)).text for text in ("Hello.", "Again.")]

    last, peer = model.requests[-1], team.peers[0]
    assert (answers, last.everything.count("narwhal"), remembers(last)) == (["Yes."] * 2, 1, True)
    assert notices(alice).count("as text") == 1
    assert threads_on_disk(peer) == {last.thread}
    assert peer.scopes()[f"dm:{alice.principal}"].tokens == 4 * 110


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (AppServer, "revert"),
        (ScopeThread, "change_for"),
        (ScopeThread, "start_turn"),
        (AppServer, "unsubscribe"),
    ],
)
async def test_healing_outlasts_a_crash_at_any_step(team, model, alice, monkeypatch, owner, step):
    await with_sealed_reasoning(model, alice)
    peer, script, model.script = team.peers[0], model.script, None
    ask = await alice.says("Hello.")
    request, model.script = await model.asked(), script
    unshielded = SimpleNamespace(CancelScope=lambda shield: nullcontext())  # As in a real crash.
    with monkeypatch.context() as patch:
        patch.setattr("connector_codex.host.scopes.repair.anyio", unshielded)
        reached = hang(patch, owner, step)
        refuse(request, SEALED)
        await reached.wait()
        await peer.stop()

    await peer.start()

    assert (await alice.outcome_of(ask)).text == "Yes."
    assert model.requests[-1].everything.count("narwhal") == 1


@pytest.mark.parametrize(
    "how", [(400, {"message": "Invalid image."}), (500, {})], ids=["400", "500"]
)
async def test_an_image_that_the_provider_refuses_leaves_the_thread(team, model, alice, how):
    async def look(request):
        if "Look." in request.prompt:
            request.calls("view_image", path=str(team.workspace / "a.png"))
        else:
            request.says("Yes.")

    (team.workspace / "a.png").write_bytes(PNG)
    model.script = refusing(how, holds("input_image"), look)

    outcomes = [(await exchange(alice, text)).outcome for text in ("x" * 400 + "Look.", "Hi.")]

    assert outcomes == ["failed", "completed"]
    assert model.requests[-1].thread == model.requests[0].thread


async def test_a_flagged_mention_costs_only_its_sender(team, model):
    await team.peer()
    alice, bob = await team.person(), await team.person("bob")
    first = await bob.mentions("Hold on.")
    held = await model.asked()
    bad, good = await alice.mentions("Something vile."), await bob.mentions("Something kind.")
    await bob.outcome_of(await bob.mentions("/status"))
    model.script = refusing(FLAGGED, holds("vile"))
    held.says("Holding.")

    told, answer = await alice.outcome_of(bad), await bob.outcome_of(good)

    assert (told.covers, "content policy" in told.text, answer.text) == ([bad.id], True, "Yes.")
    assert (await bob.outcome_of(first)).outcome == "completed"
    assert sum(map(holds("vile"), model.requests)) == 2


async def test_a_mention_that_is_sent_again_keeps_the_talk_that_it_refers_to(team, model):
    await team.peer()
    alice, bob, model.script = await team.person(), await team.person("bob"), answering("Yes.")
    await alice.outcome_of(await alice.mentions("Hello."))
    model.script = refusing(SEALED, lambda request: request.thread == model.requests[0].thread)

    await bob.posts("Let us adopt a quokka.")
    await alice.hears("quokka")
    for text in ("Is bob right?", "Sure?"):
        await alice.outcome_of(await alice.mentions(text))

    assert [each.everything.count("quokka") for each in model.requests] == [0, 1, 1, 1]


async def test_a_history_that_is_refused_in_any_form_is_given_up(model, alice):
    model.script = refusing((422, {"detail": "no"}), holds("narwhal"))

    outcomes = [(await exchange(alice, "Hello.")).outcome for _ in range(2)]

    assert (outcomes, "starts afresh" in notices(alice)) == (["failed", "completed"], True)


async def test_a_refusal_that_is_not_the_historys_fault_loses_none(model, alice):
    model.script = refusing((400, {"message": "Unknown parameter."}), bool)
    await exchange(alice, "One.")
    assert len(model.requests) == 3
    await exchange(alice, "Two.")
    model.script = answering("Yes.")

    await exchange(alice, "Three.")

    assert model.requests[-1].thread == model.requests[0].thread
    assert remembers(model.requests[-1])
    assert "afresh" not in notices(alice)


async def test_a_500_is_blamed_on_the_history_only_while_others_are_answered(team, model, alice):
    bob = await team.person("bob")
    model.script = refusing((500, {}), lambda request: request.thread == model.requests[0].thread)
    assert (await exchange(alice, "One. " + "x" * 5000)).outcome == "failed"
    assert [each.everything.count("x" * 5000) for each in model.requests] == [0, 1, 1, 1]

    await exchange(bob, "Hello.")

    assert (await exchange(alice, "Two.")).text == "Yes."
    assert remembers(model.requests[-1])


async def test_a_thread_outlives_its_former_model(team, model, alice):
    peer, retired = team.peers[0], model.name
    await peer.restart(codex=replace(peer.settings.codex, model=PLAIN_TOOLS))
    gone = (404, {"code": "model_not_found", "message": "It does not exist."})
    model.script = refusing(gone, lambda request: request.model == retired)

    assert (await exchange(alice, "Hello.")).text == "Yes."
    assert [each.model for each in model.requests[1:]][::-1][:2] == [PLAIN_TOOLS, retired]
    assert remembers(model.requests[-1])


async def test_the_sender_is_told_when_the_history_is_cut_short(team, model, alice):
    peer = team.peers[0]
    (rollout,) = peer.state_dir.glob("codex/sessions/**/rollout-*")
    size = rollout.stat().st_size
    await exchange(alice, "And more.")
    await peer.restart()
    await exchange(alice, "And more.")
    assert not notices(alice)
    await peer.stop()

    os.truncate(rollout, size)
    await peer.start()
    await exchange(alice, "Hello.")
    await exchange(alice, "Hello.")

    assert notices(alice).count("missing from the disk") == 1
    assert remembers(model.requests[-1])


async def test_an_archived_thread_goes_on_and_new_deletes_it(team, model, alice, monkeypatch):
    peer, resume = team.peers[0], AppServer.resume_thread

    async def archive_first(server, thread, settings):
        await server._call("thread/archive", {"threadId": thread})
        return await resume(server, thread, settings)

    monkeypatch.setattr(AppServer, "resume_thread", archive_first)
    await peer.restart()
    await exchange(alice, "Hello.")
    assert remembers(model.requests[-1])

    await exchange(alice, "/new")

    assert not threads_on_disk(peer)


@pytest.mark.parametrize("status", [402, 503])
async def test_many_scopes_wait_without_holding_threads(team, model, monkeypatch, status):
    def open_threads():
        return sum("rollout-" in file.path for file in peer.app_server().open_files())

    monkeypatch.setattr("connector_codex.host.scopes.loaded.MAX_IDLE", 1)
    peer = await team.peer(account_retry=600, retries=(600,), max_turns=2, start=False)
    people = [await team.person(f"p{number}") for number in range(8)]
    model.script = refusing((status, {}), bool)
    await peer.start()
    await people[0].catches_up()

    for person in people:
        await person.says("Work.")

    if status == 402:
        for person in people:
            await person.hears("spending limit")
        assert len(model.requests) < len(people)
    else:
        await eventually(lambda: len(model.requests) == len(people))
    await eventually(lambda: open_threads() <= 1)
