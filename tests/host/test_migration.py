"""Journals of format 1 open whole. The samples are what users have on disk: never edit them.

`journal-format-1-killed.sql` is what the first release left when it was killed in mid-turn.
"""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from uuid import UUID

import pytest

import mesh
from connector_codex.host.conversation.state import LastAttempt
from connector_codex.host.outbound.replies import ReplyComposer
from connector_codex.host.request import ByConsole, IdSigner, ScopeId
from connector_codex.host.scopes.prompt import entry
from connector_codex.host.store.background import Background, SentMessages
from connector_codex.host.store.database import open_database
from connector_codex.host.store.positions import Cursor, ReadPositions
from connector_codex.host.store.requests import Outcomes, Requests
from connector_codex.host.store.scopes import Threads
from connector_codex.host.store.status import read_status
from connector_codex.state import StateFolder
from tests.support.peer import ROOT
from tests.support.waiting import eventually

DIE_AT = """
import os, sys
from itertools import count
from dataclasses import replace
from pathlib import Path
from connector_codex.host.store import database, migrations

def migrate(db, version, migrate=migrations.bring_up_to_date, statements=count()):
    last = int(sys.argv[2])
    db.set_trace_callback(lambda _: next(statements) == last and os.kill(os.getpid(), 9))
    migrate(db, version)

migrations.bring_up_to_date = migrate
with database.open_database(Path(sys.argv[1])):
    pass
"""


def restore(sample, folder):
    folder.mkdir(parents=True, exist_ok=True)
    path = StateFolder(folder).journal
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name(f"{sample}.sql").read_text())
        db.execute("PRAGMA journal_mode=WAL")
    return path


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return [*db.iterdump()]


def test_every_table_comes_through(tmp_path):
    with open_database(restore("journal-format-1", tmp_path)) as db:
        ada, requests = ScopeId("dm", "local.ada"), Requests(db)
        (job,) = requests.open_jobs()
        assert entry(requests.whole(job.request.key)) == "[DM from ada] Work."
        assert (job.batch, job.past, job.thread) == ("batch", LastAttempt.UNKNOWN, "thread")
        assert next(Outcomes(db).unsent()).reply.closes == ["answered"]
        assert requests.find("answered").outcome == "completed"
        assert Threads(db).of(ada).id == "thread"
        assert [*map(entry, Background(db).unread(ScopeId("channel", "general")))] == ["Talk."]
        assert SentMessages(db).scope_of("sent", ["local.bot"]) == ada
        assert ReadPositions(db).cursors() == {"general": Cursor(7, None)}
        assert ReadPositions(db).inbox_read_to("uid") == 5


async def test_an_unsent_reply_keeps_the_id_that_the_first_release_gave_it(space, tmp_path):
    with open_database(restore("journal-format-1", tmp_path)) as db:
        reply = next(Outcomes(db).unsent()).reply
    async with mesh.connect(*await space.admit("codex")) as client:
        message = ReplyComposer(client, IdSigner("secret")).part(reply, 0)
    assert UUID(message.id) == UUID("258b9403-06b1-478f-b4e1-a486b0fff1a5")


def test_status_reads_an_old_journal_without_changing_it(tmp_path):
    path = restore("journal-format-1-killed", tmp_path)
    before = dump(path)

    scopes = read_status(tmp_path).scopes

    assert sorted((s.open_requests, s.turns, s.tokens) for s in scopes) == [
        (0, 1, 110),
        (1, 3, 440),
    ]
    assert dump(path) == before


@pytest.mark.parametrize("statements", [3, 25, 45])
def test_a_kill_during_the_migration_loses_nothing(tmp_path, statements):
    whole, cut = (restore("journal-format-1-killed", tmp_path / name) for name in ("whole", "cut"))
    before = dump(cut)
    argv = [sys.executable, "-c", DIE_AT, cut, str(statements)]

    killed = subprocess.run(argv, env={"PYTHONPATH": str(ROOT)}, start_new_session=True)

    assert (killed.returncode, dump(cut)) == (-signal.SIGKILL, before)
    with open_database(whole), open_database(cut):
        assert dump(cut) == dump(whole) != before


async def test_a_peer_finishes_what_the_first_release_left(open_team, model):
    peer = await open_team.peer(start=False)
    restore("journal-format-1-killed", peer.state_dir)
    watcher = await open_team.space.admin()
    replies = await watcher.subscribe("cotal.main.inst.>")
    codex = replace(peer.settings.codex, workspace_given=True)

    await peer.start(codex=codex)

    request = await model.asked("Go on.")
    assert "[DM from alice] Go on." in request.prompt
    request.says("Gone on.")
    texts = [json.loads((await replies.next_msg(30)).data)["parts"][0]["text"] for _ in range(3)]
    assert (texts[0], "history" in texts[1], texts[2]) == ("Unsent.", True, "Gone on.")


def test_format_2_keeps_a_half_sent_reply_and_the_operators_request(tmp_path):
    with open_database(restore("journal-format-2", tmp_path)) as db:
        (queued,), typed = Outcomes(db).unsent(), Requests(db).whole("typed")
        Outcomes(db).finish(queued.place, [])  # This needs the table of files.

    assert (queued.reply.text, queued.sent) == ("Hello, wörld.", 7)
    assert queued.reply.askers[0].route.id == "odd \ud800"
    assert (typed.text, typed.asker.route) == ("Mind the tests.", ByConsole())


async def test_format_2s_requests_resume_and_one_that_does_not_parse_is_refused(open_team, model):
    def outcomes():
        with open_database(journal, read_only=True) as db:
            found = {key: Requests(db).find(key) for key in ("typed", "commit", "diff")}
        return all(each.done for each in found.values()) and [e.outcome for e in found.values()]

    peer = await open_team.peer(start=False)
    journal = restore("journal-format-2", peer.state_dir)
    await peer.start()
    (await model.asked("operator, at its terminal] Mind the tests.")).says("I will.")

    assert await eventually(outcomes) == ["completed", "refused", "completed"]
