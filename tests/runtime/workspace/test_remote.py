"""With `--remote`, tasks start from the remote's refs, and `/commit` adds to its branches."""

import pytest

from connector_codex.runtime.workspace import Person
from tests.runtime.workspace.desk import (
    Desk,
    changes,
    commit,
    contents,
    desk,
    subjects,
)
from tests.runtime.workspace.hosted import Hosted
from tests.support.machine import ADA, git

BOB = Person("bob", "local.bob")


@pytest.fixture
def hosted(machine):
    return Hosted(machine)


async def test_a_task_starts_from_the_remote_and_its_commits_go_there(machine, hosted):
    hosted.push("main", "touch newer", "Newer")
    hosted.hook("post-receive", "echo See https://x.example/a or https://x.example/pull/new/fix.")
    commit(hosted.operator, {"unpushed": "walrus\n"})
    (hosted.operator / "app.py").write_text("walrus\n")
    before = contents(hosted.operator)
    alice = await desk(machine, "test -f newer; touch first")
    assert "walrus" not in alice.sh("cat *; git cat-file --batch-all-objects --batch")
    assert "up to date with main" in await alice.sync()
    assert contents(hosted.operator) == before

    update = (await alice.workspace.commit(None, "Fix", ADA)).published
    assert (update.commit, update.target) == (hosted.tip("codex/fix"), "main")
    assert (update.subjects, update.requested_by) == (["Fix"], [str(ADA)])
    assert subjects(hosted.remote, "codex/fix") == ["Fix", "Newer", "Begin"]
    assert git(hosted.operator, "rev-parse", "codex/fix") == update.commit
    git(hosted.operator, "fsck")
    assert (await alice.commit()).endswith(
        "origin has it. The remote's link: https://x.example/pull/new/fix"
    )

    hosted.push("codex/fix", "touch review", "Review")
    hosted.push("main", "touch newest")
    await alice.turn("test -f review; touch second")
    await alice.sync()
    pushed = hosted.tip("codex/fix")
    assert "Pushed to origin." in await alice.commit("Second")
    git(hosted.remote, "merge-base", "--is-ancestor", pushed, "codex/fix")
    assert changes(hosted.remote, "codex/fix") == ["A\tfirst", "A\treview", "A\tsecond"]


async def test_two_scopes_share_a_branch_until_it_is_merged(machine, hosted):
    alice = await desk(machine, "echo one > first")
    await alice.commit("Fix")
    review = Desk(alice.codex, "review")
    await review.workspace.join_branch("codex/fix", "main", BOB)
    await review.turn("echo two > first")
    await review.workspace.join_branch("codex/fix", "main", BOB)
    await review.commit("Answer", by=BOB)
    await alice.turn("grep two first")
    head = hosted.tip("codex/fix")

    hosted.squash("codex/fix", then="echo reworded > first")
    await alice.turn("touch late")
    await alice.commit("Late")
    for each in (alice, review):
        assert await each.workspace.note_merged("codex/fix", 1, head)
    await review.turn("grep reworded first")
    assert (await review.workspace.status()).branch is None
    await alice.commit("More")
    assert subjects(hosted.remote, "main..codex/more") == ["Late"]
    assert changes(hosted.remote, "codex/more") == ["A\tlate"]
