"""One scope's conversation as a pure function: `step(state, event) -> (state, effects)`.

Every open request of the scope is in exactly one place: the queue, the running turn, or a closing
that waits for the turn to stop. It leaves only through an effect that closes it or hands it back.

    Idle ──request──▶ Waiting ──▶ Preparing ──▶ Running ──turn ends──▶ Idle, Waiting or Resting
                         │                         └──cancel, timeout──▶ Stopping ──▶ Idle, Waiting
                         └──after a crash──▶ Recalling ──▶ Idle or Waiting

Messages at the front of the queue go into the running turn. A queued command holds back what is
behind it, which is how commands keep their order. An effect's answer is stepped before any other
event, or never comes because Codex has died; only `Prepare` and `Perform` take their time. Codex's
events name their turn, so a late one shows.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from functools import reduce
from itertools import accumulate, filterfalse, takewhile

from connector_codex.app_server import PastTurn, PromptBlocked, TurnCompleted, TurnStarted
from connector_codex.host.conversation import events as v
from connector_codex.host.conversation.faults import Fault, Severity, classify
from connector_codex.host.conversation.jobs import MAX_TEXT, Job, Jobs, Past
from connector_codex.host.conversation.state import (
    Conversation,
    Idle,
    Preparing,
    Recalling,
    Resting,
    Running,
    Stopping,
    Waiting,
)
from connector_codex.host.conversation.transcript import Exchange, Transcript
from connector_codex.host.request import Command, Request
from connector_codex.protocol import Outcome

MAX_DEATHS = 5

Step = tuple[Conversation, list[v.Effect]]


def step(state: Conversation, event: v.Event) -> Step:
    match state.phase, event:
        case _, v.Arrived(jobs):
            return _arrive(state, jobs)
        case _, v.Cancelled(by):
            return _cancel(state, by)
        case Idle(), v.Alarm():
            return state, [v.Unload()]
        case Waiting(), _:
            return _while_waiting(state, event)
        case Recalling(), _:
            return _while_recalling(state, event)
        case Preparing(), _:
            return _while_preparing(state, event)
        case Running() as running, _:
            return _while_running(state, running, event)
        case Stopping() as stopping, _:
            return _while_stopping(state, stopping, event)
        case (Resting(), v.Alarm()) | (Resting(for_account=True), v.AccountRestored()):
            return _next(state)
    return state, []


def _while_waiting(state: Conversation, event: v.Event) -> Step:
    match event:
        case v.Granted():
            return _start(state)
        case v.OverLimit():
            fresh = _new_work(state.queue)
            turns = state.limits.turns_per_hour
            text = f"This conversation has used its {turns} turns for the hour. Ask again later."
            tally = v.Tally(fresh, worked=False)
            return _next(_without(state, fresh), tally, v.Close(fresh, "refused", text))
        case v.Alarm():
            return replace(state, phase=Waiting(told=True)), [v.TellWaiting(state.queue)]
    return state, []


def _while_recalling(state: Conversation, event: v.Event) -> Step:
    jobs = _uncertain(state.queue)
    others = _without(state, jobs)
    match event:
        case v.Recalled(turns):
            answers, rest = _answer(jobs, [e for turn in turns for e in _exchanges(turn)])
            return _next(_requeue(others, _with_past(rest, Past.CUT)), *answers)
        case v.Failed(fault):
            return _fail(others, jobs, fault)
        case v.Died():
            return _die(others, jobs)
    return state, []


def _while_preparing(state: Conversation, event: v.Event) -> Step:
    jobs = _next_input(state.queue)
    match event:
        case v.Prepared(note) if not _uncertain(state.queue):
            state, jobs = _batch(state, jobs)
            alarm = v.SetAlarm(state.limits.turn_timeout)
            return replace(state, phase=Running(jobs)), [alarm, v.StartTurn(jobs, note)]
        case v.Prepared():  # What arrived meanwhile may have been answered before a crash.
            return _start(state)
        case v.Failed(fault):
            return _fail(_without(state, jobs), jobs, fault)
        case v.Alarm():
            too_slow = Fault(Severity.PERMANENT, "bringing its files up to date took too long")
            return _fail(_without(state, jobs), jobs, too_slow)
        case v.Died():
            return _next(state)
    return state, []


def _while_running(state: Conversation, running: Running, event: v.Event) -> Step:
    match event:
        case TurnStarted(turn) if running.turn is None:
            return _steer(state, replace(running, turn=turn))
        case v.Produced(running.turn, item):
            transcript = running.transcript.add(item)
            return replace(state, phase=replace(running, transcript=transcript)), []
        case v.FilesChanged(running.turn):
            return replace(state, phase=replace(running, changed_files=True)), []
        case PromptBlocked(running.turn, reason):
            return _block(state, running, reason)
        case TurnCompleted(running.turn, "completed") if running.command:
            closing = v.Close(running.sent, "completed", "Compacted this conversation.")
            return _next(state, v.Report(None), closing)
        case TurnCompleted(running.turn, "completed") if running.cut_by_hook:
            return _end(state, running, Fault(Severity.PASSING, "a hook ended the turn"))
        case TurnCompleted(running.turn, status, error):
            return _end(state, running, None if status == "completed" else classify(error))
        case v.Performed(text, outcome):
            return _next(state, v.Close(running.sent, outcome, text))
        case v.Delegated(text):
            asks = (replace(job.request, command=None, text=text) for job in running.sent)
            return _next(_requeue(state, tuple(map(Job, asks))))
        case v.Failed(fault):
            return _end(state, running, fault)
        case v.Died():
            return _die(state, running.sent)
        case v.Alarm():
            return _time_out(state, running)
    return state, []


def _while_stopping(state: Conversation, stopping: Stopping, event: v.Event) -> Step:
    match event:
        case TurnStarted(turn):
            return state, [v.Interrupt(turn)]
        case TurnCompleted():
            return state, [v.EndCommands()]  # An interrupt leaves them running.
        case v.CommandsEnded() | v.Died():
            return _next(state, *stopping.closings)
        case v.Alarm() | v.Failed():
            return state, [v.RestartCodex()]
    return state, []


# Starting work


def _arrive(before: Conversation, jobs: Jobs) -> Step:
    state = replace(before, queue=before.queue + jobs)
    match state.phase:
        case Idle():
            return _next(state)
        case Running() as running:
            return _steer(state, running)
        case Waiting(told=True):
            told = {job.request.asker.principal for job in before.queue}
            _, untold = _split(jobs, lambda job: job.request.asker.principal in told)
            return state, [v.TellWaiting(untold)]
    return state, []


def _next(state: Conversation, *effects: v.Effect) -> Step:
    """Let go of Codex, and ask for it again if there is more to do. Other scopes go first."""
    if not state.queue:
        unload = v.SetAlarm(state.timing.unload)
        return replace(state, phase=Idle()), [*effects, v.Release(), unload]
    acquire = v.Acquire(bool(_next_input(state.queue)), bool(_new_work(state.queue)))
    alarm = v.SetAlarm(state.timing.slot_notice)
    return replace(state, phase=Waiting()), [*effects, v.Release(), alarm, acquire]


def _start(state: Conversation) -> Step:
    if uncertain := _uncertain(state.queue):
        return replace(state, phase=Recalling()), [v.Recall(uncertain)]
    alarm = v.SetAlarm(state.limits.turn_timeout)
    if state.queue[0].request.command:
        running = replace(state, phase=Running(state.queue[:1]), queue=state.queue[1:])
        return running, [alarm, v.Perform(state.queue[0].request)]
    return replace(state, phase=Preparing()), [alarm, v.Prepare()]


def _steer(state: Conversation, running: Running) -> Step:
    effects: list[v.Effect] = []
    while running.turn and not running.command:
        # What may have been answered before a crash waits for `Recall`.
        ready = takewhile(lambda job: job.past is not Past.UNKNOWN, _next_input(state.queue))
        if not (jobs := tuple(ready)):
            break
        state, jobs = _batch(state, jobs)
        effects.append(v.Steer(running.turn, jobs))
        running = replace(running, sent=running.sent + jobs)
    return replace(state, phase=running), effects


def _next_input(queue: Jobs) -> Jobs:
    """The messages at the front of the queue, as many as fit one input."""
    messages = tuple(takewhile(lambda job: job.request.command is None, queue))
    sizes = accumulate(len(job.request.text) + 500 for job in messages)
    return messages[: max(1, sum(size <= MAX_TEXT for size in sizes))]


def _new_work(queue: Jobs) -> Jobs:
    """What would put the model to work next, and has not done so before."""
    if (first := queue[0]).request.command is Command.COMPACT:
        return () if first.told or first.failures or first.deaths else (first,)
    return tuple(job for job in _next_input(queue) if job.batch is None)


def _uncertain(queue: Jobs) -> Jobs:
    return tuple(job for job in _next_input(queue) if job.past is Past.UNKNOWN)


def _batch(state: Conversation, front: Jobs) -> tuple[Conversation, Jobs]:
    jobs = tuple(replace(job, batch=f"{state.name}-{state.batches}") for job in front)
    return replace(state, queue=state.queue[len(front) :], batches=state.batches + 1), jobs


# Ending it


def _end(state: Conversation, running: Running, fault: Fault | None) -> Step:
    answers, unanswered, late = _wind_up(running, completed=fault is None)
    state = _requeue(state, late)
    tally = v.Tally(running.sent, running.transcript.worked)
    if not unanswered:
        reports = [v.Report(fault)] if running.sent else []  # Else hooks kept all from the model.
        return _next(state, tally, *reports, *answers)
    fault = fault or Fault(Severity.PASSING, "Codex ended the turn without reading the message")
    past = Past.FAILED
    if fault.severity is Severity.ACCOUNT and not running.transcript.worked:
        past = Past.HELD
    jobs = tuple(replace(job, past=past) if running.has_read(job) else job for job in unanswered)
    state, effects = _fail(state, jobs, fault)
    tallies = [] if isinstance(state.phase, Resting) else [tally]  # A retry is the same turn.
    return state, [*tallies, *answers, *effects]


def _block(state: Conversation, running: Running, reason: str) -> Step:
    """Codex does not say which input the hook refused, but it reads them in order."""
    _, unread = _split(running.sent, running.has_read)
    blocked, _ = _split(unread, lambda job: job.batch == unread[0].batch)
    _, sent = _split(running.sent, blocked.__contains__)
    closing = _close(blocked, "refused", f"A hook blocked this message: {reason}")
    state = replace(state, phase=replace(running, sent=sent, blocked=True))
    return state, [v.Tally(blocked, worked=False), *closing]


def _wind_up(running: Running, *, completed: bool) -> tuple[list[v.Effect], Jobs, Jobs]:
    """A turn's answers, what it tried and did not answer, and steers that came too late for it."""
    exchanges = running.transcript.exchanges(completed=completed)
    answers, rest = _answer(running.sent, exchanges, running.changed_files)
    tried, late = _split(
        rest, lambda job: running.has_read(job) or job.batch == running.sent[0].batch
    )
    return answers, tried, late


def _answer(
    jobs: Jobs, exchanges: Iterable[Exchange], changed_files: bool = False
) -> tuple[list[v.Effect], Jobs]:
    answers: list[v.Effect] = []
    for exchange in exchanges:
        if covered := tuple(job for job in jobs if job.batch in exchange.batches):
            answers.append(v.Answer(covered, exchange.answer, changed_files))
            _, jobs = _split(jobs, covered.__contains__)
    return answers, jobs


def _exchanges(turn: PastTurn) -> tuple[Exchange, ...]:
    transcript = reduce(Transcript.add, turn.items, Transcript())
    return transcript.exchanges(completed=turn.status == "completed")


def _fail(state: Conversation, jobs: Jobs, fault: Fault) -> Step:
    if fault.severity is Severity.ACCOUNT:
        return _await_account(_requeue(state, jobs), fault)
    delays = state.timing.retries if fault.severity is Severity.PASSING else ()
    lost, kept = _split(jobs, lambda job: job.failures >= len(delays))
    advice = "Send it again, or /new if this conversation keeps failing."
    closing = _close(lost, "failed", f"Codex could not answer: {fault.cause}\n{advice}")
    if not kept:
        return _next(state, v.Report(fault), *closing)
    alarm = v.SetAlarm(delays[max(job.failures for job in kept)])
    state = _requeue(state, tuple(replace(job, failures=job.failures + 1) for job in kept))
    return replace(state, phase=Resting()), [v.Report(fault), *closing, v.Release(), alarm]


def _await_account(state: Conversation, fault: Fault) -> Step:
    """Anycasts go back, since another peer of the role may have an account that works."""
    notices = [] if any(job.told for job in state.queue) else [v.TellHeld(state.queue, fault)]
    told = tuple(replace(job, told=True) for job in state.queue)
    anycasts, rest = _split(told, lambda job: job.request.asker.anycast)
    effects: list[v.Effect] = [v.Report(fault), *notices, v.Remember(told), v.HandBack(anycasts)]
    if not rest:
        return _next(replace(state, queue=()), *effects)
    resting = replace(state, queue=rest, phase=Resting(for_account=True))
    return resting, [*effects, v.Release(), v.AwaitAccount()]


def _die(state: Conversation, jobs: Jobs) -> Step:
    jobs = tuple(replace(job, deaths=job.deaths + 1) for job in jobs)
    lost, kept = _split(jobs, lambda job: job.deaths >= MAX_DEATHS)
    text = f"Codex died {MAX_DEATHS} times while working on this. It may be partly done."
    return _next(_requeue(state, _with_past(kept, Past.UNKNOWN)), *_close(lost, "failed", text))


# Stopping it


def _time_out(state: Conversation, running: Running) -> Step:
    answers, unanswered, late = _wind_up(running, completed=False)
    state = _requeue(state, _with_past(late, Past.UNKNOWN))  # The turn may yet read them.
    limit = timedelta(seconds=round(state.limits.turn_timeout))
    text = f"Stopped at the time limit of {limit} for a turn. It may be partly done."
    return _interrupt(state, running, *answers, *_close(unanswered, "failed", text))


def _cancel(state: Conversation, by: Request) -> Step:
    def doomed(job: Job) -> bool:
        return job.request.came_before(by)

    queued, spared = _split(state.queue, doomed)
    state = replace(state, queue=spared)
    closing = v.CloseCancelled(queued, by)
    match state.phase:
        case Running() as running:
            answers, unanswered, late = _wind_up(running, completed=False)
            sent, later = _split(unanswered + late, doomed)
            if later and not sent:  # The cancel was overtaken: the work in hand came after it.
                state, steers = _steer(state, running)
                return state, [closing, *steers]
            state = _requeue(state, _with_past(later, Past.UNKNOWN))
            return _interrupt(state, running, *answers, v.CloseCancelled(sent + queued, by))
        case Stopping(closings):
            return replace(state, phase=Stopping((*closings, closing))), []
    return replace(state, phase=Stopping((closing,))), [v.Release(), v.EndCommands()]


def _interrupt(state: Conversation, running: Running, *closings: v.Effect) -> Step:
    if not running.has_a_turn:
        return replace(state, phase=Stopping(closings)), [v.Release(), v.EndCommands()]
    # Codex refuses to interrupt a turn that it has not announced, and then runs it to the end.
    interrupt = [v.Interrupt(running.turn)] if running.turn else []
    return replace(state, phase=Stopping(closings)), [v.SetAlarm(state.timing.stop), *interrupt]


# Moving jobs about


def _close(jobs: Jobs, outcome: Outcome, text: str) -> list[v.Effect]:
    return [v.Close(jobs, outcome, text)] if jobs else []


def _requeue(state: Conversation, jobs: Jobs) -> Conversation:
    return replace(state, queue=jobs + state.queue)


def _without(state: Conversation, jobs: Jobs) -> Conversation:
    return replace(state, queue=_split(state.queue, jobs.__contains__)[1])


def _with_past(jobs: Jobs, past: Past) -> Jobs:
    return tuple(replace(job, past=past) for job in jobs)


def _split(jobs: Jobs, test: Callable[[Job], bool]) -> tuple[Jobs, Jobs]:
    return tuple(filter(test, jobs)), tuple(filterfalse(test, jobs))
