"""One scope's conversation as a pure function: `step(state, event) -> (state, effects)`.

Every open request of the scope is in exactly one place: the queue, the phase, or a closing that
waits for the turn to stop. It leaves only through an effect that closes it or hands it back.

    Idle ─▶ Waiting ─▶ Preparing ─▶ Running ─▶ Finishing ─▶ Idle, Waiting or AwaitingRetry
      │        ├─▶ RunningCommand      └─▶ Stopping ─▶ EndingProcesses ─▶ Idle or Waiting
      │        └─▶ ReadingPastTurns, after a crash
      └─▶ Unloading ─▶ Unloaded

What follows a fault is in `recovery`, and how a turn is stopped in `stopping`.

Messages at the front of the queue go into the running turn. A queued command holds back what is
behind it, which is how commands keep their order. Any event can come in any phase: a result bears
its ticket and Codex's events name their turn, so a late one shows.
"""

from dataclasses import replace
from itertools import takewhile

from connector_codex import commands
from connector_codex.app_server import PromptBlocked, TurnCompleted, TurnStarted
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation import queue as q
from connector_codex.host.conversation.faults import Fault, Severity, classify
from connector_codex.host.conversation.phase_changes import Transition, enter, go_to_next_job
from connector_codex.host.conversation.recovery import (
    await_account,
    fail,
    repair_thread,
    retry_after_death,
    shortened,
    tell_held,
)
from connector_codex.host.conversation.repair_steps import RepairStep
from connector_codex.host.conversation.state import (
    AwaitingRetry,
    Conversation,
    EndingProcesses,
    Finishing,
    Idle,
    Job,
    Jobs,
    LastAttempt,
    Preparing,
    ReadingPastTurns,
    Running,
    RunningCommand,
    Stopping,
    Unloaded,
    Unloading,
    Waiting,
)
from connector_codex.host.conversation.stopping import (
    ANY,
    end_processes,
    enforce_budget,
    handle_late_start,
    interrupt,
    interrupt_for_operator,
    stop,
    time_out,
)
from connector_codex.host.request import Request


def step(state: Conversation, event: on.Event) -> Transition:
    """Return the state that follows an event, and the effects to carry out in order."""
    match event:
        case on.Arrived(jobs):
            return _arrive(state, jobs)
        case on.Cancelled(by):
            return _cancel(state, by)
        case on.Interrupted(turn):
            return interrupt_for_operator(state, turn)
        case on.OverBudget():
            return enforce_budget(state, event)
        case on.CancelTimeLearned(at) if at > state.cancelled_at:
            return _keep_unload_timer(replace(state, cancelled_at=at), do.SaveCancelTime(at))
        case on.StatusAsked(request):
            return _keep_unload_timer(
                state, do.ShowStatus(request, state.activity, len(state.queue))
            )
        case on.EffectEnded(state.ticket, result):
            return _resolve(state, result)
        case on.EffectEnded(ticket, result) if isinstance(state.phase, Stopping):
            return handle_late_start(state, state.phase, ticket, result)
        case on.CodexDied() if state.live and isinstance(state.phase, Idle):
            return go_to_next_job(replace(state, live=None))
        case on.CodexDied():
            return _lose_codex(replace(state, live=None))
        case on.AccountRestored() if isinstance(state.phase, AwaitingRetry) and state.phase.outage:
            return go_to_next_job(state)
        case on.UnloadWanted() if isinstance(state.phase, Idle):
            return _unload(state)
        case on.UnloadWanted() if state.can_unload:
            # The scope keeps its place in the line, and opens the thread again when its slot comes.
            return replace(state, thread=None), [do.Unload(state.ticket)]
        case TurnStarted(turn):
            return _observe(replace(state, live=turn), event)
        case TurnCompleted(turn):
            return _observe(replace(state, live=None) if turn == state.live else state, event)
        case on.ItemProduced() | PromptBlocked():
            return _observe(state, event)
    return _keep_unload_timer(state) if state.ticket == 0 else (state, [])


def _resolve(state: Conversation, result: on.Result) -> Transition:
    """Handle the result that the phase was waiting for."""
    match state.phase, result:
        case Idle(), on.Alarm():
            return _unload(state)
        case Unloading(), _:
            return enter(state, Unloaded()), []

        case Waiting(), on.SlotGranted():
            return _start(state)
        case Waiting(), on.OverHourlyLimit(reason):
            fresh = q.new_work(state.queue)
            tally = do.CountForLoopGuard(fresh, worked=False)
            return go_to_next_job(
                q.without(state, fresh), tally, *q.close(fresh, "refused", reason)
            )
        case Waiting(), on.AccountDown(fault):
            return await_account(state, fault)
        case Waiting(), on.Alarm():
            return replace(state, phase=Waiting(told=True)), [do.TellWaiting(state.queue)]
        case AwaitingRetry(), on.Alarm():
            return go_to_next_job(state)

        case ReadingPastTurns(jobs), on.PastTurnsRead(turns, not_applied):
            answers, rest = q.answer(jobs, [e for turn in turns for e in q.exchanges_of(turn)])
            answers = q.with_postscript(answers, not_applied)
            if len(rest) < len(jobs):
                answers.insert(0, do.RepairWorked(jobs))
            return go_to_next_job(q.requeue(state, q.with_past(rest, LastAttempt.CUT)), *answers)
        case ReadingPastTurns(jobs), on.Failed(fault):
            return fail(state, jobs, fault)

        case Preparing(), on.Prepared(thread, note, history):
            return _start(replace(state, thread=thread, history=history), note)
        case Preparing(), on.Failed() | on.Alarm():
            jobs = q.next_input(state.queue)
            return fail(q.without(state, jobs), jobs, _fault_of(result))

        case RunningCommand(job), on.CommandDone(text, outcome, enclosed):
            return go_to_next_job(state, do.Close((job,), outcome, text, enclosed))
        case RunningCommand(job), on.CommandNeedsModel(task, notice):
            delegated = (Job(job.request, task=task),)
            return go_to_next_job(
                q.requeue(state, delegated), do.SaveAttempts(delegated), do.Tell(delegated, notice)
            )
        case RunningCommand(job), on.Failed() | on.Alarm():
            return fail(state, (job,), _fault_of(result))

        case Running() as running, on.InputAccepted(turn):
            return _adopt(state, running, turn)
        case Running(sent) as running, on.CommandDone() if (
            running.repair_step is RepairStep.SHORTEN
        ):
            return shortened(state, sent)
        case Running(sent), on.CommandDone(text, outcome):
            return go_to_next_job(state, do.Close(sent, outcome, text))
        case Running() as running, on.Failed(fault):
            return _end(state, running, fault)
        case Running() as running, on.Alarm():
            return time_out(state, running)
        case Finishing() as finishing, _:
            return _answer_then_cancel(state, finishing, result)

        case Stopping(), on.Alarm():
            return state, [do.RestartCodex()]
        case EndingProcesses(closings, applies_work), on.TeardownDone() | on.Failed():
            if isinstance(result, on.TeardownDone) and result.ended_commands:
                closings = tuple(
                    replace(each, ended_commands=True)
                    if isinstance(each, do.CloseCancelled)
                    else each
                    for each in closings
                )
            postscript = _not_applied(result) if applies_work else ""
            return go_to_next_job(state, *q.with_postscript(closings, postscript))
    return state, []


def _observe(state: Conversation, event: on.TurnEvent) -> Transition:
    """Handle Codex's report on a turn.

    Only we start turns. One that we did not ask for would spend tokens and change files with nobody
    to answer to, so it ends with its Codex.
    """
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
            return end_processes(state, *closings)  # An interrupt leaves its commands running.
        case Stopping(turn=None), TurnStarted():
            pass  # It may be ours, which Codex has yet to name.
        case _, TurnStarted():
            return state, [do.RestartCodex()]
        case Idle(), TurnCompleted():
            return go_to_next_job(state)
    return state, []


def _follow(state: Conversation, running: Running, event: on.TurnEvent) -> Transition:
    match event:
        case TurnStarted():
            return _steer(state, running)
        case on.ItemProduced(item=item):
            after = replace(running, transcript=running.transcript.add(item))
            return replace(state, phase=after), q.early_replies(after, running.transcript)
        case PromptBlocked(reason=reason):
            return _block(state, running, reason)
        case TurnCompleted():
            state = enter(state, Finishing(running, event))
            is_answered = event.status == "completed" and not running.compacts
            return state, [do.CollectChanges(state.ticket, is_answered)]


def _lose_codex(state: Conversation) -> Transition:
    match state.phase:
        case ReadingPastTurns(jobs) | Running(jobs):
            return retry_after_death(state, jobs)
        case Finishing() | EndingProcesses(applies_work=True) if state.applies_work:
            pass  # Applying needs no Codex, and the answers wait for it.
        case Stopping(closings) if state.applies_work and q.has_an_answer(closings):
            return end_processes(state, *closings)
        case Finishing() as finishing:
            return _finish(state, finishing)
        case Stopping(closings) | EndingProcesses(closings):
            return go_to_next_job(state, *closings)
        case RunningCommand(job) if job.command in (commands.ChooseModel, commands.ChooseEffort):
            # The other commands need no Codex, and go on without it.
            return retry_after_death(state, (job,))
        case Preparing():
            return go_to_next_job(state)
    return state, []


# Starting work


def _arrive(before: Conversation, jobs: Jobs) -> Transition:
    """Queue new jobs, except any that the broker stored before the last cancel.

    An anycast or a redelivery can reach us after the cancel that was meant for it.
    """
    overtaken, jobs = q.split(
        jobs, lambda job: 0 < (job.request.sent_at or 0) <= before.cancelled_at
    )
    closings: list[do.Effect] = [do.CloseCancelled(overtaken, None)] if overtaken else []
    state = replace(before, queue=before.queue + jobs)
    effects: list[do.Effect] = []
    match state.phase:
        case Idle() | Unloading() | Unloaded():
            state, effects = go_to_next_job(state)
        case Running() as running:
            state, effects = _steer(state, running)
        case Waiting(told=True):
            told = {job.listener for job in before.queue}
            effects = [do.TellWaiting(q.split(jobs, lambda job: job.listener in told)[1])]
        case AwaitingRetry(Fault() as outage):
            state, effects = tell_held(state, outage)
    return state, [*closings, *effects]


def _start(state: Conversation, note: str | None = None) -> Transition:
    """Do what is at the front of the queue. A `note` shows that we have prepared for a turn."""
    first, rest = state.queue[0], replace(state, queue=state.queue[1:])
    effects: list[do.Effect]
    if state.live:
        # The input would join a turn that is not ours. Codex's death ends this phase.
        state, effects = enter(state, Preparing()), [do.RestartCodex()]
    elif jobs := q.uncertain(state.queue):
        state = enter(q.without(state, jobs), ReadingPastTurns(jobs))
        effects = [do.ReadPastTurns(state.ticket, jobs)]
    elif first.command is commands.Compact:
        state = enter(rest, Running((first,)))
        effects = [do.CompactThread(state.ticket, first.request)]
    elif first.command:
        state = enter(rest, RunningCommand(first))
        effects = [do.RunCommand(state.ticket, first.request)]
    elif note is None:
        state = enter(state, Preparing())
        effects = [do.Prepare(state.ticket, q.next_input(state.queue))]
    elif first.repair_step is RepairStep.SHORTEN:
        jobs = q.next_input(state.queue)
        state = enter(q.without(state, jobs), Running(jobs))
        effects = [do.CompactThread(state.ticket, first.request)]
    else:
        state, jobs, remember = q.batch(state, q.next_input(state.queue))
        state = enter(state, Running(jobs))
        effects = [remember, do.StartTurn(state.ticket, jobs, note)]
    return state, [do.SetAlarm(state.ticket, state.limits.turn_timeout), *effects]


def _adopt(state: Conversation, running: Running, turn: str | None) -> Transition:
    """Learn which turn is ours, and replay what Codex reported before we knew."""
    state = replace(state, phase=replace(running, turn=turn or ANY, early=()))
    effects: list[do.Effect] = []
    for event in running.early:
        state, more = _observe(state, event)
        effects += more
    if isinstance(state.phase, Running):
        state, more = _steer(state, state.phase)
        effects += more
    return state, effects


def _steer(state: Conversation, running: Running) -> Transition:
    """Send queued messages into the turn, if Codex has announced it and it has not ended."""
    effects: list[do.Effect] = []
    if running.is_private:
        typed, rest = q.split(state.queue, lambda job: job.is_private)
        state = replace(state, queue=typed + rest)

    def may_steer(job: Job) -> bool:
        return job.may_steer and (job.is_private or not running.is_private)

    while running.turn and running.turn == state.live and running.takes_steers:
        ready = tuple(takewhile(may_steer, q.next_input(state.queue)))
        if not ready:
            break
        state, jobs, remember = q.batch(state, ready)
        effects += [remember, do.Steer(running.turn, jobs)]
        running = replace(running, sent=running.sent + jobs)
    return replace(state, phase=running), effects


# Ending a turn


def _answer_then_cancel(state: Conversation, finishing: Finishing, result: on.Result) -> Transition:
    changed_files = isinstance(result, on.ChangesCollected) and result.changed_files
    state, effects = _finish(state, finishing, changed_files=changed_files)
    if state.applies_work:
        effects = q.with_postscript(effects, _not_applied(result))
    for by, earlier in finishing.cancels:
        state, more = _cancel(state, by, earlier)
        effects += more
    return state, effects


def _not_applied(result: on.Result) -> str:
    if isinstance(result, on.ChangesCollected | on.TeardownDone):
        return result.not_applied
    cause = _fault_of(result).cause.rstrip(".")
    return f"The changes may be only in this conversation's copy: {cause}."


def _finish(
    state: Conversation, finishing: Finishing, *, changed_files: bool = False
) -> Transition:
    running, ending = finishing.running, finishing.ending
    if ending.status != "completed":
        fault = classify(ending.error, saw_an_image=running.transcript.saw_an_image)
        return _end(state, running, fault)
    if running.repair_step is RepairStep.SHORTEN:
        return shortened(state, running.sent)
    if running.compacts:
        closing = do.Close(running.sent, "completed", "Compacted this conversation.")
        return go_to_next_job(state, do.ReportProviderHealth(None), closing)
    cut = Fault(Severity.PASSING, "a hook ended the turn") if running.cut_by_hook else None
    return _end(state, running, cut, changed_files=changed_files)


def _end(
    state: Conversation, running: Running, fault: Fault | None, *, changed_files: bool = False
) -> Transition:
    answers, unanswered, late = q.divide_turn(
        running, completed=not fault, changed_files=changed_files
    )
    state = q.requeue(state, late)
    tally = do.CountForLoopGuard(running.sent, running.transcript.worked)
    if answers:
        answers.insert(0, do.RepairWorked(running.sent))
    if not running.sent:  # Hooks blocked every input, so the turn says nothing about the provider.
        return go_to_next_job(state, tally)
    if not unanswered:
        return go_to_next_job(state, tally, do.ReportProviderHealth(fault), *answers)
    fault = fault or Fault(Severity.PASSING, "Codex ended the turn without reading the message")
    is_held = fault.severity is Severity.ACCOUNT and not running.transcript.worked
    past = LastAttempt.HELD if is_held else LastAttempt.FAILED
    jobs = tuple(replace(job, past=past) if running.has_read(job) else job for job in unanswered)
    state, effects = repair_thread(state, running, jobs, fault)
    is_over = any(isinstance(effect, do.Close | do.HandBack) and effect.jobs for effect in effects)
    if is_over:  # A retry is the same turn, so it is not counted yet.
        return state, [tally, *answers, *effects]
    return state, [*answers, *effects]


def _block(state: Conversation, running: Running, reason: str) -> Transition:
    """Refuse the input that a hook blocked. That is the first unread one: Codex reads in order."""
    _, unread = q.split(running.sent, running.has_read)
    blocked, _ = q.split(unread, lambda job: job.batch == unread[0].batch)
    _, sent = q.split(running.sent, blocked.__contains__)
    closing = q.close(blocked, "refused", f"A hook blocked this message: {reason}")
    state = replace(state, phase=replace(running, sent=sent, blocked=True))
    return state, [do.CountForLoopGuard(blocked, worked=False), *closing]


def _fault_of(result: on.Result) -> Fault:
    if isinstance(result, on.Failed):
        return result.fault
    return Fault(Severity.PERMANENT, "the work on its files took too long")


# Cancelling and unloading


def _cancel(state: Conversation, by: Request, earlier: Jobs | None = None) -> Transition:
    """Cancel the jobs that the broker stored before the `/cancel`.

    If either has no date, it is enough that we heard the job first. If the `/cancel` has had to
    wait, `earlier` holds those jobs.
    """
    heard_first = None if earlier is None else {job.request.key for job in earlier}

    def affected(job: Job) -> bool:
        if by.spares_others and job.principal != by.asker.sender.principal:
            return False
        sent_at = job.request.sent_at
        if sent_at is None or by.sent_at is None:
            return heard_first is None or job.request.key in heard_first
        return sent_at <= by.sent_at

    # The turn is over, so its answer stands. Only the queue is left to cancel.
    if isinstance(state.phase, Finishing):
        if state.applies_work:
            cancels = (*state.phase.cancels, (by, state.phase.running.sent + state.queue))
            return replace(state, phase=replace(state.phase, cancels=cancels)), []
        state, answers = _finish(state, state.phase)
        state, effects = _cancel(state, by)
        return state, [*answers, *effects]
    if isinstance(state.phase, ReadingPastTurns | RunningCommand):
        held = state.phase.jobs if isinstance(state.phase, ReadingPastTurns) else (state.phase.job,)
        if by.spares_others and not any(map(affected, held)):
            queued, spared = q.split(state.queue, affected)
            return replace(state, queue=spared), [do.CloseCancelled(queued, by)]
        state = q.requeue(state, held)
    queued, spared = q.split(state.queue, affected)
    # `/cancel mine` saves no date, which would cancel other people's late arrivals too.
    date = None if by.spares_others else by.sent_at
    state = replace(state, queue=spared, cancelled_at=max(state.cancelled_at, date or 0))
    noted: list[do.Effect] = [do.SaveCancelTime(state.cancelled_at)] if date else []
    closings: tuple[do.Effect, ...] = (*noted, do.CloseCancelled(queued, by))
    match state.phase:
        case Running() as running:
            answers, unanswered, late = q.divide_turn(running, completed=False)
            sent, later = q.split(unanswered + late, affected)
            if later and not sent:  # The cancel was overtaken: the work in hand came after it.
                state, steers = _steer(state, running)
                return state, [*closings, *steers]
            state = q.requeue(state, q.with_past(later, LastAttempt.UNKNOWN))
            closing = do.CloseCancelled(sent + queued, by)
            return interrupt(state, running.turn, *answers, *noted, closing)
        case Stopping() | EndingProcesses() as phase:
            return replace(state, phase=replace(phase, closings=phase.closings + closings)), []
    return go_to_next_job(state, *closings) if by.spares_others else end_processes(state, *closings)


def _unload(state: Conversation) -> Transition:
    if state.live:
        return state, []
    state = enter(state, Unloading())
    return state, [do.Unload(state.ticket)]


def _keep_unload_timer(state: Conversation, *effects: do.Effect) -> Transition:
    """Carry out the effects, and make sure that a scope loaded only for them unloads again."""
    if state.ticket == 0 or isinstance(state.phase, Unloading | Unloaded):
        return go_to_next_job(state, *effects)
    return state, [*effects]
