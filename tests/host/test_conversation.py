"""Orders of events that are hard to bring about on a real broker."""

from dataclasses import replace

from connector_codex.app_server import AgentMessage, TurnStarted, UserMessage
from connector_codex.host.conversation import events as v
from connector_codex.host.conversation.jobs import MAX_TEXT, Job, Past
from connector_codex.host.conversation.state import Conversation
from connector_codex.host.conversation.transitions import step
from connector_codex.host.request import Asker, Command, Request
from connector_codex.settings import Limits, Timing


def request(sent_at, command=None):
    asker = Asker(key=str(sent_at), id=str(sent_at), principal="local.ada", name="ada")
    return Request(scope="scope", asker=asker, text="Work.", command=command, sent_at=sent_at)


def effects_of(event, *, running):
    state = Conversation("test", Limits(), Timing())
    for earlier in (v.Arrived((Job(running),)), v.Granted(), v.Prepared(), TurnStarted("turn")):
        state, _ = step(state, earlier)
    return step(state, event)[1]


def test_a_cancel_that_was_overtaken_spares_the_turn_that_came_after_it():
    cancel = request(sent_at=1, command=Command.CANCEL)

    effects = effects_of(v.Cancelled(cancel), running=request(sent_at=2))

    assert effects == [v.CloseCancelled((), cancel)]


def test_an_uncertain_anycast_does_not_steer_before_codex_has_been_asked_about_it():
    uncertain = Job(request(sent_at=1), batch="before the crash", past=Past.UNKNOWN)

    assert effects_of(v.Arrived((uncertain,)), running=request(sent_at=2)) == []


def test_messages_that_do_not_fit_one_input_go_in_several():
    jobs = tuple(Job(replace(request(n), text="x" * (MAX_TEXT // 3))) for n in range(2, 5))

    steers = effects_of(v.Arrived(jobs), running=request(sent_at=1))

    assert [len(steer.jobs) for steer in steers] == [2, 1]


def test_a_live_cancel_applies_whatever_our_clock_says():
    cancel = replace(request(sent_at=1, command=Command.CANCEL), live=True)

    assert v.Interrupt("turn") in effects_of(v.Cancelled(cancel), running=request(sent_at=2))


def test_a_cancel_finds_work_that_codex_died_being_asked_about():
    uncertain = Job(request(sent_at=1), batch="before the crash", past=Past.UNKNOWN)
    cancel = request(sent_at=2, command=Command.CANCEL)
    state = Conversation("test", Limits(), Timing())

    for event in (v.Arrived((uncertain,)), v.Granted(), v.Cancelled(cancel), v.Died()):
        state, effects = step(state, event)

    assert v.CloseCancelled((uncertain,), cancel) in effects


def test_a_cancel_spares_an_answer_that_was_finished():
    first, second = Job(request(sent_at=1)), Job(request(sent_at=2))
    items = (UserMessage("test-0"), AgentMessage("One.", "answer"), UserMessage("test-1"))
    state = Conversation("test", Limits(), Timing())

    for event in (
        *(
            v.Arrived((first,)),
            v.Granted(),
            v.Prepared(),
            TurnStarted("turn"),
            v.Arrived((second,)),
        ),
        *(v.Produced("turn", item) for item in items),
        *(v.Cancelled(request(sent_at=3, command=Command.CANCEL)), v.CommandsEnded()),
    ):
        state, effects = step(state, event)

    answer, notice, *_ = effects
    assert (answer.text, [job.request for job in answer.jobs]) == ("One.", [first.request])
    assert [job.request for job in notice.jobs] == [second.request]
