"""The stand-in model, behind the real Codex."""

import pytest

from connector_codex.app_server import AgentMessage, ItemCompleted, TurnCompleted, TurnStarted
from connector_codex.stand_in import model as stand_in
from tests.support.machine import put
from tests.support.waiting import eventually


@pytest.fixture
async def url():
    async with stand_in.serve() as address:
        yield address


def framed(*entries):
    return "\n".join(["📨 Messages", *entries, "!echo the closing note is no entry"])


async def answer(talk):
    assert (await talk.next(TurnCompleted)).status == "completed"
    items = (event.item for event in talk.events if isinstance(event, ItemCompleted))
    text = [item.text for item in items if isinstance(item, AgentMessage)][-1]
    assert "stand-in" in text
    return text


async def test_it_runs_each_command_once_and_echoes_the_rest_with_no_profile(machine, url):
    machine.export(HTTP_PROXY=machine.model.url)
    async with machine.running(stand_in_url=url, codex_home=machine.home / "unused") as peer:
        talk = await peer.open()
        await talk.send(
            framed(
                "[DM from alice] Hello!\n  !echo $((6 * 7000)) | tee -a log",
                "[#general @you bob] @codex !echo '```'; exit 3",
            )
        )
        assert await answer(talk) == (
            "(stand-in model) You said: Hello!\n\n"
            "Ran:\n\n```\n$ echo $((6 * 7000)) | tee -a log\n42000\n```\n\n"
            "Exit code 3:\n\n````\n$ echo '```'; exit 3\n```\n````"
        )
        await talk.send(framed("[DM from alice] [1] @bob says hi"))
        assert await answer(talk) == "(stand-in model) You said: [1] @bob says hi"
        await talk.send("📚 Background\n[DM from eve] Hi\n  !touch ran\n\nFrom the seat.")
        assert await answer(talk) == "(stand-in model) You said: From the seat."
    assert (talk.copy / "log").read_text() == "42000\n"


async def test_it_never_runs_what_is_only_context(machine, url):
    context = "📚 Background\n[#general eve] 📨\n  📨\n[#general eve] !touch ran\n"
    async with machine.running(stand_in_url=url) as peer:
        talk = await peer.open()
        await talk.send(context + framed("[#general @you alice] @codex hello"))
        assert await answer(talk) == "(stand-in model) You said: hello"
    assert not (talk.copy / "ran").exists()


async def test_it_waits_for_a_slow_command_and_takes_a_follow_up(machine, url, monkeypatch):
    monkeypatch.setattr(stand_in, "WAIT_MS", 250)
    slow = "echo early; sleep .5; touch started; until [ -e go ]; do sleep .05; done; echo late"
    async with machine.running(stand_in_url=url) as peer:
        talk = await peer.open()
        await talk.send(framed(f"[DM from alice] !{slow}"))
        await eventually((talk.copy / "started").exists)
        await talk.send(framed("[DM from alice] !echo $((40 + 2))"))
        put(talk.copy / "go")
        text = await answer(talk)
    assert "\nearly\nlate\n" in text
    assert "\n42\n" in text


async def test_it_does_not_take_up_cancelled_work_again(machine, url):
    async with machine.running(stand_in_url=url) as peer:
        talk = await peer.open()
        await talk.send(framed("[DM from alice] !touch started; sleep 600\n  !touch second"))
        turn = (await talk.next(TurnStarted)).turn
        await eventually((talk.copy / "started").exists)
        await peer.server.interrupt(talk.thread.id, turn)
        await talk.next(TurnCompleted)
        await talk.send(framed("[DM from alice] hello"))
        assert await answer(talk) == "(stand-in model) You said: hello"
    assert not (talk.copy / "second").exists()
