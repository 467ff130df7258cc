"""Clean-up: it forgets only what is over, happens whatever the restarts, and holds nothing up."""

import math
import time

import anyio
import psutil
from anyio.lowlevel import checkpoint

from connector_codex.host import cleanup
from connector_codex.host.cleanup import SCRATCH_KEPT
from connector_codex.host.inbound.sources import AnycastSource
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.store.background import Background, SentMessages
from connector_codex.host.store.database import HOUR, RETENTION, open_database
from connector_codex.host.store.pruning import KEYS_KEPT, PAGE, JournalPruner
from connector_codex.host.store.requests import Outcomes, ParkedAnycasts, Requests
from connector_codex.host.store.scopes import LoopCount, LoopCounts, SavedThread, Threads
from connector_codex.state import StateFolder
from connector_codex.system import memory
from tests.host.records import SCOPE, request
from tests.support.peer import hang, is_dead
from tests.support.waiting import eventually


def last_round(peer):
    with open_database(StateFolder(peer.state_dir).journal, read_only=True) as db:
        return db.one("SELECT at FROM upkeep")[0]


async def test_pruning_forgets_only_what_is_old_and_over(tmp_path):
    with open_database(tmp_path / "journal") as db:
        prune, much_later = JournalPruner(db).prune, time.time() + 2 * RETENTION
        requests, outcomes = Requests(db), Outcomes(db)
        for key in ("done", "open", "gone anycast", "held anycast"):
            requests.record(request(key, role="coder" if "anycast" in key else None))
        ParkedAnycasts(db).park(["gone anycast"])
        outcomes.close(["done"], "completed", [])
        Background(db).keep(SCOPE, request("talk", sent_at=time.time()))
        LoopCounts(db).save(SCOPE, LoopCount(1, heard_at=time.time()))

        await prune(as_of=much_later)
        assert requests.find("done"), "the broker may still redeliver it"
        outcomes.close(map(str, range(KEYS_KEPT)), "completed", [])
        await prune(as_of=time.time())
        assert requests.find("done")
        await prune(as_of=much_later)

        keys = ("done", "open", "gone anycast", "held anycast")
        assert [key for key in keys if requests.find(key)] == ["open", "held anycast"]
        assert (Background(db).unread(SCOPE), LoopCounts(db).of(SCOPE)) == ([], LoopCount())


async def test_a_large_journal_is_pruned_between_other_work(tmp_path):
    with open_database(tmp_path / "journal") as db:
        with db.transaction():
            for number in range(10 * PAGE + 1):
                SentMessages(db).record(str(number), SCOPE, "bob")
        seen = set()
        with anyio.fail_after(30):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lambda: JournalPruner(db).prune(as_of=time.time() + 2 * RETENTION))
                while 0 not in seen:
                    seen.add(db.one("SELECT count(*) FROM sent")[0])
                    await checkpoint()
    assert len(seen) > 10


async def test_a_scope_with_an_open_request_is_not_idle(tmp_path):
    with open_database(tmp_path / "journal") as db:
        Threads(db).save(SCOPE, SavedThread(last_active=1))
        assert [scope async for scope in JournalPruner(db).idle_scopes(since=2)] == [SCOPE]
        Requests(db).record(request("back again"))
        assert [scope async for scope in JournalPruner(db).idle_scopes(since=2)] == []


async def test_a_peer_that_never_runs_for_an_hour_still_drops_idle_scratch(team, model):
    peer, alice = await team.peer(), await team.person()
    ask = await alice.says("Remember the walrus.")
    (await model.asked()).runs("touch $TMPDIR/leftover")
    (await model.asked()).says("I will.")
    await alice.outcome_of(ask)
    (leftover,) = peer.state_dir.rglob("leftover")
    (half_deleted := leftover.parent.with_name("bob~gone1")).mkdir()

    peer.clock = lambda: time.time() + SCRATCH_KEPT + HOUR
    await peer.restart()
    await eventually(lambda: last_round(peer) > time.time())
    assert leftover.exists(), "a message may be waiting for it after so long a stop"
    assert not half_deleted.exists()

    peer.clock = lambda: time.time() + SCRATCH_KEPT + 2 * HOUR
    await peer.restart()
    await eventually(lambda: not any(leftover.parents[1].iterdir()))

    await alice.says("What was it?")
    assert "walrus" in (await model.asked()).everything


async def test_an_answer_to_a_lost_anycast_is_forgotten_without_a_restart(team, model, monkeypatch):
    def unsent():
        with open_database(StateFolder(peer.state_dir).journal, read_only=True) as db:
            return [*Outcomes(db).unsent()]

    peer, alice, later = await team.peer(role="coder", tidy=0.05), await team.person(), 0
    with monkeypatch.context() as patched:
        reached = hang(patched, Outbox, "_publish")
        ask = await alice.anycasts("Work.")
        (await model.asked()).says("Done.")
        await reached.wait()
        await peer.stop()
    hang(monkeypatch, AnycastSource, "run")  # As if a colleague had taken it.
    peer.clock = lambda: time.time() + later
    await peer.start()
    await alice.catches_up()
    assert unsent()

    later = RETENTION + HOUR

    await eventually(lambda: not unsent())
    assert alice.about(ask) == []


async def test_a_sender_is_told_when_idleness_ends_their_server(team, model):
    peer, alice = await team.peer(unload=0.2), await team.person()
    await alice.says("Start a server.")
    (await model.asked()).runs("setsid sleep 977 >/dev/null 2>&1 & sleep 0.2")
    request = await model.asked()
    await eventually(lambda: peer.runs("sleep 977"))
    request.says("It runs.")

    notice = await alice.hears("left running was stopped")

    assert (notice.outcome, peer.runs("sleep 977")) == (None, False)


async def test_a_codex_that_has_grown_is_replaced_once_nothing_runs(team, model, monkeypatch):
    async def a_whole_round():
        for _ in range(2):
            last = last_round(peer)
            await eventually(lambda last=last: last_round(peer) > last)

    peer, alice = await team.peer(tidy=0.05), await team.person()
    grown, ask = peer.app_server(), await alice.says("Start a walrus.")
    request = await model.asked()
    monkeypatch.setattr(cleanup, "MAX_CODEX_MEMORY", 0)
    await a_whole_round()
    request.runs("setsid sleep 978 >/dev/null 2>&1 & sleep 0.2")
    (await model.asked()).says("It runs.")
    await alice.outcome_of(ask)
    await a_whole_round()
    assert peer.runs("sleep 978")

    await alice.outcome_of(await alice.says("/cancel"))
    await eventually(lambda: is_dead(grown))
    monkeypatch.setattr(cleanup, "MAX_CODEX_MEMORY", math.inf)
    await alice.says("What was it?")
    assert "walrus" in (await model.asked("What was it?")).everything


async def test_the_holes_in_the_heap_are_given_back(team, monkeypatch):
    monkeypatch.setattr(memory, "INTERVAL", 0.01)
    await team.peer()
    blocks = [bytearray(b"x") * 100_000 for _ in range(1000)]
    held = psutil.Process().memory_info().rss
    blocks = blocks[9::10]

    await eventually(lambda: psutil.Process().memory_info().rss < held - 50_000_000)
