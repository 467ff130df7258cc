"""What we say about requests, and how it goes into messages that fit the broker."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from uuid import UUID, uuid4

from connector_codex.host.naming import Signer
from connector_codex.host.request import Asker
from connector_codex.protocol import Mark, Outcome, ReplyType
from mesh import Address, Channel, Client, Direct, Message, TooLarge

MIN_ROOM = 64
"""Bytes of text that a message must have room for, beside all that it repeats of its requests."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    askers: tuple[Asker, ...]
    """All of one scope. The last is the one that it replies to."""
    type: ReplyType
    text: str
    outcome: Outcome | None = None
    changed_files: bool = False
    nonce: str = ""
    """Tells apart the replies that close nothing. One that closes is named after its requests."""

    @property
    def closes(self) -> list[str]:
        return [asker.key for asker in self.askers] if self.outcome else []

    @property
    def channel(self) -> str | None:
        return self.askers[-1].channel

    @property
    def audience(self) -> Address:
        return Channel(self.channel) if self.channel else Direct(self.askers[-1].principal)


def remark(askers: Iterable[Asker], type: ReplyType, text: str) -> Reply:
    """A reply that leaves its requests open."""
    return Reply(askers=tuple(askers), type=type, text=text, nonce=uuid4().hex)


def for_each_context(reply: Reply) -> list[Reply]:
    """An official client knows its answer by the `contextId`, and a message has only one."""
    return _for_each(reply, lambda asker: asker.context_id)


def by_dm(reply: Reply) -> list[Reply]:
    """The reply for each asker in private, after a notice that says why."""
    why = f"I may not post in #{reply.channel}, so I am answering your mention here."
    private = replace(reply, askers=tuple(replace(asker, channel=None) for asker in reply.askers))
    replies = []
    for each in _for_each(private, lambda asker: asker.principal):
        replies += [remark(each.askers, "notice", why), each] if each.outcome else [each]
    return replies


def slimmed(reply: Reply) -> list[Reply]:
    """Replies that repeat less of their requests, for ids so long that no text fits beside them."""
    if half := len(reply.askers) // 2:
        halves = reply.askers[:half], reply.askers[half:]
        return [replace(reply, askers=askers) for askers in halves]
    (asker,) = reply.askers
    if asker.context_id is not None:
        return [replace(reply, askers=(replace(asker, context_id=None),))]
    if asker.id:
        return [replace(reply, askers=(replace(asker, id=""),))]
    raise TooLarge("The broker's size limit leaves no room for any text.")


def apology(reply: Reply) -> list[Reply]:
    """What closes the requests when the broker will never take the reply, if anything can."""
    text = "The broker refused my reply for its size. Ask for a shorter one."
    if reply.outcome is None or reply.text == text:
        return []
    return [replace(reply, type="notice", text=text, outcome="failed", nonce="apology")]


def _for_each(reply: Reply, kind: Callable[[Asker], Hashable]) -> list[Reply]:
    groups: defaultdict[Hashable, list[Asker]] = defaultdict(list)
    for asker in reply.askers:
        groups[kind(asker)].append(asker)
    return [replace(reply, askers=tuple(askers)) for askers in groups.values()]


@dataclass(frozen=True)
class Composer:
    client: Client
    signer: Signer

    def part(self, reply: Reply, start: int) -> Message | None:
        """The longest message that goes on from `start`. None if `slimmed` must make room."""
        whole = self._message(reply, start, len(reply.text))
        if self.client.spare(whole) >= 0:
            return whole
        room = self.client.spare(self._message(reply, len(reply.text), len(reply.text)))
        if room < MIN_ROOM:
            return None

        def overflows(end: int) -> bool:
            return self.client.spare(self._message(reply, start, end)) < 0

        ends = range(start + 1, min(start + room, len(reply.text)))
        return self._message(reply, start, start + bisect_left(ends, True, key=overflows))

    def _message(self, reply: Reply, start: int, end: int) -> Message:
        last = reply.askers[-1]
        covers = tuple(asker.id for asker in reply.askers if asker.id)
        outcome = reply.outcome if end == len(reply.text) else None
        return self.client.compose(
            reply.audience,
            reply.text[start:end],
            id=str(UUID(self.signer.sign(reply.askers[0].key, reply.nonce, start), version=4)),
            reply_to=last.id or None,
            context_id=last.context_id,
            mentions=[asker.name for asker in reply.askers] if last.channel else (),
            extra=Mark(
                type=reply.type, covers=covers, outcome=outcome, changed=reply.changed_files or None
            ).as_extra(),
        )
