"""The same world with `--remote`. Its repository is the remote, and the peer's is a stale clone.

The team works on the remote, so what they leave uncommitted must reach no task, and their
switching branches changes the default one. A `/commit` may also meet a fault.
"""

from connector_codex.runtime.workspace.push import Pusher
from tests.runtime.workspace.desk import branches, sh
from tests.runtime.workspace.oracle import facts_at, facts_in
from tests.runtime.workspace.world import COMMANDS, World
from tests.support.machine import put

FAULTS = {
    "is_away": ("uploadpack", "false"),
    "refuses": ("receivepack", "git -c receive.hideRefs=refs/heads/codex receive-pack"),
    "drops_the_line": ("receivepack", "false"),
    "reports_a_failure": ("receivepack", 'f() { git receive-pack "$1"; false; }; f'),
}


class RemoteWorld(World):
    commands = tuple("commit" if name == "apply" else name for name in COMMANDS)
    longest_cut = 8

    def set_up_the_peer(self):
        self.clone, self.repo = self.repo, self.repo.rename(self.machine.folder / "remote")
        sh(self.repo, f"git clone -q . {self.clone}")
        put(self.clone / "uncommitted.txt", "uncommitted\n")
        self.in_the_clone = facts_in(self.clone)
        self.machine.use(remote="origin")

    def project_at(self, base):
        return facts_at(self.repo, base)

    async def turn(self, scope, step, cut):
        await scope.desk.codex.workspaces.remote_default_branch()  # As another scope's fetch.
        await super().turn(scope, step, cut)

    async def commit(self, scope, call):
        fault = self.dice.choice([None] * 4 + [*FAULTS, "is_overtaken", "is_overtaken"])
        self.say(f"    the remote {fault}")
        push = Pusher.push

        async def overtaken(pusher, ref, *commits):
            patch.setattr(Pusher, "push", push)
            if self.on != scope.ledger.branch == ref.removeprefix("refs/heads/"):
                self.dice.choice([self.reviewer_commits, self.reviewer_amends])(scope)
                self.refs_before = self.refs()
            return await push(pusher, ref, *commits)

        settings = (self.clone / ".git/config").read_text()
        if fault in FAULTS:
            sh(self.clone, "git config remote.origin.{} '{}'".format(*FAULTS[fault]))
        try:
            with self.machine.monkeypatch.context() as patch:
                if fault == "is_overtaken":
                    patch.setattr(Pusher, "push", overtaken)
                await super().commit(scope, call)
        finally:
            (self.clone / ".git/config").write_text(settings)
        self.tally["faults"] += bool(fault)
        for branch in self.refs_before.keys() & {*branches(self.repo)}:
            kept = f"git merge-base --is-ancestor {self.refs_before[branch]} {branch}"
            assert self.succeeds(self.repo, kept), f"{branch} has lost a commit"
        assert facts_in(self.clone) == self.in_the_clone

    def check_branch(self, scope, update):
        if update.push.failure:
            local = facts_at(self.clone, update.branch) if update.is_local else None
            scope.ledger.check_kept("Unpushed work", local or facts_in(scope.desk.copy))
        else:
            assert sh(self.repo, f"git rev-parse {update.branch}") == update.commit
            super().check_branch(scope, update)
