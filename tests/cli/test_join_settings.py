import json
import tempfile
from pathlib import Path

import pytest

from connector_codex.settings import ApprovalMode, EventPlaneMode, Limits, WorkspaceMode
from mesh import Access, Creds, Password, Token, UserAuth
from tests.support.operator import Key, Operator, Seat

OWNER = "u_" + "a" * 26
UID = "0123456789abcdef0123456789abcdef"
SERVER = "nats://127.0.0.1:1"


@pytest.fixture
def user_mode(user):
    return {
        "COTAL_OWNER": OWNER,
        "COTAL_ACTOR": "codex",
        "COTAL_SENTINEL_CREDS": user.home / "sentinel.creds",
        "COTAL_BEARER_CMD": '["true"]',
        "COTAL_LIFECYCLE_UID": UID,
    }


@pytest.fixture
def material(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def write(content, mode=0o600, prefix="cotal-launch-"):
        path = Path(tempfile.mkdtemp(prefix=prefix)) / "material.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        path.chmod(mode)
        return path

    return write


def test_a_profile_is_named_as_for_codex(join):
    assert (join().codex.profile, join("--profile", "work").codex.profile) == (None, "work")


def test_with_nothing_said_the_peer_is_codex_in_main_and_confined(join, user):
    settings = join()
    codex = settings.codex

    assert settings.access == Access(("nats://127.0.0.1:4222",), "main")
    assert (settings.member.name, settings.member.channels) == ("codex", ())
    assert (codex.workspace, codex.workspace_given) == (user.workspace, False)
    assert (codex.network, codex.approvals, codex.stand_in_url) == (False, ApprovalMode.NEVER, None)
    assert codex.codex_home == user.home / ".codex"
    assert settings.limits == Limits()


def test_every_flag_reaches_the_settings(join, user):
    settings = join(
        *("--server", f"{SERVER}, nats://127.0.0.1:2", "--space", "lab", "--name", "Bo"),
        *("--role", "review", "--channel", "a,#b", "--channel", "#c", "--workspace", ".."),
        *("--workspace-mode", "read-only", "--state-dir", "~/s", "--codex-bin", "bin/codex"),
        *("--codex-home", "~/profile", "--model", "m", "--effort", "low", "--opt", "a=b"),
        *("--hooks", "hooks.json", "--env", "CI", "--network", "--allow-read", "/r"),
        *("--allow-write", "/w", "--protect", "Makefile", "--allow-from", "local.ada"),
        *("--operator", OWNER, "--max-turns", 2, "--turns-per-hour", 3, "--turn-timeout", "90s"),
        *("--include", "data", "--allow-host", "*.Example.test.", "--allow-host", "a.test"),
        *("--max-disk", "1.5g", "--max-memory", "500 MB"),
    )
    member, codex = settings.member, settings.codex

    assert settings.access == Access((SERVER, "nats://127.0.0.1:2"), "lab")
    assert (member.name, member.role, member.channels) == ("Bo", "review", ("a", "b", "c"))
    assert (codex.workspace, codex.workspace_given) == (user.home, True)
    assert (codex.workspace_mode, codex.network) == (WorkspaceMode.READ_ONLY, True)
    assert (codex.state_dir, codex.codex_home) == (user.home / "s", user.home / "profile")
    assert codex.codex_bin == user.workspace / "bin/codex"
    assert (codex.model, codex.effort, codex.options, codex.env) == ("m", "low", ("a=b",), ("CI",))
    assert (codex.caches, join("--caches").codex.caches) == (False, True)
    assert (codex.allow_read, codex.allow_write) == ((Path("/r"),), (Path("/w"),))
    assert codex.hooks == user.workspace / "hooks.json"
    assert codex.trusted == (user.workspace / "Makefile",)
    assert codex.include == (user.workspace / "data",)
    assert codex.allow_hosts == ("*.example.test", "a.test")
    assert (codex.max_disk, codex.max_memory) == (1536 * 2**20, 500 * 2**20)
    assert (settings.allow_from, settings.operators) == ({"local.ada"}, {OWNER})
    assert settings.limits == Limits(max_turns=2, turns_per_hour=3, turn_timeout=90)


def test_the_launchers_variables_reach_the_settings(join):
    settings = join(
        COTAL_SERVERS=SERVER,
        COTAL_TOKEN=" t ",
        COTAL_TLS="Yes",
        COTAL_SPACE="lab",
        COTAL_NAME="bo",
        COTAL_DISPLAY_NAME="Bo B",
        COTAL_KIND="endpoint",
        COTAL_ID="UABC",
        COTAL_LIFECYCLE_UID=UID,
        COTAL_SUBSCRIBE="a, b",
        COTAL_ALLOW_SUBSCRIBE="",
        COTAL_ALLOW_PUBLISH="",
        COTAL_MUTED="b",
        COTAL_MODEL="m",
        COTAL_VARIANT="high",
        COTAL_BACKFILL_FLOOR="7",
        COTAL_ENVIRONMENT="e",
        COTAL_CODEX_BIN="/opt/codex",
        CODEX_HOME="/opt/profile",
    )
    member, codex = settings.member, settings.codex

    assert settings.access == Access((SERVER,), "lab", Token("t"), tls=True)
    assert (member.name, member.kind, member.environment) == ("Bo B", "endpoint", "e")
    assert (member.actor, member.lifecycle_uid) == ("UABC", UID)
    assert (member.channels, member.may_read, member.may_post) == (("a", "b"), ("a", "b"), ())
    assert (settings.muted, settings.backfill_floor) == ({"b"}, 7)
    assert (codex.model, codex.effort) == ("m", "high")
    assert (codex.codex_bin, codex.codex_home) == (Path("/opt/codex"), Path("/opt/profile"))


def test_a_single_variable_beats_the_link_but_cannot_undo_its_tls(join):
    link = "cotals://u:p@127.0.0.1:1/lab?channel=a"
    settings = join(COTAL_LINK=link, COTAL_SPACE="other", COTAL_TLS="0")
    assert settings.access == Access((SERVER,), "other", Password("u", "p"), tls=True)
    assert settings.member.channels == ("a",)


def test_a_typed_link_beats_the_variables_and_never_gets_another_links_secret(join):
    settings = join(
        *("--link", "cotal://127.0.0.1:1/lab"),
        COTAL_LINK="cotal://secret@127.0.0.1:2/other?channel=theirs",
        COTAL_SPACE="third",
    )
    assert (settings.access, settings.member.channels) == (Access((SERVER,), "lab"), ())


def test_the_official_clis_current_mesh_is_used_unless_a_server_is_named(join, user):
    user.makes_current(Access((SERVER,), "lab"))
    assert join().access == Access((SERVER,), "lab")
    assert join("--server", "nats://127.0.0.1:2").access.space == "main"


def test_a_creds_file_names_the_space_and_is_kept_from_the_sandbox(join, user):
    key = Key()
    seat = Seat("lab", "local", key.public, UID, None, (), (), later=True)
    creds = user.workspace / "codex.creds"
    Operator().mint(creds, key, seat.grants())
    settings = join("--server", SERVER, "--creds", "codex.creds")

    assert settings.access == Access((SERVER,), "lab", Creds(creds))
    assert creds in settings.codex.secrets


def test_each_server_space_and_name_has_its_own_lasting_state_folder(join, user):
    variations = [(), ("--server", SERVER), ("--space", "b"), ("--name", "a b"), ("--name", "a-b")]
    folders = [join(*flags).codex.state_dir for flags in variations]

    assert len(set(folders)) == len(variations)
    assert join("--role", "review").codex.state_dir == folders[0]
    assert all(folder.is_relative_to(user.home) for folder in folders)


def test_however_a_server_is_spelled_it_is_the_same_peer(join):
    spellings = [
        ("--server", "nats://mesh.example:4222"),
        ("--server", "Mesh.Example"),
        ("--server", "mesh.example:4222/"),
        ("--link", "cotal://mesh.example/main"),
    ]
    assert len({join(*flags).codex.state_dir for flags in spellings}) == 1


@pytest.mark.parametrize(("typed", "seconds"), [("45m", 2700), ("2H", 7200), ("1.5", 90)])
def test_a_turn_timeout_is_a_duration_and_a_bare_number_is_minutes(join, typed, seconds):
    assert join("--turn-timeout", typed).limits.turn_timeout == seconds


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sever", "x"], "--server"),
        (["--turn-timeout", "0"], "not a duration"),
        (["--turn-timeout", "soon"], "not a duration"),
        (["--max-turns", "0"], "--max-turns"),
        (["--allow-from", "ada"], "not a principal"),
        (["--allow-from", "local"], "not a principal"),
        (["--operator", "local"], "not a principal"),
        (["--approvals", "ask", "--operator", OWNER], "per-user credentials"),
        (["--allow-write", ""], "empty"),
        (["--server", ""], "blank"),
        (["--space", ""], "blank"),
        (["--name", "a/b"], "name"),
        (["--agent-file", "absent.md"], "No such file"),
        (["--creds", "absent.creds"], "absent.creds"),
        (["--creds", "a.creds", "--link", "cotal://t@127.0.0.1:1/main"], "Drop one"),
    ],
)
def test_a_bad_flag_gets_one_line(refusal, flags, cause):
    assert cause in refusal(*flags)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"COTAL_TLS": "maybe"}, "COTAL_TLS"),
        ({"COTAL_BACKFILL_FLOOR": "-1"}, "COTAL_BACKFILL_FLOOR"),
        ({"COTAL_AGENT_FILE": "~no-such-user/a.md"}, "no-such-user"),
        ({"COTAL_CREDS": "~no-such-user/a.creds"}, "no-such-user"),
        ({"COTAL_EVENTS": "maybe"}, "COTAL_EVENTS"),
        ({"COTAL_ACCEPTED_TOKEN": "x"}, "creds file"),
        ({"COTAL_TOKEN": "t", "COTAL_CREDS": "a.creds"}, "Keep one"),
        ({"COTAL_OWNER": OWNER}, "COTAL_ACTOR is not set"),
    ],
)
def test_a_bad_variable_gets_one_line(refusal, variables, cause):
    assert cause in refusal(**variables)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--allow-host", host) for host in ("*", "https://a.test", "a.test:0", "a.*.test", "")),
        *(("--max-disk", size) for size in ("10", "1K", "-1G", "lots")),
    ],
)
def test_a_bad_host_or_size_gets_one_line(refusal, flag, value):
    assert "such as" in refusal(f"{flag}={value}")


def test_this_machine_cannot_be_listed_as_a_host(refusal):
    assert "only --network opens" in refusal("--allow-host=127.0.0.1:8080")


def test_a_password_in_a_server_url_is_refused_and_not_repeated(refusal):
    assert "hunter2" not in refusal("--server", "nats://ada:hunter2@127.0.0.1:1")


@pytest.mark.parametrize("text", ["none", "null", "true", '["a"]', "{}", "- a b"])
def test_text_is_taken_as_it_is(join, user, text):
    (filed := user.home / "a.toml").write_text(f"effort = '{text}'\nopt = '{text}'")
    for codex in (join("--effort", text, "--opt", text).codex, join("--config", filed).codex):
        assert (codex.effort, codex.options) == (text, (text,))


def test_the_last_of_a_repeated_flag_wins(join):
    codex = join("--model", "a", "--network", "--model", "b", "--no-network").codex
    assert (codex.model, codex.network) == ("b", False)


def test_approvals_need_an_operator(join, refusal, user_mode):
    assert "--operator" in refusal("--approvals", "ask", **user_mode)
    settings = join("--approvals", "ask", "--operator", OWNER, **user_mode)
    assert settings.codex.approvals is ApprovalMode.ASK


@pytest.mark.parametrize("command", ["get-bearer --now", "[]", '["a", 1]'])
def test_a_bearer_command_must_be_an_argument_list(refusal, user_mode, command):
    assert "JSON array" in refusal(**user_mode | {"COTAL_BEARER_CMD": command})


def test_the_sandbox_cannot_change_the_bearer_command_or_read_its_files(join, user, user_mode):
    program, key = user.workspace / "bearer", user.workspace / "key"
    program.touch(0o700)
    key.touch()
    command = json.dumps([str(program), "mint", "--token-file=key"])
    codex = join(**user_mode | {"COTAL_BEARER_CMD": command}).codex

    assert codex.trusted == (program,)
    assert codex.secrets[:2] == (user_mode["COTAL_SENTINEL_CREDS"], key)


def test_launch_material_is_read_once_and_deleted_with_its_folder(join, material):
    auth = {"owner": OWNER, "actor": "bo", "sentinelCredsPath": "/s", "bearerCmd": ["true"]}
    path = material({"servers": SERVER, "userAuth": auth, "newer": 1})
    access = join(COTAL_LAUNCH_MATERIAL=path, COTAL_LIFECYCLE_UID=UID).access

    assert access == Access((SERVER,), "main", UserAuth(OWNER, "bo", Path("/s"), ("true",)))
    assert not path.parent.exists()


def test_events_are_off_unless_asked_for_and_a_mesh_can_require_them(join, refusal, material, user):
    (filed := user.home / "events.toml").write_text("events = true")
    assert join().events is EventPlaneMode.OFF
    assert join("--events").events is join(COTAL_EVENTS="1").events is EventPlaneMode.ON
    assert join("--config", filed).events is EventPlaneMode.ON
    assert join("--config", filed, COTAL_EVENTS="0").events is EventPlaneMode.OFF
    assert join("--no-events", COTAL_EVENTS="1").events is EventPlaneMode.OFF
    assert join(COTAL_EVENTS_REQUIRED="1").events is EventPlaneMode.REQUIRED
    assert "requires events" in refusal("--no-events", COTAL_EVENTS_REQUIRED="1")
    path = material({"servers": SERVER, "eventsRequired": True})
    assert join(COTAL_LAUNCH_MATERIAL=path).events is EventPlaneMode.REQUIRED


def test_a_folder_that_the_launcher_did_not_make_is_kept(join, material):
    path = material({"token": "t"}, prefix="mine-")
    assert join(COTAL_LAUNCH_MATERIAL=path).access.auth == Token("t")
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        ({"token": "hunter2"}, 0o640, "open to other users"),
        ({"newer": 1}, 0o600, "names no connection"),
        ('{"token": "hunter2"', 0o600, "not a JSON object"),
        ({"token": ["hunter2"]}, 0o600, "bad `token`"),
        ({"servers": " "}, 0o600, "bad `servers`"),
        ({"servers": SERVER, "eventsRequired": False}, 0o600, "bad `eventsRequired`"),
        ({"eventsRequired": True, "prompt": "Hello"}, 0o600, "names no connection"),
    ],
)
def test_bad_launch_material_never_passes_for_an_open_mesh(refusal, material, content, mode, cause):
    line = refusal(COTAL_LAUNCH_MATERIAL=material(content, mode))
    assert cause in line
    assert "hunter2" not in line


def test_launch_material_excludes_the_connection_variables(refusal, material):
    path = material({"servers": SERVER})
    assert "COTAL_TOKEN" in refusal(COTAL_LAUNCH_MATERIAL=path, COTAL_TOKEN="t")
