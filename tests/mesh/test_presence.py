"""Being on the roster, and reading it."""

import json
import time

import anyio
import pytest

import mesh
from tests.mesh.helpers import joined, sees
from tests.support.waiting import eventually

BUCKET = "KV_cotal_presence_main"


def record(actor, name, **fields):
    card = {"id": f"local.{actor}", "name": name, "kind": "agent"}
    return {"card": card, "status": "idle", "ts": time.time() * 1000} | fields


async def put(space, actor, value):
    await space.publish_raw(f"$KV.cotal_presence_main.local.{actor}", value)


async def written(space):
    *_, stored = await space.stored_raw(BUCKET)  # A heartbeat can land during the read.
    assert b"null" not in stored["data"]
    return json.loads(stored["data"])


async def test_others_see_us_come_work_and_go(any_space):
    async with (
        joined(any_space, "ada", meta={"model": "m"}) as ada,
        joined(any_space, "bob") as bob,
    ):

        def status_is(status):
            return lambda roster: (seen := roster.get(ada.principal)) and seen.status == status

        with anyio.CancelScope() as run:
            async with ada.present():
                await sees(bob, status_is("idle"))
                ada.set_presence("waiting", "on a login", mesh.Condition("auth", "Logged out"))
                await sees(bob, status_is("waiting"))
                seen = bob.roster.get(ada.principal)
                assert (seen.activity, seen.card.meta["model"]) == ("on a login", "m")
                assert seen.condition == mesh.Condition("auth", "Logged out")
                run.cancel()
        await sees(bob, status_is("offline"))


async def test_our_record_has_upstreams_shape_and_is_written_again_unasked(space, monkeypatch):
    monkeypatch.setattr("mesh.presence.HEARTBEAT", 0.5)
    async with joined(space, "ada", role="reviewer", environment="env-1") as ada:
        async with ada.present():
            first = await written(space)

            async def beat():
                return (await written(space))["ts"] > first["ts"]

            await eventually(beat)
        last = await written(space)
    assert first["card"] == {
        "id": ada.principal,
        "name": "ada",
        "kind": "agent",
        "owner": "local",
        "actor": ada.member.actor,
        "role": "reviewer",
        "meta": {"ai.cotal.events": "off"},
        "protocolVersion": "0.4",
    }
    assert (first["lifecycleUid"], first["environment"]) == (ada.member.lifecycle_uid, "env-1")
    assert (last["status"], "statusSince" in first, "statusSince" in last) == (
        "offline",
        True,
        False,
    )


async def test_a_burst_of_changes_is_one_write(space, monkeypatch):
    monkeypatch.setattr("mesh.presence.HEARTBEAT", 60)
    async with joined(space, "ada") as ada, ada.present():
        for number in range(100):
            ada.set_presence("working", str(number))
        await sees(ada, lambda roster: [peer.activity for peer in roster.peers()] == ["99"])
        assert (await space.api(f"STREAM.INFO.{BUCKET}"))["state"]["last_seq"] == 2


async def test_the_roster_is_whole_on_connecting_and_holds_only_sound_records(space):
    await space.publish_raw("$KV.cotal_presence_main._cotal_ttl_reconcile", b"x")
    await put(space, "eve", record("bob", "impostor"))
    await put(space, "a", record("a", 7))
    await put(space, "b", record("b", "b", status=7))
    await put(space, "c", record("c", "c", condition={"message": "no code"}))
    await put(space, "e", record("e", "e", ts=float("inf")))
    await put(space, "bob", record("bob", "Bob \ud800", condition={"code": "auth", "since": 1}))
    async with joined(space, "ada") as ada:
        assert [peer.card.name for peer in ada.roster.peers()] == ["Bob \ud800"]


async def test_a_peer_leaves_the_roster_when_its_record_lapses_or_is_deleted(space):
    async with joined(space, "ada") as ada:
        await put(space, "bob", record("bob", "bob"))
        await sees(ada, lambda roster: roster.get("local.bob"))
        await space.publish_raw("$KV.cotal_presence_main.local.bob", b"", {"KV-Operation": "DEL"})
        await sees(ada, lambda roster: not roster.peers())

        ada.roster.note("local.bob", json.dumps(record("bob", "bob")), ada.broker_time() - 5.7)
        await sees(ada, lambda roster: not roster.peers())


async def test_a_name_resolves_to_the_one_live_peer_that_has_it(space):
    await put(space, "old", record("old", "bob", status="offline"))
    await put(space, "new", record("new", "Bob"))
    await put(space, "nap", record("nap", "dozy", status="asleep"))
    await put(space, "t1", record("t1", "twin"))
    await put(space, "t2", record("t2", "twin"))
    async with joined(space, "ada") as ada:
        assert ada.roster.resolve("BOB") == "local.new"
        assert ada.roster.get(ada.roster.resolve("dozy")).status == "asleep"
        assert ada.roster.resolve("local.absent") == "local.absent"
        with pytest.raises(mesh.Invalid, match=r"local\.t1, local\.t2"):
            ada.roster.resolve("twin")
        with pytest.raises(mesh.Invalid, match="Nobody named 'carol'"):
            ada.roster.resolve("carol")
