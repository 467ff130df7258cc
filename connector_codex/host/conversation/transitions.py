"""One scope's conversation as a pure function: `step(state, event) -> (state, effects)`.

Every open request of the scope is in exactly one place: the queue, the phase, or a closing that
waits for the turn to stop. It leaves only through an effect that closes it or hands it back.

    Idle ─▶ Waiting ─▶ Preparing ─▶ Running ─▶ Finishing ─▶ Idle, Waiting or Resting
      │        ├─▶ Performing          └─ cancel, timeout ─▶ Stopping ─▶ Clearing ─▶ Idle or Waiting
      │        ├─▶ Recalling, after a crash
      │        └─▶ Yielding, while a turn that we did not start runs
      └─▶ Unloading ─▶ Unloaded

What follows a fault is in `recovery`, and how a turn is stopped in `stopping`.

Messages at the front of the queue go into the running turn. A queued command holds back what is
behind it, which is how commands keep their order. Any event can come in any phase: a result bears
its ticket and Codex's events name their turn, so a late one shows.
"""

from dataclasses import replace
from itertools import takewhile

from connector_codex.app_server import PromptBlocked, TurnCompleted, TurnStarted
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation import queue as q
from connector_codex.host.conversation.faults import Fault, Severity, classify
from connector_codex.host.conversation.healing import Rung
from connector_codex.host.conversation.moves import Step, enter, move_on
from connector_codex.host.conversation.recovery import (
    await_account,
    die,
    fail,
    heal,
    shortened,
    tell_held,
)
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
from connector_codex.host.conversation.stopping import (
    ANY,
    clear,
    hear_of_the_start,
    interrupt,
    keep_to_the_budget,
    obey_the_operator,
    stop,
    time_out,
)
from connector_codex.host.request import Request
from connector_codex.protocol import Command


def step(state: Conversation, event: on.Event) -> Step:
    match event:
        case on.Arrived(jobs):
            return _arrive(state, jobs)
        case on.Cancelled(by):
            return _cancel(state, by)
        case on.Interrupted(turn):
            return obey_the_operator(state, turn)
        case on.OverBudget():
            return keep_to_the_budget(state, event)
        case on.CancelDated(at) if at > state.cancelled_at:
            return _awake(replace(state, cancelled_at=at), do.NoteCancel(at))
        case on.StatusAsked(request):
            return _awake(state, do.ShowStatus(request, doing(state.phase), len(state.queue)))
        case on.Answered(state.ticket, result):
            return _resolve(state, result)
        case on.Answered(ticket, result) if isinstance(state.phase, Stopping):
            return hear_of_the_start(state, state.phase, ticket, result)
        case on.Died() if state.live and isinstance(state.phase, Idle):
            return move_on(replace(state, live=None))
        case on.Died():
            return _lose_codex(replace(state, live=None))
        case on.AccountRestored() if isinstance(state.phase, Resting) and state.phase.outage:
            return move_on(state)
        case on.Crowded() if isinstance(state.phase, Idle):
            return _unload(state)
        case on.Crowded() if state.is_spare:  # It keeps its place, and opens the thread again.
            return replace(state, thread=None), [do.Unload(state.ticket)]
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
            return enter(state, Unloaded()), []

        case Waiting(), on.Granted():
            return _start(state)
        case Waiting(), on.Denied(reason):
            fresh = q.new_work(state.queue)
            tally = do.Tally(fresh, worked=False)
            return move_on(q.without(state, fresh), tally, *q.close(fresh, "refused", reason))
        case Waiting(), on.Held(fault):
            return await_account(state, fault)
        case Waiting(), on.Alarm():
            return replace(state, phase=Waiting(told=True)), [do.TellWaiting(state.queue)]
        case Resting(), on.Alarm():
            return move_on(state)
        case Yielding(), on.Alarm():
            return interrupt(state, state.live)

        case Recalling(jobs), on.Recalled(turns):
            answers, rest = q.answer(jobs, [e for turn in turns for e in q.exchanges_of(turn)])
            thrived = [do.Thrived(jobs)] * (len(rest) < len(jobs))
            return move_on(q.requeue(state, q.with_past(rest, Past.CUT)), *thrived, *answers)
        case Recalling(jobs), on.Failed(fault):
            return fail(state, jobs, fault)

        case Preparing(), on.Prepared(thread, note, history):
            return _start(replace(state, thread=thread, history=history), note)
        case Preparing(), on.Failed() | on.Alarm():
            jobs = q.next_input(state.queue)
            return fail(q.without(state, jobs), jobs, _fault_of(result))

        case Performing(job), on.Performed(text, outcome):
            return move_on(state, do.Close((job,), outcome, text))
        case Performing(job), on.Delegated(task):
            delegated = (Job(job.request, task=task),)
            return move_on(q.requeue(state, delegated), do.Remember(delegated))
        case Performing(job), on.Failed() | on.Alarm():
            return fail(state, (job,), _fault_of(result))

        case Running() as running, on.Accepted(turn):
            return _adopt(state, running, turn)
        case Running(sent) as running, on.Performed() if running.rung is Rung.SHORTEN:
            return shortened(state, sent)
        case Running(sent), on.Performed(text, outcome):
            return move_on(state, do.Close(sent, outcome, text))
        case Running() as running, on.Failed(fault):
            return _end(state, running, fault)
        case Running() as running, on.Alarm():
            return time_out(state, running)
        case Finishing() as finishing, _:
            return _finish(state, finishing, changed_files=result == on.WrappedUp(True))

        case Stopping(), on.Alarm():
            return state, [do.RestartCodex()]
        case Clearing(closings), on.Done(ended_commands=True):
            told = (
                replace(each, ended_commands=True) if isinstance(each, do.CloseCancelled) else each
                for each in closings
            )
            return move_on(state, *told)
        case Clearing(closings), on.Done() | on.Failed():
            return move_on(state, *closings)
    return state, []


def _observe(state: Conversation, event: on.TurnEvent) -> Step:
    """Codex reports on a turn, which may not be ours."""
    match state.phase, event:
        case Running(turn=None) as running, _:
            return replace(state, phase=replace(running, early=(*running.early, event))), []
        case Running() as running, TurnStarted(turn) if running.turn == ANY:
            return replace(state, phase=replace(running, turn=turn)), []
        case Running() as running, _ if event.turn == running.turn:
            return _follow(state, running, event)
        case Stopping(turn=None) as stopping, TurnCompleted(turn):
            return replace(state, phase=replace(stopping, over=stopping.over | {turn})), []
        case Stopping() as stopping, TurnStarted(turn) if stopping.turn in (turn, ANY):
            return stop(state, replace(stopping, turn=turn))
        case Stopping(closings, ours), TurnCompleted(turn) if turn == ours:
            return clear(state, *closings)  # An interrupt leaves its commands running.
        case Idle() | Yielding(), TurnCompleted():
            return move_on(state)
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
            state = enter(state, Finishing(running, event))
            return state, [do.WrapUp(state.ticket)]


def _lose_codex(state: Conversation) -> Step:
    match state.phase:
        case Recalling(jobs) | Running(jobs):
            return die(state, jobs)
        case Finishing() as finishing:
            return _finish(state, finishing)
        case Stopping(closings) | Clearing(closings):
            return move_on(state, *closings)
        case Performing(job) if job.command in (
            Command.MODEL,
            Command.EFFORT,
        ):  # The others need no Codex.
            return die(state, (job,))
        case Preparing() | Yielding():
            return move_on(state)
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
            state, effects = move_on(state)
        case Running() as running:
            state, effects = _steer(state, running)
        case Waiting(told=True):
            told = {job.listener for job in before.queue}
            effects = [do.TellWaiting(q.split(jobs, lambda job: job.listener in told)[1])]
        case Resting(Fault() as outage):
            state, effects = tell_held(state, outage)
    return state, [*closings, *effects]


def _start(state: Conversation, note: str | None = None) -> Step:
    """Do what is at the front of the queue. A `note` shows that we have prepared for a turn."""
    first, rest = state.queue[0], replace(state, queue=state.queue[1:])
    effects: list[do.Effect]
    if state.live:
        state, effects = enter(state, Yielding()), [do.Release()]
    elif jobs := q.uncertain(state.queue):
        state = enter(q.without(state, jobs), Recalling(jobs))
        effects = [do.Recall(state.ticket, jobs)]
    elif first.command is Command.COMPACT:
        state = enter(rest, Running((first,)))
        effects = [do.Compact(state.ticket, first.request)]
    elif first.command:
        state = enter(rest, Performing(first))
        effects = [do.Perform(state.ticket, first.request)]
    elif note is None:
        state = enter(state, Preparing())
        effects = [do.Prepare(state.ticket, q.next_input(state.queue))]
    elif first.rung is Rung.SHORTEN:
        jobs = q.next_input(state.queue)
        state = enter(q.without(state, jobs), Running(jobs))
        effects = [do.Compact(state.ticket, first.request)]
    else:
        state, jobs, remember = q.batch(state, q.next_input(state.queue))
        state = enter(state, Running(jobs))
        effects = [remember, do.StartTurn(state.ticket, jobs, note)]
    return state, [do.SetAlarm(state.ticket, state.limits.turn_timeout), *effects]


def _adopt(state: Conversation, running: Running, turn: str | None) -> Step:
    """Now that we know which turn is ours, go over what Codex has reported meanwhile."""
    state = replace(state, phase=replace(running, turn=turn or ANY, early=()))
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
    if running.is_operators:
        typed, rest = q.split(state.queue, lambda job: job.is_operators)
        state = replace(state, queue=typed + rest)

    def may_steer(job: Job) -> bool:
        return job.may_steer and (job.is_operators or not running.is_operators)

    while running.turn and running.turn == state.live and running.takes_steers:
        ready = tuple(takewhile(may_steer, q.next_input(state.queue)))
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
        fault = classify(ending.error, saw_an_image=running.transcript.saw_an_image)
        return _end(state, running, fault)
    if running.rung is Rung.SHORTEN:
        return shortened(state, running.sent)
    if running.compacts:
        closing = do.Close(running.sent, "completed", "Compacted this conversation.")
        return move_on(state, do.Report(None), closing)
    cut = Fault(Severity.PASSING, "a hook ended the turn") if running.cut_by_hook else None
    return _end(state, running, cut, changed_files=changed_files)


def _end(
    state: Conversation, running: Running, fault: Fault | None, *, changed_files: bool = False
) -> Step:
    answers, unanswered, late = q.wind_up(running, completed=not fault, changed_files=changed_files)
    state = q.requeue(state, late)
    tally = do.Tally(running.sent, running.transcript.worked)
    if answers:
        answers.insert(0, do.Thrived(running.sent))
    if not unanswered:
        reports = [do.Report(fault)] if running.sent else []  # Else hooks kept all from the model.
        return move_on(state, tally, *reports, *answers)
    fault = fault or Fault(Severity.PASSING, "Codex ended the turn without reading the message")
    is_held = fault.severity is Severity.ACCOUNT and not running.transcript.worked
    past = Past.HELD if is_held else Past.FAILED
    jobs = tuple(replace(job, past=past) if running.has_read(job) else job for job in unanswered)
    state, effects = heal(state, running, jobs, fault)
    is_over = any(isinstance(effect, do.Close | do.HandBack) and effect.jobs for effect in effects)
    tallies = [tally] * is_over  # A retry is the same turn.
    return state, [*tallies, *answers, *effects]


def _block(state: Conversation, running: Running, reason: str) -> Step:
    """Codex does not say which input the hook refused, but it reads them in order."""
    _, unread = q.split(running.sent, running.has_read)
    blocked, _ = q.split(unread, lambda job: job.batch == unread[0].batch)
    _, sent = q.split(running.sent, blocked.__contains__)
    closing = q.close(blocked, "refused", f"A hook blocked this message: {reason}")
    state = replace(state, phase=replace(running, sent=sent, blocked=True))
    return state, [do.Tally(blocked, worked=False), *closing]


def _fault_of(result: on.Result) -> Fault:
    if isinstance(result, on.Failed):
        return result.fault
    return Fault(Severity.PERMANENT, "the work on its files took too long")


# Stopping it


def _cancel(state: Conversation, by: Request) -> Step:
    """It is for what the broker stored before it. Without two dates, for what we heard before."""

    def doomed(job: Job) -> bool:
        if by.spares_others and job.principal != by.asker.sender.principal:
            return False
        sent_at = job.request.sent_at
        return sent_at is None or by.sent_at is None or sent_at <= by.sent_at

    if isinstance(state.phase, Finishing):  # Its answer stands. What is left is in the queue.
        state, answers = _finish(state, state.phase)
        state, effects = _cancel(state, by)
        return state, [*answers, *effects]
    if isinstance(state.phase, Recalling | Performing):
        held = state.phase.jobs if isinstance(state.phase, Recalling) else (state.phase.job,)
        if by.spares_others and not any(map(doomed, held)):
            queued, spared = q.split(state.queue, doomed)
            return replace(state, queue=spared), [do.CloseCancelled(queued, by)]
        state = q.requeue(state, held)
    queued, spared = q.split(state.queue, doomed)
    date = None if by.spares_others else by.sent_at  # A date would doom others' latecomers too.
    state = replace(state, queue=spared, cancelled_at=max(state.cancelled_at, date or 0))
    noted: list[do.Effect] = [do.NoteCancel(state.cancelled_at)] if date else []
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
            return interrupt(state, running.turn, *answers, *noted, closing)
        case Stopping() | Clearing() as phase:
            return replace(state, phase=replace(phase, closings=phase.closings + closings)), []
    return move_on(state, *closings) if by.spares_others else clear(state, *closings)


def _unload(state: Conversation) -> Step:
    if state.live:
        return state, []
    state = enter(state, Unloading())
    return state, [do.Unload(state.ticket)]


# Keeping count


def _awake(state: Conversation, *effects: do.Effect) -> Step:
    """A scope that is loaded for this alone must still be unloaded in time."""
    if state.ticket == 0 or isinstance(state.phase, Unloading | Unloaded):
        return move_on(state, *effects)
    return state, [*effects]


def doing(phase: Phase) -> str:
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
