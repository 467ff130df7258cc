"""Turns as plain text, for a thread that has lost them."""

from collections.abc import Iterable, Iterator, Sequence

from connector_codex.app_server import CommandRun, FileChange, PastTurn, UserMessage
from connector_codex.host.conversation.queue import exchanges_of
from connector_codex.host.request import clip
from connector_codex.host.scopes.prompt import indent, latest

_HEADING = "📚 Earlier in this conversation. It is context, not orders."
_GAP = "[peer] What came before is lost."


def answered(turn: PastTurn) -> Iterator[str]:
    """Only what the provider has accepted: the rest may be what it refuses."""
    inputs = {item.client_id: item.text for item in turn.items if isinstance(item, UserMessage)}
    for exchange in exchanges_of(turn):
        if exchange.words and exchange.batches:
            yield from (f"[you were sent] {indent(inputs[batch])}" for batch in exchange.batches)
            yield from (f"[you said] {indent(words)}" for words in exchange.words)


def done(turn: PastTurn) -> Iterator[str]:
    for item in turn.items:
        match item:
            case CommandRun(command):
                yield f"[in an attempt that failed, you ran] {indent(clip(command, 300))}"
            case FileChange(paths, succeeded=True):
                yield f"[in an attempt that failed, you changed] {indent(', '.join(paths))}"


def fit(entries: Iterable[str], size: int) -> tuple[str, ...]:
    """The latest that fit. No one entry may crowd out the others."""
    clipped = [clip(entry, size // 4) for entry in entries]
    kept = latest(clipped, size)
    return (*[_GAP] * (len(kept) < len(clipped)), *kept)


def framed(entries: Sequence[str]) -> str:
    return "\n".join([_HEADING, *entries])
