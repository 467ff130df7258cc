"""Decides what each mesh message is, and passes it on.

- A piece of an attachment is stored until its request comes. A receipt for files is dropped.
- A DM, an anycast or a mention is a request, and goes to `Admission`.
- A reply to something that the model sent goes back to the scope that sent it, through `Asks`.
- Any other post on a channel is kept as background for that channel's next turn.

Another peer's answers and notices are never requests, or two peers would answer each other for
ever. `outbound/asks` explains the stamps that make an official agent's DMs hard to classify.
"""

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
from connector_codex.protocol import Piece, ReplyMark, RequestOptions
from mesh import ACK, Delivery


@dataclass(frozen=True)
class ClassifiedMessage:
    """A delivery, with what the router has found out about it."""

    delivery: Delivery
    mark: ReplyMark | None
    request: Request
    """The message as a request, whether or not it turns out to be one."""
    known: RequestProgress | None
    is_request: bool
    answers: AnswerTarget | None


@dataclass(frozen=True, kw_only=True)
class Router:
    """Takes each delivery from the sources, and settles those that are not requests."""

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
        """Pass a delivery on.

        A mention in the `backlog`, from before we joined, is only background. A `late` one, which
        came while we were long away, is refused with a notice.
        """
        if (options := RequestOptions.of(delivery.message)) and (options.piece or options.received):
            if options.piece:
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
            with suppress(ValueError):  # A bad piece is dropped, and its request is then refused.
                content = b64decode(piece.base64, validate=True)
                upload = digest(sender, piece.upload)
                self.uploads.add(sender, upload, piece.start, content)

    def _read(self, delivery: Delivery, *, backlog: bool) -> ClassifiedMessage:
        mark = ReplyMark.of(delivery.message)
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
        self, delivery: Delivery, request: Request, mark: ReplyMark | None
    ) -> AnswerTarget | None:
        reply_to, context_id = delivery.message.reply_to, delivery.message.context_id
        if mark and mark.type == "message":
            return None
        if self._may_be_stamped(request, mark):
            return self.asks.awaiting(request, reply_to) if reply_to else None
        return self.asks.answered_by(
            request, [context_id, reply_to, *(mark.covers if mark else ())]
        )

    def _may_be_stamped(self, request: Request, mark: ReplyMark | None) -> bool:
        """Whether the message may be an official agent's DM, which always looks like a reply."""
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
        """Give a request to another scope as well, if it answers what that scope sent."""
        request = reading.request
        if asked is None or asked.scope == request.scope or request.command:
            return
        if self.people.admits(request.asker.sender.principal):
            self.asks.receive(asked, request, reading.mark)

    def _cancels_open_work(self, request: Request) -> bool:
        """Whether this is a `/cancel` of work that has resumed. Such a cancel is never too old."""
        return request.command is commands.Cancel and self.admission.has_open_work(request.scope)


def _continues_conversation(request: Request, answers: AnswerTarget) -> bool:
    """Whether this is a person's reply in their own scope, which still expects an answer."""
    return answers.scope == request.scope and not (request.asker.sender.is_agent or answers.pending)
