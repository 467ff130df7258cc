"""When a sandbox starts, when it ends, and that nothing of it is left."""

import asyncio
import os
import signal
import sys

import anyio
import psutil

from connector_codex.runtime.workspace import Workspace
from connector_codex.system import disk
from connector_codex.system.processes import descendants_of, run, utility
from tests.runtime.sandbox.watching import (
    alive,
    attempt,
    descendants,
    leave_running,
    named,
    works,
)
from tests.support.machine import Talk, put
from tests.support.waiting import PATIENCE, eventually


async def test_a_scope_that_only_talks_has_no_sandbox_and_no_copy(machine):
    provided, provide = [], Workspace.provide
    machine.monkeypatch.setattr(Workspace, "provide", lambda it: provided.append(it) or provide(it))
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.chat()
        await talk.chat()
        assert not provided
        assert not named("bwrap", descendants())
        assert not talk.copy.exists()
        assert await works(talk)
        assert named("bwrap", descendants())


async def test_a_stop_ends_every_process_of_the_scope_and_no_others(machine):
    async with machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        hers, his = await leave_running(alice), await leave_running(bob)
        await alice.workspace.sandbox.stop()
        assert (alive(hers), set(alive(his))) == ([], his)


async def test_the_very_next_command_works_after_a_stop_or_the_executors_death(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        for _ in range(4):
            request = await talk.ask()
            await talk.workspace.sandbox.stop()
            request.runs("echo is-$((6 * 7))")
            request = await peer.model.asked()
            assert "is-42" in request.tool_output
            request.runs("kill -KILL $PPID; sleep 600")
            (await peer.model.asked()).runs("echo is-$((6 * 7))")
            assert "is-42" in (await talk.finish(await peer.model.asked())).tool_output


async def test_a_stop_during_a_slow_copy_leaves_nothing_and_the_command_never_runs(machine):
    async def slowly(folders):
        await run(utility("sleep", "600"))

    put(machine.workspace / "app.py")
    async with machine.running() as peer:
        talk, before = await peer.open(), descendants()
        with machine.monkeypatch.context() as patch:
            patch.setattr(disk, "size_of", slowly)
            (await talk.ask()).runs("touch held")
            await eventually(lambda: named("sleep", descendants()))
            with anyio.fail_after(PATIENCE):
                await talk.workspace.sandbox.stop()
        assert not descendants() - before
        await talk.finish(await peer.model.asked())
        assert not talk.copy.exists()
        await eventually(lambda: not any(peer.codex.workspaces.temp.iterdir()))
        assert "app.py" in await talk.run("ls")
        assert not (talk.copy / "held").exists()


async def test_the_cap_reaps_an_empty_sandbox_first_then_the_idlest_and_tells_it(machine):
    async with machine.running(max_sandboxes=2) as peer:
        alice, bob, carol, dave = [await peer.open(name) for name in "abcd"]
        hers = await leave_running(alice)
        assert await works(bob)
        carols = await leave_running(carol)
        assert (set(alive(hers)), bob.minder.told) == (hers, [])
        assert await works(dave)
        assert (alive(hers), set(alive(carols))) == ([], carols)
        assert "to make room for other conversations" in alice.minder.told[0]
        assert await works(alice)


async def test_at_the_cap_scopes_wait_for_a_turn_to_end_and_all_are_served(machine):
    async with machine.running(max_sandboxes=1) as peer:
        alice, *others = [await peer.open(name) for name in "abc"]
        hers, held = await leave_running(alice), await alice.ask()
        for talk in others:
            (await talk.ask()).runs(f"echo served-{talk.thread.id}")
        await eventually(lambda: all(talk.workspace.sandbox._working for talk in others))
        held.runs("echo still-$((6 * 7))")
        held = await peer.model.asked("still-42")
        assert set(alive(hers)) == hers
        await alice.finish(held)
        waiting = {talk.thread.id: talk for talk in others}
        while waiting:
            request = await peer.model.asked("served-")
            await waiting.pop(request.thread).finish(request)


async def test_a_workspace_has_one_sandbox_however_many_threads_it_has_had(machine):
    async with machine.running(max_sandboxes=1) as peer:
        old = await peer.open()
        hers = await leave_running(old)
        how = {"thread_id": None, "instructions": "", "tools": []}
        thread = await peer.codex.open_thread(peer.server, old.workspace, **how)
        assert await works(Talk(peer.server, peer.model, thread, old.workspace, old.minder, None))
        assert not alive(hers)


async def test_a_closed_workspace_has_no_sandbox_and_starts_none(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        hers = await leave_running(talk)
        await talk.workspace.close()
        assert not alive(hers)
        assert "sandbox is closed" in await attempt(talk, "true")


async def test_sandboxes_end_when_codex_dies(machine):
    async with machine.running() as peer:
        hers = await leave_running(await peer.open())
        os.kill(peer.server.pid, signal.SIGKILL)
        await eventually(lambda: not alive(hers))


async def test_scopes_that_come_and_go_leave_no_descriptor_task_or_process(machine):
    def held():
        return psutil.Process().num_fds(), len(asyncio.all_tasks()), len(descendants())

    async def visit(name):
        talk = await peer.open(name)
        assert await works(talk)
        await peer.server.unsubscribe(talk.thread.id)
        peer.codex.revoke(talk.thread)
        await talk.workspace.close()

    async with machine.running() as peer:
        await visit("first")
        before = held()
        for number in range(6):
            await visit(f"scope-{number}")
        # Less than one a visit: Codex may be holding a connection to the model.
        await eventually(lambda: all(a < b + 6 for a, b in zip(held(), before, strict=True)))


async def test_a_launcher_ends_with_a_killed_peer_even_before_it_has_arranged_to():
    """`sleep` stands for a bubblewrap in the instant before `--die-with-parent` takes hold."""
    source = (
        "import anyio; from connector_codex.system.processes import run, utility\n"
        "anyio.run(run, utility('sleep', '90', tethered=True))"
    )
    async with await anyio.open_process([sys.executable, "-c", source]) as peer:
        await eventually(lambda: named("sleep", descendants_of(peer.pid)))
        started = descendants_of(peer.pid)
        peer.kill()
    await eventually(lambda: not alive(started))
