"""A peer with `--remote`, as its people meet it."""

from tests.host.test_work import run, work
from tests.support.machine import git, put, repository
from tests.support.waiting import eventually


async def test_a_commit_is_pushed_by_the_operators_ssh_command_or_ends_as_not_pushed(team, model):
    repo = repository(team.workspace)
    remote, mode = team.folder / "remote.git", team.folder / "mode"
    git(repo, "clone", "--bare", ".", remote)
    git(repo, "remote", "add", "origin", f"git@forge.invalid:{remote}")
    git(repo, "config", "ssh.variant", "simple")
    git(repo, "config", "core.sshCommand", f'f() {{ . {mode}; sh -c "$2"; }}; f')
    put(mode, "")
    await team.peer(remote="origin")
    alice = await team.person()
    await work(alice, model, "echo two > app.py")

    put(mode, f"touch {mode}.hangs; sleep 600")
    ask = await alice.says("/commit Fix")
    await eventually(mode.with_suffix(".hangs").exists)
    await run(alice, "/cancel")
    assert (await alice.outcome_of(ask)).outcome == "cancelled"

    put(mode, "echo 'Permission denied (publickey).' >&2; exit 255")
    reply = await alice.outcome_of(await alice.says("/commit Fix"))
    assert (reply.outcome, reply.mark["branch"]) == ("refused", "codex/fix")
    assert "Not pushed. The remote origin asks for a login" in reply.text

    put(mode, "")
    reply = await alice.outcome_of(await alice.says("/commit"))
    assert (reply.outcome, "Pushed to origin." in reply.text) == ("completed", True)
    assert git(remote, "show", "codex/fix:app.py") == "two"
