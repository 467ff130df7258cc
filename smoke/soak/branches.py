"""The checker of the `codex/` branches, and of what each `/commit` said. It asks only git."""

import re
import subprocess
from collections import defaultdict
from functools import cache

from smoke.soak.evidence import UNCOMMITTED, scopes_in, tags_in

NOTHING = "Nothing to commit."

_REPORTED = re.compile(
    r"(Committed (?P<commit>\w+) to|Nothing new to commit\. The work is on) "
    r"the branch (?P<branch>codex/[\w-]+)"
)
_PUSHED = re.compile(r"Pushed to origin\.|origin has it\.")
_OPERATORS = ("--exclude=codex/*", "--branches")


class Repository:
    def __init__(self, folder):
        self._folder = folder
        self.branches = self._git(
            "branch", "--list", "--format=%(refname:short)", "codex/*"
        ).split()
        self.notes = cache(self._notes)

    def additions(self, branch):
        """The messages and patches of the commits that the operator's own branches lack.

        Of a merge, that is only what came from neither side.
        """
        return self._git("log", "--cc", "--patch", "--format=%B", branch, "--not", *_OPERATORS)

    def has(self, commit):
        return bool(self._git("rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"))

    def contains(self, tip, commit):
        return self._git("merge-base", tip, commit).startswith(commit)

    def tip_at(self, branch, moment):
        """Where the reflog says that the branch was. It counts in whole seconds."""
        entries = self._git("reflog", "--date=unix", "--format=%H %gd", f"refs/heads/{branch}")
        moves = re.findall(r"(\w+) .*@\{(\d+)\}", entries)
        return next((commit for commit, at in moves if int(at) <= moment), None)

    def _notes(self, revision):
        return tags_in(self._git("grep", "-h", "", revision, "--", "*.note"))

    def _git(self, *arguments):
        """What git prints, which is nothing for what is not there."""
        command = ["git", "-C", self._folder, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def audit_branches(evidence, requests, closings, report):
    """Add what is wrong to the report. Returns the tags that the project's branches hold."""
    local, remote = Repository(evidence.project), Repository(evidence.remote)
    for place, repository in {"local": local, "remote": remote}.items():
        report.branches[place] = len(repository.branches)
        for branch in repository.branches:
            flaws = _strays(repository.additions(branch))
            report.problems += [f"the {place} {branch} {flaw}" for flaw in flaws]

    written = _written_for_dms(evidence, requests)
    for request in requests:
        if not request.text.startswith("/commit"):
            continue
        owed = {tag for tag, at in written[request.peer, request.scope] if at < request.at}
        for closing in dict.fromkeys(closings[request.id]):
            report.commits[_gist(closing)] += 1
            flaws = _untruths(closing, owed, local, remote, closing.peer in evidence.pushers)
            report.problems += [f"{request.id} {flaw}: {closing.text[:200]}" for flaw in flaws]
    return set().union(*map(local.notes, local.branches))


def _strays(additions):
    """Each `/commit` has its scope's tag for a message, so a branch must show just one scope."""
    if len(scopes := scopes_in(additions)) != 1:
        yield f"holds the text of {sorted(scopes)}"
    if UNCOMMITTED in additions:
        yield "holds the operator's uncommitted work"
    paths = re.findall(r"(?m)^diff --(?:git a/|cc )(\S+)", additions)
    if others := sorted({path for path in paths if not path.endswith(".note")}):
        yield f"changes {others}, which no turn did"


def _written_for_dms(evidence, requests):
    """By peer and scope. Either peer may have written the tag of an anycast or a mention."""
    written = defaultdict(list)
    for request in requests:
        if request.scope == request.sender and (at := evidence.written.get(request.text)):
            written[request.peer, request.scope].append((request.text, at))
    return written


def _gist(closing):
    if not (said := _REPORTED.match(closing.text)):
        return "nothing to commit" if NOTHING in closing.text else closing.outcome
    gist = "committed" if said["commit"] else "nothing new"
    if _PUSHED.search(closing.text):
        return f"{gist}, pushed"
    return f"{gist}, not pushed" if "Not pushed." in closing.text else gist


def _untruths(closing, owed, local, remote, must_push):
    """`owed` is what the scope had written by then. An earlier task's branch may have some."""
    said = _REPORTED.match(closing.text)
    if not said and NOTHING not in closing.text:
        if closing.outcome == "completed":
            yield "names no branch"
        return
    branch, commit = said.group("branch", "commit") if said else (None, None)
    earlier = (local.notes(each) for each in local.branches if each != branch)
    owed = owed.difference(*earlier)
    if said and not (branch in local.branches and local.has(commit or branch)):
        yield "reported what the project lacks"
        return
    held = local.notes(commit or branch) if said else set()
    if left_out := owed - held:
        yield f"left out {sorted(left_out)}"
    if not said:
        return
    if not held <= local.notes(branch):  # A `/sync` may have replaced the commit, but not its work.
        yield "reported work that the branch has lost"
    if strangers := scopes_in(" ".join(held)) - {closing.audience}:
        yield f"reported a branch of {sorted(strangers)}"
    if _PUSHED.search(closing.text):
        tip = remote.tip_at(branch, closing.at)
        if not (tip and (remote.contains(tip, commit) if commit else owed <= remote.notes(tip))):
            yield "said that it had pushed what the remote lacked"
        elif not remote.contains(branch, tip):
            yield "pushed what the remote has since lost"
    elif must_push and closing.outcome == "completed":
        yield "was completed with no push"
