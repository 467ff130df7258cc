"""`prune`: old text is gone from every file, and no work is."""

import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest

from connector_codex.cli.config.values import age
from connector_codex.cli.control import call
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.store.database import DAY
from tests.host.test_repair import refusing
from tests.host.test_request_options import uploaded, wishing
from tests.operator.conftest import exchange, files_holding
from tests.support.machine import repository
from tests.support.peer import answering
from tests.support.waiting import eventually


async def works(person, model, text, command, **fields):
    ask = await person.says(text, **fields)
    (await model.asked(text)).runs(command)
    (await model.asked()).says(f"Done: {text}")
    await person.outcome_of(ask)


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
async def test_old_text_is_gone_and_work_stays(team, model, operator, is_running):
    repository(team.workspace, {"app.py": ""})
    peer, ago = await team.peer(start=False), 100 * DAY
    alice, bob, carol = [await team.person(name) for name in ("alice", "bob", "carol")]
    peer.clock = lambda: time.time() - ago
    await peer.start()
    notes = await uploaded(alice, b"An attached narwhal.", kind="file", name="notes.txt")
    attached = wishing(attachments=[notes])
    await works(alice, model, "Mind the narwhal.", "cat $TMPDIR/attached-*", **attached)
    assert "An attached narwhal." in model.requests[-1].tool_output
    await uploaded(alice, b"A narwhal whose message never came.", upload="stray")
    await works(bob, model, "Another narwhal.", "echo mine > work.txt")
    ago = 0
    await works(carol, model, "Mind the puffin.", "true")
    await peer.has_settled_all()
    if not is_running:
        await peer.stop()

    planned = await operator.runs("prune", "--older-than=90d", "--dry-run")
    holders = " ".join(files_holding(peer.state_dir, "narwhal"))
    assert all(place in holders for place in ("journal", "codex/sessions", "codex/state", "tmp/"))
    assert len(peer.files_named("app.py")) == 3
    done = await operator.runs("prune", "--older-than=90d")
    assert done == planned.replace("Would remove", "Removed").replace("Would keep", "Kept")
    assert "Removed the copy of alice" in done
    assert "Kept the copy of bob" in done
    assert "carol" not in done
    assert files_holding(peer.state_dir, "narwhal") == []
    assert len(peer.files_named("app.py")) == 2
    assert sum(scope.tokens for scope in peer.scopes().values()) == 660

    if not is_running:
        await peer.start()
    model.script = answering("Yes.")
    await exchange(carol, "Still there?")
    assert "puffin" in model.requests[-1].everything
    assert (await exchange(alice, "And me?")).text == "Yes."
    assert "narwhal" not in model.requests[-1].everything
    assert "+mine" in (await exchange(bob, "/diff")).text


async def test_the_setting_prunes_abandoned_threads_and_spares_open_work(team, model, monkeypatch):
    peer, alice, bob = await team.peer(), await team.person(), await team.person("bob")
    model.script = answering("Yes.")
    await exchange(alice, "Mind the narwhal.")
    monkeypatch.setattr(ScopeThread, "delete", lambda *_: eventually(lambda: True))
    await exchange(alice, "/new")
    await exchange(bob, "Mind the puffin.")
    model.script = None
    ask = await bob.says("Take your time.")
    await model.asked()
    assert any("sessions" in path for path in files_holding(peer.state_dir, "narwhal"))

    peer.clock = lambda: time.time() + 2 * DAY
    await peer.restart(limits=replace(peer.settings.limits, prune_after=DAY))
    again = await model.asked("Take your time.")
    await eventually(lambda: not files_holding(peer.state_dir, "narwhal"))
    assert "puffin" in again.everything
    again.says("Done.")
    assert (await bob.outcome_of(ask)).text == "Done."


@pytest.mark.parametrize("text", ["3m", "90", "0d", "-1d", "d"])
def test_an_age_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="such as"):
        age(text)


async def test_what_the_provider_quoted_leaves_codexs_log(team, model, monkeypatch):
    # Codex's traces quote the provider, as a warning also can.
    monkeypatch.setattr("connector_codex.runtime.config.codex_log.keep_only_warnings", id)
    peer, alice = await team.peer(), await team.person()
    model.script = refusing((400, {"code": "invalid_prompt", "message": "No narwhal."}), bool)
    await exchange(alice, "Mind the narwhal.")
    await exchange(alice, "And after a revert, the narwhal.")
    await eventually(lambda: "codex/logs_" in str(files_holding(peer.state_dir, "narwhal")))
    await exchange(alice, "/new")
    await peer.has_settled_all()
    await call(peer.state_dir, "/prune", before=time.time() + 1, dry_run=False)
    assert files_holding(peer.state_dir, "narwhal") == []


async def test_new_leaves_no_old_text_with_codex_but_a_large_file_waits_for_a_lull(team, model):
    peer, alice = await team.peer(), await team.person()
    model.script = answering("Yes.")
    await exchange(alice, "Mind the narwhal.")
    await exchange(alice, "/new")
    assert files_holding(peer.state_dir / "codex", "narwhal") == []

    [large] = peer.state_dir.glob("codex/thread_history_*.sqlite")
    with closing(sqlite3.connect(large, isolation_level=None)) as db:
        db.execute("CREATE TABLE ballast AS SELECT zeroblob(21000000)")
        db.execute("DROP TABLE ballast")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    await exchange(alice, "Mind the walrus.")
    await exchange(alice, "/new")
    assert "-wal" not in str(files_holding(peer.state_dir / "codex", "walrus"))
    assert large.stat().st_size > 21_000_000

    await peer.restart(timing=replace(peer.settings.timing, tidy=0.05))
    await eventually(lambda: large.stat().st_size < 21_000_000)
    assert (await exchange(alice, "Still there?")).text == "Yes."
    assert files_holding(peer.state_dir / "codex", "walrus") == []
    assert not [*peer.state_dir.glob("codex/*.unscrubbed")]
