"""Takes a request on: journals it, and then refuses it or passes it to its scope."""

import structlog

from connector_codex.host.conversation import events as v
from connector_codex.host.conversation.jobs import MAX_TEXT, Job
from connector_codex.host.inbound.loops import Verdict
from connector_codex.host.request import Command, Request
from connector_codex.host.scopes import commands
from connector_codex.host.scopes.runner import Scopes
from connector_codex.host.scopes.scope import StatusAsked
from connector_codex.host.services import Services
from connector_codex.host.store.requests import Known
from mesh import Delivery

log = structlog.get_logger()

MAX_OPEN = 200
"""Requests in one scope."""

_STRANGER = "This peer takes no requests from you. Its operator can add you to --allow-from."
_TOO_LONG = f"That is over the limit of {MAX_TEXT:,} characters. Send less, or name a file."
_CROWDED = f"{MAX_OPEN} requests are open here already. Wait for them, or /cancel."
_STUCK = "This peer's inbox is full, and its work is not moving. Ask again later."


class Admission:
    def __init__(self, services: Services, scopes: Scopes) -> None:
        self._services = services
        self._scopes = scopes

    def resume(self) -> None:
        """Take up what was open when the peer last ran, in its order, so a cancel finds its work.

        An anycast waits until the broker gives it to us again: another peer may have it by now.
        """
        for job in self._services.journal.open_jobs():
            if job.request.asker.anycast:
                self._services.journal.park([job.request.key])
            else:
                self._dispatch(job)

    async def admit(self, request: Request, delivery: Delivery, *, stuck: bool) -> None:
        services = self._services
        services.journal.record(request)
        services.deliveries.hold(request.key, request.scope, delivery)
        log.info("request.received", key=request.key, scope=request.scope, size=len(request.text))
        refusal = self._refusal(request, stuck)
        if await self._is_a_loop(request, delivery, gets_no_turn=bool(refusal or request.command)):
            return
        if refusal:
            services.outbox.close([request.asker], "refused", refusal)
        else:
            self._dispatch_unless_overtaken(Job(request))

    async def admit_copy(self, known: Known, request: Request, delivery: Delivery) -> None:
        services = self._services
        services.deliveries.hold(request.key, request.scope, delivery)
        if known.done:
            await services.deliveries.settle([request.key], known.outcome)
        elif known.job is None:
            services.outbox.look_again()
        elif known.parked:
            services.journal.park([request.key], parked=False)
            self._dispatch_unless_overtaken(known.job)

    def _refusal(self, request: Request, stuck: bool) -> str | None:
        if self._is_from_a_stranger(request):
            return _STRANGER
        if request.immediate:
            return None
        if len(request.text) > MAX_TEXT:
            return _TOO_LONG
        if self._services.journal.open_count(request.scope) > MAX_OPEN:
            return _CROWDED
        return _STUCK if stuck else None

    async def _is_a_loop(self, request: Request, delivery: Delivery, *, gets_no_turn: bool) -> bool:
        """Close the request if its scope is paused. A notice draws a bot's reply as answers do."""
        services, asker, guard = self._services, request.asker, self._services.loop_guard
        stranger = self._is_from_a_stranger(request)
        if request.command is Command.CANCEL and not stranger:
            return False
        scope = f"dm:{asker.principal}" if stranger else request.scope  # It pauses no channel.
        verdict = guard.judge(scope, from_agent=asker.is_agent)
        if verdict is Verdict.OPEN:
            # A teammate's flood or polling is no loop, and each message of it must be told.
            if asker.is_agent and (stranger or (gets_no_turn and delivery.message.reply_to)):
                guard.count(scope)
            return False
        if not stranger:
            services.context.keep(scope, delivery)
        if verdict is Verdict.PAUSING:
            services.outbox.close([asker], "refused", guard.notice)
        else:
            await services.outbox.drop([asker], "refused")
        return True

    def _dispatch_unless_overtaken(self, job: Job) -> None:
        """An anycast or a redelivery can reach us after the cancel that was meant for it."""
        request = job.request
        cancelled_at = self._services.journal.scope(request.scope).cancelled_at
        if request.sent_at <= cancelled_at and not (request.live or request.immediate):
            if job.batch:
                self._services.journal.update_scope(request.scope, cancel_untold=True)
            self._services.outbox.close([request.asker], "cancelled", "Cancelled 1 request.")
        else:
            self._dispatch(job)

    def _dispatch(self, job: Job) -> None:
        services, request = self._services, job.request
        match request.command:
            case _ if self._is_from_a_stranger(request):  # The list may be tighter than it was.
                services.outbox.close([request.asker], "refused", _STRANGER)
            case Command.CANCEL:
                if request.sent_at > services.journal.scope(request.scope).cancelled_at:
                    services.journal.update_scope(request.scope, cancelled_at=request.sent_at)
                self._scopes.post(request.scope, v.Cancelled(request))
            case Command.STATUS:
                self._scopes.post(request.scope, StatusAsked(request))
            case Command.HELP:
                services.outbox.close([request.asker], "completed", commands.HELP)
            case Command.APPROVE | Command.DENY:
                services.approvals.decide(request)
            case _:
                self._scopes.post(request.scope, v.Arrived((job,)))

    def _is_from_a_stranger(self, request: Request) -> bool:
        people, principal = self._services.people, request.asker.principal
        decides = request.command in (Command.APPROVE, Command.DENY)
        return not (people.admits(principal) or (decides and people.is_operator(principal)))
