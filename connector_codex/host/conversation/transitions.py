"""One scope's conversation as a pure function: `step(state, event) -> (state, effects)`.

Every open request of the scope is in exactly one place: the queue, the phase, or a closing that
waits for the turn to stop. It leaves only through an effect that closes it or hands it back.

    Idle ─▶ Waiting ─▶ Preparing ─▶ Running ─▶ Finishing ─▶ Idle, Waiting or Resting
      │        ├─▶ Performing          └─ cancel, timeout ─▶ Stopping ─▶ Clearing ─▶ Idle or Waiting
      │        ├─▶ Recalling, after a crash
      │        └─▶ Yielding, while a turn that we did not start runs
      └─▶ Unloading ─▶ Unloaded

Messages at the front of the queue go into the running turn. A queued command holds back what is
behind it, which is how commands keep their order. Any event can come in any phase: a result bears
its ticket and Codex's events name their turn, so a late one shows.
"""

from dataclasses import replace
from datetime import timedelta
from itertools import takewhile

from connector_codex.app_server import PromptBlocked, TurnCompleted, TurnStarted
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation import queue as q
from connector_codex.host.conversation.faults import Fault, Severity, classify
from connector_codex.host.conversation.state import (
    Clearing,
    Conversation,
    Finishing,
    Idle,
    Job,
    Jobs,
    Past,
    Performing,
    Phase,
    Preparing,
    Recalling,
    Resting,
    Running,
    Stopping,
    Unloaded,
    Unloading,
    Waiting,
    Yielding,
)
from connector_codex.host.request import Request
from connector_codex.protocol import Command

MAX_DEATHS = 5

_ANY = ""
"""Stands for a compaction's turn, which is the next that Codex announces."""

Step = tuple[Conversation, list[do.Effect]]


def step(state: Conversation, event: on.Event) -> Step:
    match event:
        case on.Arrived(jobs):
            return _arrive(state, jobs)
        case on.Cancelled(by):
            return _cancel(state, by)
        case on.CancelDated(at) if at > state.cancelled_at:
            return _awake(replace(state, cancelled_at=at), do.NoteCancel(at))
        case on.StatusAsked(request):
            return _awake(state, do.ShowStatus(request, _doing(state.phase), len(state.queue)))
        case on.Answered(state.ticket, result):
            return _resolve(state, result)
        case on.Answered(ticket, result) if isinstance(state.phase, Stopping):
            return _hear_of_the_start(state, state.phase, ticket, result)
        case on.Died() if state.live and isinstance(state.phase, Idle):
            return _next(replace(state, live=None))
        case on.Died():
            return _lose_codex(replace(state, live=None))
        case on.AccountRestored() if isinstance(state.phase, Resting) and state.phase.outage:
            return _next(state)
        case on.Crowded() if isinstance(state.phase, Idle):
            return _unload(state)
        case TurnStarted(turn):
            return _observe(replace(state, live=turn), event)
        case TurnCompleted(turn):
            return _observe(replace(state, live=None) if turn == state.live else state, event)
        case on.Produced() | PromptBlocked():
            return _observe(state, event)
    return _awake(state) if state.ticket == 0 else (state, [])


def _resolve(state: Conversation, result: on.Result) -> Step:
    """What the phase was waiting for has come."""
    match state.phase, result:
        case Idle(), on.Alarm():
            return _unload(state)
        case Unloading(), _:
            return _enter(state, Unloaded()), []

        case Waiting(), on.Granted():
            return _start(state)
        case Waiting(), on.Denied(reason):
            fresh = q.new_work(state.queue)
            tally = do.Tally(fresh, worked=False)
            return _next(q.without(state, fresh), tally, *q.close(fresh, "refused", reason))
        case Waiting(), on.Alarm():
            return replace(state, phase=Waiting(told=True)), [do.TellWaiting(state.queue)]
        case Resting(), on.Alarm():
            return _next(state)
        case Yielding(), on.Alarm():
            return _interrupt(state, state.live)

        case Recalling(jobs), on.Recalled(turns):
            answers, rest = q.answer(jobs, [e for turn in turns for e in q.exchanges_of(turn)])
            return _next(q.requeue(state, q.with_past(rest, Past.CUT)), *answers)
        case Recalling(jobs), on.Failed(fault):
            return _fail(state, jobs, fault)

        case Preparing(), on.Prepared(thread, note):
            return _start(replace(state, thread=thread), note)
        case Preparing(), on.Failed() | on.Alarm():
            jobs = q.next_input(state.queue)
            return _fail(q.without(state, jobs), jobs, _fault_of(result))

        case Performing(job), on.Performed(text, outcome):
            return _next(state, do.Close((job,), outcome, text))
        case Performing(job), on.Delegated(task):
            delegated = (Job(job.request, task=task),)
            return _next(q.requeue(state, delegated), do.Remember(delegated))
        case Performing(job), on.Failed() | on.Alarm():
            return _fail(state, (job,), _fault_of(result))

        case Running() as running, on.Accepted(turn):
            return _adopt(state, running, turn)
        case Running(sent), on.Performed(text, outcome):
            return _next(state, do.Close(sent, outcome, text))
        case Running() as running, on.Failed(fault):
            return _end(state, running, fault)
        case Running() as running, on.Alarm():
            return _time_out(state, running)
        case Finishing() as finishing, _:
            return _finish(state, finishing, changed_files=result == on.WrappedUp(True))

        case Stopping(), on.Alarm():
            return state, [do.RestartCodex()]
        case Clearing(closings), on.Done() | on.Failed():
            return _next(state, *closings)
    return state, []


def _observe(state: Conversation, event: on.TurnEvent) -> Step:
    """Codex reports on a turn, which may not be ours."""
    match state.phase, event:
        case Running(turn=None) as running, _:
            return replace(state, phase=replace(running, early=(*running.early, event))), []
        case Running() as running, TurnStarted(turn) if running.turn == _ANY:
            return replace(state, phase=replace(running, turn=turn)), []
        case Running() as running, _ if event.turn == running.turn:
            return _follow(state, running, event)
        case Stopping(turn=None) as stopping, TurnCompleted(turn):
            return replace(state, phase=replace(stopping, over=stopping.over | {turn})), []
        case Stopping() as stopping, TurnStarted(turn) if stopping.turn in (turn, _ANY):
            return _stop(state, replace(stopping, turn=turn))
        case Stopping(closings, ours), TurnCompleted(turn) if turn == ours:
            return _clear(state, *closings)  # An interrupt leaves its commands running.
        case Idle() | Yielding(), TurnCompleted():
            return _next(state)
    return state, []


def _follow(state: Conversation, running: Running, event: on.TurnEvent) -> Step:
    match event:
        case TurnStarted():
            return _steer(state, running)
        case on.Produced(item=item):
            return replace(
                state, phase=replace(running, transcript=running.transcript.add(item))
            ), []
        case PromptBlocked(reason=reason):
            return _block(state, running, reason)
        case TurnCompleted():
            state = _enter(state, Finishing(running, event))
            return state, [do.WrapUp(state.ticket)]


def _lose_codex(state: Conversation) -> Step:
    match state.phase:
        case Recalling(jobs) | Running(jobs):
            return _die(state, jobs)
        case Finishing() as finishing:
            return _finish(state, finishing)
        case Stopping(closings) | Clearing(closings):
            return _next(state, *closings)
        case Performing(job) if job.command is Command.MODEL:  # The others need no Codex.
            return _die(state, (job,))
        case Preparing() | Yielding():
            return _next(state)
    return state, []


# Starting work


def _arrive(before: Conversation, jobs: Jobs) -> Step:
    """An anycast or a redelivery can reach us after the cancel that was meant for it."""
    overtaken, jobs = q.split(
        jobs, lambda job: 0 < (job.request.sent_at or 0) <= before.cancelled_at
    )
    closings: list[do.Effect] = [do.CloseCancelled(overtaken, None)] if overtaken else []
    state = replace(before, queue=before.queue + jobs)
    effects: list[do.Effect] = []
    match state.phase:
        case Idle() | Unloading() | Unloaded():
            state, effects = _next(state)
        case Running() as running:
            state, effects = _steer(state, running)
        case Waiting(told=True):
            told = {job.principal for job in before.queue}
            effects = [do.TellWaiting(q.split(jobs, lambda job: job.principal in told)[1])]
        case Resting(Fault() as outage):
            state, effects = _tell_held(state, outage)
    return state, [*closings, *effects]


def _next(state: Conversation, *effects: do.Effect) -> Step:
    """Let go of Codex, and ask for it again if there is more to do. Other scopes go first."""
    state = _enter(state, Waiting() if state.queue else Idle())
    if not state.queue:
        return state, [*effects, do.Release(), do.SetAlarm(state.ticket, state.timing.unload)]
    needs = bool(q.next_input(state.queue)), bool(q.new_work(state.queue))
    alarm = do.SetAlarm(state.ticket, state.timing.slot_notice)
    return state, [*effects, do.Release(), alarm, do.Acquire(state.ticket, *needs)]


def _start(state: Conversation, note: str | None = None) -> Step:
    """Do what is at the front of the queue. A `note` shows that we have prepared for a turn."""
    first, rest = state.queue[0], replace(state, queue=state.queue[1:])
    effects: list[do.Effect]
    if state.live:
        state, effects = _enter(state, Yielding()), [do.Release()]
    elif jobs := q.uncertain(state.queue):
        state = _enter(q.without(state, jobs), Recalling(jobs))
        effects = [do.Recall(state.ticket, jobs)]
    elif first.command is Command.COMPACT:
        state = _enter(rest, Running((first,)))
        effects = [do.Compact(state.ticket, first.request)]
    elif first.command:
        state = _enter(rest, Performing(first))
        effects = [do.Perform(state.ticket, first.request)]
    elif note is None:
        state = _enter(state, Preparing())
        effects = [do.Prepare(state.ticket, q.next_input(state.queue))]
    else:
        state, jobs, remember = q.batch(state, q.next_input(state.queue))
        state = _enter(state, Running(jobs))
        effects = [remember, do.StartTurn(state.ticket, jobs, note)]
    return state, [do.SetAlarm(state.ticket, state.limits.turn_timeout), *effects]


def _adopt(state: Conversation, running: Running, turn: str | None) -> Step:
    """Now that we know which turn is ours, go over what Codex has reported meanwhile."""
    state = replace(state, phase=replace(running, turn=turn or _ANY, early=()))
    effects: list[do.Effect] = []
    for event in running.early:
        state, more = _observe(state, event)
        effects += more
    if isinstance(state.phase, Running):
        state, more = _steer(state, state.phase)
        effects += more
    return state, effects


def _steer(state: Conversation, running: Running) -> Step:
    """A turn can be steered only between its announcement and its end."""
    effects: list[do.Effect] = []
    while running.turn and running.turn == state.live and not running.compacts:
        # What may have been answered before a crash waits for `Recall`.
        ready = tuple(
            takewhile(lambda job: job.past is not Past.UNKNOWN, q.next_input(state.queue))
        )
        if not ready:
            break
        state, jobs, remember = q.batch(state, ready)
        effects += [remember, do.Steer(running.turn, jobs)]
        running = replace(running, sent=running.sent + jobs)
    return replace(state, phase=running), effects


# Ending it


def _finish(state: Conversation, finishing: Finishing, *, changed_files: bool = False) -> Step:
    running, ending = finishing.running, finishing.ending
    if ending.status != "completed":
        return _end(state, running, classify(ending.error))
    if running.compacts:
        closing = do.Close(running.sent, "completed", "Compacted this conversation.")
        return _next(state, do.Report(None), closing)
    cut = Fault(Severity.PASSING, "a hook ended the turn") if running.cut_by_hook else None
    return _end(state, running, cut, changed_files=changed_files)


def _end(
    state: Conversation, running: Running, fault: Fault | None, *, changed_files: bool = False
) -> Step:
    answers, unanswered, late = q.wind_up(running, completed=not fault, changed_files=changed_files)
    state = q.requeue(state, late)
    tally = do.Tally(running.sent, running.transcript.worked)
    if not unanswered:
        reports = [do.Report(fault)] if running.sent else []  # Else hooks kept all from the model.
        return _next(state, tally, *reports, *answers)
    fault = fault or Fault(Severity.PASSING, "Codex ended the turn without reading the message")
    is_held = fault.severity is Severity.ACCOUNT and not running.transcript.worked
    past = Past.HELD if is_held else Past.FAILED
    jobs = tuple(replace(job, past=past) if running.has_read(job) else job for job in unanswered)
    state, effects = _fail(state, jobs, fault)
    tallies = [] if isinstance(state.phase, Resting) else [tally]  # A retry is the same turn.
    return state, [*tallies, *answers, *effects]


def _block(state: Conversation, running: Running, reason: str) -> Step:
    """Codex does not say which input the hook refused, but it reads them in order."""
    _, unread = q.split(running.sent, running.has_read)
    blocked, _ = q.split(unread, lambda job: job.batch == unread[0].batch)
    _, sent = q.split(running.sent, blocked.__contains__)
    closing = q.close(blocked, "refused", f"A hook blocked this message: {reason}")
    state = replace(state, phase=replace(running, sent=sent, blocked=True))
    return state, [do.Tally(blocked, worked=False), *closing]


def _fail(state: Conversation, jobs: Jobs, fault: Fault) -> Step:
    if fault.severity is Severity.ACCOUNT:
        return _await_account(q.requeue(state, jobs), fault)
    delays = state.timing.retries if fault.severity is Severity.PASSING else ()
    lost, kept = q.split(jobs, lambda job: job.failures >= len(delays))
    advice = "Send it again, or /new if this conversation keeps failing."
    closing = q.close(lost, "failed", f"Codex could not answer: {fault.cause}\n{advice}")
    if not kept:
        return _next(state, do.Report(fault), *closing)
    delay = delays[max(job.failures for job in kept)]
    kept = tuple(replace(job, failures=job.failures + 1) for job in kept)
    state = _enter(q.requeue(state, kept), Resting())
    alarm = do.SetAlarm(state.ticket, delay)
    return state, [do.Report(fault), *closing, do.Remember(kept), do.Release(), alarm]


def _await_account(state: Conversation, fault: Fault) -> Step:
    """Anycasts go back, since another peer of the role may have an account that works."""
    state, notices = _tell_held(state, fault)
    anycasts, rest = q.split(state.queue, lambda job: job.request.asker.is_anycast)
    effects = [do.Report(fault), *notices, do.Remember(state.queue), do.HandBack(anycasts)]
    if not rest:
        return _next(replace(state, queue=()), *effects)
    state = _enter(replace(state, queue=rest), Resting(fault))
    return state, [*effects, do.Release(), do.SetAlarm(state.ticket, None)]


def _tell_held(state: Conversation, fault: Fault) -> Step:
    """Once for each person."""
    know = {job.principal for job in state.queue if job.told}
    untold = tuple(job for job in state.queue if job.principal not in know)
    fresh = tuple(replace(job, told=True) for job in state.queue if not job.told)
    state = replace(state, queue=tuple(replace(job, told=True) for job in state.queue))
    return state, [*[do.TellHeld(untold, fault)] * bool(untold), do.Remember(fresh)]


def _die(state: Conversation, jobs: Jobs) -> Step:
    jobs = tuple(replace(job, deaths=job.deaths + 1, past=Past.UNKNOWN) for job in jobs)
    lost, kept = q.split(jobs, lambda job: job.deaths >= MAX_DEATHS)
    text = f"Codex died {MAX_DEATHS} times while working on this. It may be partly done."
    return _next(q.requeue(state, kept), do.Remember(kept), *q.close(lost, "failed", text))


def _fault_of(result: on.Result) -> Fault:
    if isinstance(result, on.Failed):
        return result.fault
    return Fault(Severity.PERMANENT, "the work on its files took too long")


# Stopping it


def _time_out(state: Conversation, running: Running) -> Step:
    answers, unanswered, late = q.wind_up(running, completed=False)
    state = q.requeue(state, q.with_past(late, Past.UNKNOWN))  # The turn may yet read them.
    limit = timedelta(seconds=round(state.limits.turn_timeout))
    text = f"Stopped at the time limit of {limit} for a turn. It may be partly done."
    return _interrupt(state, running.turn, *answers, *q.close(unanswered, "failed", text))


def _cancel(state: Conversation, by: Request) -> Step:
    """It is for what the broker stored before it. Without two dates, for what we heard before."""

    def doomed(job: Job) -> bool:
        sent_at = job.request.sent_at
        return sent_at is None or by.sent_at is None or sent_at <= by.sent_at

    if isinstance(state.phase, Finishing):  # Its answer stands. What is left is in the queue.
        state, answers = _finish(state, state.phase)
        state, effects = _cancel(state, by)
        return state, [*answers, *effects]
    if isinstance(state.phase, Recalling | Performing):
        held = state.phase.jobs if isinstance(state.phase, Recalling) else (state.phase.job,)
        state = q.requeue(state, held)
    queued, spared = q.split(state.queue, doomed)
    state = replace(state, queue=spared, cancelled_at=max(state.cancelled_at, by.sent_at or 0))
    noted: list[do.Effect] = [do.NoteCancel(state.cancelled_at)] if by.sent_at else []
    closings: tuple[do.Effect, ...] = (*noted, do.CloseCancelled(queued, by))
    match state.phase:
        case Running() as running:
            answers, unanswered, late = q.wind_up(running, completed=False)
            sent, later = q.split(unanswered + late, doomed)
            if later and not sent:  # The cancel was overtaken: the work in hand came after it.
                state, steers = _steer(state, running)
                return state, [*closings, *steers]
            state = q.requeue(state, q.with_past(later, Past.UNKNOWN))
            closing = do.CloseCancelled(sent + queued, by)
            return _interrupt(state, running.turn, *answers, *noted, closing)
        case Stopping() | Clearing() as phase:
            return replace(state, phase=replace(phase, closings=phase.closings + closings)), []
    return _clear(state, *closings)


def _interrupt(state: Conversation, turn: str | None, *closings: do.Effect) -> Step:
    early = state.phase.early if isinstance(state.phase, Running) else ()
    over = frozenset(event.turn for event in early if isinstance(event, TurnCompleted))
    stopping = Stopping(closings, turn, state.ticket, over)
    state = _enter(state, stopping)
    alarm = do.SetAlarm(state.ticket, state.timing.stop)
    state, effects = _stop(state, stopping)
    return state, [alarm, *effects]


def _hear_of_the_start(
    state: Conversation, stopping: Stopping, ticket: int, result: on.Result
) -> Step:
    """The turn was to be stopped before Codex had said whether it began, or which it is."""
    match result:
        case on.Accepted(turn) if ticket == stopping.began_with:
            return _stop(state, replace(stopping, turn=turn or state.live or _ANY))
        case on.Failed() | on.Performed() if ticket == stopping.began_with:
            return _clear(state, *stopping.closings)
    return state, []


def _stop(state: Conversation, stopping: Stopping) -> Step:
    if stopping.turn in stopping.over or (stopping.turn == _ANY and stopping.over):
        return _clear(state, *stopping.closings)
    # Codex refuses to interrupt a turn that it has not announced, and then runs it to the end.
    turn = stopping.turn if stopping.turn == state.live else None
    return replace(state, phase=stopping), [do.Interrupt(turn)] if turn else []


def _clear(state: Conversation, *closings: do.Effect) -> Step:
    state = _enter(state, Clearing(closings))
    return state, [do.Release(), do.EndCommands(state.ticket)]


def _unload(state: Conversation) -> Step:
    if state.live:
        return state, []
    state = _enter(state, Unloading())
    return state, [do.Unload(state.ticket)]


# Keeping count


def _enter(state: Conversation, phase: Phase) -> Conversation:
    return replace(state, phase=phase, ticket=state.ticket + 1)


def _awake(state: Conversation, *effects: do.Effect) -> Step:
    """A scope that is loaded for this alone must still be unloaded in time."""
    if state.ticket == 0 or isinstance(state.phase, Unloading | Unloaded):
        return _next(state, *effects)
    return state, [*effects]


def _doing(phase: Phase) -> str:
    match phase:
        case Idle() | Unloading() | Unloaded():
            return "idle"
        case Waiting():
            return "waiting"
        case Yielding():
            return "waiting for a turn that the operator started"
        case Resting():
            return "waiting to try again after a fault"
        case Stopping() | Clearing():
            return "stopping"
    return "working"
