"""An operator, a reviewer and two scopes on one real repository, with every outcome checked.

A *step* is a method that is named in one of the lists below. To add one, write the method,
have it tell the scope's `Ledger` what it meant to change, and name it there. A name that stands
twice is drawn twice as often.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from random import Random

from connector_codex.errors import SetupError
from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.workspace import ModelNeeded
from connector_codex.runtime.workspace.briefing import BEHIND, RETURNED
from tests.runtime.workspace.desk import Desk, branches, sh
from tests.runtime.workspace.oracle import Ledger, facts_at, facts_in, files_in
from tests.runtime.workspace.test_interruption import Killed
from tests.support.machine import ADA, put

NOT_UP_TO_DATE = (BEHIND, RETURNED, "The shared folder has changed")
MODEL = [
    *["edits"] * 6,
    *["adds_a_file", "removes_a_file", "renames", "commits", "commits", "amends"],
    *["branches_off", "commits_aside", "stashes", "pops", "checks_out_v1", "only_talks"],
]
TEAM = [
    *["operator_edits", "operator_commits", "operator_pulls"] * 2,
    *["operator_amends", "operator_throws_away", "operator_switches"],
]
TEAM_ON_A_BRANCH = [
    *["operator_merges", "operator_squashes", "reviewer_commits", "reviewer_amends"] * 2,
    "operator_tries_a_branch",
]
COMMANDS = [
    *["commit", "apply"] * 4,
    *["sync"] * 3,
    *["diff", "new", "new_from", "discard", "prune"],
]
_CONFLICT = re.compile(r"^<{7,} .*?\n(.*?)^={7,}\n(.*?)^>{7,} .*?\n", re.MULTILINE | re.DOTALL)


@dataclass
class Scope:
    name: str
    desk: Desk
    ledger: Ledger = field(default_factory=Ledger)
    aside: dict = field(default_factory=dict)
    """The facts that each of the copy's side branches and stashes alone holds."""
    has_own_commits: bool = False
    returns_to: str | None = None
    """The branch that the model left, while it has an old commit checked out."""


class World:
    commands = COMMANDS
    longest_cut = 5

    def __init__(self, machine, cutter, tally, seed):
        self.machine, self.repo, self.cutter = machine, machine.workspace, cutter
        self.tally = tally
        """How often each command was done, and how often it was refused."""
        self.dice, self.numbers = Random(seed), count()
        self.bases = {}
        """The base of each `codex/` branch that is not merged."""
        for _ in range(self.dice.choice([1, 2, 3])):
            self.new_file(self.repo, "first", lines=9)
        sh(self.repo, "git init -qb main; git add .; git commit -qm Begin")
        for then in ("git tag v1", "git branch release", "true"):
            self.edit(self.repo, "first")
            sh(self.repo, f"git commit -qam More --allow-empty; {then}")
        self.set_up_the_peer()
        codex = machine.prepare()
        self.scopes = {name: Scope(name, Desk(codex, name)) for name in ("alice", "bob")}

    def set_up_the_peer(self):
        self.machine.use(allow_refs=("release",))

    async def play(self):
        """One round: a turn, then the team's steps, then a command, perhaps cut short at first."""
        dice = self.dice
        scope = self.scopes[dice.choice(["alice"] * 4 + ["bob"])]
        if dice.random() < 0.85 or not scope.desk.copy.exists():
            await self.turn(scope, getattr(self, dice.choice(MODEL)), self.draw_cut())
        for _ in range(dice.randrange(4)):
            self.team_step(scope, dice.choice(TEAM + TEAM_ON_A_BRANCH if self.bases else TEAM))
        await self.command(scope, dice.choice(self.commands), self.draw_cut())
        self.tally["rounds"] += 1

    def draw_cut(self):
        """The step before which the peer is to be killed. Mostly it is 0, for none."""
        return self.dice.randint(1, self.longest_cut) if self.dice.random() < 0.2 else 0

    def say(self, text):
        print(text)  # Pytest shows it for a run that fails.

    # Files

    def tag(self, who):
        return f"{who}-{next(self.numbers)}"

    def new_file(self, folder, who, lines=3):
        text = "".join(f"{self.tag(who)}\n" for _ in range(lines))
        return put(folder / f"{self.tag(who)}.txt", text).name

    def edit(self, folder, who):
        """Insert, replace or delete a line: half the time at or beside an earlier edit."""
        if not (files := files_in(folder)):
            return self.new_file(folder, who)
        path = self.dice.choice(files)
        lines = path.read_text().splitlines()
        at = self.dice.randrange(len(lines) + 1)
        edited = [n for n, line in enumerate(lines) if not line.startswith("first")]
        if edited and self.dice.random() < 0.5:
            at = self.dice.choice(edited) + self.dice.choice([0, 0, 1])
        dropped, written = self.dice.choice([(0, 1), (0, 1), (1, 1), (1, 1), (1, 0)])
        lines[at : at + dropped] = [self.tag(who) for _ in range(written)]
        path.write_text("".join(f"{line}\n" for line in lines))
        self.say(f"    {path.name}: {' '.join(lines)}")
        return path.name

    def succeeds(self, folder, script, undo="true"):
        return sh(folder, f"if ({script}) >/dev/null; then echo yes; else {undo}; fi") == "yes"

    @property
    def on(self):
        return (self.repo / ".git/HEAD").read_text().strip().removeprefix("ref: refs/heads/")

    def project_at(self, base):
        return facts_in(self.repo) if self.on == base else facts_at(self.repo, base)

    # The model

    async def turn(self, scope, step, cut):
        had_copy, folder = scope.desk.copy.exists(), facts_in(self.repo)

        async def begin():
            note = await scope.desk.workspace.begin_turn()
            await scope.desk.workspace.provide()
            return note

        note, desk = await self.despite_a_crash(cut, begin), scope.desk
        self.say(f"{scope.name}: Codex {step.__name__}. {note[:40]}")
        await self.note_base(scope)
        if scope.returns_to:
            assert self.succeeds(
                desk.copy, f"git symbolic-ref -q HEAD || git switch -q {scope.returns_to}"
            )
            scope.returns_to = None
        elif not (had_copy and any(sign in note for sign in NOT_UP_TO_DATE)):
            self.check_up_to_date(scope, "A copy that is not said to be behind")
        before = facts_in(desk.copy)
        scope.ledger.check_kept("The copy", before)
        if step(scope) is not False:
            scope.ledger.record(before, facts_in(desk.copy))
        desk.workspace.sandbox.has_worked = True
        await desk.workspace.end_turn([ADA], patience=30)
        assert facts_in(self.repo) == folder

    def only_talks(self, scope):
        pass

    def edits(self, scope):
        self.edit(scope.desk.copy, scope.name)

    def adds_a_file(self, scope):
        self.new_file(scope.desk.copy, scope.name)

    def removes_a_file(self, scope):
        for path in self.dice.sample(files := files_in(scope.desk.copy), min(1, len(files))):
            path.unlink()

    def renames(self, scope):
        for path in self.dice.sample(files := files_in(scope.desk.copy), min(1, len(files))):
            path.rename(path.with_stem(self.tag(scope.name)))

    def commits(self, scope, options=""):
        self.edits(scope)
        scope.desk.sh(f"git add -A; git commit -q --allow-empty -m Model {options}")
        scope.has_own_commits = True

    def amends(self, scope):
        self.commits(scope, "--amend")

    def branches_off(self, scope):
        scope.desk.sh(f"git switch -qc {self.tag('topic')}")
        self.commits(scope)

    def commits_aside(self, scope):
        before, side = facts_in(scope.desk.copy), self.tag("side")
        name = self.new_file(scope.desk.copy, scope.name)
        scope.aside[side] = facts_in(scope.desk.copy) - before
        committing = f"git add {name}; git commit -qm Aside {name}"
        scope.desk.sh(f"git switch -qc {side}; {committing}; git switch -q -")

    def stashes(self, scope):
        if "stash" not in scope.aside:
            self.edits(scope)
            self.adds_a_file(scope)
            before = facts_in(scope.desk.copy)
            scope.desk.sh("git add -A; git stash -q")
            scope.aside["stash"] = before - facts_in(scope.desk.copy)

    def pops(self, scope):
        if "stash" in scope.aside:
            self.commits(scope)
            if self.succeeds(scope.desk.copy, "git stash pop", undo="git reset -q --hard"):
                del scope.aside["stash"]

    def checks_out_v1(self, scope):
        """It stays there until its next turn, and may add a file. Only that file is work."""
        if scope.has_own_commits or scope.desk.sh("git status --short"):
            return None
        scope.returns_to = scope.desk.sh("git branch --show-current; git checkout -q v1")
        if self.dice.random() < 0.5:
            before = facts_in(scope.desk.copy)
            self.adds_a_file(scope)
            scope.ledger.record(before, facts_in(scope.desk.copy))
        return False

    async def resolve(self, scope, names):
        """As a careful model would: keep the task's changes, and take the rest from the project."""
        ledger, workspace = scope.ledger, scope.desk.workspace

        def both(conflict):
            ours, theirs = conflict[1].split(), conflict[2].split()
            ledger.unsure |= {*ours} - {*theirs} - ledger.added
            if ledger.reviews:  # Their side may be the branch, which is on older code.
                ledger.unsure |= {*theirs} - {*ours}
            return "".join(f"{x}\n" for x in (*(x for x in ours if x in ledger.added), *theirs))

        await workspace.begin_turn()
        await workspace.provide()
        paths = [scope.desk.copy / name for name in names]
        others = (path for path in files_in(scope.desk.copy) if path not in paths)
        seen = {line for path in others for line in path.read_text().split()}
        for path in paths:
            text = path.read_text() if path.exists() else ""
            self.say(f"    conflict in {path.name}: {text.split()}")
            if not _CONFLICT.search(text):  # One side has deleted or renamed the file.
                ledger.unsure |= {path.name, *text.split()} - (ledger.added - {path.name})
            lines = dict.fromkeys(_CONFLICT.sub(both, text).split())
            if path.exists():
                kept = (x for x in lines if x not in ledger.removed and x not in seen)
                path.write_text("".join(f"{line}\n" for line in kept))
            seen |= {*lines}
        workspace.sandbox.has_worked = True
        await workspace.end_turn([ADA], patience=30)

    # The operator and the reviewer

    def team_step(self, scope, step):
        self.say(step)
        is_trying = self.on.startswith("codex/")
        if is_trying and not self.succeeds(self.repo, "git switch -q -"):
            self.operator_throws_away(scope)
            sh(self.repo, "git switch -q -")
        on, head, folder = self.on, facts_at(self.repo, "HEAD"), facts_in(self.repo)
        getattr(self, step)(scope)
        new_head, new_folder = facts_at(self.repo, on), facts_in(self.repo)
        for ledger in (each.ledger for each in self.scopes.values()):
            if step not in ("operator_throws_away", "operator_switches"):
                ledger.folder_changed(folder, new_folder)
            if ledger.base == on:
                if step == "operator_amends":
                    ledger.unsure |= ledger.taken & (head ^ new_head)
                ledger.base_moved(head, new_head)

    def operator_edits(self, scope):
        self.edit(self.repo, "operator")

    def operator_commits(self, scope):
        sh(self.repo, "git add -A; git commit -q --allow-empty -m Operator")

    def operator_pulls(self, scope):
        self.in_another_checkout(self.on, "team", "", f"git -C {self.repo} merge -q --ff-only")

    def operator_amends(self, scope):
        name = self.edit(self.repo, "operator")
        if sh(self.repo, "git rev-parse HEAD") != sh(self.repo, "git rev-parse v1"):
            sh(self.repo, f"git add {name}; git commit -q --allow-empty --amend -m Amended {name}")

    def operator_throws_away(self, scope):
        sh(self.repo, "git reset -q --hard; git clean -qf")

    def operator_switches(self, scope):
        self.succeeds(self.repo, f"git switch -q {'release' if self.on == 'main' else 'main'}")

    def operator_tries_a_branch(self, scope):
        if self.bases:
            self.succeeds(self.repo, f"git switch -q {self.dice.choice([*self.bases])}")

    def operator_merges(self, scope, merging="git merge -q --no-edit {0}"):
        if not (ready := [branch for branch, base in self.bases.items() if base == self.on]):
            return
        branch = self.dice.choice(ready)
        if self.succeeds(self.repo, merging.format(branch), undo="git reset -q --merge"):
            self.say(f"    took {branch}")
            del self.bases[branch]
            if self.dice.random() < 0.5:
                sh(self.repo, f"git branch -qD {branch}")

    def operator_squashes(self, scope):
        self.operator_merges(scope, "git merge --squash {0} && git commit --allow-empty -m Squash")

    def reviewer_commits(self, scope, options=""):
        if (branch := scope.ledger.branch) in self.bases:
            before = facts_at(self.repo, branch)
            self.in_another_checkout(branch, "reviewer", options, f"git branch -qf {branch}")
            scope.ledger.reviews.append((before, facts_at(self.repo, branch)))

    def reviewer_amends(self, scope):
        self.reviewer_commits(scope, "--amend")

    def in_another_checkout(self, branch, who, options, taking):
        """Commit an edit on the branch, and give that commit to the command `taking`."""
        other = self.machine.folder / "other"
        sh(self.repo, f"git worktree add -q --detach {other} {branch}")
        self.edit(other, who)
        sh(other, f"git add -A; git commit -q --allow-empty -m {who} {options}")
        self.succeeds(other, f"{taking} $(git rev-parse HEAD)")
        sh(self.repo, f"git worktree remove {other}")

    # Commands

    async def command(self, scope, name, cut):
        folder, self.refs_before = facts_in(self.repo), self.refs()
        self.say(f"{scope.name}: {name}")

        async def call(method, *arguments, **options):
            def run():
                return getattr(scope.desk.workspace, method)(*arguments, **options)

            outcome = await self.despite_a_crash(cut, run)
            self.say(f"    {str(outcome)[:200]}")
            return outcome

        try:
            await getattr(self, name)(scope, call)
            self.tally[name, "done"] += 1
        except GitFailed:
            raise
        except SetupError as refusal:
            self.say(f"    refused: {refusal}")
            assert cut or (facts_in(self.repo), self.refs()) == (folder, self.refs_before)
            self.tally[name, "refused"] += 1
            if isinstance(refusal, ModelNeeded):
                await self.after_conflict(scope, name, refusal.files)
        assert name == "apply" or facts_in(self.repo) == folder
        changed = {ref for ref, _ in self.refs_before.items() ^ self.refs().items()}
        assert changed <= ({scope.ledger.branch} if name == "commit" else set())
        for place, facts in scope.aside.items():
            assert facts <= facts_at(scope.desk.copy, place), f"{place} has lost work"

    async def despite_a_crash(self, cut, action):
        """If the action gets as far as that step, start the peer afresh and do it again."""
        with suppress(Killed), self.cutter.at(cut):
            return await action()
        self.say("    killed")
        self.tally["crashes"] += 1
        codex = self.machine.prepare()
        for scope in self.scopes.values():
            scope.desk = Desk(codex, scope.name)
        return await action()

    def refs(self):
        listing = sh(self.repo, "git for-each-ref --format='%(refname:short) %(objectname)'")
        return dict(map(str.split, listing.splitlines()))

    async def note_base(self, scope, *, may_change=False):
        ledger, base = scope.ledger, (await scope.desk.workspace.status()).base
        if base != ledger.base:
            assert may_change or ledger.added <= ledger.undecided, "Work moved to another base"
            scope.ledger = Ledger(base)

    async def after_conflict(self, scope, command, files):
        ledger = scope.ledger
        ledger.unsure |= ledger.undecided
        await self.resolve(scope, files)
        if command == "sync" and not ledger.reviews:
            self.check_up_to_date(scope, "The copy, with its conflicts resolved,")

    def check_up_to_date(self, scope, what):
        ledger, project = scope.ledger, self.project_at(scope.ledger.base)
        # In a file with applied work, the operator's own edits cannot always be told from it.
        mixed = project ^ facts_at(self.repo, ledger.base) if ledger.was_applied else set()
        excused = mixed - ledger.added - ledger.removed
        ledger.check(what, facts_in(scope.desk.copy), project, excused=excused | ledger.touched)
        ledger.unsure |= ledger.removed - project - ledger.written

    def check_named(self, scope, outcome):
        for place in scope.aside:
            assert any(place in each for each in outcome.aside), f"{place} is not named"

    def check_delivered(self, scope, what, *places):
        ledger = scope.ledger
        assert not scope.aside
        if ledger.branch in branches(self.repo):
            places = (*places, facts_at(self.repo, ledger.branch))
        ledger.check_kept(what, facts_at(self.repo, ledger.base), *places)

    def end_task(self, scope, base=""):
        scope.ledger, scope.aside = Ledger(base), {}
        scope.has_own_commits, scope.returns_to = False, None

    async def diff(self, scope, call):
        outcome, ledger = await call("diff"), scope.ledger
        self.check_named(scope, outcome)
        plus, minus = (
            {*re.findall(rf"^\{sign}(\w+-\d+)$", outcome.patch.text, re.MULTILINE)} for sign in "+-"
        )
        excused = ledger.taken | ledger.undecided
        lines = {fact for fact in ledger.added if not fact.endswith(".txt")}
        assert (plus - minus) - excused == lines - excused
        assert minus - plus <= ledger.removed | excused

    async def commit(self, scope, call):
        outcome, ledger = await call("commit", None, "Work", ADA), scope.ledger
        self.check_named(scope, outcome)
        scope.has_own_commits = scope.has_own_commits and not outcome.published
        if not outcome.published:
            if not outcome.leaves_changes:
                ledger.check_kept("With nothing to commit, it", facts_at(self.repo, ledger.base))
            return
        self.check_branch(scope, outcome.published)

    def check_branch(self, scope, update):
        ledger, branch = scope.ledger, update.branch
        if ledger.branch and ledger.branch in (branch, update.replaces):
            ledger.take_in_reviews()
        for other in self.scopes.values():
            if other.ledger.branch == branch:  # Its own was deleted, which set the name free.
                other.ledger.branch = None
        ledger.branch, self.bases[branch] = branch, ledger.base
        fork = facts_at(self.repo, sh(self.repo, f"git merge-base {ledger.base} {branch}"))
        ledger.check("The branch", facts_at(self.repo, branch), fork, excused=ledger.taken)

    async def sync(self, scope, call):
        self.check_named(scope, await call("sync"))
        await self.note_base(scope)
        if scope.ledger.branch in self.bases:
            scope.ledger.take_in_reviews()
        self.check_up_to_date(scope, "The synced copy")

    async def apply(self, scope, call):
        ledger, before = scope.ledger, facts_in(self.repo)
        self.check_named(scope, await call("apply"))
        after, ledger.was_applied = facts_in(self.repo), True
        elsewhere = ledger.taken if self.on != ledger.base else set()
        excused = ledger.touched | elsewhere
        for path in files_in(self.repo):
            if path.name in excused - before:  # Someone had renamed it, and it has come again.
                excused |= {x for line in path.read_text().split() for x in (line, f"{line} again")}
        ledger.check("The folder", after, before, excused=excused)
        for other in self.scopes.values():
            other.ledger.folder_changed(before, after)

    async def new(self, scope, call, named=None):
        outcome = await call("start_task", named, ADA)
        if outcome.keeps_work:
            if outcome.base != scope.ledger.base:  # It keeps what the model did on that commit.
                assert scope.returns_to
                scope.ledger.base, scope.ledger.branch, scope.returns_to = named, None, None
                scope.ledger.unsure |= scope.ledger.added | scope.ledger.removed
            return
        self.check_delivered(scope, "/new")
        self.end_task(scope, outcome.base)
        if branch := outcome.continued_branch:
            assert outcome.base == self.bases[branch]
            fork = sh(self.repo, f"git merge-base {outcome.base} {branch}")
            scope.ledger.branch = branch
            scope.ledger.record(facts_at(self.repo, fork), facts_at(self.repo, branch))
            scope.ledger.base_moved(facts_at(self.repo, fork), facts_at(self.repo, outcome.base))
            scope.ledger.check_kept("The copy", facts_in(scope.desk.copy))
            # The operator's uncommitted work goes on top of the branch only where it fits.
            scope.ledger.unsure |= self.project_at(outcome.base) ^ facts_at(self.repo, outcome.base)
        else:
            assert outcome.base == named or not named
            self.check_up_to_date(scope, "The new task")

    async def new_from(self, scope, call):
        others = {each.ledger.branch for each in self.scopes.values() if each is not scope}
        free = [branch for branch in self.bases if branch not in others]
        await self.new(scope, call, self.dice.choice(["main", "release", "v1", *free, *free]))

    async def discard(self, scope, call):
        await call("discard")
        assert not scope.desk.copy.exists()
        self.end_task(scope)

    async def prune(self, scope, call):
        if await call("remove_if_delivered", dry_run=False) is not None:
            self.check_delivered(scope, "Pruning", facts_in(self.repo))
            self.end_task(scope)
