"""Decides what each message is: a request, an answer to one of our scopes, or only talk."""

from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass

from connector_codex import commands
from connector_codex.host.access import AccessRules
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.inbound.parsing import MessageParser
from connector_codex.host.loop_guard import LoopGuard
from connector_codex.host.outbound.asks import AnswerTarget, Asks
from connector_codex.host.request import Request, digest
from connector_codex.host.store.background import Background
from connector_codex.host.store.requests import RequestProgress
from connector_codex.host.store.uploads import Uploads
from connector_codex.protocol import Mark, Piece, RequestOptions
from mesh import ACK, Delivery


@dataclass(frozen=True)
class ClassifiedMessage:
    """What a message is to us."""

    delivery: Delivery
    mark: Mark | None
    request: Request
    """The request that it would be."""
    known: RequestProgress | None
    is_request: bool
    answers: AnswerTarget | None


@dataclass(frozen=True, kw_only=True)
class Router:
    parser: MessageParser
    admission: Admission
    uploads: Uploads
    asks: Asks
    background: Background
    loop_guard: LoopGuard
    people: AccessRules
    quiet: frozenset[str]
    muted: frozenset[str]

    def route(self, delivery: Delivery, *, backlog: bool = False, late: bool = False) -> None:
        """A mention in the `backlog` from before we joined is only talk. A `late` one is told."""
        if (options := RequestOptions.of(delivery.message)) and options.piece:
            self._keep(options.piece, delivery.sender)
            delivery.settle(ACK)
            return
        reading = self._read(delivery, backlog=backlog)
        if reading.known:
            self.admission.admit_copy(reading.known, reading.request, delivery)
        elif reading.is_request:
            self._share_answer(reading, self._use_stamp(reading) or reading.answers)
            request = reading.request
            late = late and not self._cancels_open_work(request)
            if late and not request.command and self.people.admits(delivery.sender):
                self.background.keep(request.scope, request)
            self.admission.admit(request, delivery, late=late)
        else:
            self._use_stamp(reading)
            self._keep_as_background(reading)
            delivery.settle(ACK)

    def _keep(self, piece: Piece, sender: str) -> None:
        if self.people.admits(sender):
            with suppress(ValueError):  # Its request will find it missing.
                content = b64decode(piece.base64, validate=True)
                upload = digest(sender, piece.upload)
                self.uploads.add(sender, upload, piece.start, content)

    def _read(self, delivery: Delivery, *, backlog: bool) -> ClassifiedMessage:
        mark = Mark.of(delivery.message)
        request = self.parser.request(delivery, mark)
        channel, answers = request.asker.route.channel, self._answered(delivery, request, mark)
        if (mark and mark.type != "message") or channel in self.muted:
            is_request = False
        elif channel:
            is_request = delivery.mentions_us and (not backlog or self._cancels_open_work(request))
        else:
            # An answer such as "/status returns 200" is no command.
            is_a_command = bool(request.command) and not request.usage_error
            is_request = is_a_command or not answers or _continues_conversation(request, answers)
        known = self.admission.knows(request.key)
        return ClassifiedMessage(delivery, mark, request, known, is_request, answers)

    def _answered(
        self, delivery: Delivery, request: Request, mark: Mark | None
    ) -> AnswerTarget | None:
        reply_to, context_id = delivery.message.reply_to, delivery.message.context_id
        if mark and mark.type == "message":
            return None
        if self._may_be_stamped(request, mark):
            return self.asks.awaiting(request, reply_to) if reply_to else None
        return self.asks.answered_by(
            request, [context_id, reply_to, *(mark.covers if mark else ())]
        )

    def _may_be_stamped(self, request: Request, mark: Mark | None) -> bool:
        """Whether it could be an official agent's DM, which looks like an answer whatever it is."""
        asker = request.asker
        return not (mark or asker.route.channel or self.people.is_person(asker.sender.principal))

    def _use_stamp(self, reading: ClassifiedMessage) -> AnswerTarget | None:
        request, stamp = reading.request, reading.delivery.message.reply_to
        if stamp and self._may_be_stamped(request, reading.mark):
            return self.asks.use_stamp(request, stamp)
        return None

    def _keep_as_background(self, reading: ClassifiedMessage) -> None:
        said, mark = self.parser.said(reading.delivery), reading.mark
        sender, channel = said.asker.sender, said.asker.route.channel
        is_progress = mark is not None and mark.type == "progress"
        if is_progress or channel in self.muted or not self.people.admits(sender.principal):
            return
        if reading.answers:
            self.asks.receive(reading.answers, said, mark)
        if channel:
            if reading.delivery.source == "live" and not (mark or sender.is_agent):
                self.loop_guard.reset(reading.request.scope)
            if channel not in self.quiet:
                self.background.keep(reading.request.scope, said)

    def _share_answer(self, reading: ClassifiedMessage, asked: AnswerTarget | None) -> None:
        """A request of its own scope may also answer what another scope posted or asked."""
        request = reading.request
        if asked is None or asked.scope == request.scope or request.command:
            return
        if self.people.admits(request.asker.sender.principal):
            self.asks.receive(asked, request, reading.mark)

    def _cancels_open_work(self, request: Request) -> bool:
        """Work resumes however long we were away, so its cancel is never too old."""
        return request.command is commands.Cancel and self.admission.has_open_work(request.scope)


def _continues_conversation(request: Request, answers: AnswerTarget) -> bool:
    """A person who replies within their own conversation still expects an answer."""
    return answers.scope == request.scope and not (request.asker.sender.is_agent or answers.pending)
