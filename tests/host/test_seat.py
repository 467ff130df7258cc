"""The seat, which the launcher's prompt and an editor drive, and what the event plane shows."""

import json
from dataclasses import replace

import pytest

import mesh
from connector_codex.errors import SetupError
from connector_codex.host.full_disk import DiskGuard
from connector_codex.host.observers.dashboard import DashboardFeed
from connector_codex.host.peer import serve
from connector_codex.settings import EventPlaneMode
from connector_codex.stand_in import responses
from tests.host.test_approvals import question
from tests.support.editor import Dashboard, editor_on, presence_of
from tests.support.peer import answering, hang
from tests.support.waiting import eventually

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
    "AAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


async def test_an_editor_drives_the_seat_and_the_dashboard_shows_it(team):
    peer = await team.peer(
        events=EventPlaneMode.ON,
        prompt="Look at\nthe heron.",
        allow_from=frozenset({"local.ada"}),  # The broker says who the owner is.
        rest=0.1,
        progress=0.05,
    )
    dashboard, model = Dashboard(team.space, peer.principal), team.model
    async with editor_on(team.space) as editor:
        record = await editor.finds(team.space, peer.principal)
        assert (record["card"]["meta"]["ai.cotal.events"], record["attention"]) == ("on", "dnd")
        assert await editor.calls("usage") == {"supported": True}

        first = await model.asked("heron")
        assert first.prompt.endswith("Look at\nthe heron.")
        assert "📨" not in first.prompt
        assert "everyone on the mesh" in first.instructions
        ids = [await editor.asks(text) for text in ("Then the stork.", "Never mind.", "/diff")]
        await editor.calls("command-cancel", id=ids[1])
        command = {"cmd": "echo egret; false"}
        first.sends(
            responses.message("Looking.", "commentary"),
            responses.function_call("exec_command", command),
        )
        (await model.asked("egret")).sends(question())  # Nobody could answer it in this turn.
        (await model.asked("answers")).fails(500)
        retry = await model.asked("heron")
        assert "stork" not in retry.everything
        assert await editor.state_of(ids[0]) == {"kind": "queued"}
        retry.runs("echo egret | tee ibis.txt")
        answer = responses.message("It is grey.", "final_answer")
        (await model.asked("egret")).sends(answer, tokens=1234)

        second = await model.asked("stork")
        assert (second.thread, await editor.state_of(ids[0])) == (first.thread, {"kind": "started"})
        context = (await editor.calls("usage"))["context"]
        assert context["used"] == 1234 < context["size"]
        assert (await editor.is_refused("command-cancel", id=ids[0]))["code"] == "conflict"
        assert b"egret" not in (shown := b"".join(await dashboard.raw()))
        assert b"heron" not in shown
        assert await editor.calls("interrupt") == {"state": "interrupted"}
        await second.dropped()
        prompted, interrupted, diffed = await dashboard.ended(3)
        assert await editor.calls("interrupt") == {"state": "idle"}

    assert prompted.messages[:-1] == ["Looking.", "It is grey."]
    assert "cotal-codex apply" in prompted.messages[-1]
    assert prompted.calls == [("Bash", True), ("Bash", False)]
    assert (prompted.ending, prompted.source) == ("success", "human")
    assert (interrupted.messages, interrupted.ending) == ([], "interrupt")
    assert "ibis.txt" in diffed.messages[0]
    assert prompted.thread == interrupted.thread
    await eventually(lambda: not peer.scopes()[f"seat:{record['lifecycleUid']}"].open_requests)


async def test_an_editors_images_reach_the_model(open_team):
    peer = await open_team.peer(events=EventPlaneMode.ON, allow_from=frozenset({"local.ada"}))
    space = open_team.space
    async with editor_on(space, actor="ada") as editor, editor_on(space) as stranger:
        assert (await editor.finds(space, peer.principal))["agentEndpoint"]["images"]
        await stranger.finds(space, peer.principal)
        assert (await stranger.is_refused("turn", text="Go."))["code"] == "permission-denied"
        await editor.asks("", images=[{"mimeType": "image/png", "data": "AAAA"}])
        await editor.asks("", images=[{"mimeType": "image/png", "data": PIXEL}] * 16)
        asked = await open_team.model.asked()
        assert asked.everything.count("data:image/png;base64,") == 16
        asked.says("Dots.")
        refused, seen = await Dashboard(space, peer.principal).ended(2)
    assert (refused.ending, "not a PNG" in refused.messages[0]) == ("error", True)
    assert seen.messages == ["Dots."]


async def test_private_turns_show_only_as_outlines_and_never_beside_the_seats(team):
    peer = await team.peer(events=EventPlaneMode.ON, prompt="Plover?", channels=(">",), rest=0.1)
    alice, bob = await team.person("alice"), await team.person("bob", channels=(">",))
    dashboard, model = Dashboard(team.space, peer.principal), team.model
    prompted = await model.asked("Plover")

    async with bob.client.events() as theirs:
        theirs.start("t").say("@codex curlew")
    await bob.sends(mesh.Channel("events.standup"), "Dunlin.")
    await bob.mentions("Godwit.", channel="events.standup")
    mentioned = await model.asked("Godwit")
    assert "Dunlin" in mentioned.prompt
    mentioned.calls("cotal_send", channel=f"events.{peer.principal}", text="Knot.")
    (await model.asked("may not post")).breaks_off("cyber_policy")

    asked = await alice.says("Sandpiper.")
    (await model.asked("Sandpiper")).runs("echo ruff | rev")
    presence = json.dumps(await presence_of(team.space, peer.principal))
    (await model.asked("ffur")).says("Whimbrel.")
    await alice.outcome_of(asked)
    await bob._hears(lambda heard: heard.outcome == "failed", "the failure")
    assert [run.ending for run in await dashboard.runs()] == [None]

    prompted.says("Golden.")
    seat, *outlines = await dashboard.ended(3)
    assert (seat.messages, seat.calls) == (["Golden."], [])
    assert {run.ending: run.calls for run in outlines} == {
        "unstated": [("cotal_send", True)],
        "success": [("Bash", False)],
    }
    assert {(run.thread, run.source, run.frames) for run in outlines} == {("mesh", "channel", 1)}
    public = (b"".join(await dashboard.raw()).decode() + presence).lower()
    private = f"plover dunlin godwit knot sandpiper ruff ffur whimbrel standup {alice.principal}"
    assert [word for word in private.lower().split() if word in public] == []
    assert not any("curlew" in request.everything for request in model.requests)
    assert [name for name in peer.scopes() if bob.principal in name] == []


async def test_private_work_neither_holds_an_editors_turn_open_nor_is_interrupted(team):
    peer = await team.peer(events=EventPlaneMode.ON, rest=600)
    alice, model = await team.person(), team.model
    dashboard = Dashboard(team.space, peer.principal)
    asked = await alice.says("Take your time.")
    private = await model.asked("your time")
    await alice.sees(peer, lambda presence: presence.status == "working")
    async with editor_on(team.space) as editor:
        await editor.finds(team.space, peer.principal)
        assert await editor.calls("interrupt") == {"state": "idle"}
        await editor.asks("Be long.")
        (await model.asked("Be long")).says(long := "Long. " * 200_000)
        [run] = await dashboard.ended(1)
        assert (run.messages == [long], run.frames > 1) == (True, True)
        await alice.sees(peer, lambda presence: presence.status == "idle")

        private.says("Done.")
        assert (await alice.outcome_of(asked)).outcome == "completed"
        await editor.asks("Fail.")
        (await model.asked("Fail")).breaks_off("cyber_policy")
        _, failed = await dashboard.ended(2)
        assert (failed.source, failed.ending, len(failed.messages)) == ("human", "error", 1)


async def test_a_restart_ends_the_cut_run_and_finishes_its_turn_but_a_new_spawn_does_not(open_team):
    peer = await open_team.process(start=False)
    peer.flags = ["--events"]
    await peer.start()
    space, model = open_team.space, open_team.model
    dashboard = Dashboard(space, peer.principal)
    async with editor_on(space) as editor:
        before = await editor.finds(space, peer.principal)
        await editor.asks("Count the puffins.")
        first = await model.asked("puffins")
        await dashboard.shows(bool)
        await peer.kill()
        await peer.start()
        again = await model.asked("puffins")
        assert again.thread == first.thread
        again.says("Seven.")
        cut, finished = await dashboard.ended(2)
        assert (cut.ending, finished.ending, finished.messages) == ("error", "success", ["Seven."])

        assert (await editor.finds(space, peer.principal))["runtime"] != before["runtime"]
        await editor.asks("Count the gulls.")
        await model.asked("gulls")
        await peer.stop()
        member = replace(peer.settings.member, lifecycle_uid="b" * 32)
        peer.settings = replace(peer.settings, member=member)
        await peer.start()
        await editor.finds(space, peer.principal)
        await editor.asks("Count the auks.")
        fresh = await model.asked("auks")
        assert "puffins" not in fresh.everything
        fresh.says("Two.")
        *_, stopped, answered = await dashboard.ended(4)
    assert (stopped.ending, answered.messages) == ("error", ["Two."])
    assert answered.thread != finished.thread
    assert sum("gulls" in request.prompt for request in model.requests) == 1
    assert not any(scope.open_requests for scope in peer.scopes().values())


async def test_a_prompt_that_is_passed_again_in_mid_turn_runs_once(open_team):
    peer = await open_team.peer(events=EventPlaneMode.ON, prompt="Count the jays.")
    await open_team.model.asked("jays")
    await peer.restart()
    (await open_team.model.asked("jays")).says("Three.")
    async with editor_on(open_team.space) as editor:
        await editor.finds(open_team.space, peer.principal)
        await editor.asks("/status")
        *_, answered, status = await Dashboard(open_team.space, peer.principal).ended(3)
    assert (answered.messages, "Now: idle" in status.messages[0]) == (["Three."], True)


@pytest.mark.parametrize("respawned", [False, True])
async def test_an_answer_that_a_stop_kept_from_the_plane_goes_only_to_its_own_seat(
    open_team, monkeypatch, respawned
):
    with monkeypatch.context() as patched:
        reached = hang(patched, DashboardFeed, "deliver")
        patched.setattr("mesh.Run.say", lambda *_: None)
        peer = await open_team.peer(events=EventPlaneMode.ON, prompt="Count the rooks.")
        (await open_team.model.asked("rooks")).says("Nine.")
        await reached.wait()
        await peer.stop()
    uid = "b" * 32 if respawned else peer.settings.member.lifecycle_uid
    await peer.start(prompt=None, member=replace(peer.settings.member, lifecycle_uid=uid))
    async with editor_on(open_team.space) as editor:
        await editor.finds(open_team.space, peer.principal)
        await editor.asks("/help")
        cut, *owed, last = await Dashboard(open_team.space, peer.principal).ended(3 - respawned)
    assert (cut.ending, "/diff" in last.messages[0]) == ("error", True)
    assert [(run.ending, run.messages) for run in owed] == [("success", ["Nine."])] * (
        not respawned
    )
    assert len(open_team.model.requests) == 1


async def test_without_the_grant_events_are_off_unless_they_are_required(team):
    peer = await team.peer(start=False, may_post=["general"], prompt="Say hello.")
    with pytest.raises(SetupError, match="requires events"):
        await serve(replace(peer.settings, events=EventPlaneMode.REQUIRED))

    shown = []
    settings = replace(peer.settings, events=EventPlaneMode.ON)
    await team.tasks.start(
        lambda task_status: serve(settings, show=shown.append, task_status=task_status)
    )
    (await team.model.asked("Say hello")).says("Hello.")
    assert await eventually(lambda: shown) == ["Hello."]
    async with editor_on(team.space) as editor:
        record = await editor.finds(team.space, peer.principal)
        assert (await editor.is_refused("turn", text="Go."))["code"] == "unimplemented"
    assert (record["card"]["meta"]["ai.cotal.events"], record["agentEndpoint"]["turn"]) == (
        "off",
        False,
    )
    await (await team.person()).catches_up()


async def test_the_plane_shows_an_answer_once_and_without_the_operators_paths(open_team):
    peer = await open_team.peer(events=EventPlaneMode.ON, prompt="Find the wren.")
    (await open_team.model.asked("wren")).sends(
        responses.message(f"Looking in {peer.workspace}/nests.", "commentary"),
        responses.message(f"It is in [a nest]({peer.workspace}/nests/a.py).", "final_answer"),
    )
    (run,) = await Dashboard(open_team.space, peer.principal).ended(1)
    assert run.messages == ["Looking in ./nests.", "It is in [a nest](nests/a.py)."]


async def test_a_prompt_runs_once_whenever_the_disk_fills(open_team, monkeypatch):
    async def fill_the_disk():
        is_full.append(True)
        await alice.catches_up()

    is_full, model = [], open_team.model
    monkeypatch.setattr(DiskGuard, "is_full", lambda _: is_full and is_full.pop())
    monkeypatch.setattr("connector_codex.system.disk.PAUSE", 0)
    peer, alice = await open_team.peer(prompt="Count the wrens."), await open_team.person()
    await model.asked("wrens")
    await peer.restart(prompt="Count the owls.", events=EventPlaneMode.ON)
    await model.asked("wrens")

    model.script = answering("Two.")
    await fill_the_disk()  # While the prompt waits behind the turn that has resumed.
    await Dashboard(open_team.space, peer.principal).ended(3)
    await fill_the_disk()  # And after its answer.

    async with editor_on(open_team.space) as editor:
        await editor.finds(open_team.space, peer.principal)
        await editor.asks("Count the larks.")
        await eventually(lambda: "larks" in model.requests[-1].prompt)
    assert sum("owls" in request.prompt for request in model.requests) == 1
