"""Isolated checkouts, `/commit`, and `/diff` in every mode."""

import shutil

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.git import MAX_DIFF_BYTES
from connector_codex.settings import WorkspaceMode
from tests.support.machine import git, program, put, repository
from tests.support.waiting import eventually

ISOLATED = {"workspace_mode": WorkspaceMode.ISOLATED}


def snapshot(folder):
    """Every file but git's objects and our branches."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not {"objects", "codex"} & set(path.parts)}


async def commit(peer, scope, message=""):
    return await peer.codex.commit(peer.server, scope, message)


async def diff(peer, scope="alice"):
    return await peer.codex.diff(peer.server, scope, None)


async def test_each_scope_works_apart_and_commits_only_to_its_own_branch(machine):
    files = {"app.py": "one\n", "old.py": "", ".env": "A=1\n", ".cotal/agents/a.md": "persona"}
    repo = repository(machine.workspace, files)
    put(repo / "draft", "CANARY")
    put(repo / "AGENTS.md", "Use tabs.")
    program(repo / ".git/hooks/reference-transaction", f"touch {repo}/hook-ran")
    before = snapshot(repo)
    message = "-F $(touch x) `y` 'z'\n\nBody."
    async with machine.running(**ISOLATED) as peer:
        alice = await peer.open("alice")
        await alice.run("echo CANARY > app.py; echo new > 'a b.py'; unlink old.py")
        report = await commit(peer, "alice", message)
        assert await commit(peer, "alice") == "Nothing to commit."
        bob = await peer.open("bob")
        output = await bob.run(
            f"cat app.py {alice.thread.cwd}/app.py {repo}/draft; "
            f"git cat-file --batch-all-objects --batch | grep -a CANAR; git -C {repo} log -p --all"
        )

    assert "one\n" in output
    assert "CANARY" not in output
    assert "Use tabs." in bob.thread.instructions
    assert snapshot(repo) == before
    assert git(repo, "branch", "--format=%(refname:short)").split() == ["codex/alice", "main"]
    changes = git(repo, "diff", "--name-status", "main", "codex/alice")
    assert changes.splitlines() == ["A\ta b.py", "M\tapp.py", "D\told.py"]
    assert git(repo, "log", "-1", "--format=%B", "codex/alice") == message
    short = git(repo, "rev-parse", "--short", "codex/alice")
    assert report.startswith(f"Committed {short} to the branch codex/alice: 3 files changed")


async def test_nothing_that_a_scope_plants_in_git_is_ever_run(machine):
    repo, ran = repository(machine.workspace), machine.folder / "ran"
    plant = f"touch {ran} ../.git/ran"
    async with machine.running(**ISOLATED) as peer:
        talk = await peer.open()
        await talk.run(
            "git init -q nested; cd nested; touch f; git add f; "
            "git -c user.name=a -c user.email=a@b commit -qm x; "
            f"git config core.fsmonitor '{plant}'; cd ..; echo two > app.py"
        )
        # As if the operator had approved commands that wrote there.
        git(talk.thread.cwd, "update-index", "--add", "nested")
        git(talk.thread.cwd, "config", "core.fsmonitor", f"touch {ran}; false")
        await talk.chat()
        assert "+two" in await diff(peer)
        await commit(peer, "alice")
    assert not ran.exists()
    assert not (talk.thread.cwd / ".git/ran").exists()
    assert git(repo, "show", "codex/alice:app.py") == "two"


async def test_a_commit_takes_files_that_changed_kind_and_leaves_hidden_ones_alone(machine):
    (machine.workspace / ".env").symlink_to("dev.conf")
    repo = repository(machine.workspace, {"file": "", "folder/inner": "", "dev.conf": "A=1"})
    async with machine.running(**ISOLATED) as peer:
        talk = await peer.open()
        await talk.run("unlink file; mv folder file; ln -s file folder")
        (await talk.ask()).runs("touch ~/started; sleep 60")
        await eventually((machine.state / "scratch/alice/started").exists)
        await commit(peer, "alice")
    files = git(repo, "ls-tree", "-r", "--name-only", "codex/alice").split()
    assert files == [".env", "dev.conf", "file/inner", "folder"]
    assert git(repo, "show", "codex/alice:dev.conf") == "A=1"


async def test_uncommitted_work_outlives_a_new_thread_pruning_and_a_change_of_workspace(machine):
    repository(machine.workspace)
    other = repository(machine.home / "other", {"other.py": ""})
    async with machine.running(**ISOLATED) as peer:
        await (await peer.open()).run("echo precious > work")
        peer.codex.discard("alice")
    async with machine.running(workspace=other, **ISOLATED) as peer:
        assert "precious" in await (await peer.open()).run("cat work")
        await commit(peer, "alice")
    assert git(machine.workspace, "show", "codex/alice:work") == "precious"
    async with machine.running(workspace=other, workspace_given=True, **ISOLATED) as peer:
        assert ((await peer.open()).thread.cwd / "other.py").exists()
    assert [path.read_text() for path in machine.state.glob("checkouts/*/work/work")] == [
        "precious\n"
    ]


async def test_a_branch_that_the_operator_moved_or_checked_out_is_left_alone(machine):
    repo = repository(machine.workspace)
    async with machine.running(**ISOLATED) as peer:
        folder = (await peer.open()).thread.cwd
        put(folder / "first")
        await commit(peer, "alice")
        put(folder / "second")
        git(repo, "switch", "codex/alice")
        with pytest.raises(SetupError, match="committed, but codex/alice cannot take it"):
            await commit(peer, "alice")
        git(repo, "commit", "--allow-empty", "-m", "Mine")
        git(repo, "switch", "main")
        with pytest.raises(SetupError, match="rename that branch"):
            await commit(peer, "alice")
        assert git(repo, "log", "-1", "--format=%s", "codex/alice") == "Mine"
        git(repo, "branch", "--move", "codex/alice", "mine")
        await commit(peer, "alice")
    assert git(repo, "ls-tree", "--name-only", "codex/alice").split() == [
        "app.py",
        "first",
        "second",
    ]


async def test_a_checkout_that_the_operator_deleted_starts_again_from_its_branch(machine):
    repository(machine.workspace)
    git(machine.workspace, "switch", "--detach")
    async with machine.running(**ISOLATED) as peer:
        put((await peer.open()).thread.cwd / "first")
        await commit(peer, "alice")
        shutil.rmtree(machine.state / "checkouts/alice")
        assert await diff(peer) == "No uncommitted changes."
        assert ((await peer.open()).thread.cwd / "first").exists()


async def test_a_thread_leaves_its_checkout_when_the_mode_changes(machine):
    repository(machine.workspace)
    async with machine.running(**ISOLATED) as peer:
        talk = await peer.open()
        await talk.chat()
    async with machine.running() as peer:
        assert (await peer.open(resume=talk.thread)).thread.cwd == machine.workspace
        with pytest.raises(SetupError, match="--workspace-mode isolated"):
            await commit(peer, "alice")


async def test_a_repository_with_no_commit_is_reported_and_leaves_no_half_checkout(machine):
    git(machine.workspace, "init")
    async with machine.running(**ISOLATED) as peer:
        with pytest.raises(SetupError, match="repository with a commit"):
            await peer.open()
    assert not list((machine.state / "checkouts").iterdir())


@pytest.mark.parametrize("mode", WorkspaceMode)
async def test_diff_shows_changed_and_new_files_but_no_secrets(machine, mode):
    repository(machine.workspace, {"app.py": "one\n", ".env": "CANARY\n", ".gitignore": "built\n"})
    async with machine.running(workspace_mode=mode) as peer:
        folder = (await peer.open()).thread.cwd
        assert await diff(peer) == "No uncommitted changes."
        for name in (".env", ".env.local", ".cotal/seed", "built"):
            put(folder / name, "CANARY 2\n")
        (folder / "link").symlink_to(put(machine.home / "secret", "CANARY"))
        put(folder / "app.py", "two\n")
        put(folder / "new.md", "```\n")
        shown = await diff(peer)
        put(folder / "large", "line\n" * MAX_DIFF_BYTES)
        cut = await diff(peer)
    assert shown.startswith("````diff\n")
    assert "-one\n+two\n" in shown
    assert "+++ b/new.md" in shown
    assert "CANARY" not in shown
    assert len(cut) < MAX_DIFF_BYTES + 100
    assert cut.endswith("there is more.")


async def test_diff_outside_a_repository_says_so(machine):
    async with machine.running() as peer:
        with pytest.raises(SetupError, match="not in a git repository"):
            await diff(peer)


async def test_the_locks_of_a_commit_that_was_cut_do_not_stop_the_next(machine):
    repo = repository(machine.workspace)
    async with machine.running(**ISOLATED) as peer:
        folder = (await peer.open()).thread.cwd
        for name in ("index", "HEAD", "refs/heads/main", "refs/delivered"):
            put(folder / f".git/{name}.lock")
        put(folder / "uv.lock", "kept")
        await commit(peer, "alice")
    assert git(repo, "show", "codex/alice:uv.lock") == "kept"


async def test_a_commit_is_delivered_after_its_branch_was_squashed_and_collected(machine):
    repo = repository(machine.workspace)
    async with machine.running(**ISOLATED) as peer:
        folder = (await peer.open()).thread.cwd
        put(folder / "first")
        await commit(peer, "alice")
        git(repo, "merge", "--squash", "codex/alice")
        git(repo, "commit", "-m", "Squashed")
        git(repo, "branch", "-D", "codex/alice")
        git(repo, "gc", "--prune=now")
        put(folder / "second", "more")
        await commit(peer, "alice")
    assert git(repo, "show", "codex/alice:second") == "more"
