"""A power cut, or a damaged file in the state folder, loses no work and makes up none."""

import os
import shutil

import pytest

from tests.runtime.workspace.desk import Desk, branches, changes, commit, desk, sh, subjects
from tests.support.machine import put, repository


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in found}


def overwrite(path, content=b""):
    path.chmod(0o600)
    path.write_bytes(content)


@pytest.mark.parametrize("lost", ["what was not flushed", "all that is new in the store"])
async def test_a_power_cut_just_after_a_copy_followed_a_pull(machine, monkeypatch, lost):
    repo = repository(machine.workspace)
    alice = await desk(machine)
    await Desk(alice.codex, "bob").turn("echo b > b")
    commit(repo, {"app.py": "two\n", "src/new.py": "new\n"})
    put(repo / "draft", "draft\n")
    before, flushed = files_in(machine.state), set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    await alice.turn()
    for path, (inode, changed) in files_in(machine.state).items():
        # Git itself flushes packs, and is told to flush a copy's refs.
        is_safe = inode in flushed or path.parent.name == "pack" or ".git/refs" in str(path)
        is_safe = is_safe or path.name in ("packed-refs", "HEAD")
        if lost == "all that is new in the store" and "stores" in path.parts:
            is_safe = False
        if before.get(path) != (inode, changed) and not is_safe:
            overwrite(path)

    alice = Desk(machine.prepare())
    assert await alice.apply() == []
    await alice.turn("echo a > a")
    assert alice.sh("cat app.py src/new.py draft; git status -s") == "two\nnew\ndraft\n?? a"
    await alice.commit()
    assert changes(repo, "codex/work") == ["A\ta"]
    assert await Desk(alice.codex, "bob").apply() == ["b"]
    assert await Desk(alice.codex, "carol").turn("grep -q two app.py") == ""


@pytest.mark.parametrize(
    ("files", "content"),
    [
        ("records/alice/**/*", b""),
        ("records/alice/**/*", b"\0damaged" * 20),
        ("copies/alice/.git/index", b""),
        ("copies/alice/.git/index", b"\0damaged" * 20),
        ("stores/*/index", b"\0damaged" * 20),
        ("stores/*/refs/heads/scope-alice", b""),
        ("stores/*/refs/heads/*", b"1" * 40),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
async def test_a_damaged_index_or_record_is_rebuilt(machine, files, content):
    repo = repository(machine.workspace)
    sh(repo, "echo draft > draft; mkdir .git/info || true; echo private > .git/info/exclude")
    alice = await desk(machine, "echo a > a")
    await alice.commit("First")
    await alice.turn("echo b > b; git add b; git commit -qm Model; echo c > c; touch private")
    await Desk(alice.codex, "bob").turn("echo bob > bob")
    damaged = [path for path in machine.state.glob(files) if path.is_file()]
    assert damaged
    for path in damaged:
        overwrite(path, content)

    alice = Desk(machine.prepare())
    bob = Desk(alice.codex, "bob")
    assert await bob.apply() == ["bob"]
    assert await bob.workspace.remove_if_delivered(dry_run=False) == []
    assert await alice.workspace.remove_if_delivered(dry_run=False) is None
    await alice.commit("Second")
    assert branches(repo) == ["codex/first"]
    assert subjects(repo, "main..codex/first") == ["Second", "Model", "First"]
    assert changes(repo, "codex/first") == ["A\ta", "A\tb", "A\tc"]
    assert alice.sh("git status --short") == ""


async def test_work_whose_record_is_lost_stays_on_its_base(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "echo a > a")
    shutil.rmtree(machine.state / "records")
    sh(repo, "git switch -qc other; touch b; git add b; git commit -qm Other")
    alice = Desk(machine.prepare())
    assert "not all committed" in await alice.status()
    await alice.turn()
    await alice.commit()
    assert subjects(repo, "main..codex/work") == ["Work"]
