"""How a copy is stored: over a shared layer or whole, with shared history, or as a spare."""

import shutil

import anyio
import pytest

from connector_codex.runtime.sandbox.overlay import MountNamespace
from connector_codex.runtime.workspace import idle_copies
from connector_codex.runtime.workspace.checkout import layers, shared_history
from connector_codex.system.disk import NoSpace
from tests.runtime.sandbox.apart import apart
from tests.runtime.workspace.desk import Desk, changes, commit, desk, sh
from tests.support.machine import git, names_in, put, repository
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

PACKAGES = ["a", "b", "c", "d"]


@pytest.fixture
def repo(machine, monkeypatch):
    """A project that counts as large in every way."""
    monkeypatch.setattr(layers, "LARGE_FILES", 2)
    monkeypatch.setattr(shared_history, "WORTH_SHARING", 0)
    monkeypatch.setattr(idle_copies, "WORTH_A_SPARE", 1)
    monkeypatch.setattr(idle_copies, "PAUSE", 0)
    repo = repository(machine.workspace, {"app.py": "one\n", "src/a": "", "package.json": "{}"})
    for name in PACKAGES:
        put(repo / "node_modules" / name / "index.js", name)
    return repo


@pytest.fixture(params=["overlays", "no overlays"])
def has_overlays(request, monkeypatch):
    if request.param == "no overlays":
        monkeypatch.setattr("connector_codex.runtime.sandbox.overlay._MOUNT", "false")
    return request.param == "overlays"


async def test_each_scope_has_dependencies_of_its_own_and_gets_them_back(
    machine, repo, has_overlays
):
    put(repo / "node_modules/a/.env", "CANARY")
    async with machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        output = await alice.run(
            "cat node_modules/*/*; git mv src lib; rm -r node_modules/[abc]; ls"
        )
        assert "abcd" in output
        assert "\nlib\n" in output
        assert "abcd" in await bob.run("cat node_modules/*/*; (sleep 600 >/dev/null 2>&1 &)")
        assert (bob.copy / "node_modules").exists() is not has_overlays

        commit(repo, {"app.py": "two\n"})
        assert "two\n" in await bob.run("cat app.py; mkdir node_modules/own; : >node_modules/own/a")
        assert bob.workspace.sandbox.is_busy
        assert "up to date" in await bob.files.sync()
        put(repo / "node_modules/e/index.js", "e")
        assert "abcde" in await bob.run("cat node_modules/*/*")
        assert bob.minder.told[-1].endswith("is gone: own.")

        assert "Copied node_modules" in await alice.files.sync()
        assert "abcde" in await alice.run(
            "cat node_modules/*/*; rm -r node_modules/a; : >package.json"
        )
        assert "Copied" not in await alice.files.sync()
        await alice.run("rm -rf node_modules; mkdir -p node_modules/a")
        assert "Copied node_modules" in await alice.files.new()
        assert "abcde" in await alice.run("cat node_modules/*/*")
        await alice.commit("Work")
        await peer.codex.workspaces.tidy()
    assert changes(repo, "codex/work") == ["A\tlib/a", "M\tpackage.json", "D\tsrc/a"]
    assert len([*machine.state.glob("layers/*/*")]) == (1 if has_overlays else 0)
    assert machine.state_files_holding("CANARY") == []


def installed(each, script):
    """Run a script where the copy has its layer, as a command would."""
    return sh(each.workspace._checkout._copy.view, script)


async def test_a_copy_follows_every_change_to_what_git_ignores(machine, repo, has_overlays):
    one_date = "touch -d 1985-10-26 node_modules/a/index.js"
    sh(repo, f"echo 'vendor\n*.node' >.git/info/exclude; {one_date}")
    sh(repo, "mkdir old vendor; touch old/a.node vendor/kept vendor/dropped vendor/third")
    alice = await desk(machine)
    sh(repo, f"rm -r old; printf A >new; mv new node_modules/a/index.js; {one_date}")
    sh(repo, "printf B >node_modules/b/index.js; rm vendor/dropped; git add -f vendor")
    sh(repo, "echo '*.node' >.git/info/exclude; git commit -qm Vendor")
    await alice.turn()
    assert installed(alice, "cat node_modules/*/*; ls -d old vendor/* || :").split() == [
        "ABcdvendor/kept",
        "vendor/third",
    ]
    await alice.turn("touch vendor/new")
    await alice.commit()
    assert changes(repo, "codex/work") == ["A\tvendor/new"]


async def test_sync_mends_single_files_and_keeps_work_or_tells_of_a_loss(
    machine, repo, has_overlays
):
    sh(repo, "cd node_modules; mkdir .bin; ln -s ../a/index.js .bin/a; touch a/.env c/more")
    put(repo / "node_modules/d/package.json", '{"version": "1"}')
    alice = await desk(machine)
    installed(alice, "cd -P node_modules; mkdir own .tmp; touch own/a .tmp/a .package-lock.json")
    assert "Copied" not in await alice.sync()
    installed(alice, "sed -i s/1/22/ node_modules/d/package.json")
    assert "is gone: d, own." in await alice.sync()
    await alice.turn()
    installed(alice, "echo patched >node_modules/b/index.js; git add -f node_modules/b/index.js")
    installed(alice, "echo generated >node_modules/c/more")
    assert "Copied" not in await alice.sync()
    installed(alice, "rm -r node_modules/.bin")
    assert "Copied" in await alice.sync()
    await alice.turn()
    assert installed(alice, "cat node_modules/.bin/a node_modules/b/index.js") == "apatched"


async def test_new_restores_dependencies_under_work_and_leaves_no_stale_output(machine, repo):
    commit(repo, {"Makefile": "out/a: app.py\n\tcp app.py out/a\n", ".gitignore": "out"})
    sh(repo, "mkdir out; touch out/b out/c; make")
    alice = await desk(machine, include=(repo / "out",))
    await alice.turn("echo mine >app.py")
    sh(repo, "rm out/a; make; mkdir node_modules/e; printf e >node_modules/e/index.js")
    await Desk(alice.codex, "bob").turn()
    await alice.codex.workspaces.tidy()
    assert installed(alice, "cat node_modules/*/*") == "abcd"
    assert "Copied" not in await alice.new()
    installed(alice, "rm -r node_modules/a")
    assert "Copied node_modules" in await alice.new()
    await alice.turn()
    assert installed(alice, "make -s; cat node_modules/*/* out/a") == "abcdemine"


async def test_a_copy_is_mounted_once_and_overlays_are_tried_once(machine, repo, monkeypatch):
    put(machine.home / ".npm/_cacache/a")
    await (await desk(machine)).workspace.close()
    mounts, create = [], MountNamespace.create
    monkeypatch.setattr(MountNamespace, "create", lambda *a: mounts.append(a) or create(*a))
    alice = Desk(machine.prepare(caches=True))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(alice.workspace.provide)
        tasks.start_soon(alice.workspace.provide)
    assert [overlays[0].upper.name for (overlays,) in mounts] == ["upper", "alice"]


@apart
async def test_an_ordinary_user_has_dependencies_both_ways(machine, repo, has_overlays):
    async with machine.running() as peer:
        alice = await peer.open()
        assert "abcd" in await alice.run("cat node_modules/*/*; rm -r node_modules; : >new")
        assert "Copied node_modules" in await alice.files.sync()
        assert "abcd" in await alice.run("cat node_modules/*/*")
        assert (alice.copy / "node_modules").exists() is not has_overlays
        assert "1 file (new)" in await alice.files.discard()
    assert not [*machine.state.glob("records/*/files"), *machine.state.glob("drafts/*")]


async def test_a_copy_outlives_its_layer_its_shared_history_and_overlays(
    machine, repo, monkeypatch
):
    await machine.run("echo mine > app.py; git commit -qam Mine; mkdir node_modules/.cache")
    shutil.rmtree(machine.state / "layers")
    shutil.rmtree(machine.state / "packs")
    look = "cat node_modules/*/* app.py; git log --format=%s"
    assert "abcdmine\nMine\nBegin\n" in await machine.run(look)
    monkeypatch.setattr("connector_codex.runtime.sandbox.overlay._MOUNT", "false")
    assert "abcdmine\nMine\nBegin\n" in await machine.run(look)


async def test_shared_history_is_read_only_and_lacks_what_was_amended_away(machine, repo):
    commit(repo, {"key": "CANARY"})
    async with machine.running() as peer:
        alice = await peer.open("alice")
        shared = "$(cat .git/objects/info/alternates)"
        assert "Read-only" in await alice.run(f"touch {shared}/pack/x")
        assert not [*alice.copy.glob(".git/objects/pack/*.pack")]
        sh(repo, "git rm -q key; touch other; git add other; git commit -q --amend -m Mended")
        output = await (await peer.open("bob")).run(
            f"git cat-file --batch-all-objects --batch; ls {shared}/.. | wc -l"
        )
    assert "Mended" in output
    assert "CANARY" not in output
    assert "\n1\nend-of" in output


async def test_dependencies_come_back_beneath_a_folder_that_was_made_anew(machine, repo):
    commit(repo, {"web/app.js": ""})
    sh(repo, "cp -r node_modules web")
    async with machine.running() as peer:
        alice = await peer.open()
        await alice.run("rm -r web; git checkout web")
        assert "Copied web/node_modules" in await alice.files.sync()
        assert "abcd" in await alice.run("cat web/node_modules/*/*")


async def test_a_linked_node_modules_is_copied_and_no_other_link_is(machine):
    repo = repository(machine.workspace, {"web/app.js": ""})
    put(machine.home / "main/node_modules/a/index.js", "a")
    put(machine.home / "private/key", "CANARY")
    sh(repo, "ln -s ../main/node_modules node_modules; ln -s ../../private web/node_modules")
    alice = await desk(machine)
    assert not (alice.copy / "node_modules").is_symlink()
    assert alice.read("node_modules/a/index.js") == "a"
    assert machine.state_files_holding("CANARY") == []


async def test_included_output_is_not_rebuilt_and_never_stands_in_for_a_newer_source(machine):
    rule = "out/%: %.in\n\tcp $< $@\nall: out/a out/b\n"
    repo = repository(
        machine.workspace, {"Makefile": rule, "a.in": "", "b.in": "", ".gitignore": "out"}
    )
    sh(repo, "mkdir out; touch -d 2001-01-01 *.in; make all")
    alice = await desk(machine, include=(repo / "out",))
    assert "Nothing to be done" in alice.sh("make all")
    await alice.turn("echo mine > a.in; touch -d 2002-01-01 a.in")
    sh(repo, "echo theirs > b.in; git commit -qam B; make all")
    await alice.sync()
    assert alice.sh("make all >/dev/null; cat out/a out/b") == "mine\ntheirs"


async def test_a_scope_takes_the_spare_and_gets_nothing_that_has_gone(machine, repo):
    spare = machine.state / "copies" / idle_copies.SPARE
    sh(repo, "git switch -qc private; echo CANARY >plan; git add plan; git commit -qm Plan")
    sh(repo, "echo CANARY draft >draft; echo '*.node' >.git/info/exclude; echo CANARY >a.node")
    async with machine.running() as peer, anyio.create_task_group() as tasks:
        tasks.start_soon(peer.codex.workspaces.idle.run)
        await eventually(spare.exists)
        made = spare.stat().st_ino
        sh(repo, "rm draft a.node; git switch -qc next main; echo two >app.py; git commit -qam Two")
        alice = await peer.open()
        seen = await alice.run("cat *; git cat-file --batch-all-objects --batch; git status")
        assert ("CANARY" in seen, "Begin" in seen, "tree clean" in seen) == (False, True, True)
        output = await alice.run("cat node_modules/*/* app.py; git branch --show-current; : >new")
        assert "abcdtwo\nnext\n" in output
        assert alice.copy.stat().st_ino == made
        await alice.commit("Work")
        await eventually(spare.exists)
        assert not (spare / "new").exists()
        tasks.cancel_scope.cancel()
    assert git(repo, "diff", "--name-only", "next", "codex/work") == "new"


async def test_no_spare_has_old_refs_or_settings_and_an_idle_copy_goes(machine, repo, monkeypatch):
    spare = machine.state / "copies" / idle_copies.SPARE
    put(spare / "left by an earlier start")
    git(repo, "branch", "feature")
    codex = machine.prepare(allow_refs=("feature",))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(codex.workspaces.idle.run)
        await eventually((spare / "app.py").exists)
        sh(repo, "git switch -q feature; git commit -qm Newer --allow-empty; git switch -q main")
        alice = Desk(codex)
        await alice.turn()
        assert alice.sh("git log -1 --format=%s feature; git status --short") == "Newer"
        monkeypatch.setattr(idle_copies, "IDLE", 0)
        await Desk(codex, "bob").turn()
        await eventually(lambda: not alice.copy.exists())
        tasks.cancel_scope.cancel()


async def test_only_copies_with_nothing_but_caches_go_when_room_is_needed(machine, monkeypatch):
    repo = repository(machine.workspace, {"app.py": "", ".gitignore": "out\n"})
    put(repo / "node_modules/a/index.js")
    scripts = {
        "caches": "for at in __pycache__ node_modules/.cache; do mkdir $at; touch $at/a; done",
        "built": "mkdir out; touch out/a out/CACHEDIR.TAG",
        "edited": "echo two > app.py",
        "stashed": "echo two > app.py; git stash -q",
        "result": "touch out",
        "installed": "touch node_modules/b",
    }
    codex = machine.prepare()
    for scope, script in scripts.items():
        await (each := Desk(codex, scope)).turn()
        each.sh(script)
        put(machine.state / "scratch" / scope / ".cache/go-build/a")
        put(machine.state / "scratch" / scope / "notes")
    put(machine.home / "elsewhere/_cacache/a")
    (machine.state / "scratch/caches/.npm").symlink_to(machine.home / "elsewhere")
    working = Desk(codex, "working")
    await working.turn()
    await working.workspace.begin_turn()

    def full_until_one_goes(state):
        if (state / "copies/caches").exists():
            raise NoSpace

    monkeypatch.setattr("connector_codex.system.disk.require_spare_space", full_until_one_goes)
    await Desk(codex, "new").turn()
    gone = {"caches", "built"}
    assert {*names_in(machine.state / "copies")} == {*scripts, "new", "working"} - gone
    assert {at.parts[-3] for at in machine.state.glob("scratch/*/.cache/*")} == {*scripts} - gone
    assert (machine.state / "scratch/caches/notes").exists()
    assert (machine.home / "elsewhere/_cacache/a").exists()
