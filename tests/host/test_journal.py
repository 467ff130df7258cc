"""The state folder: one peer's, versioned, and never trusted when it fails."""

import os
import sqlite3
import stat
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from connector_codex.errors import SetupError
from connector_codex.host import peer as host
from connector_codex.host.peer import serve
from connector_codex.host.store.background import Background
from connector_codex.host.store.database import open_database
from connector_codex.host.store.ledger import TurnLedger
from connector_codex.host.store.migrations import FORMAT
from connector_codex.host.store.status import read_status
from connector_codex.state import StateFolder
from tests.host.records import SCOPE, request
from tests.support.peer import answering
from tests.support.waiting import eventually


async def test_a_second_peer_on_one_folder_is_refused(team):
    peer = await team.peer()

    with pytest.raises(SetupError, match="Another peer is already running"):
        await serve(peer.settings)
    assert stat.S_IMODE(peer.state_dir.stat().st_mode) == 0o700


async def test_an_identity_is_drawn_once_and_its_inbox_waits(open_team, model):
    peer, alice = await open_team.peer(start=False), await open_team.person()
    await peer.start(member=replace(peer.settings.member, actor=None, lifecycle_uid=None))
    peer.principal = read_status(peer.state_dir).principal
    await peer.stop()
    model.script = answering("Here.")

    ask = await alice.says("Are you there?")
    await peer.start()

    assert (await alice.outcome_of(ask)).sender == peer.principal


async def test_status_is_readable_while_the_peer_runs_and_after(team, model):
    peer, alice = await team.peer(), await team.person()
    ask = await alice.says("One.")
    (await model.asked()).says("Done.")
    await alice.outcome_of(ask)
    await alice.says("Two.")
    await model.asked()
    await alice.has_steered()

    running = read_status(peer.state_dir)
    await peer.stop()
    stopped = read_status(peer.state_dir)

    assert (running.running, stopped.running, stopped.name) == (True, False, "codex")
    (scope,) = stopped.scopes
    assert (scope.open_requests, scope.turns, scope.tokens) == (1, 2, 110)


@pytest.mark.parametrize("damage", ["not a database", "torn", "newer", "identity"])
async def test_a_damaged_state_folder_takes_no_work_and_says_why(team, damage):
    peer, alice = await team.peer(), await team.person()
    await peer.stop()
    await alice.says("Work.")
    path = StateFolder(peer.state_dir).journal
    match damage:
        case "not a database":
            path.write_text("hello" * 100)
        case "torn":
            with closing(sqlite3.connect(path)) as db:  # A table that a start does not read.
                (page,) = db.execute(
                    "SELECT rootpage FROM sqlite_master WHERE name='sent'"
                ).fetchone()
            with path.open("r+b") as file:
                file.seek((page - 1) * 4096)
                file.write(b"\xff" * 4096)
        case "newer":
            with closing(sqlite3.connect(path)) as db:
                db.execute(f"PRAGMA user_version={FORMAT + 1}")
        case "identity":
            path.with_name("identity.json").write_text("{")
    before = path.read_bytes()

    with pytest.raises(SetupError, match="Upgrade" if damage == "newer" else "is damaged"):
        await peer.start()

    assert await peer.unacked() == 1
    assert path.read_bytes() == before


async def test_a_journal_that_may_not_grow_loses_nothing(team, model, monkeypatch):
    def under_a_quota_once(db):
        monkeypatch.setattr(host, "TurnLedger", TurnLedger)
        (pages,) = db.one("PRAGMA page_count")
        db.one(f"PRAGMA max_page_count={pages + 2}")
        return TurnLedger(db)

    peer, alice = await team.peer(start=False), await team.person()
    answer = "A long answer. " * 5000 + "End."
    model.script = answering(answer)
    ask = await alice.says("Work.")

    monkeypatch.setattr(host, "TurnLedger", under_a_quota_once)
    with capture_logs() as logs:
        await peer.start()
        await alice.outcome_of(ask)

    assert "disk.full" in [line["event"] for line in logs]
    assert (await alice.outcome_of(ask)).text == answer
    assert len(model.requests) == 1


def test_a_late_copy_of_talk_that_has_been_crowded_out_stays_out(tmp_path):
    with open_database(tmp_path / "journal") as db:
        background = Background(db)
        for at, number in enumerate([*range(40), *range(40)], start=1):
            background.keep(SCOPE, request(str(number), sent_at=at))
            newest = [str(each) for each in range(min(at, 40))][-30:]
            assert [said.key for said in background.unread(SCOPE)] == newest


async def test_the_ledger_has_a_row_for_each_turn(team, model):
    peer, alice = await team.peer(), await team.person()
    ask = await alice.says("One.")
    (await model.asked()).fails(503)
    (await model.asked()).says("Done.")
    await alice.outcome_of(ask)
    await alice.says("Two.")
    await model.asked()
    await peer.kill_app_server()
    await model.asked()
    await alice.outcome_of(await alice.says("/cancel"))

    with open_database(StateFolder(peer.state_dir).journal, read_only=True) as db:
        query = "SELECT outcome, tokens, charged NOTNULL, senders ->> '$[0].name', model FROM turns"
        rows = db.all(query).fetchall()
    assert [row[:3] for row in rows] == [
        ("failed", 0, True),
        ("completed", 110, False),
        ("cut", 110, True),  # This and the next are estimates, from the request before.
        ("interrupted", pytest.approx(250, abs=100), False),
    ]
    assert {row[3:] for row in rows} == {("alice", model.name)}


async def test_a_backlog_outlasts_the_loss_of_the_journal(any_team, model, monkeypatch):
    monkeypatch.setattr("connector_codex.host.inbound.sources.MAX_UNACKED", 1)
    peer, alice, bob = await any_team.peer(), await any_team.person(), await any_team.person("bob")
    waiting, answered = await alice.says("Take your time."), await bob.says("Be quick.")
    await model.asked("Take your time.")
    (await model.asked("Be quick.")).says("Done.")
    await bob.outcome_of(answered)
    await bob.catches_up()
    await peer.has_settled_all()
    await peer.stop()
    for file in peer.state_dir.glob("journal.sqlite*"):
        file.unlink()
    model.script = answering("Read again.")

    await peer.start()

    outcome = await alice.outcome_of(waiting)
    assert ("Send it again" if any_team.space.authenticated else "Read again") in outcome.text
    await eventually(lambda: not StateFolder(peer.state_dir).backlog.exists())
    assert sum("Be quick." in request.prompt for request in model.requests) == 1
    assert len(bob.about(answered)) == 1


async def test_each_commit_soon_goes_to_the_disk_from_another_thread(team, monkeypatch):
    flushes, fsync = [], os.fsync

    def noting(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").readlink().name == "journal.sqlite-wal":
            flushes.append((threading.current_thread(), os.fstat(descriptor).st_size))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    peer, alice = await team.peer(), await team.person()
    await eventually(lambda: flushes)
    await alice.catches_up()
    written = (peer.state_dir / "journal.sqlite-wal").stat().st_size

    await eventually(lambda: flushes[-1][1] >= written)
    assert threading.main_thread() not in dict(flushes)
