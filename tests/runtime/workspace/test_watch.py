"""Noticing changes: by inotify, by a scan, and in a snapshot that reads only what changed."""

import random

import pytest

from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace import watch
from tests.runtime.workspace.desk import desk, sh
from tests.support.machine import put, repository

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
    watching, skipped = watch.Watch([folder], tick=0), {f"{folder}/built", "cache"}
    assert await watching.changes(skipped) is None
    for change in CHANGES:
        sh(folder, change)
        assert await watching.changes(skipped) != set(), change
        sh(folder, "echo more >> built/out; touch a/cache/y")
        assert await watching.changes(skipped) == set(), change
    assert await watching.changes({"cache"}) is None


async def test_a_turn_runs_no_git_for_an_untouched_project_or_one_that_was_only_looked_at(
    machine, monkeypatch
):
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
        "git checkout -q .",
    ]
    project, chance = machine.prepare().workspaces.usual.project, random.Random(22)
    for step in ["true", *steps, *chance.choices(steps, k=8)]:
        sh(repo, step)
        async with project.store_in_use():
            quick = await project.snapshot()
            assert quick.folder == (await project._take())[0].folder, step
