"""A copy, a move or a commit that is cut short, at any step, loses nothing."""

import shutil
from contextlib import suppress
from itertools import count

import pytest

from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace.task import ScopePaths
from tests.runtime.workspace.desk import Desk, branches, changes, commit, desk, sh, subjects
from tests.support.machine import names_in, repository

_LASTING = {"checkout", "update-ref", "unpack-objects"}
"""The runs of git that change a copy or the operator's repository."""


class Killed(BaseException):
    """Nothing catches it, so what follows finds what a kill or a cancel would leave."""


async def cut_at_each_step(machine, monkeypatch, action):
    """Yields a restarted scope after each cut: before each step that leaves a trace."""
    saved, real, left = machine.folder / "saved", Git._run, [0]

    write_task = ScopePaths.write_task

    def step():
        left[0] -= 1
        if left[0] == 0:
            raise Killed

    async def run(git, verb, *rest):
        if verb in _LASTING:
            step()
        return await real(git, verb, *rest)

    def write(*arguments):
        step()
        write_task(*arguments)

    monkeypatch.setattr(Git, "_run", run)
    monkeypatch.setattr(ScopePaths, "write_task", write)
    sh(machine.folder, f"cp -a home {saved}")
    for steps in count(1):
        left[0] = steps
        with suppress(Killed):
            await action(Desk(machine.prepare()))
            assert steps > 3
            return
        yield Desk(machine.prepare())
        shutil.rmtree(machine.home)
        sh(machine.folder, f"cp -a {saved} home")


async def test_a_copy_that_is_cut_short_leaves_nothing_behind(machine, monkeypatch):
    repository(machine.workspace)
    async for alice in cut_at_each_step(machine, monkeypatch, Desk.turn):
        assert names_in(machine.state / "drafts") == []
        await alice.turn()
        assert alice.sh("cat app.py; git status --short") == "one"


async def test_a_sync_that_is_cut_short_loses_nothing(machine, monkeypatch):
    repo = repository(machine.workspace, {"app.py": "one\n", "old": "old\n"})
    await desk(machine, "echo a > a; git add a; git commit -qm Model; echo b > b")
    sh(repo, "git rm -q old")
    commit(repo, {"app.py": "two\n"})
    async for alice in cut_at_each_step(machine, monkeypatch, lambda each: each.sync()):
        await alice.sync()
        assert alice.sh("cat *; git log --format=%s") == "a\ntwo\nb\nModel\nMove on\nBegin"


@pytest.mark.parametrize("is_first", [True, False])
async def test_a_commit_that_is_cut_short_is_finished_by_the_next(machine, monkeypatch, is_first):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    if not is_first:
        await alice.commit()
    alice.sh("echo b > b; git add b; git commit -qm Model; echo c > b")
    expected = ["Work", "Model"] if is_first else ["Work", "Model", "Work"]
    async for alice in cut_at_each_step(machine, monkeypatch, Desk.commit):
        await alice.commit()
        assert branches(repo) == ["codex/work"]
        assert subjects(repo, "main..codex/work") == expected
        assert changes(repo, "codex/work") == ["A\ta", "A\tb"]
        assert alice.sh("cat a b; git status --short") == "a\nc"
