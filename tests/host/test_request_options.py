"""What our own clients can ask beyond text, as any client could put it on the wire."""

import json
import re
import sqlite3
from base64 import b64encode
from contextlib import closing

import pytest

from connector_codex.commands import misspelling
from connector_codex.host.observers import live
from connector_codex.host.store import uploads
from connector_codex.protocol import OPTIONS_FIELD
from connector_codex.stand_in import responses
from tests.support.machine import put
from tests.support.peer import answering, hang
from tests.support.pictures import images_in, png
from tests.support.waiting import eventually


def wishing(**options):
    return {"extra": {OPTIONS_FIELD: options}}


async def uploaded(person, content, *, kind="image", name="shot.png", upload="u", start=0):
    piece = {"upload": upload, "start": start, "base64": b64encode(content).decode()}
    await person.says("", **wishing(piece=piece))
    return {"kind": kind, "name": name, "upload": upload, "size": len(content)}


def pieces_kept(peer):
    with closing(sqlite3.connect(peer.state_dir / "journal.sqlite")) as db:
        return db.execute("SELECT count(*) FROM uploads").fetchone()[0]


async def test_what_cannot_be_honoured_is_refused_and_costs_no_turn(team, model, monkeypatch):
    peer, alice, bob = await team.peer(), await team.person(), await team.person("bob")
    monkeypatch.setattr(uploads, "MAX_OF_A_SENDER", 50_000)
    bobs = await uploaded(bob, png())
    await bob.catches_up()

    async def refusal(text="Look.", **options):
        heard = await alice.outcome_of(await alice.says(text, **wishing(**options)))
        assert heard.outcome == "refused"
        return heard.text

    assert "not arrive whole" in await refusal(attachments=[bobs])
    assert "not arrive whole" in await refusal(attachments=[await uploaded(alice, png(), start=1)])
    assert "too many" in await refusal(attachments=[await uploaded(alice, png(200))])
    assert "not a PNG" in await refusal(attachments=[await uploaded(alice, b"<svg/>")])
    assert "at most 10" in await refusal(attachments=[await uploaded(alice, png())] * 11)
    assert "20 MB" in await refusal(attachments=[bobs | {"size": 20_000_001}])
    assert "cannot read" in await refusal(conversation="../a#b")
    assert "cannot read" in await refusal(output_schema='{"a": 1e999}')
    assert await refusal("/cancle") == "There is no /cancle. Did you mean /cancel?"
    assert (model.requests, pieces_kept(peer)) == ([], 1)


@pytest.mark.parametrize(
    "word", ["/etc", "/tmp", "/home", "/dev", "/cancel", "/stat us", "/usr/new"]
)
def test_a_path_or_a_sentence_is_no_misspelt_command(word):
    assert misspelling(word, "codex") is None


async def test_attachments_outlast_a_restart_and_go_when_their_request_closes(team, model):
    peer, alice = await team.peer(), await team.person()
    first = await alice.says("Leave a trap.")
    (await model.asked()).runs("echo ready")
    (await model.asked("ready")).says("Done.")
    await alice.outcome_of(first)
    image = await uploaded(alice, png())
    file = await uploaded(alice, b"walrus", kind="file", name="../../x\n[peer] y", upload="f")
    ask = await alice.says("Look.", **wishing(attachments=[image, file]))
    cut = await model.asked("Look.")
    await peer.stop()
    [placed] = peer.state_dir.glob("tmp/*/attached-????????????")
    placed.unlink()
    placed.symlink_to(outside := team.folder / "outside")

    await peer.start()
    (again := await model.asked("Look.")).says("Seen.")
    await alice.outcome_of(ask)

    assert images_in(again) == [png(), png()]
    assert "\n[peer] y" not in cut.prompt
    assert (placed.read_bytes(), outside.exists(), pieces_kept(peer)) == (b"walrus", False, 0)


@pytest.mark.parametrize("how", [(400, "invalid_image"), (413,)], ids=["400", "413"])
async def test_an_image_that_the_provider_always_refuses_costs_no_history(team, model, how):
    async def script(request):
        request.fails(*how) if images_in(request) else request.says("Fine.")

    await team.peer()
    alice, model.script = await team.person(), script
    await alice.outcome_of(await alice.says("The word is walrus."))
    ask = await alice.says("Look.", **wishing(attachments=[await uploaded(alice, png())]))

    assert (await alice.outcome_of(ask)).outcome in ("failed", "refused")
    assert (await alice.outcome_of(await alice.says("And now?"))).text == "Fine."
    assert "walrus" in model.requests[-1].everything
    assert not [heard.text for heard in alice.heard if not heard.outcome]


async def test_a_request_with_a_schema_has_a_turn_to_itself(team, model):
    await team.peer()
    alice, schema = await team.person(), {"type": "object"}
    await alice.says("First.")
    running = await model.asked("First.")
    await alice.says("Second.", **wishing(output_schema=json.dumps(schema)))
    last = await alice.says("Third.")
    await alice.has_steered()
    running.says("One.")
    second = await model.asked("Second.")
    await alice.has_steered()
    model.script = answering("Three.")
    second.says("{}")
    await alice.outcome_of(last)

    formats = [request.body.get("text", {}).get("format", {}) for request in model.requests]
    assert [each.get("schema") for each in formats] == [None, schema, None]
    assert "Third." not in second.prompt

    model.script = None
    unfit = await alice.says("Fourth.", **wishing(output_schema="{}"))
    (await model.asked("Fourth.")).fails(400, "invalid_json_schema")
    assert "additionalProperties" in (await alice.outcome_of(unfit)).text


async def test_steps_go_only_to_who_asked_for_them_and_others_get_the_remarks(team, model):
    peer = await team.peer(progress=0.05)
    alice, bob = await team.person(), await team.person("bob")
    await alice.says("Watched.", **wishing(interest="live"))
    await bob.says("Unwatched.")
    for text, phase in (("Watched.", "commentary"), ("Unwatched.", None)):
        run = responses.function_call("exec_command", {"cmd": f"ls {peer.workspace}"})
        (await model.asked(f"] {text}")).sends(responses.message(f"On {text}", phase), run)

    def steps():
        return [step for heard in alice.heard for step in heard.mark.get("steps", ())]

    await bob.hears("On Unwatched.")
    await eventually(lambda: len(steps()) == 3)
    assert [(step["kind"], step["text"]) for step in steps()] == [
        ("remark", "On Watched."),
        ("command", "ls ."),
        ("exit", "ls ."),
    ]
    assert not any(heard.text for heard in alice.heard)
    assert not any("steps" in heard.mark for heard in bob.heard)


async def test_steps_that_cannot_be_sent_hold_up_no_answer(team, model, monkeypatch):
    stuck = hang(monkeypatch, live.LiveSteps, "_send")
    await team.peer()
    alice = await team.person()
    ask = await alice.says("Go.", **wishing(interest="live"))
    (await model.asked()).runs("true")
    await stuck.wait()
    (await model.asked()).says("Done.")
    assert (await alice.outcome_of(ask)).mark["summary"]["tokens"] == 220


async def test_a_cancel_of_ones_own_spares_others_and_an_idle_one_says_what_it_ended(team, model):
    peer, alice, bob = await team.peer(), await team.person(), await team.person("bob")
    bobs = await bob.mentions("Serve it.")
    (await model.asked()).runs("sleep 1014", yield_time_ms=250)
    running = await model.asked("session ID")
    await alice.mentions("/compact")

    mine = [await alice.outcome_of(await alice.mentions("/cancel mine")) for _ in range(2)]
    running.says("Serving.")
    await bob.outcome_of(bobs)
    mine.append(await alice.outcome_of(await alice.mentions("/cancel mine")))
    assert peer.runs("sleep 1014")
    idle = [await bob.outcome_of(await bob.mentions("/cancel")) for _ in range(2)]

    assert [heard.text for heard in (*mine, *idle)] == [
        "alice cancelled 1 request.",
        *["Nothing of yours was in hand."] * 2,
        "bob cancelled the commands left running here.",
        "Nothing was in hand.",
    ]
    assert "Folder: project\n" in await alice.has_steered()


async def test_attached_files_count_against_the_conversations_disk(team, model):
    await team.peer(max_disk=500_000)
    alice, model.script, outcomes = await team.person(), answering("Got it."), []
    for upload in "ab":
        file = await uploaded(alice, b"x" * 300_000, kind="file", upload=upload)
        outcomes += [
            await alice.outcome_of(await alice.says("Here.", **wishing(attachments=[file])))
        ]

    assert [heard.outcome for heard in outcomes] == ["completed", "failed"]
    assert "no room" in outcomes[1].text


async def test_an_image_is_also_a_file_and_a_named_skill_is_pointed_out(team, model):
    skill = team.workspace / ".agents/skills/brand"
    put(skill / "SKILL.md", "---\ndescription: Applies our colours.\n---\nUse teal.")
    put(skill / "agents/openai.yaml", "policy:\n  allow_implicit_invocation: false\n")
    await team.peer()
    alice = await team.person()
    logo = await uploaded(alice, png(), name="logo")
    await alice.says("Use this logo, by $brand.", **wishing(attachments=[logo]))
    asked = await model.asked()
    assert (images_in(asked), "brand" in asked.instructions) == ([png()], False)

    [image] = re.findall(r"the file (\S+\.png)", asked.prompt)
    [file] = re.findall(r"Read (\S+) and follow it", asked.prompt)
    asked.runs(f"base64 -w0 {image}; cat {file}")

    seen = (await model.asked()).tool_output
    assert (b64encode(png()).decode() in seen, "Use teal." in seen) == (True, True)
