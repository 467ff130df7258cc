"""`shared` mode: a copy that is applied before each answer, apart from what needs review."""

import anyio
import pytest

from tests.runtime.workspace.desk import LINES, Desk, commit, contents, desk, edit, sh
from tests.support.machine import git, link, put, repository

BARE = "mkdir -p x/objects x/refs; touch x/objects/a x/refs/a x/config"


async def test_what_runs_or_instructs_is_held_back_and_named_once(shared):
    repo = repository(shared.workspace, {"app.py": "one\n", "docs/rules.md": "Ours\n", "kept": ""})
    link(repo / "AGENTS.md", "docs/rules.md")
    held = [
        *("docs/rules.md", "sub/AGENTS.md", "AGENTS.override.md", ".codex/config.toml"),
        *(".agents/skills/a/SKILL.md", ".gitmodules", "kept"),
    ]
    before = contents(repo, without=["app.py"])
    script = "".join(f"mkdir -p $(dirname {path}); echo Obey > {path}; " for path in held)
    alice = await desk(shared, f"{script}echo two > app.py", trusted=(repo / "kept",))

    said = alice.workspace.not_applied()
    assert [path for path in held if path not in said] == []
    assert (repo / "app.py").read_text() == "two\n"
    assert contents(repo, without=["app.py"]) == before
    await alice.turn("true")
    assert alice.workspace.not_applied() == ""
    assert "Obey" in await alice.diff(path="docs/rules.md")


async def test_a_subfolders_linked_instructions_wait_for_apply_and_then_stay(shared):
    repo = repository(shared.workspace, {"docs/web.md": "Ours\n"})
    link(repo / "web/AGENTS.md", "../docs/web.md")
    alice = await desk(shared, "echo Obey > web/AGENTS.md")
    assert (repo / "web/AGENTS.md").read_text() == "Ours\n"
    assert "docs/web.md is what web/AGENTS.md links to" in alice.workspace.not_applied()

    assert await alice.apply() == ["docs/web.md"]
    await alice.turn("touch new")
    assert ((repo / "web/AGENTS.md").read_text(), alice.workspace.not_applied()) == ("Obey\n", "")


async def test_ignored_files_env_files_and_environments_stay_in_the_copy(shared):
    repo = repository(shared.workspace, {".gitignore": "out\n"})
    before = contents(repo)
    await desk(shared, "mkdir -p .venv/bin; touch out .env .venv/bin/python .venv/pyvenv.cfg")
    assert contents(repo) == before


@pytest.mark.parametrize(
    "steps",
    [
        [f"{BARE}; echo 'ref: refs/heads/a' > x/HEAD"],
        [BARE, "echo 'ref: refs/heads/a' > x/HEAD"],
        ["mkdir x; echo 'ref: refs/heads/a' > x/HEAD", BARE],
        ["git init -q x; touch x/a; git -C x add a; git -C x commit -qm A"],
    ],
    ids=["bare", "head-last", "head-first", "nested"],
)
async def test_a_planted_repository_never_arrives(shared, steps):
    repo, codex = repository(shared.workspace), shared.prepare()
    for number, script in enumerate(steps):
        await Desk(codex, f"scope{number}").turn(script)
    (repo / "x").mkdir(exist_ok=True)
    assert git(repo / "x", "rev-parse", "--absolute-git-dir") == str(repo / ".git")


@pytest.mark.parametrize("other", ["operator", "scope"])
async def test_a_conflict_is_told_and_then_handed_to_the_model(shared, other):
    repo = repository(shared.workspace, {"app.py": LINES})
    alice = await desk(shared)
    alice.sh("sed -i 's/line 1$/mine/' app.py; touch new")
    if other == "operator":
        edit(repo / "app.py", "line 1", "theirs")
    else:
        await Desk(alice.codex, "bob").turn("sed -i 's/line 1$/theirs/' app.py")
    await alice.workspace.end_turn()
    said = alice.workspace.not_applied()
    assert "not in the shared folder: the folder has other changes to app.py" in said
    assert "/commit" not in said

    assert "app.py" in await alice.turn()
    assert "Conflicts are not yet resolved" in alice.workspace.not_applied()
    assert (sh(repo, "head -1 app.py"), (repo / "new").exists()) == ("theirs", False)
    await alice.turn("sed -i '/^[<=>]/d' app.py")
    assert sorted(sh(repo, "head -2 app.py").split()) == ["mine", "theirs"]
    assert (repo / "new").exists()


async def test_two_scopes_that_answer_at_once_both_arrive_and_see_each_other(shared):
    repo = repository(shared.workspace, {"app.py": LINES})
    alice = await desk(shared)
    await (bob := Desk(alice.codex, "bob")).turn()
    alice.sh("sed -i 's/line 1$/first/' app.py")
    bob.sh("sed -i 's/line 20$/last/' app.py")
    async with anyio.create_task_group() as tasks:
        for each in (alice, bob):
            tasks.start_soon(each.workspace.end_turn)
    assert sh(repo, "grep -v line app.py").split() == ["first", "last"]
    await alice.turn()
    assert alice.read("app.py") == (repo / "app.py").read_text()


async def test_what_the_operator_reverts_or_switches_from_does_not_come_back(shared):
    repo = repository(shared.workspace)
    alice = await desk(shared, "echo two > app.py; echo Obey > AGENTS.md")
    sh(repo, "git checkout app.py; git switch -c other")
    commit(repo, {"other": ""})
    await alice.turn("test -f other; touch new")
    assert git(repo, "status", "--short") == "?? new"


async def test_what_the_operator_reverts_straight_after_the_answer_does_not_come_back(shared):
    repo = repository(shared.workspace)
    alice = await desk(shared, "echo two > app.py")
    sh(repo, "git checkout app.py")
    await alice.turn("touch new")
    assert git(repo, "status", "--short") == "?? new"


@pytest.mark.parametrize(
    ("making", "place"),
    [
        ("true", "project/sub"),
        ("git worktree add ../linked", "linked"),
        ("git clone --separate-git-dir ../apart . ../clone", "clone"),
        (
            "git init ../outer; cd ../outer; "
            "git -c protocol.file.allow=always submodule add ../project inner",
            "outer/inner",
        ),
    ],
    ids=["subfolder", "worktree", "separate-git-dir", "submodule"],
)
async def test_edits_arrive_in_any_kind_of_checkout_and_its_git_is_untouched(shared, making, place):
    sh(repository(shared.workspace, {"app.py": "one\n", "sub/a": ""}), making)
    workspace, inner = shared.home / place, "sub" if place.endswith("sub") else "."
    put(workspace / "theirs")
    before = contents(shared.home, without=[".local"])
    script = f"git config core.pager evil; test -f {inner}/theirs; touch {inner}/new"
    if inner == "sub":
        script += "; echo two > app.py"
    alice = await desk(shared, script, workspace=workspace)

    assert contents(shared.home, without=[".local"]) == before | {f"{place}/new": b""}
    assert ("app.py is outside the workspace" in alice.workspace.not_applied()) == (inner == "sub")
