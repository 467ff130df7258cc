"""With `--remote`, tasks start from the remote's refs, and `/commit` adds to its branches."""

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace import Person, ci_files
from tests.runtime.workspace.desk import (
    LINES,
    Desk,
    branches,
    changes,
    commit,
    contents,
    desk,
    sh,
    subjects,
)
from tests.runtime.workspace.hosted import Hosted
from tests.support.machine import ADA, git, put, repository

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


async def test_any_branch_tag_or_pull_request_can_be_named(machine, hosted):
    machine.use(base="origin/main")
    feature = hosted.push("feature", "touch feature", start="main")
    sh(hosted.remote, "git tag -a v1 -m One feature; git update-ref refs/pull/1/head feature")
    sh(hosted.remote, "git update-ref refs/merge-requests/2/head feature")
    sh(hosted.operator, "git branch private")
    alice = await desk(machine)
    for word in ("feature", "origin/feature", "v1", "#1", "#2"):
        await alice.new(word)
        assert alice.sh("git rev-parse HEAD") == feature
    for word in ("private", "#3", "--all"):
        with pytest.raises(SetupError, match="origin has no such"):
            await alice.new(word)

    await alice.new("#1")
    await alice.turn("touch first")
    await alice.commit("Fix")
    assert hosted.tip("feature") == feature
    git(hosted.remote, "update-ref", "refs/pull/4/head", "codex/fix")
    bob = Desk(alice.codex, "bob")
    assert "goes on with the branch codex/fix" in await bob.new("#4", by=BOB)
    await bob.turn("touch second")
    await bob.commit("Second", by=BOB)
    assert subjects(hosted.remote, "feature..codex/fix") == ["Second", "Fix"]


async def test_no_commit_on_the_remote_is_overwritten_or_brought_back(machine, hosted):
    alice = await desk(machine, "touch first")
    await alice.commit("First", "fix")
    review = hosted.push("codex/fix", "touch review", "Review")
    git(hosted.remote, "update-ref", "refs/heads/codex/fix", "codex/fix^")
    await alice.turn("touch second; git add .; git commit -qm Second")
    hosted.before_the_next_push(f"git update-ref refs/heads/codex/fix {review}")
    assert "Pushed" in await alice.commit()
    assert subjects(hosted.remote, "main..codex/fix") == ["Second", "Review", "First"]

    hosted.push("codex/fix", "touch regretted")
    await alice.turn("touch third")
    hosted.before_the_next_push("git update-ref refs/heads/codex/fix codex/fix^")
    assert "Pushed" in await alice.commit("Third")
    assert subjects(hosted.remote, "main..codex/fix") == ["Third", "Second", "Review", "First"]

    old = hosted.tip("codex/fix")
    hosted.push("main", "touch rewritten", options="--amend")
    with pytest.raises(SetupError, match="codex/fix has been deleted, merged or rewritten"):
        await alice.workspace.commit(None, "Again", ADA, only_to="codex/fix")
    assert "new branch" in await alice.commit("Again")
    assert hosted.tip("codex/fix") == old
    assert len(changes(hosted.remote, "codex/again")) == 4


async def test_a_branch_that_is_gone_or_is_a_strangers_costs_no_work(machine, hosted):
    alice = await desk(machine, "touch first")
    await alice.commit("Fix")
    sh(hosted.remote, "git branch -D codex/fix; git branch -m main trunk")
    sh(
        hosted.operator,
        "git switch -q codex/fix; git commit -q --allow-empty -m Mine; git switch -",
    )
    mine = git(hosted.operator, "rev-parse", "codex/fix")
    reply = await alice.commit()
    assert "builds on trunk" in reply
    assert "own repository has not moved. Pushed" in reply
    assert git(hosted.operator, "rev-parse", "codex/fix") == mine

    by_another_peer = "--author='Codex <codex@cotal.invalid>' --date=2020-01-01T00:00"
    theirs = hosted.push("codex/fix", "touch other", options=by_another_peer, start="trunk")
    await alice.commit("Fix")
    assert hosted.tip("codex/fix") == theirs
    assert git(hosted.remote, "diff", "--name-only", "trunk", "codex/fix-2") == "first"


async def test_a_change_to_ci_is_pushed_only_if_the_remote_had_it_or_it_is_allowed(machine, hosted):
    workflow = ".github/workflows/ci.yml"
    hosted.push("main", f"mkdir -p .github/workflows; cp app.py {workflow}")
    alice = await desk(machine, f"echo mine >> {workflow}; touch first")
    assert f"Not pushed. It changes {workflow}" in await alice.commit("Fix")
    assert (branches(hosted.remote), branches(hosted.operator)) == ([], ["codex/fix"])
    await alice.turn(f"git checkout -q HEAD^ -- {workflow}")
    assert "Pushed" in await alice.commit("Undo")
    assert git(hosted.remote, "log", "--format=", "--name-only", "main..codex/fix") == "first"

    hosted.push("main", f"sed -i 1d {workflow}")
    hosted.push("codex/fix", f"echo reviewer >> {workflow}")
    await alice.sync()
    assert "Pushed" in await alice.commit()

    hosted.push("fork", f"echo stranger >> {workflow}", start="main")
    sh(hosted.remote, "git update-ref refs/pull/1/head fork; git branch -D fork")
    await alice.new("#1")
    await alice.turn("touch harmless")
    assert "Not pushed" in await alice.commit("Fork")
    assert "Pushed" in await Desk(machine.prepare(allow_ci_changes=True)).commit()


async def test_every_way_to_change_ci_is_seen(machine):
    files = {".github/workflows/a.yml": LINES, "ci/real.yml": "", "app.py": ""}
    repo = repository(machine.workspace, files)
    sh(repo, "ln -s ci/real.yml .gitlab-ci.yml; git add .; git commit -m Link; git branch old")
    sh(repo, "echo newer >> .github/workflows/a.yml; git commit -am Newer")
    seen = {
        "git mv .github/workflows/a.yml a.yml": ".github/workflows/a.yml",
        "mkdir -p .Gitea/WORKFLOWS; touch .Gitea/WORKFLOWS/b": ".Gitea/WORKFLOWS/b",
        "ln -s ci .forgejo": ".forgejo",
        "echo x > ci/real.yml": "ci/real.yml",
        "touch ci/Jenkinsfile": "ci/Jenkinsfile",
        "git reset --hard old; git merge -sours --no-ff main; touch b": ".github/workflows/a.yml",
        "touch .github/CODEOWNERS ci/notes.yml": None,
    }
    ours = Git.find(outside=repo).using(GIT_DIR=repo / ".git")
    for script, path in seen.items():
        sh(repo, f"git checkout -q --detach main; {script}; git add -A; git commit -m Change")
        tip, main = git(repo, "rev-parse", "HEAD", "main").split()
        assert await ci_files.changed_by(tip, [main], ours) == ([path] if path else []), script


async def test_the_model_hears_once_of_lock_files_that_are_not_the_operators(machine, hosted):
    put(hosted.operator / "node_modules/left-pad/index.js", "")
    alice = Desk(machine.prepare())
    assert await alice.workspace.begin_turn() == ""
    hosted.push("main", "echo 2 > package-lock.json")
    assert '"package-lock.json"' in await alice.turn()
    assert await alice.turn() == ""


async def test_submodules_and_large_files_come_as_committed_and_new_ones_are_pushed(
    machine, hosted
):
    library = repository(machine.folder / "library", {"lib.py": "committed\n", "gone.py": ""})
    sh(
        hosted.operator,
        f"git -c protocol.file.allow=always submodule add {library} lib; git lfs install --local; "
        "git lfs track '*.bin'; echo committed > a.bin; git add .; git commit -m More; "
        "git push origin main; rm lib/gone.py; echo walrus | tee a.bin c.bin lib/lib.py lib/new",
    )
    alice = await desk(machine, "echo large > b.bin")
    assert alice.sh("cat a.bin lib/*.py; ls *.bin lib/*").split() == [
        *("committed", "committed", "a.bin", "b.bin", "lib/gone.py", "lib/lib.py")
    ]
    assert "Pushed" in await alice.commit()
    assert changes(hosted.remote, "codex/work") == ["A\tb.bin"]
    assert b"large\n" in contents(hosted.remote / "lfs").values()


async def test_a_shallow_clone_and_a_fork_to_push_to_will_do(machine, hosted):
    hosted.push("main", "touch newer")
    fork = machine.folder / "fork.git"
    sh(machine.folder, f"git clone -q --bare remote.git fork.git; rm -rf {hosted.operator}")
    sh(machine.folder, f"git clone -q --depth 1 file://{hosted.remote} {hosted.operator}")
    git(hosted.operator, "config", "remote.origin.pushurl", fork)
    hosted.push("main", "touch newest")
    alice = await desk(machine, "touch first")
    await alice.commit("First", "fix")
    await alice.turn("touch second")
    assert "Pushed" in await alice.commit("Second")
    assert subjects(fork, "codex/fix")[:3] == ["Second", "First", "Colleague"]
    assert branches(hosted.remote) == []
    git(hosted.operator, "fsck")
