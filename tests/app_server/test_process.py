"""The app-server as a process: floods, hangs, deaths, nonsense, and leaving nothing behind."""

import json
import os
import pickle
import signal
import sys
from contextlib import asynccontextmanager

import anyio
import psutil
import pytest
from structlog.testing import capture_logs

from connector_codex.app_server import Gone, TurnStarted, launch
from tests.runtime.sandbox.watching import alive, leave_running
from tests.support.waiting import PATIENCE, eventually, suspend

FAKE = """
import json, sys
for line in sys.stdin:
    message = json.loads(line)
    if "method" not in message:
        print(line, end="", file=open("answers", "a"), flush=True)
    elif "id" in message:
        if message["method"] != "initialize":
            print("noise" * 1_000_000, file=sys.stderr)
            print(open("script").read())
        print(json.dumps({"id": message["id"], "result": {}}), flush=True)
"""

CLIENT = """
import pickle, sys, anyio
from connector_codex.runtime import Codex
from tests.support.machine import Running

async def main():
    codex = Codex.prepare(pickle.load(open(sys.argv[1], "rb")))
    async with codex.launch() as server:
        await (await Running(codex, server, None).open()).send("Go.")
        await server.closed()

anyio.run(main)
"""


@asynccontextmanager
async def fake(folder, source=FAKE):
    """For what the real Codex cannot be made to send: it prints `script` before each result."""
    argv = [sys.executable, "-c", source]
    async with launch(argv, env={}, cwd=folder, name="test", version="0") as server:
        yield server


async def test_what_codex_warns_of_is_logged(folder):
    rerouted = {"threadId": "t", "fromModel": "asked", "toModel": "another", "reason": "risk"}
    notifications = [
        ("model/rerouted", rerouted),
        ("configWarning", {"summary": "A setting is ignored.", "details": "CANARY"}),
        ("configWarning", {"summary": "Codex could not find bubblewrap on PATH."}),
        ("deprecationNotice", {"summary": "A setting is going."}),
    ]
    lines = (json.dumps({"method": method, "params": params}) for method, params in notifications)
    (folder / "script").write_text("\n".join(lines))

    with capture_logs() as logs:
        async with fake(folder) as server:
            await server.ping()

    said = [entry.get("used") or entry["said"] for entry in logs]
    assert said == ["another", "A setting is ignored.", "A setting is going."]
    assert "CANARY" not in str(logs)


async def test_a_flood_of_calls_is_answered_in_full(machine):
    async with machine.running() as peer:
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as calls:
                for _ in range(3000):
                    calls.start_soon(peer.server.ping)


async def test_a_server_that_stops_answering_is_killed(machine):
    async with machine.running() as peer:
        process = psutil.Process(peer.server.pid)
        await suspend(process)
        with pytest.raises(Gone, match="did not answer"):
            await peer.server.ping(timeout=0.1)
        await peer.server.closed()
        await eventually(lambda: not alive([process]))


async def test_a_death_fails_waiting_and_later_calls_and_codex_can_be_launched_again(machine):
    codex = machine.prepare()
    async with codex.launch() as server:

        async def is_failed():
            with pytest.raises(Gone):
                await server.ping()

        await suspend(psutil.Process(server.pid))
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as calls:
                for _ in range(100):
                    calls.start_soon(is_failed)
                await anyio.wait_all_tasks_blocked()
                os.kill(server.pid, signal.SIGKILL)
            await server.closed()
            await is_failed()
    async with codex.launch() as server:
        assert await server.models()


async def test_leaving_ends_every_scopes_commands(machine):
    async with machine.running() as peer:
        hers = await leave_running(await peer.open("alice"))
        his = await leave_running(await peer.open("bob"))
    assert not alive(hers | his)


async def test_a_cancelled_block_leaves_no_child_even_if_that_is_stuck(machine):
    with anyio.CancelScope() as scope:
        async with machine.running() as peer:
            process = psutil.Process(peer.server.pid)
            await suspend(process)
            scope.cancel()
            await anyio.sleep_forever()
    assert not alive([process])


async def test_a_killed_client_leaves_neither_codex_nor_its_commands(machine):
    (machine.folder / "settings").write_bytes(pickle.dumps(machine.settings()))
    argv = [sys.executable, "-c", CLIENT, machine.folder / "settings"]
    async with await anyio.open_process(argv, stderr=None) as client:
        (await machine.model.asked()).runs("setsid sleep 600 & touch started; sleep 600")
        await eventually((machine.state / "copies/alice/started").exists)
        descendants = psutil.Process(client.pid).children(recursive=True)
        assert len(descendants) > 2
        client.kill()
    await eventually(lambda: not alive(descendants))


async def test_resuming_a_thread_that_is_being_unloaded_waits_for_that(folder):
    closing = {"code": -32600, "message": "thread t is closing; retry thread/resume after it is"}
    opened = {"thread": {"id": "t"}, "cwd": "/", "model": "m", "approvalPolicy": "never"}
    opened["sandbox"] = {"type": "dangerFullAccess"}
    answers = [{"id": 2, "error": closing}, {"id": 3, "result": opened}]
    source = FAKE.replace(
        'print(open("script").read())', "print(next(script), flush=True); continue"
    )
    async with fake(folder, f"script = iter({[*map(json.dumps, answers)]}){source}") as server:
        assert (await server.resume_thread("t", {})).id == "t"


async def test_an_error_in_the_block_leaves_it_unwrapped(folder):
    with pytest.raises(LookupError):
        async with fake(folder):
            raise LookupError


async def test_a_server_that_cannot_start_is_quoted(folder):
    with pytest.raises(Gone, match=r"^bad setting on line 2$"):
        async with fake(folder, "raise SystemExit('\\x1b[31mbad setting\\non line 2')"):
            pass


async def test_nonsense_is_passed_over_and_every_request_gets_an_answer(folder):
    thread = {"threadId": "t", "turnId": "u"}
    messages = [
        [],
        {"id": 999, "result": {}},
        {"method": "turn/completed", "params": {**thread, "turn": {"status": "new kind"}}},
        {"method": "item/completed", "params": {**thread, "item": {}}},
        {"method": "never/heard/of", "params": thread},
        {"id": 2, "method": "attestation/generate", "params": {}},
        {"id": "b", "method": "item/permissions/requestApproval", "params": thread},
        {"id": "c", "method": "item/commandExecution/requestApproval", "params": thread},
        {"method": "turn/started", "params": {"threadId": "other", "turn": {"id": "x"}}},
        {"method": "turn/started", "params": {"threadId": "t", "turn": {"id": "u"}}},
    ]
    (folder / "script").write_text(
        "\n".join(["not json", "[" * 100_000, *map(json.dumps, messages)])
    )
    events = []
    async with fake(folder) as server:
        server.listen("t", events.append)
        await server.ping()
        assert events == [TurnStarted("u")]
        (folder / "script").write_text("")
        await server.ping()
    answers = map(json.loads, (folder / "answers").read_text().splitlines())
    assert {answer["id"]: answer.get("result", "error") for answer in answers} == {
        2: "error",
        "b": {"permissions": {}},
        "c": {"decision": "accept"},
    }
