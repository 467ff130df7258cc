"""A copy goes only when its work is home."""

import pytest

from tests.runtime.workspace.desk import LINES, branches, desk, edit, sh
from tests.support.machine import git, repository


@pytest.mark.parametrize(
    "work",
    [
        "echo mine > new",
        "rm app.py",
        "echo mine > new; git add new; git commit -qm Mine",
        "echo mine >> app.py; git stash -q",
        "git switch -qc aside; touch a; git add a; git commit -qm Mine; git switch -q main",
    ],
)
async def test_a_copy_stays_while_it_has_work_that_is_nowhere_else(machine, work):
    repository(machine.workspace, {"app.py": LINES})
    alice = await desk(machine, work)
    assert await alice.workspace.remove_if_delivered(dry_run=False) is None
    assert alice.copy.exists()


async def test_a_copy_goes_once_its_work_is_on_a_branch_or_applied(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    alice = await desk(machine, "sed -i 's/line 1$/first/' app.py; echo mine > new")
    assert alice.workspace.written([f"{repo}/patched"]) == ["app.py", "new", "patched"]

    await alice.commit()
    assert await alice.workspace.remove_if_delivered(dry_run=True) == []
    git(repo, "branch", "-D", *branches(repo))
    assert await alice.workspace.remove_if_delivered(dry_run=False) is None

    await alice.apply()
    sh(repo, "git stash -qu")
    assert await alice.workspace.remove_if_delivered(dry_run=False) is None
    sh(repo, "git stash pop")
    edit(repo / "app.py", "line 20", "last")
    assert await alice.workspace.remove_if_delivered(dry_run=False) == []
    assert not alice.copy.exists()

    await alice.turn("echo again > newer")
    assert alice.workspace.written([]) == ["newer"]
    assert alice.read("app.py").endswith("last\n")
    assert "codex/" in await alice.commit()
