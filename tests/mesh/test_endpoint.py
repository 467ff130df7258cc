"""The `agent` endpoint, under the grants of both sides, and what presence says of it."""

import re
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest

import mesh
from tests.mesh.helpers import events, joined, receive, say, soon
from tests.support.broker import authenticated_space
from tests.support.editor import ABSENT, editor_on, presence_of, serving
from tests.support.waiting import eventually

PNG = {"mimeType": "image/png", "data": "iVBORw0KGgo="}
UNKNOWN = "a" * 26


async def nothing_runs():
    return False


CONTROLS = mesh.Controls(interrupt=nothing_runs, usage=lambda: None, images=True)


@asynccontextmanager
async def driven(space, controls=CONTROLS):
    async with (
        joined(space, "ada") as ada,
        ada.events(),
        ada.present(),
        ada.serving(controls) as turns,
        editor_on(space) as editor,
    ):
        await editor.finds(space, ada.principal)
        yield ada, turns, editor


async def test_a_faulty_request_is_refused_by_the_first_check_that_it_fails(auth_space):
    async with driven(auth_space) as (ada, turns, editor):

        def turn(args=None, op=(), **changes):
            envelope = editor.envelope("turn", args or {"text": "Go."}, **changes)
            op = {k: v for k, v in (envelope["op"] | dict(op)).items() if v is not ABSENT}
            return envelope | {"op": op}

        wrong = "sha256:" + "0" * 64
        unread = [
            ("internal", b"{"),
            ("internal", b"\xff"),
            ("unsupported-version", turn(v=2, id="!")),
            ("unsupported-version", turn(v=True)),
            ("bad-request", turn(id="q7\n")),
            ("bad-request", turn(op={"command": 1})),
            ("bad-request", turn(**{"class": "other"})),
            ("bad-request", turn(**{"from": {"id": editor.principal}})),
            *(("bad-request", turn(deadlineMs=ms)) for ms in (ABSENT, 0, 1.5, "9", True)),
            ("contract-mismatch", turn(op={"inputDigest": ABSENT, "command": "usage"})),
        ]
        read = [
            ("op-mismatch", turn(op={"command": "usage"}, target={})),
            ("op-mismatch", turn(op={"endpoint": "manager"})),
            ("target-mismatch", turn(target={}, bind={})),
            ("sender-mismatch", turn(bind={}, **{"from": {"id": "local.x", "name": "x"}})),
            ("bad-request", turn(bind={}, op={"inputDigest": wrong})),
            ("bad-request", turn(deadlineMs=30001)),
            ("contract-mismatch", turn({"text": 1}, op={"inputDigest": wrong})),
            ("contract-mismatch", turn(op={"outputDigest": wrong})),
            ("bad-request", turn() | {"args": None}),
            ("bad-request", editor.envelope("turn", ABSENT)),
            ("bad-request", turn({"text": "Go.", "more": 1})),
            ("bad-request", turn({"text": " "})),
            ("bad-request", turn({"text": "x" * 262145})),
            *(
                ("bad-request", turn({"text": "Go.", "images": images}))
                for images in (
                    None,
                    [],
                    [PNG] * 17,
                    [PNG | {"data": "?"}],
                    [PNG | {"mimeType": "a"}],
                )
            ),
        ]
        for id, cases in (("invalid", unread), ("q7", read)):
            for code, body in cases:
                reply = await editor.reply_to("turn", body)
                error = reply["error"]
                assert (reply["id"], error["code"], error["outcome"]) == (id, code, "not-executed")

        assert (await editor.is_refused("command"))["code"] == "unimplemented"
        assert (await editor.is_refused("usage", more=1))["code"] == "bad-request"
        describing = turn(op={"command": "describe"})
        assert (await editor.reply_to("describe", describing))["error"][
            "code"
        ] == "contract-mismatch"
        async with editor_on(auth_space, authority="grant") as guest:
            await guest.finds(auth_space, ada.principal)
            for command, is_let in (("usage", False), ("prompts", True)):
                reply = await guest.reply_to(
                    command, guest.envelope(command, {}), authority="grant"
                )
                assert reply["ok"] if is_let else reply["error"]["code"] == "permission-denied"
        async with editor_on(auth_space, actor=ada.member.actor) as herself:
            await herself.finds(auth_space, ada.principal)
            assert (await herself.is_refused("turn", text="Go."))["code"] == "permission-denied"
            assert (await herself.is_refused("interrupt"))["code"] == "permission-denied"

        unanswered = [
            await editor.sends("turn", turn(replyExpected=False)),
            await editor.sends("turn", turn(), nonce="short"),
            await editor.sends("turn", turn(), headers={"nats-sequence": "1"}),
        ]
        await editor.reply_to("turn", turn({"text": "At last."}, later="ignored"))
        assert (await receive(turns)).text == "At last."
        assert not set(unanswered) & set(editor.replies)
    assert auth_space.violations == []


async def test_turns_queue_in_order_and_can_be_cancelled_until_they_are_taken(auth_space):
    async with driven(auth_space) as (_, turns, editor):
        ids = [await editor.asks("", images=[PNG]), *[await editor.asks(n) for n in "2345678"]]
        assert all(re.fullmatch("[a-z2-7]{26}", id) for id in ids)
        assert (await editor.is_refused("turn", text="9"))["code"] == "resource-exhausted"
        assert await editor.state_of(ids[1]) == {"kind": "queued"}
        for _ in range(2):
            cancelled = await editor.calls("command-cancel", id=ids[1])
            assert cancelled == {"state": {"kind": "cancelled"}}

        first = await receive(turns)
        assert (first.caller, first.images[0].data) == (editor.principal, b"\x89PNG\r\n\x1a\n")
        assert await editor.state_of(ids[0]) == {"kind": "taken"}
        turns.started(first)
        conflict = await editor.is_refused("command-cancel", id=ids[0])
        detail = {"kind": "ai.cotal.agent.command-state", "state": {"kind": "started"}}
        assert (conflict["code"], conflict["details"]) == ("conflict", [detail])
        turns.refused(await receive(turns), "x" * 3000)
        refused = {"kind": "refused", "code": "failed-precondition", "message": "x" * 2048}
        assert await editor.state_of(ids[2]) == refused

        for _ in range(30):
            await editor.calls("command-cancel", id=await editor.asks("Never mind."))
        assert await editor.state_of(ids[0]) == {"kind": "started"}
        for command in ("command-state", "command-cancel", "prompt"):
            assert (await editor.is_refused(command, id=ids[1]))["code"] == "not-found"


async def test_the_other_commands_answer_as_the_contract_says(auth_space):
    used = [None, mesh.ContextUse(5, 9)]

    async def fail():
        raise KeyError("private")

    controls = mesh.Controls(interrupt=fail, usage=lambda: used.pop(0))
    async with driven(auth_space, controls) as (ada, _, editor):
        assert await editor.calls("usage") == {"supported": True}
        assert await editor.calls("usage") == {"supported": True, "context": {"used": 5, "size": 9}}
        assert await editor.calls("commands") == {"supported": False}
        record = await presence_of(auth_space, ada.principal)
        runtime = {key: record["runtime"][key] for key in ("id", "startedAt")}
        assert await editor.calls("prompts") == {
            "runtime": runtime,
            "seq": 1,
            "open": [],
            "closed": [],
        }
        error = await editor.is_refused("interrupt")
        assert (error["code"], error["outcome"]) == ("internal", "unknown")
        assert "private" not in error["message"]
        assert (await editor.is_refused("turn", text="", images=[PNG]))["code"] == "unimplemented"
        described = await editor.reply_to("describe", editor.envelope("describe", ABSENT))
    [cluster] = described["data"]["descriptor"]["clusters"]
    revision_7 = "sha256:e2254f7d6b91ba7b3a742fcd2f47709e42c196481ee5845e5092583c8bf4cafc"
    assert cluster["digest"] == revision_7


async def test_a_stop_refuses_what_is_queued(space, monkeypatch):
    monkeypatch.setattr("mesh.endpoint.LINGER", 2)
    stop = anyio.Event()

    async def serve():
        async with ada.serving(CONTROLS):
            await stop.wait()

    async with (
        joined(space, "ada") as ada,
        ada.events(),
        ada.present(),
        editor_on(space) as editor,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(serve)
        await editor.finds(space, ada.principal)
        id = await editor.asks("Go.")
        stop.set()

        async def refusal():
            return (await editor.state_of(id)).get("code")

        assert await eventually(refusal) == "unavailable"
        assert (await editor.is_refused("turn", text="Go."))["code"] == "unavailable"


async def test_presence_keeps_its_runtime_through_a_reconnect_but_not_a_restart(space):
    access, member = await space.admit("ada", meta={"ai.cotal.events": "on", "ai.cotal.x": "y"})
    member = replace(member, attention="dnd")
    controls = mesh.Controls(usage=lambda: None, images=True, admits=lambda who: who == "local.bob")
    async with mesh.connect(access, member) as ada, ada.present(), ada.serving(controls):
        before = await serving(space, ada.principal)
        space.broker.restart()
        after = await serving(space, ada.principal)
        async with editor_on(space, actor="bob") as bob, editor_on(space) as stranger:
            await bob.finds(space, ada.principal)
            await stranger.finds(space, ada.principal)
            assert await bob.calls("usage") == {"supported": True}
            assert (await bob.is_refused("turn", text="Go."))["code"] == "unimplemented"
            assert (await stranger.is_refused("usage"))["code"] == "permission-denied"
    offline = await presence_of(space, ada.principal)
    async with mesh.connect(access, member) as ada, ada.present():
        restarted = await presence_of(space, ada.principal)

    flags = {"interrupt": False, "turn": False, "images": False, "usage": True, "setModel": False}
    assert before["agentEndpoint"] == after["agentEndpoint"] == flags
    assert (before["prompts"], after["prompts"]) == ({"open": 0, "seq": 1}, {"open": 0, "seq": 2})
    assert before["runtime"] == after["runtime"] == offline["runtime"]
    assert restarted["runtime"]["id"] != before["runtime"]["id"]
    assert not {"prompts", "agentEndpoint"} & set(offline)
    assert (after["attention"], after["card"]["meta"]) == ("dnd", {"ai.cotal.events": "off"})


@pytest.mark.parametrize("user_mode", [False, True])
async def test_credentials_without_the_rows_serve_nothing_and_do_all_else(user_mode, logs):
    async with (
        authenticated_space(later=False) as space,
        joined(space, "ada", user_mode=user_mode) as ada,
        ada.serving(CONTROLS),
    ):
        await eventually(lambda: events(logs, "mesh.endpoint_not_served"))
        async with ada.present():
            assert "agentEndpoint" not in await presence_of(space, ada.principal)
        await soon(say(ada, ada, "Hello."))
        assert len(space.violations) == user_mode  # Only a creds file shows its grants.
