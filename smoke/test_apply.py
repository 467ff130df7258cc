"""`cotal-codex apply`, and `/apply` in the chat of `up`."""

import json

import pytest

from tests.support.machine import git, put, repository
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


async def test_the_chat_says_where_changes_are_and_apply_brings_them_home(user):
    repo = repository(user.workspace)
    async with user.starts("up") as up:
        await up.types("!cat app.py; echo $((6 * 7))x\n")
        await up.shows("42x")
        await up.types("/apply\n")
        await up.shows("There is no work to apply")
        assert "own copy" not in up.out + up.err

        await up.types("!echo two > app.py\n")
        await up.shows("(?s)own copy of the project.*/apply puts them in your folder")
        assert (repo / "app.py").read_text() == "one\n"
        await up.types("/apply\n")
        await up.shows(r"Changed 1 file in \S+project:\s+app\.py")
        assert (repo / "app.py").read_text() == "two\n"

        again = await user.runs("apply")
        assert "has that work already" in again.out


async def test_apply_takes_a_named_conversations_work_when_the_peer_has_stopped(user):
    repo = repository(user.workspace)
    await user.runs("up", input="!echo two > app.py; echo new > new\n")
    await user.runs("up", input="/to #general\n@codex !echo other > other\n")

    unnamed, unknown = await user.runs("apply"), await user.runs("apply", "nobody")
    assert unnamed.code == unknown.code != 0
    assert "Name one" in unnamed.err
    assert "ada (dm:" in unknown.err

    put(repo / "app.py", "mine\n")
    refused = await user.runs("apply", "ada")
    assert refused.code != 0
    assert "Nothing was applied" in refused.err
    assert not (repo / "new").exists()

    git(repo, "checkout", "app.py")
    assert (await user.runs("apply", "ada")).code == 0
    assert git(repo, "status", "--short").split() == ["M", "app.py", "??", "new"]
    assert "other" in (await user.runs("apply", "#general")).out


async def test_apply_waits_for_a_conversation_that_is_still_working(user):
    repo = repository(user.workspace)
    async with user.starts("up") as up:
        await up.types("!echo half > app.py; : > written; sleep 600\n")
        await eventually(lambda: any(user.home.glob("state/*/up/*/copies/*/written")))
        refused = await user.runs("apply")
        assert refused.code != 0
        assert "still working" in refused.err
        assert (repo / "app.py").read_text() == "one\n"

    assert (await user.runs("apply")).code == 0
    assert (repo / "app.py").read_text() == "half\n"


async def test_apply_spares_what_the_peer_protected_without_being_told_again(user):
    repo = repository(user.workspace)
    await user.runs("up", "--protect", "app.py", input="!echo two > app.py\n")
    assert "app.py is named by --protect" in (await user.runs("apply")).err
    assert (repo / "app.py").read_text() == "one\n"

    await user.runs("up")
    assert (await user.runs("apply")).code == 0


async def test_apply_spares_the_program_of_a_hook(user):
    repo = repository(user.workspace, {"check.sh": "true\n"})
    hook = {"type": "command", "command": f"sh {repo}/check.sh"}
    hooks = put(user.home / "hooks.json", json.dumps({"hooks": {"Stop": [{"hooks": [hook]}]}}))
    chat = await user.runs(
        "up", "--hooks", hooks, input="!rm check.sh; echo no >check.sh\n/apply\n"
    )
    for result in (chat, await user.runs("apply")):
        assert "check.sh is named by --protect, or is run" in result.err
    assert (repo / "check.sh").read_text() == "true\n"
