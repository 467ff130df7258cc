"""Putting a scope's work into the operator's folder: all of it, or nothing and the reason."""

import os

import pytest

from connector_codex.errors import SetupError
from tests.runtime.workspace.desk import LINES, contents, desk, edit, sh
from tests.support.machine import git, put, repository


async def test_work_is_merged_into_the_operators_files_and_their_git_is_left_alone(machine):
    repo = repository(machine.workspace, {"app.py": LINES, "file": "", "folder/a": "", "tool": ""})
    alice = await desk(machine, "sed -i 's/line 1$/first/' app.py")
    await alice.commit()
    alice.sh(r"rm -r file folder; mkdir file; printf '\0' | tee file/a > folder; chmod +x tool")
    edit(repo / "app.py", "line 20", "last")
    before = contents(repo / ".git")
    assert await alice.apply() == ["app.py", "file", "file/a", "folder", "folder/a", "tool"]
    assert sh(repo, "sed -n '1p;$p' app.py") == "first\nlast"
    assert (repo / "folder").read_bytes() == b"\0"
    assert os.access(repo / "tool", os.X_OK)
    assert contents(repo / ".git") == before
    assert await alice.apply() == []


@pytest.mark.parametrize(
    ("work", "meanwhile", "reason"),
    [
        ("echo mine > z", "echo theirs > z", "other changes to z"),
        ("rm z", "echo theirs > z", "other changes to z"),
        ("echo mine > y", "echo y > .git/info/exclude; echo theirs > y", "other changes to y"),
        ("echo mine > y", "mkdir y; echo theirs > y/a", "y/a is in the way"),
        ("mkdir y; echo mine > y/a", "echo theirs > y", "y is in the way"),
        ("echo mine > y", "mkfifo y", "y is in the way"),
        ("mkdir y; echo mine > y/a", "mkdir ../out; ln -s ../out y", "behind a link"),
        ("mkdir y; echo mine > y/hook", "ln -s .git/hooks y", "behind a link"),
        ("mkdir y; echo mine > y/a", "true", "--protect"),
    ],
)
async def test_nothing_is_applied_if_anything_cannot_be(machine, work, meanwhile, reason):
    repo = repository(machine.workspace, {"app.py": "one\n", "z": "one\n"})
    protected = (repo / "y",) if reason == "--protect" else ()
    alice = await desk(machine, f"echo two > app.py; {work}", trusted=protected)
    sh(repo, meanwhile)
    before = contents(machine.home, without=[".local"])
    with pytest.raises(SetupError, match=f"Nothing was applied.*{reason}"):
        await alice.apply()
    assert contents(machine.home, without=[".local"]) == before


async def test_a_scope_that_unignores_the_peers_files_cannot_apply_them(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "mkdir .cotal; echo x > .cotal/a; echo '!.cotal' > .gitignore")
    with pytest.raises(SetupError, match="belongs to git or to the peer"):
        await alice.apply()
    assert git(repo, "status", "--short") == ""


async def test_a_second_apply_brings_what_is_new_and_what_was_thrown_away(machine):
    repo = repository(machine.workspace, {"a": "one\n", "b": "one\n"})
    alice = await desk(machine, "echo two | tee a b c")
    await alice.apply()
    git(repo, "checkout", "b")
    alice.sh("echo three > a; rm c")
    assert await alice.apply() == ["a", "b", "c"]
    assert sh(repo, "cat *") == "three\ntwo"


async def test_a_second_apply_keeps_the_operators_touches_to_the_first(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo two > app.py")
    await alice.apply()
    put(repo / "app.py", "two, tweaked\n")
    alice.sh("echo new > new")
    assert await alice.apply() == ["new"]
    assert (repo / "app.py").read_text() == "two, tweaked\n"


async def test_work_that_was_thrown_away_for_something_else_is_not_said_to_be_there(machine):
    repo = repository(machine.workspace, {"a": "one\n", "b": "one\n"})
    alice = await desk(machine, "echo two | tee a b")
    await alice.apply()
    sh(repo, "git checkout -q .; echo theirs > a")
    with pytest.raises(SetupError, match="other changes to a"):
        await alice.apply()


async def test_untracking_a_file_does_not_delete_the_operators_uncommitted_edits(machine):
    repo = repository(machine.workspace, {"local.ini": "shared\n"})
    put(repo / "local.ini", "mine\n")
    alice = await desk(machine, "git rm -q --cached local.ini; echo local.ini > .gitignore")
    with pytest.raises(SetupError, match=r"only stopped tracking local\.ini"):
        await alice.apply()
    (repo / "local.ini").rename(machine.folder / "aside")
    assert await alice.apply() == [".gitignore"]
