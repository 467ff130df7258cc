"""A copy, a move or a commit that is cut short, at any step, loses nothing."""

import shutil
from contextlib import suppress
from itertools import count

import pytest

from connector_codex.runtime.git import Git
from tests.runtime.workspace.desk import Desk, branches, changes, commit, desk, sh, subjects
from tests.support.machine import names_in, repository

_LASTING = {"init", "read-tree", "update-ref", "unpack-objects", "index-pack"}
"""The runs of git that leave something behind. A cut between two others is like one at the next."""


class Killed(BaseException):
    """Nothing catches it, so what follows finds what a kill or a cancel would leave."""


async def cut_at_each_step(machine, monkeypatch, action):
    """Yields a restarted scope after each cut: before each lasting step, and after it."""
    saved, real, left = machine.folder / "saved", Git._run, [0]

    def step(git, verb):
        is_scratch = not git.env.get("GIT_INDEX_FILE", "changing").endswith(("changing", "s/index"))
        if verb in _LASTING and not is_scratch:
            left[0] -= 1
            if left[0] == 0:
                raise Killed

    async def run(git, arguments, *rest):
        step(git, arguments[0])
        done = await real(git, arguments, *rest)
        if arguments[0] == "update-ref":
            step(git, arguments[0])
        return done

    monkeypatch.setattr(Git, "_run", run)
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
        assert not alice.copy.exists()
        assert names_in(machine.state / "drafts") == []
        await alice.turn()
        assert alice.sh("cat app.py; git status --short") == "one"


async def test_a_sync_that_is_cut_short_loses_nothing(machine, monkeypatch):
    repo = repository(machine.workspace, {"app.py": "one\n", "old": "old\n"})
    await desk(machine, "echo a > a; git add a; git commit -qm Model; echo b > b")
    sh(repo, "git rm -q old")
    commit(repo, {"app.py": "two\n"})
    async for alice in cut_at_each_step(machine, monkeypatch, lambda each: each.files.sync()):
        await alice.files.sync()
        assert alice.sh("cat *; git log --format=%s") == "a\ntwo\nb\nModel\nMove on\nBegin"


@pytest.mark.parametrize("is_first", [True, False])
async def test_a_commit_that_is_cut_short_is_finished_by_the_next(machine, monkeypatch, is_first):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    if not is_first:
        await alice.commit()
    alice.sh("echo b > b; git add b; git commit -qm Model; echo c > b")
    expected = ["Work", "Model", *["Work"] * (not is_first)]
    async for alice in cut_at_each_step(machine, monkeypatch, Desk.commit):
        await alice.commit()
        assert branches(repo) == ["codex/work"]
        assert subjects(repo, "main..codex/work") == expected
        assert changes(repo, "codex/work") == ["A\ta", "A\tb"]
        assert alice.sh("cat a b; git status --short") == "a\nc"
