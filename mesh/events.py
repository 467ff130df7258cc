"""The event plane: our runs, as frames on a channel that the whole space may read.

Readers expect one run at a time, each with an ending. So before a frame is sent it goes into a log,
together with the frame that would end its run. The next start sends what the log holds, and the
broker drops what it has already.
"""

import uuid
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio

from mesh import layout
from mesh.connection import Connection
from mesh.errors import Denied, Invalid, MeshError, TooLarge, Unavailable
from mesh.jetstream import Json
from mesh.member import ResolvedMember
from mesh.names import Channel, covers, event_channel
from mesh.presence import Heartbeat
from mesh.runs import Run, TurnSource, owed_after
from mesh.session import wire_size
from mesh.tasks import Backoff, Signal, background, log
from mesh.wire import decode, encode, now_ms

PROTOCOL = "ag-ui/0.0.57"
BATCH = 0.25
"""Seconds between the frames of a run. The stream keeps only a sender's last thousand."""
FAREWELL_TIMEOUT = 1


class EventPlane:
    """The publisher of our runs, from `Client.events`.

    A fault stops it for good, and nothing else.
    """

    def __init__(
        self,
        connection: Connection,
        identity: ResolvedMember,
        heartbeat: Heartbeat,
        path: Path | None,
    ) -> None:
        self.channel = event_channel(identity.principal)
        grants = connection.login.grants
        postable = grants.postable if grants else identity.member.may_post
        if connection.access.authenticated and not covers(postable, self.channel):
            raise Denied(f"The credentials may not post events to #{self.channel}. Grant that.")
        self.is_on = True
        self._connection = connection
        self._sender = {"id": identity.principal, "name": identity.member.name}
        self._heartbeat = heartbeat
        self._path = path
        self._epoch = str(uuid.uuid4())
        self._seq = 0
        self._latest: Run | None = None
        self._unframed: deque[tuple[Run, Json]] = deque()
        self._unsent: list[Json] = []
        self._owed: list[Json] = []
        """The events that would end what has been framed."""
        self._ending: list[Json] = []
        """The frame that holds the owed events, if there are any."""
        self._changes = Signal()

    def start(self, thread: str, source: TurnSource = "human") -> Run:
        if self._latest and self._latest.is_open:
            raise Invalid("A run is open already, and runs cannot nest. End it first.")
        if not thread:
            raise Invalid("A run needs a thread. Name one.")
        self._latest = Run(thread, source, self._add)
        return self._latest

    async def flush(self) -> None:
        """Return once the broker has stored every event so far, or the plane has stopped."""
        await self._changes.until(lambda: not (self._unframed or self._unsent))

    @asynccontextmanager
    async def publishing(self) -> AsyncIterator["EventPlane"]:
        self._unsent = self._left_over()
        self._heartbeat.announce_events(True)
        try:
            async with background() as tasks:
                tasks.start_soon(self._keep_publishing)
                yield self
        finally:
            if self._latest:
                self._latest.end("error")
            with anyio.move_on_after(FAREWELL_TIMEOUT, shield=True), suppress(MeshError, OSError):
                await self._send_all()
            self._stop()

    def _add(self, run: Run, event: Json) -> None:
        if self.is_on:
            self._unframed.append((run, event))
            self._changes.fire()

    async def _keep_publishing(self) -> None:
        try:
            while True:
                await self._changes.until(lambda: self._unframed or self._unsent)
                await self._send_all()
                with anyio.move_on_after(BATCH):
                    await self._changes.until(lambda: self._latest and not self._latest.is_open)
        except (MeshError, OSError) as error:
            log.error("mesh.events_stopped", cause=str(error))
            self._stop()

    def _stop(self) -> None:
        self.is_on = False
        self._unframed.clear()
        self._unsent.clear()
        self._heartbeat.announce_events(False)
        self._changes.fire()

    async def _send_all(self) -> None:
        while self._unframed or self._unsent:
            if not self._unsent:
                self._frame_next()
                self._write_log()
            await self._store(self._unsent[0])
            del self._unsent[0]
            self._write_log()
        self._changes.fire()

    async def _store(self, message: Json) -> None:
        connection, backoff = self._connection, Backoff("mesh.events_delayed")
        subject = connection.space.subject(self._sender["id"], Channel(self.channel))
        stream, body = connection.space.chat_stream, encode(message)
        while True:
            await connection.session()
            try:
                return await layout.store(connection, stream, subject, body, _headers(message))
            except Unavailable as error:
                await backoff.after(error)

    def _frame_next(self) -> None:
        """Frame as many of one run's events as fit. A longer text is cut, and goes on later."""
        run, events = self._unframed[0][0], list[Json]()
        empty = self._message(run, [])
        room = self._connection.latest.max_payload - wire_size(encode(empty), _headers(empty))
        while self._unframed and self._unframed[0][0] is run:
            event = self._unframed[0][1]
            if (size := len(encode(event)) + 1) > room:
                if head := _head(event, room):
                    events.append(event | {"delta": head})
                    self._unframed[0] = run, event | {"delta": event["delta"][len(head) :]}
                break
            room -= size
            events.append(self._unframed.popleft()[1])
        if not events:
            raise TooLarge("The broker's size limit leaves no room for an event.")
        self._unsent.append(self._message(run, events))
        self._seq += 1
        self._owed = owed_after(events, self._owed)
        self._ending = [self._message(run, self._owed)] if self._owed else []

    def _message(self, run: Run, events: list[Json]) -> Json:
        frame = {
            "kind": "ag-ui.frame",
            "protocol": PROTOCOL,
            "threadId": run.thread,
            "runId": run.id,
            "epoch": self._epoch,
            "seq": self._seq + 1,
            "events": events,
        }
        return {
            "id": str(uuid.uuid4()),
            # An editor tells its own run by this date, so a wait for the broker must not move it.
            "ts": events[0]["timestamp"] if events else now_ms(),
            "space": self._connection.space.name,
            "from": self._sender,
            "channel": self.channel,
            "parts": [frame],
        }

    def _write_log(self) -> None:
        if not self._path:
            return
        entry = {"channel": self.channel, "messages": self._unsent + self._ending}
        draft = self._path.with_suffix(".draft")
        try:
            draft.write_bytes(encode(entry))
            draft.replace(self._path)
        except OSError:  # A full disk passes. Meanwhile no log is better than an old one.
            self._path.unlink(missing_ok=True)

    def _left_over(self) -> list[Json]:
        """Read the frames that the last run did not send. A damaged or foreign log has none."""
        with suppress(OSError, Invalid):
            match decode(self._path.read_bytes()) if self._path else None:
                case {"channel": self.channel, "messages": list(messages)}:
                    return messages
        return []


def _headers(message: Json) -> dict[str, str]:
    return {"Nats-Msg-Id": message["id"]}


def _head(event: Json, room: int) -> str:
    """Return as much of the event's text as lets it fit in `room` bytes, which may be none."""
    room -= len(encode(event | {"delta": ""}))
    head: str = event.get("delta", "")[: max(0, room - 1)][:-1]
    while head and (size := len(encode(head))) > room:
        head = head[: len(head) * room // size]
    return head
