"""How a copy keeps up with the project: by itself, on `/sync` and on `/new`."""

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace.briefing import BEHIND, FOLLOWED
from connector_codex.runtime.workspace.project import UNCOMMITTED
from tests.runtime.workspace.desk import (
    LINES,
    changes,
    commit,
    conflicts,
    desk,
    edit,
    review,
    sh,
    subjects,
)
from tests.support.machine import git, names_in, put, repository

pytestmark = pytest.mark.slow


async def test_a_copy_with_no_work_follows_and_one_with_work_says_that_it_is_behind(machine):
    repo = repository(machine.workspace, {"app.py": "one\n", "old": ""})
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.run("true")
        commit(repo, {"app.py": "two\n"}, "Second")
        sh(repo, "git tag -a v2 -m v2; rm old; echo draft > draft")
        output = await talk.run("cat *; git describe HEAD^; git status -s; echo x > mine")
        assert "two\ndraft\nv2\nend-of" in output
        assert (talk.note, await talk.files.status()) == (
            FOLLOWED,
            "changed, and not all committed",
        )
        commit(repo, {"app.py": "three\n"})
        assert "moved on" in await talk.files.status()
        assert "two\n" in await talk.run("cat app.py; rm mine")
        assert "has not followed" in talk.note
        assert "three\n" in await talk.run("cat app.py")
        assert (talk.note, await talk.files.status()) == (FOLLOWED, "as the project has them")


async def test_an_edit_is_noticed_in_a_project_that_had_long_been_still(machine, monkeypatch):
    monkeypatch.setattr("connector_codex.runtime.workspace.project.CLOCK_TICK", 0.02)
    repo = repository(machine.workspace)
    alice = await desk(machine)
    await alice.turn()
    put(repo / "app.py", "two\n")
    await alice.turn()
    assert alice.read("app.py") == "two\n"


async def test_a_turn_counts_as_changing_files_only_if_it_changed_work(machine):
    repository(machine.workspace, {"app.py": "one\n", ".gitignore": "dist\n"})
    caches = "mkdir -p dist __pycache__ node_modules; touch dist/a __pycache__/a node_modules/a"
    async with machine.running() as peer:
        talk = await peer.open()

        async def changed(command):
            await talk.run(command)
            return talk.changed

        assert not await changed(f"{caches}; touch app.py; git status")
        assert await changed("echo two > app.py")
        assert not await changed(caches)
        await talk.commit()
        assert await changed("rm app.py")
        assert not await changed("touch dist/b; rm -r __pycache__")


async def test_files_that_git_cannot_read_stop_neither_a_turn_nor_a_commit(machine):
    repo = repository(machine.workspace, {"app.py": "one\n", "sub/a": "a\n", "sub/b": "b\n"})
    alice = await desk(machine, "echo two > app.py; echo c > sub/a; chmod 0 app.py sub")
    commit(repo, {"other": ""})
    assert "has not followed" in await alice.turn()
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tapp.py", "M\tsub/a"]
    alice.sh("mkdir closed; touch closed/new; chmod 0 closed")
    await alice.commit()
    assert "A\tclosed/new" in changes(repo, "codex/work")


async def test_too_much_work_is_named_and_does_not_stop_the_turn_that_could_mend_it(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "truncate -s 600M huge")
    commit(repo, {"other": ""})
    assert "has not followed" in await alice.turn()
    with pytest.raises(SetupError, match=r"more than 512.*huge"):
        await alice.commit()


async def test_sync_rebases_the_branch_the_models_commits_and_what_is_uncommitted(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    alice = await desk(machine, "sed -i 's/line 1$/first/' app.py")
    await alice.commit("Work")
    alice.sh("echo a > a; git add a; git commit -qm 'By the model'; echo b > b")
    commit(repo, {"app.py": LINES.replace("line 20", "last")})
    put(repo / "draft")
    await alice.sync()
    assert alice.read("app.py") == LINES.replace("line 20", "last").replace("line 1\n", "first\n")
    assert alice.sh("git log -4 --format=%s; git status -s").splitlines() == [
        *("By the model", UNCOMMITTED, "Work", "Move on", "?? b")
    ]
    assert BEHIND not in await alice.turn()
    assert "up to date" in await alice.sync()
    await alice.commit("Rest")
    assert subjects(repo, "codex/work") == ["Rest", "By the model", "Work", "Move on", "Begin"]
    assert changes(repo, "codex/work") == ["A\ta", "M\tapp.py", "A\tb"]


@pytest.mark.parametrize("committed", [False, True])
async def test_sync_leaves_conflicts_marked_and_they_cannot_go_home_unmended(machine, committed):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo mine > app.py; echo new > new")
    if committed:
        await alice.commit()
    commit(repo, {"app.py": "theirs\n"})
    assert await conflicts(alice.sync()) == ["app.py"]
    assert "mine\n=======\ntheirs\n" in alice.read("app.py")
    assert await conflicts(alice.sync()) == ["app.py"]
    for going_home in (alice.commit, alice.apply):
        with pytest.raises(SetupError, match=r"not yet resolved in app\.py"):
            await going_home()
    alice.sh("echo both > app.py")
    await alice.commit()
    git(repo, "merge", "--ff-only", "codex/work")
    assert sh(repo, "cat app.py new") == "both\nnew"


async def test_a_task_stays_on_its_base_until_that_is_deleted(machine):
    repo = repository(machine.workspace)
    sh(repo, "git switch -qc feature; touch f; git add f; git commit -qm Feature")
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    git(repo, "switch", "main")
    assert "up to date with feature" in await alice.sync()
    git(repo, "branch", "-D", "feature")
    with pytest.raises(SetupError, match=r"builds on feature.*/sync to move the work onto main"):
        await alice.commit()
    await alice.sync()
    await alice.commit()
    assert subjects(repo, "codex/work") == ["Work", "Begin"]


async def test_sync_keeps_work_on_a_file_that_the_project_deleted(machine):
    repo = repository(machine.workspace, {"app.py": "one\n", "other": ""})
    alice = await desk(machine, "echo mine > app.py")
    sh(repo, "git rm -q app.py; git commit -qm Gone")
    assert await conflicts(alice.sync()) == ["app.py"]
    assert alice.read("app.py") == "mine\n"


async def test_sync_names_a_new_file_whose_folder_was_renamed(machine):
    repo = repository(machine.workspace, {"old/a": LINES, "kept/b": ""})
    alice = await desk(machine, "echo x >> old/a; mkdir old/sub; touch old/sub/new kept/new")
    sh(repo, "git mv old moved; git commit -qm Rename")
    assert "the folder of old/sub/new, which" in await alice.sync()
    assert "folder" not in await alice.sync()


async def test_a_project_that_is_gone_is_said_to_be(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    for place, name in ((repo, "folder"), (repo / ".git", ".git")):
        away = place.rename(machine.folder / "away")
        for command in (alice.turn, alice.status, alice.commit):
            with pytest.raises(SetupError, match=f"project's {name} has been moved or deleted"):
                await command()
        away.rename(place)
    assert "+++ b/a" in await alice.diff()


async def test_sync_merges_and_so_keeps_a_reviewers_commit_as_it_is(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    review(repo, "codex/work", "echo r > r; git add r; git commit -qm Review")
    reviewed = git(repo, "rev-parse", "codex/work")
    commit(repo, {"app.py": "two\n"})
    await alice.sync()
    assert alice.sh("cat a r app.py") == "a\nr\ntwo"
    await alice.commit()
    for ancestor in (reviewed, "main"):
        git(repo, "merge-base", "--is-ancestor", ancestor, "codex/work")


async def test_an_operator_who_looks_at_the_branch_has_not_moved_the_project_on(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    git(repo, "switch", "codex/work")
    assert BEHIND not in await alice.turn()
    git(repo, "switch", "main")
    await alice.turn()
    assert alice.read("a") == "a\n"


@pytest.mark.parametrize("merging", ["merge", "merge --squash"])
async def test_a_copy_follows_again_once_its_branch_is_merged(machine, merging):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.commit()
    sh(repo, f"git {merging} codex/work; echo two > app.py; git commit -qam Later")
    assert BEHIND not in await alice.turn("echo b > b")
    assert alice.read("app.py") == "two\n"
    await alice.commit()
    assert changes(repo, "codex/work-2") == ["A\tb"]


async def test_new_starts_from_the_project_only_when_a_branch_holds_all_the_work(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    commit(repo, {"app.py": "two\n"})
    assert "/discard" in await alice.new()
    await alice.commit()
    tip = git(repo, "rev-parse", "codex/work")
    git(repo, "branch", "-D", "codex/work")
    assert "no branch has" in await alice.new()
    assert alice.sh("cat a app.py") == "a\none"
    git(repo, "branch", "codex/work", tip)
    assert "earlier work is on codex/work" in await alice.new()
    assert (names_in(alice.copy), alice.read("app.py")) == ([".git", "app.py"], "two\n")
    alice.sh("echo b > b")
    await alice.commit()
    assert changes(repo, "codex/work-2") == ["A\tb"]
    assert git(repo, "rev-parse", "codex/work") == tip


async def test_applied_work_stays_the_scopes_own_until_the_project_commits_it(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    alice = await desk(machine, "sed -i 's/line 1$/first/' app.py; echo a > a")
    await alice.apply()
    assert BEHIND not in await alice.turn()
    commit(repo, {"other": ""})
    edit(repo / "app.py", "line 20", "last")
    await alice.sync()
    assert BEHIND not in await alice.turn()
    diff = await alice.diff()
    assert "+first" in diff
    assert "last" not in diff
    sh(repo, "git checkout -q .; rm a")
    await alice.turn()
    assert await alice.apply() == ["a", "app.py"]
    sh(repo, "git add .; git commit -qm Taken")
    assert BEHIND not in await alice.turn()
    assert await alice.diff() == "No changes."


async def test_sync_keeps_applied_work_that_the_operator_threw_away(machine):
    repo = repository(machine.workspace, {"a": "one\n", "b": "one\n"})
    alice = await desk(machine, "echo mine > a; echo mine > b")
    await alice.apply()
    sh(repo, "git checkout -q .; echo theirs > a; git commit -qam Otherwise")
    assert await conflicts(alice.sync()) == ["a"]
    assert "mine" in alice.read("a")
    assert alice.read("b") == "mine\n"


@pytest.mark.parametrize("keeping", ["echo x > other", "git commit -qam Taken"])
async def test_work_that_went_on_from_what_was_applied_does_not_conflict_with_it(machine, keeping):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo two > app.py")
    await alice.apply()
    sh(repo, keeping)
    alice.sh("echo three > app.py")
    await alice.sync()
    assert await alice.apply() == ["app.py"]
    assert (repo / "app.py").read_text() == "three\n"
