"""Where a real Gitea's API says something other than it seems to."""

import re
from base64 import b64encode

import anyio
import httpx2
import pytest

from connector_codex.forge import rest
from connector_codex.settings import ForgeKind, ForgeSettings
from tests.forge.watcher import watching
from tests.support.gitea import PASSWORD

pytestmark = pytest.mark.slow


def watch(gitea, repository, folder):
    for name, branch in [("a", {}), ("b", {"new_branch": "codex/b"})]:
        content = b64encode(b"one\n").decode()
        gitea.olga("POST", f"/repos/{repository}/contents/{name}", content=content, **branch)
    settings = ForgeSettings(kind=ForgeKind.GITEA, token=gitea.peers_token())
    return watching(f"{gitea.url}/{repository}.git", settings, folder)


def replies_in_thread(person, repository, review, text):
    """Only the web pages can do that."""
    with httpx2.Client(base_url=person.url, trust_env=False, follow_redirects=True) as browser:
        browser.post("/user/login", data={"user_name": person.login, "password": PASSWORD})
        form = {
            "_csrf": re.search(r"csrfToken: '(.*?)'", browser.get("/").text)[1],
            "origin": "timeline",
            "side": "proposed",
            "path": "b",
            "line": 1,
            "reply": review["id"],
            "single_review": "true",
            "content": text,
        }
        browser.post(f"/{repository}/pulls/1/files/reviews/comments", data=form).raise_for_status()


async def test_every_standing_review_is_read_and_only_its_authors_part(gitea, folder):
    repository = gitea.repository()
    reviews = f"/repos/{repository}/pulls/1/reviews"

    def review(person, event, body, line=None):
        comments = [{"path": "b", "new_position": 1, "body": line}] if line else []
        return person("POST", reviews, event=event, body=body, comments=comments)

    async with watch(gitea, repository, folder) as peer:
        pull = await peer.opens("codex/b")
        review(gitea.rita, "PENDING", "@codex planted")
        review(gitea.bot, "PENDING", "@codex planted", "@codex planted")
        review(gitea.sam, "REQUEST_CHANGES", "planted")
        dismissed = review(gitea.olga, "REQUEST_CHANGES", "planted", "@codex planted")
        gitea.olga("POST", f"{reviews}/{dismissed['id']}/dismissals", message="Never mind")
        first = review(gitea.wendy, "REQUEST_CHANGES", "First", "On a line")
        review(gitea.wendy, "REQUEST_CHANGES", "Second")
        for person in (gitea.sam, gitea.rita):
            replies_in_thread(person, repository, first, "@codex planted")
        replies_in_thread(gitea.olga, repository, first, "I agree")
        in_thread = gitea.olga("GET", f"{reviews}/{first['id']}/comments")
        assert {each["user"]["login"] for each in in_thread} == {"wendy", "sam", "rita", "olga"}

        asked = await peer.round()

        assert [*asked] == ["wendy"]
        assert all(text in asked["wendy"] for text in ["First", "On b, line 1:", "Second"])
        assert "I agree" in peer.background(pull)
        assert "planted" not in asked["wendy"] + peer.background(pull)
        for number in range(7):
            state = "failure" if number in (0, 6) else "success"
            path = f"/repos/{repository}/statuses/{pull.head}"
            gitea.olga("POST", path, state=state, context=f"check{number}")
        assert {*re.findall(r"check\d", (await peer.round())["alice"])} == {"check0", "check6"}


async def test_a_review_that_was_written_slowly_is_whole_and_a_later_reply_is_not_in_it(
    gitea, folder, monkeypatch
):
    monkeypatch.setattr(rest, "_SAME_MOMENT", 0)
    repository = gitea.repository()
    reviews = f"/repos/{repository}/pulls/1/reviews"
    async with watch(gitea, repository, folder) as peer:
        await peer.opens("codex/b")
        for text in ("Early", "Late"):
            line = {"path": "b", "new_position": 1, "body": text}
            review = gitea.wendy("POST", reviews, event="PENDING", body="Draft", comments=[line])
            await anyio.sleep(1)  # Gitea's dates are whole seconds.
        gitea.wendy("POST", f"{reviews}/{review['id']}", event="REQUEST_CHANGES", body="Both")

        assert {"Early", "Late", "Both"} <= {*(await peer.round())["wendy"].split()}
        await anyio.sleep(1)
        replies_in_thread(gitea.wendy, repository, review, "Thanks")
        assert await peer.round() == {}
        gitea.olga("POST", f"{reviews}/{review['id']}/dismissals", message="Done")
        replies_in_thread(gitea.olga, repository, review, "@codex but this")
        assert [*await peer.round()] == ["olga"]


async def test_a_team_of_readers_gives_no_orders_although_it_can_be_assigned(gitea, folder):
    gitea.olga("POST", "/orgs", username="acme")
    gitea.olga("POST", "/orgs/acme/repos", name="app", default_branch="main")
    for right, members in {"write": ["bot", "wendy"], "read": ["rita"]}.items():
        units = dict.fromkeys(["repo.code", "repo.pulls", "repo.issues"], right)
        details = {"permission": right, "units_map": units, "includes_all_repositories": True}
        team = gitea.olga("POST", "/orgs/acme/teams", name=right, **details)
        for login in members:
            gitea.olga("PUT", f"/teams/{team['id']}/members/{login}")

    async with watch(gitea, "acme/app", folder) as peer:
        await peer.opens("codex/b")
        for person in (gitea.rita, gitea.wendy, gitea.olga, gitea.sam):
            person("POST", "/repos/acme/app/issues/1/comments", body="@codex go")

        assert [*await peer.round()] == ["wendy"]
        assert await peer.round() == {}
        assert [text.split()[4] for text in peer.told()] == ["rita", "olga"]
        assert not (await peer.forge.access()).knows_writers

        gitea.olga("PUT", "/repos/acme/app/collaborators/bot", permission="admin")
        assert [*await peer.round()] == ["olga"]
        assert (await peer.forge.access()).knows_writers
