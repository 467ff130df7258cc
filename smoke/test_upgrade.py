"""A state folder that an earlier release left behind, killed in mid-turn, opens whole.

These run each release, from the repository's history, so they are left out unless asked for:
`scripts/test -m released`. With SAVE_SAMPLE=FILE, they also write its journal as SQL.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import mesh
from connector_codex.client.history import ChatHistory
from connector_codex.host.request import ScopeId
from mesh import jetstream
from smoke.releases import FORMATS, unpack
from tests.broker.hosting import token_session
from tests.cli.teammate import admitted
from tests.operator.conftest import Operator
from tests.support.broker import free_port
from tests.support.machine import git, names_in, repository
from tests.support.peer import answering
from tests.support.user import User
from tests.support.waiting import eventually, suspend

pytestmark = pytest.mark.released


@pytest.fixture(params=FORMATS)
def released(folder, request):
    return unpack(request.param, folder / request.param)


async def run(person, text):
    return (await person.outcome_of(await person.says(text))).text


async def work(person, model, command):
    ask = await person.says("Remember the walrus.")
    (await model.asked("walrus")).runs(command)
    (request := await model.asked("Process exited")).says("Done.")
    await person.outcome_of(ask)
    return request


def rows(peer, query):
    with closing(sqlite3.connect(peer.state_dir / "journal.sqlite")) as db:
        return db.execute(query).fetchall()


@pytest.mark.parametrize("mode", ["shared", "isolated"])
@pytest.mark.parametrize("then", ["same mode", "default mode"])
async def test_nothing_is_lost_in_an_upgrade(open_team, model, released, mode, then):
    team = open_team
    repository(team.workspace)
    peer = await team.process(start=False)
    peer.prefix, peer.flags = ["env", f"PYTHONPATH={released}"], [f"--workspace-mode={mode}"]
    await peer.start()
    alice, bob = await team.person(), await team.person("bob")
    await work(alice, model, "echo committed > first; echo kept > ~/note")
    if mode == "isolated":
        await run(alice, "/commit First")
    await work(alice, model, "echo uncommitted > second")
    await bob.posts("The seal has escaped.")
    is_first = FORMATS[released.name] == 1
    await eventually(lambda: rows(peer, f"SELECT 1 FROM {'context' if is_first else 'background'}"))
    cut, unsent = await alice.says("Go on."), await bob.says("Answer me.")
    (await model.asked("Go on.")).runs("sleep 1020")
    answer = await model.asked("Answer me.")
    await eventually(lambda: peer.runs("sleep 1020"))
    await suspend(broker := psutil.Process(team.space.broker.process.pid))
    answer.says("Unsent.")
    await eventually(lambda: "Unsent." in str(rows(peer, "SELECT * FROM outbox")))
    await peer.kill()
    if sample := os.environ.get("SAVE_SAMPLE"):
        with closing(sqlite3.connect(peer.state_dir / "journal.sqlite")) as db:
            dump = "\n".join([*db.iterdump(), f"PRAGMA user_version={FORMATS[released.name]};\n"])
        Path(sample).write_text(dump.replace(str(team.folder), "/example"))
    broker.resume()

    peer.prefix, peer.flags = [], peer.flags * (then == "same mode")
    await peer.start()

    request = await model.asked("may be partly done")
    assert "walrus" in request.everything
    request.runs("cat first second ~/note")
    (await model.asked("committed\nuncommitted\nkept")).says("All here.")
    assert (await alice.outcome_of(cut)).text == "All here."
    model.script = answering("Yes.")
    await bob.outcome_of(await bob.mentions("What happened?"))
    assert "The seal has escaped." in model.requests[-1].prompt
    await bob.outcome_of(unsent)
    assert [heard.text for heard in bob.about(unsent)] == ["Unsent."]
    await peer.has_settled_all()
    if mode == "isolated":
        branch = f"codex/{ScopeId('dm', alice.principal).slug if is_first else 'first'}"
        assert branch in await run(alice, "/commit Second")
        files = git(team.workspace, "ls-tree", "--name-only", branch)
        assert files.split() == ["app.py", "first", "second"]
    shared = ["first", "second"] if mode == "shared" else []
    assert names_in(team.workspace) == [".git", "app.py", *shared]


async def test_the_operator_can_reach_the_conversation_that_ask_has_left(
    open_team, model, released, user
):
    team, operator = open_team, Operator(open_team)
    repository(team.workspace)
    peer, flags = await team.process(start=False), await admitted(team.space)
    peer.prefix, peer.flags = ["env", f"PYTHONPATH={released}"], ["--workspace-mode=isolated"]
    await peer.start()
    old = {"PYTHONPATH": str(released)}
    async with user.starts("ask", *flags, "Remember the walrus.", env=old) as ask:
        (await model.asked("walrus")).runs("echo uncommitted > work")
        (await model.asked("Process exited")).says("Done.")
        await ask.ends()
    await peer.kill()
    peer.prefix = []
    await peer.start()

    [left] = (await operator.runs("status", "--json"))["scopes"]
    await operator.runs("apply", left["scope"])
    assert (team.workspace / "work").read_text() == "uncommitted\n"
    async with operator.attached(left["scope"]) as tui:
        await tui.shows("Remember the walrus.")
        await tui.enters("And now?")
        assert "walrus" in (await model.asked("And now?")).everything


@pytest.mark.parametrize("released", ["856b97e"], indirect=True)
async def test_up_keeps_its_operators_chat_and_a_shared_folders_stash(model, released, user):
    repository(user.workspace)
    up = ("up", "--workspace-mode=shared", "--codex-home", model.profile(user.home))
    async with user.starts(*up, env={"PYTHONPATH": str(released)}) as old:
        await old.shows("is online")
        await old.types("Remember the walrus.\n")
        (await model.asked("walrus")).runs("echo stashed > app.py; git stash; echo kept > new")
        (await model.asked("Process exited")).says("Noted.")
        await old.shows("Noted.")
        await old.process.stdin.aclose()
        await old.ends()

    model.script = answering("Still here.")
    await user.runs(*up, input="And now?\n")
    (chat,) = user.home.rglob("cotal-codex/chats/*")
    assert "walrus" in model.requests[-1].everything
    said = [each.message.text for each in ChatHistory(chat).messages(None)]
    assert said == ["Remember the walrus.", "Noted.", "And now?", "Still here."]
    assert names_in(user.workspace) == [".git", "app.py", "new"]
    (history,) = user.home.rglob("histories/*/*")
    assert git(history, "show", "stash:app.py") == "stashed"


@pytest.mark.parametrize("released", ["856b97e"], indirect=True)
async def test_a_team_that_shared_a_link_carries_over_by_adoption(model, released, user, folder):
    repository(user.workspace)
    bo, old = User(folder / "bo"), {"PYTHONPATH": str(released)}
    bo.env["LOGNAME"] = "bo"
    listen = f"--listen=127.0.0.1:{free_port()}"
    up = ("up", "--headless", listen, "--codex-home", model.profile(user.home))

    def is_in_the_brokers_store(text):
        return any(text.encode() in block.read_bytes() for block in user.home.rglob("*.blk"))

    async with user.starts(*up, env=old) as host:
        shared = (await host.shows(r"cotal://\S+"))[0]
        async with bo.starts("ask", "--link", shared, "Remember the walrus.", env=old) as ask:
            (await model.asked("walrus")).runs("echo precious > work")
            (await model.asked("Process exited")).says("Noted.")
            await ask.ends()
        async with bo.starts("chat", "--link", shared, env=old) as chat:
            await chat.types("Remember the heron.\n")
            (await model.asked("heron")).says("Noted.")
            await chat.shows("Noted.")
            await chat.types("Take your time.\n")
            unanswered = await model.asked("Take your time.")
        unanswered.says("While you were away.")
        await eventually(lambda: is_in_the_brokers_store("While you were away."))
        async with token_session(mesh.Link.parse(shared).access) as session:
            spy = {"name": "spy", "durable_name": "spy", "filter_subject": "cotal.main.inst.>"}
            config = spy | {"deliver_subject": "cotal.main.chat.local.x.y", "ack_policy": "none"}
            await jetstream.create_consumer(session, "DM_main", config)
        host.process.terminate()
        await host.ends()

    model.script = answering("Still here.")
    async with user.starts(*up) as host:
        await host.shows("is online")
        assert "--adopt" in host.err
        assert "ask its host for an invitation" in (await bo.runs("who", "--link", shared)).err
        own = mesh.Link.parse((await user.runs("link")).out).access
        assert own.auth != mesh.Link.parse(shared).access.auth
        async with token_session(own) as session:
            assert len(await jetstream.consumer_names(session, "DM_main")) == 1

        assert "(bo)" in (await user.runs("invite", "bo", "--adopt", "bob")).err
        link = (await user.runs("invite", "bo", "--adopt", "bo")).out.strip()
        assert "+precious" in (await bo.runs("ask", "--link", link, "/diff")).out
        chat = await bo.runs("chat", input="And now?\n")
        assert (chat.out, "While you were away." in chat.err) == ("Still here.\n", True)
        assert "heron" in model.requests[-1].everything
    (history,) = bo.home.rglob("cotal-codex/chats/*")
    assert next(ChatHistory(history).messages(None)).message.text == "Remember the heron."
