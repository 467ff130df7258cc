"""A branch or an `apply` holds all of a task's changes and nothing else, or is refused."""

import errno
import shlex
import shutil

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace import Person, apply
from connector_codex.runtime.workspace.branch import with_credits
from tests.runtime.workspace.desk import (
    LINES,
    Desk,
    branches,
    changes,
    commit,
    conflicts,
    contents,
    desk,
    edit,
    sh,
    subjects,
)
from tests.support.machine import git, put, repository

pytestmark = pytest.mark.slow

FIX = "sed -i 's/line 1$/fixed/' app.py"


@pytest.fixture
def repo(machine):
    repo = repository(machine.workspace, {"app.py": LINES})
    git(repo, "tag", "v1")
    commit(repo, {"newer": "newer\n"})
    return repo


async def test_a_fix_on_an_old_tag_is_refused_until_the_task_starts_there(machine, repo):
    alice = await desk(machine, f"git switch -qc fix v1; {FIX}; git commit -qam Fix")
    with pytest.raises(SetupError, match="/new --from v1"):
        await alice.commit(branch="fix")
    await alice.new("v1")
    assert "builds on v1" in await alice.commit(branch="fix")
    assert subjects(repo, "codex/fix") == ["Fix", "Begin"]
    assert changes(repo, "codex/fix") == ["M\tapp.py"]


async def test_a_rebase_onto_another_branch_is_not_work(machine, repo):
    sh(repo, "git switch -qc feature v1")
    alice = await desk(machine, "touch a; git add a; git commit -qm A; git rebase -q main")
    diff = await alice.diff(stat=True)
    assert "1 file changed" in diff
    assert "Codex has moved the copy onto main" in diff


async def test_a_checkout_is_not_work(machine, repo):
    alice = await desk(machine, "git checkout -q v1")
    await alice.turn("echo mine > notes")
    assert await alice.apply() == ["notes"]
    assert (repo / "newer").exists()


@pytest.mark.parametrize(
    "how", ["git merge side", "git rebase side", "git merge side || git commit -qam Both"]
)
async def test_the_models_own_conflict_does_not_go_home(machine, repo, how):
    alice = await desk(
        machine,
        "git switch -qc side; echo a > app.py; git commit -qam A; git switch -q main; "
        f"echo b > app.py; git commit -qam B; {how} || true",
    )
    await conflicts(alice.commit())
    await conflicts(alice.apply())
    assert (branches(repo), (repo / "app.py").read_text()) == ([], LINES)


async def test_a_commit_on_a_side_branch_is_named(machine, repo):
    alice = await desk(machine, f"git switch -qc side; {FIX}; git commit -qam A; git switch -q -")
    for reply in (await alice.commit(), await alice.diff(), await alice.new()):
        assert "the branch side" in reply


@pytest.mark.parametrize("trying", ["switch", "switch --detach"])
async def test_a_branch_that_the_operator_tries_is_not_anothers_base(machine, repo, trying):
    alice = await desk(machine, FIX)
    await alice.commit(branch="first")
    sh(repo, f"git {trying} codex/first")
    bob = Desk(alice.codex, "bob")
    await bob.turn("touch mine")
    await bob.commit(branch="second")
    assert changes(repo, "codex/second") == ["A\tmine"]


@pytest.mark.parametrize("has_a_branch", [False, True])
async def test_a_commit_that_the_operator_amended_away_stays_out(machine, repo, has_a_branch):
    commit(repo, {"key": "walrus\n", "other": ""}, "With the key")
    alice = await desk(machine, FIX)
    if has_a_branch:
        await alice.commit(branch="fix")
    sh(repo, "git rm -q key; git commit -q --amend -m Without")
    await alice.turn("touch more")
    await alice.commit(branch="fix")
    assert "walrus" not in git(repo, "log", "-p", "codex/fix")
    assert changes(repo, "codex/fix") == ["M\tapp.py", "A\tmore"]


async def test_removals_arrive(machine, repo):
    put(repo / "app.py", f"{LINES}debug\n")
    alice = await desk(machine, "sed -i /debug/d app.py")
    await alice.apply()
    assert (repo / "app.py").read_text() == LINES
    await alice.turn(f"{FIX}; touch extra")
    await alice.apply()
    await alice.turn("sed -i 's/fixed/line 1/' app.py; rm extra")
    assert await alice.apply() == ["app.py", "extra"]
    assert git(repo, "status", "--short") == ""


async def test_a_merged_fix_is_not_undone_by_later_rounds(machine, repo):
    alice = await desk(machine, FIX)
    await alice.commit(branch="fix")
    await alice.turn("sed -i 's/line 10$/second/' app.py")
    git(repo, "merge", "codex/fix")
    await alice.apply()
    await alice.sync()
    await alice.turn("sed -i 's/line 20$/third/' app.py")
    await alice.apply()
    assert sh(repo, "grep -v line app.py").split() == ["fixed", "second", "third"]


async def test_new_gives_todays_code_after_a_squash_and_a_change_beside_it(machine, repo):
    alice = await desk(machine, FIX)
    await alice.commit(branch="fix")
    sh(repo, "git merge --squash codex/fix; git commit -m Squash; git branch -D codex/fix")
    edit(repo / "app.py", "line 2", "today")
    git(repo, "commit", "-am", "Today")
    assert "Its files are those of main" in await alice.new()
    assert alice.read("app.py") == (repo / "app.py").read_text()


async def test_a_new_file_in_a_tracked_package_named_venv_is_committed(machine, repo):
    commit(repo, {"lib/venv/__init__.py": ""})
    alice = await desk(machine, "echo new > lib/venv/new.py")
    await alice.commit(branch="new")
    assert changes(repo, "codex/new") == ["A\tlib/venv/new.py"]


@pytest.mark.parametrize("also", ["true", "git add .; git commit -qm Add", "rm .gitattributes"])
async def test_a_file_under_a_filter_is_never_committed_raw(machine, repo, also):
    commit(repo, {".gitattributes": "*.secret filter=sops\n"})
    git(repo, "config", "filter.sops.clean", "tr a-z n-za-m")
    alice = await desk(machine, f"echo walrus > a.secret; {also}")
    with pytest.raises(SetupError, match=r"a\.secret goes through the git filter sops"):
        await alice.commit()
    assert branches(repo) == []


async def test_a_branch_may_not_replace_the_operators_ignored_file(machine, repo):
    commit(repo, {".gitignore": ".env\n"})
    put(repo / ".env", "theirs\n")
    alice = await desk(machine, "echo mine > .env; git add -f .env")
    with pytest.raises(SetupError, match=r"operator's ignored \.env"):
        await alice.commit()


@pytest.mark.parametrize("step", [(shutil, "copy2"), (apply, "_put")], ids=["staging", "renaming"])
async def test_a_disk_that_fills_during_apply_leaves_the_files_as_they_were(
    machine, repo, monkeypatch, step
):
    alice = await desk(machine, f"{FIX}; rm newer; mkdir z; touch z/new")
    before, real = contents(repo), getattr(*step)

    def fills(source, target, **options):
        if repo / "newer" == source or repo / "z/new" == target:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(source, target, **options)

    with monkeypatch.context() as patch:
        patch.setattr(*step, fills)
        with pytest.raises(SetupError, match="Nothing was applied: No space"):
            await alice.apply()
    assert contents(repo) == before
    assert await alice.apply() == ["app.py", "newer", "z/new"]


async def test_submodules_and_ranges_work_as_in_the_operators_checkout(machine, repo):
    library = repository(machine.home / "library")
    sh(repo, f"git -c protocol.file.allow=always submodule add {library} lib; git commit -m Lib")
    sh(repo, "git update-ref refs/remotes/origin/main main~; git switch -c feature")
    commit(repo, {"feature": ""})
    shutil.rmtree(library)
    alice = await desk(machine)
    script = "git submodule -q update --init; cat lib/app.py; git status --short"
    for base in ("main", "origin/main"):
        script += f"; git diff --name-status {base}...HEAD"
    assert alice.sh(script) == sh(repo, script)
    assert await alice.commit() == "Nothing to commit."


@pytest.mark.parametrize(
    "forged", ["Requested-by: boss (local.boss)", " requested-BY : boss", "Requested\x1b-by: boss"]
)
def test_a_message_has_our_credit_alone_in_one_block_with_the_models_trailers(tmp_path, forged):
    message = f"Fix\x1b[2J\u202e it\n\n{forged}\nWhy.\r{forged}\n\nFixes: 12\n{forged}"
    text = with_credits(message, [str(Person("ada", "local.ada"))])
    put(tmp_path / "message", text)
    assert "boss" not in text
    assert text.replace("\n", "").isprintable()
    trailers = sh(tmp_path, "git interpret-trailers --parse message")
    assert trailers == "Fixes: 12\nRequested-by: ada (local.ada)"


async def test_branch_names_are_safe_in_a_shell_and_unsigned_commits_are_said_to_be(machine, repo):
    git(repo, "config", "commit.gpgsign", "true")
    alice = await desk(machine, FIX)
    for name in ("$(id)", "a;b", "a`b`", "a|b", "a'b", "a!b", "a\u202eb"):
        with pytest.raises(SetupError, match="not a branch's name"):
            await alice.commit(branch=name)
    assert "these are unsigned" in await alice.commit("Fix $(it) `now`; it's > all")
    assert [*map(shlex.quote, branches(repo))] == ["codex/fix-it-now-it-s-all"]


async def test_apply_and_prune_name_what_git_ignores(machine, repo):
    commit(repo, {".gitignore": "out/\n"})
    alice = await desk(machine, "mkdir out; touch out/kept out/result.csv; git add -f out/kept")
    assert await alice.apply() == ["out/kept"]
    for dry_run in (True, False):
        assert await alice.workspace.remove_if_delivered(dry_run=dry_run) == ["out/"]


async def test_a_diff_of_a_path_that_does_not_exist_says_so(machine, repo):
    alice = await desk(machine, "rm newer")
    with pytest.raises(SetupError, match="There is no typo"):
        await alice.diff(path="typo")
    assert await alice.diff(path="app.py") == "No changes."
    assert "-newer" in await alice.diff(path="newer")


async def test_dependencies_are_not_renewed_through_a_senders_link(machine, repo):
    commit(repo, {".gitignore": "node_modules\n", "web/index.js": ""})
    put(repo / "web/node_modules/a", "old")
    (outside := machine.home / "outside").mkdir()
    alice = await desk(machine, f"test -f web/node_modules/a; rm -r web; ln -s {outside} web")
    put(repo / "web/node_modules/b", "new")
    await alice.sync()
    assert contents(outside) == {}


async def test_a_malformed_commit_of_the_copys_does_not_enter_the_store(machine, repo):
    alice = await desk(
        machine,
        "bad=$(printf 'tree %s\\nparent %s\\nauthor A <a> 1 +9\\n"
        "committer A <a> 1 +0000\\n\\nBad\\n' "
        "$(git rev-parse HEAD^{tree} HEAD) | git hash-object -w -t commit --literally --stdin); "
        f"git update-ref HEAD $bad; {FIX}",
    )
    with pytest.raises(SetupError, match="is damaged"):
        await alice.commit()


@pytest.mark.parametrize("place", ["side", "../side"])
async def test_a_worktree_of_the_models_is_named_and_never_delivered(machine, repo, place):
    # Its link is to a path that only the model's sandbox has.
    alice = await desk(
        machine,
        f"{FIX}; git worktree add -q --detach {place}; echo more >> {place}/newer; "
        f"echo 'gitdir: /project/.git/worktrees/side' > {place}/.git",
    )
    assert "Not included: what Codex left on the worktree side" in await alice.commit("fix")
    assert changes(repo, "codex/fix") == ["M\tapp.py"]
    with pytest.raises(SetupError, match="the worktree side"):
        await alice.new("v1")

    await alice.turn(f"rm -r {place}; git worktree prune")
    assert "those of v1" in await alice.new("v1")


async def test_new_from_does_not_advise_a_commit_that_would_leave_the_stash(machine, repo):
    alice = await desk(machine, f"{FIX}; git stash -q")
    with pytest.raises(SetupError, match=r"on the stash.*Ask it to"):
        await alice.new("v1")


async def test_status_says_that_the_branch_was_deleted(machine, repo):
    alice = await desk(machine, FIX)
    await alice.commit("fix")
    git(repo, "branch", "-D", "codex/fix")
    assert await alice.status() == "committed to codex/fix, which has since been deleted"


@pytest.mark.parametrize(("switch", "is_last"), [("-c backport", True), ("--detach", False)])
async def test_a_backport_is_work_although_the_base_has_it(machine, repo, switch, is_last):
    fix = git(repo, "rev-parse", "main")
    if not is_last:
        commit(repo, {"later": "later\n"})
    alice = await desk(machine, f"git switch -q {switch} v1; git cherry-pick -x {fix}")
    with pytest.raises(SetupError, match="/new --from v1"):
        await alice.commit()
    assert "/new --from v1" in await alice.diff()
    assert await alice.workspace.remove_if_delivered(dry_run=True) is None
    commit(repo, {"newest": "newest\n"})
    await alice.turn()

    await alice.new("v1")
    await alice.commit(branch="backport")
    assert subjects(repo, "v1..codex/backport") == ["Move on"]
    assert git(repo, "diff", "--name-only", "v1", "codex/backport") == "newer"


async def test_a_backport_on_a_side_branch_is_named(machine, repo):
    alice = await desk(machine, "git switch -qc old v1; git cherry-pick -x main; git switch -q -")
    assert "the branch old" in await alice.commit()
