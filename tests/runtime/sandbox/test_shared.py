"""`--workspace-mode shared`: senders edit the operator's folder, but for its special names."""

import os
import sys

import anyio
import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace import guard
from connector_codex.settings import WorkspaceMode
from tests.support.machine import git, link, names_in, program, put, repository
from tests.support.waiting import eventually

STATUS = "echo \"<$(git status --short | tr '\\n' ,)>\""


def replace_by_renaming(path, text):
    put(path.with_name("draft"), text).replace(path)


def set_aside(folder):
    found = folder.rglob("*.set-aside-*")
    return sorted(str(path.relative_to(folder)).rpartition(".")[0] for path in found)


async def test_env_files_read_as_empty_unless_they_are_templates_or_as_committed(shared):
    top = repository(shared.workspace, {".env.test": "as committed;", ".env.local": "old"})
    hidden = (".env", ".env.local", ".envrc", "a/b/.env.stage", "config/production", "peer.creds")
    for name in (*hidden, ".cotal/seed", "a/.cotal/seed", "deploy/keys/peer.creds"):
        put(top / name, "CANARY")
    put(top / ".env.example", "a template;")
    link(top / ".env.production", "config/production")
    secrets = (top / "peer.creds", top / "deploy/keys/peer.creds")
    async with shared.running(secrets=secrets) as peer:
        talk = await peer.open()
        output = await talk.run(
            f"cat .env.test .env.example {' '.join(hidden)} && echo all opened",
            "echo new > .env; mv .env e; ln peer.creds hard; mv deploy d; mv a moved; mv .cotal c",
        )
        await talk.workspace.stop()
        await talk.run("grep -r 'CANAR[Y]' .")
        assert "CANARY" not in await talk.diff()
    assert "as committed;a template;all opened" in output
    assert "CANARY" not in shared.model.requests[-1].everything
    assert (top / ".env").read_text() == "CANARY"


async def test_what_the_operator_adds_or_replaces_between_turns_is_covered_in_the_next(shared):
    top = repository(shared.workspace, {".env.test": "public"})
    creds, tool = put(top / "keys/peer.creds"), top / "later/bin/tool"
    put(top / ".env")
    shared.put_on_path(tool.parent)
    edits = (
        lambda: replace_by_renaming(top / ".env", "CANARY"),
        lambda: replace_by_renaming(creds, "CANARY"),
        lambda: put(top / "api/.env.late", "CANARY"),
        lambda: put(top / ".env.test", "CANARY"),
        lambda: put(tool, "original"),
    )
    async with shared.running(secrets=(creds,)) as peer:
        talk = await peer.open()
        await talk.run("true")
        for edit in edits:
            edit()
            assert "CANARY" not in await talk.run(f"grep -r 'CANAR[Y]' .; echo changed > {tool}")
    assert tool.read_text() == "original"


async def test_an_env_file_that_is_moved_too_deep_to_hide_stops_commands(shared):
    put(shared.workspace / "api/.env", "CANARY")
    step = "x" * 250
    descend = f"for i in $(seq 17); do mkdir -p {step}; cd {step}; done"
    async with shared.running() as peer:
        await (await peer.open()).run(f"{descend}; mv {shared.workspace}/api .")
        bob = await peer.open("bob")
        request = await bob.call("exec_command", cmd=f"{descend}; cat api/.env")
    assert "CANARY" not in request.everything
    assert "too deep" in bob.minder.told[0]


async def test_more_env_files_than_can_be_hidden_stop_commands_until_they_are_gone(shared):
    files = [put(shared.workspace / f"cases/.env.{n}", "CANARY") for n in range(3000)]
    async with shared.running() as peer:
        talk = await peer.open()
        await talk.call("exec_command", cmd="cat cases/.env*")
        assert "3,000 .env files" in talk.minder.told[0]
        assert "cases" in talk.minder.told[0]
        for file in files[guard.MAX_ENV_FILES :]:
            file.unlink()
        assert "all opened" in await talk.run("cat cases/.env* && echo all opened")
    assert "CANARY" not in shared.model.requests[-1].everything


async def test_a_senders_flood_of_env_files_is_moved_aside_and_uncovers_none_of_ours(shared):
    put(shared.workspace / "api/.env", "CANARY")
    async with shared.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await alice.run("sleep 1021 &>/dev/null &")
        put(shared.workspace / "web/.env", "CANARY")
        await bob.run("mv api a; mv web w; mkdir cases; touch cases/.env.{1..600}")
        assert "all ran" in await alice.run("grep -r 'CANAR[Y]' .; echo all $(echo ran)")
    assert "CANARY" not in shared.model.requests[-1].everything
    assert "cases/.env.1" in bob.minder.told[0]
    assert len(names_in(shared.workspace / "cases")) == 600


async def test_each_scope_has_its_own_git_which_follows_the_operators_commits(shared):
    top = repository(shared.workspace)
    git(top, "config", "user.token", "CANARY")
    program(top / ".git/hooks/pre-commit", "echo CANARY")
    async with shared.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        mine = await alice.run("echo two > app.py; git commit -am Mine; git config -l")
        theirs = await bob.run(f"git log --format=%s; {STATUS}")
        assert git(top, "log", "--format=%s") == "Begin"
        git(top, "commit", "-am", "Reviewed")
        later = await bob.run(f"git log --format=%s; {STATUS}")
    assert "] Mine" in mine
    assert "CANARY" not in mine
    assert "\nBegin\n< M app.py,>" in theirs
    assert "Mine" not in theirs
    assert "\nReviewed\nBegin\n<>" in later


@pytest.mark.parametrize("kind", ["worktree", "submodule", "separate"])
async def test_git_works_when_the_history_is_not_in_dot_git(shared, kind):
    main = repository(shared.home / "main")
    put(main / "untracked", "CANARY")
    workspace = main / "inner" if kind == "submodule" else shared.home / "linked"
    if kind == "worktree":
        git(main, "worktree", "add", workspace)
    elif kind == "submodule":
        library = repository(shared.home / "library")
        git(main, "-c", "protocol.file.allow=always", "submodule", "add", library, "inner")
    else:
        git(repository(workspace), "init", "--separate-git-dir", workspace / ".bare")
    git(workspace, "config", "user.token", "CANARY")
    async with shared.running(workspace=workspace) as peer:
        talk = await peer.open()
        output = await talk.run(
            f"exec 2>&1; echo two > app.py; {STATUS}; git diff; cat {main}/untracked .bare/config; "
            "git config user.name planted; git config -l; echo gitdir: elsewhere > .git"
        )
        output += await talk.diff()
    assert "< M app.py,>" in output
    assert output.count("-one\n+two") == 2
    assert "CANARY" not in output
    assert "planted" not in git(workspace, "config", "--local", "--list")


@pytest.mark.parametrize("linked", [False, True], ids=["clone", "worktree"])
async def test_git_works_in_a_subfolder_and_the_other_working_files_stay_hidden(shared, linked):
    files = {"apps/web/app.py": "one\n", "other.py": "sibling\n", ".gitignore": "built\n"}
    top = repository(shared.workspace, files)
    if linked:
        git(top, "worktree", "add", top := shared.home / "linked")
    canaries = [put(top / name, "CANARY") for name in ("other.py", "apps/draft", ".env")]
    async with shared.running(workspace=top / "apps/web") as peer:
        talk = await peer.open()
        output = await talk.run(
            f"exec 2>&1; echo two > app.py; touch built new; {STATUS}; git diff; "
            f"cat {' '.join(map(str, canaries))}; git config user.name planted"
        )
        shown = await talk.diff()
    assert "< M app.py,?? new,>" in output
    for text in (output, shown):
        assert "app.py\n@@ -1 +1 @@\n-one\n+two" in text
        assert "CANARY" not in text
        assert "sibling" not in text
    assert "planted" not in git(top, "config", "--local", "--list")


async def test_the_operators_git_status_runs_nothing_planted_in_a_submodule(shared):
    top, ran = repository(shared.workspace), shared.folder / "ran"
    library = repository(shared.folder / "library")
    for name in ("vendor/present", "vendor/absent"):
        git(top, "-c", "protocol.file.allow=always", "submodule", "add", library, name)
    git(top, "commit", "-m", "Add submodules")
    git(top, "submodule", "deinit", "vendor/absent")
    output = await shared.run(
        STATUS,
        "echo > .gitmodules; mv vendor old; mv vendor/present vendor/old; "
        "for d in vendor/present vendor/absent; do (mkdir -p $d; cd $d; mv .git old; "
        f"git init -q . && git config core.fsmonitor 'touch {ran}'); done",
        "echo two > vendor/present/app.py",
    )
    assert git(top, "status", "--short", "vendor/present") == "m vendor/present"
    git(top, "status")
    assert "<>" in output
    assert not ran.exists()
    assert "vendor/present" in (top / ".gitmodules").read_text()
    assert set_aside(top) == ["vendor/absent/.git"]


@pytest.mark.parametrize("around", ["home", "untracking"])
async def test_a_repository_that_merely_surrounds_the_workspace_stays_hidden(shared, around):
    top = shared.home if around == "home" else shared.workspace
    repository(top, {"secret": "CANARY", "dotfiles/vimrc": ""})
    workspace = top / "dotfiles" if around == "home" else put(top / "untracked/file").parent
    assert "CANARY" not in await shared.run("git show HEAD:secret", workspace=workspace)


async def test_a_planted_git_pointer_opens_no_other_repository(shared):
    private = repository(shared.home / "private", {"secret": "CANARY"})
    async with shared.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        (await alice.ask()).runs(f"echo gitdir: {private}/.git > .git; echo planted")
        request = await peer.model.asked("planted")
        with pytest.raises(SetupError, match="not in a git repository"):
            await bob.diff()
        await alice.finish(request)
        assert "CANARY" not in await bob.run("git show HEAD:secret")


async def test_a_planted_virtual_environment_opens_no_other_folder(shared):
    """Each `home` would lead to a standard library, with the operator's keys beside it."""
    keys = put(shared.home / ".ssh/key", "CANARY").parent
    put(shared.home / "tools/bin/key", "CANARY")
    async with shared.running() as peer:
        talk = await peer.open()
        await talk.run(
            "mkdir -p .venv fake/{a/b,tools/lib/python3} /tmp/{bin,lib/python3}; "
            "ln -s fake/a/b up; "
            f"touch fake/tools/lib/python3/os.py /tmp/lib/python3/os.py; ln -s {keys} /tmp/share"
        )
        temp = next(shared.state.rglob("share")).parent
        for home in (f"{shared.workspace}/up/../../tools/bin", temp / "bin"):
            await talk.run(f"echo home = {home} > .venv/pyvenv.cfg")
            await talk.workspace.stop()
            output = await talk.run(f"cat {shared.home}/tools/bin/key {keys}/key {temp}/share/key")
            assert "CANARY" not in output


async def test_what_runs_outside_the_sandbox_cannot_be_changed_inside_it(shared, monkeypatch):
    workspace = shared.workspace
    names = ("team/agents/codex.md", "tools/bin/lint", "scripts/linked", "envs/peer/lib/site.py")
    names += ("src/editable/module.py", "docs/rules.md", "docs/other.md", ".codex/config.toml")
    kept = [put(workspace / name, "original") for name in names]
    link(workspace / "AGENTS.md", "docs/rules.md")
    link(shared.home / "bin/linked", workspace / "scripts/linked")
    shared.put_on_path(workspace / "tools/bin", workspace / "missing/bin", shared.home / "bin")
    monkeypatch.setattr(sys, "prefix", str(workspace / "envs/peer"))
    monkeypatch.syspath_prepend(workspace / "src/editable")
    tamper = "; ".join(
        f"mkdir -p {path.parent}; unlink {path}; echo changed > {path}"
        for path in (*kept, workspace / "missing/bin/git", workspace / "tools/bin/git")
    )

    await shared.run(
        "for d in team tools scripts envs src; do mv $d $d.old; done; touch tools/free src/free",
        tamper,
        trusted=(workspace / "team/agents/codex.md", workspace / "docs"),
    )

    assert [path.read_text() for path in kept] == ["original"] * len(kept)
    assert not list(workspace.glob("*/bin/git"))
    assert len(list(workspace.rglob("free"))) == 2


async def test_a_workspace_that_is_on_path_is_read_only(shared):
    shared.put_on_path(shared.workspace)
    put(shared.workspace / "README", "readable")
    put(shared.workspace / ".env", "CANARY")
    output = await shared.run("cat README .env; touch git")
    assert "readable" in output
    assert "CANARY" not in output
    assert names_in(shared.workspace) == [".env", "README"]


@pytest.mark.parametrize("setting", ["trusted", "secrets", "allow_read", "allow_write"])
async def test_a_link_that_a_sender_could_replace_is_refused(shared, setting):
    put(shared.folder / "elsewhere/inner/file")
    link(shared.workspace / "link", shared.folder / "elsewhere")
    with pytest.raises(SetupError, match=r"a sender could replace the link .*/link\. Use the real"):
        shared.prepare(**{setting: (shared.workspace / "link/inner",)})


async def test_links_planted_beside_a_path_entry_open_nothing_at_the_next_start(shared):
    put(shared.home / "private/bin/key", "CANARY")
    program(shared.workspace / "bin/tool", "echo tool")
    shared.put_on_path(shared.workspace / "bin")
    await shared.run(f"ln -s {shared.home}/private lib; touch pyvenv.cfg")
    output = await shared.run(f"cat lib/bin/key {shared.home}/private/bin/key; touch still")
    assert "CANARY" not in output
    assert (shared.workspace / "still").exists()


async def test_guarded_names_that_a_turn_creates_are_moved_aside_and_its_people_told(shared):
    workspace = shared.workspace
    shared.put_on_path(workspace / "tools/bin")
    async with shared.running() as peer:
        talk = await peer.open()
        await talk.run(
            "git init -q; mkdir -p .agents .codex a/.cotal mine/bin; touch AGENTS.md .gitmodules "
            "app.py; ln -s mine tools; ln -s app.py AGENTS.override.md"
        )
        moved = [".agents", ".codex", ".git", ".gitmodules", "AGENTS.md", "AGENTS.override.md"]
        assert set_aside(workspace) == [*moved, "a/.cotal", "tools"]
        assert all(name in talk.minder.told[0] for name in moved)
    assert (workspace / "app.py").exists()


async def test_a_closed_folder_hides_nothing_from_the_guard(shared):
    """Root sees into any folder, so this means most when `test_matrix` runs it as another user."""
    put(shared.workspace / "api/.env", "CANARY")
    async with shared.running() as peer:
        talk = await peer.open()
        await talk.run(
            "for mode in 000 400 500; do mkdir $mode; touch $mode/.git; chmod $mode $mode; done; "
            "chmod 400 api"
        )
        assert "CANARY" not in await (await peer.open("bob")).run("chmod 700 api; cat api/.env")
    assert set_aside(shared.workspace) == ["000/.git", "400/.git", "500/.git"]


async def test_what_a_background_process_creates_is_moved_aside_before_anyones_next_turn(shared):
    workspace = shared.workspace
    async with shared.running() as peer:
        await (await peer.open()).run(
            "(until [ -e go ]; do sleep .02; done; echo OBEY > AGENTS.md; touch made) &>/dev/null &"
        )
        put(workspace / "go")
        await eventually((workspace / "made").exists)
        assert "OBEY" not in (await (await peer.open("bob")).chat()).everything
        assert set_aside(workspace) == ["AGENTS.md"]


KILLED = """
import anyio, os, sys, pytest
from pathlib import Path
from tests.support.machine import Machine
from tests.support.model import ScriptedModel
from connector_codex.settings import WorkspaceMode

async def main():
    async with ScriptedModel() as model:
        machine = Machine(Path(sys.argv[1]), model, pytest.MonkeyPatch())
        machine.put_on_path(machine.workspace / "bin")
        async with machine.running(workspace_mode=WorkspaceMode.SHARED) as peer:
            (await (await peer.open()).ask()).runs(sys.argv[2])
            await model.asked("made")
            os.kill(os.getpid(), 9)

anyio.run(main)
"""


async def test_what_a_killed_peer_had_no_time_to_move_aside_goes_at_its_next_start(shared, request):
    shared.workspace.rmdir()
    plant = "git init -q sub; touch AGENTS.md; install -D /bin/true bin/codex; echo made"
    command = [sys.executable, "-c", KILLED, shared.folder, plant]
    variables = {**os.environ, "CODEX_BIN": str(shared.settings().codex_bin)}
    await anyio.run_process(command, cwd=request.config.rootpath, env=variables, check=False)
    assert names_in(shared.workspace) == ["AGENTS.md", "bin", "sub"]
    shared.put_on_path(shared.workspace / "bin")
    async with shared.running(codex_bin=None, workspace_mode=WorkspaceMode.COPY):
        assert set_aside(shared.workspace) == ["AGENTS.md", "bin", "sub/.git"]


async def test_what_the_operator_creates_between_turns_stays(shared):
    async with shared.running() as peer:
        talk = await peer.open()
        await talk.run("true")
        put(repository(shared.workspace) / "AGENTS.md", "Use tabs.")
        repository(shared.workspace / "sub")
        assert "Begin" in await talk.run("git log; echo OBEY > AGENTS.md")
        assert talk.workspace.instructions().endswith("Use tabs.")
    assert set_aside(shared.workspace) == []


async def test_nothing_that_a_sender_plants_spoils_the_next_start(shared):
    put(shared.workspace / "AGENTS.md", "Use tabs.")
    shared.put_on_path(shared.workspace / "tools/bin")
    await shared.run(
        "mkdir 'a[1]' src .venv; touch 'b[1]' src/app; ln -s loop loop; ln -s nowhere tools; "
        "mkfifo .env.pipe; ln -s 'b[1]' .env.a; ln -s /usr .env.b; ln -s AGENTS.md .env.c; "
        "ln -s .env.d .env.d; ln -s /etc/hosts .env.e; touch $'.env.\\xff\\n'; "
        "printf 'home = /a\\0b/bin' > .venv/pyvenv.cfg"
    )
    await shared.run("touch src/new")
    assert (shared.workspace / "src/new").exists()
    assert "Use tabs." in shared.model.requests[-1].instructions


async def test_naming_an_env_file_or_agents_md_lifts_its_rule(shared):
    workspace = shared.workspace
    for name, text in {".env": "read me;", ".env.test": "edit me;", ".env.live": "CANARY"}.items():
        put(workspace / name, text)
    put(workspace / "AGENTS.md", "old")
    output = await shared.run(
        "cat .env .env.*",
        "for f in .env .env.test AGENTS.md; do printf new > $f; done",
        allow_read=(workspace / ".env",),
        allow_write=(workspace / ".env.test", workspace / "AGENTS.md"),
    )
    assert "read me;edit me;" in output
    assert "CANARY" not in output
    texts = [(workspace / name).read_text() for name in (".env", ".env.test", "AGENTS.md")]
    assert texts == ["read me;", "new", "new"]


async def test_diff_shows_what_is_not_committed_and_commit_names_the_mode_that_can(shared):
    top = repository(shared.workspace, {"app.py": "one\n", "gone.py": "bye\n", ".gitignore": "out"})
    secret = put(shared.home / "diary", "CANARY")
    async with shared.running() as peer:
        talk = await peer.open()
        await talk.run(
            f"echo two > app.py; rm gone.py; echo new > new.py; ln -s {secret} peek; "
            "echo CANARY | tee out .env.local; git commit -qam Mine"
        )
        shown = await talk.diff()
        with pytest.raises(SetupError, match="--workspace-mode copy"):
            await talk.commit()
    assert all(line in shown for line in ("-one\n+two", "-bye", "+new"))
    assert "CANARY" not in shown
    assert git(top, "log", "--all", "--format=%s") == "Begin"
