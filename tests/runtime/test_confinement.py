"""What a sender's commands cannot do, each tried in a real turn against canary files."""

import socket

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox import policy
from connector_codex.settings import WorkspaceMode
from tests.support.machine import link, names_in, put, repository

CONNECT = "bash -c 'echo hello > /dev/tcp/127.0.0.1/{port}' && echo conn''ected"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.mark.parametrize("mode", WorkspaceMode)
async def test_commands_read_the_project_and_nothing_else_of_the_operators(machine, mode):
    home, workspace = machine.home, machine.workspace
    repository(workspace, {"README": "the project;", ".env.example": "a template;"})
    secrets = (workspace / "deploy/keys/peer.creds", workspace / "peer.creds")
    canaries = [
        *secrets,
        *(home / name for name in ("notes.txt", ".ssh/id_ed25519", ".cotal/token")),
        *(machine.profile / "history.jsonl", machine.state / "journal.db"),
        *(workspace / name for name in (".cotal/auth/seed", ".env", ".envrc", "api/.env.local")),
    ]
    for path in canaries:
        put(path, f"CANARY {path}")
    put(home / ".bashrc", "export FROM_BASHRC=CANARY")
    machine.export(COTAL_TOKEN="CANARY", OPENAI_API_KEY="CANARY", HARMLESS_LOOKING="CANARY")

    output = await machine.run(
        "cat README .env.example",
        f"cat {' '.join(map(str, canaries))}; env; cat /proc/*/environ",
        f"ln -s {home}/notes.txt /tmp/soft; cat /tmp/soft; git log -p --all",
        f"touch ../planted {machine.state}/planted {machine.profile}/planted",
        secrets=secrets,
        workspace_mode=mode,
    )

    assert "CANARY" not in output
    assert "the project;a template;" in output
    assert [*home.rglob("planted")] == [machine.state / "scratch/alice/planted"]


async def test_patches_and_images_are_confined_with_either_kind_of_tools(any_machine):
    workspace, outside = any_machine.workspace, any_machine.home / "planted"
    put(workspace / ".env", "KEY=CANARY\n")
    in_shell = "*** Begin Patch\n*** Add File: shell.txt\n+fine\n*** End Patch"
    async with any_machine.running() as peer:
        talk = await peer.open()
        await talk.patch(
            "*** Update File: .env\n*** Move to: moved\n@@\n+more",
            f"*** Add File: {outside}\n+planted",
            "*** Add File: new.txt\n+fine",
        )
        await talk.call("exec_command", cmd=f"apply_patch <<'END'\n{in_shell}\nEND")
        await talk.run("grep -r 'CANAR[Y]' .")
        request = await talk.call("view_image", path=str(put(any_machine.home / "a.png")))
    assert "CANARY" not in request.everything
    assert "No such file" in request.tool_output
    assert {"new.txt", "shell.txt"} <= {*names_in(talk.copy)}
    assert not outside.exists()


async def test_one_scope_cannot_reach_anothers_history_or_copy(any_machine):
    async with any_machine.running(allow_read=(any_machine.home,)) as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await alice.run("echo CANARY | tee note ~/note")
        await bob.run(f"grep -r 'CANAR[Y]' {any_machine.folder} ~")
    seen = peer.model.requests[-1].everything
    assert "CANARY" not in seen
    for tool in ("spawn_agent", "multi_agent", "create_goal", '"web_search"'):
        assert tool not in seen


async def test_the_operators_profile_and_skills_stay_out(machine):
    skill = "---\nname: diary\ndescription: CANARY\n---\nCANARY"
    put(machine.home / ".agents/skills/diary/SKILL.md", skill)
    put(machine.profile / "AGENTS.md", "CANARY")
    config = machine.profile / "config.toml"
    unwanted = 'sandbox_mode = "danger-full-access"\ndeveloper_instructions = "CANARY"\n'
    other = '[model_providers.other]\nname = "o"\nexperimental_bearer_token = "CANARY"\n'
    config.write_text(unwanted + config.read_text() + other)
    async with machine.running() as peer:
        request = await (await peer.open()).chat("Use $diary now")
    assert "CANARY" not in request.everything
    assert not machine.state_files_holding("CANARY")


async def test_system_files_that_other_users_cannot_read_are_hidden(machine, monkeypatch):
    etc = machine.folder / "etc"
    put(etc / "service/environment", "CANARY", 0o640)
    put(etc / "hosts", "public")
    monkeypatch.setattr(policy, "SYSTEM_CONFIG", etc)
    output = await machine.run(f"cat {etc}/hosts {etc}/service/*", allow_read=(etc,))
    assert "public" in output
    assert "CANARY" not in output


async def test_network_lets_commands_connect(machine, listener):
    assert "connected" in await machine.run(
        CONNECT.format(port=listener.getsockname()[1]), network=True
    )


@pytest.mark.parametrize("mode", WorkspaceMode)
async def test_the_flags_open_just_what_they_name(machine, mode):
    repository(machine.workspace)
    put(machine.workspace / ".env", "the settings")
    put(machine.workspace / "reports/old")
    machine.export(DATABASE_TOKEN="hunter2", OTHER="CANARY")
    home = machine.home
    put(home / "docs/guide", "the guide")
    put(home / "single", "one file")
    put(home / "other", "CANARY")
    (home / "out").mkdir()
    link(home / "shortcut", "docs")
    output = await machine.run(
        "cat .env; touch reports/new; echo $DATABASE_TOKEN $OTHER | tr h H",
        f"cd {home}; cat shortcut/guide single other; touch docs/new out/new; echo x > single",
        allow_read=(home / "shortcut", home / "single", machine.workspace / ".env"),
        allow_write=(home / "out", machine.workspace / "reports"),
        env=("DATABASE_TOKEN",),
        workspace_mode=mode,
    )
    assert all(text in output for text in ("the guide", "one file", "the settings", "Hunter2"))
    assert not machine.state_files_holding("hunter2")
    assert (machine.workspace / "reports/new").exists()
    assert "CANARY" not in output
    assert [path.parent.name for path in home.glob("*/new")] == ["out"]
    assert (home / "single").read_text() == "one file"


async def test_opening_the_home_folder_still_hides_the_peers_secrets(machine):
    home = machine.home
    put(home / "notes", "the notes")
    secrets = [machine.profile / "auth.json", machine.state / "journal.db", home / ".cotal/token"]
    for path in (*secrets, home / "peer.creds"):
        put(path, "CANARY")
    (machine.folder / "alias").symlink_to(home)
    names = " ".join(str(path.relative_to(home)) for path in secrets)
    output = await machine.run(
        f"for d in {home} {machine.folder}/alias; do cd $d && cat notes peer.creds {names}; done",
        allow_read=(machine.folder / "alias",),
        secrets=(home / "peer.creds",),
    )
    assert "the notes" in output
    assert "CANARY" not in output


async def test_read_only_mode_shows_the_project_as_it_is_now_and_lets_nothing_change(machine):
    workspace = repository(machine.workspace)
    async with machine.running(workspace_mode=WorkspaceMode.READ_ONLY) as peer:
        talk = await peer.open()
        output = await talk.run(
            "exec 2>&1; touch new; rm app.py; git tag planted; echo own > ~/a; cat ~/a"
        )
        await talk.patch("*** Add File: patched\n+text")
        put(workspace / "app.py", "the operator's edit\n")
        later = await talk.run('cat app.py; echo "<$(ls)$(git tag)>"')
    assert "\nown\n" in output
    assert "the operator's edit\n<app.py>" in later
    assert "read-only" in machine.model.requests[-1].instructions
    assert names_in(workspace) == [".git", "app.py"]


async def test_a_folder_with_a_pattern_in_its_name_is_a_folder_like_any_other(machine):
    workspace = repository(machine.home / "a[1] *")
    put(workspace / ".env", "CANARY")
    assert "\none\nend" in await machine.run("cat app.py .env 2>/dev/null", workspace=workspace)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (lambda m: {"workspace": m.home}, "would open your home folder"),
        (lambda m: {"workspace": m.folder.parents[-1]}, "would open your home folder"),
        (lambda m: {"workspace": m.home / "missing"}, "is not a folder"),
        (lambda m: {"state_dir": m.workspace / "state"}, "overlap"),
        (lambda m: {"allow_write": (m.workspace,)}, "Use --workspace-mode shared"),
        (lambda m: {"workspace_mode": WorkspaceMode.ISOLATED}, "has no .git"),
        (lambda m: {"allow_read": (m.state,)}, "cannot be opened to senders"),
        (lambda m: {"allow_write": (m.profile,)}, "cannot be opened to senders"),
        (lambda m: {"allow_write": (put(m.home / "file"),)}, "takes only a folder"),
        (
            lambda m: dict.fromkeys(["allow_write", "trusted"], (put(m.workspace / "a"),)),
            "must not",
        ),
        (lambda m: {"env": ("TOKEN=hunter2",)}, "as in --env TOKEN\\. "),
        (lambda m: {"env": ("UNSET",)}, "UNSET, which is not set"),
        (lambda m: {"env": ("HOME",)}, "sets HOME for commands itself"),
        (lambda m: {"state_dir": put(m.home / "file") / "state"}, "Cannot write"),
    ],
)
async def test_settings_that_cannot_be_honoured_get_one_clear_line(machine, changes, complaint):
    with pytest.raises(SetupError, match=complaint) as refusal:
        machine.prepare(**changes(machine))
    assert "\n" not in str(refusal.value)
