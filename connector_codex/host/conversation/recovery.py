"""The transitions that follow a fault: a retry, a repair, a wait for the account, or a notice."""

from dataclasses import replace

from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import queue as q
from connector_codex.host.conversation.faults import Fault, Severity, ThreadRejection
from connector_codex.host.conversation.phase_changes import Transition, enter, go_to_next_job
from connector_codex.host.conversation.repair_steps import (
    FailedAttempt,
    RepairStep,
    next_repair_step,
)
from connector_codex.host.conversation.state import (
    AwaitingRetry,
    Conversation,
    Jobs,
    LastAttempt,
    Running,
)

MAX_DEATHS = 5

_RETRY = "Send it again, or /new if this conversation keeps failing."
_DROPPED = "It has been taken out of the conversation, which can go on."
_ADVICE = {
    ThreadRejection.FULL: f"{_DROPPED} Send less, or attach it as a file.",
    ThreadRejection.TOO_LONG: f"{_DROPPED} Send less, or attach it as a file.",
    ThreadRejection.CONTENT: _DROPPED,
    ThreadRejection.IMAGE: _DROPPED,
    ThreadRejection.MODEL: "Choose another with /model, or ask the operator.",
    ThreadRejection.UNEXPLAINED: f"{_DROPPED} The operator's log has the reason.",
}


def repair_thread(state: Conversation, running: Running, jobs: Jobs, fault: Fault) -> Transition:
    """Handle a failed turn's unanswered jobs: requeue them on the next repair step, or fail."""
    rejection, seen = fault.rejection, running.transcript
    if rejection is None or any(job.command for job in jobs):
        return fail(state, jobs, fault)
    must_drop_turns = rejection is not ThreadRejection.CRASH or seen.saw_an_image
    has_retries = rejection is ThreadRejection.CRASH and any(
        job.failures < len(state.timing.retries) for job in jobs
    )
    attempt = FailedAttempt(
        repair_step=running.repair_step,
        history=state.history,
        requests=len(jobs),
        size=sum(job.request.size for job in jobs),
        acted=seen.acted,
        saw_an_image=seen.saw_an_image,
    )
    repairs: list[do.Effect] = []
    if not has_retries and (repair_step := next_repair_step(rejection, attempt)):
        jobs = tuple(
            replace(job, repair_step=repair_step, past=LastAttempt.DROPPED) for job in jobs
        )
        if must_drop_turns and repair_step is not RepairStep.AGAIN:
            repairs.append(do.DropFailedTurns(repair_step))
        return go_to_next_job(
            q.requeue(state, jobs), *repairs, do.SaveAttempts(jobs), do.ReportProviderHealth(fault)
        )
    if must_drop_turns:
        repairs.append(do.DropFailedTurns())
    if rejection is not ThreadRejection.CRASH:
        repairs.append(do.RepairFailed())
    state, effects = fail(state, jobs, fault)
    return state, [*repairs, *effects]


def shortened(state: Conversation, jobs: Jobs) -> Transition:
    """Requeue the jobs for which the thread has just been compacted."""
    jobs = tuple(replace(job, repair_step=RepairStep.SHORTENED) for job in jobs)
    return go_to_next_job(q.requeue(state, jobs), do.SaveAttempts(jobs))


def fail(state: Conversation, jobs: Jobs, fault: Fault) -> Transition:
    """Hold the jobs for the account, retry them later, or close them, as the fault needs."""
    if fault.severity is Severity.ACCOUNT:
        state, effects = await_account(q.requeue(state, jobs), fault)
        return state, [do.ReportProviderHealth(fault), do.SaveAttempts(jobs), *effects]
    delays = state.timing.retries if fault.severity is Severity.PASSING else ()
    lost, kept = q.split(jobs, lambda job: job.failures >= len(delays))
    advice = _ADVICE.get(fault.rejection, _RETRY) if fault.rejection else _RETRY
    text = f"Codex could not answer: {fault.cause.rstrip('.')}. {advice}"
    closing = q.close(lost, "failed", text)
    if not kept:
        return go_to_next_job(state, do.ReportProviderHealth(fault), *closing)
    delay = delays[max(job.failures for job in kept)]
    kept = tuple(replace(job, failures=job.failures + 1) for job in kept)
    state = enter(q.requeue(state, kept), AwaitingRetry())
    alarm = do.SetAlarm(state.ticket, delay)
    return state, [
        do.ReportProviderHealth(fault),
        *closing,
        do.SaveAttempts(kept),
        do.ReleaseSlot(),
        alarm,
    ]


def await_account(state: Conversation, fault: Fault) -> Transition:
    """Wait out an outage. Anycasts go back, since another peer's account may work."""
    state, notices = tell_held(state, fault)
    anycasts, rest = q.split(state.queue, lambda job: job.request.asker.is_anycast)
    effects = [*notices, do.HandBack(anycasts)]
    if not rest:
        return go_to_next_job(replace(state, queue=()), *effects)
    state = enter(replace(state, queue=rest), AwaitingRetry(fault))
    return state, [*effects, do.ReleaseSlot(), do.SetAlarm(state.ticket, None)]


def tell_held(state: Conversation, fault: Fault) -> Transition:
    """Tell each listener, once, that their queued requests wait for the account."""
    know = {job.listener for job in state.queue if job.told}
    untold = tuple(job for job in state.queue if job.listener not in know)
    fresh = tuple(replace(job, told=True) for job in state.queue if not job.told)
    state = replace(state, queue=tuple(replace(job, told=True) for job in state.queue))
    if untold:
        return state, [do.TellAccountDown(untold, fault), do.SaveAttempts(fresh)]
    return state, [do.SaveAttempts(fresh)]


def retry_after_death(state: Conversation, jobs: Jobs) -> Transition:
    """Requeue the jobs that Codex died on, unless it has done so too often."""
    jobs = tuple(replace(job, deaths=job.deaths + 1, past=LastAttempt.UNKNOWN) for job in jobs)
    lost, kept = q.split(jobs, lambda job: job.deaths >= MAX_DEATHS)
    text = f"Codex died {MAX_DEATHS} times while working on this. It may be partly done."
    return go_to_next_job(
        q.requeue(state, kept), do.SaveAttempts(kept), *q.close(lost, "failed", text)
    )
