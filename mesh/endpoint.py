"""Serving the `agent` endpoint, through which an owner's editor drives an agent."""

import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import anyio

from mesh import contract
from mesh.connection import Connection
from mesh.contract import Arguments, ById, CommandCall, CommandRefused, Envelope, TurnArguments
from mesh.delivery import REDIRECT_HEADERS
from mesh.errors import Denied, MeshError
from mesh.jetstream import Json
from mesh.member import ResolvedMember
from mesh.names import LIFECYCLE_UID, PRINCIPAL
from mesh.presence import Heartbeat
from mesh.tasks import Signal, background, log, repeat
from mesh.transport import Packet
from mesh.turns import Turn, Turns
from mesh.wire import encode

AT_ONCE = 32
"""The most requests that are answered at once. As many more wait, and the rest are dropped."""
LINGER = 0.6
"""Seconds for which a stop waits, so that whoever polls a queued turn hears it refused."""

_SERVED = {"describe", *contract.COMMANDS} - {"command", "set-name", "set-model", "set-label"}
_CALL = re.compile(
    rf"([\w-]+)\.(owner|grant)\.(({PRINCIPAL.pattern})\.{LIFECYCLE_UID.pattern}\.[\w-]{{22,64}})",
    re.ASCII,
)


class ContextUse(NamedTuple):
    """Tokens in the model's context window, and the window's size."""

    used: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Controls:
    """What the agent offers, beside turns."""

    interrupt: Callable[[], Awaitable[bool]] | None = None
    """This stops the owner's running turn, and says whether there was one."""
    usage: Callable[[], ContextUse | None] | None = None
    images: bool = False
    admits: Callable[[str], bool] = lambda principal: True
    """This decides who may call, on an open mesh. Elsewhere the broker does."""


class Endpoint:
    def __init__(
        self,
        connection: Connection,
        identity: ResolvedMember,
        heartbeat: Heartbeat,
        controls: Controls,
    ) -> None:
        self._connection = connection
        self._identity = identity
        self._heartbeat = heartbeat
        self._controls = controls
        self._turns = Turns()
        us = f"{identity.principal}.{identity.member.lifecycle_uid}.{heartbeat.runtime['id']}"
        self._requests = f"{connection.space.prefix}.ep.prin.agent.{us}."
        self._replies = f"{connection.space.prefix}.ep.prin-reply.agent.{us}."
        self._pending: deque[Packet] = deque()
        self._changes = Signal()
        self._stopping = False

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Turns]:
        try:
            async with background() as tasks:
                tasks.start_soon(repeat, "mesh.endpoint_stalled", self._listen)
                tasks.start_soon(self._answer_all)
                yield self._turns
        finally:
            self._stopping = True
            if self._turns.refuse_all("The agent has stopped."):
                with anyio.move_on_after(LINGER, shield=True):
                    await self._answer_all()

    async def _listen(self) -> None:
        """Serve for as long as one session lasts. The next may have other grants."""
        session, grants = await self._connection.session(), self._connection.login.grants
        try:
            if grants and not grants.serves:
                raise Denied("The credentials have no grant for it. Newly minted ones have.")
            await session.subscribe_or_fail(f"{self._requests}*.*.*.*.*.*", self._on_packet)
        except Denied as error:
            log.info("mesh.endpoint_not_served", cause=str(error))
            await session.lost.wait()
            return
        with self._heartbeat.announcing_endpoint(self._flags):
            await session.lost.wait()

    def _flags(self) -> dict[str, bool]:
        controls, turn = self._controls, self._heartbeat.has_events
        return {
            "interrupt": controls.interrupt is not None,
            "turn": turn,
            "images": turn and controls.images,
            "usage": controls.usage is not None,
            "setModel": False,
        }

    def _on_packet(self, packet: Packet) -> None:
        if len(self._pending) < AT_ONCE and REDIRECT_HEADERS.isdisjoint(packet.headers):
            self._pending.append(packet)
            self._changes.fire()

    async def _answer_all(self) -> None:
        async def answer_each() -> None:
            while True:
                await self._changes.until(lambda: self._pending)
                await self._answer(self._pending.popleft())

        async with anyio.create_task_group() as tasks:
            for _ in range(AT_ONCE):
                tasks.start_soon(answer_each)

    async def _answer(self, packet: Packet) -> None:
        """Answer at the subject that names the caller. A reply subject could point anywhere."""
        if not (named := _CALL.fullmatch(packet.subject.removeprefix(self._requests))):
            return
        command, authority, address, caller = named.groups()
        if reply := await self._reply(CommandCall(command, authority, caller), packet.body):
            with suppress(MeshError):  # The caller's deadline tells it.
                await self._connection.latest.send(self._replies + address, encode(reply))

    async def _reply(self, call: CommandCall, body: bytes) -> Json | None:
        id = "invalid"
        try:
            fields = contract.fields_of(body)
            if fields.get("replyExpected") is False:
                return None
            envelope = contract.envelope_of(fields)
            id = envelope.id
            served = _SERVED - {name for name, is_on in self._flags().items() if not is_on}
            arguments = contract.arguments_of(envelope, call, served)
            return {"v": 1, "id": id, "ok": True, "data": await self._run(envelope, arguments)}
        except CommandRefused as refusal:
            error = refusal.error
        except Exception:
            log.exception("mesh.endpoint_fault", command=call.command)
            error = CommandRefused(
                "internal", "The agent failed. See its log.", outcome="unknown"
            ).error
        return {"v": 1, "id": id, "ok": False, "error": error}

    async def _run(self, envelope: Envelope, arguments: Arguments) -> Json:
        controls, command, sender = self._controls, envelope.op.command, envelope.sender
        if not (self._connection.access.authenticated or controls.admits(sender.id)):
            raise CommandRefused("permission-denied", "This agent takes no requests from you.")
        if command in ("turn", "interrupt"):
            if sender.id == self._identity.principal:
                raise CommandRefused("permission-denied", "An agent may not drive itself.")
            if self._stopping:
                raise CommandRefused("unavailable", "The agent is stopping.")
        match command, arguments:
            case "turn", TurnArguments(text=text, images=images):
                if not (text.strip() or images):
                    raise CommandRefused("bad-request", "A turn needs text or an image.")
                if images and not controls.images:
                    raise CommandRefused("unimplemented", "This agent takes no images.")
                return {"id": self._turns.add(Turn(text, tuple(images), sender.id, sender.name))}
            case "command-state", ById(id=id):
                return {"state": self._turns.state(id)}
            case "command-cancel", ById(id=id):
                return {"state": self._turns.cancel(id)}
            case "interrupt", _ if controls.interrupt:
                return {"state": "interrupted" if await controls.interrupt() else "idle"}
            case "usage", _ if controls.usage:
                context = controls.usage()
                return {"supported": True} | ({"context": context._asdict()} if context else {})
            case "commands", _:
                return {"supported": False}
            case "prompts", _:
                runtime, seq = self._heartbeat.runtime, self._heartbeat.servings
                return {"runtime": runtime, "seq": seq, "open": [], "closed": []}
            case "describe", _:
                return contract.describe(self._identity.owner)
        raise CommandRefused("not-found", "This agent asks its owner no questions.")
