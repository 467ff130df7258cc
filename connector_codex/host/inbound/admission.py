"""Takes a request on, from any source: refuses it, or journals it and passes it to its scope."""

from dataclasses import dataclass
from typing import assert_never

import structlog

from connector_codex import commands
from connector_codex.host.access import AccessRules
from connector_codex.host.capacity.budget import Budget
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.state import Job
from connector_codex.host.inbound.listing import ConversationList
from connector_codex.host.loop_guard import LoopGuard, LoopState
from connector_codex.host.outbound.approvals import Approvals
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import MAX_TEXT, AttachedImage, Request, ScopeId
from connector_codex.host.scopes.loaded import LoadedScopes
from connector_codex.host.store.background import Background
from connector_codex.host.store.requests import RequestProgress, Requests
from connector_codex.host.store.uploads import Uploads
from connector_codex.protocol import over_the_limit
from mesh import Delivery

log = structlog.get_logger()

MAX_OPEN = 200
"""The most requests that may be open in one scope."""
MAX_BACKLOG = 5_000
"""The most requests that may be open in all scopes together."""

_STRANGER = "This peer takes no requests from you. Its operator can add you to --allow-from."
_REVOKED = "This peer takes no requests from you, since your invitation was revoked."
_TOO_LONG = f"That is over the limit of {MAX_TEXT:,} characters. Send less, or name a file."
_SCOPE_FULL = f"{MAX_OPEN} requests are open here already. Wait for them, or /cancel."
_TOO_LATE = "I was away for over an hour after you wrote this. Ask again if you still want it."
_BACKLOG_FULL = f"This peer has {MAX_BACKLOG:,} requests open already. Ask again later."
_INCOMPLETE = (
    "An attachment did not arrive whole, or too many are waiting here. "
    "Send it again once your other requests are answered."
)
_NO_IMAGE = "An attached image is not a PNG, JPEG, GIF or WebP. Convert it, or send it as a file."


@dataclass(frozen=True, kw_only=True)
class Admission:
    """The one way in for a request. No method waits, so each admission is one atomic step."""

    requests: Requests
    uploads: Uploads
    background: Background
    deliveries: Deliveries
    outbox: Outbox
    approvals: Approvals
    people: AccessRules
    loop_guard: LoopGuard
    budget: Budget
    listing: ConversationList
    scopes: LoadedScopes

    def knows(self, key: str) -> RequestProgress | None:
        return self.requests.find(key)

    def has_open_work(self, scope: ScopeId) -> bool:
        return self.requests.open_count(scope) > 0

    def resume(self) -> None:
        """Take up what was open when the peer last ran, in order, so a cancel finds its work."""
        for job in self.requests.open_jobs():
            self.deliveries.expect(job.request.key, job.request.scope)
            self._dispatch(job)

    def admit(
        self, request: Request, delivery: Delivery | None = None, *, late: bool = False
    ) -> None:
        """Refuse a new request, or journal and dispatch it. Only a mesh message has a delivery."""
        refusal = self._refusal(request) or (_TOO_LATE if late else None)
        if refusal:  # A refused request is not journalled, so its attachments go now.
            self.uploads.discard(request)
        else:
            with self.uploads.claiming(request):
                self.requests.record(request)
        if delivery:
            self.deliveries.hold(request, delivery)
        else:
            self.deliveries.expect(request.key, request.scope)
        log.info("request.received", key=request.key, scope=str(request.scope), size=request.size)
        is_an_echo = bool((refusal or request.command) and delivery and delivery.message.reply_to)
        if self._is_a_loop(request, is_an_echo=is_an_echo):
            return
        if refusal:
            self.outbox.close([request.asker], "refused", refusal)
            return
        if warning := self.listing.warning_for(request):
            self.outbox.remark([request.asker], "notice", warning)
        self._dispatch(Job.of(request))

    def admit_copy(self, known: RequestProgress, request: Request, delivery: Delivery) -> None:
        """Handle another delivery of a request that the journal already knows."""
        self.deliveries.hold(request, delivery)
        is_a_post = request.command is commands.Cancel and request.asker.route.channel
        is_for_all = is_a_post and not request.spares_others
        if is_for_all and request.sent_at and known.outcome == "cancelled":
            self.scopes.post(request.scope, on.CancelTimeLearned(request.sent_at))
        if known.done:
            self.deliveries.settle([request.key], known.outcome)
        elif known.outcome:
            self.outbox.retry_withheld()
        elif known.parked:
            self.deliveries.take_back(request.key)
            self._dispatch(self.requests.job(request.key))

    def _refusal(self, request: Request) -> str | None:
        if refusal := self._refusal_of_the_sender(request):
            return refusal
        if flaw := request.flaw or self._flaw_in_attachments(request):
            return flaw
        if request.immediate:
            return None
        excess = self.budget.exceeded_by(request.asker.sender) if Job(request).costs else None
        if excess and not excess.hands_back(request):
            return excess.reason
        if request.size > MAX_TEXT:
            return _TOO_LONG
        if self.requests.open_count(request.scope) >= MAX_OPEN:
            return _SCOPE_FULL
        return _BACKLOG_FULL if self.requests.backlog() >= MAX_BACKLOG else None

    def _flaw_in_attachments(self, request: Request) -> str | None:
        too_much = over_the_limit([part.size for part in request.attachments])
        if too_much and request.asker.route.limits_attachments:
            return too_much
        for part in request.attachments:
            if not self.uploads.is_whole(part.upload, part.size):
                return _INCOMPLETE
            if isinstance(part, AttachedImage) and not self.uploads.image_type(part.upload):
                return _NO_IMAGE
        return None

    def _is_a_loop(self, request: Request, *, is_an_echo: bool) -> bool:
        """Close the request and return True if the loop guard has paused its scope.

        An echo is a reply that gets only a notice. It counts as a turn would, since a notice draws
        a bot's next reply too.
        """
        asker, guard = request.asker, self.loop_guard
        stranger = self._refusal_of_the_sender(request) is not None
        if request.command is commands.Cancel and not stranger:
            return False
        # A stranger's messages count against their own scope, so they cannot pause a channel.
        scope = ScopeId("dm", asker.sender.principal) if stranger else request.scope
        verdict = guard.judge(scope, from_agent=asker.sender.is_agent)
        if verdict is LoopState.OPEN:
            # A teammate that floods or polls is not in a loop, and gets a notice for each message.
            if asker.sender.is_agent and (stranger or is_an_echo):
                guard.count(scope)
            return False
        if not (stranger or request.command):
            self.background.keep(scope, request)
        if verdict is LoopState.PAUSING:
            self.outbox.close([asker], "refused", guard.notice)
        else:
            self.outbox.drop([asker], "refused")
        return True

    def _dispatch(self, job: Job) -> None:
        request = job.request
        # Both are checked here, where resumed requests pass too: the allow-list may be tighter now,
        # and an earlier release may have journalled an argument that does not parse.
        if refusal := self._refusal_of_the_sender(request) or request.usage_error:
            self.outbox.close([request.asker], "refused", refusal)
        elif isinstance(command := request.parsed_command(), commands.Immediate):
            self._run_now(command, request)
        else:
            self.scopes.post(request.scope, on.Arrived((job,)))

    def _run_now(self, command: commands.Immediate, request: Request) -> None:
        match command:
            case commands.Cancel():
                self.scopes.post(request.scope, on.Cancelled(request))
            case commands.AskStatus():
                self.scopes.post(request.scope, on.StatusAsked(request))
            case commands.ListConversations(name):
                self.outbox.close([request.asker], *self.listing.answer(request, name))
            case commands.Help():
                self.outbox.close([request.asker], "completed", commands.help_text())
            case commands.Approve() | commands.Deny():
                self.approvals.decide(command, request.asker)
            case _:
                assert_never(command)

    def _refusal_of_the_sender(self, request: Request) -> str | None:
        principal = request.asker.sender.principal
        if self.people.hears(request.asker):
            return None
        if self.people.is_removed(principal):
            return _REVOKED
        decides = request.command in (commands.Approve, commands.Deny)
        return None if decides and self.people.is_operator(principal) else _STRANGER
