"""How a copy is stored: over a shared layer or whole, with shared history, or as a spare."""

import shutil

import anyio
import pytest

from connector_codex.runtime.workspace import idle_copies
from connector_codex.runtime.workspace.checkout import layers, shared_history
from connector_codex.system.disk import NoSpace
from tests.runtime.sandbox.apart import apart
from tests.runtime.workspace.desk import Desk, changes, commit, desk, sh
from tests.support.machine import git, names_in, put, repository
from tests.support.waiting import eventually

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
    await machine.run("echo mine > app.py; git commit -qam Mine")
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


async def test_a_scope_takes_the_spare_and_brings_it_up_to_date(machine, repo):
    spare = machine.state / "copies" / idle_copies.SPARE
    async with machine.running() as peer, anyio.create_task_group() as tasks:
        tasks.start_soon(peer.codex.workspaces.idle.run)
        await eventually(spare.exists)
        made = spare.stat().st_ino
        sh(repo, "git switch -qc next; echo two > app.py; git commit -qam Two")
        alice = await peer.open()
        output = await alice.run("cat node_modules/*/* app.py; git branch --show-current; : >new")
        assert "abcdtwo\nnext\n" in output
        assert alice.copy.stat().st_ino == made
        await alice.commit("Work")
        await eventually(spare.exists)
        assert not (spare / "new").exists()
        tasks.cancel_scope.cancel()
    assert git(repo, "diff", "--name-only", "next", "codex/work") == "new"


async def test_only_copies_with_nothing_but_caches_go_when_room_is_needed(machine, monkeypatch):
    repo = repository(machine.workspace, {"app.py": "", ".gitignore": "out\n"})
    put(repo / "node_modules/a/index.js")
    scripts = {
        "caches": "for at in __pycache__ node_modules/.cache; do mkdir $at; touch $at/a; done",
        "edited": "echo two > app.py",
        "stashed": "echo two > app.py; git stash -q",
        "result": "touch out",
        "installed": "touch node_modules/b",
    }
    codex = machine.prepare()
    for scope, script in scripts.items():
        await (each := Desk(codex, scope)).turn()
        each.sh(script)
    working = Desk(codex, "working")
    await working.turn()
    await working.workspace.begin_turn()

    def full_until_one_goes(state):
        if (state / "copies/caches").exists():
            raise NoSpace

    monkeypatch.setattr("connector_codex.system.disk.require_spare_space", full_until_one_goes)
    await Desk(codex, "new").turn()
    assert {*names_in(machine.state / "copies")} == {*scripts, "new", "working"} - {"caches"}
