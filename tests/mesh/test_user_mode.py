"""User mode, as far as it goes without an auth callout: the broker ignores the bearer."""

import json
import re
import sys
import time
from dataclasses import replace

import anyio
import pytest

import mesh
from mesh.creds import Jwt
from mesh.login import BearerLogin
from tests.mesh.helpers import events, joined, receive, refusal, say, soon
from tests.mesh.relay import relay_to
from tests.support.broker import authenticated_space
from tests.support.operator import Key, Operator
from tests.support.space import USER, bearer_command
from tests.support.waiting import eventually


def connects(relay):
    return [json.loads(line) for line in re.findall(rb"CONNECT (.*)\r\n", relay.sent)]


def running(access, command):
    return replace(access, auth=replace(access.auth, bearer_command=command))


def python(program):
    return (sys.executable, "-I", "-S", "-c", program)


@pytest.fixture
async def may_renew(monkeypatch):
    """These bearers are so short-lived that a renewal could come in the middle of `connect`."""
    event, renewed = anyio.Event(), BearerLogin.renewed

    async def once_set(login):
        await event.wait()
        await renewed(login)

    monkeypatch.setattr(BearerLogin, "renewed", once_set)
    return event


async def test_each_dial_presents_the_sentinel_a_fresh_bearer_and_its_inbox(
    auth_space, logs, may_renew
):
    access, member = await auth_space.admit("ada", user_mode=True, lifetime=2)
    async with (
        relay_to(auth_space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
    ):
        await say(ada, ada, "running")
        held = await receive(ada.inbox())
        may_renew.set()
        await eventually(lambda: events(logs, "mesh.reconnected"))
        await held.ack()
        await auth_space.settled(member)

    first, second, *_ = connects(relay)
    assert held.sender == f"{USER}.{member.actor}"
    assert re.fullmatch(rf"{USER}-{member.actor}-\w{{8,}}", first["name"])
    assert f"SUB _INBOX_{first['name']}.".encode() in relay.sent
    assert first["jwt"] in access.auth.sentinel.read_text()
    assert Jwt.parse(second["auth_token"]).expires > Jwt.parse(first["auth_token"]).expires
    assert not events(logs, "mesh.disconnected")


async def test_an_expired_bearer_is_never_presented(auth_space, logs, folder, may_renew):
    access, member = await auth_space.admit("ada", user_mode=True)
    *interpreter, program = bearer_command(USER, member.actor, 1.5)
    down = folder / "down"
    command = (*interpreter, f"import os; os.path.exists({str(down)!r}) and 1 / 0; {program}")
    async with (
        relay_to(auth_space.broker) as relay,
        mesh.connect(relay.reroute(running(access, command)), member) as ada,
    ):
        down.touch()
        may_renew.set()
        await eventually(lambda: events(logs, "mesh.bearer_failed"))
        stale = [connect["auth_token"] for connect in connects(relay)]
        await eventually(lambda: Jwt.parse(stale[-1]).expires < time.time())
        relay.cut()
        await eventually(lambda: len(events(logs, "mesh.bearer_failed")) == 2)
        down.unlink()
        await say(ada, ada, "back")
    assert connects(relay)[len(stale)]["auth_token"] not in stale


async def test_a_bearer_command_that_fails_is_reported_in_one_line(auth_space, monkeypatch):
    access, member = await auth_space.admit("ada", user_mode=True)
    for command, complaint in [
        (python("raise SystemExit('session over;\\nlog in')"), "session over; log in"),
        (python("print('hello')"), "printed no JWT"),
        (python(f"print(' ' * 10**6); {access.auth.bearer_command[-1]}"), "printed no JWT"),
        (("/nonexistent/bearer",), "Cannot run the bearer command"),
        (bearer_command(USER, "someone_else", 60), "is not for"),
        (bearer_command(USER, member.actor, -1), "no fresh token"),
    ]:
        assert complaint in await refusal(mesh.Denied, running(access, command), member)

    monkeypatch.setattr("mesh.login.BEARER_TIMEOUT", 0.1)
    hanging = running(access, python("import time; time.sleep(600)"))
    assert "took over" in await refusal(mesh.Denied, hanging, member)
    assert "lifecycle uid" in await refusal(mesh.Invalid, access, mesh.Member("ada"))


@pytest.mark.parametrize("later", [False, True])
async def test_takes_are_used_where_the_mesh_turns_out_to_have_them(later):
    async with (
        authenticated_space(later=later) as space,
        joined(space, "ada", role="qa", user_mode=True) as ada,
    ):
        await say(ada, mesh.Role("qa"), "task")
        assert (await soon(ada.next_anycast())).message.text == "task"
        assert len(space.daemon.takes) == later


async def test_a_bearer_that_the_broker_refuses_is_fetched_again(auth_space, logs):
    access, member = await auth_space.admit("ada", user_mode=True)
    sentinel = access.auth.sentinel.read_text()
    async with (
        relay_to(auth_space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
    ):
        Operator().mint(access.auth.sentinel, Key())
        relay.cut()
        await eventually(lambda: "refused the login" in str(events(logs, "mesh.unreachable")))
        access.auth.sentinel.write_text(sentinel)
        await say(ada, ada, "back")
    first, *_, last = connects(relay)
    assert first["auth_token"] != last["auth_token"]
