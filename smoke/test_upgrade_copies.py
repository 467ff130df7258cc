"""Each kind of work that release 0.2.0 could leave in a copy goes home whole from today's code.

Each sample is made by running that release, from the repository's history.
"""

import json
import shutil
import sys

import anyio
import pytest

from connector_codex.errors import SetupError
from smoke.releases import unpack
from tests.runtime.workspace.desk import (
    LINES,
    Desk,
    branches,
    changes,
    conflicts,
    sh,
    subjects,
)
from tests.support.machine import git, names_in, put, repository
from tests.support.model import CODEX_BIN

pytestmark = pytest.mark.released

DRIVER = """
import json, os, sys, anyio
from pathlib import Path
from connector_codex.runtime import Codex
from connector_codex.runtime.workspace.files import Files
from connector_codex.settings import CodexSettings
from tests.runtime.workspace.desk import Desk, sh

async def main(paths, steps):
    settings = CodexSettings(**{name: Path(path) for name, path in paths.items()})
    desk = Desk(Codex.prepare(settings))
    for step in steps:
        verb, _, rest = step.partition(" ")
        match verb:
            case "model:": await desk.turn(rest)
            case "operator:": sh(settings.workspace, rest)
            case "/commit": await desk.commit(rest)
            case "/sync": await desk.files.sync()
            case "apply": await desk.apply()
            case "die-before-writing-files": Files.change = lambda *_: os._exit(0)
            case _: raise ValueError(step)

anyio.run(main, *json.loads(sys.argv[1]))
"""

DRAFT = "operator: sed -i 's/^line 1$/debug/' app.py; echo draft > draft; rm gone"
FIX = "sed -i 's/^line 20$/fixed/' app.py"
MOVE_ON = "operator: echo new > new; git add new; git commit -qm New"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack("856b97e", tmp_path_factory.mktemp("release"))


@pytest.fixture
def repo(machine):
    return repository(machine.workspace, {"app.py": LINES, "gone": "old\n"})


@pytest.fixture
def after(machine, release):
    async def run(*steps):
        """Take the steps with the release, and open what it leaves with today's code."""
        paths = {"state_dir": machine.state, "workspace": machine.workspace}
        paths |= {"codex_home": machine.profile, "codex_bin": CODEX_BIN}
        command = [sys.executable, "-c", DRIVER, json.dumps([paths, steps], default=str)]
        await anyio.run_process(command, cwd=release, stderr=None)
        assert (machine.state / "records/alice/record.json").exists()
        return Desk(machine.prepare())

    return run


def lines_on(repo, branch):
    """The lines that the branch adds and removes."""
    patch = git(repo, "diff", "--unified=0", f"main...{branch}").splitlines()
    return [line for line in patch if line[0] in "+-" and line[:3] not in ("+++", "---")]


@pytest.mark.parametrize(
    ("script", "commits"),
    [
        (f"{FIX}; echo a > a", []),
        (f"echo a > a; git add a; git commit -qm Model; {FIX}", ["Model"]),
        (f"echo a > a; git add -A; git commit -qm Model; {FIX}", ["Model"]),
        (f"git switch -qc fix; echo a > a; git add a; git commit -qm Model; {FIX}", ["Model"]),
        (f"git stash -qu; {FIX}; echo a > a", []),
        (f"rm -rf .git; {FIX}; echo a > a", []),
    ],
    ids=["edits", "commit", "commit of all", "own branch", "stash of the operator's", "no .git"],
)
async def test_work_goes_home_without_the_operators(repo, after, script, commits):
    alice = await after(DRAFT, f"model: {script}")
    assert await alice.turn() == ""
    await alice.commit()
    assert subjects(repo, "main..codex/work") == ["Work", *commits]
    assert lines_on(repo, "codex/work") == ["+a", "-line 20", "+fixed"]
    assert "Requested-by: ada" in git(repo, "log", "-1", "codex/work")
    assert await alice.apply() == ["a", "app.py"]
    assert sh(repo, "sed -n '1p;$p' app.py; ls") == "debug\nfixed\na\napp.py\ndraft"


async def test_a_copy_with_no_work_follows_the_project(repo, after):
    alice = await after(DRAFT, "model: true", MOVE_ON)
    assert await alice.turn() == ""
    assert alice.sh("cat new draft; git status --short") == "new\ndraft"
    assert not await alice.workspace.has_work()


REVIEW = (
    "operator: git worktree add -q ../review codex/first; cd ../review; echo r > r; git add r; "
    "git commit -qm Review; git worktree remove ."
)


@pytest.mark.parametrize(
    ("steps", "commits"),
    [
        ([], []),
        ([MOVE_ON, "/sync"], []),
        ([MOVE_ON, "die-before-writing-files", "/sync"], []),
        ([REVIEW], ["Review"]),
        ([REVIEW, MOVE_ON, "/sync"], ["Review"]),
    ],
    ids=["committed", "synced", "move cut short", "reviewed", "reviewed and synced"],
)
async def test_a_branch_goes_on(repo, after, steps, commits):
    alice = await after(DRAFT, f"model: {FIX}", "/commit First", "model: echo b > b", *steps)
    await alice.turn("echo c > c")
    await alice.commit("Second")
    assert branches(repo) == ["codex/first"]
    made = git(repo, "log", "--no-merges", "--format=%s", "main..codex/first").splitlines()
    assert made == ["Second", *commits, "First"]
    reviewed = ["+r"] if commits else []
    assert lines_on(repo, "codex/first") == ["-line 20", "+fixed", "+b", "+c", *reviewed]
    assert (alice.copy / "new").exists() == (MOVE_ON in steps)
    assert alice.sh("git status --short") == ""


@pytest.mark.parametrize("steps", [[], [MOVE_ON, "/sync"]], ids=["applied", "applied and synced"])
async def test_applied_work_is_still_the_tasks_and_can_be_undone(repo, after, steps):
    alice = await after(DRAFT, f"model: {FIX}; echo a > a", "apply", *steps)
    assert await alice.apply() == []
    await alice.turn("rm a")
    assert await alice.apply() == ["a"]
    assert sh(repo, "sed -n '1p;$p' app.py; cat draft; test ! -e a") == "debug\nfixed\ndraft"
    await alice.commit()
    assert lines_on(repo, "codex/work") == ["-line 20", "+fixed"]


async def test_a_side_branch_and_a_stash_are_named_and_kept(repo, after):
    side = "git switch -qc side; echo s > s; git add s; git commit -qm Side; git switch -q main"
    alice = await after(f"model: {side}; {FIX}; git stash -q; echo a > a")
    said = await alice.commit()
    assert "the branch side" in said
    assert "the stash" in said
    assert await alice.workspace.remove_if_delivered(dry_run=False) is None
    await alice.turn("git cherry-pick side; git stash pop -q")
    await alice.commit()
    assert lines_on(repo, "codex/work") == ["+a", "-line 20", "+fixed", "+s"]


@pytest.mark.parametrize("checkout", ["HEAD~", "-b old HEAD~"])
async def test_an_old_checkout_is_not_work(repo, after, checkout):
    alice = await after(MOVE_ON, DRAFT, f"model: git checkout -q {checkout}; echo a > a")
    assert await alice.apply() == ["a"]
    assert names_in(repo) == [".git", "a", "app.py", "draft", "new"]


async def test_conflict_markers_stay_off_the_branch(repo, after):
    theirs = "operator: sed -i 's/^line 20$/theirs/' app.py; git commit -qam Theirs"
    alice = await after(f"model: {FIX}", theirs, "/sync")
    assert await conflicts(alice.commit()) == ["app.py"]
    await alice.turn("sed -i '/^[<=>]/d' app.py")
    await alice.commit()
    assert lines_on(repo, "codex/work") == ["+fixed"]


async def test_a_merge_half_done_can_be_finished(repo, after):
    side = "git switch -qc side; echo s > a; git add a; git commit -qm Side; git switch -q main"
    merge = "echo m > a; git add a; git commit -qm Main; git merge side || true"
    alice = await after(DRAFT, f"model: {side}; {merge}")
    with pytest.raises(SetupError, match="a merge"):
        await alice.commit()
    await alice.turn("echo both > a; git add a; git commit -qm Merge; sed -i 3d app.py")
    assert await alice.apply() == ["a", "app.py"]
    assert sh(repo, "cat a draft; head -3 app.py") == "both\ndraft\ndebug\nline 2\nline 4"


async def test_large_files_stay_pointers_on_the_branch(repo, after):
    sh(repo, "git lfs install --local; git lfs track '*.bin'; echo a > a.bin; echo b > b.bin")
    sh(repo, "git add .; git commit -m Large")
    alice = await after("model: echo c > c.bin", "/commit First", "model: echo more >> a.bin")
    assert alice.sh("cat a.bin b.bin c.bin") == "a\nmore\nb\nc"
    await alice.commit("Second")
    assert changes(repo, "codex/first") == ["M\ta.bin", "A\tc.bin"]
    assert git(repo, "show", "codex/first:a.bin").startswith("version https://git-lfs")
    assert sh(repo, "git switch -q codex/first; cat ?.bin; git status -s") == "a\nmore\nb\nc"


async def test_a_submodule_is_not_taken_for_work(machine, repo, after):
    library = repository(machine.home / "library", {"lib.py": "lib\n"})
    sh(repo, f"git -c protocol.file.allow=always submodule -q add {library} lib; git commit -m Lib")
    alice = await after(f"model: {FIX}")
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tapp.py"]
    await alice.turn("echo mended > lib/lib.py")
    assert await alice.apply() == ["app.py", "lib/lib.py"]


@pytest.mark.parametrize("has_git_now", [False, True])
async def test_the_work_on_a_plain_folder_goes_home(machine, after, has_git_now):
    folder = put(machine.workspace / "app.py", LINES).parent
    alice = await after(f"model: {FIX}; git commit -qam Model; echo a > a")
    put(folder / "new", "new\n")
    if has_git_now:
        sh(folder, "git init -qb main; git add .; git commit -m Begin")
        await alice.commit()
        assert lines_on(folder, "codex/work") == ["+a", "-line 20", "+fixed"]
    assert await alice.apply() == ["a", "app.py"]


@pytest.mark.parametrize("then", ["true", "git switch -q main"])
async def test_a_copy_begun_on_anothers_branch_delivers_only_its_own_work(repo, after, then):
    sh(repo, "git switch -qc codex/bobs; echo b > b; git add b; git commit -qm Unreviewed")
    alice = await after(f"model: {FIX}", f"operator: {then}")
    await alice.commit()
    assert subjects(repo, "main..codex/work") == ["Work"]
    assert changes(repo, "codex/work") == ["M\tapp.py"]


async def test_a_task_stays_on_the_branch_that_it_began_on(repo, after):
    sh(repo, "git switch -qc feature; echo f > f; git add f; git commit -qm Feature")
    alice = await after(f"model: {FIX}", "operator: git switch -q main")
    assert "feature" in await alice.commit()
    assert subjects(repo, "feature..codex/work") == ["Work"]


async def test_a_record_that_a_power_cut_emptied_loses_no_work(machine, repo, after):
    alice = await after(DRAFT, "model: echo a > a; git add a; git commit -qm Model; echo b > b")
    put(machine.state / "records/alice/record.json")
    await alice.commit()
    assert subjects(repo, "main..codex/work") == ["Work", "Model"]
    assert lines_on(repo, "codex/work") == ["+a", "+b"]


async def test_a_branch_whose_copy_was_deleted_goes_on(repo, after):
    alice = await after(DRAFT, f"model: {FIX}", "/commit First")
    shutil.rmtree(alice.copy)
    await alice.turn("echo a > a")
    await alice.commit("Second")
    assert subjects(repo, "main..codex/first") == ["Second", "First"]
    assert lines_on(repo, "codex/first") == ["+a", "-line 20", "+fixed"]
