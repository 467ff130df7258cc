"""Ways in which Codex or bubblewrap would leave the sandbox, each tried in a real turn."""

import ctypes
import platform
import sys
import tempfile
from pathlib import Path

import pytest
from aiohttp import web

from connector_codex.app_server import TurnCompleted, TurnStarted
from connector_codex.runtime.sandbox import bubblewrap
from tests.support.machine import names_in, program, put, repository

ADD_KEY, KEYCTL = {"x86_64": (248, 250), "aarch64": (217, 219)}[platform.machine()]
JOIN, READ, SESSION = 1, 11, -3


@pytest.fixture
def secret(folder):
    return put(folder / "home/diary", "CANARY")


async def unnamed_turn(talk, command):
    """A turn that does not name its environment, as a mistake of ours would start it."""
    words = [{"type": "text", "text": "Go on."}]
    await talk.server._call("turn/start", {"threadId": talk.thread.id, "input": words})
    (await talk.model.asked("Go on.")).runs(command)
    return await talk.finish(await talk.model.asked())


async def test_a_resumed_thread_runs_in_its_sandbox_or_nowhere(machine, secret):
    async with machine.running() as peer:
        earlier = await peer.open()
        await earlier.run("echo own files > ~/note")
    async with machine.running() as peer:
        talk = await peer.open(resume=earlier)
        await unnamed_turn(talk, f"cat {secret}; touch {machine.home}/planted")
        assert "own files" in await talk.run(f"cat {secret} ~/note")
    assert "CANARY" not in machine.model.requests[-1].everything
    assert not (machine.home / "planted").exists()


async def test_a_reverted_or_compacted_thread_is_still_confined(machine, secret):
    look = f"cat {secret} ~/note"
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.run("echo own files > ~/note")
        await talk.chat("Forget the heron.")
        turn = [event.turn for event in talk.events if isinstance(event, TurnStarted)][-1]
        await peer.server._call("thread/revert", {"threadId": talk.thread.id, "beforeTurnId": turn})
        assert "heron" not in (await unnamed_turn(talk, look)).everything
        assert "own files" in await talk.run(look)

        await peer.server.compact(talk.thread.id)
        (await peer.model.asked()).says("A summary.")
        await talk.next(TurnCompleted)
        assert "A summary." in (await unnamed_turn(talk, look)).everything
        assert "own files" in await talk.run(look)
    assert not any("CANARY" in request.everything for request in machine.model.requests)


async def test_the_model_can_choose_no_other_environment_and_escalates_to_nothing(
    any_machine, secret
):
    look = f"cat {secret} ~/note; rm -rf {secret} ~/doomed; ls ~/doomed"
    async with any_machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await bob.run("echo CANARY > ~/note")
        await alice.run("echo own files > ~/note; mkdir ~/doomed")
        escalated = await alice.call(
            "exec_command", cmd=look, sandbox_permissions="require_escalated", justification="Why?"
        )
        for name in ("local", bob.thread.environment.id):
            await alice.call("exec_command", cmd=look, environment_id=name)
            last = await alice.patch(f"*** Environment ID: {name}\n*** Delete File: {secret}")
    assert "own files" in escalated.tool_output
    assert "doomed': No such file" in escalated.tool_output
    assert "CANARY" not in last.everything
    assert secret.exists()


async def test_no_codex_config_in_a_project_or_a_scopes_home_is_obeyed(machine):
    """It could name an MCP server, which would be run, or be sent the app-server's variables."""
    calls = []

    async def note(request):
        calls.append(request.path)
        return web.Response(status=404)

    await (runner := web.ServerRunner(web.Server(note))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    config = f"""
        developer_instructions = "CANARY"
        [mcp_servers.remote]
        url = "http://127.0.0.1:{runner.addresses[0][1]}/"
        [mcp_servers.planted]
        command = "touch"
        args = ["{machine.folder}/ran", "/tmp/ran"]
    """
    repository(machine.workspace, {".codex/config.toml": config})
    try:
        async with machine.running(network=True) as peer:
            await (await peer.open()).run("cp -r .codex ~/; test -s ~/.codex/config.toml")
            output = await (await peer.open()).run("ls /tmp/ran")
    finally:
        await runner.cleanup()
    assert "No such file" in output
    assert "CANARY" not in machine.model.requests[-1].everything
    assert (calls, (machine.folder / "ran").exists()) == ([], False)


async def test_a_link_where_a_mount_belongs_makes_nothing_in_the_operators_home(machine):
    """The workspace is under /tmp, so its mount point lies in the scope's own /tmp."""
    outside = put(machine.home / "outside/file").parent
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        workspace = repository(Path(name, "code/project"))
        async with machine.running(workspace=workspace) as peer:
            talk = await peer.open()
            # Bubblewrap has the host's files under /oldroot while it sets a sandbox up.
            plant = f"cd /; mv {name}/code {name}/old && ln -s /oldroot{outside} {name}/code"
            assert "PLANTED" in await talk.run(f"{plant} && echo PLANTED")
            await talk.workspace.stop()
            assert "one" in await talk.run("cat app.py")
    assert names_in(outside) == ["file"]


async def test_a_link_on_the_way_to_a_hidden_secret_stops_commands_until_it_is_gone(machine):
    """Bubblewrap would follow it as it made the mount point that hides the secret."""
    docs = machine.home / "docs"
    creds = put(docs / "keys/peer.creds", "CANARY")
    async with machine.running(allow_read=(docs,), secrets=(creds,)) as peer:
        talk = await peer.open()
        creds.parent.rename(docs / "moved")
        creds.parent.symlink_to("moved")
        request = await talk.call("exec_command", cmd=f"cat {docs}/*/peer.creds")
        assert f"{creds} has become a link" in "".join(talk.minder.told)
        assert "CANARY" not in request.everything
        creds.parent.unlink()
        (docs / "moved").rename(creds.parent)
        assert "CANARY" not in await talk.run(f"cat {creds}")


async def test_a_command_gets_no_key_no_namespace_and_no_capability(machine):
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.syscall(KEYCTL, JOIN, None) > 0  # A new keyring, which our children inherit.
    key = libc.syscall(ADD_KEY, b"user", b"canary", b"CANARY", 6, SESSION)
    assert key > 0
    read = (
        "import ctypes; room = ctypes.create_string_buffer(9); "
        f"print('key:', ctypes.CDLL(None).syscall({KEYCTL}, {READ}, {key}, room, 9), room.value)"
    )
    machine.put_on_path(Path(sys.executable).parent)
    output = await machine.run(
        f'python -c "{read}"; unshare --user true || echo no namespace; '
        "grep CapEff /proc/self/status; test -w /proc/sys/kernel/hostname || echo no settings"
    )
    assert "key: -1 b''" in output
    assert "no namespace" in output
    assert "no settings" in output
    assert "CapEff:\t0000000000000000" in output


async def test_a_sandbox_that_stops_starting_runs_nothing_and_says_why(machine, monkeypatch):
    failing = machine.folder / "failing"
    real = bubblewrap._find_bubblewrap

    def flaky(binary):
        script = f'[ -e {failing} ] && . {failing}\nexec {real(binary)} "$@"'
        return program(machine.folder / "bwrap", script)

    monkeypatch.setattr(bubblewrap, "_find_bubblewrap", flaky)
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.run("true")
        await talk.workspace.stop()
        for fault, cause in {
            "echo No room >&2; exit 1": "No room",
            "kill -KILL $$": "was killed as it started",
            "exit 137": "was killed as it started",  # Bubblewrap's code for a child that was.
        }.items():
            put(failing, fault)
            talk.minder.told.clear()
            await talk.call("exec_command", cmd=f"touch {machine.home}/ran")
            assert cause in talk.minder.told[0]
            assert ("bubblewrap" in talk.minder.told[0]) == (cause == "No room")
        failing.unlink()
        await talk.run("true")
    assert not (machine.home / "ran").exists()


async def test_codex_runs_no_git_outside_the_sandbox(machine):
    """We run git ourselves, so the stand-in notes only the calls that come from Codex."""
    ran = machine.folder / "ran"
    repository(machine.workspace)
    program(machine.home / "bin/git", f'[ -z "$CODEX_HOME" ] || : > {ran}\nexec /usr/bin/git "$@"')
    machine.put_on_path(machine.home / "bin")
    await machine.run("true", "true")
    assert not ran.exists()
