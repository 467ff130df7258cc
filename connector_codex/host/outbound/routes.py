"""One sender for each kind of reply route. The outbox picks a reply's sender by that kind."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from connector_codex.host.observers.dashboard import DashboardFeed
from connector_codex.host.outbound import replies
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.replies import ReplyComposer
from connector_codex.host.request import Reply, ReplyAddress
from connector_codex.host.store.requests import Outcomes, QueuedReply
from mesh import Client, Denied, TooLarge, Unavailable


class ReplySender(Protocol):
    """Gets journalled replies to the people on one kind of route."""

    @property
    def is_connected(self) -> bool: ...

    async def until_connected(self) -> None: ...

    async def send(self, queued: QueuedReply) -> list[Reply]:
        """Deliver what is left of the reply, or return other replies to send in its place.

        After a `MeshError` the outbox tries again, unless that is `TooLarge` or `Denied`.
        """


@dataclass(frozen=True)
class _ThroughTheBroker:
    client: Client

    @property
    def is_connected(self) -> bool:
        return self.client.connected

    async def until_connected(self) -> None:
        await self.client.until_connected()


@dataclass(frozen=True)
class MeshSender(_ThroughTheBroker):
    """Publishes a reply as a DM or a post, in as many messages as the broker's size limit needs."""

    composer: ReplyComposer
    outcomes: Outcomes
    deliveries: Deliveries
    _uploaded: dict[str, int] = field(default_factory=dict)
    """By request, the bytes of its reply's files that an outage need not have sent again."""

    async def send(self, queued: QueuedReply) -> list[Reply]:
        reply, sent = queued.reply, queued.sent
        if reply.channel and not self.client.may_post(reply.channel):
            return replies.by_dm(reply)
        if reply.files and not sent:
            takers = {a.sender.principal: a for a in reply.askers if a.files == "content"}
            for asker in takers.values():
                with suppress(Denied, TooLarge):  # The client says which files it did not get.
                    await self._upload(reply, asker)
            for asker in takers.values():
                self._uploaded.pop(asker.key, None)
        while message := self.composer.part(reply, sent):
            try:
                await self.client.publish(message, now_or_never=True)
            except Denied:
                if reply.channel is None:
                    raise
                return replies.by_dm(reply)
            sent += len(message.text)
            if sent == len(reply.text):
                return []
            self.outcomes.advance(queued.place, sent)
            if not self.deliveries.may_send(reply):
                raise Unavailable("The request lapsed while its answer was being sent.")
        return replies.with_less_metadata(reply)

    async def _upload(self, reply: Reply, asker: ReplyAddress) -> None:
        """Send the reply's files to one asker by DM, end to end and in pieces."""
        if (size := self.composer.piece_size(asker)) is None:
            return
        offset = 0
        for file in reply.files:
            for start in range(max(0, self._uploaded.get(asker.key, 0) - offset), file.size, size):
                content = self.outcomes.files.read(file.sha256, start, size)
                piece = self.composer.piece(asker, offset + start, content)
                await self.client.publish(piece, now_or_never=True)
                self._uploaded[asker.key] = offset + start + len(content)
            offset += file.size


@dataclass(frozen=True)
class EditorSender(_ThroughTheBroker):
    """Shows a reply in the editor's run on the event plane."""

    dashboard: DashboardFeed

    async def send(self, queued: QueuedReply) -> list[Reply]:
        await self.dashboard.deliver(queued.reply)
        return []


@dataclass(frozen=True)
class ConsoleSender:
    """Hands a reply to the operator's command that waits for it. If none does, it is dropped."""

    _listeners: dict[str, Callable[[Reply], None]] = field(default_factory=dict)
    is_connected = True

    def listen(self, key: str, listener: Callable[[Reply], None]) -> None:
        """Call `listener` with each reply to the request `key`, up to the one that closes it."""
        self._listeners[key] = listener

    def stop_listening(self, key: str) -> None:
        self._listeners.pop(key, None)

    async def until_connected(self) -> None:
        """Return at once, so that the operator can cancel work while the broker is away."""

    async def send(self, queued: QueuedReply) -> list[Reply]:
        reply = queued.reply
        for asker in reply.askers:
            listener = self._listeners.get(asker.key)
            if reply.outcome:
                self.stop_listening(asker.key)
            if listener:
                listener(reply.about((asker,)))
        return []
