"""The state folder: one peer's, versioned, pruned, and never trusted when it fails."""

import sqlite3
import stat
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from connector_codex.errors import SetupError
from connector_codex.host import peer as lifecycle
from connector_codex.host import read_status, serve, upkeep
from connector_codex.host.request import Asker, Request
from connector_codex.host.store import requests as journals
from connector_codex.host.store.database import FORMAT, open_database
from connector_codex.host.store.requests import Journal, Note
from connector_codex.state import StateFolder
from tests.support.peer import answering
from tests.support.waiting import eventually


def request(key, **asker):
    asker = Asker(key=key, id=key, principal="local.ada", name="ada", **asker)
    return Request(scope="dm:local.ada", asker=asker, text=key, sent_at=1)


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


async def test_a_full_disk_stops_the_peer_and_loses_nothing(team, model, monkeypatch):
    def small_journal(db):
        (pages,) = db.execute("PRAGMA page_count").fetchone()
        db.execute(f"PRAGMA max_page_count={pages + 2}")
        return Journal(db)

    peer, alice = await team.peer(start=False), await team.person()
    answer = "A long answer. " * 5000 + "End."
    model.script = answering(answer)
    ask = await alice.says("Work.")

    with monkeypatch.context() as patch:
        patch.setattr(lifecycle, "Journal", small_journal)
        with pytest.raises(SetupError, match=r"disk is full.*Free some space"):
            await serve(peer.settings)
    assert await peer.unacked() == 1
    await peer.start()

    assert (await alice.outcome_of(ask)).text == answer
    assert len(model.requests) == 1


def test_pruning_forgets_only_what_is_old_and_over(tmp_path):
    with open_database(tmp_path / "journal") as db:
        journal = Journal(db)
        for key in ("done", "open"):
            journal.record(request(key))
        for key in ("gone anycast", "held anycast"):
            journal.record(request(key, anycast=True))
        journal.park(["gone anycast"])
        journal.close(["done"], "completed", [])
        journal.add_context("scope", Note("key", "local.ada", "text"), at=time.time())
        journal.update_scope("used", last_active=1)
        journal.update_scope("stranger", heard_at=1)
        much_later = time.time() + 2 * journals.RETENTION

        journal.prune(now=much_later)
        assert journal.find("done"), "the broker may still redeliver it"
        for number in range(journals.KEYS_KEPT):
            journal.record(request(str(number)))
        journal.prune(now=time.time())
        assert journal.find("done")
        journal.prune(now=much_later)

        keys = ("done", "open", "gone anycast", "held anycast")
        assert [key for key in keys if journal.find(key)] == ["open", "held anycast"]
        assert [scope.name for scope in journal.scopes()] == ["used"]
        assert not journal.context("scope")


def test_a_late_copy_of_talk_that_has_been_crowded_out_stays_out(tmp_path):
    with open_database(tmp_path / "journal") as db:
        journal = Journal(db)
        for at, number in enumerate([*range(40), *range(40)]):
            journal.add_context("scope", Note(str(number), "local.ada", "text"), at=at)
            newest = [str(each) for each in range(min(at + 1, 40))][-30:]
            assert [note.key for note in journal.context("scope")] == newest


async def test_a_long_idle_scope_loses_its_scratch_and_keeps_its_thread(team, model, monkeypatch):
    peer, alice = await team.peer(), await team.person()
    ask = await alice.says("Remember the walrus.")
    (await model.asked()).runs("touch $TMPDIR/leftover")
    (await model.asked()).says("I will.")
    await alice.outcome_of(ask)
    (leftover,) = peer.state_dir.rglob("leftover")

    with monkeypatch.context() as patch:
        patch.setattr(upkeep, "SCRATCH_KEPT", 0)
        await peer.restart(timing=replace(peer.settings.timing, tidy=0.05))
        await eventually(lambda: not leftover.exists())

    await alice.says("What was it?")
    assert "walrus" in (await model.asked()).everything


async def test_memory_that_lies_free_between_allocations_goes_back_to_the_system(team):
    peer, process = await team.peer(start=False, tidy=0.05), psutil.Process()
    blocks = [b"x" * size for _ in range(1000) for size in (100_000, 50_000)]
    full = process.memory_info().rss
    del blocks[::2]

    await peer.start()

    await eventually(lambda: process.memory_info().rss < full - 50e6)


def test_a_format_1_journal_opens_whole(tmp_path):
    """The file beside this one is what format 1 looks like on users' disks. Never edit it."""
    path = tmp_path / "journal.sqlite"
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("journal-format-1.sql").read_text())

    with open_database(path) as db:
        journal = Journal(db)
        (job,) = journal.open_jobs()
        assert (job.request.text, job.batch) == ("[DM from ada] Work.", "batch")
        assert journal.next_reply(after=0).reply.closes == ["answered"]
        assert journal.scope("dm:local.ada").thread == "thread"
        assert [note.text for note in journal.context("channel:general")] == ["Talk."]
        assert journal.scope_that_sent("sent", ["local.bot"]) == "dm:local.ada"
        assert journal.cursors() == {"general": 7}
        assert journal.inbox_read_to("uid") == 5
