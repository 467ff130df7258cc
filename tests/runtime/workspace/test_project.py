"""Projects as operators really have them: partial, set up oddly, being written to, or moved."""

import os
import sys
import time

import anyio
import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime import diagnose
from connector_codex.runtime.workspace import objects
from connector_codex.runtime.workspace.checkout import history
from connector_codex.settings import WorkspaceMode
from tests.runtime.workspace.desk import Desk, changes, commit, desk, sh, subjects
from tests.support.machine import Minder, git, put, repository


async def test_modes_that_git_is_told_to_distrust_are_not_changes(machine):
    put(machine.workspace / "run.sh", "run\n", 0o755)
    repo = repository(machine.workspace, {"app.py": "one\n", "gone": "old\n"})
    sh(repo, "git config core.fileMode false; chmod +x app.py gone; chmod -x run.sh")
    alice = await desk(machine, "rm gone; echo more >> app.py; test -x run.sh")
    await alice.turn("echo more >> run.sh; touch new.sh; chmod +x new.sh")
    await alice.commit()
    assert git(repo, "diff", "--summary", "main", "codex/work").splitlines() == [
        "delete mode 100644 gone",
        " create mode 100755 new.sh",
    ]
    assert await alice.apply() == ["app.py", "gone", "new.sh", "run.sh"]
    assert await alice.apply() == []
    assert sh(repo, "git diff --summary") == " delete mode 100644 gone"


WRITER = """
import os
with open("app.db", "r+b", buffering=0) as file:
    while True:
        file.seek(0)
        file.write(os.urandom(2**16))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "script"),
    [
        ("copy", ""),
        ("copy", "echo s > app.py; git stash -q"),
        ("shared", "date +%N > a"),
        ("shared", "echo held > AGENTS.md"),
    ],
)
async def test_a_database_that_is_being_written_takes_bounded_room(
    machine, monkeypatch, mode, script
):
    size, repo = 2**19, repository(machine.workspace)
    for module in (objects, history):
        monkeypatch.setattr(module, "MAX_GARBAGE", size)
    (repo / "app.db").write_bytes(os.urandom(size))
    alice = await desk(machine, script, workspace_mode=WorkspaceMode(mode))
    for _ in range(10):
        (repo / "app.db").write_bytes(os.urandom(size))
        await alice.turn(script if mode == "shared" else "")
    for folder in (machine.state / "stores", alice.copy / ".git"):
        assert sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) < 7 * size


async def test_a_database_that_changes_as_it_is_read_fails_no_turn(machine):
    repo = repository(machine.workspace)
    (repo / "app.db").write_bytes(os.urandom(2**23))
    async with await anyio.open_process([sys.executable, "-c", WRITER], cwd=repo) as writer:
        try:
            alice = await desk(machine)
            await alice.turn("echo a > a")
            await alice.commit()
            assert await alice.apply() == ["a"]
        finally:
            writer.kill()
    assert changes(repo, "codex/work") == ["A\ta"]


@pytest.mark.parametrize("is_named", [False, True], ids=["started there", "--workspace"])
async def test_work_follows_a_project_that_is_moved_and_moved_back(machine, is_named):
    old, new = repository(machine.workspace), machine.home / "moved"
    alice = await desk(machine, "echo a > a")
    await alice.commit("First")
    for source, target in ((old, new), (new, old)):
        await alice.turn(f"touch {target.name}")
        source.rename(target)
        alice = Desk(machine.prepare(workspace=target, workspace_given=is_named))
        assert alice.codex.workspace("alice", source, Minder()).folder == target
        await alice.commit(target.name)
    assert subjects(old, "main..codex/first") == ["project", "moved", "First"]


async def test_work_follows_a_plain_folder_that_is_moved(machine):
    put(machine.workspace / "app.py", "one\n")
    await desk(machine, "echo a > a")
    moved = machine.workspace.rename(machine.home / "moved")
    assert await Desk(machine.prepare(workspace=moved)).apply() == ["a"]
    assert (moved / "a").exists()


@pytest.mark.parametrize("has_git", [False, True])
async def test_work_does_not_follow_to_another_project_and_its_people_are_told(machine, has_git):
    old, other = machine.workspace, machine.home / "other"
    for folder in (old, other):
        put(folder / "app.py", folder.name)
        if has_git:
            repository(folder, {"app.py": folder.name})
    await desk(machine, "echo a > a")
    old.rename(machine.home / "moved")
    with pytest.raises(SetupError, match="folder is gone"):
        Desk(machine.prepare(workspace=other))
    machine.prepare(workspace=other, workspace_given=True).workspace("alice", old, told := Minder())
    assert "set aside" in told.told[0]


async def test_a_clock_that_steps_back_hides_no_change(machine, monkeypatch):
    repo = repository(machine.workspace)
    ahead = "export GIT_COMMITTER_DATE='2090-01-01 00:00'"
    sh(repo, f"{ahead}; for n in $(seq 12); do git commit -qm $n --allow-empty; done")
    with monkeypatch.context() as clock:
        now = time.time_ns
        clock.setattr(time, "time_ns", lambda: now() + 3600 * 10**9)
        alice = await desk(machine)
        await alice.turn()
    sh(repo, "cp -p app.py ../was; echo two > app.py; touch -r ../was app.py")
    await alice.turn("grep -q two app.py")
    sh(repo, "git commit -qam Two; for n in $(seq 12); do git commit -qm $n --allow-empty; done")
    await alice.turn("echo a > a; touch -d 2001-01-01 a; git add a; git commit -qm Model")
    await alice.commit()
    assert subjects(repo, "main..codex/work") == ["Model"]
    commit(repo, {"app.py": "three\n"})
    await alice.sync()
    await alice.commit()
    assert subjects(repo, "main..codex/work") == ["Model"]


def partial_clone(machine, options):
    origin = repository(machine.home / "origin", {"app.py": "0\n", "in/a": "0\n", "out/b": "0\n"})
    sh(origin, "git config uploadpack.allowFilter true; git tag v1")
    commit(origin, {"app.py": "one\n", "in/a": "a\n", "out/b": "b\n"})
    sh(machine.home, f"git clone -q {options} file://{origin} {machine.workspace}")
    return origin, machine.workspace


@pytest.mark.parametrize("kind", ["blob:none", "tree:0"])
async def test_a_sparse_partial_clone_works_and_its_cone_can_widen(machine, kind):
    origin, repo = partial_clone(machine, f"--filter={kind} --sparse")
    sh(repo, "git sparse-checkout set in")
    alice = await desk(machine, "echo more >> in/a; git commit -qam Model")
    assert alice.sh("ls; git status --short; git log --format=%s -1 v1") == "app.py\nin\nBegin"
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tin/a"]
    commit(origin, {"app.py": "never fetched\n", "in/a": "never fetched\n"})
    commit(origin, {"app.py": "two\n", "in/a": "a\n", "out/b": "newer\n"})
    sh(repo, "git pull -q")
    await alice.sync()
    sh(repo, "git sparse-checkout add out")
    await alice.sync()
    await alice.turn("echo more >> out/b; git diff")
    assert alice.sh("cat app.py out/b; git status --short") == "two\nnewer\nmore\n M out/b"
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tin/a", "M\tout/b"]
    assert await alice.apply() == ["in/a", "out/b"]


@pytest.mark.parametrize("kind", ["blob:none", "tree:0"])
async def test_a_commit_that_a_partial_clone_lacks_opens_once_it_is_fetched(machine, kind):
    _, repo = partial_clone(machine, f"--filter={kind}")
    alice = await desk(machine)
    with pytest.raises(SetupError, match="partial clone lacks"):
        await alice.new("v1")
    sh(repo, "git checkout -q v1; git checkout -q main")
    await alice.new("v1")
    await alice.turn("echo fix >> in/a")
    await alice.commit()
    assert git(repo, "show", "codex/work:in/a") == "0\nfix"


async def assert_refused_at_start(machine):
    with pytest.raises(SetupError, match="Git cannot read the repository"):
        machine.prepare()
    (failed,) = [check for check in await diagnose(machine.settings()) if not check.ok]
    assert failed.name == "workspace"


@pytest.mark.parametrize(
    "damage",
    [
        "git config core.repositoryFormatVersion 1; git config extensions.unheardOf true",
        "echo '[' >> .git/config",
        ": > .git/HEAD",
        "rm -rf .git; echo 'gitdir: /gone' > .git",
        "echo damaged > .git/index",
        "rm -rf .git/objects/??",
        ": > .git/refs/heads/main",
    ],
)
async def test_a_repository_that_git_cannot_read_is_refused_at_start(machine, damage):
    sh(repository(machine.workspace), damage)
    await assert_refused_at_start(machine)


async def test_reftable_works_with_a_git_that_has_it_and_is_refused_by_an_older_one(machine):
    put(machine.home / ".gitconfig", "[init]\ndefaultRefFormat = reftable\n")
    machine.export(GIT_DEFAULT_REF_FORMAT="reftable")
    repo = repository(machine.workspace)
    has_reftable = (repo / ".git/reftable").exists()
    alice = await desk(machine)
    commit(repo, {"app.py": "two\n"})
    await alice.turn("grep -q two app.py; touch a; git add a; git commit -qm Model")
    await alice.commit()
    assert subjects(repo, "main..codex/work") == ["Model"]
    if not has_reftable:
        sh(repo, "git config core.repositoryFormatVersion 1")
        sh(repo, "git config extensions.refStorage reftable")
        await assert_refused_at_start(machine)
