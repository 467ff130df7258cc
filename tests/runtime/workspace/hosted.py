"""A project with a remote, and a colleague who has a clone of their own."""

from tests.runtime.workspace.desk import LINES, sh
from tests.support.machine import git, put, repository


class Hosted:
    def __init__(self, machine, files=None):
        self.machine = machine
        self.operator = repository(machine.workspace, files or {"app.py": LINES})
        self.remote, self.colleague = machine.folder / "remote.git", machine.folder / "colleague"
        sh(machine.folder, f"git clone -q --bare {self.operator} remote.git")
        sh(machine.folder, "git clone -q remote.git colleague")
        git(self.operator, "remote", "add", "origin", self.remote)
        machine.use(remote="origin")

    def colleague_does(self, script):
        return sh(self.colleague, f"git fetch -qp; {script}")

    def push(self, branch, script, message="Colleague", options="", start=None):
        """As the colleague, commit what the script does on the branch as the remote has it."""
        self.colleague_does(
            f"git checkout -q --detach origin/{start or branch}; {script}; git add -A; "
            f"git commit -qm '{message}' {options}; git push -qf origin HEAD:refs/heads/{branch}"
        )
        return self.tip(branch)

    def squash(self, branch, then="true"):
        self.push("main", f"git merge -q --squash origin/{branch}; {then}", "Squash")

    def tip(self, name):
        return git(self.remote, "rev-parse", name)

    def hook(self, name, script):
        put(self.remote / "hooks" / name, f"#!/bin/sh\n{script}\n").chmod(0o755)

    def away(self):
        self.remote.rename(self.remote.with_suffix(".away"))

    def back(self):
        self.remote.with_suffix(".away").rename(self.remote)

    def before_the_next_push(self, script):
        """Run the script in the remote, after the peer has fetched and before its push arrives."""
        once = put(self.machine.folder / "once", script)
        self.receive_with(f"[ ! -e {once} ] || (cd $1; sh {once}; rm {once}); git receive-pack $1")

    def receive_with(self, script):
        program = put(self.machine.folder / "receive", script)
        git(self.operator, "config", "remote.origin.receivepack", f"sh {program}")
