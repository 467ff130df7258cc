"""A copy, a move or a commit that is cut short, at any step, loses nothing."""

import shutil
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from connector_codex.errors import first_of
from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace.task import ScopePaths
from tests.runtime.workspace.desk import Desk, branches, changes, commit, desk, sh, subjects
from tests.support.machine import names_in, repository

pytestmark = pytest.mark.slow

_LASTING = {"checkout", "update-ref", "unpack-objects"}
"""The runs of git that change a copy or the operator's repository."""


class Killed(BaseException):
    """Nothing catches it, so what follows finds what a kill or a cancel would leave."""


class Cutter:
    """Raises `Killed` before a chosen one of the steps that leave a trace."""

    def __init__(self, monkeypatch):
        self._left = 0
        run, write_task = Git._run, ScopePaths.write_task

        async def counted_run(git, verb, *rest):
            if verb in _LASTING:
                self._step()
            return await run(git, verb, *rest)

        def counted_write(*arguments):
            self._step()
            write_task(*arguments)

        monkeypatch.setattr(Git, "_run", counted_run)
        monkeypatch.setattr(ScopePaths, "write_task", counted_write)

    @contextmanager
    def at(self, step):
        self._left = step
        try:
            yield
        except BaseExceptionGroup as group:  # The step ran in a task group.
            raise first_of(group) from None
        finally:
            self._left = 0

    def _step(self):
        self._left -= 1
        if self._left == 0:
            raise Killed


async def cut_at_each_step(machine, monkeypatch, action):
    """Yields a restarted scope after each cut: before each step that leaves a trace."""
    saved, cutter = machine.folder / "saved", Cutter(monkeypatch)
    sh(machine.folder, f"cp -a home {saved}")
    for steps in count(1):
        with suppress(Killed), cutter.at(steps):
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
