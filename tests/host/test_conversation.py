"""Orders of events that are hard to bring about on a real broker."""

from dataclasses import replace

from connector_codex.app_server import TurnStarted
from connector_codex.host import vocabulary as v
from connector_codex.host.conversation import step
from connector_codex.host.jobs import MAX_TEXT, Job, Past
from connector_codex.host.phases import Conversation
from connector_codex.host.requests import Asker, Command, Request
from connector_codex.settings import Limits, Timing


def request(stored_at, command=None):
    asker = Asker(key=str(stored_at), id=str(stored_at), principal="local.ada", name="ada")
    return Request(scope="scope", asker=asker, text="Work.", command=command, stored_at=stored_at)


def effects_of(event, *, running):
    state = Conversation("test", Limits(), Timing())
    for earlier in (v.Arrived((Job(running),)), v.Granted(), TurnStarted("turn")):
        state, _ = step(state, earlier)
    return step(state, event)[1]


def test_a_cancel_that_was_overtaken_spares_the_turn_that_came_after_it():
    cancel = request(stored_at=1, command=Command.CANCEL)

    effects = effects_of(v.Cancelled(cancel), running=request(stored_at=2))

    assert effects == [v.CloseCancelled((), cancel)]


def test_an_uncertain_anycast_does_not_steer_before_codex_has_been_asked_about_it():
    uncertain = Job(request(stored_at=1), batch="before the crash", past=Past.UNKNOWN)

    assert effects_of(v.Arrived((uncertain,)), running=request(stored_at=2)) == []


def test_messages_that_do_not_fit_one_input_go_in_several():
    jobs = tuple(Job(replace(request(n), text="x" * (MAX_TEXT // 3))) for n in range(2, 5))

    steers = effects_of(v.Arrived(jobs), running=request(stored_at=1))

    assert [len(steer.jobs) for steer in steers] == [2, 1]
