"""The transitions that stop a turn early: for its time limit, a budget or the operator.

Nobody is told that work has stopped until it has. So the closing notices wait in the phase, first
in `Stopping` until Codex ends the turn, and then in `EndingProcesses` until the commands that it
left running are gone. If the turn does not end in time, Codex is restarted.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial

from connector_codex.app_server import TurnCompleted
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation import queue as q
from connector_codex.host.conversation.phase_changes import Transition, enter, go_to_next_job
from connector_codex.host.conversation.state import (
    AwaitingRetry,
    Conversation,
    EndingProcesses,
    Job,
    Jobs,
    LastAttempt,
    Preparing,
    Running,
    Stopping,
    Waiting,
)

ANY = ""
"""The id that stands for a compaction's turn, which is the next that Codex announces."""


def time_out(state: Conversation, running: Running) -> Transition:
    """Stop a turn that has reached its time limit."""
    answers, unanswered, late = q.divide_turn(running, completed=False)
    # The turn may yet read the late steers, so Codex is asked before they are sent again.
    state = q.requeue(state, q.with_past(late, LastAttempt.UNKNOWN))
    limit = timedelta(seconds=round(state.limits.turn_timeout))
    text = f"Stopped at the time limit of {limit} for a turn. It may be partly done."
    return interrupt(state, running.turn, *answers, *q.close(unanswered, "failed", text))


def interrupt_for_operator(state: Conversation, turn: str) -> Transition:
    """Stop that turn and drop whatever else the operator has typed. Other requests go on."""
    meant = q.split(state.queue, lambda job: job.is_private)[0]
    match state.phase:
        case Running(sent) as running if running.turn == turn or running.is_private:
            _, tried, _ = q.divide_turn(running, completed=False)
            meant += tuple(job for job in sent if job.is_private or job in tried)
    close = partial(
        q.abandon, why="The operator stopped this.", if_new="cancelled", if_begun="cancelled"
    )
    return _stop_jobs(state, meant.__contains__, close)


def enforce_budget(state: Conversation, excess: on.OverBudget) -> Transition:
    """Close the jobs that the spent budget would pay for, and stop their turn."""

    def affected(job: Job) -> bool:
        return job.costs and excess.payer in (None, job.request.asker.sender.payer)

    def close(jobs: Jobs) -> list[do.Effect]:
        """Close the jobs. A begun anycast stays, or it could drain one budget after another."""
        passed, ours = q.split(jobs, lambda job: not job.batch and excess.hands_back(job.request))
        closings = q.abandon(ours, excess.reason, if_new="refused", if_begun="failed")
        return [*closings, do.HandBack(passed)] if passed else closings

    match state.phase:
        case Running(sent, overdrawn=False) as running if any(map(affected, sent)) and (
            running.compacts or running.transcript.current.is_answered
        ):  # Tokens are reported just before a turn ends, and its answer is paid for.
            return replace(state, phase=replace(running, overdrawn=True)), []
    return _stop_jobs(state, affected, close)


def _stop_jobs(
    state: Conversation, affected: Callable[[Job], bool], close: Callable[[Jobs], list[do.Effect]]
) -> Transition:
    """Close some requests. If that stops the turn, the others in it go into the next."""
    queued, spared = q.split(state.queue, affected)
    state = replace(state, queue=spared)
    closings = close(queued)
    match state.phase:
        case Running() as running:
            answers, unanswered, late = q.divide_turn(running, completed=False)
            sent, others = q.split(unanswered + late, affected)
            if sent:
                state = q.requeue(state, q.with_past(others, LastAttempt.UNKNOWN))
                closings = [*answers, *close(sent), *closings]
                return interrupt(state, running.turn, *closings)
        case Waiting() | Preparing() | AwaitingRetry() if queued:
            return go_to_next_job(state, *closings)
    return go_to_next_job(state, *closings) if state.ticket == 0 else (state, closings)


def interrupt(state: Conversation, turn: str | None, *closings: do.Effect) -> Transition:
    """Enter `Stopping`, with the effects to carry out once the turn has stopped."""
    early = state.phase.early if isinstance(state.phase, Running) else ()
    over = frozenset(event.turn for event in early if isinstance(event, TurnCompleted))
    stopping = Stopping(closings, turn, state.ticket, over)
    state = enter(state, stopping)
    alarm = do.SetAlarm(state.ticket, state.timing.stop)
    state, effects = stop(state, stopping)
    return state, [alarm, *effects]


def handle_late_start(
    state: Conversation, stopping: Stopping, ticket: int, result: on.Result
) -> Transition:
    """Take in Codex's reply to the start of a turn that is already being stopped."""
    match result:
        case on.InputAccepted(turn) if ticket == stopping.began_with:
            return stop(state, replace(stopping, turn=turn or state.live or ANY))
        case on.Failed() | on.CommandDone() if ticket == stopping.began_with:
            return end_processes(state, *stopping.closings)
    return state, []


def stop(state: Conversation, stopping: Stopping) -> Transition:
    if stopping.turn in stopping.over or (stopping.turn == ANY and stopping.over):
        return end_processes(state, *stopping.closings)
    # Codex refuses to interrupt a turn that it has not announced, and then runs it to the end.
    turn = stopping.turn if stopping.turn == state.live else None
    return replace(state, phase=stopping), [do.Interrupt(turn)] if turn else []


def end_processes(state: Conversation, *closings: do.Effect) -> Transition:
    applies_work = state.applies_work and q.has_an_answer(closings)
    state = enter(state, EndingProcesses(closings, applies_work))
    return state, [do.ReleaseSlot(), do.EndProcesses(state.ticket, applies_work)]
