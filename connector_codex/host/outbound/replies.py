"""Splits and reshapes replies, so that they fit their audiences and the broker's size limit."""

from base64 import b64encode
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from uuid import UUID, uuid4

from connector_codex.host.request import IdSigner, Reply, ReplyAddress, Text
from connector_codex.protocol import (
    MAX_ATTACHED,
    Piece,
    ReplyFile,
    ReplyMark,
    ReplyType,
    piece_size,
)
from mesh import Channel, Client, Direct, Message, TooLarge

MIN_ROOM = 64
"""Bytes of text that a message must have room for, beside all that it repeats of its requests."""


def remark(to: str, askers: Sequence[ReplyAddress], type: ReplyType, text: str) -> Reply:
    """Return a reply that closes no request."""
    return Reply(
        to=to, askers=tuple(askers), type=type, parts=(Text(text=text),), nonce=uuid4().hex
    )


def for_each_context(reply: Reply) -> list[Reply]:
    """Split a reply by audience and `contextId`, by which an official client knows its answer."""
    parts = for_each_audience(reply)
    return [each for part in parts for each in _for_each(part, lambda a: a.route.context_id)]


def for_each_audience(reply: Reply) -> list[Reply]:
    """Split a reply by channel or inbox. An owner's clients share a scope, but no inbox."""
    return _for_each(reply, lambda asker: asker.route.shared_place or asker.sender.principal)


def by_dm(reply: Reply) -> list[Reply]:
    """Turn a channel's reply into a DM for each asker, after a notice that says why."""
    why = f"I may not post in #{reply.channel}, so I am answering your mention here."
    private = reply.about(tuple(_rerouted(asker, channel=None) for asker in reply.askers))
    replies = []
    for each in for_each_audience(private):
        replies += [remark(each.to, each.askers, "notice", why), each] if each.outcome else [each]
    return replies


def with_less_metadata(reply: Reply) -> list[Reply]:
    """Return replies that repeat less of their requests, whose ids left no room for text."""
    if reply.summary:
        return [reply.but(summary=None)]
    if half := len(reply.askers) // 2:
        return [reply.about(reply.askers[:half]), reply.about(reply.askers[half:])]
    for asker in reply.askers:
        if asker.route.context_id is not None:
            return [reply.about((_rerouted(asker, context_id=None),))]
        if asker.route.id:
            return [reply.about((_rerouted(asker, id=""),))]
    raise TooLarge("The broker's size limit leaves no room for any text.")


def too_large_notice(reply: Reply) -> list[Reply]:
    """Return a notice to close the requests in place of a reply that the broker refuses."""
    text = "The broker refused my reply for its size. Ask for a shorter one."
    if reply.outcome is None or reply.text == text:
        return []
    return [reply.but(type="notice", parts=(Text(text=text),), outcome="failed", nonce="apology")]


def _rerouted(asker: ReplyAddress, **changes: str | None) -> ReplyAddress:
    return asker.but(route=asker.route.but(**changes))


def _for_each(reply: Reply, kind: Callable[[ReplyAddress], Hashable]) -> list[Reply]:
    groups: defaultdict[Hashable, list[ReplyAddress]] = defaultdict(list)
    for asker in reply.askers:
        groups[kind(asker)].append(asker)
    return [reply.about(tuple(askers)) for askers in groups.values()]


@dataclass(frozen=True)
class ReplyComposer:
    """Makes the mesh messages for a reply. Their ids are the same after a restart."""

    client: Client
    signer: IdSigner

    def part(self, reply: Reply, start: int) -> Message | None:
        """Return the longest message that goes on from `start`, or None if no text would fit."""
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

    def piece(self, asker: ReplyAddress, start: int, content: bytes) -> Message:
        """Return the DM that carries these bytes of a reply's files."""
        piece = Piece(upload=asker.route.id, start=start, base64=b64encode(content).decode())
        mark = ReplyMark(
            type="progress", covers=(asker.route.id,), conversation=asker.conversation, piece=piece
        )
        id = str(UUID(self.signer.sign(asker.key, "piece", start, len(content)), version=4))
        return self.client.compose(Direct(asker.sender.principal), "", id=id, extra=mark.as_extra())

    def piece_size(self, asker: ReplyAddress) -> int | None:
        """Return how many bytes a piece can carry, or None if the request's id leaves no room."""
        room = self.client.spare(self.piece(asker, MAX_ATTACHED, b""))
        return piece_size(room) if room >= MIN_ROOM else None

    def _message(self, reply: Reply, start: int, end: int) -> Message:
        askers = reply.askers
        last = askers[-1].route if askers else None
        files = tuple(ReplyFile(path=f.path, size=f.size, sha256=f.sha256) for f in reply.files)
        mark = ReplyMark(
            type=reply.type,
            covers=tuple(asker.route.id for asker in askers if asker.route.id),
            outcome=reply.outcome if end == len(reply.text) else None,
            approval=reply.approval_code,
            changed=reply.changed_files or None,
            conversation=askers[-1].conversation if askers else None,
            branch=reply.branch,
            pull_request=reply.pull_request,
            nothing_to_commit=reply.nothing_to_commit or None,
            files=files if files and end == len(reply.text) else None,
            summary=reply.summary if end == len(reply.text) else None,
        )
        name = self.signer.sign(askers[0].key if askers else reply.to, reply.nonce, start)
        return self.client.compose(
            Channel(reply.channel) if reply.channel else Direct(reply.to),
            reply.text[start:end],
            id=str(UUID(name, version=4)),
            reply_to=(last.id or None) if last else None,
            context_id=last.context_id if last else None,
            mentions=[asker.sender.name for asker in askers] if reply.channel else (),
            extra=mark.as_extra(),
        )
