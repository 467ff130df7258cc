"""Stopping a turn before its end. Nobody is told that work has stopped until it has."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial

from connector_codex.app_server import TurnCompleted
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation import queue as q
from connector_codex.host.conversation.moves import Step, enter, move_on
from connector_codex.host.conversation.state import (
    Clearing,
    Conversation,
    Job,
    Jobs,
    Past,
    Preparing,
    Resting,
    Running,
    Stopping,
    Waiting,
    Yielding,
)

ANY = ""
"""Stands for a compaction's turn, which is the next that Codex announces."""


def time_out(state: Conversation, running: Running) -> Step:
    answers, unanswered, late = q.wind_up(running, completed=False)
    state = q.requeue(state, q.with_past(late, Past.UNKNOWN))  # The turn may yet read them.
    limit = timedelta(seconds=round(state.limits.turn_timeout))
    text = f"Stopped at the time limit of {limit} for a turn. It may be partly done."
    return interrupt(state, running.turn, *answers, *q.close(unanswered, "failed", text))


def obey_the_operator(state: Conversation, turn: str) -> Step:
    """Stop that turn and whatever else the operator has typed. Other requests go on."""
    meant = q.split(state.queue, lambda job: job.is_operators)[0]
    match state.phase:
        case Running(sent) as running if running.turn == turn or running.is_operators:
            _, tried, _ = q.wind_up(running, completed=False)
            meant += tuple(job for job in sent if job.is_operators or job in tried)
    close = partial(
        q.abandon, why="The operator stopped this.", if_new="cancelled", if_begun="cancelled"
    )
    return _halt(state, meant.__contains__, close)


def keep_to_the_budget(state: Conversation, excess: on.OverBudget) -> Step:
    def doomed(job: Job) -> bool:
        return job.costs and excess.payer in (None, job.request.asker.sender.payer)

    def close(jobs: Jobs) -> list[do.Effect]:
        """What has been begun is not passed on, or it could use up one budget after another."""
        passed, ours = q.split(jobs, lambda job: not job.batch and excess.hands_back(job.request))
        closings = q.abandon(ours, excess.reason, if_new="refused", if_begun="failed")
        return [*closings, *[do.HandBack(passed)] * bool(passed)]

    match state.phase:
        case Running(sent, overdrawn=False) as running if any(map(doomed, sent)) and (
            running.compacts or running.transcript.current.is_answered
        ):  # Tokens are reported just before a turn ends, and its answer is paid for.
            return replace(state, phase=replace(running, overdrawn=True)), []
    return _halt(state, doomed, close)


def _halt(
    state: Conversation, doomed: Callable[[Job], bool], close: Callable[[Jobs], list[do.Effect]]
) -> Step:
    """Close some requests. If that stops the turn, the others in it go into the next."""
    queued, spared = q.split(state.queue, doomed)
    state = replace(state, queue=spared)
    closings = close(queued)
    match state.phase:
        case Running() as running:
            answers, unanswered, late = q.wind_up(running, completed=False)
            sent, others = q.split(unanswered + late, doomed)
            if sent:
                state = q.requeue(state, q.with_past(others, Past.UNKNOWN))
                closings = [*answers, *close(sent), *closings]
                return interrupt(state, running.turn, *closings)
        case Waiting() | Preparing() | Resting() | Yielding() if queued:
            return move_on(state, *closings)
    return move_on(state, *closings) if state.ticket == 0 else (state, closings)


def interrupt(state: Conversation, turn: str | None, *closings: do.Effect) -> Step:
    early = state.phase.early if isinstance(state.phase, Running) else ()
    over = frozenset(event.turn for event in early if isinstance(event, TurnCompleted))
    stopping = Stopping(closings, turn, state.ticket, over)
    state = enter(state, stopping)
    alarm = do.SetAlarm(state.ticket, state.timing.stop)
    state, effects = stop(state, stopping)
    return state, [alarm, *effects]


def hear_of_the_start(
    state: Conversation, stopping: Stopping, ticket: int, result: on.Result
) -> Step:
    """The turn was to be stopped before Codex had said whether it began, or which it is."""
    match result:
        case on.Accepted(turn) if ticket == stopping.began_with:
            return stop(state, replace(stopping, turn=turn or state.live or ANY))
        case on.Failed() | on.Performed() if ticket == stopping.began_with:
            return clear(state, *stopping.closings)
    return state, []


def stop(state: Conversation, stopping: Stopping) -> Step:
    if stopping.turn in stopping.over or (stopping.turn == ANY and stopping.over):
        return clear(state, *stopping.closings)
    # Codex refuses to interrupt a turn that it has not announced, and then runs it to the end.
    turn = stopping.turn if stopping.turn == state.live else None
    return replace(state, phase=stopping), [do.Interrupt(turn)] if turn else []


def clear(state: Conversation, *closings: do.Effect) -> Step:
    state = enter(state, Clearing(closings))
    return state, [do.Release(), do.EndCommands(state.ticket)]
