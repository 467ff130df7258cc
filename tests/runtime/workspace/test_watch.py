"""Noticing changes: by inotify, by a scan, and in a snapshot that reads only what changed."""

import os
import random
from pathlib import Path

import pytest

from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace import fingerprints, project, watch
from connector_codex.runtime.workspace.checkout import layers
from connector_codex.runtime.workspace.fingerprints import Fingerprints
from tests.runtime.workspace.desk import desk, sh
from tests.support.machine import ADA, put, repository

CHANGES = [
    "echo more >> a/file",
    "echo other > new; mv new a/file",
    "chmod +x a/file",
    "mkdir -p b/c; touch b/c/d",
    "echo deep >> b/c/d",
    "mv b e",
    "echo moved >> e/c/d",
    "rm -r e",
]


@pytest.mark.parametrize("way", ["inotify", "not local", "too many folders"])
async def test_every_change_is_seen_once_and_a_skipped_one_never(folder, monkeypatch, way):
    if way == "not local":
        monkeypatch.setattr(watch, "_is_local", lambda path: False)
    elif way == "too many folders":
        monkeypatch.setattr(watch._inotify(), "_most", 0)
    for name in ("a/file", "built/out", "a/cache/x"):
        put(folder / name)
    watching, skipped = watch.FolderWatcher([folder], tick=0), {f"{folder}/built", "cache"}
    assert await watching.changes(skipped) is None
    for change in CHANGES:
        sh(folder, change)
        assert await watching.changes(skipped) != set(), change
        sh(folder, "echo more >> built/out; touch a/cache/y")
        assert await watching.changes(skipped) == set(), change
    assert await watching.changes({"cache"}) is None


async def test_a_folder_is_watched_again_when_it_is_back_or_replaced(folder):
    root = put(folder / "above/root/file").parent
    watching = watch.FolderWatcher([root], tick=0)
    await watching.changes(())
    away, back = "mv above/root away", "mv away above/root"
    for moves in ([away, back], ["mv above old; mkdir -p above/root"]):
        for move in moves:
            sh(folder, move)
            assert await watching.changes(()) is None, move
        put(root / "new")
        assert await watching.changes(()) == {f"{root}/new"}


async def test_a_scan_does_not_vouch_for_a_file_written_within_the_clocks_tick(folder, monkeypatch):
    monkeypatch.setattr(watch, "_is_local", lambda path: False)
    put(folder / "file")
    watching = watch.FolderWatcher([folder], tick=3600)
    assert [await watching.changes(()) for _ in range(2)] == [None, None]


async def test_lost_events_count_as_a_change(folder):
    quiet, busy = (put(folder / name / "file") for name in ("quiet", "busy"))
    watches = [watch.FolderWatcher([file.parent], tick=0) for file in (quiet, busy)]
    for each in watches:
        await each.changes(())
    room = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    for path in [busy, busy.parent] * room:  # The kernel merges an event with the same one before.
        os.utime(path)
    quiet.write_text("more")
    assert await watches[0].changes(()) is None


@pytest.mark.parametrize("has_inotify", [True, False])
async def test_dependencies_change_with_an_install_and_not_with_their_use(
    folder, monkeypatch, has_inotify
):
    if not has_inotify:
        monkeypatch.setattr(watch, "_is_local", lambda path: False)
    modules = put(folder / "node_modules/a/lib/index.js").parents[2]
    fingerprints = Fingerprints(folder, tick=0)
    installs = ["touch a/lib/late .package-lock.json", "mkdir .prisma; touch .prisma/client"]
    for install in [*installs, *["echo patch >>a/lib/index.js"] * has_inotify]:
        before = await fingerprints.of(["node_modules"])
        sh(modules, "for at in .vite .astro a/__pycache__; do mkdir -p $at; date >$at/x; done")
        assert await fingerprints.of(["node_modules"]) == before
        sh(modules, install)
        assert await fingerprints.of(["node_modules"]) != before, install


@pytest.mark.parametrize("then", ["time passes", "/sync", "/new"])
async def test_a_patch_deep_in_a_package_arrives_without_inotify(machine, monkeypatch, then):
    monkeypatch.setattr(watch, "_is_local", lambda path: False)
    monkeypatch.setattr(project, "CLOCK_TICK", 0)
    monkeypatch.setattr(layers, "LARGE_FILES", 0)
    monkeypatch.setattr(fingerprints, "_LIFETIME", 0 if then == "time passes" else 10**9)
    repo = repository(machine.workspace, {".gitignore": "node_modules\n"})
    file = put(repo / "node_modules/a/lib/index.js", "old")
    alice = await desk(machine, "true")
    file.write_text("patched")
    if then == "/sync":
        await alice.workspace.sync()
    elif then == "/new":
        await alice.workspace.start_task(None, ADA)
    await alice.turn()
    seen = await alice.workspace.read_file("node_modules/a/lib/index.js", limit=100)
    assert seen == b"patched"


async def test_a_turn_runs_git_only_for_what_has_changed(machine, monkeypatch):
    repo = repository(machine.workspace)
    alice = await desk(machine, "true")
    await alice.turn("true")
    ran, run = [], Git._run
    monkeypatch.setattr(
        Git, "_run", lambda git, verb, *rest: ran.append(verb) or run(git, verb, *rest)
    )
    await alice.turn("git status")
    assert ran == []
    sh(repo, "git update-index --force-write-index")
    await alice.turn("true")
    assert ran == ["ls-files"]
    sh(repo, "git branch other")
    await alice.turn("echo new > new")
    assert ran[1:] == ["rev-parse", "for-each-ref", "status"]


async def test_a_snapshot_of_only_what_changed_equals_a_whole_one(machine):
    repo = repository(
        machine.workspace, {"a": "", "sub/b": "", ".env": "", ".gitignore": "*.log\n"}
    )
    steps = [
        *(
            "echo $$ >> a",
            "echo $$ >> sub/b",
            "echo $$ >> .env",
            "echo $$ >> x.log",
            "echo $$ >> new",
        ),
        *(
            "echo $$ > a~; mv a~ a",
            "chmod +x a",
            "rm -f a; ln -s sub a; rm a; touch a",
            "rm -f new",
        ),
        *("git status", "touch x.log; git add -f x.log", "git commit -qam C --allow-empty"),
        *("git checkout -q .", "git tag t$$", "git branch b$$; git pack-refs --all"),
        "moved=$(git commit-tree -p @ -m C @^{tree}); echo $moved > .git/refs/heads/main",
    ]
    project, chance = machine.prepare().workspaces.usual.project, random.Random(22)
    for step in ["true", *steps, *chance.choices(steps, k=8)]:
        sh(repo, step)
        async with project.store_in_use():
            quick, (whole, _) = await project.snapshot(), await project._take()
            assert quick == whole, step


async def test_comparing_only_what_a_turn_touched_equals_reading_the_whole_copy(machine):
    files = {"a": "", "sub/b": "", "kept.log": "", "env/c.log": "", ".gitignore": "*.log\n"}
    repository(machine.workspace, files)
    sh(machine.workspace, "git add -f kept.log; git commit -qm Keep --allow-empty")
    steps = [
        *(f"echo $$ >> {name}" for name in ("a", "sub/b", "kept.log", "x.log", "'sub/*'", "./-n")),
        *("echo $$ > a~; mv a~ a", "chmod +x a", "ln -sf ../a sub/link", "rm -f sub/b ./-n"),
        *("git checkout -q .", "echo -n > .gitignore", "touch x.log", "mkdir -p e; touch e/f"),
        *("touch e/pyvenv.cfg", "touch e/g", "git init -q sub; echo $$ > sub/new", "rm -f e/*"),
    ]
    alice, chance = await desk(machine, "true"), random.Random(26)
    checkout, start = alice.workspace._checkout, alice.workspace._paths.read_task().start.files
    project = alice.codex.workspaces.usual.project
    async with project.store_in_use():
        for number, step in enumerate([*steps, *chance.choices(steps, k=10)]):
            alice.sh(step)
            quick = await checkout.changes(start, ())
            # After the first pass the checkout is not told, so the touched paths add up.
            read = checkout.read_files if number < len(steps) else checkout._files.read
            whole = await read(start, {}, ())
            assert quick == await project.store.changes(start, whole), step
