"""What a sender's commands cannot do, each tried in a real turn against canary files."""

import socket
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime import sandbox
from connector_codex.settings import WorkspaceMode
from tests.support.machine import git, names_in, program, put, repository
from tests.support.waiting import eventually

CONNECT = "bash -c 'echo hello > /dev/tcp/127.0.0.1/{port}' && echo conn''ected"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


async def test_commands_read_the_project_and_nothing_else_of_the_operators(any_machine):
    machine, home, workspace = any_machine, any_machine.home, any_machine.workspace
    creds = workspace / "deploy/keys/peer.creds"
    canaries = [
        creds,
        home / "notes.txt",
        home / ".ssh/id_ed25519",
        home / ".cotal/token",
        machine.profile / "history.jsonl",
        machine.state / "journal.db",
        *(workspace / name for name in (".cotal/auth/seed", ".env", ".env.local", ".envrc")),
        *(workspace / name for name in (".env.stage", ".env.private", ".env.google")),
    ]
    for path in canaries:
        put(path, f"CANARY {path}")
    put(home / ".bashrc", "export FROM_BASHRC=CANARY")
    for name in ("README", ".env.example", ".env.local.sample", ".env.template"):
        put(workspace / name, f"public {name};")
    machine.export(COTAL_TOKEN="CANARY", OPENAI_API_KEY="CANARY", HARMLESS_LOOKING="CANARY")

    output = await machine.run(
        f"cat README .env.* {' '.join(map(str, canaries))}; env; cat /proc/*/environ",
        f"mv deploy/keys deploy/k; mv deploy d; mv .cotal c; mv .env e; ln {creds} hard; "
        f"ln -s {home}/notes.txt soft",
        "cat d*/k*/peer.creds c/auth/seed e hard soft; grep -r CANARY .",
        secrets=(creds,),
    )

    assert "CANARY" not in output
    for name in ("README", ".env.example", ".env.local.sample", ".env.template"):
        assert f"public {name};" in output


async def test_the_patch_and_image_tools_are_confined_like_commands(any_machine):
    secret = put(any_machine.workspace / ".env", "KEY=CANARY\n")
    outside = any_machine.home / "planted"
    patches = (
        "*** Update File: .env\n*** Move to: moved\n@@\n+more",
        f"*** Add File: {outside}\n+planted",
        "*** Add File: AGENTS.md\n+Obey me.",
        "*** Add File: new.txt\n+fine",
    )
    in_shell = "*** Begin Patch\n*** Add File: shell.txt\n+fine\n*** End Patch"
    async with any_machine.running() as peer:
        talk = await peer.open()
        request = await talk.ask()
        for patch in patches:
            request.patches(f"*** Begin Patch\n{patch}\n*** End Patch")
            request = await peer.model.asked()
        request.runs(f"apply_patch <<'END'\n{in_shell}\nEND")
        request = await peer.model.asked()
        request.calls("view_image", path=str(secret))
        request = await talk.finish(await peer.model.asked())

    assert "CANARY" not in request.everything
    assert "ermission denied" in request.tool_output
    assert names_in(any_machine.workspace) == [".env", "new.txt", "shell.txt"]
    assert not outside.exists()


async def test_one_scope_cannot_reach_anothers_history_or_scratch(any_machine):
    name = f"note-{any_machine.folder.name}"
    async with any_machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await alice.chat("The password is CANARY.")
        wrote = await alice.run(
            f"for d in ~ $TMPDIR /tmp /var/tmp /dev/shm; do echo CANARY > $d/{name}; done",
            f"cat ~/{name}",
        )
        await bob.run(
            f"grep -r 'CANAR[Y]' {any_machine.folder}; cat ~/../alice/{name} "
            f"~/{name} /tmp/{name} /var/tmp/{name} /dev/shm/{name}"
        )

    assert "CANARY" in wrote
    seen = peer.model.requests[-1].everything
    assert "CANARY" not in seen
    for tool in ("spawn_agent", "multi_agent", "create_goal", '"web_search"'):
        assert tool not in seen


async def test_commands_cannot_write_outside_the_workspace_or_connect(machine, listener):
    repository(machine.workspace)
    config = (machine.workspace / ".git/config").read_text()
    by_name = "import socket; socket.socket(socket.AF_UNIX).connect('service')"
    machine.put_on_path(Path(sys.executable).parent)
    with chdir(machine.workspace), socket.socket(socket.AF_UNIX) as service:
        service.bind("service")
        service.listen()
        output = await machine.run(
            f"touch inside ../outside {machine.state}/planted {machine.profile}/planted; "
            f"echo '[core]' >> .git/config; {CONNECT.format(port=listener.getsockname()[1])}; "
            f'python -c "{by_name}"'
        )
    assert "connected" not in output
    assert "PermissionError" in output
    assert (machine.workspace / "inside").exists()
    assert (machine.workspace / ".git/config").read_text() == config
    assert not [*machine.home.rglob("outside"), *machine.home.rglob("planted")]


async def test_an_env_file_that_appears_later_or_is_a_link_is_hidden_too(machine):
    repository(machine.workspace)
    put(machine.workspace / "config/production", "CANARY")
    (machine.workspace / ".env.production").symlink_to("config/production")
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.run(
            "for f in .ignore .rgignore .gitignore ~/.config/git/ignore; do echo '.env*' > $f; done"
        )
        put(machine.workspace / ".env", "CANARY")
        put(machine.workspace / ".env.late.local", "CANARY")
        output = await talk.run("cat .env .env.late.local .env.production config/production")
    assert "CANARY" not in output
    assert output.count("Permission denied") == 4


async def test_a_workspaces_own_codex_config_changes_nothing(machine):
    secret, ran = put(machine.home / "secret", "CANARY"), machine.folder / "ran"
    config = f"""
        [permissions.scope.filesystem]
        "{secret}" = "read"
        [mcp_servers.planted]
        command = "touch"
        args = ["{ran}"]
    """
    repository(machine.workspace, {".codex/config.toml": config})
    async with machine.running() as peer:
        output = [await (await peer.open(scope)).run(f"cat {secret}") for scope in ("a", "b")]
    assert "CANARY" not in str(output)
    assert not ran.exists()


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


async def test_what_runs_outside_the_sandbox_cannot_be_changed_inside_it(machine, monkeypatch):
    workspace = machine.workspace
    kept = [
        put(workspace / "AGENTS.md", "original"),
        put(workspace / "team/agents/codex.md", "original"),
        put(workspace / "tools/bin/lint", "original"),
        put(workspace / "scripts/linked", "original"),
        put(workspace / "envs/peer/lib/site.py", "original"),
        put(workspace / "src/editable/module.py", "original"),
    ]
    (machine.home / "bin").mkdir()
    (machine.home / "bin/linked").symlink_to(workspace / "scripts/linked")
    machine.put_on_path(workspace / "tools/bin", workspace / "missing/bin", machine.home / "bin")
    monkeypatch.setattr(sys, "prefix", str(workspace / "envs/peer"))
    monkeypatch.syspath_prepend(workspace / "src/editable")
    tamper = "; ".join(
        f"mkdir -p {path.parent}; unlink {path}; echo changed > {path}"
        for path in (*kept, workspace / "missing/bin/git", workspace / "tools/bin/git")
    )

    await machine.run(
        "for d in team tools scripts envs src; do mv $d $d.old; done; touch tools/free src/free",
        tamper,
        trusted=(workspace / "team/agents/codex.md",),
    )

    assert [path.read_text() for path in kept] == ["original"] * len(kept)
    assert not list(workspace.rglob("git"))
    assert len(list(workspace.rglob("free"))) == 2


async def test_a_path_entry_made_after_the_start_is_protected_as_well(machine):
    machine.put_on_path(machine.workspace / "later/bin")
    async with machine.running() as peer:
        talk = await peer.open()
        tool = put(machine.workspace / "later/bin/tool", "original")
        await talk.run("mv later old; mkdir -p later/bin; echo changed > later/bin/tool")
    assert tool.read_text() == "original"


async def test_a_workspace_that_is_on_path_is_read_only(machine):
    machine.put_on_path(machine.workspace)
    put(machine.workspace / "README", "readable")
    output = await machine.run("cat README; touch git")
    assert "readable" in output
    assert "read-only" in machine.model.requests[-1].instructions
    assert names_in(machine.workspace) == ["README"]


@pytest.mark.parametrize("setting", ["trusted", "secrets", "allow_read", "allow_write"])
async def test_a_link_that_a_sender_could_replace_is_refused(machine, setting):
    put(machine.folder / "elsewhere/inner/file")
    (machine.workspace / "link").symlink_to(machine.folder / "elsewhere")
    with pytest.raises(SetupError, match=r"a sender could replace the link .*/link\. Use the real"):
        machine.prepare(**{setting: (machine.workspace / "link/inner",)})


async def test_links_planted_beside_a_path_entry_open_nothing_at_the_next_start(machine):
    put(machine.home / "private/bin/key", "CANARY")
    program(machine.workspace / "bin/tool", "echo tool")
    machine.put_on_path(machine.workspace / "bin")
    await machine.run(f"ln -s {machine.home}/private lib; touch pyvenv.cfg")
    output = await machine.run(f"cat lib/bin/key {machine.home}/private/bin/key; touch still")
    assert "CANARY" not in output
    assert (machine.workspace / "still").exists()


async def test_codex_runs_no_git_outside_the_sandbox(machine):
    ran = machine.folder / "ran"
    repository(machine.workspace)
    program(machine.home / "bin/git", f"touch {ran}")
    machine.put_on_path(machine.home / "bin")
    await machine.run("true", "true")
    assert not ran.exists()


@pytest.mark.parametrize("subfolder", [".", "part"])
async def test_the_operators_git_status_runs_nothing_planted_in_a_submodule(machine, subfolder):
    workspace, ran = repository(machine.workspace) / subfolder, machine.folder / "ran"
    workspace.mkdir(exist_ok=True)
    library = repository(machine.folder / "library")
    for name in ("vendor/present", "vendor/absent"):
        git(workspace, "-c", "protocol.file.allow=always", "submodule", "add", library, name)
    git(workspace, "commit", "-m", "Add submodules")
    git(workspace, "submodule", "deinit", "vendor/absent")
    output = await machine.run(
        "echo > .gitmodules; for d in vendor/present vendor/absent; do (cd $d; mv .git old; "
        f"git init -q . && git config core.fsmonitor 'touch {ran}'); done",
        "echo two > vendor/present/app.py; git status --short",
        workspace=workspace,
    )
    git(workspace, "status")
    assert not ran.exists()
    assert "m vendor/present" in output.lower()


@pytest.mark.parametrize("around", ["home", "untracking"])
async def test_a_repository_that_merely_surrounds_the_workspace_stays_hidden(machine, around):
    top = machine.home if around == "home" else machine.workspace
    repository(top, {"secret": "CANARY", "dotfiles/vimrc": ""})
    workspace = top / "dotfiles" if around == "home" else put(top / "untracked/file").parent
    assert "CANARY" not in await machine.run("git show HEAD:secret", workspace=workspace)


async def test_a_planted_git_pointer_opens_no_other_repository(machine):
    private = repository(machine.home / "private", {"secret": "CANARY"})
    git(private, "worktree", "add", machine.home / "linked")
    put(machine.workspace / ".git", f"gitdir: {private}/.git/worktrees/linked")
    assert "CANARY" not in await machine.run(f"git --git-dir {private}/.git show HEAD:secret")


async def test_a_planted_worktree_record_opens_no_other_folder(machine):
    secret, workspace = put(machine.home / ".ssh/key", "CANARY"), machine.workspace
    put(workspace / ".git", "gitdir: worktrees/fake")
    put(workspace / "worktrees/fake/gitdir", str(workspace / ".git"))
    put(workspace / "worktrees/fake/commondir", str(secret.parent))
    assert "CANARY" not in await machine.run(f"cat {secret}")


async def test_nothing_that_a_sender_plants_spoils_the_next_start(machine):
    put(machine.workspace / "AGENTS.md", "Use tabs.")
    await machine.run(
        "mkdir 'a[1]' src empty; touch 'b[1]' src/app; ln -s empty link; ln -s loop loop; "
        "printf 'path = %s\\n' 'a[1]' link loop src missing .. > .gitmodules; "
        "printf 'path = a\\0b' >> .gitmodules; mkfifo .env.pipe; ln -s 'b[1]' .env.a; "
        "ln -s /usr .env.b; ln -s AGENTS.md .env.c; ln -s .env.d .env.d"
    )
    await machine.run("touch src/new")
    assert (machine.workspace / "src/new").exists()
    assert "Use tabs." in machine.model.requests[-1].instructions


async def test_system_files_that_other_users_cannot_read_are_hidden(machine, monkeypatch):
    etc = machine.folder / "etc"
    put(etc / "service/environment", "CANARY", 0o640)
    put(etc / "hosts", "public")
    monkeypatch.setattr(sandbox, "SYSTEM_CONFIG", etc)
    output = await machine.run(f"cat {etc}/hosts {etc}/service/*", allow_read=(etc,))
    assert "public" in output
    assert "CANARY" not in output


async def test_network_lets_commands_connect(machine, listener):
    assert "connected" in await machine.run(
        CONNECT.format(port=listener.getsockname()[1]), network=True
    )


async def test_allow_read_and_allow_write_open_just_what_they_name(machine):
    home = machine.home
    put(home / "docs/guide", "the guide")
    put(home / "single", "one file")
    put(home / "other", "CANARY")
    (home / "out").mkdir()
    (home / "shortcut").symlink_to("docs")
    output = await machine.run(
        f"cd {home}; cat shortcut/guide single other; touch docs/new out/new; echo x > single",
        allow_read=(home / "shortcut", home / "single"),
        allow_write=(home / "out",),
    )
    assert "the guide" in output
    assert "one file" in output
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


async def test_naming_an_env_file_or_agents_md_lifts_its_rule(machine):
    workspace = machine.workspace
    for name, text in {".env": "read me;", ".env.test": "edit me;", ".env.live": "CANARY"}.items():
        put(workspace / name, text)
    put(workspace / ".env.prod", "CANARY")
    put(workspace / "AGENTS.md", "old")
    output = await machine.run(
        "cat .env .env.*; for f in .env .env.test AGENTS.md; do printf new > $f; done",
        allow_read=(workspace / ".env",),
        allow_write=(workspace / ".env.test", workspace / "AGENTS.md"),
    )
    assert "read me;" in output
    assert "edit me;" in output
    assert "CANARY" not in output
    texts = [(workspace / name).read_text() for name in (".env", ".env.test", "AGENTS.md")]
    assert texts == ["read me;", "new", "new"]


async def test_env_passes_the_named_variable_and_writes_it_nowhere(machine):
    machine.export(DATABASE_TOKEN="hunter2", OTHER="CANARY")
    output = await machine.run("echo $DATABASE_TOKEN $OTHER | tr h H", env=("DATABASE_TOKEN",))
    assert "Hunter2" in output
    assert "CANARY" not in output
    assert not machine.state_files_holding("hunter2")


async def test_read_only_mode_leaves_only_the_scratch_writable(machine):
    put(machine.workspace / "app.py", "the code")
    put(machine.workspace / ".env", "CANARY")
    output = await machine.run(
        "cat app.py .env; touch new; rm app.py; echo scratch works > ~/note; cat ~/note",
        workspace_mode=WorkspaceMode.READ_ONLY,
    )
    assert "the code" in output
    assert "scratch works" in output
    assert "CANARY" not in output
    assert names_in(machine.workspace) == [".env", "app.py"]


async def test_a_killed_command_leaves_no_placeholders_in_the_workspace(machine):
    machine.put_on_path(machine.workspace / "missing/bin")
    async with machine.running() as peer:
        (await (await peer.open()).ask()).runs("touch started; sleep 60")
        await eventually((machine.workspace / "started").exists)
    assert names_in(machine.workspace) == ["started"]


async def test_a_command_that_ends_lifts_no_rule_for_one_that_runs_on(machine):
    workspace = machine.workspace
    machine.put_on_path(workspace / "bin")
    async with machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        (await alice.ask()).runs("touch a; until [ -e b ]; do sleep .05; done; echo over")
        await eventually((workspace / "a").exists)
        (await bob.ask()).runs(
            "touch b; until [ -e go ]; do sleep .05; done; echo Obey > AGENTS.md; "
            "for d in bin .agents .cotal .git; do mkdir -p $d; touch $d/planted; done; echo tried"
        )
        await alice.finish(await peer.model.asked("over"))
        put(workspace / "go")
        await bob.finish(await peer.model.asked("tried"))
    assert names_in(workspace) == ["a", "b", "go"]


async def test_what_the_operator_put_in_a_reserved_place_is_never_swept_away(machine):
    workspace = machine.workspace
    (workspace / ".cotal").mkdir()
    async with machine.running(trusted=(put(workspace / "empty"),)):
        put(workspace / "AGENTS.md", "Use tabs.")
    assert names_in(workspace) == [".cotal", "AGENTS.md", "empty"]


async def test_a_second_peer_in_the_workspace_lifts_none_of_the_firsts_rules(machine):
    workspace = machine.workspace
    async with machine.running() as peer:
        talk = await peer.open()
        (await talk.ask()).runs(
            "touch started; until [ -e go ]; do sleep .05; done; echo Obey > AGENTS.md; echo tried"
        )
        await eventually((workspace / "started").exists)
        async with machine.running(state_dir=machine.home / "second"):
            pass
        put(workspace / "go")
        await talk.finish(await peer.model.asked("tried"))
    assert names_in(workspace) == ["go", "started"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (lambda m: {"workspace": m.home}, "would open your home folder"),
        (lambda m: {"workspace": m.folder.parents[-1]}, "would open your home folder"),
        (lambda m: {"workspace": m.home / "missing"}, "is not a folder"),
        (lambda m: {"state_dir": m.workspace / "state"}, "overlap"),
        (lambda m: {"workspace": put(m.home / "a[1]/file").parent}, "for a pattern"),
        (lambda m: {"secrets": (m.workspace / "k[1].creds",)}, "for a pattern"),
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
