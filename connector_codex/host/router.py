"""Decides what each message is: a request, a command, an answer to a scope, or only talk."""

import structlog

from connector_codex.host import commands, framing
from connector_codex.host import vocabulary as v
from connector_codex.host.jobs import MAX_TEXT, Job
from connector_codex.host.journal import Known
from connector_codex.host.loops import Verdict
from connector_codex.host.naming import key_of, scope_of
from connector_codex.host.requests import Asker, Command, Request, parse_command
from connector_codex.host.scope import StatusAsked
from connector_codex.host.scopes import Scopes
from connector_codex.host.services import Services
from connector_codex.marks import Mark
from mesh import Channel, Delivery, Role

log = structlog.get_logger()

MAX_OPEN = 200
"""Requests in one scope."""

_NOT_ADMITTED = "This peer takes no requests from you. Its operator can add you to --allow-from."


class Router:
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

    async def route(self, delivery: Delivery, *, stale: bool = False) -> None:
        """A `stale` mention is only talk."""
        known = self._services.journal.find(key_of(delivery))
        if known:
            await self._route_copy(delivery, known)
        elif request := self._request_in(delivery, stale):
            await self._admit(request, delivery)
        else:
            await delivery.ack()

    def is_new_work(self, delivery: Delivery) -> bool:
        """Whether routing it could leave it open for as long as a turn takes."""
        mark, (command, _) = Mark.of(delivery.message), self._command_in(delivery)
        return not (
            (command and command.immediate)
            or (mark and mark.type != "message")
            or self._services.journal.find(key_of(delivery))
            or self._services.correspondence.answered_by(delivery)
        )

    def refuse(self, delivery: Delivery, why: str) -> None:
        request = self._request(delivery, Mark.of(delivery.message))
        self._record(request, delivery)
        self._services.outbox.close([request.asker], "refused", why)

    async def _route_copy(self, delivery: Delivery, known: Known) -> None:
        services, key = self._services, key_of(delivery)
        scope = known.job.request.scope if known.job else scope_of(delivery)
        services.deliveries.hold(key, scope, delivery)
        if known.done:
            await services.deliveries.settle([key], known.outcome)
        elif known.job is None:
            services.outbox.look_again()
        elif known.parked:
            services.journal.park([key], parked=False)
            self._dispatch_unless_overtaken(known.job)

    def _request_in(self, delivery: Delivery, stale: bool) -> Request | None:
        """The request that the message is. Anything else is put where it belongs."""
        services, mark = self._services, Mark.of(delivery.message)
        channel = delivery.address.name if isinstance(delivery.address, Channel) else None
        is_reply = mark is not None and mark.type != "message"
        directed = not is_reply and (channel is None or (delivery.mentions_us and not stale))
        request = self._request(delivery, mark)
        if channel in services.settings.muted:
            return None
        if not services.people.admits(delivery.sender) or (directed and request.command):
            return request if directed else None
        if (mark is None or is_reply) and (sent := services.correspondence.answered_by(delivery)):
            # A person who carries on their own conversation still expects an answer.
            carries_on = sent.scope == request.scope and not request.asker.is_agent
            if not (directed and (channel or (carries_on and not sent.enquiry))):
                services.correspondence.receive(sent, delivery, mark)
                directed = False
        if channel and not directed:
            self._overhear(request, delivery, mark)
        return request if directed else None

    def _overhear(self, talk: Request, delivery: Delivery, mark: Mark | None) -> None:
        services = self._services
        if mark is None and not talk.asker.is_agent and delivery.source == "live":
            services.loop_guard.reset(talk.scope)
        is_progress = mark is not None and mark.type == "progress"
        if not is_progress and talk.asker.channel not in services.settings.quiet:
            services.context.keep(talk.scope, delivery)

    async def _admit(self, request: Request, delivery: Delivery) -> None:
        self._record(request, delivery)
        if request.command and request.command.immediate and self._is_admitted(request):
            self._dispatch(Job(request))
        elif await self._stop_loop(request, delivery):
            pass
        elif why := self._over_a_limit(request):
            self._services.outbox.close([request.asker], "refused", why)
        else:
            self._dispatch_unless_overtaken(Job(request))

    async def _stop_loop(self, request: Request, delivery: Delivery) -> bool:
        services, asker, guard = self._services, request.asker, self._services.loop_guard
        # A refusal draws a bot's reply just as an answer does. It must not pause a channel.
        stranger = not self._is_admitted(request)
        scope = f"dm:{asker.principal}" if stranger else request.scope
        verdict = guard.judge(scope, from_agent=asker.is_agent)
        if verdict is Verdict.OPEN:
            if stranger and asker.is_agent:
                guard.count(scope)
            return False
        if not stranger:
            services.context.keep(scope, delivery)
        if verdict is Verdict.PAUSING:
            services.outbox.close([asker], "refused", guard.notice)
        else:
            await services.outbox.drop([asker], "refused")
        return True

    def _over_a_limit(self, request: Request) -> str | None:
        if len(request.text) > MAX_TEXT:
            return f"That is over the limit of {MAX_TEXT:,} characters. Send less, or name a file."
        if self._services.journal.open_count(request.scope) > MAX_OPEN:
            return f"{MAX_OPEN} requests are open here already. Wait for them, or /cancel."
        return None

    def _dispatch_unless_overtaken(self, job: Job) -> None:
        """An anycast or a redelivery can reach us after the cancel that was meant for it."""
        request = job.request
        cancelled_at = self._services.journal.scope(request.scope).cancelled_at
        if request.stored_at and request.came_before(cancelled_at):
            self._services.outbox.close([request.asker], "cancelled", "Cancelled 1 request.")
        else:
            self._dispatch(job)

    def _record(self, request: Request, delivery: Delivery) -> None:
        self._services.journal.record(request)
        self._services.deliveries.hold(request.key, request.scope, delivery)
        log.info("request.received", key=request.key, scope=request.scope, size=len(request.text))

    def _dispatch(self, job: Job) -> None:
        services, request = self._services, job.request
        if not self._is_admitted(request):
            services.outbox.close([request.asker], "refused", _NOT_ADMITTED)
            return
        match request.command:
            case Command.CANCEL:
                cancelled_at = services.journal.scope(request.scope).cancelled_at
                if request.stored_at and request.stored_at > cancelled_at:
                    services.journal.update_scope(request.scope, cancelled_at=request.stored_at)
                self._scopes.post(request.scope, v.Cancelled(request))
            case Command.STATUS:
                self._scopes.post(request.scope, StatusAsked(request))
            case Command.HELP:
                services.outbox.close([request.asker], "completed", commands.HELP)
            case Command.APPROVE | Command.DENY:
                services.approvals.decide(request)
            case _:
                self._scopes.post(request.scope, v.Arrived((job,)))

    def _is_admitted(self, request: Request) -> bool:
        people, principal = self._services.people, request.asker.principal
        decides = request.command in (Command.APPROVE, Command.DENY)
        return people.admits(principal) or (decides and people.is_operator(principal))

    def _command_in(self, delivery: Delivery) -> tuple[Command | None, str]:
        text = framing.well_formed(delivery.message.text)
        return parse_command(text, self._services.client.member.name)

    def _request(self, delivery: Delivery, mark: Mark | None) -> Request:
        message, address = delivery.message, delivery.address
        command, argument = self._command_in(delivery)
        if mark and command in (Command.APPROVE, Command.DENY):
            command = None  # A model wrote it, perhaps at a stranger's bidding.
        return Request(
            scope=scope_of(delivery, mark.origin if mark else None),
            asker=Asker(
                key=key_of(delivery),
                id=message.id,
                principal=delivery.sender,
                name=framing.clip(framing.well_formed(message.sender.name), 128),
                channel=address.name if isinstance(address, Channel) else None,
                context_id=message.context_id,
                is_agent=self._services.people.is_agent(delivery.sender),
                anycast=isinstance(address, Role),
            ),
            text=argument if command else framing.entry(delivery),
            command=command,
            stored_at=None if isinstance(address, Channel) else delivery.sent_at,
        )
