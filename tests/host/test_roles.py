"""More than one machine: peers that share a role, and brokers that form a cluster."""

import time
from collections import Counter
from dataclasses import replace

import anyio
import psutil
import pytest

from connector_codex.host.inbound import waiting_anycasts
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.store.database import DAY
from connector_codex.host.store.status import reading
from mesh.tasks import retry_until_done
from tests.mesh.relay import relay_to
from tests.support.cluster import FAILOVER, ReplicatedSpace
from tests.support.peer import answering, gather, hang
from tests.support.waiting import eventually, suspend

pytestmark = pytest.mark.slow


async def test_peers_split_anycasts_evenly_and_none_hoards(any_team, model):
    peers = [await any_team.peer(name, role="coder", max_turns=2) for name in ("one", "two")]
    people = [await any_team.person(f"person{number}") for number in range(12)]
    asks = [await person.anycasts("Work.") for person in people]

    for _ in range(3):
        held = [await model.asked() for _ in range(4)]
        open_now = [sum(scope.open_requests for scope in p.scopes().values()) for p in peers]
        assert open_now == [2, 2]
        for request in held:
            request.says("Done.")

    answers = [await person.outcome_of(ask) for person, ask in zip(people, asks, strict=True)]
    assert [*Counter(answer.sender for answer in answers).values()] == [6, 6]


async def test_one_senders_backlog_is_not_swallowed_by_one_turn(team, model):
    peer = await team.peer(role="coder", max_turns=2)
    alice = await team.person()
    asks = [await alice.anycasts(f"Job {number}.") for number in range(5)]
    await model.asked()
    await alice.has_steered()
    model.script = answering("Done.")

    other = await team.peer("other", role="coder")

    assert [(await alice.outcome_of(ask)).sender for ask in asks[2:]] == [other.principal] * 3
    assert peer.scopes()[f"dm:{alice.principal}"].open_requests == 2


async def test_another_peer_finishes_a_dead_ones_work_which_is_not_answered_again(any_team, model):
    first = await any_team.process("one", role="coder", ack_wait=2)
    alice = await any_team.person()
    ask = await alice.anycasts("Work.")
    await model.asked()
    model.script = answering("Done.")

    await first.kill()
    second = await any_team.peer("two", role="coder")
    assert (await alice.outcome_of(ask)).sender == second.principal
    await first.start()

    await alice.outcome_of(await alice.says("Hello again."))
    assert len(alice.about(ask)) == 1
    assert first.scopes()[f"dm:{alice.principal}"].open_requests == 0
    assert "Work." not in model.requests[-1].prompt.rpartition("📨")[2]


async def test_a_frozen_peer_that_wakes_closes_only_what_is_still_its_own(open_team, model):
    first = await open_team.process("one", role="coder", ack_wait=2)
    alice = await open_team.person()
    ask = await alice.anycasts("Work.")
    request = await model.asked()
    dm = await alice.says("And this.")
    await alice.has_steered()
    model.script = answering("Done.")

    await suspend(frozen := psutil.Process(first.pid))
    second = await open_team.peer("two", role="coder")
    await alice.outcome_of(ask)
    frozen.resume()
    request.says("Late.")

    await alice.outcome_of(dm)
    await alice.catches_up(first)
    assert [heard.sender for heard in alice.about(ask) if heard.outcome] == [second.principal]


async def test_the_rest_of_a_long_answer_stays_unsent_once_it_has_lapsed(team, model):
    first = await team.peer("one", role="coder", ack_wait=2, max_turns=1, start=False)
    alice = await team.person()
    async with relay_to(team.space.broker) as relay:
        await first.start(access=relay.reroute(first.settings.access))
        held, free = relay.choke(b"walrus")
        ask = await alice.anycasts("Work.")
        (await model.asked()).says("walrus " * 160_000)
        await held.wait()
        relay.pause()
        model.script = answering("Done.")
        second = await team.peer("two", role="coder")
        await alice.outcome_of(ask)

        relay.resume()
        free.set()

        await alice.catches_up(first)
    assert [heard.sender for heard in alice.about(ask) if heard.outcome] == [second.principal]


async def test_dms_that_only_the_journal_has_still_keep_anycasts_away(team, model, monkeypatch):
    monkeypatch.setattr("connector_codex.host.inbound.sources.MAX_UNACKED", 1)
    peer, alice = await team.peer(role="coder", max_turns=1), await team.person()
    await alice.says("Work.")
    await model.asked()
    await peer.has_settled_all()
    await peer.stop()
    await alice.anycasts("More.")

    await peer.start()

    await model.asked("may be partly done")
    assert not team.space.daemon.takes


async def unsent_answer(team, model, monkeypatch):
    """A stopped peer, with the answer to an anycast in its outbox."""
    with monkeypatch.context() as patch:
        reached = hang(patch, Outbox, "_publish")
        peer, alice = await team.peer(role="coder"), await team.person()
        ask = await alice.anycasts("Work.")
        (await model.asked()).says("First.")
        await reached.wait()
        await peer.stop()
    return peer, alice, ask


async def test_an_unsent_answer_stays_unsent_if_another_peer_took_over(team, model, monkeypatch):
    first, alice, ask = await unsent_answer(team, model, monkeypatch)
    model.script = answering("Second.")
    await team.peer("two", role="coder")
    await alice.outcome_of(ask)

    await first.start()

    await alice.catches_up(first)
    assert [heard.text for heard in alice.about(ask)] == ["Second."]


async def test_an_unsent_answer_is_sent_if_the_anycast_comes_back(team, model, monkeypatch):
    peer, alice, ask = await unsent_answer(team, model, monkeypatch)

    await peer.start()

    assert (await alice.outcome_of(ask)).text == "First."
    assert len(model.requests) == 1
    await peer.has_settled_all()


async def test_a_cut_anycast_resumes_when_the_broker_gives_it_back(team, model):
    peer, alice = await team.peer(role="coder"), await team.person()
    ask = await alice.anycasts("Work.")
    await model.asked()

    await peer.restart()

    await eventually(lambda: len(model.requests) == 2)
    (await model.asked("may be partly done")).says("Done.")
    assert (await alice.outcome_of(ask)).text == "Done."


async def test_an_anycast_that_lapsed_in_an_outage_gives_up_its_place(team, model):
    peer, alice = await team.peer(role="coder", max_turns=1, ack_wait=1), await team.person()
    ask = await alice.anycasts("Work.")
    request = await model.asked()

    team.space.broker.stop()
    await anyio.sleep(1.5)  # Past the delivery's deadline.
    request.says("Done.")
    await eventually(lambda: not peer.scopes()[f"dm:{alice.principal}"].open_requests)
    team.space.broker.start()

    assert (await alice.outcome_of(ask)).text == "Done."
    assert len(model.requests) == 1


async def test_a_turn_outlives_the_node_that_the_peer_is_connected_to(
    cluster, model, folder, monkeypatch
):
    monkeypatch.setattr("tests.support.peer.PATIENCE", FAILOVER)
    ours, theirs, _ = cluster
    async with ReplicatedSpace(theirs) as space, gather(space, model, folder) as team:
        peer, alice = await team.peer(start=False), await team.person()
        await peer.start(access=replace(peer.settings.access, servers=(ours.url,)))
        ask = await alice.says("Pay the bill.")
        request = await model.asked()

        ours.kill()
        request.says("Paid.")

        assert (await alice.outcome_of(ask)).text == "Paid."
        await alice.outcome_of(await retry_until_done("retrying", lambda: alice.says("/help")))
        assert len(model.requests) == 1


def anycasts_taken_by(peer):
    with reading(peer.state_dir) as db:
        return db.one("SELECT count(*) FROM requests WHERE anycast")[0]


async def test_a_peer_that_is_over_its_budget_leaves_anycasts_to_its_colleagues(
    team, model, monkeypatch
):
    monkeypatch.setattr(waiting_anycasts, "ROSTER_CHECK", 0.1)
    spent = await team.peer("one", role="coder", tokens_per_day=100, start=False)
    alice, began = await team.person(), time.time()
    to_noon = DAY / 2 - began % DAY
    spent.clock = lambda: time.time() + to_noon
    await spent.start()
    await alice.says("Spend it.")
    running = await model.asked()
    await alice.says("/compact")  # So that what follows is queued.
    asks = [await alice.anycasts("Taken already.")]
    await eventually(lambda: spent.scopes()[f"dm:{alice.principal}"].open_requests == 3)
    model.script = answering("Done.")
    running.says("Spent.")
    await alice.hears("This peer has used its 100 tokens")
    asks.append(await alice.anycasts("Sent once the budget had run out."))
    await eventually(lambda: all(map(alice.about, asks)))

    colleague = await team.peer("two", role="coder")

    outcomes = [await alice.outcome_of(ask) for ask in asks]
    assert [(each.sender, each.text) for each in outcomes] == [(colleague.principal, "Done.")] * 2


async def test_anycasts_are_taken_again_when_the_budget_resets(team, model):
    peer = await team.peer(role="coder", tokens_per_day=100, start=False)
    alice, model.script = await team.person(), answering("Done.")
    peer.clock = lambda: now
    now = 20_000 * DAY - 0.1
    await peer.start()
    await alice.outcome_of(await alice.says("Spend it."))
    ask = await alice.anycasts("Tomorrow.")
    for _ in range(5):
        await alice.catches_up()
    await alice.sees(peer, lambda it: it.condition and it.condition.code == "billing")
    await anyio.wait_all_tasks_blocked()  # So that only midnight is left to wake it.
    notice = await alice.hears("Your request waits")
    assert (alice.about(ask), notice.outcome, anycasts_taken_by(peer)) == ([notice], None, 0)

    now += 1

    assert (await alice.outcome_of(ask)).text == "Done."
