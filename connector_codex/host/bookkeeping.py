"""A conversation's effects on the outbox, the journal and the peer's counts."""

from connector_codex.host.conversation import events as v
from connector_codex.host.conversation.faults import USAGE_LIMIT, Fault
from connector_codex.host.conversation.jobs import Jobs, askers_of
from connector_codex.host.request import Request
from connector_codex.host.services import Services


async def keep_books(effect: v.Bookkeeping, scope: str, services: Services) -> None:
    outbox = services.outbox
    match effect:
        case v.Answer(jobs, text, changed_files):
            await outbox.answer(askers_of(jobs), text, changed_files=changed_files)
        case v.Close(jobs, outcome, text):
            outbox.close(askers_of(jobs), outcome, text)
        case v.CloseCancelled(jobs, by):
            _close_cancelled(jobs, by, services)
        case v.TellHeld(jobs, fault):
            outbox.remark(askers_of(jobs), "notice", _held(fault, services.chosen_model(scope)))
        case v.TellWaiting(jobs):
            people = [asker for asker in askers_of(jobs) if not asker.is_agent]
            outbox.remark(people, "progress", f"This is waiting for {services.slots.shortage}.")
        case v.Remember(jobs):
            services.journal.remember(jobs)
        case v.HandBack(jobs):
            keys = [job.request.key for job in jobs]
            services.journal.park(keys)
            # The peer goes on pulling anycasts while only this scope's model is at its limit.
            delay = services.health.limit_lasts(services.chosen_model(scope))
            await services.deliveries.hand_back(keys, delay=delay)
        case v.Tally(jobs, worked):
            if worked or not all(asker.is_agent for asker in askers_of(jobs)):
                services.loop_guard.reset(scope)
            elif jobs:
                services.loop_guard.count(scope)
        case v.Report(fault):
            services.health.report(fault, services.chosen_model(scope))


def _held(fault: Fault, model: str | None) -> str:
    text = f"I cannot work just now: {fault.cause}. Your request is kept and will be retried."
    if model and fault is USAGE_LIMIT:
        text += f" If the limit is on {model} alone, you can /cancel, then /model default."
    return text


def _close_cancelled(jobs: Jobs, by: Request, services: Services) -> None:
    if any(job.batch for job in jobs):
        services.journal.update_scope(by.scope, cancel_untold=True)
    text = f"Cancelled {len(jobs)} request{'s' * (len(jobs) > 1)}."
    askers = [*askers_of(jobs), by.asker]
    services.outbox.close_as_one(askers, "cancelled", text if jobs else "Nothing was in hand.")
