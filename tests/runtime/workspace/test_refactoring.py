"""Work survives when either side moves files, or changes what git makes of them."""

import pytest

from connector_codex.errors import SetupError
from tests.runtime.workspace.desk import LINES, changes, conflicts, desk, sh
from tests.support.machine import repository

pytestmark = pytest.mark.slow


async def test_deleting_a_file_that_the_folder_has_moved_is_not_taken_for_done(machine):
    repo = repository(machine.workspace, {"old": LINES})
    alice = await desk(machine, "rm old")
    sh(repo, "mv old new")
    assert await alice.workspace.remove_if_delivered(dry_run=True) is None
    with pytest.raises(SetupError, match="other changes to new"):
        await alice.apply()


async def test_undoing_applied_work_is_not_lost_when_the_folder_has_moved_its_file(machine):
    repo = repository(machine.workspace, {"old": LINES})
    alice = await desk(machine, "echo mine >> old")
    await alice.apply()
    sh(repo, "mv old new")
    assert await alice.apply() == []
    alice.sh("git checkout -q old")
    with pytest.raises(SetupError, match="other changes to new"):
        await alice.apply()
    await alice.sync()
    assert await alice.apply() == ["new"]
    assert (repo / "new").read_text() == LINES


@pytest.mark.parametrize("first", ["seq 30 > old", "mv app.py old"])
@pytest.mark.parametrize("then", ["rm old", "echo more >> old"])
async def test_a_file_that_landed_and_was_then_moved_is_followed(machine, first, then):
    repo = repository(machine.workspace, {"app.py": LINES})
    alice = await desk(machine, first)
    await alice.apply()
    sh(repo, "git add -A; git commit -qm Taken; git mv old new; git commit -qm Move")
    alice.sh(then)
    with pytest.raises(SetupError, match="other changes to new"):
        await alice.apply()


async def test_a_link_in_place_of_a_moved_folder_hides_no_later_move(machine):
    repo = repository(machine.workspace, {"src/old": LINES})
    alice = await desk(machine, "mv src lib; ln -s lib src")
    await alice.apply()
    sh(repo, "git add -A; git commit -qm Taken; git mv lib/old lib/new; git commit -qm Move")
    alice.sh("echo more >> lib/old")
    await alice.sync()
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tlib/new"]


async def test_a_squash_is_found_in_a_file_that_the_project_had_moved(machine):
    repo = repository(machine.workspace, {"old": LINES})
    alice = await desk(machine, "echo mine >> old")
    await alice.commit()
    sh(repo, "git mv old new; git commit -qm Move; git merge --squash codex/work; git commit -m S")
    sh(repo, "sed -i s/mine/better/ new; git commit -qam Again")
    await alice.sync()
    assert await alice.diff() == "No changes."


@pytest.mark.parametrize("step", [1, -1])
async def test_a_file_that_a_folder_displaced_does_not_go_home_under_gits_name(machine, step):
    ours, theirs = ["mkdir n; echo a > n/a", "echo b > n"][::step]
    repo = repository(machine.workspace)
    alice = await desk(machine, ours)
    sh(repo, f"{theirs}; git add n; git commit -qm Theirs")
    displaced = await conflicts(alice.sync())
    await alice.turn("true")
    assert await conflicts(alice.commit()) == displaced
    await alice.turn("mv n~* n/b")
    await alice.commit()
    assert "A\tn/b" in changes(repo, "codex/work")


@pytest.mark.parametrize("step", [1, -1])
async def test_taking_their_side_settles_a_file_against_a_folder(machine, step):
    ours, theirs = ["mkdir n; echo a > n/a", "echo b > n"][::step]
    repo = repository(machine.workspace)
    sh(repo, f"git switch -qc ours; {ours}; git add n; git commit -qm Ours")
    sh(repo, f"git switch -q main; {theirs}; git add n; git commit -qm Theirs")
    base, ours, theirs = sh(repo, "git rev-parse main^ ours main").split()
    project = machine.prepare().workspaces.usual.project
    async with project.store_in_use():
        await project.history.copy_in(ours, theirs)
        merged = await project.store.merge_taking_theirs(base, ours, theirs)
    assert merged == sh(repo, "git rev-parse main^{tree}")


@pytest.mark.parametrize("old", ["cases", "cases.csv/part"])
async def test_a_new_file_stays_work_when_the_project_begins_to_ignore_its_name(machine, old):
    repo = repository(machine.workspace, {old: "one\n"})
    alice = await desk(machine, "rm -r cases*; echo 1,2 > cases.csv")
    sh(repo, "echo '*.csv' > .gitignore; git add .; git commit -qm Ignore")
    await alice.sync()
    await alice.commit()
    assert sorted(changes(repo, "codex/work")) == ["A\tcases.csv", f"D\t{old}"]


async def test_a_file_that_was_added_by_force_stays_work_through_a_sync(machine):
    repo = repository(machine.workspace, {".gitignore": "*.csv\n"})
    alice = await desk(machine, "echo 1,2 > cases.csv; git add -f cases.csv; echo a > a")
    sh(repo, "git commit -q --allow-empty -m On")
    await alice.sync()
    await alice.commit()
    assert changes(repo, "codex/work") == ["A\ta", "A\tcases.csv"]


async def test_a_file_that_is_no_longer_tracked_stays_so_through_a_sync(machine):
    repo = repository(machine.workspace, {"local.ini": "one\n"})
    alice = await desk(machine, "git rm -q --cached local.ini; echo local.ini > .gitignore")
    sh(repo, "git commit -q --allow-empty -m On")
    await alice.sync()
    await alice.commit()
    assert changes(repo, "codex/work") == ["A\t.gitignore", "D\tlocal.ini"]


@pytest.mark.parametrize("work", ["", "touch new"], ids=["idle", "at work"])
async def test_old_output_is_not_work_when_the_project_stops_ignoring_it(machine, work):
    repo = repository(machine.workspace, {"app.py": "", ".gitignore": "dist\n"})
    alice = await desk(machine, f"mkdir dist; touch dist/old dist/rebuilt dist/added; {work}")
    sh(repo, "git rm -q .gitignore; git commit -qm 'Ignore nothing'")
    await (alice.sync() if work else alice.turn())
    await alice.turn("touch new dist/old")
    assert alice.workspace.written([]) == ([] if work else ["new"])
    await alice.turn("echo again > dist/rebuilt; git add dist/added")
    await alice.commit()
    assert changes(repo, "codex/work") == ["A\tdist/added", "A\tdist/rebuilt", "A\tnew"]
    assert await alice.workspace.remove_if_delivered(dry_run=True) == ["dist/old"]
