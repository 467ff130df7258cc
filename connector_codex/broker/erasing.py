"""Erases messages from the store of `up`'s broker, which would otherwise only grow.

The stream's own limits will not do: they drop unread messages, and leave the text on the disk. So
each message is erased by its number, which overwrites it. Two things do that:

- A *sweep* erases what is of no use once delivered: the pieces of files, their receipts, and live
  steps.
- A *prune* erases every DM and post before a date, apart from those that someone has yet to read.

These calls need the broker's own token, so they are here and not in `mesh`.
"""

import base64
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import anyio
import structlog

from connector_codex.broker.record import store_path
from connector_codex.errors import SetupError
from connector_codex.protocol import MARK_FIELD, OPTIONS_FIELD
from connector_codex.state import write_whole
from connector_codex.system.paths import read_plain_file, real
from connector_codex.system.tasks import background
from mesh import Access, Invalid, MeshError, Message, jetstream
from mesh.connection import Connection
from mesh.errors import NotFound
from mesh.jetstream import Json
from mesh.login import login_for

log = structlog.get_logger()

SWEEP_INTERVAL = 10
DAY = 24 * 3600
STEP_LIFE = 600
"""Seconds after which a live step or a receipt is erased even if it is unread."""
PIECE_LIFE = 7 * DAY
"""Seconds for which a piece waits for its receipt, or for an addressee who has no inbox."""


@dataclass(frozen=True, slots=True)
class _Stored:
    """What decides the fate of a stored message."""

    sequence: int
    at: float
    subject: str
    upload: str | None = None
    """On a piece: the upload that it is part of."""
    needs_a_receipt: bool = False
    """Whether it is a piece of a reply's files, which only the machine that asked can take."""
    received: tuple[str, ...] = ()
    """On a receipt: the uploads that its sender has got whole."""
    is_step: bool = False
    has_mentions: bool = False

    @classmethod
    def of(cls, record: Json) -> Self:
        place = record["seq"], jetstream.moment(record["time"]).timestamp(), record["subject"]
        try:
            message = Message.from_json(base64.b64decode(record.get("data", "")))
        except Invalid:
            return cls(*place)
        extra = message.model_extra or {}
        match extra.get(MARK_FIELD) or extra.get(OPTIONS_FIELD):
            case {"piece": {"upload": str(upload)}}:
                return cls(*place, upload=upload, needs_a_receipt=MARK_FIELD in extra)
            case {"received": [*uploads]}:
                return cls(*place, received=tuple(map(str, uploads)))
            case {"steps": list()}:
                return cls(*place, is_step=True)
        return cls(*place, has_mentions=bool(message.mentions))


@dataclass(frozen=True)
class _Inboxes:
    """The sequence up to which each addressee has acked their DMs."""

    acked_to: dict[str, int]
    """An addressee can have several inboxes, and this is the figure of the one furthest behind."""

    def exists_for(self, message: _Stored) -> bool:
        return _addressee(message.subject) in self.acked_to

    def awaits(self, message: _Stored) -> bool:
        return self.acked_to.get(_addressee(message.subject), message.sequence) < message.sequence


class Eraser:
    def __init__(self, connection: Connection, state_dir: Path) -> None:
        self._connection = connection
        self._dms = connection.space.dm_stream
        # The note lies in the store, so that it goes if the store is deleted.
        self._note = real(store_path(state_dir)) / "swept"
        saved = read_plain_file(self._note)
        self._swept_to = self._seen_to = int(saved) if saved.isdecimal() else 0
        self._undelivered: list[_Stored] = []

    async def sweep(self, *, now: float) -> None:
        """Erase the pieces and steps that have been delivered, or that never will be."""
        last = (await self._call(f"STREAM.INFO.{self._dms}"))["state"]["last_seq"]
        if last < self._seen_to:  # The stream has been replaced.
            self._seen_to, self._undelivered = 0, []
        async for message in self._messages(self._dms, after=self._seen_to):
            self._seen_to = message.sequence
            if message.upload is not None or message.received or message.is_step:
                self._undelivered.append(message)
        if self._undelivered:
            inboxes, kept = await self._inboxes(), []
            received = {(_sender(m.subject), id) for m in self._undelivered for id in m.received}
            for message in self._undelivered:
                is_received = (_addressee(message.subject), message.upload) in received
                if is_received or _is_spent(message, inboxes, now):
                    await self._erase(self._dms, message)
                else:
                    kept.append(message)
            self._undelivered = kept
        swept_to = self._undelivered[0].sequence - 1 if self._undelivered else self._seen_to
        if swept_to != self._swept_to:
            write_whole(self._note, str(swept_to))
            self._swept_to = swept_to

    async def prune(self, *, before: float, posts_read_to: int, dry_run: bool = False) -> int:
        """Erase the messages from before that time, and return how many they were.

        A DM stays until it is acked, and a mention until the peer has read past it.
        """
        space, inboxes, count = self._connection.space, await self._inboxes(), 0

        def is_unread_mention(post: _Stored) -> bool:
            return post.has_mentions and post.sequence > posts_read_to

        for stream, stays in (self._dms, inboxes.awaits), (space.chat_stream, is_unread_mention):
            async for message in self._messages(stream, after=0):
                if message.at >= before:
                    break
                if not stays(message):
                    count += 1
                    if not dry_run:
                        await self._erase(stream, message)
        return count

    async def _messages(self, stream: str, *, after: int) -> AsyncIterator[_Stored]:
        while True:
            query = {"seq": after + 1, "next_by_subj": ">"}
            try:
                answer = await self._call(f"STREAM.MSG.GET.{stream}", query)
            except NotFound:
                return
            yield (message := _Stored.of(answer["message"]))
            after = message.sequence

    async def _inboxes(self) -> _Inboxes:
        consumers: list[Json] = []
        while True:
            page = await self._call(f"CONSUMER.LIST.{self._dms}", {"offset": len(consumers)})
            consumers += page["consumers"] or []
            if not page["consumers"] or len(consumers) >= page["total"]:
                break
        acked_to: dict[str, int] = {}
        for consumer in consumers:
            addressee = _addressee(consumer["config"].get("filter_subject", ""))
            # Until its first ack, an inbox can report a floor of 0 wherever it began.
            mark = consumer["ack_floor" if consumer["num_ack_pending"] else "delivered"]
            acked_to[addressee] = min(mark["stream_seq"], acked_to.get(addressee, 2**64))
        return _Inboxes(acked_to)

    async def _erase(self, stream: str, message: _Stored) -> None:
        query = {"seq": message.sequence}
        try:
            await self._call(f"STREAM.MSG.DELETE.{stream}", query)
        except MeshError:
            # The server's error is the same if a sweep or a prune has just erased the message.
            with suppress(NotFound):
                await self._call(f"STREAM.MSG.GET.{stream}", query)
                raise

    async def _call(self, api: str, body: Json | None = None) -> Json:
        return await jetstream.call(self._connection.latest, api, body)


@asynccontextmanager
async def open_eraser(access: Access, state_dir: Path) -> AsyncIterator[Eraser]:
    connection = Connection(access, login_for(access, "eraser"))
    async with connection.opened():
        yield Eraser(connection, state_dir)


@asynccontextmanager
async def erasing(
    access: Access, state_dir: Path, prune_after: float | None, posts_read_to: Callable[[], int]
) -> AsyncIterator[None]:
    """Sweep during the block. With `prune_after`, an age in seconds, also prune once a day."""

    async def run(eraser: Eraser) -> None:
        prune_at = 0.0
        while True:
            await anyio.sleep(SWEEP_INTERVAL)
            try:
                await eraser.sweep(now=(now := time.time()))
                if prune_after and now >= prune_at:
                    await eraser.prune(before=now - prune_after, posts_read_to=posts_read_to())
                    prune_at = now + DAY
            except (MeshError, SetupError, OSError) as error:
                log.warning("broker.erasing_delayed", cause=str(error))

    async with open_eraser(access, state_dir) as eraser, background() as tasks:
        tasks.start_soon(run, eraser)
        yield


def _is_spent(message: _Stored, inboxes: _Inboxes, now: float) -> bool:
    if message.upload is None:
        return not inboxes.awaits(message) or message.at < now - STEP_LIFE
    # A person's inboxes prove nothing: each `ask` has a new one, which starts after all before it.
    if inboxes.exists_for(message) and not message.needs_a_receipt:
        return not inboxes.awaits(message)
    return message.at < now - PIECE_LIFE


def _sender(subject: str) -> str:
    """Return the principal at the end of a DM's subject."""
    return ".".join(subject.split(".")[5:7])


def _addressee(subject: str) -> str:
    """Return the principal in `cotal.SPACE.inst.OWNER.ACTOR.…`, a DM's subject or its filter."""
    return ".".join(subject.split(".")[3:5])
