"""Who the person at the keyboard is on each mesh."""

import socket
from types import SimpleNamespace

import anyio
import pytest
import structlog

from connector_codex.cli.app import run
from connector_codex.client.ask import AskRequest, AskResult, ask
from connector_codex.client.identity import history_of, open_identity
from connector_codex.client.questions import conversation_at
from mesh import Access, Channel, Client, Member, Token

HERE, THERE = "nats://127.0.0.1:1", "nats://127.0.0.1:2"


@pytest.fixture(autouse=True)
def own_home(user, monkeypatch):
    for name in ("HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, user.env[name])


async def actor_on(access):
    async with open_identity(access, Member("ada"), "chat", tell=print) as identity:
        return identity.member.actor


@pytest.mark.parametrize(("ours", "theirs"), [(None, None), (Token("a"), Token("b"))])
async def test_a_chat_on_another_mesh_does_not_cost_us_our_conversation(ours, theirs):
    usual = await actor_on(Access((HERE,), "main", ours))
    async with open_identity(Access((THERE,), "main", theirs), Member("ada"), "chat", tell=print):
        assert await actor_on(Access((HERE,), "main", ours)) == usual


async def test_the_conversation_follows_an_up_to_another_port():
    before, after = (Access((server,), "main", Token("a")) for server in (HERE, THERE))
    assert await actor_on(before) == await actor_on(after)


def test_no_name_that_was_only_drawn_makes_a_topic():
    drawn = ["ask", "ask-2", "chat-3", "ask-m2", "ask-m2-2", "chat-m2-2", "ask-m0a1b2c3d"]
    named = ["login", "ask-me-anything", "chat"]
    topics = [conversation_at(Channel("general"), each) for each in drawn + named]
    assert [*filter(None, topics)] == named


def test_with_no_mesh_anywhere_the_remedy_is_up_or_a_link(user, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(user.home))
    monkeypatch.setenv("COTAL_HOME", str(user.home))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = f"nats://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr("connector_codex.cli.config.connection.DEFAULT_SERVER", server)
        for args in (["who"], ["chat"], ["who", "--server", server]):
            with pytest.raises(SystemExit):
                run(args)
            said = capsys.readouterr().err
            assert server in said
            assert ("`cotal-codex up`" in said and "--link" in said) == ("--server" not in args)
    structlog.reset_defaults()


async def test_an_ask_that_is_stopped_before_the_brokers_receipt_is_remembered(space, monkeypatch):
    async def stopped_meanwhile(*_):
        waiting.cancel()
        await anyio.sleep_forever()

    access, member = Access((space.broker.url,), "main"), Member("ada")
    monkeypatch.setattr(Client, "publish", stopped_meanwhile)
    with anyio.CancelScope() as waiting:
        request = AskRequest(target="local.codex", text="Hello.")
        await ask(access, member, request, AskResult(SimpleNamespace(detail=None, tell=print)))
    assert history_of(access).last_question(None).message.text == "Hello."
