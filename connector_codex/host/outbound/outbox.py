"""The one way out for a request: journal its reply, publish that, and only then settle it."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence

import anyio
import structlog

from connector_codex.host.discretion import Discretion
from connector_codex.host.outbound import replies
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.replies import Composer
from connector_codex.host.request import Asker, Reply
from connector_codex.host.store.database import RETENTION, Clock
from connector_codex.host.store.requests import Outcomes, Queued
from connector_codex.protocol import Outcome, ReplyType, Summary
from connector_codex.system.tasks import Signal, background
from mesh import Address, Denied, Direct, MeshError, TooLarge, Unavailable

log = structlog.get_logger()

RETRY = 2
"""Seconds between attempts to publish."""
AT_ONCE = 32
"""Replies that are in memory and on their way."""
MAX_UNSENT = 10_000
"""Replies by DM, past which no more DMs should be taken off the broker's hands."""
NOTE_LIFE = 60
"""Seconds for which a progress note is worth sending."""


class Outbox:
    """Each audience has a lane: it gets its replies in order, and holds up no other."""

    def __init__(
        self,
        outcomes: Outcomes,
        deliveries: Deliveries,
        composer: Composer,
        clock: Clock,
        discretion: Discretion,
        to_the_seat: Callable[[Reply], Awaitable[None]],
    ) -> None:
        self.at_console: dict[str, Callable[[Reply], None]] = {}
        """By key, who hears of each request that the operator has made."""
        self._outcomes = outcomes
        self._deliveries = deliveries
        self._composer = composer
        self._to_the_seat = to_the_seat
        self._now = clock
        self._veiled = discretion.for_the_mesh
        self._changes = Signal()
        self._sending = anyio.Semaphore(AT_ONCE, fast_acquire=True)
        self._lanes: dict[Address, deque[int]] = {}
        self._unserved: deque[Address] = deque()
        self._withheld: list[int] = []
        self._latest_notes: dict[str, str] = {}
        """By open request, the nonce of the one progress note that is still true."""
        self._line_up(outcomes.unsent())

    def answer(
        self,
        askers: Sequence[Asker],
        text: str,
        *,
        changed_files: bool = False,
        summary: Summary | None = None,
    ) -> None:
        reply = _closing(askers, "answer", text, "completed").but(changed_files=changed_files)
        if any(asker.interest for asker in askers):
            reply = reply.but(summary=summary)
        self._close(reply, replies.for_each_context)

    def close(self, askers: Sequence[Asker], outcome: Outcome, text: str) -> None:
        reply = _closing(askers, "notice", self._veiled(text), outcome)
        self._close(reply, replies.for_each_context)

    def close_as_one(self, askers: Sequence[Asker], outcome: Outcome, text: str) -> None:
        """Close the requests with a single notice, whatever their contexts."""
        reply = _closing(askers, "notice", self._veiled(text), outcome)
        self._close(reply, replies.for_each_audience)

    def drop(self, askers: Sequence[Asker], outcome: Outcome) -> None:
        """Close the requests without a word."""
        keys = [asker.key for asker in askers]
        self._commit(keys, outcome, [])
        self._deliveries.settle(keys, outcome)

    def remark(
        self, askers: Sequence[Asker], type: ReplyType, text: str, *, lasts: bool = False
    ) -> None:
        """Say something about requests that stay open."""
        if askers:
            reply = replies.remark(askers[-1].sender.principal, askers, type, self._veiled(text))
            if lasts:
                reply = reply.but(lasts=True)
            elif type == "progress":
                self._latest_notes |= {asker.key: reply.nonce for asker in askers}
            if rest := self._past_the_console(reply):
                self._line_up(self._outcomes.enqueue(replies.for_each_audience(rest)))

    def notify(self, principal: str, text: str) -> None:
        """Write to someone who has asked nothing."""
        reply = replies.remark(principal, (), "notice", self._veiled(text))
        self._line_up(self._outcomes.enqueue([reply]))

    def look_again(self) -> None:
        """A reply that was withheld may go now."""
        withheld, self._withheld = self._withheld, []
        self._line_up(map(self._outcomes.queued, withheld))

    async def until_there_is_room(self) -> None:
        def unsent() -> int:
            return sum(len(lane) for to, lane in self._lanes.items() if isinstance(to, Direct))

        await self._changes.until(lambda: unsent() < MAX_UNSENT)

    async def run(self) -> None:
        async with background() as tasks:
            while True:
                await self._changes.until(lambda: self._unserved)
                tasks.start_soon(self._serve, self._unserved.popleft())

    def _line_up(self, waiting: Iterable[Queued]) -> None:
        for queued in waiting:
            if (audience := replies.audience(queued.reply)) not in self._lanes:
                self._unserved.append(audience)
                self._changes.fire()
            self._lanes.setdefault(audience, deque()).append(queued.place)

    def _close(self, reply: Reply, split: Callable[[Reply], list[Reply]]) -> None:
        if (rest := self._past_the_console(reply)) and rest.outcome:
            self._commit(rest.closes, rest.outcome, split(rest))

    def _past_the_console(self, reply: Reply) -> Reply | None:
        """Give the operator their part of the reply. Returns what is left for the mesh."""
        for asker in (each for each in reply.askers if each.sender.at_console):
            hear = self.at_console.get(asker.key)
            if reply.outcome:
                self.at_console.pop(asker.key, None)
                self.drop([asker], reply.outcome)
            if hear:
                hear(reply.about((asker,)))
        others = tuple(each for each in reply.askers if not each.sender.at_console)
        return reply.about(others) if others else None

    def _commit(self, keys: Sequence[str], outcome: Outcome, saying: Sequence[Reply]) -> None:
        self._line_up(self._outcomes.close(keys, outcome, saying))
        for key in keys:
            self._latest_notes.pop(key, None)
        log.info("requests.closed", keys=keys, outcome=outcome)

    async def _serve(self, audience: Address) -> None:
        lane = self._lanes[audience]
        while lane:
            # Whether a reply should still go is judged after an outage, and never before one.
            await self._composer.client.until_connected()
            try:
                async with self._sending:
                    await self._attend(self._outcomes.queued(lane[0]))
            except MeshError as error:
                log.warning("reply.delayed", cause=str(error))
                await anyio.sleep(RETRY if self._composer.client.connected else 0)
            else:
                lane.popleft()
                self._changes.fire()
        del self._lanes[audience]

    async def _attend(self, queued: Queued) -> None:
        reply, outcome = queued.reply, queued.reply.outcome
        if self._is_stale(queued):
            log.info("reply.stale")
        elif self._is_ours(reply):
            try:
                instead = self._without_lapsed(queued) or await self._publish(queued)
            except (TooLarge, Denied) as error:  # Neither will pass.
                log.error("reply.undeliverable", keys=reply.closes, cause=str(error))
                instead = replies.apology(reply) if isinstance(error, TooLarge) else []
                outcome = "failed"
            if instead:
                self._line_up(self._outcomes.enqueue(instead, instead_of=queued.place))
                return
        elif queued.since > self._now() - RETENTION:
            self._deliveries.let_go(reply.closes)
            self._withheld.append(queued.place)
            return
        self._outcomes.finish(queued.place, reply.closes)
        self._deliveries.settle(reply.closes, outcome)

    def _is_stale(self, queued: Queued) -> bool:
        reply = queued.reply
        is_latest = any(self._latest_notes.get(asker.key) == reply.nonce for asker in reply.askers)
        is_recent = queued.since > self._now() - NOTE_LIFE
        return reply.type == "progress" and not (reply.lasts or (is_latest and is_recent))

    def _without_lapsed(self, queued: Queued) -> list[Reply]:
        """The reply in two, if it would close a lapsed anycast along with what is still ours."""
        reply, has_lapsed = queued.reply, self._deliveries.has_lapsed
        lapsed = tuple(each for each in reply.askers if each.is_anycast and has_lapsed(each.key))
        if queued.sent or not (lapsed and reply.outcome):
            return []
        ours = tuple(each for each in reply.askers if each not in lapsed)
        return [reply.about(askers) for askers in (ours, lapsed) if askers]

    def _is_ours(self, reply: Reply) -> bool:
        """An anycast that we no longer hold may have been answered by another peer of the role."""
        return not reply.outcome or any(
            not asker.is_anycast or self._deliveries.owns(asker.key) for asker in reply.askers
        )

    async def _publish(self, queued: Queued) -> list[Reply]:
        """Publish what is left of the reply, or return others to send in its place."""
        client, reply, sent = self._composer.client, queued.reply, queued.sent
        if any(asker.is_seated for asker in reply.askers):
            await self._to_the_seat(reply)
            return []
        if reply.channel and not client.may_post(reply.channel):
            return replies.by_dm(reply)
        while message := self._composer.part(reply, sent):
            try:
                await client.publish(message, now_or_never=True)
            except Denied:
                if reply.channel is None:
                    raise
                return replies.by_dm(reply)
            sent += len(message.text)
            if sent == len(reply.text):
                return []
            self._outcomes.advance(queued.place, sent)
            if not self._is_ours(reply):
                raise Unavailable("The request lapsed while its answer was being sent.")
        return replies.slimmed(reply)


def _closing(askers: Sequence[Asker], type: ReplyType, text: str, outcome: Outcome) -> Reply:
    to = askers[-1].sender.principal
    return Reply(to=to, askers=tuple(askers), type=type, text=text, outcome=outcome)
