"""The launcher for macOS, run on Linux, where `codex sandbox` builds a bubblewrap instead."""

import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox import seatbelt
from connector_codex.runtime.sandbox.plan import Plan
from connector_codex.runtime.sandbox.seatbelt import Seatbelt
from connector_codex.runtime.workspace import workspaces
from connector_codex.system.processes import run
from tests.runtime.sandbox.watching import alive, attempt, leave_running, told, works
from tests.support.machine import git, put, repository

PATCH = "*** Begin Patch\n*** Update File: app.py\n@@\n-one\n+two\n*** End Patch"


@pytest.fixture(autouse=True)
def _as_on_a_mac(machine):
    machine.monkeypatch.setattr(workspaces, "launcher_for", Seatbelt)
    repository(machine.workspace)


async def test_a_patch_and_a_commit_in_the_copy_reach_a_branch(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        (await talk.ask()).patches(PATCH)
        await talk.finish(await peer.model.asked())
        assert str(talk.copy) in await talk.run("pwd; git commit -qam 'Count on'; echo new >added")
        assert "+two" in await talk.diff()
        await talk.commit("Add a file", "work")
    assert git(machine.workspace, "show", "codex/work:added") == "new"
    assert "Count on" in git(machine.workspace, "log", "codex/work")
    assert (machine.workspace / "app.py").read_text() == "one\n"


async def test_servers_and_scratch_files_last_between_commands_until_a_stop(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        hers = await leave_running(talk)
        await talk.run('echo kept-in-temp >"$TMPDIR/a"; echo kept-at-home >~/b')
        assert "kept-in-temp\nkept-at-home" in await talk.run('cat "$TMPDIR/a" ~/b')
        assert set(alive(hers)) == hers
        await talk.workspace.stop()
        assert not alive(hers)
        assert await works(talk)


async def test_the_home_the_project_other_scopes_and_the_network_are_out_of_reach(machine):
    canary = put(machine.home / "diary", "operators-secret")
    put(machine.workspace / ".env", "projects-secret")
    async with machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await bob.run("echo bobs-secret >note")
        with socket.create_server(("127.0.0.1", 0)) as server:
            output = await alice.run(
                f"cat {canary} {machine.workspace}/.env {bob.copy}/note",
                f"echo changed | tee {canary} {machine.workspace}/app.py {bob.copy}/note",
                f"(: >/dev/tcp/127.0.0.1/{server.getsockname()[1]}) || echo shut-$((1 + 1))",
            )
    assert "-secret" not in output
    assert "shut-2" in output
    assert canary.read_text() == "operators-secret"
    assert (bob.copy / "note").read_text() == "bobs-secret\n"
    assert (machine.workspace / "app.py").read_text() == "one\n"


async def test_a_listed_host_does_not_open_the_rest_of_the_network(machine):
    with socket.create_server(("127.0.0.1", 0)) as server:
        dial = f"(: >/dev/tcp/127.0.0.1/{server.getsockname()[1]}); echo status-$?"
        assert "status-1" in await machine.run(dial, allow_hosts=("files.test",))
        assert "status-0" in await machine.run(dial, network=True)


async def test_on_a_mac_the_default_network_is_shut_and_not_left_to_codexs_proxy(machine):
    launcher = machine.prepare().workspaces.usual.policy.launcher
    plan = Plan(mounts=[], cwd=Path("/usr"), env={"PATH": "/usr/bin:/bin"})
    machine.monkeypatch.setattr(seatbelt, "sys", SimpleNamespace(platform="darwin"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        dial = f": >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        with launcher.wrap(plan, ["bash", "-c", dial]) as command:
            assert "Operation not permitted" in (await run(command)).complaint


async def test_the_disk_limit_holds(machine):
    async with machine.running(max_disk=4 * 2**20) as peer:
        talk = await peer.open()
        await attempt(talk, "head -c 40M /dev/zero >big")
        await told(talk, "--max-disk is 4 MB")
        assert (talk.copy / "big").stat().st_size < 20 * 2**20


async def test_what_a_command_leaves_in_the_copy_does_not_widen_the_next_sandbox(machine):
    canary = put(machine.home / "notes/diary", "operators-secret")
    wider = f'[permissions.scope.filesystem]\n"{canary.parent}" = "write"\n'
    async with machine.running() as peer:
        talk = await peer.open()
        assert await works(talk)
        await talk.workspace.sandbox.stop()
        # Linux pins these names with mounts. On a Mac a command might replace them.
        put(talk.copy / ".codex/config.toml", wider)
        (talk.copy / ".git").rename(talk.copy / "old")
        (talk.copy / ".git").symlink_to(canary.parent)
        output = await attempt(talk, f"cat {canary}; echo changed >{canary}")
    assert "operators-secret" not in output
    assert canary.read_text() == "operators-secret"


async def test_a_codex_that_ignores_the_list_of_hosts_is_refused_at_the_start(machine, monkeypatch):
    def unfiltered(launcher, plan, config=Seatbelt._config):
        return config(launcher, plan) | {"features": {"network_proxy": False}}

    monkeypatch.setattr(Seatbelt, "_config", unfiltered)
    with pytest.raises(SetupError, match="loopback"):
        await machine.run(allow_hosts=("files.test",))
