"""Work that outlives an upgrade, or a change of settings."""

import shutil
import stat

from connector_codex.settings import WorkspaceMode
from tests.runtime.workspace.desk import Desk, branches, changes, commit, desk, sh, subjects
from tests.support.machine import git, names_in, put, repository

AS_CODEX = "git -c author.name=Codex commit -q --author='Codex <codex@cotal.invalid>'"


def released_checkout(machine):
    """As release 0.1.0 left one that had made one commit."""
    repo, root = repository(machine.workspace), machine.state / "checkouts/alice"
    root.mkdir(parents=True)
    (root / "repository").symlink_to(repo)
    sh(root, f"git clone -q --no-local --single-branch --no-tags --template= {repo} work")
    work = root / "work"
    sh(work, f"echo a > a; git add a; {AS_CODEX} -m Earlier; git update-ref refs/delivered HEAD")
    git(repo, "fetch", work, "HEAD:refs/heads/codex/alice")
    put(work / "AGENTS.md", mode=0o644 | stat.S_ISVTX)
    (work / ".codex").mkdir(mode=0o755 | stat.S_ISVTX)
    return work


async def test_a_released_checkout_keeps_its_work_and_goes_on_with_its_branch(machine):
    put(released_checkout(machine) / "b", "uncommitted\n")
    repo = machine.workspace
    commit(repo, {"app.py": "two\n"})
    async with machine.running() as peer:
        talk = await peer.open()
        assert "a\nuncommitted\n" in await talk.run("cat a b")
        assert "has not followed" in talk.note
        assert names_in(talk.copy) == [".git", "a", "app.py", "b"]
        await talk.commit("Later")
    assert subjects(repo, "main..codex/alice") == ["Later", "Earlier"]
    assert changes(repo, "codex/alice") == ["A\ta", "A\tb"]
    assert not (machine.state / "checkouts").exists()


async def test_a_released_branch_whose_checkout_is_gone_is_gone_on_with(machine):
    shutil.rmtree(released_checkout(machine).parent)
    alice = await desk(machine, "cat a > b")
    await alice.commit("Later")
    assert subjects(machine.workspace, "main..codex/alice") == ["Later", "Earlier"]


async def test_the_operators_branch_that_has_a_scopes_name_is_not_taken_for_its_own(machine):
    repo = repository(machine.workspace)
    sh(repo, "git switch -qc codex/alice; touch b; git add b; git commit -qm B; git switch main")
    alice = await desk(machine, "touch a")
    assert not (alice.copy / "b").exists()
    await alice.commit()
    assert branches(repo) == ["codex/alice", "codex/work"]


async def test_uncommitted_work_outlives_pruning_and_a_change_of_mode_or_workspace(machine):
    repository(machine.workspace)
    other = repository(machine.home / "other", {"other.py": ""})
    alice = await desk(machine, "echo precious > work")
    await alice.codex.workspaces.clear_scratch("alice")
    alice = await desk(machine, workspace=other, workspace_mode=WorkspaceMode.ISOLATED)
    await alice.commit()
    assert git(machine.workspace, "show", "codex/work:work") == "precious"
    alice.sh("echo more >> work")
    alice = Desk(machine.prepare(workspace=other, workspace_given=True))
    await alice.turn()
    assert names_in(alice.copy) == [".git", "other.py"]
    assert [p.read_text() for p in machine.state.glob("copies/*/work")] == ["precious\nmore\n"]
