"""Whose requests a budget or an interrupt closes, in each phase."""

from dataclasses import replace

import pytest

from connector_codex import commands
from connector_codex.app_server import AgentMessage, TurnCompleted, UserMessage
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.state import Idle, Stopping
from connector_codex.host.request import OPERATOR, Author, ByConsole
from tests.host.test_conversation import ASKED, BEGUN, Scene, job

ADA_IS_OVER = on.OverBudget("local.ada", "Spent.")
STOPPED = (TurnCompleted("ours", "interrupted", None), on.TeardownDone())
PARTLY = " The work may be partly done."


def typed(key):
    plain = job(key)
    asker = plain.request.asker.but(
        sender=Author(principal=OPERATOR, name="the operator"), route=ByConsole()
    )
    return replace(plain, request=plain.request.but(asker=asker))


def queued(scene):
    return [each.request.key for each in scene.state.queue]


def test_a_budget_takes_one_senders_work_out_of_a_shared_turn():
    scene = Scene(job("hers"), *BEGUN, job("his", who="bob"), job("diff", command=commands.Diff))
    assert scene(job("more"), ADA_IS_OVER).closed() == {}, "nobody is told until it has stopped"
    assert scene(*STOPPED).closed() == {"hers": f"Spent.{PARTLY}", "more": "Spent."}
    assert queued(scene) == ["his", "diff"]


@pytest.mark.parametrize("so_far", [(), ASKED[:1]], ids=["waiting", "preparing"])
def test_a_budget_refuses_what_has_not_begun(so_far):
    scene = Scene(job("hers"), *so_far)(ADA_IS_OVER)
    assert (scene.closed(), scene.state.phase) == ({"hers": "Spent."}, Idle())


def test_an_answer_that_crosses_a_budget_is_let_finish_only_once():
    answer = on.ItemProduced("ours", AgentMessage("Done.", "answer"))
    scene = Scene(job("hers"), *BEGUN, on.ItemProduced("ours", UserMessage("test-0")), answer)
    assert not scene(ADA_IS_OVER).effects
    assert scene(ADA_IS_OVER).all(do.Interrupt)


def test_an_interrupt_is_final_for_its_turn_and_spares_what_that_had_not_read():
    scene = Scene(job("tried"), *BEGUN, job("unread"), typed("steer"))
    assert not scene(on.Interrupted("an earlier one")).effects
    assert isinstance(scene(on.Interrupted("ours")).state.phase, Stopping)
    assert scene(*STOPPED).closed().keys() == {"tried", "steer"}
    assert queued(scene) == ["unread"]


def test_only_the_operator_steers_the_operators_turn():
    scene = Scene(typed("own"), job("sender"), *BEGUN)
    (steer,) = scene(typed("more")).all(do.Steer)
    assert ([each.request.key for each in steer.jobs], queued(scene)) == (["more"], ["sender"])


def test_an_owners_actors_share_a_budget_unless_the_owner_is_everyone():
    owner = f"u_{'a' * 26}"
    payers = [Author(principal=each, name="").payer for each in (f"{owner}.cli", "local.ada")]
    assert payers == [owner, "local.ada"]
