"""What a scope's copy holds, and the projects that one can be made of."""

import os
import shutil

import pytest

from connector_codex.errors import SetupError
from connector_codex.settings import WorkspaceMode
from tests.runtime.workspace.desk import Desk, changes, commit, contents, desk, sh
from tests.support.machine import git, names_in, program, put, repository

EVERY_OBJECT = "git --no-replace-objects cat-file --batch-all-objects --batch"
SUBMODULE = "git -c protocol.file.allow=always submodule"


async def test_a_copy_has_the_history_and_the_uncommitted_work_and_leaves_no_trace(machine):
    repo = repository(machine.workspace, {"edited": "one\n", "deleted": "", "moved": "m"})
    sh(repo, "git tag -a v1 -m v1; git commit -q --allow-empty -m Second")
    sh(repo, "git switch -qc other; echo CANARY > o; git add o; git commit -qm o; git switch main")
    git(repo, "remote", "add", "origin", "https://ada:CANARY@example.invalid/repo")
    sh(repo, "echo two > edited; rm deleted; echo 1 > new; echo 2 > staged; git add staged")
    before = contents(repo)
    async with machine.running() as peer:
        talk = await peer.open()
        output = await talk.run(
            "git log --format=%s; git describe; git status -s; git diff --name-status HEAD^",
            "cat edited",
            f"grep -r CANAR .; {EVERY_OBJECT} | grep -a CANAR",
        )
    assert "(not part of this task)\nSecond\nBegin\nv1-2-g" in output
    assert "\nD\tdeleted\nM\tedited\nA\tnew\nA\tstaged\n" in output
    assert "\ntwo\n" in output
    assert "CANARY" not in output
    assert contents(repo) == before


async def test_nothing_in_the_operators_git_settings_is_run(machine):
    repo = repository(machine.workspace, {"app.py": "one\n", ".gitattributes": "*.txt filter=x\n"})
    commit(repo, {"a.txt": "a\n"})
    mark = program(machine.folder / "mark", f"touch {machine.folder}/ran; cat")
    for hook in ("reference-transaction", "post-checkout", "post-index-change"):
        program(repo / ".git/hooks" / hook, f"touch {machine.folder}/ran")
    for name in ("core.fsmonitor", "filter.x.clean", "filter.x.smudge", "diff.external"):
        git(repo, "config", name, mark)
    put(repo / "a.txt", "b\n")
    alice = await desk(machine, "echo two > app.py")
    assert "+two" in await alice.diff()
    assert "Committed" in await alice.commit()
    alice.sh("echo new > b.txt")
    assert await alice.apply() == ["app.py", "b.txt"]
    assert not (machine.folder / "ran").exists()


async def test_of_what_git_ignores_only_dependencies_and_what_is_included_come(machine):
    ignored = "node_modules\nenv/\ndist\ndata\n*.key\n"
    repo = repository(machine.workspace, {".gitignore": ignored, "web/app.js": ""})
    put(machine.home / ".config/git/ignore", "notes\n")
    put(repo / ".git/info/exclude", "private\n")
    wanted = ["web/node_modules/a/index.js", "env/pyvenv.cfg", "data/small/rows"]
    for name in (*wanted, "dist/out", "data/large", "a.key", "notes", "private"):
        put(repo / name, "text")
    program(repo / "web/node_modules/a/cli", "echo ran")
    (repo / "web/node_modules/bin").symlink_to("a/cli")
    alice = await desk(machine, include=(repo / "data/small",))
    assert names_in(alice.copy) == [".git", ".gitignore", "data", "env", "web"]
    assert names_in(alice.copy / "data") == ["small"]
    assert [alice.read(name) for name in wanted] == ["text"] * 3
    assert alice.sh("web/node_modules/bin; git status --short") == "ran"
    assert await alice.diff() == "No changes."


async def test_dependencies_are_renewed_when_the_operators_change_and_not_otherwise(machine):
    repo = repository(machine.workspace)
    put(repo / "node_modules/a/index.js")
    alice = await desk(machine, "mkdir node_modules/mine")
    put(repo / "node_modules/.cache/x")
    commit(repo, {"app.py": "two\n"})
    await alice.turn()
    assert names_in(alice.copy / "node_modules") == ["a", "mine"]
    put(repo / "node_modules/b/index.js")
    assert "stopped: node_modules." in await alice.turn()
    assert names_in(alice.copy / "node_modules") == ["a", "b"]
    alice.sh("rm -r node_modules")
    await alice.new()
    assert (alice.copy / "node_modules/b").exists()


async def test_sync_says_when_it_has_replaced_dependencies(machine):
    repo = repository(machine.workspace)
    put(repo / "node_modules/a/index.js")
    alice = await desk(machine, "echo work > mine")
    put(repo / "node_modules/b/index.js")
    first, second = [await alice.sync() for _ in range(2)]
    assert ("node_modules" in first, "stopped" in first) == (True, True)
    assert second == "This conversation's copy is up to date with main."
    assert "stopped: node_modules." in await Desk(alice.codex).turn()
    assert "node_modules" not in await alice.turn()


async def test_env_files_come_only_as_committed(machine):
    repo = repository(machine.workspace, {".env.test": "A=1\n", "api/.env": "B=1\n"})
    for name in (".env.test", "api/.env", ".env", "web/.env.local", "node_modules/a/.env"):
        put(repo / name, "CANARY")
    put(repo / "node_modules/a/.git/config", "url = https://CANARY@example.invalid")
    alice = await desk(machine)
    assert alice.read(".env.test") + alice.read("api/.env") == "A=1\nB=1\n"
    assert (alice.copy / "node_modules/a").is_dir()
    assert machine.state_files_holding("CANARY") == []
    assert "CANARY" not in alice.sh(EVERY_OBJECT)


async def test_the_peers_secrets_are_not_in_a_copy_nor_its_history_and_stay_on_a_branch(machine):
    secrets = ["peer.creds", ".cotal/seed", "sub/.cotal/seed"]
    repo = repository(machine.workspace, {name: f"CANARY old {name}" for name in secrets})
    commit(repo, {"app.py": "one\n"} | {name: f"CANARY {name}" for name in secrets})
    others = [put(repo / name, "CANARY") for name in ("loose.creds", "node_modules/a.creds")]
    put(repo / "node_modules/.cotal/seed", "CANARY")
    alice = await desk(machine, secrets=(repo / "peer.creds", *others))
    commit(repo, {"peer.creds": "CANARY newer"})
    await alice.turn()
    assert contents(alice.copy, without=[".git"]) == {"app.py": b"one\n", "node_modules": False}
    assert "CANARY" not in alice.sh(EVERY_OBJECT)
    assert alice.sh("git status --short") == ""
    assert "+one" in alice.sh("git log -p; git gc -q; git log --stat")
    alice.sh("echo two > app.py; git commit -qam Two")
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tapp.py"]


async def test_a_file_that_becomes_a_secret_later_is_kept_from_later_copies(machine):
    repo = repository(machine.workspace, {"app.py": "", "peer.creds": "CANARY"})
    await desk(machine)
    bob = Desk(machine.prepare(secrets=(repo / "peer.creds",)), "bob")
    await bob.turn()
    assert "CANARY" not in bob.sh(EVERY_OBJECT)


@pytest.mark.parametrize("mode", [WorkspaceMode.COPY, WorkspaceMode.ISOLATED])
async def test_a_file_with_the_same_content_as_a_withheld_one_is_whole(machine, mode):
    repository(machine.workspace, {".cotal/agents/a.md": "Be kind.\n", "a.md": "Be kind.\n"})
    alice = await desk(machine, workspace_mode=mode)
    assert alice.read("a.md") == "Be kind.\n"


async def test_a_submodules_files_are_there_and_a_change_to_them_is_applied_not_committed(machine):
    library = repository(machine.folder / "library", {"lib.py": "lib\n"})
    repo = repository(machine.workspace)
    sh(repo, f"{SUBMODULE} add {library} lib; {SUBMODULE} add {library} unused; git commit -m Add")
    sh(repo, "git submodule deinit unused")
    alice = await desk(machine, "echo two > app.py")
    assert alice.read("lib/lib.py") == "lib\n"
    assert names_in(alice.copy / "lib") == [".git", "lib.py"]
    assert (
        alice.sh("git submodule -q update --init lib; git status -s; git commit -qam Two")
        == " M app.py"
    )
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tapp.py"]
    alice.sh("echo mended > lib/lib.py")
    with pytest.raises(SetupError, match=r"lib/lib\.py is in a submodule.*cotal-codex apply"):
        await alice.commit()
    await alice.apply()
    assert (repo / "lib/lib.py").read_text() == "mended\n"


async def test_large_files_are_read_whole_and_committed_as_git_lfs_keeps_them(machine):
    repo = repository(machine.workspace)
    sh(repo, "git lfs install --local; git lfs track '*.bin'; echo big > a.bin; echo b > b.bin")
    sh(repo, "git add .; git commit -m Large")
    async with machine.running() as peer:
        talk = await peer.open()
        output = await talk.run("cat a.bin; git status --short; echo more >> a.bin; echo c > c.bin")
        assert "big\nend-of" in output
        assert " big\n+more\n" in await talk.diff()
        await talk.commit("Work")
        commit(repo, {"app.py": "two\n"})
        await talk.files.sync()
        assert "big\nmore\nb\nc\n" in await talk.run("cat a.bin b.bin c.bin; echo d >> c.bin")
        await talk.commit()
    assert changes(repo, "codex/work") == ["M\ta.bin", "A\tc.bin"]
    assert git(repo, "show", "codex/work:a.bin").startswith("version https://git-lfs")
    assert sh(repo, "git switch -q codex/work; cat a.bin c.bin; git status -s") == "big\nmore\nc\nd"


async def test_a_monorepos_subfolder_has_the_rest_as_committed(machine):
    repo = repository(machine.workspace, {"api/app.py": "one\n", "lib/a.py": "lib\n"})
    sh(repo, "echo CANARY > lib/a.py; echo CANARY > lib/new; echo draft > api/draft")
    put(repo / "node_modules/a/index.js", "hoisted\n")
    async with machine.running(workspace=repo / "api") as peer:
        talk = await peer.open()
        output = await talk.run("cat draft ../lib/* ../node_modules/a/*; echo two > app.py")
        assert "draft\nlib\nhoisted\n" in output
        assert "+++ b/app.py" in await talk.diff(path="app.py")
        await talk.commit("Work")
        assert await talk.files.apply() == ["app.py"]
    assert changes(repo, "codex/work") == ["M\tapi/app.py"]
    assert (repo / "api/app.py").read_text() == "two\n"


@pytest.mark.parametrize(
    "making",
    [
        "git -C origin worktree add -q -b side ../home/project",
        "git clone -q --depth 1 file://$PWD/origin home/project",
        "git clone -q origin home/project; git -C home/project switch -q --detach",
        "git -C origin config uploadpack.allowFilter true; "
        "git clone -q --filter=blob:none file://$PWD/origin home/project",
        "cd home/project; git init -q --object-format=sha256; echo two > app.py; git add .; "
        "git commit -qm Second",
    ],
    ids=["linked worktree", "shallow", "detached", "partial", "sha256"],
)
async def test_work_comes_home_from_any_kind_of_checkout(machine, making):
    commit(repository(machine.folder / "origin"), {"app.py": "two\n"}, "Second")
    repo = machine.workspace
    sh(machine.folder, making)
    alice = await desk(machine)
    commit(repo, {"later": ""}, "Third")
    await alice.turn("echo three > app.py")
    assert alice.sh("git log --format=%s").startswith("Third\nSecond")
    await alice.commit()
    assert git(repo, "rev-parse", "codex/work^") == git(repo, "rev-parse", "HEAD")
    assert git(repo, "show", "codex/work:app.py") == "three"
    git(repo, "fsck")


@pytest.mark.parametrize("making", ["", "echo one > a", "git init -q; echo one > a"])
async def test_a_folder_with_no_git_or_no_commit_is_followed_and_takes_work(machine, making):
    folder = machine.workspace
    sh(folder, making)
    before = names_in(folder)
    alice = await desk(machine)
    put(folder / "later", "one\n")
    await alice.turn("echo new > new")
    assert {*names_in(alice.copy)} == {*before, ".git", "later", "new"}
    assert (await alice.diff()).count("+++") == 1
    if ".git" in before:
        await alice.commit()
        assert git(folder, "ls-tree", "--name-only", "codex/work") == "new"
    else:
        with pytest.raises(SetupError, match=r"not in a git repository.*cotal-codex apply"):
            await alice.commit()
    assert await alice.apply() == ["new"]
    assert {*names_in(folder)} == {*before, "later", "new"}


async def test_work_in_a_folder_with_no_git_outlives_the_operators_first_commit(machine):
    put(machine.workspace / "app.py", "one\n")
    alice = await desk(machine, "echo two > app.py")
    repo = repository(machine.workspace, {"other": ""})
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tapp.py"]


async def test_links_pipes_odd_owners_and_closed_folders_stop_nothing(machine):
    repo = repository(machine.workspace, {"app.py": "", "closed/a": "a\n", "swapped/a": "a\n"})
    put(machine.home / "secrets/a", "CANARY")
    sh(repo, "rm -r swapped; mkdir -p node_modules/shut shut; mkfifo pipe node_modules/pipe")
    sh(repo, "ln -s ../secrets swapped; ln -s loop loop; ln -s ../../secrets node_modules/out")
    if os.getuid() == 0:
        sh(repo, "chown -hR 4321:4321 .")
    sh(repo, "chmod 0 closed shut node_modules/shut")
    alice = await desk(machine, "echo two > app.py")
    assert alice.read("closed/a") == "a\n"
    assert alice.sh("readlink swapped loop") == "../secrets\nloop"
    assert machine.state_files_holding("CANARY") == []
    assert "1 file changed" in await alice.commit()


async def test_odd_file_names_go_there_and_back(machine):
    odd = ["-rf", "a b", "new\nline", "é*[x]", ':(top)"q"', "back\\slash", os.fsdecode(b"\xff")]
    repo = machine.workspace
    for name in odd:
        put(repo / name, "one\n")
    sh(repo, "git init -qb main; git add .; git commit -qm Begin")
    alice = await desk(machine)
    for name in odd:
        put(alice.copy / name, "two\n")
    assert (await alice.diff(path="é*[x]")).count("+two") == 1
    assert "7 files changed" in await alice.commit()
    assert await alice.apply() == sorted(odd)
    assert {(repo / name).read_text() for name in odd} == {"two\n"}


@pytest.mark.parametrize(
    "setting",
    [
        "true",
        "git config core.autocrlf true",
        "echo '* text eol=crlf' > .gitattributes",
        "echo '* text eol=crlf' > .git/info/attributes",
        "echo '* text eol=crlf' > ../rules; git config core.attributesFile ../rules",
    ],
)
async def test_line_endings_are_kept_as_the_project_keeps_them(machine, setting):
    repo = machine.workspace
    sh(repo, rf"git init -qb main; {setting}; printf 'a\r\nb\r\n' > f; git add .; git commit -m A")
    alice = await desk(machine)
    assert alice.sh("git status --short") == ""
    alice.sh("sed -i s/b/c/ f")
    assert "1 insertion(+), 1 deletion(-)" in await alice.commit()
    await alice.apply()
    assert (repo / "f").read_bytes() == b"a\r\nc\r\n"
    assert git(repo, "diff", "codex/work") == ""


async def test_an_isolated_copy_has_only_what_is_committed_or_included(machine):
    repo = repository(machine.workspace, {"app.py": "one\n", ".gitignore": "data\n"})
    for name in ("app.py", "draft", "node_modules/a", "data/rows", "notes"):
        put(repo / name, "uncommitted")
    included = (repo / "data", repo / "notes")
    alice = await desk(machine, workspace_mode=WorkspaceMode.ISOLATED, include=included)
    assert names_in(alice.copy) == [".git", ".gitignore", "app.py", "data", "notes"]
    assert alice.read("app.py") == "one\n"
    alice.sh("echo two > app.py; git add -A; git commit -qm Two")
    await alice.commit()
    assert changes(repo, "codex/work") == ["M\tapp.py"]


async def test_a_scope_that_only_talks_costs_no_copy(machine):
    repository(machine.workspace)
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.chat()
        assert await talk.diff() == "No changes."
        assert await talk.commit() == "Nothing to commit."
        await talk.files.sync()
        await talk.files.new()
        assert not talk.copy.exists()


async def test_a_deleted_copy_is_made_again_and_from_its_branch_if_it_has_one(machine):
    repository(machine.workspace)
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.run("echo lost > app.py")
        shutil.rmtree(talk.copy)
        assert await talk.files.status() == "as the project has them"
        assert "one\n" in await talk.run("cat app.py; echo kept > app.py")
        await talk.commit("Work")
        shutil.rmtree(talk.copy)
        assert "+kept" in await talk.diff()
        assert "kept\nWork\n" in await talk.run("cat app.py; git log -1 --format=%s")
