"""The gateway in front of a real nats-server: the usual one and, as slow tests, the newest."""

import os
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

import mesh
from connector_codex.broker.gateway import limits, server
from connector_codex.broker.gateway.rules import WEEK
from connector_codex.broker.listener import Listener
from connector_codex.broker.tls import Certificate, own_pin
from connector_codex.client.identity import open_identity
from connector_codex.errors import ungrouped
from mesh import Channel, Direct, Member, Role, jetstream
from tests.broker.hosting import (
    ALLOWED,
    DM,
    EVES,
    FORBIDDEN,
    MESSAGE,
    PULL,
    hosting,
    pub,
    token_session,
)
from tests.runtime.test_toolchains import TOOLS
from tests.support.broker import Broker, free_port, nats_server
from tests.support.certificates import certify
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture(autouse=True)
def own_machine(folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "machine"))


@pytest.fixture(params=["usual", pytest.param("newest", marks=pytest.mark.slow)])
def program(request):
    if request.param == "usual":
        return nats_server()
    newest = os.environ.get("NEWEST_NATS_SERVER_BIN") or TOOLS / "nats/bin/nats-server"
    assert Path(newest).exists(), "Run scripts/install-tools first."
    return newest


@pytest.fixture
async def host(program, folder):
    async with hosting(program, folder / "state") as host:
        yield host


async def stored(host, stream="DM_main"):
    async with token_session(host.record.access) as session:
        return (await jetstream.call(session, f"STREAM.INFO.{stream}"))["state"]


async def joins(access):
    async with mesh.connect(access, Member("any")):
        return True


async def test_invited_members_do_all_that_members_do_under_their_own_names(host):
    adas, ritas = await host.invite("ada"), await host.invite("rita", "review")
    link = mesh.Link(ritas, ("general",), "bo")
    assert mesh.Link.parse(str(link)) == link
    posing = Member("codex", "endpoint", actor="codex", channels=("general",))
    async with mesh.connect(adas, posing) as ada, ada.present():
        await ada.publish(ada.compose(Channel("general"), "Earlier."))
        peer = Member("rita", channels=("general",))
        async with mesh.connect(ritas, peer, watch_roster=False) as rita:
            await rita.roster.refresh()
            assert [each.card.name for each in rita.roster.peers()] == ["ada"]
            assert [each.name for each in await rita.describe_channels()] == ["general"]
            assert (await anext(rita.posts(0))).message.text == "Earlier."

            await ada.publish(ada.compose(Role("review"), "Anyone?"))
            await (anycast := await rita.next_anycast()).ack()
            assert (anycast.sender, anycast.message.sender.name) == ("local.ada", "ada")

            largest = "x" * rita.spare(rita.compose(Direct("local.ada"), "", id="1"))
            await rita.publish(rita.compose(Direct("local.ada"), largest, id="1"))
            await (dm := await anext(ada.inbox())).ack()
            assert dm.message.text == (await ada.reread_dm(dm.sequence)).message.text == largest
            await ada.publish(ada.compose(Direct("local.rita"), "Later."))
            assert await rita.reread_dm(dm.sequence) is None
    assert (await stored(host))["consumer_count"] == 0
    assert (await stored(host, "TASK_main"))["messages"] == 0
    with pytest.raises(mesh.Invalid, match="invite ada --role review"):
        await mesh.connect(adas, Member("ada", role="review")).__aenter__()


async def test_what_a_person_claims_is_replaced_by_what_is_proven(host):
    claim = {"id": "local.ada", "name": "codex", "role": "review"}
    async with (
        mesh.connect(await host.invite("ada"), Member("ada")) as ada,
        host.raw(await host.invite("eve")) as eve,
    ):
        await eve.says(pub(DM, MESSAGE | {"from": claim}, headers=b"Nats-Msg-Id: taken"))
        await eve.says(
            pub("$KV.cotal_presence_main.local.eve", {"card": claim, "status": "idle", "ts": 1})
        )
        await ada.publish(ada.compose(Direct("local.ada"), "Mine.", id="taken"))
        with anyio.fail_after(PATIENCE):
            first, second = await anext(ada.inbox()), await anext(ada.inbox())
        assert first.message.sender == mesh.Sender(id="local.eve", name="eve")
        assert second.message.text == "Mine."
        card = (await eventually(lambda: ada.roster.get("local.eve"))).card
        assert (card.name, card.role) == ("eve", None)
        queue = pub("$JS.API.CONSUMER.MSG.NEXT.TASK_main.svc_review", PULL)
        assert b"Permissions Violation" in await eve.says(queue)


async def test_no_forbidden_line_reaches_the_broker(host):
    seen = []
    async with (
        token_session(host.record.access) as session,
        host.raw(await host.invite("eve", "review")) as eve,
    ):
        await session.subscribe_or_fail(">", lambda packet: seen.append(packet.subject))
        await session.subscribe_or_fail("$JS.API.>", lambda packet: seen.append(packet.subject))
        answers = {what: await eve.says(line) for what, line in FORBIDDEN.items()}
        assert [what for what in answers if b"Permissions Violation" not in answers[what]] == []
        await eve.says(pub("cotal.main.chat.local.eve.last", MESSAGE))
        await eventually(lambda: "cotal.main.chat.local.eve.last" in seen)
        sent = {line.split()[1].decode() for line in FORBIDDEN.values()}
        # The gateway looks the streams up for itself, before it stores a person's first message.
        assert sent & {*seen} <= {"$JS.API.STREAM.INFO.DM_main"}

        assert [line for line in ALLOWED if b"-ERR" in await eve.says(line)] == []
        info = await jetstream.call(session, f"CONSUMER.INFO.DM_main.{EVES}")
        assert info["config"]["inactive_threshold"] == WEEK * 10**9


async def test_a_line_that_cannot_be_parsed_ends_only_its_own_connection(host):
    access = await host.invite("eve")
    fatal = {
        b"SUB _INBOX_eve.a queue 1\r\n": b"Unknown Protocol",
        b"sub > 1\r\n": b"Unknown Protocol",
        b"SUB _INBOX_eve.a\t> 1\r\n": b"Unknown Protocol",
        b'CONNECT {"auth_token":"x"}\r\n': b"Unknown Protocol",
        b"HPUB a 9 2\r\n": b"Unknown Protocol",
        b"PUB a 1\r\nxx\r\n": b"Wrong Payload Size",
        b"PUB a 1048576\r\n": b"Maximum Payload",
        b"SUB " + b"a" * 4091 + b" 1\r\n": b"Maximum Control Line",
        b"a" * 100_000: b"Maximum Control Line",
    }
    async with host.raw(access) as bystander:
        for line, complaint in fatal.items():
            async with host.raw(access) as eve:
                assert complaint in await eve.says(line)
        swelling = b'{"from":{},"a":[%b]}' % b",".join([b"1e9"] * 100_000)
        assert b"Permissions Violation" in await bystander.says(pub(DM, swelling))
        assert await bystander.says(b"") == b""
    async with host.raw() as stranger:
        assert b"Expected CONNECT" in await stranger.says(pub(DM, MESSAGE))
    async with host.raw() as stranger:
        with_token = b'CONNECT {"auth_token":"%b"}\r\n' % host.record.token.encode()
        assert b"only its own invitations" in await stranger.says(with_token)


async def test_an_invitation_works_on_one_machine_and_only_with_its_pin(host, folder, monkeypatch):
    access, ci = await host.invite("ada"), await host.invite("ci", reusable=True)
    with pytest.raises(mesh.Unreachable, match="does not have the key"):
        await joins(replace(access, auth=replace(access.auth, pin=own_pin(folder))))
    for wrong in ({"ticket": "0" * 32}, {"actor": "ci"}):
        with pytest.raises(mesh.Denied, match="only its own invitations"):
            await joins(replace(access, auth=replace(access.auth, **wrong)))
    assert await joins(ci)

    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "laptop"))
    assert [await joins(each) for each in (access, access, ci)] == [True] * 3
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "thief"))
    with pytest.raises(mesh.Denied, match="used on another machine"):
        await joins(access)
    people = host.state_dir / "mesh/people.json"
    assert access.auth.ticket not in people.read_text()

    people.write_text("{")
    with pytest.raises(mesh.Unreachable, match="cannot check invitations"):
        await joins(ci)


async def test_a_removed_person_is_cut_off_and_told_and_nobody_else_is(host):
    eves = await host.invite("eve")

    async def be_removed():
        with ungrouped(), anyio.fail_after(PATIENCE):
            async with mesh.connect(eves, Member("eve", lifecycle_uid="0" * 32)) as eve:
                await eve.publish(eve.compose(Role("review"), "Hers."))
                await host.revoke("eve")
                await anyio.sleep_forever()

    async with mesh.connect(await host.invite("ada"), Member("ada")) as ada:
        await ada.publish(ada.compose(Role("review"), "Ada's."))
        session, removals = ada._connection.latest, await ada.follow_removals()
        with pytest.raises(mesh.Denied, match="revoked your invitation"):
            await be_removed()
        await server.disconnect_removed(host.record)
        assert (await stored(host))["consumer_count"] == 1
        assert (await stored(host, "TASK_main"))["messages"] == 1
        assert not session.lost.is_set()

        await eventually(lambda: removals.principals == {"local.eve"})
        async with mesh.connect(await host.invite("operator"), Member("operator")) as laptop:
            await laptop.publish(laptop.compose(Role("review"), "The operator's."))
        await host.revoke("operator")
        assert (await stored(host, "TASK_main"))["messages"] == 2
        assert (await ada.follow_removals()).principals == {"local.eve"}
        assert await joins(await host.invite("eve"))
        await eventually(lambda: not removals.principals)


async def test_connections_subscriptions_and_consumers_are_bounded_for_each(host, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(limits, "MAX_CONSUMERS", 1)
    eves, adas = await host.invite("eve"), await host.invite("ada")
    async with mesh.connect(eves, Member("eve")):
        with pytest.raises(mesh.Denied, match="1 inboxes or readers"):
            await joins(eves)
        assert await joins(adas)
        async with host.raw(eves) as second:
            with pytest.raises(mesh.Unreachable, match="2 connections"):
                await joins(eves)
            many = b"".join(b"SUB _INBOX_eve.a %d\r\n" % n for n in range(server.MAX_SUBSCRIPTIONS))
            assert await second.says(many) == b""
            assert b"Permissions Violation" in await second.says(b"SUB _INBOX_eve.a 999\r\n")
            assert await second.says(b"UNSUB 0\r\nSUB _INBOX_eve.a 999\r\n") == b""


async def test_callers_who_never_log_in_are_dropped_and_shut_nobody_out(host, monkeypatch):
    async def is_dropped(socket):
        with (
            anyio.fail_after(PATIENCE),
            pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)),
        ):
            await socket.receive()

    access = await host.invite("ada")
    monkeypatch.setattr(server, "MAX_LOGINS", 3)
    monkeypatch.setattr(server, "LOGIN_TIMEOUT", 10 * PATIENCE)
    async with AsyncExitStack() as stack:
        idle = [await stack.enter_async_context(await host.dial()) for _ in range(3)]
        assert await joins(access)
        await is_dropped(idle[0])
        monkeypatch.setattr(server, "LOGIN_TIMEOUT", 1)
        ada = await stack.enter_async_context(host.raw(access))
        await is_dropped(await stack.enter_async_context(await host.dial()))
        assert await ada.says(b"") == b""


async def test_stored_bytes_are_bounded_and_only_the_senders_old_ones_go(
    program, folder, monkeypatch
):
    monkeypatch.setattr(limits, "PERIOD_BYTES", 25_000)
    monkeypatch.setattr(limits, "SAVE_EVERY", 100)

    async def sends(access, *addresses):
        async with mesh.connect(access, Member("any")) as client:
            for address in addresses:
                await client.publish(client.compose(address, "x" * 10_000))

    def weeks_pass(weeks):
        monkeypatch.setattr(
            limits, "time", SimpleNamespace(time=lambda: time.time() + weeks * WEEK)
        )

    async def counts():
        return [(await stored(host, stream))["messages"] for stream in ("DM_main", "CHAT_main")]

    both = Direct("local.bo"), Channel("general")
    async with hosting(program, folder / "state") as host:
        eves, adas = await host.invite("eve"), await host.invite("ada")
        await sends(eves, *both)
    async with hosting(program, folder / "state") as host:
        with pytest.raises(mesh.Denied, match="within a week, which is the limit"):
            await sends(eves, *both)
        await sends(adas, *both)
        weeks_pass(1)
        await sends(eves, *both)
        assert await counts() == [3, 3]
        weeks_pass(2)
        await sends(eves, *both)
        assert await counts() == [3, 3]
        assert (await stored(host))["first_seq"] == 2


async def test_a_renewed_certificate_is_taken_up_and_a_pin_outlasts_it(folder, monkeypatch):
    issued = Certificate.read(*certify(folder))
    listener = Listener("127.0.0.1", free_port(), "localhost", issued)
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "ca.pem"))
    async with hosting(nats_server(), folder / "state", listener) as host:
        access = await host.invite("ada")
        assert await joins(access)
        (folder / "ca.pem").rename(folder / "old-ca.pem")
        certify(folder)
        assert await joins(access)
        issued.key.write_text("half written")
        assert await joins(access)
        monkeypatch.setenv("SSL_CERT_FILE", str(folder / "old-ca.pem"))
        with pytest.raises(mesh.Unreachable, match="not trusted"):
            await joins(access)
        assert await joins(replace(access, auth=replace(access.auth, pin=own_pin(host.state_dir))))


async def test_asks_to_another_make_of_agent_take_turns_under_an_invitation():
    access = mesh.Access(("127.0.0.1:1",), "main", mesh.Invitation("a", "0" * 32, "ada"))
    async with (
        open_identity(access, Member("ada"), "ask", tell=pytest.fail) as first,
        open_identity(access, Member("ada"), "ask", tell=pytest.fail) as second,
        first.set_apart(access, pytest.fail),
    ):
        with anyio.CancelScope() as waiting:
            async with second.set_apart(access, lambda _: waiting.cancel()):
                pytest.fail("It did not wait.")


async def test_a_client_whose_token_is_refused_after_a_restart_says_so(folder):
    with Broker(folder / "broker", 'authorization { token: "old" }') as broker:
        access = mesh.Access((broker.url,), "main", mesh.Token("old"))
        async with mesh.connect(access, Member("ada")) as ada:
            broker.config = 'authorization { token: "new" }'
            broker.restart()
            await eventually(lambda: "refused the login" in (ada.outage or ""))
            with pytest.raises(mesh.Unavailable, match="refused the login"):
                await ada.publish(ada.compose(Direct("local.bo"), "Hi."), now_or_never=True)
