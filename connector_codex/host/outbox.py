"""The one way out for a request: journal its reply, publish that, and only then settle it."""

import time
from collections.abc import Iterable, Sequence

import anyio
import structlog

from connector_codex.host import replies
from connector_codex.host.deliveries import Deliveries
from connector_codex.host.journal import RETENTION, Journal, Queued
from connector_codex.host.replies import Composer, Reply
from connector_codex.host.requests import Asker
from connector_codex.marks import Outcome, ReplyType
from mesh import Denied, MeshError
from mesh.tasks import Signal

log = structlog.get_logger()

NO_REPLY = "NO_REPLY"
RETRY = 0.5
"""Seconds between attempts to publish."""


class Outbox:
    def __init__(self, journal: Journal, deliveries: Deliveries, composer: Composer) -> None:
        self._journal = journal
        self._deliveries = deliveries
        self._composer = composer
        self._changes = Signal()
        self._look_again = False

    async def answer(self, askers: Sequence[Asker], text: str | None) -> None:
        """Close the requests with the model's last word on them."""
        if text is not None and text.strip() != NO_REPLY:
            self._close(Reply(askers=tuple(askers), type="answer", text=text, outcome="completed"))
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
        self._look_again = True
        self._changes.fire()

    async def run(self) -> None:
        done_to = 0
        while True:
            if self._look_again:
                done_to, self._look_again = 0, False
            if (queued := self._journal.next_reply(after=done_to)) is None:
                await self._changes.wait()
                continue
            try:
                await self._attend(queued)
            except MeshError as error:
                log.warning("reply.delayed", cause=str(error))
                await anyio.sleep(RETRY)
            else:
                done_to = queued.place

    def _close(self, reply: Reply) -> None:
        assert reply.outcome
        self._commit(reply.closes, reply.outcome, replies.for_each_context(reply))

    def _commit(self, keys: Sequence[str], outcome: Outcome, saying: Sequence[Reply]) -> None:
        if keys:
            self._journal.close(keys, outcome, saying)
            self._changes.fire()
            log.info("requests.closed", keys=keys, outcome=outcome)

    async def _attend(self, queued: Queued) -> None:
        reply = queued.reply
        if self._is_ours(reply):
            if instead := await self._publish(queued):
                self._journal.enqueue(instead, instead_of=queued.place)
                return
        elif queued.since > time.time() - RETENTION:
            return
        self._journal.finish(queued.place, reply.closes)
        await self._deliveries.settle(reply.closes, reply.outcome)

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
