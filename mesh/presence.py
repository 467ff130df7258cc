"""Presence records, and the heartbeat that writes ours."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import anyio
from pydantic import Field

from mesh import jetstream, layout
from mesh.connection import Connection
from mesh.errors import MeshError, Unavailable
from mesh.member import ResolvedMember
from mesh.tasks import Signal, background, repeat
from mesh.wire import WireModel, encode, now_ms

Status = Literal["idle", "working", "waiting", "offline"]

PROTOCOL_VERSION = "0.4"
HEARTBEAT = 2
COALESCE = 0.05
"""A change waits this long, so that its write does not compete with the work that caused it."""
FAREWELL_TIMEOUT = 0.4
MAX_TEXT = 500
RESERVED = "ai.cotal."
"""Keys of a card's `meta` that state facts about the client, and so are never the caller's."""

_PROCESS_START = now_ms()


class Card(WireModel):
    id: str
    name: str
    kind: str = "endpoint"
    role: str | None = None
    description: str | None = None
    tags: tuple[str, ...] | None = None
    meta: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Condition:
    """Why a member cannot work as usual: `auth`, `rate_limit`, `approval` and so on."""

    code: str
    message: str | None = None
    source: str | None = None


class Presence(WireModel):
    card: Card
    status: str
    """A `Status`, or a newer one such as `asleep`, whose holder can still be written to."""
    ts: float
    activity: str | None = None
    condition: Condition | None = None


class Heartbeat:
    def __init__(self, connection: Connection, identity: ResolvedMember) -> None:
        self.runtime = {"id": secrets.token_hex(12), "startedAt": _PROCESS_START}
        """Callers address the `agent` endpoint by this id, so none reaches a later process."""
        self.has_events = False
        self.servings = 0
        self._endpoint: Callable[[], dict[str, bool]] | None = None
        self._connection = connection
        self._identity = identity
        self._subject = connection.space.presence.subject(identity.principal)
        self._status: Status = "idle"
        self._activity: str | None = None
        self._condition: Condition | None = None
        self._status_since = self._activity_since = self._condition_since = now_ms()
        self._unwritten = False
        self._changed = Signal()

    def set(self, status: Status, activity: str | None, condition: Condition | None) -> None:
        activity = activity[:MAX_TEXT] if activity else None
        if (status, activity, condition) == (self._status, self._activity, self._condition):
            return
        if (status, activity) != (self._status, self._activity):
            self._status_since = now_ms()
        if activity != self._activity:
            self._activity_since = now_ms()
        if condition != self._condition:
            self._condition_since = now_ms()
        self._status, self._activity, self._condition = status, activity, condition
        self._note_change()

    def announce_events(self, are_on: bool) -> None:
        self.has_events = are_on
        self._note_change()

    @contextmanager
    def announcing_endpoint(self, flags: Callable[[], dict[str, bool]]) -> Iterator[None]:
        self._endpoint = flags
        self.servings += 1
        self._note_change()
        try:
            yield
        finally:
            self._endpoint = None
            self._note_change()

    @asynccontextmanager
    async def beating(self) -> AsyncIterator[None]:
        try:
            with anyio.move_on_after(HEARTBEAT), suppress(Unavailable):
                await self._write()
            async with background() as tasks:
                tasks.start_soon(repeat, "mesh.presence_stalled", self._beat)
                yield
        finally:
            farewell = encode(self._record("offline"))
            with anyio.move_on_after(FAREWELL_TIMEOUT, shield=True), suppress(MeshError):
                await jetstream.store(self._connection.latest, self._subject, farewell)

    def _note_change(self) -> None:
        self._unwritten = True
        self._changed.fire()

    async def _beat(self) -> None:
        if not self._unwritten:
            await self._changed.wait(HEARTBEAT - COALESCE)
        await anyio.sleep(COALESCE)
        await self._write()

    async def _write(self) -> None:
        await self._connection.session()  # The record is dated after any wait, not before.
        self._unwritten = False
        record = encode(self._record(self._status) | self._activity_fields())
        stream = self._connection.space.presence.stream
        try:
            await layout.store(self._connection, stream, self._subject, record, {})
        except BaseException:
            self._unwritten = True
            raise

    def _record(self, status: Status) -> dict[str, object]:
        member = self._identity.member
        meta = {key: value for key, value in member.meta.items() if not key.startswith(RESERVED)}
        if member.kind == "agent":
            meta[f"{RESERVED}events"] = "on" if self.has_events else "off"
        card = _without_empty(
            id=self._identity.principal,
            name=member.name,
            kind=member.kind,
            owner=self._identity.owner,
            actor=member.actor,
            role=member.role,
            description=member.description,
            tags=member.tags,
            meta=meta,
            protocolVersion=PROTOCOL_VERSION,
        )
        return _without_empty(
            card=card,
            status=status,
            ts=now_ms(),
            lifecycleUid=member.lifecycle_uid,
            runtime=self.runtime | {"source": "endpoint-process"},
            attention=member.attention,
            environment=member.environment,
            channelModes=dict(member.channel_modes),
        )

    def _activity_fields(self) -> dict[str, object]:
        doing: dict[str, object] = {"statusSince": self._status_since}
        if self._activity:
            doing |= {"activity": self._activity, "activitySince": self._activity_since}
        if condition := self._condition:
            doing["condition"] = _without_empty(
                code=condition.code,
                source=condition.source,
                message=(condition.message or "")[:MAX_TEXT],
                since=self._condition_since,
            )
        if self._endpoint:
            doing["prompts"] = {"open": 0, "seq": self.servings}
            doing["agentEndpoint"] = self._endpoint()
        return doing


def _without_empty(**fields: object) -> dict[str, object]:
    """Leave out empty fields, since official readers drop a record that says `null`."""
    return {name: value for name, value in fields.items() if value}
