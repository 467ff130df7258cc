"""The transitions that follow a fault: a retry, the ladder, a wait for the account, or a notice."""

from dataclasses import replace

from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import queue as q
from connector_codex.host.conversation.faults import Ailment, Fault, Severity
from connector_codex.host.conversation.healing import Attempt, Rung, next_rung
from connector_codex.host.conversation.moves import Step, enter, move_on
from connector_codex.host.conversation.state import Conversation, Jobs, Past, Resting, Running

MAX_DEATHS = 5

_RETRY = "Send it again, or /new if this conversation keeps failing."
_DROPPED = "It has been taken out of the conversation, which can go on."
_ADVICE = {
    Ailment.FULL: f"{_DROPPED} Send less, or attach it as a file.",
    Ailment.TOO_LONG: f"{_DROPPED} Send less, or attach it as a file.",
    Ailment.CONTENT: _DROPPED,
    Ailment.IMAGE: _DROPPED,
    Ailment.MODEL: "Choose another with /model, or ask the operator.",
    Ailment.UNEXPLAINED: f"{_DROPPED} The operator's log has the reason.",
}


def heal(state: Conversation, running: Running, jobs: Jobs, fault: Fault) -> Step:
    """A turn has failed, and these of its jobs are unanswered."""
    ailment, seen = fault.ailment, running.transcript
    if ailment is None or any(job.command for job in jobs):
        return fail(state, jobs, fault)
    is_spoiled = ailment is not Ailment.CRASH or seen.saw_an_image
    has_retries = ailment is Ailment.CRASH and any(
        job.failures < len(state.timing.retries) for job in jobs
    )
    attempt = Attempt(
        rung=running.rung,
        history=state.history,
        requests=len(jobs),
        size=sum(job.request.size for job in jobs),
        acted=seen.acted,
        saw_an_image=seen.saw_an_image,
    )
    if not has_retries and (rung := next_rung(ailment, attempt)):
        jobs = tuple(replace(job, rung=rung, past=Past.DROPPED) for job in jobs)
        spoils = [do.Spoil(rung)] * (is_spoiled and rung is not Rung.AGAIN)
        return move_on(q.requeue(state, jobs), *spoils, do.Remember(jobs), do.Report(fault))
    state, effects = fail(state, jobs, fault)
    strikes = [do.Strike()] * (ailment is not Ailment.CRASH)
    return state, [*[do.Spoil()] * is_spoiled, *strikes, *effects]


def shortened(state: Conversation, jobs: Jobs) -> Step:
    jobs = tuple(replace(job, rung=Rung.SHORTENED) for job in jobs)
    return move_on(q.requeue(state, jobs), do.Remember(jobs))


def fail(state: Conversation, jobs: Jobs, fault: Fault) -> Step:
    if fault.severity is Severity.ACCOUNT:
        state, effects = await_account(q.requeue(state, jobs), fault)
        return state, [do.Report(fault), do.Remember(jobs), *effects]
    delays = state.timing.retries if fault.severity is Severity.PASSING else ()
    lost, kept = q.split(jobs, lambda job: job.failures >= len(delays))
    advice = _ADVICE.get(fault.ailment, _RETRY) if fault.ailment else _RETRY
    text = f"Codex could not answer: {fault.cause.rstrip('.')}. {advice}"
    closing = q.close(lost, "failed", text)
    if not kept:
        return move_on(state, do.Report(fault), *closing)
    delay = delays[max(job.failures for job in kept)]
    kept = tuple(replace(job, failures=job.failures + 1) for job in kept)
    state = enter(q.requeue(state, kept), Resting())
    alarm = do.SetAlarm(state.ticket, delay)
    return state, [do.Report(fault), *closing, do.Remember(kept), do.Release(), alarm]


def await_account(state: Conversation, fault: Fault) -> Step:
    """Anycasts go back, since another peer of the role may have an account that works."""
    state, notices = tell_held(state, fault)
    anycasts, rest = q.split(state.queue, lambda job: job.request.asker.is_anycast)
    effects = [*notices, do.HandBack(anycasts)]
    if not rest:
        return move_on(replace(state, queue=()), *effects)
    state = enter(replace(state, queue=rest), Resting(fault))
    return state, [*effects, do.Release(), do.SetAlarm(state.ticket, None)]


def tell_held(state: Conversation, fault: Fault) -> Step:
    """Once for each listener."""
    know = {job.listener for job in state.queue if job.told}
    untold = tuple(job for job in state.queue if job.listener not in know)
    fresh = tuple(replace(job, told=True) for job in state.queue if not job.told)
    state = replace(state, queue=tuple(replace(job, told=True) for job in state.queue))
    return state, [*[do.TellHeld(untold, fault)] * bool(untold), do.Remember(fresh)]


def die(state: Conversation, jobs: Jobs) -> Step:
    jobs = tuple(replace(job, deaths=job.deaths + 1, past=Past.UNKNOWN) for job in jobs)
    lost, kept = q.split(jobs, lambda job: job.deaths >= MAX_DEATHS)
    text = f"Codex died {MAX_DEATHS} times while working on this. It may be partly done."
    return move_on(q.requeue(state, kept), do.Remember(kept), *q.close(lost, "failed", text))
