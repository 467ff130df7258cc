"""A short soak, and proof that its checker can fail."""

import pytest

from smoke.audit import DEATHS, Evidence, Mishap, audit
from smoke.mishaps import KINDS
from smoke.soak import soak

ONE, TWO, ADA = "local.one", "local.two", "<local.ada|1>"


async def test_every_request_has_one_outcome_through_every_kind_of_fault():
    report = await soak(seed=7, messages=300, faults=len(KINDS), scopes=10)

    assert (report.problems, report.unanswered) == ([], [])
    assert report.faults.keys() == set(KINDS)
    assert report.outcomes["completed"] > 200
    assert report.files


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
    assert not audited(folders=[folder], written={ADA}).problems

    (folder / "other.note").write_text("<local.adam|2>")
    strayed, gone = audited(folders=[folder], written={"<local.ada|3>"}).problems
    assert "holds the text of local.adam" in strayed
    assert "<local.ada|3>" in gone
