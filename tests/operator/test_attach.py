"""Codex's real terminal interface, on a sender's conversation."""

import socket

import anyio
import pytest
from aiohttp import ClientSession, UnixConnector

from connector_codex.host.control.keys import ControlKeys
from connector_codex.host.request import ScopeId
from connector_codex.state import StateFolder
from tests.operator.conftest import exchange
from tests.support.peer import answering
from tests.support.waiting import PATIENCE

ESCAPE = "\x1b"


@pytest.fixture
def proxy():
    """A socket that would get whatever the interface asked of the internet."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


async def test_the_operator_sees_steers_interrupts_and_leaves(team, model, operator, proxy):
    operator.user.env["HTTPS_PROXY"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    peer, alice = await team.peer(), await team.person()
    first = await alice.says("Count the walruses. \x1b]0;forged\x07")
    held = await model.asked("walruses")

    async with operator.attached("alice") as tui:
        await tui.shows("Count the walruses.")
        held.runs("echo $((6 * 7000))")
        await tui.shows("Ran echo")
        await (await model.asked("42000")).stalls()
        await tui.enters("Count seals too.")
        await alice.hears("The operator is steering")
        (await model.asked("Count seals too.")).says("Two of each.")
        assert (await alice.outcome_of(first)).text == "Two of each."
        await tui.shows("Two of each.")

        # A sender waits for the operator's own turn, and hears nothing of it.
        await tui.enters("Leave a note.")
        own = await model.asked("Leave a note.")
        second = await alice.says("Count the puffins.")
        await alice.has_steered()
        own.runs("touch note.txt")
        (await model.asked()).says("For your eyes only.")
        await tui.shows("For your eyes only.")
        assert peer.files_named("note.txt")

        stopped = await model.asked("puffins")
        await tui.shows("Count the puffins.")
        tui.write_process_input(ESCAPE)
        closing = await alice.outcome_of(second)
        assert (closing.outcome, "The operator stopped" in closing.text) == ("cancelled", True)
        await stopped.dropped()
        await tui.shows("interrupted")

        await tui.enters(f"!touch {team.folder}/escaped")
        await tui.shows("outside the sandbox")

        third = await alice.says("Count the terns.")
        last = await model.asked("terns")
        await tui.shows("Count the terns.")
        assert (tui.text.count("Leave a note."), "at its terminal" in tui.text) == (1, False)
        await tui.enters("/quit")
        with anyio.fail_after(PATIENCE):
            assert await tui.process.wait() == 0

    last.says("Nine terns.")
    assert (await alice.outcome_of(third)).text == "Nine terns."
    assert (last.prompt.count("puffins"), "were cancelled" in last.prompt) == (1, True)
    assert not any("your eyes" in heard.text for heard in alice.heard)
    assert not (team.folder / "escaped").exists()
    assert b"\x1b]0;forged" not in tui.raw
    assert not [*peer.state_dir.glob("attach-*")]
    with pytest.raises(BlockingIOError):
        proxy.accept()
    await peer.has_settled_all()


async def test_it_follows_the_scope_from_unloaded_through_new_to_the_budgets_end(
    team, model, operator
):
    peer, alice = await team.peer(tokens_per_day=300), await team.person()
    model.script = answering("Noted the walrus.")
    await exchange(alice, "Remember the narwhal.")
    await peer.restart()

    async with operator.attached() as tui:
        await tui.shows("Noted the walrus.")
        model.script = answering("Still here.")
        await tui.enters("Are you there?")
        await tui.shows("Still here.")
        assert "narwhal" in model.requests[-1].everything

        await exchange(alice, "/new")
        model.script = answering("A clean slate.")
        await exchange(alice, "Begin again.")
        await tui.shows("A clean slate.")

        await tui.enters("One more?")
        await tui.shows("used its 300 tokens for today")
    assert len(model.requests) == 3


async def test_the_gateway_changes_no_setting_and_shows_no_other_scope(team, model):
    peer, alice, bob = await team.peer(), await team.person(), await team.person("bob")
    model.script = answering("Yes.")
    await exchange(alice, "Mine.")
    await exchange(bob, "The narwhal is private.")
    keys, thread = ControlKeys.of(StateFolder(peer.state_dir)), model.requests[0].thread
    ours, theirs = (keys.thread_of(ScopeId("dm", each.principal)) for each in (alice, bob))
    config = (peer.state_dir / "codex/config.toml").read_text()
    heard = []

    async def call(method, **params):
        await socket.send_json({"id": method, "method": method, "params": params})
        return await until(lambda message: message.get("id") == method)

    async def until(test):
        while True:
            heard.append(message := await socket.receive_json(timeout=PATIENCE))
            if test(message):
                return message

    with StateFolder(peer.state_dir).socket_address() as address:
        async with (
            ClientSession(connector=UnixConnector(address)) as session,
            session.ws_connect("http://peer/") as socket,
        ):
            async with session.post("http://peer/work", json={}) as keyless:
                assert not keyless.ok
            assert "error" in await call("thread/resume", threadId=thread), "commands know this id"
            assert "result" in await call("thread/resume", threadId=ours)
            edit = {"keyPath": "model", "value": "other", "mergeStrategy": "replace"}
            for method, params in [
                ("thread/resume", {"threadId": theirs}),
                ("thread/turns/list", {"threadId": theirs}),
                ("turn/start", {"threadId": theirs, "input": []}),
                ("thread/start", {}),
                ("config/value/write", edit),
                ("thread/settings/update", {"threadId": ours, "model": "other"}),
                ("thread/delete", {"threadId": ours}),
            ]:
                assert "error" in await call(method, **params), method
            assert (await call("thread/list"))["result"]["data"] == []
            await exchange(bob, "So is the other narwhal.")
            text = [{"type": "text", "text": "Go."}]
            await call("turn/start", threadId=ours, input=text, model="other", effort="high")
            await until(lambda message: message.get("method") == "turn/completed")

    assert (model.requests[-1].thread, model.requests[-1].model) == (thread, model.name)
    assert (peer.state_dir / "codex/config.toml").read_text() == config
    assert "narwhal" not in str(heard)
