"""A scope's files without a Codex thread, for tests to which a real turn would add nothing."""

import subprocess

import pytest

from connector_codex.runtime.workspace import ModelNeeded
from tests.support.machine import ADA, Commands, Minder, git, put

LINES = "".join(f"line {n}\n" for n in range(1, 21))
"""Long enough for two changes not to touch."""


def sh(folder, script):
    identity = {
        f"GIT_{who}_{what}": value
        for who in ("AUTHOR", "COMMITTER")
        for what, value in (("NAME", "Someone"), ("EMAIL", "someone@example.invalid"))
    }
    env = {"PATH": "/usr/bin:/bin", **identity}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace").rstrip()


def edit(path, old, new):
    assert f"{old}\n" in path.read_text()
    path.write_text(path.read_text().replace(f"{old}\n", f"{new}\n"))


def commit(repo, files, message="Move on"):
    for name, text in files.items():
        put(repo / name, text)
    git(repo, "add", "--force", *files)
    git(repo, "commit", "-m", message)


def review(repo, branch, script):
    """Work on the branch as a reviewer would, and switch back."""
    sh(repo, f"git switch -q {branch}; {script}; git switch -q main")


def branches(repo):
    return git(repo, "branch", "--list", "codex/*", "--format=%(refname:short)").split()


def subjects(repo, revisions):
    return git(repo, "log", "--format=%s", revisions).splitlines()


def changes(repo, branch):
    return git(repo, "diff", "--name-status", "--no-renames", f"main...{branch}").splitlines()


def contents(folder, *, without=()):
    paths = (p for p in folder.rglob("*") if not {*without} & {*p.relative_to(folder).parts})
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


class Desk(Commands):
    def __init__(self, codex, scope="alice"):
        self.codex = codex
        self.workspace = codex.workspace(scope, None, Minder())
        self.copy = codex.workspaces.state / "copies" / scope

    async def turn(self, script="", people=(ADA,)):
        """As a turn that runs a command. Returns what the model would be told."""
        note = await self.workspace.begin_turn()
        await self.workspace.provide()
        if script:
            self.sh(script)
            self.workspace.sandbox.has_worked = True
        await self.workspace.end_turn(people, patience=30)
        return note

    def sh(self, script):
        return sh(self.copy, script)

    def read(self, name):
        return (self.copy / name).read_text()


async def conflicts(command):
    """The files that the command leaves for the model to mend."""
    with pytest.raises(ModelNeeded) as needed:
        await command
    return [*needed.value.files]


async def desk(machine, script="", **settings):
    """One whose copy is made, and has had the script run in it."""
    made = Desk(machine.prepare(**settings))
    await made.turn(script)
    return made
