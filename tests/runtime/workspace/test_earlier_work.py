"""Work that has gone home once is neither brought twice nor taken for there when it is not."""

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace import ModelNeeded
from tests.runtime.workspace.desk import LINES, changes, commit, conflicts, desk, edit, review, sh
from tests.support.machine import repository

pytestmark = pytest.mark.slow


async def test_work_that_was_thrown_away_is_not_taken_for_an_edit_beside_it(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    alice = await desk(machine, "sed -i 's/line 1$/first/; s/line 20/last/' app.py")
    await alice.apply()
    sh(repo, "git checkout -q .")
    edit(repo / "app.py", "line 2", "second")
    with pytest.raises(SetupError, match=r"other changes to app\.py"):
        await alice.apply()


async def test_applied_work_that_was_committed_with_a_touch_has_landed(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    alice = await desk(machine, "sed -i 's/line 1$/return 42/' app.py")
    await alice.apply()
    commit(repo, {"app.py": LINES.replace("line 1\n", "return 42  # Checked.\n")})
    await alice.sync()
    assert await alice.diff() == "No changes."


async def test_what_the_project_took_and_then_reverted_stays_out(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.apply()
    sh(repo, "git add a; git commit -qm Taken; git revert --no-edit HEAD")
    for name in "bc":
        alice.sh(f"echo {name} > {name}")
        assert await alice.apply() == [name]


async def test_undoing_what_the_project_took_is_work_even_once_it_is_applied(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.apply()
    sh(repo, "git add a; git commit -qm Taken")
    alice.sh("rm a")
    assert await alice.apply() == ["a"]
    sh(repo, "git checkout -q .")
    assert await alice.apply() == ["a"]
    await alice.sync()
    await alice.commit()
    assert changes(repo, "codex/work") == ["D\ta"]


async def test_undoing_what_the_project_took_is_something_to_commit(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.apply()
    sh(repo, "git add a; git commit -qm Taken")
    alice.sh("rm a; echo b > b")
    await alice.commit()
    assert changes(repo, "codex/work") == ["D\ta", "A\tb"]


@pytest.mark.parametrize("keeping", ["git commit -qam Debug", "true"])
async def test_amending_a_commit_that_the_copy_was_given_hides_no_removal(machine, keeping):
    repo = repository(machine.workspace, {"app.py": LINES})
    sh(repo, f"echo debug >> app.py; {keeping}")
    alice = await desk(machine, "sed -i /debug/d app.py; git commit -qa --amend --allow-empty -m M")
    await alice.apply()
    assert (repo / "app.py").read_text() == LINES


async def test_a_merge_does_not_deliver_the_removal_of_an_uncommitted_line(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    sh(repo, "echo debug >> app.py")
    alice = await desk(machine, "sed -i /debug/d app.py; echo a > a")
    await alice.commit()
    sh(repo, "git merge codex/work")
    await alice.turn()
    assert await alice.apply() == ["app.py"]


async def test_a_copy_is_not_pruned_while_it_has_applied_work_to_undo(machine):
    repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    await alice.apply()
    alice.sh("rm a")
    assert await alice.workspace.remove_if_delivered(dry_run=False) is None


async def test_renaming_a_file_does_not_drop_the_projects_change_to_the_same_line(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    alice = await desk(machine, "sed -i 's/line 1$/mine/' app.py; mv app.py new.py")
    commit(repo, {"app.py": LINES.replace("line 1\n", "theirs\n")})
    assert await conflicts(alice.sync()) == ["new.py"]
    assert "mine\n=======\ntheirs\n" in alice.read("new.py")


async def test_renaming_a_file_that_the_project_deleted_is_a_conflict(machine):
    repo = repository(machine.workspace, {"app.py": LINES, "other": ""})
    alice = await desk(machine, "mv app.py new.py")
    sh(repo, "git rm -q app.py; git commit -qm Gone")
    assert await conflicts(alice.sync()) == ["new.py"]


async def test_taking_their_side_of_a_conflict_keeps_a_file_that_ours_renamed(machine):
    repo = repository(machine.workspace, {"a": LINES})
    sh(repo, "git switch -qc ours; git mv a b; sed -i 1s/.*/ours/ b; git commit -qam Ours")
    sh(repo, "git switch -q main; sed -i 1s/.*/theirs/ a; git commit -qam Theirs")
    base, ours, theirs = sh(repo, "git rev-parse main^ ours main").split()
    project = machine.prepare().workspaces.usual.project
    async with project.store_in_use():
        await project.history.copy_in(ours, theirs)
        merged = await project.store.merge_taking_theirs(base, ours, theirs)
    assert merged == sh(repo, "git rev-parse main^{tree}")


async def test_a_change_to_a_file_that_applied_work_renamed_and_then_deleted_conflicts(machine):
    repo = repository(machine.workspace, {"old": LINES, "app.py": "one\n"})
    alice = await desk(machine, "mv old new")
    await alice.apply()
    edit(repo / "new", "line 10", "the operator's")
    await alice.sync()
    sh(repo, "git checkout -q old; sed -i '1i teammate' old; git commit -qam Pulled")
    sh(repo, "git add -A; git commit -qm Both")
    alice.sh("rm new")
    with pytest.raises(ModelNeeded):
        await alice.sync()
    assert "teammate" in (alice.copy / "old").read_text()


@pytest.mark.parametrize("work", ["sed -i 8,13s/line/ours/ old", "rm old"])
async def test_work_on_a_file_that_the_project_renamed_and_changed_is_kept(machine, work):
    repo = repository(machine.workspace, {"old": LINES, "app.py": "one\n"})
    alice = await desk(machine, work)
    sh(repo, "git mv old new; sed -i 8,13s/line/theirs/ new; git commit -qam Rename")
    await alice.turn()
    assert (await alice.workspace.status()).is_edited
    assert await conflicts(alice.workspace.sync()) == ["new"]
    assert ("ours" in alice.read("new")) == ("ours" in work)


async def test_conflicts_with_a_reviewer_and_with_the_base_come_one_at_a_time(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    commit(repo, {"other": ""})
    alice = await desk(machine, "touch new")
    await alice.commit()
    await alice.turn("sed -i 's/line 10/ours/' app.py")
    review(repo, "codex/work", "sed -i 's/line 10/reviewed/' app.py; git commit -qam Review")
    sh(repo, "sed -i 's/line 10/amended/' app.py; git commit -qa --amend -m Amended")
    for theirs in ("reviewed", "amended"):
        assert await conflicts(alice.commit()) == ["app.py"]
        assert theirs in alice.read("app.py")
        assert alice.read("app.py").count("<<<<<<<") == 1
        await alice.turn("sed -i '/^[<=>]/d' app.py")
    await alice.commit()
    assert "ours\nreviewed\namended\n" in sh(repo, "git show codex/work:app.py")


async def test_a_new_file_that_alone_was_kept_and_touched_is_renamed_with_the_task(machine):
    repo = repository(machine.workspace, {"app.py": "one\n"})
    alice = await desk(machine, "echo two >> app.py; seq 20 > new")
    await alice.apply()
    sh(repo, "git checkout -q app.py; echo touched >> new; git add new; git commit -qm Keep")
    await alice.turn("mv new renamed")
    assert await alice.apply() == ["app.py", "new", "renamed"]
    assert not (repo / "new").exists()
    assert (repo / "renamed").read_text().endswith("20\ntouched\n")
