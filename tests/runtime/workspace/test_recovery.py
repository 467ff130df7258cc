"""The state folder's stores/ is deleted, with the peer running or stopped."""

import shutil

import pytest

from connector_codex.runtime.workspace.briefing import FOLLOWED
from tests.runtime.workspace.desk import Desk, branches, changes, commit, desk, sh, subjects
from tests.support.machine import put, repository


@pytest.fixture(params=["running", "stopped"])
def lose_the_store(machine, request):
    def lose(scope):
        shutil.rmtree(machine.state / "stores")
        return scope if request.param == "running" else Desk(machine.prepare())

    return lose


async def test_the_work_and_its_branch_go_on_without_the_operators(machine, lose_the_store):
    repo = repository(machine.workspace, {"app.py": "one\n", "gone": "old\n"})
    sh(repo, "echo unfinished > draft; rm gone")
    alice = await desk(machine, "echo a > a")
    await alice.commit("First")
    await alice.turn("echo b > b; git add b; git commit -qm Model; echo c > c")
    put(repo / "draft", "rewritten\n")
    alice = lose_the_store(alice)

    await alice.turn("echo d > d")
    assert alice.sh("cat a b c d draft") == "a\nb\nc\nd\nunfinished"
    assert "4 files changed" in await alice.diff(stat=True)
    await alice.commit("Second")
    assert branches(repo) == ["codex/first"]
    assert subjects(repo, "main..codex/first") == ["Second", "Model", "First"]
    assert changes(repo, "codex/first") == [f"A\t{name}" for name in "abcd"]
    commit(repo, {"app.py": "two\n"})
    await alice.sync()
    assert alice.sh("cat app.py draft") == "two\nrewritten"


async def test_a_file_that_both_changed_still_shows_only_the_tasks_change(machine, lose_the_store):
    repo = repository(machine.workspace)
    put(repo / "app.py", "unfinished\n")
    alice = await desk(machine, "echo more >> app.py")
    sh(repo, "git checkout -q app.py")
    assert "@@\n unfinished\n+more" in await lose_the_store(alice).diff()


@pytest.mark.parametrize("script", ["", "rm -rf .git"])
async def test_the_work_on_a_folder_with_no_git_can_be_applied(machine, lose_the_store, script):
    put(machine.workspace / "app.py", "one\n")
    alice = await desk(machine, f"echo two > app.py; echo a > a; {script}")
    assert await lose_the_store(alice).apply() == ["a", "app.py"]


async def test_a_copy_with_no_work_follows_the_project(machine, lose_the_store):
    repo = repository(machine.workspace)
    alice = lose_the_store(await desk(machine))
    commit(repo, {"app.py": "two\n"})
    assert await alice.turn() == FOLLOWED
    assert alice.sh("cat app.py; git status --short") == "two"


async def test_a_copy_that_went_too_is_made_again_from_its_branch(machine, lose_the_store):
    repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    shutil.rmtree(alice.copy)
    alice = lose_the_store(alice)
    await alice.turn()
    assert alice.sh("cat a app.py; git status --short") == "a\none"
