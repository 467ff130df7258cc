"""Decides what each message is: a request, an answer to one of our scopes, or only talk."""

from dataclasses import dataclass

from connector_codex.host.asks import Sent
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.naming import key_of, scope_of
from connector_codex.host.request import Asker, Command, Request, parse_command
from connector_codex.host.scopes import prompt as framing
from connector_codex.host.services import Services
from connector_codex.host.store.requests import Known
from connector_codex.protocol import Mark
from mesh import Channel, Delivery, Role


@dataclass(frozen=True)
class Reading:
    """What a message is to us."""

    delivery: Delivery
    mark: Mark | None
    request: Request
    """The request that it would be."""
    known: Known | None
    is_request: bool
    answers: Sent | None

    @property
    def is_new_work(self) -> bool:
        """Whether it could stay open for as long as a turn takes."""
        return self.is_request and not (self.known or self.request.immediate)


class Router:
    def __init__(self, services: Services, admission: Admission) -> None:
        self._services = services
        self._admission = admission

    async def route(self, delivery: Delivery, *, stale: bool = False, stuck: bool = False) -> None:
        """A `stale` mention is only talk. While we are `stuck`, new work is refused."""
        reading = self.read(delivery, stale=stale)
        if reading.known:
            await self._admission.admit_copy(reading.known, reading.request, delivery)
        elif reading.is_request:
            self._share_answer(reading)
            await self._admission.admit(reading.request, delivery, stuck=stuck)
        else:
            self._overhear(reading)
            await delivery.ack()

    def read(self, delivery: Delivery, *, stale: bool = False) -> Reading:
        mark = Mark.of(delivery.message)
        request = self._as_request(delivery, mark)
        answers = None
        if not (mark and mark.type == "message"):
            answers = self._services.correspondence.answered_by(delivery)
        if (mark and mark.type != "message") or self._is_muted(request):
            is_request = False
        elif request.asker.channel:
            is_request = delivery.mentions_us and (not stale or self._cancels_open_work(request))
        else:
            is_request = bool(request.command) or not answers or _carries_on(request, answers)
        known = self._services.journal.find(request.key)
        return Reading(delivery, mark, request, known, is_request, answers)

    def _overhear(self, reading: Reading) -> None:
        services, talk, mark = self._services, reading.request, reading.mark
        is_progress = mark is not None and mark.type == "progress"
        if is_progress or self._is_muted(talk) or not services.people.admits(talk.asker.principal):
            return
        if reading.answers:
            services.correspondence.receive(reading.answers, reading.delivery, mark)
        if talk.asker.channel:
            if talk.live and not (mark or talk.asker.is_agent):
                services.loop_guard.reset(talk.scope)
            if talk.asker.channel not in services.settings.quiet:
                services.context.keep(talk.scope, reading.delivery)

    def _share_answer(self, reading: Reading) -> None:
        """A mention is its channel's request, but may also answer what another scope posted."""
        request, sent = reading.request, reading.answers
        if sent is None or sent.scope == request.scope or request.command:
            return
        if self._services.people.admits(request.asker.principal):
            self._services.correspondence.receive(sent, reading.delivery, reading.mark)

    def _is_muted(self, request: Request) -> bool:
        return request.asker.channel in self._services.settings.muted

    def _cancels_open_work(self, request: Request) -> bool:
        """Work resumes however long we were away, so its cancel is never too old."""
        is_cancel = request.command is Command.CANCEL
        return is_cancel and self._services.journal.open_count(request.scope) > 0

    def _as_request(self, delivery: Delivery, mark: Mark | None) -> Request:
        message, address = delivery.message, delivery.address
        our_name = self._services.client.member.name
        command, argument = parse_command(framing.well_formed(message.text), our_name)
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
            sent_at=delivery.sent_at,
            live=delivery.source == "live",
        )


def _carries_on(request: Request, answers: Sent) -> bool:
    """A person who replies within their own conversation still expects an answer."""
    return answers.scope == request.scope and not (request.asker.is_agent or answers.enquiry)
