"""A short soak, and proof that its checker can fail."""

import time

import pytest

from smoke.soak.audit import DEATHS, audit
from smoke.soak.evidence import Evidence, Mishap
from smoke.soak.mishaps import KINDS
from smoke.soak.project import Project
from smoke.soak.run import soak
from tests.support.machine import git, put

ONE, TWO, ADA = "local.one", "local.two", "<local.ada|1>"


async def test_every_request_has_one_outcome_through_every_kind_of_fault():
    report = await soak(seed=7, messages=300, faults=len(KINDS), scopes=10, burst=5)

    assert (report.problems, report.unanswered) == ([], [])
    assert report.faults.keys() == set(KINDS)
    assert report.outcomes["completed"] > 200
    assert report.files
    assert report.through_gateway
    assert report.branches["local"] > report.branches["remote"] > 0


def message(subject, id, text, at, **fields):
    return f"cotal.main.{subject}", {"id": id, "ts": at * 1000, "parts": [{"text": text}], **fields}


def reply(id="reply", by=ONE, to="local.ada", text=ADA, outcome="completed", at=20, also=()):
    mark = {"covers": ["request", *also], "outcome": outcome}
    return message(f"inst.{to}.{by}", id, text, at, **{"x-codex": mark})


def cancel(at):
    return message(f"inst.{ONE}.local.ada", "cancel", "/cancel", at)


def audited(*messages, **evidence):
    return audit(Evidence({ONE: "one", TWO: "two"}, messages, **evidence))


DM = message(f"inst.{ONE}.local.ada", "request", ADA, 10)
ANYCAST = message("svc.coder.local.ada", "request", ADA, 10)
BOTH = (ANYCAST, reply(), reply("second", by=TWO, at=30))


def test_the_audit_counts_what_is_missing_or_stored_again():
    assert audited(DM).unanswered == ["request"]
    twice = audited(DM, reply(), reply(at=21))
    assert (twice.stored_again, twice.problems) == (1, [])


@pytest.mark.parametrize(
    ("messages", "finding"),
    [
        ([DM, reply(), reply("second")], "several outcomes"),
        ([DM, reply(to="local.bob", text="")], "was answered to local.bob"),
        ([DM, reply(by=TWO)], "a peer that it was not for"),
        ([DM, reply(text=f"{ADA} <local.bob|2>")], "the text of {'local.bob'}"),
        ([DM, reply(text="Done.")], "without being read"),
        ([cancel(9), DM, reply(outcome="cancelled")], "cancelled for no reason"),
        ([DM, reply(outcome="failed")], "failed for no reason"),
        ([DM, reply(outcome="refused")], "refused for no reason"),
        (BOTH, "several outcomes"),
    ],
)
def test_the_audit_finds_each_kind_of_wrong_outcome(messages, finding):
    (problem,) = audited(*messages).problems
    assert finding in problem


@pytest.mark.parametrize(
    ("mishap", "is_excused"),
    [
        (Mishap("kill peer", (ONE,), 20.1, 21), True),
        (Mishap("cut link", (ONE,), 19, 22), True),
        (Mishap("kill broker", (ONE, TWO), 15, 16), True),
        (Mishap("kill broker", (ONE, TWO), 11, 12), False),
        (Mishap("kill peer", (ONE,), 25, 26), False),
        (Mishap("kill codex", (ONE,), 20.1, 21), False),
        (Mishap("freeze peer", (TWO,), 15, 29), False),
    ],
)
def test_only_a_lost_ack_excuses_a_colleagues_second_outcome(mishap, is_excused):
    report = audited(*BOTH, mishaps=[mishap])
    assert (report.answered_by_both, len(report.problems)) == (is_excused, not is_excused)


def test_nothing_but_a_killed_broker_excuses_answering_what_a_colleague_was_given():
    cut, kill = Mishap("cut link", (ONE,), 19, 22), Mishap("kill broker", (ONE, TWO), 12, 13)
    in_time, too_late = ({"request": [(11, ONE), (at, TWO)]} for at in (25, 15))
    assert not audited(*BOTH, mishaps=[cut], deliveries=in_time).problems
    assert audited(*BOTH, mishaps=[cut], deliveries=too_late).problems
    assert not audited(*BOTH, mishaps=[cut, kill], deliveries=too_late).problems


def test_an_anycast_that_the_broker_gave_out_twice_at_once_is_counted_apart():
    report = audited(*BOTH, deliveries={"request": [(11, ONE), (11.5, TWO)]})
    assert (report.given_to_both, report.problems) == (1, [])


def test_a_restarted_peer_may_close_an_anycast_only_along_with_other_requests():
    kills = [Mishap("kill peer", (ONE,), 12, 13)]
    assert audited(*BOTH, mishaps=kills).problems
    assert not audited(ANYCAST, reply(also=["other"]), BOTH[2], mishaps=kills).problems


def test_a_failure_needs_a_refusal_or_many_deaths():
    failed, death = (DM, reply(outcome="failed")), Mishap("kill codex", (ONE,), 15, 15)
    assert not audited(*failed, refused={ADA}).problems
    assert not audited(*failed, mishaps=[death] * DEATHS).problems
    assert audited(*failed, mishaps=[death] * (DEATHS - 1)).problems


def test_the_audit_finds_files_that_have_strayed_or_gone(tmp_path):
    (folder := tmp_path / "dm-local-ada-0f").mkdir()
    (folder / "own.note").write_text(ADA)
    assert not audited(folders=[folder], written={ADA: 1}).problems

    (folder / "other.note").write_text("<local.adam|2>")
    strayed, gone = audited(folders=[folder], written={"<local.ada|3>": 1}).problems
    assert "holds the text of local.adam" in strayed
    assert "<local.ada|3>" in gone


def removed(at):
    return {"local.ada": Mishap("revoke", (), at, at + 1)}


def test_a_removal_excuses_only_what_follows_it_and_lets_nothing_more_in():
    for outcome in ("cancelled", "refused"):
        assert not audited(DM, reply(outcome=outcome), removals=removed(15)).problems
        assert audited(DM, reply(outcome=outcome), removals=removed(25)).problems
    assert audited(DM, removals=removed(15)).unanswered == ["request"]
    assert audited(ANYCAST, removals=removed(15)).purged == 1
    (problem,) = audited(DM, reply(), removals=removed(5)).problems
    assert "got in after local.ada was revoked" in problem


class Delivery:
    """Ada's note on a branch, made by hand as an honest peer or a faulty one would."""

    def __init__(self, folder):
        self.project = Project(folder / "project")
        self.copy = folder / "copy"
        git(self.project.folder, "worktree", "add", "-b", "codex/ada", self.copy)
        self.commit = self.add("own.note", ADA)

    def add(self, name, text):
        put(self.copy / name, text)
        git(self.copy, "add", name)
        git(self.copy, "commit", "-m", ADA)
        return git(self.copy, "rev-parse", "--short=7", "HEAD")

    def push(self, commit="HEAD"):
        git(self.copy, "push", "--force", "origin", f"{commit}:refs/heads/codex/ada")

    def problems(self, text, outcome="completed", *, ago=0, **more):
        """Of a `/commit` that got this reply, after the turn that wrote `ADA`."""
        command = message(f"inst.{ONE}.local.ada", "commit", "/commit <local.ada|2>", 30)
        mark = {"x-codex": {"covers": ["commit"], "outcome": outcome}}
        answer = message(f"inst.local.ada.{ONE}", "said", text, time.time() - ago, **mark)
        places = {"project": self.project.folder, "remote": self.project.remote}
        evidence = {"written": {ADA: 15}, **places, **more}
        return "\n".join(audited(DM, reply(), command, answer, **evidence).problems)


def committed(commit, then="", branch="codex/ada"):
    return f"Committed {commit} to the branch {branch}: 1 file changed. {then}"


def test_the_audit_finds_what_does_not_belong_on_a_branch(tmp_path):
    work = Delivery(tmp_path)
    said = committed(work.commit)
    assert not work.problems(said)

    work.add("other.note", "<local.bob|3>")
    draft = work.add("app.py", (work.project.folder / "app.py").read_text())
    assert "reported a branch of ['local.bob']" in work.problems(committed(draft))
    work.push()
    for place in ("local", "remote"):
        for flaw in ("holds the text of ['local.ada', 'local.bob']", "holds the operator's"):
            assert f"the {place} codex/ada {flaw}" in work.problems(said)

    git(work.copy, "reset", "--hard", work.commit)
    work.project.commit()
    git(work.copy, "merge", "main", "-m", ADA)
    work.push()
    assert not work.problems(said)
    put(work.copy / "slipped-in.txt", "In the merge alone.")
    git(work.copy, "add", "slipped-in.txt")
    git(work.copy, "commit", "--amend", "--no-edit")
    assert "the local codex/ada changes ['slipped-in.txt']" in work.problems(said)

    work.project.switch()
    work.project.commit()
    git(work.copy, "merge", "side", "-m", ADA)
    work.push()
    assert "the remote codex/ada changes ['change" in work.problems(said)


def test_the_audit_finds_a_commit_that_is_not_as_reported(tmp_path):
    work = Delivery(tmp_path)
    base = git(work.copy, "rev-parse", "--short=7", "main")
    assert "what the project lacks" in work.problems(committed("0123abc"))
    assert "what the project lacks" in work.problems(committed(work.commit, branch="codex/none"))
    assert f"left out ['{ADA}']" in work.problems(committed(base))
    assert "names no branch" in work.problems("Done.")
    assert not work.problems("Nothing to commit.", "refused")

    later = work.add("later.note", "<local.ada|3>")
    git(work.copy, "reset", "--hard", work.commit)
    assert "the branch has lost" in work.problems(committed(later))
    git(work.copy, "reset", "--hard", "main")
    assert f"left out ['{ADA}']" in work.problems("Nothing to commit.", "refused")


def test_the_audit_believes_in_a_push_only_if_the_remote_had_it_then(tmp_path):
    work, lie = Delivery(tmp_path), "said that it had pushed what the remote lacked"
    pushed = committed(work.commit, "Pushed to origin.")
    again = "Nothing new to commit. The work is on the branch codex/ada. origin has it."
    assert lie in work.problems(pushed)
    assert "completed with no push" in work.problems(committed(work.commit), pushers={ONE})
    stuck = committed(work.commit, "Not pushed. The remote origin has no such repository.")
    assert "refused for no reason" in work.problems(stuck, "refused")
    assert not work.problems(stuck, "refused", mishaps=[Mishap("hide remote", (ONE,), 29, 31)])

    work.push("main")
    assert all(lie in work.problems(said) for said in (pushed, again))
    work.push()
    assert not any(map(work.problems, (pushed, again)))
    assert lie in work.problems(pushed, ago=3600)

    work.push("main")
    git(work.project.remote, "reflog", "delete", "refs/heads/codex/ada@{0}")
    assert "has since lost" in work.problems(pushed)
