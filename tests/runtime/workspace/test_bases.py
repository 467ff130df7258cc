"""What a task builds on, and which of the operator's refs a sender may name or read."""

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace import Person
from tests.runtime.workspace.desk import Desk, changes, commit, desk, sh, subjects
from tests.support.machine import git, repository

BOB = Person("bob", "local.bob")


@pytest.fixture
def repo(machine):
    repo = repository(machine.workspace)
    sh(repo, "git tag -a v1 -m One; git switch -c private/plan")
    commit(repo, {"plan": "walrus\n"}, "Plan")
    sh(repo, "git tag hidden; git switch -c release main")
    commit(repo, {"released": ""}, "Release")
    sh(repo, "git switch private/plan; git switch main")
    commit(repo, {"newer": ""})
    return repo


async def test_base_fixes_where_tasks_start_and_the_commands_name_it(machine, repo):
    (repo / "app.py").write_text("uncommitted on main\n")
    alice = await desk(machine, "touch mine", base="release")
    assert (await alice.workspace.status()).base == "release"
    assert "up to date with release" in await alice.sync()
    assert "builds on release" in await alice.commit(branch="mine")
    assert subjects(repo, "codex/mine") == ["Work", "Release", "Begin"]
    assert alice.read("app.py") == "one\n"


@pytest.mark.parametrize("work", ["touch mine", ""])
async def test_only_a_command_changes_the_base(machine, repo, work):
    alice = await desk(machine, work)
    git(repo, "switch", "release")
    await alice.turn("touch mine")
    await alice.sync()
    status = await alice.workspace.status()
    assert (status.base, status.operators_branch) == ("main", "release")
    await alice.commit(branch="mine")
    assert subjects(repo, "codex/mine") == ["Work", "Move on", "Begin"]
    assert "those of release" in await alice.new()


async def test_a_sender_may_name_the_default_branch_and_its_history(machine, repo):
    alice = await desk(machine)
    for word in (
        "v1",
        "main~1",
        "HEAD^",
        git(repo, "rev-parse", "--short", "main~"),
        "refs/heads/main",
    ):
        await alice.new(word)
        assert alice.sh("git rev-parse HEAD") == git(repo, "rev-parse", f"{word}^{{commit}}")


async def test_another_ref_is_closed_however_it_is_spelled(machine, repo):
    sh(repo, "echo walrus > app.py; git stash; git update-ref refs/remotes/origin/plan hidden")
    sh(repo, "git update-ref ORIG_HEAD hidden")
    alice, tip = await desk(machine), git(repo, "rev-parse", "hidden")
    spellings = (
        *("private/plan", "heads/private/plan", "refs/heads/private/plan", "private/plan~1"),
        *("hidden", "hidden^0", "origin/plan", tip, tip[:7], f"v1-1-g{tip[:7]}", "ORIG_HEAD"),
        *("@{-1}", "HEAD@{2}", ":/Plan", "stash", "stash^", "main..hidden", "--all", "typo"),
    )
    for word in spellings:
        with pytest.raises(SetupError, match="not a branch, tag or commit that you may"):
            await alice.new(word)
    assert "walrus" not in alice.sh("git cat-file --batch-all-objects --batch")
    assert alice.sh("git for-each-ref --format='%(refname:short)'").split() == ["main", "v1"]


async def test_allow_ref_opens_a_ref_however_it_is_spelled_and_no_other(machine, repo):
    alice, tip = await desk(machine, allow_refs=("private/*",)), git(repo, "rev-parse", "hidden")
    assert alice.sh("git show private/plan:plan") == "walrus"
    for word in ("private/plan", "refs/heads/private/plan", "hidden", tip[:9]):
        await alice.new(word)
        assert alice.sh("git rev-parse HEAD") == tip
    with pytest.raises(SetupError, match="--allow-ref"):
        await alice.new("release")


async def test_a_task_on_a_ref_that_is_no_longer_allowed_gets_no_more_of_it(machine, repo):
    alice = await desk(machine, allow_refs=("release",))
    await alice.new("release")
    await alice.turn("touch mine")
    sh(repo, "git switch release; touch later; git add later; git commit -m Later; git switch main")
    alice = await desk(machine)
    with pytest.raises(SetupError, match="no longer has or allows"):
        await alice.commit()
    assert "now on main" in await alice.sync()
    assert "Later" not in alice.sh("git log --all")
    await alice.commit(branch="mine")
    assert changes(repo, "codex/mine") == ["A\tmine"]


async def test_ones_own_branch_goes_on_and_anothers_is_closed(machine, repo):
    alice = await desk(machine, "touch first")
    await alice.commit("First", "mine")
    await alice.new()
    with pytest.raises(SetupError, match="that you may start from"):
        await Desk(alice.codex, "bob").new("codex/mine", by=BOB)

    elsewhere = Desk(alice.codex, "alice-again")
    assert "goes on with the branch codex/mine" in await elsewhere.new("codex/mine")
    await elsewhere.turn("test -f first; touch second")
    await elsewhere.commit("Second")
    assert subjects(repo, "main..codex/mine") == ["Second", "First"]


async def test_work_stays_until_it_is_discarded_and_its_branch_stays_after(machine, repo):
    commit(repo, {".gitignore": "out\n"})
    alice = await desk(machine, "touch first")
    await alice.commit(branch="mine")
    await alice.turn("echo a > app.py; git stash -q; touch second out")
    assert "/discard" in await alice.new()
    with pytest.raises(SetupError, match="/discard"):
        await alice.new("v1")

    assert await alice.discard() == (
        "Discarded the changes to 1 file (second); the stash; what git ignores (out). "
        "The branch codex/mine stays. The next message starts a new task."
    )
    await alice.turn()
    assert await alice.diff() == "No changes."
    assert changes(repo, "codex/mine") == ["A\tfirst"]
