"""The one way out for a request: journal its reply, publish that, and only then settle it."""

import math
from collections.abc import Sequence

import anyio
import structlog

from connector_codex.host.outbound import replies
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.replies import Composer
from connector_codex.host.request import Asker, Reply
from connector_codex.host.store.database import RETENTION, Clock
from connector_codex.host.store.requests import Outcomes, Queued
from connector_codex.protocol import Outcome, ReplyType
from mesh import Address, Denied, MeshError, TooLarge
from mesh.tasks import Signal

log = structlog.get_logger()

RETRY = 2
"""Seconds between attempts to publish."""


class Outbox:
    def __init__(
        self, outcomes: Outcomes, deliveries: Deliveries, composer: Composer, clock: Clock
    ) -> None:
        self._outcomes = outcomes
        self._deliveries = deliveries
        self._composer = composer
        self._now = clock
        self._changes = Signal()
        self._look_again_at = math.inf

    def answer(self, askers: Sequence[Asker], text: str, *, changed_files: bool = False) -> None:
        reply = _closing(askers, "answer", text, "completed").but(changed_files=changed_files)
        self._commit(reply.closes, "completed", replies.for_each_context(reply))

    def close(self, askers: Sequence[Asker], outcome: Outcome, text: str) -> None:
        reply = _closing(askers, "notice", text, outcome)
        self._commit(reply.closes, outcome, replies.for_each_context(reply))

    def close_as_one(self, askers: Sequence[Asker], outcome: Outcome, text: str) -> None:
        """Close the requests with a single notice, whatever their contexts."""
        reply = _closing(askers, "notice", text, outcome)
        self._commit(reply.closes, outcome, [reply])

    def drop(self, askers: Sequence[Asker], outcome: Outcome) -> None:
        """Close the requests without a word."""
        keys = [asker.key for asker in askers]
        self._commit(keys, outcome, [])
        self._deliveries.settle(keys, outcome)

    def remark(self, askers: Sequence[Asker], type: ReplyType, text: str) -> None:
        """Say something about requests that stay open."""
        if askers:
            self._say(replies.remark(askers[-1].sender.principal, askers, type, text))

    def notify(self, principal: str, text: str) -> None:
        """Write to someone who has asked nothing."""
        self._say(replies.remark(principal, (), "notice", text))

    def look_again(self) -> None:
        """A reply that was withheld may go now."""
        self._look_again_at = 0
        self._changes.fire()

    async def run(self) -> None:
        """Each audience gets its replies in order, and one that is stuck holds up no other."""
        done_to, stuck = 0, set[Address]()
        while True:
            if queued := self._outcomes.next_reply(after=done_to):
                done_to, audience = queued.place, replies.audience(queued.reply)
                try:
                    if audience not in stuck:
                        await self._attend(queued)
                except MeshError as error:
                    log.warning("reply.delayed", cause=str(error))
                    stuck.add(audience)
                    self._look_again_at = min(self._look_again_at, anyio.current_time() + RETRY)
            elif (patience := self._look_again_at - anyio.current_time()) > 0:
                await self._changes.wait(patience)
            else:
                done_to, stuck, self._look_again_at = 0, set(), math.inf

    def _say(self, reply: Reply) -> None:
        self._outcomes.enqueue([reply])
        self._changes.fire()

    def _commit(self, keys: Sequence[str], outcome: Outcome, saying: Sequence[Reply]) -> None:
        self._outcomes.close(keys, outcome, saying)
        self._changes.fire()
        log.info("requests.closed", keys=keys, outcome=outcome)

    async def _attend(self, queued: Queued) -> None:
        reply, outcome = queued.reply, queued.reply.outcome
        if self._is_ours(reply):
            try:
                instead = await self._publish(queued)
            except (TooLarge, Denied) as error:  # Neither will pass.
                log.error("reply.undeliverable", keys=reply.closes, cause=str(error))
                instead = replies.apology(reply) if isinstance(error, TooLarge) else []
                outcome = "failed"
            if instead:
                self._outcomes.enqueue(instead, instead_of=queued.place)
                return
        elif queued.since > self._now() - RETENTION:
            self._deliveries.let_go(reply.closes)
            return
        self._outcomes.finish(queued.place, reply.closes)
        self._deliveries.settle(reply.closes, outcome)

    def _is_ours(self, reply: Reply) -> bool:
        """An anycast that we no longer hold may have been answered by another peer of the role."""
        return not reply.outcome or any(
            not asker.is_anycast or self._deliveries.owns(asker.key) for asker in reply.askers
        )

    async def _publish(self, queued: Queued) -> list[Reply]:
        """Publish what is left of the reply, or return others to send in its place."""
        client, reply, sent = self._composer.client, queued.reply, queued.sent
        if reply.channel and not client.may_post(reply.channel):
            return replies.by_dm(reply)
        while message := self._composer.part(reply, sent):
            try:
                await client.publish(message)
            except Denied:
                if reply.channel is None:
                    raise
                return replies.by_dm(reply)
            sent += len(message.text)
            if sent == len(reply.text):
                return []
            self._outcomes.advance(queued.place, sent)
        return replies.slimmed(reply)


def _closing(askers: Sequence[Asker], type: ReplyType, text: str, outcome: Outcome) -> Reply:
    to = askers[-1].sender.principal
    return Reply(to=to, askers=tuple(askers), type=type, text=text, outcome=outcome)
