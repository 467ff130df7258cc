"""Each race as a case: orders of events that are hard to bring about on a real broker."""

from dataclasses import replace

import pytest

from connector_codex import commands
from connector_codex.app_server import (
    AgentMessage,
    TurnCompleted,
    TurnError,
    TurnStarted,
    UserMessage,
)
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.state import Conversation, Idle, Job, LastAttempt, Unloaded
from connector_codex.host.conversation.transitions import step
from connector_codex.host.request import MAX_TEXT
from connector_codex.settings import Limits, Timing
from tests.host.records import request


def job(key, **fields):
    return Job(request(key, **fields))


def cancel(sent_at):
    return on.Cancelled(request("cancel", sent_at=sent_at, command=commands.Cancel))


class Scene:
    def __init__(self, *events):
        self.state = Conversation("test", Limits(), Timing())
        self(*events)

    def __call__(self, *events):
        """Step through the events, and return their effects. A bare result is a fresh one."""
        self.effects = []
        for event in events:
            if isinstance(event, Job):
                event = on.Arrived((event,))
            elif isinstance(event, on.Result):
                event = on.EffectEnded(self.state.ticket, event)
            self.state, effects = step(self.state, event)
            self.effects += effects
        return self

    def all(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def closed(self):
        closings = self.all(do.SendAnswer | do.Close | do.CloseSilently | do.CloseCancelled)
        return {j.request.key: getattr(e, "text", type(e)) for e in closings for j in e.jobs}


ASKED = (on.SlotGranted(), on.Prepared("thread"))
BEGUN = (*ASKED, on.InputAccepted("ours"), TurnStarted("ours"))


def exchange(turn, batch, answer):
    return on.ItemProduced(turn, UserMessage(batch)), on.ItemProduced(
        turn, AgentMessage(answer, "answer")
    )


def ends(turn, status="completed", error=None):
    return TurnCompleted(turn, status, error)


def test_a_cancel_that_was_overtaken_spares_the_turn_that_came_after_it():
    scene = Scene(job("later", sent_at=2), *BEGUN)(cancel(1))

    assert not scene.all(do.Interrupt)
    assert scene.all(do.CloseCancelled)[0].jobs == ()


def test_a_request_that_its_cancel_has_overtaken_never_runs():
    scene = Scene(cancel(2), on.TeardownDone())(job("earlier", sent_at=1), job("later", sent_at=3))

    assert scene.closed() == {"earlier": do.CloseCancelled}
    assert [each.request.key for each in scene.state.queue] == ["later"]


@pytest.mark.parametrize(("asked", "cancelled"), [(2, None), (None, 1), (None, None)])
def test_without_two_dates_a_cancel_is_for_what_was_heard_before_it(asked, cancelled):
    assert Scene(job("work", sent_at=asked), *BEGUN)(cancel(cancelled)).all(do.Interrupt)


def test_a_cancel_that_we_heard_live_holds_for_latecomers_once_the_broker_has_dated_it():
    scene = Scene(cancel(None), on.TeardownDone())

    assert scene(on.CancelTimeLearned(5), job("early", sent_at=4)).closed() == {
        "early": do.CloseCancelled
    }


def test_an_uncertain_anycast_does_not_steer_before_codex_has_been_asked_about_it():
    uncertain = replace(job("old"), batch="before the crash", past=LastAttempt.UNKNOWN)

    assert Scene(job("new"), *BEGUN)(uncertain).effects == []


def test_messages_that_do_not_fit_one_input_go_in_several():
    jobs = tuple(job(key, size=MAX_TEXT // 3) for key in "abc")

    steers = Scene(job("first"), *BEGUN)(on.Arrived(jobs)).all(do.Steer)

    assert [len(steer.jobs) for steer in steers] == [2, 1]


def test_a_cancel_finds_work_that_codex_died_being_asked_about():
    uncertain = replace(job("old"), batch="before the crash", past=LastAttempt.UNKNOWN)

    assert Scene(uncertain, on.SlotGranted(), cancel(2), on.CodexDied()).closed().keys() == {"old"}


def test_a_cancel_spares_an_answer_that_was_finished():
    scene = Scene(job("first"), *BEGUN, job("second"), *exchange("ours", "test-0", "One."))

    scene(
        on.ItemProduced("ours", UserMessage("test-1")), cancel(3), ends("ours"), on.TeardownDone()
    )

    assert scene.closed() == {"first": "One.", "second": do.CloseCancelled}


@pytest.mark.parametrize("event", [cancel(3), on.CodexDied()], ids=["cancel", "death"])
def test_an_answer_does_not_wait_for_a_look_at_the_files_that_is_cut_short(event):
    scene = Scene(job("work"), *BEGUN, *exchange("ours", "test-0", "Done."), ends("ours"))

    assert scene(event).closed() == {"work": "Done."}


def test_a_cancel_before_codex_has_named_the_turn_interrupts_it_once_it_has():
    scene = Scene(job("work"), *ASKED)
    accepted = on.EffectEnded(scene.state.ticket, on.InputAccepted("ours"))

    assert not scene(cancel(2), accepted).all(do.Interrupt)
    assert scene(TurnStarted("ours")).all(do.Interrupt) == [do.Interrupt("ours")]


@pytest.mark.parametrize("result", [on.SlotGranted(), on.Alarm(), on.Prepared("thread")])
def test_what_was_meant_for_an_earlier_wait_changes_nothing(result):
    scene = Scene(job("first"))
    stale = on.EffectEnded(scene.state.ticket, result)
    scene(cancel(1), on.TeardownDone(), job("second", sent_at=2))

    assert scene(stale).effects == []


def test_a_turns_time_limit_that_passes_as_it_is_cancelled_does_not_restart_codex():
    scene = Scene(job("work"), *BEGUN)
    alarm = on.EffectEnded(scene.state.ticket, on.Alarm())

    assert not scene(cancel(2), alarm).all(do.RestartCodex)


def test_a_message_that_comes_as_its_scope_unloads_keeps_it_loaded():
    scene = Scene(on.StatusAsked(request("status")), on.UnloadWanted())
    unloaded = on.EffectEnded(scene.state.ticket, on.TeardownDone())

    assert scene(job("work"), unloaded).all(do.AcquireSlot)
    assert scene.state.phase != Unloaded()


def test_a_turn_that_we_did_not_start_ends_codex_and_takes_no_input():
    scene = Scene(TurnStarted("unknown"))
    assert scene.all(do.RestartCodex)

    assert not scene(job("work"), on.SlotGranted()).all(do.Prepare | do.StartTurn | do.Steer)
    assert scene(on.CodexDied(), *ASKED).all(do.StartTurn)
    assert not scene.closed()


def test_a_turn_that_slips_in_before_ours_is_not_taken_for_ours():
    scene = Scene(job("work"), *ASKED)

    scene(TurnStarted("theirs"), *exchange("theirs", "other", "Theirs."), ends("theirs"))
    scene(TurnStarted("ours"), *exchange("ours", "test-0", "Ours."), ends("ours"))

    assert scene(on.InputAccepted("ours"), on.ChangesCollected()).closed() == {"work": "Ours."}


def test_an_input_that_lands_in_anothers_turn_gets_its_own_answer_from_it():
    scene = Scene(
        job("work"), *ASKED, TurnStarted("theirs"), *exchange("theirs", "other", "Theirs.")
    )

    scene(on.InputAccepted("theirs"), *exchange("theirs", "test-0", "Ours."), ends("theirs"))

    assert scene(on.ChangesCollected()).closed() == {"work": "Ours."}


def test_the_answer_to_anothers_steer_of_our_turn_does_not_replace_ours():
    scene = Scene(job("work"), *BEGUN, *exchange("ours", "test-0", "Ours."))

    scene(*exchange("ours", "other", "Theirs."), ends("ours"), on.ChangesCollected())

    assert scene.closed() == {"work": "Ours."}


def test_a_thread_is_not_unloaded_under_anothers_turn():
    scene = Scene(TurnStarted("theirs"), on.UnloadWanted())

    assert not scene.all(do.Unload)
    assert scene(ends("theirs"), on.Alarm()).all(do.Unload)


def test_silence_answers_an_agent_and_not_a_person():
    scene = Scene(on.Arrived((job("ada"), job("bot", who="bot"))), *BEGUN)

    scene(*exchange("ours", "test-0", "NO_REPLY"), ends("ours"), on.ChangesCollected())

    assert scene.closed() == {
        "ada": "Codex has nothing to add.",
        "bot": do.CloseSilently,
    }
    assert scene.state.phase == Idle()


@pytest.mark.parametrize(
    ("thread", "past"), [("thread", LastAttempt.HELD), ("another", LastAttempt.DROPPED)]
)
def test_a_held_request_is_repeated_in_full_only_to_another_thread(thread, past):
    refusal = ends("ours", "failed", TurnError("Who are you?", "unauthorized", 401))
    scene = Scene(job("work"), *BEGUN, on.ItemProduced("ours", UserMessage("test-0")), refusal)

    scene(on.ChangesCollected(), on.Alarm(), on.SlotGranted(), on.Prepared(thread))

    assert [each.past for each in scene.all(do.StartTurn)[0].jobs] == [past]


def test_failures_and_deaths_are_journalled_so_that_a_restart_does_not_reset_them():
    scene = Scene(job("work"), *BEGUN, ends("ours", "failed"), on.ChangesCollected())
    assert scene.all(do.SaveAttempts)[-1].jobs[0].failures == 1

    assert scene(on.Alarm(), *BEGUN, on.CodexDied()).all(do.SaveAttempts)[-1].jobs[0].deaths == 1


def answered_in_a_shared_folder(*events):
    scene = Scene()
    scene.state = replace(scene.state, applies_work=True)
    return scene(job("work"), *BEGUN, *exchange("ours", "test-0", "Ours."), *events)


def test_neither_a_cancel_nor_a_death_sends_an_answer_ahead_of_its_edits():
    scene = answered_in_a_shared_folder(ends("ours"), job("before", sent_at=None))

    assert not scene(cancel(5), on.CodexDied(), job("after", sent_at=None)).effects
    assert scene(on.ChangesCollected(not_applied="Held.")).closed() == {
        "work": "Ours.\n\n[peer] Held."
    }
    assert scene(on.TeardownDone()).closed() == {"before": do.CloseCancelled}
    assert [each.request.key for each in scene.state.queue] == ["after"]


@pytest.mark.parametrize("ending", [ends("ours", "interrupted"), on.CodexDied()])
def test_an_answer_from_a_turn_that_was_then_cancelled_waits_for_its_edits(ending):
    read = on.ItemProduced("ours", UserMessage("test-1"))
    scene = answered_in_a_shared_folder(job("more"), read, cancel(5), ending)

    assert [each.applies_work for each in scene.all(do.EndProcesses)] == [True]
    assert not scene.closed()
    assert not scene(on.CodexDied()).closed()
    assert scene(on.TeardownDone(not_applied="Held.")).closed()["work"].endswith("Held.")


@pytest.mark.parametrize("words", ["Committed!", "NO_REPLY"])
def test_a_commit_that_went_to_the_model_never_ends_as_completed(words):
    commit = job("commit", who="bot", command=commands.CommitWork)
    scene = Scene(commit, on.SlotGranted(), on.CommandNeedsModel("Mend it.", "Not committed."))
    assert [each.text for each in scene.all(do.Tell)] == ["Not committed."]

    scene(*BEGUN, *exchange("ours", "test-0", words), ends("ours"), on.ChangesCollected())
    assert [each.outcome for each in scene.all(do.SendAnswer | do.Close)] == ["refused"]
