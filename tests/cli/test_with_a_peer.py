"""`ask` and `chat` against the real peer and Codex."""

import json
import re

import pytest

from connector_codex.stand_in import responses
from tests.cli.teammate import admitted
from tests.support.machine import git, put, repository
from tests.support.peer import answering
from tests.support.pictures import images_in, png

pytestmark = pytest.mark.slow

CTRL_C, CTRL_D = "\x03", "\x04"
PATCH = "*** Begin Patch\n*** Add File: pkg/__init__.py\n+x = 1\n*** End Patch"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture
async def peer(open_team, user):
    return await open_team.peer(role="review")


@pytest.fixture
async def flags(peer, space):
    return await admitted(space)


async def test_the_chat_shows_each_step_then_a_summary_and_a_coloured_diff(
    peer, user, flags, model
):
    async with user.starts("chat", *flags, terminal=True) as chat:
        await chat.shows("codex>")
        await chat.types("Add a package.\r")
        plan = {"plan": [{"step": "Write it", "status": "in_progress"}]}
        (await model.asked()).sends(
            responses.message("I will look first.", "commentary"),
            responses.function_call("update_plan", plan),
        )
        await chat.shows(r"(?s)I will look first\..*▸ Write it")
        (await model.asked()).runs("echo made > by-shell.txt; exit 3")
        await chat.shows(r"(?s)\$ echo made > by-shell.txt; exit 3\r?\n.*  exit 3\r?\n")
        (await model.asked()).patches(PATCH)
        await chat.shows("changed pkg/__init__.py")
        (await model.asked()).says("Done.")
        await chat.shows(
            r"Done\.\s+\d+s · 2 files changed: by-shell.txt, pkg/__init__.py · 440 tokens"
        )
        await chat.types("/diff\r")
        await chat.shows(r"\+x = 1")

    assert "\x1b[32m+x = 1" in chat.out
    assert "```" not in chat.out
    assert str(peer.workspace) not in chat.out


async def test_a_large_screenshot_and_a_file_reach_one_holder_of_a_role(peer, user, flags, model):
    (user.workspace / "shot.png").write_bytes(shot := png(1000))
    (user.workspace / "$(report) 1.csv").write_text("walrus,7\n")
    attached = ("--image", "shot.png", "--file", "$(report) 1.csv")
    async with user.starts(
        "ask", *flags, "--to", "role:review", "--json", *attached, "Look"
    ) as ask:
        request = await model.asked("Look")
        where = re.search(r'"\$\(report\) 1.csv".* the file (\S+\.csv)', request.prompt)[1]
        request.runs(f"cp {where} copied.csv; cat {where}")
        (await model.asked("walrus,7")).says("Seen.")
        result = json.loads((await ask.ends()).out)

    assert len(shot) > 3_000_000
    assert images_in(request) == [shot]
    assert "report" not in where
    assert (result["files"], result["usage"]["tokens"]) == (["copied.csv"], 220)

    async with user.starts("ask", *flags, "--new", "Snoop"):
        (await model.asked("Snoop")).runs(f"cat {where} copied.csv")
        assert "walrus" not in (await model.asked("No such file")).everything


async def test_attach_steers_with_an_image_and_ctrl_c_spares_others_on_a_channel(
    open_team, peer, user, flags, model
):
    bob = await open_team.person("bob")
    (user.workspace / "my shot.png").write_bytes(png())
    on_a_channel = ("--channel", "general", "--to", "#general")
    bobs = await bob.mentions("@codex Bob's job.")
    await (await model.asked("Bob's job.")).stalls()
    async with user.starts("chat", *flags, *on_a_channel, terminal=True) as chat:
        await chat.shows("#general>")
        await chat.types("/attach my\\ shot.png\r")
        await chat.shows("Attached: my shot.png")
        await chat.types("@codex And this.\r")
        steered = await model.asked("And this.")
        await chat.shows("write @codex")
        await chat.types(CTRL_C)
        notice = await bob.hears("cancelled")
        (await model.asked("Bob's job.")).says("Bob's answer.")
        await chat.shows("Bob's answer.")

    assert images_in(steered) == [png()]
    assert notice.text == "ada cancelled 1 request."
    assert (await bob.outcome_of(bobs)).text == "Bob's answer."
    assert not any("steps" in heard.mark for heard in bob.heard)
    assert "/compact" not in chat.out


async def test_conversations_are_apart_but_are_one_persons(open_team, user, space, model):
    peer = await open_team.peer(turns_per_hour=3)
    flags, model.script = await admitted(space), answering("Noted.")
    await user.runs("ask", *flags, "--conversation", "login", "The word is walrus.")
    await user.runs("ask", *flags, "--new", "--name", "x", "Anything?")
    async with user.starts("chat", *flags, "--conversation", "login", terminal=True) as chat:
        await chat.shows(r"(?s)The word is walrus\..*Noted\..*codex>")
        await chat.types("Again?\r")
        await chat.shows(r"(?s)Again\?.*Noted\.")
    over = await user.runs("ask", *flags, "--new", "--name", "y", "More?")

    assert ["walrus" in request.everything for request in model.requests] == [True, False, True]
    assert (over.code, "3 turns" in over.err) == (2, True)
    listed = await user.runs("history", "login", "--state-dir", peer.state_dir)
    assert ("walrus" in listed.out, "Anything?" in listed.out) == (True, False)
    assert " DM (login) " in (await user.runs("history", "--state-dir", peer.state_dir)).out
    assert len({scope.partition("#")[0] for scope in peer.scopes()}) == 1


async def test_a_schema_a_model_and_an_effort_reach_the_provider(peer, user, flags, model):
    (user.workspace / "schema.json").write_text("\ufeff" + json.dumps(SCHEMA))
    model.script = answering('{"n": 7}')
    settings = ("--model", "gpt-6.2-astra", "--effort", "high")
    fitting = await user.runs("ask", *flags, "--output-schema", "schema.json", *settings, "Count")
    await user.runs("ask", *flags, "--new", "Elsewhere")
    refused = await user.runs("ask", *flags, "--effort", "hihg", "Never sent")
    await user.runs("ask", *flags, "--effort", "default", "As usual")

    first, elsewhere, usual = (request.body for request in model.requests)
    assert (fitting.code, fitting.out) == (0, '{"n": 7}\n')
    assert (first["text"]["format"]["schema"], first["reasoning"]["effort"]) == (SCHEMA, "high")
    assert (first["model"], elsewhere["model"]) == ("gpt-6.2-astra", model.name)
    assert "high" not in (usual["reasoning"]["effort"], elsewhere["reasoning"]["effort"])
    assert "format" not in usual.get("text", {})
    assert (refused.code, refused.out, "high" in refused.err) == (2, "", True)


async def test_ask_from_starts_there_and_sends_nothing_if_that_is_refused(peer, user, flags, model):
    repo = repository(peer.workspace)
    git(repo, "tag", "v1")
    git(repo, "commit", "--allow-empty", "-m", "Move on")
    model.script = answering("Yes.")

    refused = await user.runs("ask", *flags, "--from", "nowhere", "Hello")
    assert (refused.code, model.requests) == (2, [])
    assert "may start from" in refused.err
    fresh = await user.runs("ask", *flags, "--new", "--from", "v1", "Hello")
    assert (fresh.out, "those of v1" in fresh.err) == ("Yes.\n", True)
    assert "those of v1" in (await user.runs("ask", *flags, "--from", "v1", "/new")).out

    put(user.home / ".config/cotal-codex/config.toml", '[ask]\nfrom = "v1"')
    assert "those of v1" in (await user.runs("ask", *flags, "Hello")).err
    status = await user.runs("ask", *flags, "/status")
    assert ("Base: v1" in status.out, status.err) == (True, "")

    put(user.home / ".config/cotal-codex/config.toml", '[ask]\nconversation = "a"')
    fresh = await user.runs("ask", *flags, "--new", "--json", "Hello")
    assert '"new-' in fresh.out
    put(user.home / ".config/cotal-codex/config.toml", "[ask]\nnew = true")
    assert (await user.runs("ask", *flags, "--conversation", "a", "Hello")).out == "Yes.\n"


async def test_a_refused_pull_request_does_not_hide_the_commit(peer, user, flags, model):
    repo = repository(peer.workspace)
    async with user.starts("ask", *flags, "--json", "--commit", "Add it", "--pr", "Do it") as ask:
        (await model.asked()).runs("touch new.txt")
        (await model.asked()).says("Done.")
        result = json.loads((await ask.ends()).out)

    assert (result["outcome"], result["pull_request"]) == ("refused", None)
    assert result["nothing_to_commit"] is False
    assert git(repo, "log", "-1", "--format=%s", result["branch"] or "HEAD") == "Add it"


async def test_ask_saves_files_and_commits_and_the_branch_leads_back(peer, user, flags, model):
    repo = repository(peer.workspace)
    asking = ("--conversation", "shot", "--json", "--out", "out", "--commit", "--branch x y")
    async with user.starts("ask", *flags, *asking, "Draw it") as ask:
        (await model.asked()).runs("head -c 1500000 /dev/urandom > shot.png")
        (await model.asked()).says(f"![it]({repo}/shot.png)")
        result = json.loads((await ask.ends()).out)

    saved, [made] = user.workspace / "out/shot.png", peer.files_named("shot.png")
    assert result["attachments"] == [{"path": "shot.png", "size": 1500000, "saved": str(saved)}]
    assert saved.read_bytes() == made.read_bytes()
    assert (result["outcome"], result["text"]) == ("completed", "![it](shot.png)")
    assert git(repo, "log", "-1", "--format=%s", result["branch"]) == "--branch x y"
    elsewhere = await user.runs("ask", *flags, "--json", "/commit")
    assert (elsewhere.code, json.loads(elsewhere.out)["nothing_to_commit"]) == (2, True)

    lines = "/list\n/switch shot\n/get --patch\n/new\n/switch shoot\nNever sent\n"
    chat = await user.runs("chat", *flags, input=lines)
    assert f'shot · "Draw it" · {result["branch"]} · committed' in chat.out
    assert (chat.code, "Did you mean shot?" in chat.err, len(model.requests)) == (1, True, 2)
    git(repo, "apply", re.search(r"Saved work.patch as (.*)", chat.err)[1])
    assert (repo / "shot.png").read_bytes() == saved.read_bytes()
    found = await user.runs("history", result["branch"], "--state-dir", peer.state_dir)
    assert "Draw it" in found.out


async def test_ask_posts_to_a_channel_that_the_peer_reads(open_team, peer, user, flags, model):
    bob = await open_team.person("bob")
    (user.workspace / "in.txt").write_text("walrus\n")
    posting = ("--to", "#general", "--out", ".", "--file", "in.txt")
    async with user.starts("ask", *flags, *posting, "Copy it") as ask:
        (await model.asked("#general @you")).runs("cat /tmp/attached* > out.txt; seq 999999 > big")
        (await model.asked()).says("[Big](big), [done](out.txt).")
        assert (await ask.ends()).code == 0

    assert (user.workspace / "out.txt").read_text() == "walrus\n"
    assert [*peer.scopes()] == ["channel:general"]
    await bob.hears("[done]")
    assert not any("piece" in heard.mark for heard in bob.heard)
    again = await user.runs("ask", *flags, "--last", "--out", "again")
    assert (again.code, (user.workspace / "again/out.txt").exists()) == (0, True)
    asked = await user.runs("ask", *flags, "--to", "#other", "Hello?")
    said = await user.runs(
        "chat", *flags, "--channel", "other", "--to", "#other", input="@codex hi"
    )
    assert (asked.code, said.code) == (1, 2)
    assert all("codex does not read #other" in each.err for each in (asked, said))
