"""What a scope sends to teammates, and the way back for their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from uuid import uuid4

import anyio

from connector_codex.host.request import MAX_TEXT, ByMessage, Said, ScopeId, Signer, clip, digest
from connector_codex.host.store.background import Background, Sent
from connector_codex.protocol import Mark
from mesh import Address, Channel, Client, Direct, Message, Role


@dataclass
class Enquiry:
    """A question that a turn is waiting on."""

    scope: ScopeId
    to: str
    text: str = ""
    keys: list[str] = field(default_factory=list)
    answered: bool = False
    """False if a notice closed it instead."""
    closed: anyio.Event = field(default_factory=anyio.Event)


@dataclass(frozen=True)
class Asked:
    """The scope that sent what a message answers, and its turn's wait, if it still waits."""

    scope: ScopeId
    enquiry: Enquiry | None


class Asks:
    def __init__(self, client: Client, sent: Sent, background: Background, signer: Signer) -> None:
        self._client = client
        self._sent = sent
        self._background = background
        self._signer = signer
        self._enquiries: dict[str, Enquiry] = {}

    def compose(
        self,
        scope: ScopeId,
        to: Address,
        text: str,
        *,
        hops: int,
        mentions: Sequence[str] = (),
        reply_to: ByMessage | None = None,
    ) -> Message:
        """A message whose answers will return to `scope`. Its id serves as its `contextId` too."""
        id = str(uuid4())
        self._sent.record(digest(id), scope, _name(to))
        return self._client.compose(
            to,
            text,
            id=id,
            mentions=mentions,
            reply_to=reply_to.id if reply_to else None,
            context_id=(reply_to and reply_to.context_id) or id,
            extra=Mark(type="message", origin=self._signer.origin(scope, hops)).as_extra(),
        )

    async def ask(
        self, scope: ScopeId, to: str, text: str, *, hops: int, timeout: float
    ) -> Enquiry | None:
        """None if the time ran out. What comes is background too, until `mark_read`."""
        message = self.compose(scope, Direct(to), text, hops=hops)
        enquiry = self._enquiries[digest(message.id)] = Enquiry(scope, to)
        try:
            await self._client.publish(message)
            with anyio.move_on_after(timeout):
                await enquiry.closed.wait()
                return enquiry
            return None
        finally:
            del self._enquiries[digest(message.id)]

    def heard_from(self, scope: ScopeId, principal: str) -> None:
        """The one asked has written in the scope. Codex reads that only once the call returns."""
        for enquiry in self._enquiries.values():
            if (enquiry.scope, enquiry.to) == (scope, principal) and not enquiry.closed.is_set():
                enquiry.text += "(They wrote in this conversation. Their message follows.)"
                enquiry.answered = True
                enquiry.closed.set()

    def answered_by(self, said: Said, in_reply_to: str | None) -> Asked | None:
        """What the message answers, if it comes from the one who was asked."""
        sender, route = said.asker.sender, said.asker.route
        addressees = (
            [f"#{route.channel}"] if route.channel else [sender.principal, f"@{sender.role}"]
        )
        for id in filter(None, (route.context_id, in_reply_to)):
            if scope := self._sent.scope_of(digest(id), addressees):
                return Asked(scope, self._enquiries.get(digest(id)))
        return None

    def mark_read(self, enquiry: Enquiry) -> None:
        self._background.mark_read(enquiry.scope, enquiry.keys)

    def receive(self, asked: Asked, said: Said, mark: Mark | None) -> None:
        # Kept as background first, so that it outlives a crash or a turn that stops waiting.
        is_new = self._background.keep(asked.scope, said)
        enquiry = asked.enquiry
        if not (is_new and enquiry) or enquiry.closed.is_set():
            return
        enquiry.keys.append(said.key)
        closes = mark is None or mark.outcome is not None
        enquiry.answered = mark is None or mark.type == "answer"
        if closes or enquiry.answered:
            enquiry.text = clip(enquiry.text + said.text, MAX_TEXT)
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
