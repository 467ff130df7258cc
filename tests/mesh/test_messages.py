"""Sending, and what is let in: odd messages get through, bad ones end with a log line."""

import json
import re

import anyio
import pytest

import mesh
from tests.mesh.helpers import events, joined, receive, say, soon, texts
from tests.mesh.relay import relay_to
from tests.support.waiting import eventually

EVE = "local.eve"


def to(client, sender=EVE):
    return f"cotal.main.inst.{client.principal}.{sender}"


async def send_bytes(space, subject, headers, body):
    """Publish what a client library would refuse to."""
    async with await anyio.connect_tcp("127.0.0.1", space.broker.port) as link:
        sizes = b"%d %d" % (len(headers), len(headers + body))
        publish = b"HPUB %s done %s\r\n%s%s\r\n" % (subject, sizes, headers, body)
        await link.send(b'CONNECT {"headers":true,"verbose":false}\r\nSUB done 1\r\n' + publish)
        async for chunk in link:
            if b"MSG done" in chunk:
                return


async def test_a_message_goes_out_with_its_id_one_route_and_no_nulls(space):
    async with joined(space, "ada") as ada:
        sent = await say(ada, mesh.Direct(EVE), "hi", extra={"x-app": {"n": 1}, "channel": "no"})
        await ada.publish(sent)
    [record] = await space.stored_raw("DM")
    assert record["subject"] == f"cotal.main.inst.{EVE}.{ada.principal}"
    assert record["hdrs"] == f"NATS/1.0\r\nNats-Msg-Id: {sent.id}\r\n\r\n".encode()
    assert json.loads(record["data"]) == {
        "id": sent.id,
        "ts": sent.ts,
        "space": "main",
        "from": {"id": ada.principal, "name": "ada"},
        "to": EVE,
        "parts": [{"kind": "text", "text": "hi"}],
        "x-app": {"n": 1},
    }


@pytest.mark.parametrize("odd", ["a\r\nNats-Rollup: all", "\ud800", "\0", " x", "y" * 300], ids=len)
async def test_an_odd_id_stays_out_of_the_headers_and_still_deduplicates(space, odd):
    async with joined(space, "ada") as ada:
        await say(ada, ada, "once", id=odd)
        await say(ada, ada, "once", id=odd)
        assert (await receive(ada.inbox())).message.id == odd
    [record] = await space.stored_raw("DM")
    assert record["hdrs"].removeprefix(b"NATS/1.0\r\nNats-Msg-Id: ").rstrip().isalnum()
    assert odd.encode(errors="surrogatepass") not in record["hdrs"]


async def test_the_largest_message_fits_exactly_and_one_byte_more_is_refused(space, logs):
    async with joined(space, "ada") as ada:
        room = ada.spare(ada.compose(mesh.Direct(EVE), "é"))
        assert ada.spare(await say(ada, mesh.Direct(EVE), "é" + "x" * room)) == 0
        with pytest.raises(mesh.TooLarge):
            await say(ada, mesh.Direct(EVE), "é" + "x" * (room + 1))
        with pytest.raises(mesh.TooLarge):
            await say(ada, mesh.Channel("c" * 4096), "the subject is too long")
    assert len(await space.stored("DM")) == 1
    assert not events(logs, "mesh.disconnected")


async def test_odd_messages_get_through_and_can_be_answered(space):
    artifact = {"kind": "artifact", "name": "a", "mediaType": "x/y", "digest": "d", "size": 1}
    oddities = [
        {"id": "", "parts": [{"kind": "text", "text": "\ud83d \u2028 \0"}]},
        {"id": "\udc00\r\n\0", "contextId": "\ud800\\ud800\u2029"},
        {"parts": [{"kind": "data", "data": {"\ud800": None}}, artifact]},
        {"parts": [], "from": {"id": EVE}},
        {"to": None, "channel": "elsewhere", "\ud800": 1},
    ]
    async with joined(space, "ada") as ada:
        for oddity in oddities:
            sent = space.envelope(EVE, "hi", to=ada.principal) | oddity
            await space.publish_raw(to(ada), sent)
            got = (await receive(ada.inbox())).message
            assert got.address == mesh.Direct(ada.principal)
            assert json.loads(got.to_json().encode())["parts"] == sent["parts"]

            await say(ada, mesh.Direct(EVE), got.text, reply_to=got.id, context_id=got.context_id)
            reply = json.loads((await space.stored_raw("DM"))[-1]["data"].decode())
            assert (reply["replyTo"], reply.get("contextId")) == (sent["id"], sent.get("contextId"))


async def test_bad_messages_are_ended_and_logged_without_their_text(space, logs):
    good = space.envelope(EVE, "s3cret")
    nested = json.dumps(good)[:-1] + ',"x":%s}'
    async with joined(space, "ada") as ada:
        bad = [
            ("malformed-json", to(ada), b"s3cret", None),
            ("malformed-json", to(ada), b"", None),
            ("malformed-json", to(ada), json.dumps(good).encode().replace(b"s3", b"\xff"), None),
            ("malformed-json", to(ada), json.dumps(good).encode("utf-16"), None),
            ("malformed-json", to(ada), [good], None),
            ("malformed-json", to(ada), good | {"id": 7}, None),
            ("malformed-json", to(ada), good | {"parts": "s3cret"}, None),
            ("malformed-json", to(ada), nested % ("[" * 500 + "]" * 500), None),
            ("malformed-json", to(ada), nested % ("[" * 100_000 + "]" * 100_000), None),
            ("sender-mismatch", to(ada, "local.mallory"), good, None),
            ("malformed-subject", to(ada, "acme.eve"), good, None),
            ("redirected", to(ada), good, {"nats-sequence": ""}),
        ]
        for _, subject, body, headers in bad:
            await space.publish_raw(subject, body, headers)
        await say(ada, ada, "still here")

        delivery = await receive(ada.inbox())
        assert delivery.message.text == "still here"
        await delivery.ack()
        await space.settled(ada.member)
    assert [entry["reason"] for entry in events(logs, "mesh.rejected")] == [b[0] for b in bad]
    assert "s3cret" not in repr(logs)


async def test_broken_subjects_and_headers_do_not_stop_the_reader(space, logs):
    async with joined(space, "ada") as ada:
        subject, body = to(ada).encode(), json.dumps(space.envelope(EVE, "hi")).encode()
        await send_bytes(space, subject + b"\xff", b"NATS/1.0\r\n\r\n", body)
        await send_bytes(space, subject, b"NATS/1.0 503 \xff\r\n\r\n", body)
        assert (await receive(ada.inbox())).sequence == 2
    assert [entry["event"] for entry in logs] == ["mesh.rejected"]


async def test_a_dm_for_someone_else_is_not_ours_even_if_our_consumer_brings_it(space, logs):
    member = mesh.Member("ada", actor="ada", lifecycle_uid="1" * 26)
    stream, name = space.consumer("dm", member)
    unfiltered = {"stream_name": stream, "config": {"durable_name": name, "ack_policy": "explicit"}}
    await space.api(f"CONSUMER.DURABLE.CREATE.{stream}.{name}", unfiltered)
    async with mesh.connect(space.access, member) as ada:
        await say(ada, mesh.Direct(EVE), "not ours")
        await say(ada, ada, "ours")
        assert (await receive(ada.inbox())).message.text == "ours"
    assert [entry["reason"] for entry in logs] == ["misdirected"]


async def test_an_anycast_whose_header_mimics_a_server_status_is_delivered(space, logs):
    async with joined(space, "ada", role="qa") as ada:
        body = json.dumps(space.envelope(EVE, "hi")).encode()
        await send_bytes(space, b"cotal.main.svc.qa.local.eve", b"NATS/1.0 503\r\n\r\n", body)
        assert (await soon(ada.next_anycast())).count == 1


async def redirect(space, stream, target):
    """Have the broker send the stream's first message to `target`, under its original subject."""
    config = {"durable_name": "other", "ack_policy": "explicit"}
    request = {"stream_name": stream, "config": config}
    await space.api(f"CONSUMER.DURABLE.CREATE.{stream}.other", request)
    await (await space.admin()).publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.other", b"1", target)


async def test_an_old_dm_that_another_consumer_sends_our_way_is_ignored(space):
    access, member = await space.admit("ada")
    async with relay_to(space.broker) as relay, mesh.connect(relay.reroute(access), member) as ada:
        await say(ada, ada, "old")
        await receive(ada.inbox())
        await redirect(space, "DM_main", re.search(rb"NEXT\S+ (\S+)", relay.sent)[1].decode())
        await eventually(lambda: b"$JS.ACK.DM_main.other" in relay.received)
        await say(ada, ada, "new")
        assert await texts(ada.inbox(), 1) == ["new"]


async def test_an_old_post_that_a_consumer_sends_to_a_channel_is_not_live_talk(space, logs):
    async with joined(space, "bob") as bob:
        await say(bob, mesh.Channel("private"), "old")
        async with joined(space, "ada", channels=["dev"]) as ada:
            await redirect(space, "CHAT_main", "cotal.main.chat.local.eve.dev")
            await eventually(lambda: events(logs, "mesh.rejected"))
            await say(bob, mesh.Channel("dev"), "new")
            assert await texts(ada.posts(), 1) == ["new"]
