"""What a peer makes of having been started by the official launcher."""

import json
import sqlite3
from contextlib import closing

import pytest

from connector_codex.host.request import ScopeId
from tests.host.test_migration import restore
from tests.support.machine import put
from tests.support.operator import Key, Operator, Seat

SERVER = "nats://127.0.0.1:1"


@pytest.fixture
def spawn(join, user, monkeypatch):
    def spawn(project, *args, **env):
        material = put(user.home / "material.json", json.dumps({"servers": SERVER}))
        material.chmod(0o600)
        project.mkdir(exist_ok=True)
        monkeypatch.chdir(project)
        return join(*args, COTAL_LAUNCH_MATERIAL=material, COTAL_NAME="rita", **env)

    return spawn


def test_its_state_goes_by_its_name_and_real_folder(spawn, user):
    (link := user.home / "link").symlink_to(user.workspace)
    here, there = spawn(user.workspace).codex, spawn(user.home / "other").codex

    assert (here.workspace, here.workspace_given) == (user.workspace, True)
    assert here.state_dir != there.state_dir
    assert spawn(link, COTAL_DISPLAY_NAME="Rita R").codex.state_dir == here.state_dir


def test_a_config_file_gives_its_settings_but_not_who_or_where_it_is(spawn, user):
    key = Key()
    seat = Seat("main", "local", key.public, "1" * 26, "qa", (), (), later=True)
    Operator().mint(user.home / "service.creds", key, seat.grants())
    lines = ['allow-host = ["a.test"]', "max-turns = 2", 'role = "qa"', 'creds = "service.creds"']
    config = put(user.home / "a.toml", "\n".join([*lines, 'workspace = "w"', 'state-dir = "s"']))

    plain, settings = spawn(user.workspace), spawn(user.workspace, f"--config={config}")

    assert (settings.codex.allow_hosts, settings.limits.max_turns) == (("a.test",), 2)
    assert (settings.member.role, settings.member.role_from_creds) == (None, False)
    assert (settings.access, settings.codex.workspace) == (plain.access, user.workspace)
    assert settings.codex.state_dir == plain.codex.state_dir


@pytest.mark.parametrize("mode", ["shared", "isolated"])
def test_a_state_folder_of_the_first_release_stays_with_its_project(spawn, join, user, mode):
    old, other = join("--server", SERVER, "--name", "rita").codex.state_dir, user.home / "other"
    restore("journal-format-1", old)
    cwd = user.workspace
    if mode == "isolated":
        cwd = old / "checkouts" / ScopeId("dm", "local.ada").slug / "work"
        cwd.mkdir(parents=True)
        cwd.with_name("repository").symlink_to(user.workspace)

    def write(statement, *values):
        with closing(sqlite3.connect(old / "journal.sqlite")) as db, db:
            assert db.execute(statement, values).rowcount

    write("UPDATE scopes SET cwd = ? WHERE name = 'dm:local.ada'", str(cwd))
    assert spawn(other).codex.state_dir != old
    assert spawn(user.workspace).codex.state_dir == old

    write(
        "INSERT INTO scopes SELECT 'dm:local.bo', thread, ?" + ", 0" * 15 + " FROM scopes",
        str(other),
    )
    assert old not in [spawn(project).codex.state_dir for project in (user.workspace, other)]
