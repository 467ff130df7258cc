"""`up` over months: its broker recovers from a full disk, and its store can be cleared."""

import json
import re
import time
from base64 import b64encode
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
import psutil
import pytest

import mesh
from connector_codex.broker import erasing, server
from connector_codex.broker.record import parse_record, record_path, store_path
from connector_codex.broker.server import run_broker
from tests.host.test_full_disk import FILLER, fill
from tests.operator.conftest import files_holding
from tests.runtime.sandbox.apart import SMALL_DISK, apart
from tests.support.broker import nats_server
from tests.support.machine import put
from tests.support.peer import answering
from tests.support.user import User
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

PRUNE = ("prune", "--older-than", "1d")


@apart
async def test_up_serves_again_after_a_full_disk_and_status_says_when_it_cannot(user, model):
    model.script, state = answering("Here."), f"--state-dir={SMALL_DISK / 'state'}"
    async with user.starts(
        "up", "--headless", state, "--codex-home", model.profile(user.home)
    ) as up:
        await up.shows("is online")
        assert (await user.runs("status", state)).code == 0
        access = parse_record(record_path(SMALL_DISK / "state").read_text()).access
        async with mesh.connect(
            access, mesh.Member("bo", actor="bo", lifecycle_uid="b" * 26)
        ) as bo:
            to_peer = mesh.Direct(bo.roster.resolve("codex"))
            await bo.publish(bo.compose(to_peer, "Before."))
            await anext(bo.inbox())
            fill()
            # A failed write to a block that is in use hangs 2.9, which logs nothing.
            with anyio.move_on_after(1), suppress(mesh.MeshError):
                await bo.publish(bo.compose(to_peer, "Meanwhile. " * 1000))
            await up.shows("broker.stopped")
        status = await user.runs("status", state)
        assert (status.code, "its disk is full" in status.out) == (5, True)

        FILLER.unlink()

        await up.shows("broker.restarted")
        assert (await user.runs("ask", "And now?")).out == "Here.\n"
        assert json.loads((await user.runs("status", "--json", state)).out)["fault"] is None


@asynccontextmanager
async def broker_of(user, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", user.env["XDG_STATE_HOME"])
    async with run_broker(nats_server(), user.home, user.workspace, "codex", ()) as broker:
        await mesh.create_space(broker.access)
        yield broker


async def test_a_broker_that_hangs_is_started_again(user, monkeypatch):
    def running():
        with suppress(psutil.Error):
            return [each for each in psutil.Process().children() if each.name() == "nats-server"]
        return []

    monkeypatch.setattr(server, "STREAM_CHECK", 0.5)
    async with broker_of(user, monkeypatch):
        [hung] = running()
        hung.suspend()
        await eventually(lambda: running() not in ([], [hung]))


async def test_only_what_has_been_read_is_erased(user, monkeypatch):
    def piece(word):
        return {"piece": {"upload": "u", "start": 0, "base64": word}}

    words = ["upload", "download", "livestep", "spoken", "unread", "homeless", "posted", "mention"]
    word = {each: b64encode(each.encode() * 3).decode() for each in words}

    def left():
        return [each for each in words if files_holding(store_path(user.home), word[each])]

    members = [mesh.Member(name, actor=name, lifecycle_uid=name[0] * 26) for name in ("ada", "bo")]
    async with (
        broker_of(user, monkeypatch) as broker,
        mesh.connect(broker.access, members[0]) as ada,
        mesh.connect(broker.access, members[1]) as bo,
        erasing.open_eraser(broker.access, user.home) as eraser,
    ):
        to_bo, general = mesh.Direct(bo.principal), mesh.Channel("general")
        for message in (
            ada.compose(to_bo, "", extra={"x-codex-wishes": piece(word["upload"])}),
            ada.compose(to_bo, "", extra={"x-codex": piece(word["download"])}),
            ada.compose(to_bo, "", extra={"x-codex": {"steps": [{"text": word["livestep"]}]}}),
            ada.compose(to_bo, word["spoken"]),
            ada.compose(to_bo, word["unread"]),
            ada.compose(mesh.Direct("local.away"), "", extra={"x-codex": piece(word["homeless"])}),
            ada.compose(general, word["posted"]),
            ada.compose(general, word["mention"], mentions=["codex"]),
        ):
            await ada.publish(message)
        deliveries = [await anext(bo.inbox()) for _ in range(5)]
        await eraser.sweep(now=time.time())
        assert left() == words

        for delivery in deliveries[:4]:
            await delivery.ack()
        with anyio.fail_after(PATIENCE):
            while "upload" in left() or "livestep" in left():  # The acks are on their way.
                await eraser.sweep(now=time.time())
        receipt = {"x-codex-wishes": {"received": ["u"]}}
        await ada.publish(ada.compose(mesh.Direct("local.nobody"), "", extra=receipt))
        await eraser.sweep(now=time.time())
        assert left() == ["download", *words[3:]]
        await bo.publish(bo.compose(mesh.Direct("local.nobody"), "", extra=receipt))
        await eraser.sweep(now=time.time())
        assert left() == words[3:]
        await eraser.sweep(now=time.time() + erasing.PIECE_LIFE)
        assert left() == ["spoken", "unread", "posted", "mention"]

        prune = partial(eraser.prune, posts_read_to=1)
        assert await prune(before=time.time() - 3600) == 0
        assert await prune(before=time.time(), dry_run=True) == 2
        assert await prune(before=time.time()) == 2
        assert left() == ["unread", "mention"]

    async with (
        broker_of(user, monkeypatch) as broker,
        mesh.connect(broker.access, members[1]) as bo,
    ):
        await bo.reclaim_inbox()
        assert (await anext(bo.inbox())).message.text == word["unread"]
    said = (await anyio.run_process([nats_server(), "--version"])).stdout.decode()
    config = json.loads((user.home / "mesh/nats.conf").read_text())
    assert ("sync_interval" in config["jetstream"]) == (not re.search(r"v2\.\d\.", said))


async def test_up_erases_an_attachment_by_itself_and_prune_the_messages(user, folder, model):
    bo = User(folder / "bo")
    model.script, notes = answering("A narwhal."), user.home / "notes"
    notes.write_bytes(b"puffin" * 100)
    state, sent = user.home / "elsewhere", b64encode(b"puffin" * 5).decode()
    hurried = "import sys, time; from connector_codex.broker import erasing as e; "
    hurried += "e.SWEEP_INTERVAL = 0.1; from connector_codex.cli import main; "
    hurried += "now, ahead = time.time, int(sys.argv.pop(1)); time.time = lambda: now() + ahead; "
    program = (user.program[0], "-c", f"{hurried}main()")
    flags = ("--headless", "--state-dir", state, "--codex-home", model.profile(user.home))
    async with user.starts(0, "up", *flags, program=program) as up:
        await up.shows("is online")
        assert (await user.runs("ask", "--file", notes, "Which whale?")).out == "A narwhal.\n"
        await eventually(lambda: not files_holding(store_path(state), sent))
        assert files_holding(store_path(state), "narwhal")

        # The inbox of a closed chat lags behind, and an `ask` leaves none.
        link = (await user.runs("invite", "bo", "--state-dir", state)).out.strip()
        put(user.workspace / "birds", "puffin" * 100)
        await bo.runs("chat", "--link", link, input="/help\n")
        assert (await bo.runs("ask", "/get", "birds")).code == 0
        await eventually(lambda: not files_holding(store_path(state), sent))
        await eventually(lambda: not files_holding(store_path(state), '"received"'))
        planned = await user.runs(10**6, *PRUNE, "--dry-run", program=program)
        up.process.terminate()
        await up.ends()

    pruned = await user.runs(10**6, *PRUNE, "--state-dir", state, program=program)

    assert "Would remove 5 messages from the broker" in planned.out, planned.err
    assert "Removed 5 messages from the broker" in pruned.out, pruned.err
    assert files_holding(state, "narwhal") == files_holding(state, "Which whale") == []
