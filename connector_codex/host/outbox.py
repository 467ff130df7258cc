"""The one way out for a request: journal its reply, publish that, and only then settle it."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import anyio
import structlog

from connector_codex.host import replies
from connector_codex.host.deliveries import Deliveries
from connector_codex.host.replies import Composer, Reply
from connector_codex.host.request import Asker
from connector_codex.host.store.requests import RETENTION, Journal, Queued
from connector_codex.protocol import Outcome, ReplyType
from mesh import Address, Denied, MeshError, TooLarge
from mesh.tasks import Signal

log = structlog.get_logger()

NO_REPLY = "NO_REPLY"
RETRY = 2
"""Seconds between attempts to publish."""


class Outbox:
    def __init__(self, journal: Journal, deliveries: Deliveries, composer: Composer) -> None:
        self._journal = journal
        self._deliveries = deliveries
        self._composer = composer
        self._changes = Signal()
        self._look_again_at = math.inf

    async def answer(
        self, askers: Sequence[Asker], text: str | None, *, changed_files: bool = False
    ) -> None:
        """Close the requests with the model's last word on them."""
        if text is not None and text.strip() != NO_REPLY:
            reply = Reply(askers=tuple(askers), type="answer", text=text, outcome="completed")
            self._close(replace(reply, changed_files=changed_files))
            return
        unanswered = [asker for asker in askers if text is None or not asker.is_agent]
        self.close(unanswered, "failed", "Codex finished without an answer. Try asking again.")
        await self.drop([asker for asker in askers if asker not in unanswered], "completed")

    def close(self, askers: Sequence[Asker], outcome: Outcome, text: str) -> None:
        self._close(Reply(askers=tuple(askers), type="notice", text=text, outcome=outcome))

    def close_as_one(self, askers: Sequence[Asker], outcome: Outcome, text: str) -> None:
        """Close the requests with a single notice, whatever their contexts."""
        reply = Reply(askers=tuple(askers), type="notice", text=text, outcome=outcome)
        self._commit(reply.closes, outcome, [reply])

    async def drop(self, askers: Sequence[Asker], outcome: Outcome) -> None:
        """Close the requests without a word."""
        keys = [asker.key for asker in askers]
        self._commit(keys, outcome, [])
        await self._deliveries.settle(keys, outcome)

    def remark(self, askers: Iterable[Asker], type: ReplyType, text: str) -> None:
        """Say something about requests that stay open."""
        reply = replies.remark(askers, type, text)
        if reply.askers:
            self._journal.enqueue([reply])
            self._changes.fire()

    def look_again(self) -> None:
        """A reply that was withheld may go now."""
        self._look_again_at = 0
        self._changes.fire()

    async def run(self) -> None:
        """Each audience gets its replies in order, and one that is stuck holds up no other."""
        done_to, stuck = 0, set[Address]()
        while True:
            if queued := self._journal.next_reply(after=done_to):
                done_to, audience = queued.place, queued.reply.audience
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

    def _close(self, reply: Reply) -> None:
        assert reply.outcome
        self._commit(reply.closes, reply.outcome, replies.for_each_context(reply))

    def _commit(self, keys: Sequence[str], outcome: Outcome, saying: Sequence[Reply]) -> None:
        if keys:
            self._journal.close(keys, outcome, saying)
            self._changes.fire()
            log.info("requests.closed", keys=keys, outcome=outcome)

    async def _attend(self, queued: Queued) -> None:
        reply, outcome = queued.reply, queued.reply.outcome
        if self._is_ours(reply):
            try:
                instead = await self._publish(queued)
            except TooLarge as error:
                log.error("reply.undeliverable", keys=reply.closes, cause=str(error))
                instead, outcome = replies.apology(reply), "failed"
            if instead:
                self._journal.enqueue(instead, instead_of=queued.place)
                return
        elif queued.since > time.time() - RETENTION:
            self._deliveries.let_go(reply.closes)
            return
        self._journal.finish(queued.place, reply.closes)
        await self._deliveries.settle(reply.closes, outcome)

    def _is_ours(self, reply: Reply) -> bool:
        """An anycast that we no longer hold may have been answered by another peer of the role."""
        return not reply.outcome or any(
            not asker.anycast or self._deliveries.owns(asker.key) for asker in reply.askers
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
            self._journal.advance(queued.place, sent)
        return replies.slimmed(reply)
