"""The bridge admits only Codex, and an executor that a command has taken over harms nobody else."""

import json
import socket
import sys
import tracemalloc
from urllib.parse import urlsplit

import aiohttp
import anyio
import pytest

from connector_codex.runtime.sandbox import executor
from tests.runtime.sandbox.watching import (
    TAKE_OVER,
    alive,
    attempt,
    descendants,
    leave_running,
    named,
    works,
)
from tests.support.waiting import PATIENCE, eventually

FLOODS = {
    "junk": "yes junk",
    "not text": r"printf '\377\n'",
    "no object": "echo []",
    "an endless line": "cat /dev/zero",
    "deep nesting": "python3 -c 'print(\"[\" * 100_000)'",
    "countless values": 'python3 -c \'print("{\\"a\\": [" + "[]," * 3_000_000 + "0]}")\'',
}


def dial(session, peer, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    timeout = aiohttp.ClientWSTimeout(ws_receive=PATIENCE)
    return session.ws_connect(peer.codex._bridge.url, headers=headers, timeout=timeout)


async def test_a_missing_or_wrong_token_is_turned_away(machine):
    async with machine.running() as peer, aiohttp.ClientSession() as session:
        await peer.open()
        for token in (None, "0" * 64):
            with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
                await dial(session, peer, token)


async def test_a_revoked_token_hears_once_that_its_session_is_over_and_is_then_turned_away(machine):
    async def greet():
        async with dial(session, peer, token) as line:
            await line.send_json({"id": 1, "method": "initialize", "params": {}})
            return await line.receive_json()

    async with machine.running() as peer, aiohttp.ClientSession() as session:
        bridge = peer.codex._bridge
        token = bridge.admit((await peer.open()).workspace.sandbox)
        async with dial(session, peer, token) as line:
            await line.send_json({"id": 1, "method": "environment/info"})
            assert "result" in await line.receive_json()
            bridge.revoke(token)
            assert (await line.receive()).type is aiohttp.WSMsgType.CLOSE
        assert (await greet())["error"]["message"] == "unknown session id"
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            await greet()


async def test_a_codex_that_dies_as_it_dials_leaves_no_traceback(machine, caplog):
    async with machine.running() as peer, aiohttp.ClientSession() as session:
        bridge = peer.codex._bridge
        token, url = bridge.admit((await peer.open()).workspace.sandbox), urlsplit(bridge.url)
        with socket.create_connection((url.hostname, url.port)) as dying:
            dying.sendall(
                f"GET / HTTP/1.1\r\nHost: bridge\r\nAuthorization: Bearer {token}\r\n"
                "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
                f"Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
            )
        async with dial(session, peer, token):
            assert not caplog.text


async def test_revoking_a_token_ends_the_sandbox_that_it_started(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        hers = await leave_running(talk)
        peer.codex.revoke(talk.thread)
        await eventually(lambda: not alive(hers))


async def test_only_files_and_processes_can_be_asked_of_an_executor(machine):
    async with machine.running() as peer, aiohttp.ClientSession() as session:
        talk = await peer.open()
        async with dial(session, peer, talk.thread.token) as line:
            for method in ("environmentConfig/read", "http/request"):
                await line.send_json({"id": 1, "method": method, "params": {}})
                assert (await line.receive_json())["error"]["message"] == "not supported"


async def test_an_executor_that_talks_nonsense_is_ended_at_little_cost_to_the_peer(machine):
    async with machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        his = await leave_running(bob)
        for name, flood in FLOODS.items():
            tracemalloc.start()
            try:
                output = await attempt(alice, f"{TAKE_OVER}; {flood} >&3; sleep 600")
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
            assert "exec_command failed" in output, name
            assert peak < 3 * executor.MAX_LINE, name
        assert await works(alice)
        assert set(alive(his)) == his


@pytest.mark.parametrize("excess", [-(2**20), 2**20])
async def test_a_line_over_the_cap_is_not_read_however_well_formed(excess):
    """In a sandbox, a line of the executor's own can cut an endless one short of the cap."""
    script = f"import json; print(json.dumps(dict(text='x' * {executor.MAX_LINE + excess})))"
    async with await anyio.open_process([sys.executable, "-c", script]) as process:
        is_read = await executor.Executor(process).receive() is not None
    assert is_read == (excess < 0)


async def test_a_flood_of_well_formed_reports_holds_up_no_other_scope(machine):
    report = {"method": "process/closed", "params": {"processId": "none", "seq": 1}}
    async with machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        (await alice.ask()).runs(f"{TAKE_OVER}; while echo '{json.dumps(report)}'; do :; done >&3")
        await eventually(lambda: named("bash", descendants()))
        (await bob.ask()).runs("echo is-$((6 * 7))")
        await bob.finish(await peer.model.asked("is-42"))
        assert alice.workspace.sandbox.is_busy


async def test_an_executor_can_report_but_cannot_ask_for_anything(machine):
    forged = [
        {"id": 7, "method": "process/forged"},
        {"id": 8, "method": None},
        {"method": "network/forged"},
        {"method": "process/last"},
    ]
    script = f"{TAKE_OVER}; " + "; ".join(f"echo '{json.dumps(each)}' >&3" for each in forged)
    async with machine.running() as peer, aiohttp.ClientSession() as session:
        talk = await peer.open()
        start = {"processId": "p", "argv": ["/bin/sh", "-c", script], "env": {}, "tty": False}
        start |= {"cwd": talk.workspace.cwd.as_uri()}
        async with dial(session, peer, talk.thread.token) as line:
            await line.send_json({"id": 1, "method": "process/start", "params": start})
            heard = []
            while forged[-1] not in heard:
                heard.append(await line.receive_json())
    assert [each for each in forged if each in heard] == forged[-1:]


async def test_a_launcher_that_fails_gives_the_model_an_error_and_the_scope_a_notice(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        with machine.monkeypatch.context() as patch:
            failing = ["sh", "-c", "echo out of namespaces >&2"]
            patch.setattr(peer.codex.workspaces.usual.policy.launcher, "executor", failing)
            assert "does not start: out of namespaces" in await attempt(talk, "true")
        (notice,) = talk.minder.told
        assert "out of namespaces" in notice
        assert "allow user namespaces" in notice
        assert await works(talk)
