"""Opening and resuming threads: their folder, permissions and instructions."""

import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from connector_codex.app_server import RolloutGone
from connector_codex.errors import SetupError
from connector_codex.runtime.config.profile import merge
from connector_codex.settings import WorkspaceMode
from tests.support.machine import Minder, put
from tests.support.waiting import eventually


async def earlier_thread(machine, **changes):
    async with machine.running(**changes) as peer:
        talk = await peer.open()
        await talk.chat("Remember the heron.")
    return talk


async def test_a_thread_keeps_its_history_and_folder_unless_a_workspace_is_named(machine):
    saved = await earlier_thread(machine)
    elsewhere = put(machine.home / "elsewhere/file").parent
    for given, folder in ((False, machine.workspace), (True, elsewhere)):
        async with machine.running(workspace=elsewhere, workspace_given=given) as peer:
            talk = await peer.open(resume=saved)
            output = await talk.run('echo "<$PWD>"')
        assert talk.thread.id == saved.thread.id
        assert f"<{folder}>" in output
        assert "heron" in peer.model.requests[-1].everything


async def test_tightened_flags_reach_an_old_thread(machine):
    secret = put(machine.home / "docs/secret", "CANARY")
    machine.export(TOKEN="CANARY")
    saved = await earlier_thread(machine, network=True, allow_read=(secret.parent,), env=("TOKEN",))
    async with machine.running(workspace_mode=WorkspaceMode.READ_ONLY) as peer:
        talk = await peer.open(resume=saved)
        output = await talk.run(f"cat {secret}; touch new; env; readlink /proc/self/ns/net")
    assert "CANARY" not in output
    assert "Read-only file system" in output
    assert "net:[" in output
    assert str(Path("/proc/self/ns/net").readlink()) not in output


async def test_a_thread_follows_a_change_of_model_but_ends_with_a_change_of_provider(machine):
    saved = await earlier_thread(machine, model="retired", effort="low")
    config = machine.profile / "config.toml"
    config.write_text(config.read_text().replace(f'model = "{machine.model.name}"', ""))
    async with machine.running(effort="high") as peer:
        request = await (await peer.open(resume=saved)).chat()
        assert request.model in await peer.server.models()
        assert request.body["reasoning"]["effort"] == "high"
    async with machine.running(stand_in_url=machine.model.url) as peer:
        with pytest.raises(RolloutGone):
            await peer.open(resume=saved)


@pytest.mark.parametrize(
    ("meddling", "drift"),
    [
        ({"approvalPolicy": "never"}, "approval policy"),
        ({"environments": []}, "environment"),
    ],
)
async def test_a_thread_that_comes_back_with_other_settings_is_not_used(machine, meddling, drift):
    async with machine.running() as peer:
        start = peer.server.start_thread
        peer.server.start_thread = lambda settings, tools: start(merge(settings, meddling), tools)
        with pytest.raises(SetupError, match=f"another {drift}.*Nothing was run"):
            await peer.open()


async def test_a_resume_that_returns_another_thread_is_not_used(machine):
    saved = await earlier_thread(machine)
    async with machine.running() as peer:
        peer.server.resume_thread = lambda _, settings: peer.server.start_thread(settings, ())
        with pytest.raises(SetupError, match="another thread than"):
            await peer.open(resume=saved)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_text("")], ids=["gone", "empty"]
)
async def test_a_thread_whose_rollout_is_lost_says_so(machine, damage):
    saved = await earlier_thread(machine)
    damage(next(machine.state.rglob("rollout-*")))
    async with machine.running() as peer:
        with pytest.raises(RolloutGone):
            await peer.open(resume=saved)
        with pytest.raises(RolloutGone):
            await peer.server.recent_turns(saved.thread.id)


async def test_a_saved_folder_that_is_gone_or_unsafe_is_refused(machine):
    (machine.folder / "swapped").symlink_to(put(machine.home / ".ssh/key").parent)
    inner = put(machine.home / "out/inner/file").parent
    async with machine.running(allow_write=(inner.parent,)) as peer:
        for folder in (machine.home / "gone", machine.home, machine.folder / "swapped", inner):
            with pytest.raises(SetupError, match=r"This conversation's folder .* Send /new"):
                peer.codex.workspace("alice", folder, Minder())


async def test_discarding_a_scope_removes_its_scratch_and_follows_no_link(machine):
    kept = put(machine.home / "kept/file", "kept", 0o400)
    kept.parent.chmod(0o500)
    async with machine.running() as peer:
        talk = await peer.open("alice")
        await talk.run(f"cd; ln -s {kept.parent} link; mkdir -p a/b; touch a/b/c; chmod 0 a/b a")
        await talk.workspace.close()
        assert [*machine.state.rglob("link")]
        await peer.codex.workspaces.clear_scratch("alice")
        await peer.codex.workspaces.clear_scratch("never-seen")
    assert not [*machine.state.rglob("link"), *machine.state.rglob("a")]
    assert kept.read_text() == "kept"
    assert kept.parent.stat().st_mode & 0o777 == 0o500


async def test_codex_gives_back_the_descriptors_of_threads_that_we_let_go(machine):
    async with machine.running() as peer:
        process = psutil.Process(peer.server.pid)

        def rollouts_open():
            return sum("rollout-" in file.path for file in process.open_files())

        talks = [await peer.open(f"scope-{number}") for number in range(3)]
        for talk in talks:
            await talk.chat("Remember the heron.")
        assert rollouts_open() == 3
        for talk in talks:
            await peer.server.unsubscribe(talk.thread.id)
        await eventually(lambda: rollouts_open() == 0)
        again = await peer.open("scope-0", resume=talks[0])
        assert "heron" in (await again.chat()).everything


async def test_codexs_own_log_does_not_grow_from_launch_to_launch(machine):
    old = put(machine.state / "codex/logs_1.sqlite", "traces")
    await machine.run()
    assert not old.exists()


async def test_codexs_own_log_takes_warnings_and_no_traces(machine):
    await machine.run()
    (log,) = machine.state.glob("codex/logs_*.sqlite")
    insert = "INSERT INTO logs (ts, ts_nanos, level, target) VALUES (0, 0, ?, 'test')"
    with closing(sqlite3.connect(log)) as rows:
        assert [rows.execute(insert, [level]).rowcount for level in ("TRACE", "WARN")] == [0, 1]
