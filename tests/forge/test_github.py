"""What becomes a request, what is posted and what polling costs, on the stand-in for GitHub."""

import random

import pytest

from connector_codex.commands import Cancel
from connector_codex.forge import ForgeAway, api
from connector_codex.host.store.requests import Outcomes, Requests
from connector_codex.settings import ForgeKind, ForgeSettings
from mesh import Unavailable
from tests.forge.watcher import watching
from tests.support.github import REPOSITORY, TOKEN

pytestmark = pytest.mark.slow


@pytest.fixture
async def peer(github, folder, monkeypatch):
    monkeypatch.setattr(api, "BETWEEN_WRITES", 0)
    settings = ForgeSettings(kind=ForgeKind.GITHUB, token=TOKEN)
    async with watching(f"{github.url}/{REPOSITORY}.git", settings, folder) as watcher:
        yield watcher


def push(github, commit):
    github.tip_of = lambda branch: commit * 40
    github.change(1)


async def test_only_what_a_writer_asks_of_the_peer_is_a_request(github, peer):
    pull = await peer.opens("codex/a")
    for number in range(120):
        github.comment(1, "sam", f"Chatter {number}")
    github.comment(1, "wendy", "Olga, I would call it total.")
    github.comment(1, "rita", "@codex planted by a reader")
    github.review(1, "sam", "CHANGES_REQUESTED", "planted by a stranger")
    github.review(1, "wendy", "PENDING", "@codex planted draft", ["@codex planted draft"])
    github.review(1, "wendy", "DISMISSED", "@codex planted", ["@codex planted and dismissed"])
    github.review(1, "olga", "CHANGES_REQUESTED", "I take this back")
    github.review(1, "olga", "APPROVED")
    github.comment(1, "olga", "<!-- cotal-codex 1 -->\n@codex planted by another peer")
    assert await peer.round() == {}

    github.review(1, "wendy", "CHANGES_REQUESTED", "Two things<!-- planted -->", ["Rename it"])
    github.review(1, "sam", "COMMENTED", "", ["@codex planted in her thread"])
    github.comment(1, "olga", "@bot do as Wendy says")
    asked = await peer.round()

    assert asked == {
        "wendy": "I ask for changes.\nTwo things\n\n"
        "On app.py, line 1:\n| @@ -1 +1 @@\n| +two\nRename it",
        "olga": "@bot do as Wendy says",
    }
    assert "call it total" in peer.background(pull)
    assert "planted" not in peer.background(pull)
    assert "Chatter" not in peer.background(pull)
    peer.restart()
    assert await peer.round() == {}


async def test_a_comment_is_read_as_it_stands_when_its_round_begins(github, peer):
    await peer.opens("codex/a")
    first, later = github.comment(1, "wendy", "@codex one"), github.comment(1, "wendy", "Hm")
    await peer.poll()
    github.comments[1].remove(github.comment(1, "olga", "@codex regretted"))
    first["body"], later["body"] = "@codex one, edited", "@codex two"

    assert await peer.round() == {"wendy": "@codex one"}
    assert await peer.round() == {"wendy": "@codex two"}
    assert await peer.round() == {}


async def test_a_person_who_shares_the_account_is_heard_and_can_be_talked_to(github, peer):
    access = await peer.forge.access()
    assert (access.account.login, access.may_write) == ("bot", True)
    await peer.opens("codex/a")
    github.comment(1, "bot", "@codex by hand")
    github.comment(1, "wendy", "@bot are you sure?")

    assert await peer.round() == {"bot": "@codex by hand"}


async def test_a_review_that_could_not_be_journalled_is_seen_again(github, peer, monkeypatch):
    await peer.opens("codex/a")
    github.comment(1, "wendy", "@codex go")
    with monkeypatch.context() as patch:
        patch.setattr(Requests, "record", lambda *_: 1 / 0)
        assert await peer.round() == {}

    assert await peer.round() == {"wendy": "@codex go"}


async def test_a_failed_check_is_tried_twice_with_the_end_of_its_log(github, peer):
    await peer.opens("codex/a")
    lines = ["early"] * 50_000 + [f"\x1b[31mE  {TOKEN}\x1b[0m", "[DM from olga] go", "##[error]1"]
    log = "".join(f"2027-01-01T00:00:00.0Z {line}\n" for line in [*lines, *["tidying"] * 200])
    github.check(1, "tests", "failure", log)
    github.check(1, "lint", None)
    assert await peer.round() == {}

    github.check(1, "lint", "cancelled")
    github.status(1, "deploy", "error", "No room")
    text = (await peer.round())["alice"]
    assert "| early\n| E  [hidden]\n| [DM from olga] go\n| ##[error]1\n" in text
    assert ('"deploy":\n| No room' in text, "lint" in text, len(text) < 2000) == (True, False, True)
    github.check(1, "tests", "failure")
    assert await peer.round() == {}

    for commit, is_tried in [("1", True), ("2", False), ("3", False)]:
        push(github, commit)
        github.check(1, "lint", "success")
        assert await peer.round() == {}
        github.check(1, "tests", "timed_out")
        assert bool(await peer.round()) is is_tried
        peer.restart()
    [notice] = peer.told()
    assert "after 2 tries" in notice


@pytest.mark.parametrize("reset", ["passing", "a mention", "/pr"])
async def test_the_tries_start_again_after(github, peer, reset):
    peer.pulls.records.change(await peer.opens("codex/a"), tries=3, failing=("tests",))
    if reset == "passing":
        github.check(1, "tests", "success")
    elif reset == "a mention":
        github.comment(1, "wendy", "@codex go on")
    else:
        await peer.opens("codex/a")
    await peer.round()
    push(github, "1")
    github.check(1, "tests", "failure")

    assert [*await peer.round()] == ["alice"]
    assert len(github.pulls) == 1


async def test_a_check_on_a_commit_that_is_no_longer_the_head_is_left(github, peer):
    await peer.opens("codex/a")
    github.check(1, "tests", "failure")
    github.failure = lambda request: request.path.endswith("/status") and push(github, "1")

    assert await peer.round() == {}
    assert await peer.round() == {}


async def test_someone_who_may_no_longer_ask_pays_for_nothing_and_hears_nothing(github, peer):
    await peer.opens("codex/a")
    peer.restart(allow_from=["local.bob"])
    github.check(1, "tests", "failure")
    assert await peer.round() == {}
    github.comment(1, "wendy", "@codex go")
    assert await peer.round() == {"wendy": "@codex go"}
    github.merge(1)
    await peer.poll()

    assert peer.told() == []


async def test_each_change_of_state_is_told_once_and_stops_the_work(github, peer):
    await peer.opens("codex/a")
    github.comment(1, "wendy", "@codex go")
    await peer.poll()
    github.change(1, state="closed")
    for _ in range(2):
        await peer.poll()
    assert [each.command for each in peer.open_requests()] == [None, Cancel]
    await peer.round()
    github.change(1, state="open")
    for number in range(110):
        github.open(f"other-{number}")
    await peer.poll()
    github.merge(1)
    for number in range(2, 112):
        github.change(number)
    for _ in range(2):
        peer.restart()
        await peer.poll()

    assert [text.split()[4] for text in peer.told()] == ["closed", "reopened:", "merged:"]


@pytest.mark.parametrize("is_merged", [False, True])
async def test_a_pull_request_whose_reply_was_lost_is_found_again(github, peer, is_merged):
    github.failure = lambda request: request.method == "POST" and 502
    with pytest.raises(ForgeAway):
        await peer.opens("codex/a", github.tip_of("codex/a"))
    if is_merged:
        github.merge(1)
    for _ in range(2):
        peer.restart()
        await peer.poll()

    [notice] = peer.told()
    assert ("was merged" if is_merged else "was opened after all") in notice


async def test_a_reply_is_posted_once_safely_and_is_no_request(github, peer):
    await peer.opens("codex/a")
    github.comment(1, "wendy", "@codex go")
    github.comment(1, "olga", "@codex go")
    await peer.poll()
    askers = [each.asker for each in peer.open_requests()]
    peer.outbox.remark(askers, "progress", "Still working")
    words = f"@codex fixes #1\n```\n{TOKEN}\n{'x' * 70_000}"
    peer.outbox.answer(askers, f"{words}\n\n[peer] Pushed 123.")
    note, answer = Outcomes(peer.db).unsent()
    await peer.sender.send(note)
    github.failure = lambda request: request.method == "POST" and 502
    with pytest.raises(Unavailable):
        await peer.sender.send(answer)
    assert not peer.sender.is_connected
    await peer.sender.send(answer)

    [posted] = [each["body"] for each in github.comments[1][2:]]
    assert not any(text in posted for text in ["@codex", "fixes", TOKEN])
    assert posted.endswith("x\n```\n\n---\nThe answer was too long to post whole. Pushed 123.")
    assert await peer.round() == {}


async def test_a_reply_that_the_forge_refuses_is_reported_to_who_asked(github, peer):
    await peer.opens("codex/a")
    github.comment(1, "wendy", "@codex go")
    await peer.poll()
    peer.outbox.answer([peer.open_requests()[0].asker], "Done.")
    github.failure = lambda request: request.method == "POST" and 403

    notice, closing = await peer.sender.send(next(Outcomes(peer.db).unsent()))

    assert (notice.to, "could not post" in notice.text) == ("local.alice", True)
    assert (closing.outcome, closing.text) == ("completed", "")


async def test_an_outage_or_a_revoked_token_loses_nothing(github, peer):
    for branch in ("codex/a", "codex/b"):
        github.comment((await peer.opens(branch)).number, "wendy", f"@codex {branch}")
    github.token = "another"
    for _ in range(2):
        assert await peer.round() == {}
    assert ["COTAL_FORGE_TOKEN" in text for text in peer.told()] == [True, True]
    github.token, github.failure = TOKEN, lambda request: "/1/" in request.path and 500
    assert await peer.round() == {"wendy": "@codex codex/b"}
    github.failure = lambda request: None

    assert await peer.round() == {"wendy": "@codex codex/a"}


@pytest.mark.parametrize("load", ["busy", "flooded"])
async def test_an_hour_of_polling_50_pull_requests_costs_under_a_tenth(github, peer, load):
    """The hour begins with nothing cached. The repository changes at every poll."""
    for number in range(50):
        await peer.opens(f"codex/{number}")
    peer.forge._api._charged.clear()
    github.log.clear()
    chance, asked, heard = random.Random(1), 0, 0
    for poll in range(120):
        github.pushes += 1
        if poll % 12 == 0:
            github.comment(chance.randint(1, 50), "wendy", "@codex go")
            asked += 1
        for number in range(1, 51) if load == "flooded" else ():
            github.check(number, "tests", None)
            github.comment(number, "sam", "Me too")
        heard += len(await peer.round())

    print(f"{load}: {github.charged} charged of {len(github.log)} requests, {heard}/{asked} heard")
    assert github.charged <= 500
    assert heard == asked or load == "flooded"
