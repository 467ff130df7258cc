"""What a scope sends to teammates, and the way back for their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from uuid import uuid4

import anyio

from connector_codex.host.context import Context
from connector_codex.host.conversation.jobs import MAX_TEXT
from connector_codex.host.naming import Signer, digest, key_of
from connector_codex.host.request import Asker
from connector_codex.host.scopes import prompt as framing
from connector_codex.host.store.requests import Journal
from connector_codex.protocol import Mark
from mesh import Address, Channel, Client, Delivery, Direct, Message, Role


@dataclass
class Enquiry:
    """A question that a turn is waiting on."""

    scope: str
    to: str
    text: str = ""
    keys: list[str] = field(default_factory=list)
    answered: bool = False
    """False if a notice closed it instead."""
    closed: anyio.Event = field(default_factory=anyio.Event)


@dataclass(frozen=True)
class Sent:
    scope: str
    enquiry: Enquiry | None


class Correspondence:
    def __init__(self, client: Client, journal: Journal, context: Context, signer: Signer) -> None:
        self._client = client
        self._journal = journal
        self._context = context
        self._signer = signer
        self._enquiries: dict[str, Enquiry] = {}

    def compose(
        self,
        scope: str,
        to: Address,
        text: str,
        *,
        mentions: Sequence[str] = (),
        reply_to: Asker | None = None,
    ) -> Message:
        """A message whose answers will return to `scope`. Its id serves as its `contextId` too."""
        id = str(uuid4())
        self._journal.record_sent(digest(id), scope, _name(to))
        return self._client.compose(
            to,
            text,
            id=id,
            mentions=mentions,
            reply_to=reply_to.id if reply_to else None,
            context_id=(reply_to and reply_to.context_id) or id,
            extra=Mark(type="message", origin=self._signer.origin(scope)).as_extra(),
        )

    async def ask(self, scope: str, to: str, text: str, timeout: float) -> Enquiry | None:
        """None if the time ran out. What comes is context too, until its `keys` are marked read."""
        message = self.compose(scope, Direct(to), text)
        enquiry = self._enquiries[digest(message.id)] = Enquiry(scope, to)
        try:
            await self._client.publish(message)
            with anyio.move_on_after(timeout):
                await enquiry.closed.wait()
                return enquiry
            return None
        finally:
            del self._enquiries[digest(message.id)]

    def heard_from(self, scope: str, principal: str) -> None:
        """The one asked has written in the scope. Codex reads that only once the call returns."""
        for enquiry in self._enquiries.values():
            if (enquiry.scope, enquiry.to) == (scope, principal) and not enquiry.closed.is_set():
                enquiry.text += "(They wrote in this conversation. Their message follows.)"
                enquiry.answered = True
                enquiry.closed.set()

    def answered_by(self, delivery: Delivery) -> Sent | None:
        """What the message answers, if it comes from the one who was asked."""
        message = delivery.message
        if isinstance(delivery.address, Channel):
            addressees = [_name(delivery.address)]
        else:
            addressees = [delivery.sender, f"@{message.sender.role}"]
        for id in filter(None, (message.context_id, message.reply_to)):
            if scope := self._journal.scope_that_sent(digest(id), addressees):
                return Sent(scope, self._enquiries.get(digest(id)))
        return None

    def receive(self, sent: Sent, delivery: Delivery, mark: Mark | None) -> None:
        # Kept as context first, so that it outlives a crash or a turn that stops waiting.
        is_new = self._context.keep(sent.scope, delivery)
        enquiry = sent.enquiry
        if not (is_new and enquiry) or enquiry.closed.is_set():
            return
        enquiry.keys.append(key_of(delivery))
        closes = mark is None or mark.outcome is not None
        enquiry.answered = mark is None or mark.type == "answer"
        if closes or enquiry.answered:
            enquiry.text = framing.clip(enquiry.text + framing.body(delivery.message), MAX_TEXT)
        if closes:
            enquiry.closed.set()


def _name(address: Address) -> str:
    match address:
        case Channel(name):
            return f"#{name}"
        case Role(name):
            return f"@{name}"
        case Direct(principal):
            return principal
