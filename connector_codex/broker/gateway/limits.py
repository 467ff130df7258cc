"""Bounds on what each person can leave in the broker: consumers, and stored messages.

A stream's own limits cannot do this, since under them one person's upload evicts another's unread
request. Nor does the broker say how much of a stream is whose. So the gateway counts what each
person sends, in *periods*. A period ends once it holds `PERIOD_BYTES` and is a week old, and then
whatever they sent before it began is deleted. A person therefore has at most two periods in the
store, and nothing is deleted within a week of being sent.
"""

import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import anyio
from pydantic import BaseModel

from connector_codex.broker.gateway.rules import WEEK, CreateConsumer, consumer_owner
from connector_codex.state import write_whole
from mesh import jetstream
from mesh.connection import Connection
from mesh.errors import NotFound
from mesh.jetstream import Json

MAX_CONSUMERS = 128
"""The most consumers that a person may have on one stream."""
PERIOD_BYTES = 10**9
LEAST_CHARGE = 1000
"""The bytes that even the smallest message counts for, since the broker indexes each."""
SAVE_EVERY = 10**6
"""The count on the disk is rounded up to this, so that few messages wait for a write."""


class OverLimit(Exception):
    """A person has reached a limit. The text tells them which, and what to do."""


class _Period(BaseModel, defer_build=True):
    began: float
    last_sequences: dict[str, int]
    """Where each stream ended when the period began."""
    sent: int = 0


class Limits:
    def __init__(self, broker: Connection, folder: Path) -> None:
        self._broker = broker
        self._folder = folder
        self._periods: dict[str, _Period] = {}
        self._locks = defaultdict[str, anyio.Lock](lambda: anyio.Lock(fast_acquire=True))

    async def create_consumer(self, actor: str, wanted: CreateConsumer) -> Json:
        """Create a consumer if the person has room for it, and return the broker's answer."""
        async with self._locks[actor]:
            if len(await self._consumers_of(actor, wanted.stream)) >= MAX_CONSUMERS:
                raise OverLimit(
                    f"You have {MAX_CONSUMERS} inboxes or readers on this mesh, which is the "
                    "limit. Close some commands. A chat's inbox goes after a week without use."
                )
            session = self._broker.latest
            return await jetstream.create_consumer(session, wanted.stream, wanted.config)

    async def charge(self, actor: str, size: int) -> None:
        """Count a message against the person's period, or raise `OverLimit`."""
        size = max(size, LEAST_CHARGE)
        async with self._locks[actor]:
            period = self._periods.get(actor) or self._saved(actor) or await self._new_period()
            if period.sent + size > PERIOD_BYTES:
                period = await self._period_after(period, actor)
            steps = (period.sent + size) // SAVE_EVERY
            if period is not self._periods.get(actor) or steps > period.sent // SAVE_EVERY:
                rounded = period.model_copy(update={"sent": (steps + 1) * SAVE_EVERY})
                write_whole(self._path(actor), rounded.model_dump_json())
            period.sent += size
            self._periods[actor] = period

    async def release(self, actor: str) -> None:
        """Delete a removed person's consumers, and the anycasts that they still have waiting."""
        session, space = self._broker.latest, self._broker.space
        for stream in (space.dm_stream, space.chat_stream):  # The roster's expire in seconds.
            for name in await self._consumers_of(actor, stream):
                with suppress(NotFound):
                    await jetstream.call(session, f"CONSUMER.DELETE.{stream}.{name}")
        anycasts = {"filter": self._sent_by(actor)[space.task_stream]}
        await jetstream.call(session, f"STREAM.PURGE.{space.task_stream}", anycasts)

    async def _consumers_of(self, actor: str, stream: str) -> list[str]:
        names = await jetstream.consumer_names(self._broker.latest, stream)
        return [name for name in names if consumer_owner(actor) in name]

    async def _new_period(self) -> _Period:
        ends = {
            stream: (await self._info(stream))["state"]["last_seq"] for stream in self._sent_by("*")
        }
        return _Period(began=time.time(), last_sequences=ends)

    async def _period_after(self, full: _Period, actor: str) -> _Period:
        if time.time() < full.began + WEEK:
            end = datetime.fromtimestamp(full.began + WEEK, UTC)
            raise OverLimit(
                f"You have sent {PERIOD_BYTES / 10**9:g} GB within a week, which is the limit. "
                f"Send this again after {end:%Y-%m-%d %H:%M} UTC."
            )
        for stream, subjects in self._sent_by(actor).items():
            created = jetstream.moment((await self._info(stream))["created"]).timestamp()
            # A newer stream has other sequences. And the broker takes a `seq` of 1 for no limit.
            if created < full.began and (last := full.last_sequences.get(stream)):
                older = {"filter": subjects, "seq": last + 1}
                await jetstream.call(self._broker.latest, f"STREAM.PURGE.{stream}", older)
        return await self._new_period()

    def _sent_by(self, actor: str) -> dict[str, str]:
        """Return each stream of messages, with the subjects that the person sends to it."""
        space = self._broker.space
        return {
            space.dm_stream: f"{space.prefix}.inst.*.*.local.{actor}",
            space.chat_stream: f"{space.prefix}.chat.local.{actor}.>",
            space.task_stream: f"{space.prefix}.svc.*.local.{actor}",
        }

    async def _info(self, stream: str) -> Json:
        return await jetstream.call(self._broker.latest, f"STREAM.INFO.{stream}")

    def _saved(self, actor: str) -> _Period | None:
        with suppress(FileNotFoundError, ValueError):  # A power cut can leave the file empty.
            return _Period.model_validate_json(self._path(actor).read_bytes())
        return None

    def _path(self, actor: str) -> Path:
        return self._folder / f"{actor}.json"
