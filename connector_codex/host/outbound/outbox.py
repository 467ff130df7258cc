"""The one way out for a request: journal its reply, send that, and only then settle the request.

A request's outcome, its reply and that reply's files are written in one transaction, so after a
crash the reply is sent again and the work is not done again. The message's id is derived from the
request, which lets the broker drop the repeat.

Each audience has a lane, served by a task of its own. It gets its replies in order, and holds up no
other. The sender for the reply's kind of route, in `routes`, does the sending.

Two kinds of reply are not sent. A progress note is dropped once it is stale. The reply to an
anycast that we no longer hold is withheld, until the broker gives us the anycast again.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import anyio
import structlog

from connector_codex.host.outbound import replies
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.routes import ReplySender
from connector_codex.host.redaction import Redactor
from connector_codex.host.request import (
    ApprovalCode,
    Enclosure,
    FileContent,
    Reply,
    ReplyAddress,
    RouteKind,
    Text,
)
from connector_codex.host.store.database import RETENTION, Clock
from connector_codex.host.store.requests import Outcomes, QueuedReply
from connector_codex.protocol import Outcome, ReplyType, Summary
from connector_codex.system.tasks import Signal, background
from mesh import Denied, MeshError, TooLarge

log = structlog.get_logger()

RETRY = 2
"""Seconds between attempts to publish."""
AT_ONCE = 32
"""The most replies that are in memory and on their way, on each kind of route."""
MAX_UNSENT = 10_000
"""The number of unsent private replies at which the inbox stops taking DMs."""
NOTE_LIFE = 60
"""Seconds for which a progress note is worth sending."""


class _Audience(NamedTuple):
    """Who a reply is for: a channel or a pull request, or else a principal on one kind of route."""

    route_kind: RouteKind
    place: str | None
    principal: str | None

    @classmethod
    def of(cls, reply: Reply) -> Self:
        place = reply.askers[-1].route.shared_place if reply.askers else None
        return cls(reply.route_kind, place, None if place else reply.to)


class Outbox:
    """Closes requests and sends their replies. Only `run` and `until_there_is_room` wait."""

    def __init__(
        self,
        outcomes: Outcomes,
        deliveries: Deliveries,
        senders: Mapping[RouteKind, ReplySender],
        clock: Clock,
        redactor: Redactor,
    ) -> None:
        self._outcomes = outcomes
        self._deliveries = deliveries
        self._senders = senders
        self._now = clock
        self._redact = redactor.for_the_mesh
        self._changes = Signal()
        self._sending = {kind: anyio.Semaphore(AT_ONCE, fast_acquire=True) for kind in senders}
        self._lanes: dict[_Audience, deque[int]] = {}
        self._unserved: deque[_Audience] = deque()
        self._withheld: list[int] = []
        self._latest_notes: dict[str, str] = {}
        """By open request, the nonce of the one progress note that is still true."""
        self._add_to_lanes(outcomes.unsent())

    def answer(
        self,
        askers: Sequence[ReplyAddress],
        text: str,
        outcome: Outcome = "completed",
        *,
        changed_files: bool = False,
        summary: Summary | None = None,
        files: Sequence[FileContent] = (),
    ) -> None:
        """Close the requests with the model's answer."""
        reply = _closing(askers, "answer", text, outcome).but(changed_files=changed_files)
        if any(asker.interest for asker in askers):
            reply = reply.but(summary=summary)
        self._close(reply, replies.for_each_context, files)

    def close(
        self,
        askers: Sequence[ReplyAddress],
        outcome: Outcome,
        text: str,
        enclosed: Sequence[Enclosure] = (),
    ) -> None:
        """Close the requests with a notice in the peer's own words."""
        reply = _closing(askers, "notice", self._redact(text), outcome)
        self._close(reply, replies.for_each_context, enclosed)

    def close_as_one(self, askers: Sequence[ReplyAddress], outcome: Outcome, text: str) -> None:
        """Close the requests with a single notice, whatever their contexts."""
        reply = _closing(askers, "notice", self._redact(text), outcome)
        self._close(reply, replies.for_each_audience)

    def drop(self, askers: Sequence[ReplyAddress], outcome: Outcome) -> None:
        """Close the requests without a word."""
        keys = [asker.key for asker in askers]
        self._commit(keys, outcome, [])
        self._deliveries.settle(keys, outcome)

    def remark(
        self, askers: Sequence[ReplyAddress], type: ReplyType, text: str, *, lasts: bool = False
    ) -> None:
        """Say something about requests that stay open."""
        if askers:
            reply = replies.remark(askers[-1].sender.principal, askers, type, self._redact(text))
            if lasts:
                reply = reply.but(lasts=True)
            elif type == "progress":
                self._latest_notes |= {asker.key: reply.nonce for asker in askers}
            self._add_to_lanes(self._outcomes.enqueue(replies.for_each_audience(reply)))

    def ask_for_approval(self, operator: str, text: str, code: str) -> None:
        """Send an operator a notice that is marked with the code which decides it."""
        reply = replies.remark(operator, (), "notice", self._redact(text))
        reply = reply.but(parts=(*reply.parts, ApprovalCode(code=code)))
        self._add_to_lanes(self._outcomes.enqueue([reply]))

    def retry_withheld(self) -> None:
        """Put the withheld replies back in their lanes, to be judged again."""
        withheld, self._withheld = self._withheld, []
        self._add_to_lanes(map(self._outcomes.queued, withheld))

    async def until_there_is_room(self) -> None:
        def unsent() -> int:
            return sum(len(lane) for to, lane in self._lanes.items() if not to.place)

        await self._changes.until(lambda: unsent() < MAX_UNSENT)

    async def run(self) -> None:
        async with background() as tasks:
            while True:
                await self._changes.until(lambda: self._unserved)
                tasks.start_soon(self._serve, self._unserved.popleft())

    def _add_to_lanes(self, waiting: Iterable[QueuedReply]) -> None:
        for queued in waiting:
            if (audience := _Audience.of(queued.reply)) not in self._lanes:
                self._unserved.append(audience)
                self._changes.fire()
            self._lanes.setdefault(audience, deque()).append(queued.place)

    def _close(
        self,
        reply: Reply,
        split: Callable[[Reply], list[Reply]],
        enclosed: Sequence[Enclosure] = (),
    ) -> None:
        assert reply.outcome
        parts = (each.as_part() if isinstance(each, FileContent) else each for each in enclosed)
        saying = split(reply.but(parts=(*reply.parts, *parts)))
        is_wanted = any(asker.files == "content" for asker in reply.askers)
        files = [each for each in enclosed if is_wanted and isinstance(each, FileContent)]
        self._commit(reply.closes, reply.outcome, saying, files)

    def _commit(
        self,
        keys: Sequence[str],
        outcome: Outcome,
        saying: Sequence[Reply],
        files: Sequence[FileContent] = (),
    ) -> None:
        self._add_to_lanes(self._outcomes.close(keys, outcome, saying, files))
        for key in keys:
            self._latest_notes.pop(key, None)
        log.info("requests.closed", keys=keys, outcome=outcome)

    async def _serve(self, audience: _Audience) -> None:
        lane, sender = self._lanes[audience], self._senders[audience.route_kind]
        while lane:
            # Whether a reply should still go is judged after an outage, and never before one.
            await sender.until_connected()
            try:
                async with self._sending[audience.route_kind]:
                    await self._send_or_withhold(self._outcomes.queued(lane[0]))
            except MeshError as error:
                log.warning("reply.delayed", cause=str(error))
                await anyio.sleep(RETRY if sender.is_connected else 0)
            else:
                lane.popleft()
                self._changes.fire()
        del self._lanes[audience]

    async def _send_or_withhold(self, queued: QueuedReply) -> None:
        reply, outcome = queued.reply, queued.reply.outcome
        if self._is_stale(queued):
            log.info("reply.stale")
        elif self._deliveries.may_send(reply):
            try:
                instead = self._without_lapsed(queued) or await self._publish(queued)
            except (TooLarge, Denied) as error:  # Trying again would not help.
                log.error("reply.undeliverable", keys=reply.closes, cause=str(error))
                instead = replies.too_large_notice(reply) if isinstance(error, TooLarge) else []
                outcome = "failed"
            if instead:
                self._add_to_lanes(self._outcomes.enqueue(instead, instead_of=queued.place))
                return
        elif queued.since > self._now() - RETENTION:
            self._deliveries.let_go(reply.closes)
            self._withheld.append(queued.place)
            return
        self._outcomes.finish(queued.place, reply.closes)
        self._deliveries.settle(reply.closes, outcome)

    def _is_stale(self, queued: QueuedReply) -> bool:
        reply = queued.reply
        is_latest = any(self._latest_notes.get(asker.key) == reply.nonce for asker in reply.askers)
        is_recent = queued.since > self._now() - NOTE_LIFE
        return reply.type == "progress" and not (reply.lasts or (is_latest and is_recent))

    def _without_lapsed(self, queued: QueuedReply) -> list[Reply]:
        """Split a reply that would close a lapsed anycast along with requests that are still ours.

        Returns nothing if there is no need.
        """
        reply, has_lapsed = queued.reply, self._deliveries.has_lapsed
        lapsed = tuple(each for each in reply.askers if each.is_anycast and has_lapsed(each.key))
        if queued.sent or not (lapsed and reply.outcome):
            return []
        ours = tuple(each for each in reply.askers if each not in lapsed)
        return [reply.about(askers) for askers in (ours, lapsed) if askers]

    async def _publish(self, queued: QueuedReply) -> list[Reply]:
        return await self._senders[queued.reply.route_kind].send(queued)


def _closing(askers: Sequence[ReplyAddress], type: ReplyType, text: str, outcome: Outcome) -> Reply:
    to = askers[-1].sender.principal
    return Reply(to=to, askers=tuple(askers), type=type, parts=(Text(text=text),), outcome=outcome)
