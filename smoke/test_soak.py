"""A short soak, and proof that its checker can fail."""

import pytest

from smoke.audit import audit
from smoke.soak import soak


async def test_every_request_has_one_outcome_through_random_kills():
    report = await soak(seed=7, messages=200, faults=9, scopes=15)

    assert (report.problems, report.unanswered) == ([], [])
    assert report.faults.keys() == {"peer", "app-server", "broker"}
    assert report.outcomes["completed"] > 150
    assert report.outcomes["cancelled"]


def reply(id="reply", to="local.ada", text="<local.ada|1>"):
    mark = {"covers": ["request"], "outcome": "completed"}
    return f"cotal.main.inst.{to}.local.peer", {
        "id": id,
        "parts": [{"text": text}],
        "x-codex": mark,
    }


@pytest.mark.parametrize(
    ("replies", "finding"),
    [
        ([], "unanswered=['request']"),
        ([reply(), reply()], "stored_again=1"),
        ([reply(), reply(id="second")], "several outcomes"),
        ([reply(to="local.bob")], "was answered to local.bob"),
        ([reply(text="<local.ada|1> <local.bob|2>")], "the text of {'local.bob'}"),
        ([reply(text="Done.")], "without being read"),
    ],
)
def test_the_audit_finds_each_kind_of_fault(replies, finding):
    request = {"id": "request", "parts": [{"text": "<local.ada|1>"}]}
    stored = [("cotal.main.inst.local.peer.local.ada", request), *replies]

    assert finding in str(audit("local.peer", stored))
