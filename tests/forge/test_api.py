"""Where a forge's API is, and what its limits, faults and redirects come to."""

import time
from contextlib import aclosing

import pytest
from aiohttp import web

from connector_codex.errors import SetupError
from connector_codex.forge import ForgeAway, ForgeRefused, TokenRefused, forge_of
from connector_codex.forge.address import locate
from connector_codex.forge.api import Api
from connector_codex.settings import ForgeKind, ForgeSettings
from tests.support.github import TOKEN, serving


def settings(kind, url=None, token=TOKEN):
    return ForgeSettings(kind=ForgeKind(kind), token=token, url=url)


@pytest.mark.parametrize(
    ("kind", "remote", "url", "api"),
    [
        ("github", "git@github.com:a/b.js.git", None, "https://api.github.com"),
        ("github", "https://me:pw@github.com/a/b.js/", None, "https://api.github.com"),
        ("github", "ssh://git@ssh.github.com:443/a/b.js", None, "https://api.github.com"),
        ("github", "work:a/b.js", "https://github.com/", "https://api.github.com"),
        ("github", "https://h.invalid/a/b.js.git", None, "https://h.invalid/api/v3"),
        ("gitea", "ssh://git@h.invalid:2222/a/b.js.git", None, "https://h.invalid/api/v1"),
        ("gitea", "https://h.invalid:8/git/a/b.js.git", None, "https://h.invalid:8/git/api/v1"),
        ("gitea", "http://[::1]:3000/a/b.js", None, "http://[::1]:3000/api/v1"),
        ("gitea", "/srv/a/b.js.git", "http://h.invalid/api/v1", "http://h.invalid/api/v1"),
    ],
)
def test_the_address_follows_from_the_remote(kind, remote, url, api):
    address = locate(remote, settings(kind, url))

    assert (address.api, address.repository) == (api, "a/b.js")


@pytest.mark.parametrize(
    ("remote", "token", "cause"),
    [
        ("http://me:hunter@h.invalid/a/b", TOKEN, "plain HTTP"),
        ("https://me:hunter@h.invalid/b", TOKEN, "OWNER/REPOSITORY"),
        ("/srv/a/b.git", TOKEN, "--forge-url"),
        ("https://h.invalid/a/b", "", "COTAL_FORGE_TOKEN"),
        ("https://h.invalid/a/b", "hunter\nand more", "COTAL_FORGE_TOKEN"),
    ],
)
def test_a_forge_that_cannot_be_used_safely_is_refused(remote, token, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        forge_of(remote, settings("gitea", token=token))

    assert "hunter" not in str(refusal.value)


def answering(status=200, body=None, **headers):
    async def handle(request):
        handle.requests.append(request)
        named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
        return web.json_response(body, status=status, headers=named)

    handle.requests = []
    return handle


async def test_the_token_follows_no_redirect_or_link_to_another_origin():
    elsewhere = answering(body=[1])
    async with serving(elsewhere) as other:
        forge = answering(307, location=f"{other}/log")
        async with serving(forge) as url, aclosing(Api(url, TOKEN)) as api:
            assert await api.tail("/log", 2) == "1]"
            assert (await api.page(list[int], f"{other}/page2")).body == [1]
            with pytest.raises(ForgeAway, match="will not follow"):
                await api.post(list[int], "/comments", body="private")

    assert {each.headers["Authorization"] for each in forge.requests} == {f"Bearer {TOKEN}"}
    assert [each.method for each in elsewhere.requests] == ["GET", "GET"]
    assert not any("Authorization" in each.headers for each in elsewhere.requests)


@pytest.mark.parametrize(
    ("status", "message", "headers", "least"),
    [
        (429, "Slow down", {"retry_after": 900}, 800),
        (403, "No", {"x_ratelimit_remaining": 0, "x_ratelimit_reset": 2 * int(time.time())}, 3000),
        (403, "You have exceeded a secondary rate limit", {}, 30),
    ],
)
async def test_nothing_is_sent_until_a_rate_limit_has_passed(status, message, headers, least):
    forge = answering(status, {"message": message}, **headers)
    async with serving(forge) as url, aclosing(Api(url, TOKEN)) as api:
        for _ in range(2):
            with pytest.raises(ForgeAway, match="rate limit") as away:
                await api.get(dict, "/user")
            assert away.value.wait > least

    assert len(forge.requests) == 1


@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, TokenRefused), (403, ForgeRefused), (502, ForgeAway), (200, ForgeAway)],
)
async def test_a_fault_says_whether_to_try_again_and_never_quotes_the_token(status, kind):
    forge = answering(status, {"message": f"Not with {TOKEN}"})
    async with serving(forge) as url, aclosing(Api(url, TOKEN)) as api:
        with pytest.raises(kind) as fault:
            await api.get(list[int], "/user")

    assert type(fault.value) is kind
    assert TOKEN not in str(fault.value)
