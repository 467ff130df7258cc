"""`/diff` and `/commit`: what counts as a scope's work, and which branch it goes to."""

import anyio
import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime import Person
from connector_codex.runtime.workspace import MAX_DIFF_BYTES
from connector_codex.runtime.workspace.repository import Repository
from connector_codex.settings import WorkspaceMode
from tests.runtime.workspace.desk import (
    LINES,
    Desk,
    branches,
    changes,
    commit,
    conflicts,
    contents,
    desk,
    edit,
    review,
    sh,
    subjects,
)
from tests.support.machine import git, put, repository
from tests.support.waiting import eventually


async def test_each_scope_works_apart_and_commits_only_to_its_own_branch(machine):
    repo = repository(machine.workspace, {"app.py": "one\n", "old.py": "old"})
    before = contents(repo, without=["objects", "codex"])
    message = "-F $(touch x) `y` 'z'\n\nBody."
    async with machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await alice.run("echo CANARY > app.py; echo new > 'a b.py'; rm old.py")
        report = await alice.commit(message)
        assert (await alice.commit()).startswith("Nothing new to commit")
        output = await bob.run(
            f"cat app.py {alice.copy}/*; git cat-file --batch-all-objects --batch"
        )
        assert await bob.commit() == "Nothing to commit."
    assert "one\n" in output
    assert "CANARY" not in output
    assert contents(repo, without=["objects", "codex"]) == before
    (branch,) = branches(repo)
    assert changes(repo, branch) == ["A\ta b.py", "M\tapp.py", "D\told.py"]
    assert git(repo, "log", "-1", "--format=%B", branch).startswith(message)
    short = git(repo, "rev-parse", "--short", branch)
    assert report.startswith(f"Committed {short} to the branch codex/f-touch-x-y-z: 3 files")


async def test_the_models_commits_come_home_in_codexs_name_and_credit_who_asked(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine)
    script = "echo a > a; git add a; git commit -qm 'Fix the login'; echo b > b"
    await alice.turn(script, [Person("bo", "local.bo")])
    await alice.commit("")
    assert subjects(repo, "main..codex/fix-the-login") == ["Work by Codex", "Fix the login"]
    assert git(repo, "log", "-1", "--format=%an %b", "codex/fix-the-login^").splitlines() == [
        *("Codex Requested-by: bo (local.bo)", "Requested-by: ada (local.ada)")
    ]
    assert alice.sh("git status --short") == ""
    assert await alice.status() == "committed to codex/fix-the-login"


@pytest.mark.parametrize("between", ["sync", "restart"])
async def test_a_turn_is_not_credited_with_the_work_of_earlier_ones(machine, between):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    commit(repo, {"b": ""})
    if between == "sync":
        await alice.sync()
    else:
        await alice.workspace.close()
        alice = Desk(alice.codex)
    await alice.turn("touch app.py", [Person("bo", "local.bo")])
    assert alice.workspace.written([]) == []
    await alice.commit()
    assert "local.bo" not in git(repo, "log", "codex/work")


async def test_diff_shows_all_the_work_or_a_summary_or_one_path(machine):
    repository(machine.workspace, {"app.py": "one\n", ".gitignore": "built\n"})
    alice = await desk(machine, "echo two > app.py")
    await alice.commit()
    put(alice.copy / "docs/new.md", "```\n")
    put(alice.copy / "built", "CANARY")
    (alice.copy / "link").symlink_to(put(machine.home / "secret", "CANARY"))
    shown = await alice.diff()
    assert shown.startswith("````diff\n")
    assert "-one\n+two\n" in shown
    assert "+++ b/docs/new.md" in shown
    assert "CANARY" not in shown
    assert "3 files changed" in await alice.diff(stat=True)
    assert "1 file changed" in await alice.diff(stat=True, path="docs")
    with pytest.raises(SetupError, match="outside the project"):
        await alice.diff(path="../secret")
    put(alice.copy / "large", "line\n" * MAX_DIFF_BYTES)
    cut = await alice.diff()
    assert len(cut) < MAX_DIFF_BYTES + 200
    assert cut.endswith("/get --patch for all of it.")


async def test_a_read_only_scope_sees_the_operators_changes_and_cannot_commit(machine):
    repo = repository(machine.workspace, {"app.py": "one\n", ".env": "A=1\n", ".cotal/a": "CANARY"})
    sh(repo, "echo two > app.py; echo CANARY > .env")
    alice = await desk(machine, workspace_mode=WorkspaceMode.READ_ONLY)
    shown = await alice.diff()
    assert "+two" in shown
    assert "CANARY" not in shown
    with pytest.raises(SetupError, match="--workspace-mode copy"):
        await alice.commit()


@pytest.mark.parametrize(
    "habit",
    [
        "WORK",
        "WORK; git add -A; git commit -qm All",
        "WORK; git commit -qam Tracked",
        "git stash -qu; WORK",
        "git reset -q --hard; git clean -qfd; WORK",
        "git switch -qc side; WORK; git commit -qam Side",
        "WORK; rm -rf .git",
        "WORK; rm -rf .git; git init -q; git add -A; git commit -qm Anew",
        "WORK; git commit -qam Locked; cd .git; touch index.lock HEAD.lock refs/heads/main.lock",
    ],
)
async def test_whatever_the_model_does_with_git_only_its_own_work_comes_home(machine, habit):
    repo = repository(machine.workspace, {"app.py": LINES, "gone": "gone\n"})
    edit(repo / "app.py", "line 20", "OPERATORS")
    sh(repo, "rm gone; echo OPERATORS > draft; mkdir node_modules; echo OPERATORS > node_modules/a")
    work = "sed -i 's/line 1$/first/' app.py; echo new > new"
    alice = await desk(machine, habit.replace("WORK", work))
    assert "2 files changed, 2 insertions(+), 1 deletion(-)" in await alice.diff(stat=True)
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tapp.py", "A\tnew"]
    assert "OPERATORS" not in git(repo, "log", "-p", "codex/work")
    assert await alice.status() == "committed to codex/work"
    assert alice.sh("git rev-parse HEAD^") == git(repo, "rev-parse", "codex/work")


async def test_work_that_builds_on_the_operators_waits_until_theirs_is_committed(machine):
    repo = repository(machine.workspace)
    put(repo / "app.py", "operators\n")
    alice = await desk(machine, "echo more >> app.py")
    with pytest.raises(SetupError, match=r"app\.py builds on changes that the operator"):
        await alice.commit()
    assert branches(repo) == []
    git(repo, "commit", "-am", "Mine")
    await alice.sync()
    assert "1 file changed, 1 insertion(+)." in await alice.commit()


async def test_an_ignored_file_that_the_model_committed_is_work(machine):
    repo = repository(machine.workspace, {".gitignore": "*.log\n"})
    alice = await desk(machine, "echo a | tee a.log b.log; git add -f a.log; git commit -qm Sample")
    await alice.commit()
    assert changes(repo, "codex/work") == ["A\ta.log"]


async def test_nothing_that_a_scope_plants_in_git_runs_outside_its_sandbox(machine):
    repo, ran = repository(machine.workspace), machine.folder / "ran"
    plant = (
        f"git config core.fsmonitor 'touch {ran}'; git config filter.x.clean 'touch {ran}; cat'; "
        "echo '* filter=x' > .git/info/attributes"
    )
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.run(
            f"git init -q nested; (cd nested; echo f > f; git add f; git commit -qm x; {plant}); "
            f"echo two > app.py; git add -A; git commit -qm Nested; {plant}"
        )
        commit(repo, {"other": ""})
        await talk.files.sync()
        assert "+two" in await talk.diff()
        await talk.commit("Work")
    assert not ran.exists()
    assert changes(repo, "codex/work") == ["M\tapp.py", "A\tnested/f"]


async def test_a_link_in_the_place_of_a_copys_git_leads_nowhere(machine):
    repo, other = repository(machine.workspace), repository(machine.folder / "other", {"a": ""})
    before = contents(other)
    alice = await desk(machine, f"echo two > app.py; rm -rf .git; ln -s {other}/.git .git")
    await alice.commit()
    assert contents(other) == before
    assert changes(repo, "codex/work") == ["M\tapp.py"]


async def test_a_commit_takes_files_that_changed_kind_while_a_command_runs(machine):
    repo = repository(machine.workspace, {"file": "", "folder/inner": "", "pipe": "", "tool": ""})
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.run(
            "rm file pipe; mv folder file; ln -s file folder; mkfifo pipe; chmod +x tool"
        )
        (await talk.ask()).runs("touch ~/started; sleep 60")
        await eventually((machine.state / "scratch/alice/started").exists)
        await talk.commit("Work")
    listing = git(repo, "ls-tree", "-r", "--format=%(objectmode) %(path)", "codex/work")
    assert listing.splitlines() == ["100644 file/inner", "120000 folder", "100755 tool"]


async def test_a_branch_that_the_scope_did_not_make_is_never_taken_over(machine):
    repo = repository(machine.workspace)
    sh(repo, "git branch codex/work; git branch codex/deep/er")
    bob = Desk(machine.prepare(), "bob")
    await bob.turn("echo b > b")
    await bob.commit(branch="alice")
    before = git(repo, "for-each-ref")
    alice = Desk(bob.codex)
    await alice.turn("echo a > a")
    assert not (alice.copy / "b").exists()
    for name in ("work", "WORK", "deep", "work/more", "alice"):
        with pytest.raises(SetupError, match="There is a branch"):
            await alice.commit(branch=name)
    for name in ("../main", "a b", "x.lock"):
        with pytest.raises(SetupError, match="not a branch's name"):
            await alice.commit(branch=name)
    assert git(repo, "for-each-ref") == before
    assert "codex/work-2:" in await alice.commit()
    assert "codex/fix/login:" in await alice.commit(branch="codex/fix/login")
    sh(repo, "git branch -f codex/fix/login main")
    review(repo, "codex/fix/login", "touch mine; git add mine; git commit -qm Mine")
    alice.sh("echo c > c")
    assert "codex/more:" in await alice.commit("More")
    assert subjects(repo, "main..codex/fix/login") == ["Mine"]


async def test_two_scopes_that_commit_at_once_get_a_branch_each(machine, monkeypatch):
    repo, codex = repository(machine.workspace), machine.prepare()
    desks = [Desk(codex, name) for name in ("alice", "bob")]
    for each in desks:
        await each.turn(f"touch {each.copy.name}")
    arrived, put_branch, lock = [], Repository.put, codex.workspaces.usual.branches.naming

    async def when_the_other_is_as_far_as_it_can_get(*arguments, **options):
        arrived.append(True)
        await eventually(lambda: len(arrived) + lock.statistics().tasks_waiting > 1)
        await put_branch(*arguments, **options)

    monkeypatch.setattr(Repository, "put", when_the_other_is_as_far_as_it_can_get)
    async with anyio.create_task_group() as tasks:
        for each in desks:
            tasks.start_soon(each.commit)
    assert sorted(changes(repo, name) for name in branches(repo)) == [["A\talice"], ["A\tbob"]]


async def test_a_branch_named_codex_is_named_as_the_obstacle(machine):
    git(repository(machine.workspace), "branch", "codex")
    alice = await desk(machine, "touch a")
    with pytest.raises(SetupError, match=r"a branch named codex.*rename it"):
        await alice.commit()


@pytest.mark.parametrize("how", ["-m Review", "--amend -m Review"])
async def test_a_commit_builds_on_a_reviewers(machine, how):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    review(repo, "codex/work", f"echo reviewed > a; git commit -qa {how}")
    reviewed = git(repo, "rev-parse", "codex/work")
    alice.sh("echo b > b")
    await alice.commit("More")
    assert git(repo, "rev-parse", "codex/work^") == reviewed
    assert git(repo, "show", "codex/work:a") == alice.sh("cat a") == "reviewed"
    review(repo, "codex/work", "echo again > a; git commit -qam Again")
    await alice.turn()
    assert alice.read("a") == "again\n"


async def test_a_reviewers_commit_that_conflicts_is_handed_to_the_model(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    review(repo, "codex/work", "echo reviewed > a; git commit -qam Review")
    alice.sh("echo mine > a")
    assert await conflicts(alice.commit()) == ["a"]
    assert "mine\n=======\nreviewed\n" in alice.read("a")
    alice.sh("echo both > a")
    await alice.commit("Both")
    assert subjects(repo, "main..codex/work") == ["Both", "Review", "Work"]


async def test_a_branch_that_is_checked_out_or_being_rebased_is_left_alone(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    alice.sh("echo b > b")
    for using in (
        "git switch -q codex/work",
        "GIT_SEQUENCE_EDITOR='echo break >' git rebase -i main",
    ):
        sh(repo, using)
        with pytest.raises(SetupError, match="codex/work is checked out"):
            await alice.commit()
    sh(repo, "git rebase --abort; git switch -q main")
    assert changes(repo, "codex/work") == ["A\ta"]
    await alice.commit()
    assert changes(repo, "codex/work") == ["A\ta", "A\tb"]


async def test_a_commit_is_delivered_after_its_branch_was_squashed_and_collected(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    sh(repo, "git merge --squash codex/work; git commit -m Squashed; git branch -D codex/work")
    sh(repo, "git reflog expire --expire=now --all; git gc --prune=now")
    await alice.codex.workspaces.tidy()
    alice.sh("echo more > b")
    await alice.commit()
    assert git(repo, "show", "codex/work:b") == "more"
    git(repo, "fsck")
