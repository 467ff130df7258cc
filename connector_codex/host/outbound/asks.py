"""Sends the model's messages to teammates, and leads their answers back to the scope that asked.

Each message's id is journalled with its scope and addressee. A reply that names the id, and comes
from that addressee, becomes background in that scope. If a `cotal_ask` still waits, it also gets
the reply as its result.

Cotal's official agents blur this. One stamps its next DM to us, whatever that says, with the ids of
our oldest message that it has not answered. So a stamp proves little, and counts only while a
question is open. Such an agent also refuses to send while our messages differ in their `contextId`,
so we put none of our own on a DM or an anycast.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from uuid import uuid4

import anyio

from connector_codex.host.access import stable_principal
from connector_codex.host.request import (
    MAX_TEXT,
    ByMessage,
    IdSigner,
    Incoming,
    ScopeId,
    clip,
    digest,
)
from connector_codex.host.store.background import Background, SentMessages
from connector_codex.protocol import ReplyMark
from mesh import Address, Channel, Client, Direct, Message, Role


@dataclass
class PendingAsk:
    """A question that a turn is waiting on."""

    scope: ScopeId
    to: str
    text: str = ""
    keys: list[str] = field(default_factory=list)
    answered: bool = False
    """Whether an answer closed the question. It is False if a notice did."""
    closed: anyio.Event = field(default_factory=anyio.Event)


@dataclass(frozen=True)
class AnswerTarget:
    """The scope that sent what a message answers, and its question if a turn still waits."""

    scope: ScopeId
    pending: PendingAsk | None

    @property
    def is_waiting(self) -> bool:
        return self.pending is not None and not self.pending.closed.is_set()


class Asks:
    """The messages that scopes have sent with tools, and the questions that turns wait on."""

    def __init__(
        self, client: Client, sent: SentMessages, background: Background, signer: IdSigner
    ) -> None:
        self._client = client
        self._sent = sent
        self._background = background
        self._signer = signer
        self._pending: dict[str, PendingAsk] = {}

    def compose(
        self,
        scope: ScopeId,
        to: Address,
        text: str,
        *,
        hops: int,
        mentions: Sequence[str] = (),
        reply_to: ByMessage | None = None,
        awaited: bool = False,
    ) -> Message:
        """Return a message to send, having journalled that its answers belong to `scope`."""
        id = str(uuid4())
        self._sent.record(digest(id), scope, _name(to), awaited=awaited)
        context_id = reply_to.context_id if reply_to else None
        return self._client.compose(
            to,
            text,
            id=id,
            mentions=mentions,
            reply_to=reply_to.id if reply_to else None,
            context_id=id if isinstance(to, Channel) else context_id,
            extra=ReplyMark(type="message", origin=self._signer.origin(scope, hops)).as_extra(),
        )

    async def ask(
        self, scope: ScopeId, to: str, text: str, *, hops: int, timeout: float
    ) -> PendingAsk | None:
        """Send a question and wait for its answer. Returns None if the time runs out.

        The answer is also kept as background, until `mark_read`.
        """
        message = self.compose(scope, Direct(to), text, hops=hops, awaited=True)
        key = digest(message.id)
        pending = self._pending[key] = PendingAsk(scope, stable_principal(to))
        try:
            await self._client.publish(message)
            with anyio.move_on_after(timeout):
                await pending.closed.wait()
                self._sent.take_awaited(key)
                return pending
            return None
        finally:
            del self._pending[key]

    def heard_from(self, scope: ScopeId, principal: str) -> None:
        """End the scope's wait for someone who has just written in that scope.

        Codex reads their message only once the tool call has returned.
        """
        for pending in self._waiting_for(principal):
            if pending.scope == scope:
                pending.text += "(They wrote in this conversation. Their message follows.)"
                pending.answered = True
                pending.closed.set()

    def answered_by(self, said: Incoming, ids: Iterable[str | None]) -> AnswerTarget | None:
        """Return what a message naming these ids answers, if it is from the one who was asked."""
        sender, route = said.asker.sender, said.asker.route
        direct = [stable_principal(sender.principal), f"@{sender.role}"]
        addressees = [f"#{route.channel}"] if route.channel else direct
        found = (
            AnswerTarget(scope, self._pending.get(key))
            for key in map(digest, filter(None, ids))
            if (scope := self._sent.scope_of(key, addressees))
        )
        return max(found, key=lambda asked: asked.is_waiting, default=None)

    def awaiting(self, said: Incoming, stamp: str) -> AnswerTarget | None:
        """Return the wait that an official agent's DM ends.

        Its stamp may be of an older message.
        """
        named = self.answered_by(said, [stamp])
        if named and named.is_waiting:
            return named
        is_stale = named is None or self._sent.is_spent(digest(stamp))
        match self._waiting_for(said.asker.sender.principal):
            case [only] if is_stale or (named and named.scope == only.scope):
                return AnswerTarget(only.scope, only)
        return None

    def use_stamp(self, said: Incoming, stamp: str) -> AnswerTarget | None:
        """Return the question that a stamped DM is the first reply to, and mark it as answered.

        Returns None if another scope waits for the same sender. Any other DM may be the answer to
        an open question, whose id would then go on the wrong one, so those stop being awaited.
        """
        named, principal = self.answered_by(said, [stamp]), said.asker.sender.principal
        if named and self._sent.take_awaited(digest(stamp)):
            waiting = {pending.scope for pending in self._waiting_for(principal)}
            if named.is_waiting or waiting <= {named.scope}:
                return named
        self._sent.await_nothing_from(principal)
        return None

    def _waiting_for(self, principal: str) -> list[PendingAsk]:
        asked = (each for each in self._pending.values() if each.to == stable_principal(principal))
        return [pending for pending in asked if not pending.closed.is_set()]

    def mark_read(self, pending: PendingAsk) -> None:
        self._background.mark_read(pending.scope, pending.keys)

    def receive(self, asked: AnswerTarget, said: Incoming, mark: ReplyMark | None) -> None:
        """Give an answer to its scope as background, and to the turn that waits for it, if any."""
        # Kept as background first, so that it outlives a crash or a turn that stops waiting.
        is_new = self._background.keep(asked.scope, said)
        pending = asked.pending
        if not (is_new and pending) or pending.closed.is_set():
            return
        pending.keys.append(said.key)
        closes = mark is None or mark.outcome is not None
        pending.answered = mark is None or mark.type == "answer"
        if closes or pending.answered:
            pending.text = clip(pending.text + said.text, MAX_TEXT)
        if closes:
            pending.closed.set()


def _name(address: Address) -> str:
    match address:
        case Channel(name):
            return f"#{name}"
        case Role(name):
            return f"@{name}"
        case Direct(principal):
            return stable_principal(principal)
