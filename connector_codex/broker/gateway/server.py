"""Accepts colleagues' connections, checks their invitations, and carries their lines."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import structlog
from anyio.abc import ByteStream, SocketAttribute, SocketListener, SocketStream, TaskGroup
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream

from connector_codex.broker.gateway import protocol
from connector_codex.broker.gateway.limits import Limits, OverLimit
from connector_codex.broker.gateway.protocol import ProtocolError, Publish, Subscribe, Unsubscribe
from connector_codex.broker.gateway.rules import CreateConsumer, Forbidden, Rules, Store
from connector_codex.broker.listener import Listener
from connector_codex.broker.people import LoginRefused, PeopleFile
from connector_codex.broker.record import LOOPBACK, BrokerRecord
from connector_codex.broker.tls import ServerTls
from connector_codex.errors import SetupError, first_of
from mesh import MeshError, background
from mesh.connection import Connection
from mesh.errors import Disconnected, NoResponders, Unreachable
from mesh.jetstream import Json
from mesh.login import login_for
from mesh.removals import PEOPLE_CHANGED, REMOVALS
from mesh.tasks import repeat
from mesh.transport import Packet
from mesh.wire import encode

log = structlog.get_logger()

LOGIN_TIMEOUT = 10
MAX_LOGINS = 128
"""The most connections that may be logging in at once."""
MAX_CONNECTIONS = 32
"""The most connections of one person."""
MAX_SUBSCRIPTIONS = 256
"""The most subscriptions on one connection."""
GROWTH = 1024
"""The bytes of the broker's limit that are kept for the name and the id that we put in."""
LAST_WORDS_TIMEOUT = 1

_HUNG_UP = (
    OSError,
    anyio.EndOfStream,
    anyio.IncompleteRead,
    anyio.BrokenResourceError,
    anyio.ClosedResourceError,
)


class _NotNow(Exception):
    """A login fails for a reason that passes, so the client should dial again."""


@dataclass(eq=False)
class _Caller:
    address: str
    scope: anyio.CancelScope
    """Cancelling this ends the connection. Until the login is done, it has a deadline."""
    actor: str | None = None


@asynccontextmanager
async def run_gateway(
    record: BrokerRecord, state_dir: Path, operator: str, listener: Listener | None = None
) -> AsyncIterator[None]:
    """Serve for as long as the block runs. With no `listener`, only this machine is served.

    `operator` is the principal of the operator's own chat.
    """
    listener = listener or Listener(LOOPBACK, record.gateway_port, LOOPBACK, None)
    tls = ServerTls(state_dir, listener.tls)
    broker = Connection(record.access, login_for(record.access, "gateway"))
    limits = Limits(broker, state_dir / "mesh" / "sent")
    gateway = _Gateway(tls, record, broker, PeopleFile(state_dir), limits, operator)
    async with (
        await SocketListener.from_socket(listener.bind()) as socket,
        broker.opened(),
        background() as tasks,
    ):
        tasks.start_soon(repeat, "gateway.removal_delayed", gateway.follow_removals)
        tasks.start_soon(gateway.accept, socket, tasks)
        yield


async def disconnect_removed(record: BrokerRecord) -> None:
    """Have a running gateway read the list of people, and return once the removed are gone."""
    broker = Connection(record.access, login_for(record.access, "revoke"))
    # A gateway that cannot be reached this way reads the list as soon as it has its broker.
    with suppress(NoResponders, Unreachable):
        async with broker.opened():
            await broker.latest.request(PEOPLE_CHANGED)


@dataclass
class _Gateway:
    tls: ServerTls
    record: BrokerRecord
    broker: Connection
    people: PeopleFile
    limits: Limits
    operator: str
    callers: list[_Caller] = field(default_factory=list)
    announced: set[str] = field(default_factory=set)
    """The actors that were last announced as removed."""

    async def accept(self, listener: SocketListener, tasks: TaskGroup) -> None:
        while True:
            try:
                tasks.start_soon(self._serve, await listener.accept())
            except OSError:  # Out of descriptors, or the caller has already left.
                await anyio.sleep(0.1)

    async def follow_removals(self) -> None:
        session = await self.broker.session()

        async def answer(reply: str) -> None:
            with suppress(MeshError):
                await self._disconnect_removed()
                await session.send(reply, b"")

        def hear(request: Packet) -> None:
            tasks.start_soon(answer, request.reply)

        async with background() as tasks, session.subscription(PEOPLE_CHANGED, hear):
            await self._disconnect_removed()
            await session.lost.wait()

    async def _disconnect_removed(self) -> None:
        removed = self.people.latest().removed_actors
        for caller in self.callers:
            if caller.actor in removed:
                caller.scope.cancel()  # The client dials again, and is then told why.
        await self._announce_removals()
        # The operator's own inboxes and anycasts bear the same actor as a laptop that adopted it.
        for actor in removed - {self.operator.removeprefix("local.")}:
            await self.limits.release(actor)

    async def _announce_removals(self) -> None:
        """Tell the other peers, so that they end those people's work."""
        with suppress(Disconnected):  # They subscribe again when the broker is back.
            await self.broker.latest.send(REMOVALS, self._removals().body)

    def _removals(self) -> Publish:
        self.announced = self.people.latest().removed_actors
        # The operator's laptop may have adopted their principal, and revoking that leaves it.
        principals = {f"local.{actor}" for actor in self.announced} - {self.operator}
        return Publish(REMOVALS, "", b"", encode({"principals": sorted(principals)}))

    async def _serve(self, socket: SocketStream) -> None:
        """Serve one connection. Whatever goes wrong in it ends only that connection."""
        try:
            async with socket:
                address = str(socket.extra(SocketAttribute.remote_address, ("",))[0])
                with anyio.move_on_after(LOGIN_TIMEOUT) as scope:
                    self.callers.append(caller := _Caller(address, scope))
                    try:
                        self._limit_logins()
                        await self._converse(socket, caller)
                    finally:
                        self.callers.remove(caller)
        except Exception as error:
            if not isinstance(first_of(error), _HUNG_UP):
                log.exception("gateway.fault")

    def _limit_logins(self) -> None:
        """Drop the oldest login of the busiest address, so that a flood shuts out only itself."""
        waiting = [c for c in self.callers if not (c.actor or c.scope.cancel_called)]
        if len(waiting) > MAX_LOGINS:
            [(busiest, _)] = Counter(caller.address for caller in waiting).most_common(1)
            next(caller for caller in waiting if caller.address == busiest).scope.cancel()

    async def _converse(self, socket: SocketStream, caller: _Caller) -> None:
        session = self.broker.latest
        max_payload = session.max_payload - GROWTH
        info = {
            "version": ".".join(map(str, session.server_version)),
            "max_payload": max_payload,
            **dict.fromkeys(("headers", "auth_required", "tls_required"), True),
        }
        await socket.send(b"INFO %b\r\n" % encode(info))
        client = _Side(
            await TLSStream.wrap(
                socket, server_side=True, ssl_context=self.tls.context(), standard_compatible=False
            )
        )
        try:
            actor, rules = await self._log_in(client, caller)
            async with self._dial_broker() as broker:
                caller.scope.deadline = float("inf")
                limits, removals = self.limits, self._removals
                await _Relay(client, broker, actor, rules, limits, max_payload, removals).run()
        except LoginRefused as reason:
            await client.send_last(f"Authorization Violation: {reason}")
        except _NotNow as reason:
            await client.send_last(f"Not Now: {reason}")
        except ProtocolError as reason:
            await client.send_last(str(reason))

    async def _log_in(self, client: "_Side", caller: _Caller) -> tuple[str, Rules]:
        actor, password = await protocol.read_login(client.incoming)
        try:
            person, ticket = await self.people.log_in(actor, password)
        except (SetupError, OSError) as error:
            log.error("gateway.people_unreadable", cause=str(error))
            raise _NotNow("Its host cannot check invitations. Tell them.") from None
        # Nothing waits between that check and this note, so a removal cannot miss the connection.
        if sum(each.actor == actor for each in self.callers) >= MAX_CONNECTIONS:
            raise _NotNow(f"You have {MAX_CONNECTIONS} connections, which is the limit. Close one.")
        caller.actor = actor
        if actor in self.announced:  # They have been invited again, with `--adopt`.
            await self._announce_removals()
        return actor, Rules(self.broker.space, person.actor, person.name, ticket.role)

    @asynccontextmanager
    async def _dial_broker(self) -> AsyncIterator["_Side"]:
        away = _NotNow("Its broker is away. Try again.")
        if self.broker.latest.lost.is_set():
            raise away
        try:
            socket = await anyio.connect_tcp(LOOPBACK, self.record.port)
        except OSError:
            raise away from None
        async with socket:
            broker = _Side(socket)
            await protocol.read_frame(broker.incoming)  # Its `INFO` is not for the client.
            options = {
                "auth_token": self.record.token,
                "verbose": False,
                "pedantic": False,  # Or it hangs up on a `>` in the subject of an API call.
                "headers": True,
                "no_responders": True,
            }
            await broker.send(b"CONNECT %b\r\n" % encode(options))
            yield broker


class _Side:
    """One end of a relay, to which several tasks may each send whole frames."""

    def __init__(self, stream: ByteStream) -> None:
        self.incoming = BufferedByteReceiveStream(stream)
        self._stream = stream
        self._sending = anyio.Lock(fast_acquire=True)

    async def send(self, frame: bytes) -> None:
        async with self._sending:
            await self._stream.send(frame)

    async def send_last(self, error: str) -> None:
        """Send an error, and read on for a moment: a close with unread input would discard it."""
        with anyio.move_on_after(LAST_WORDS_TIMEOUT):
            await self.send(protocol.error_line(error))
            async for _ in self._stream:
                pass


@dataclass
class _Relay:
    """Carries one person's lines to the broker, as far as the rules and the limits allow."""

    client: _Side
    broker: _Side
    actor: str
    rules: Rules
    limits: Limits
    max_payload: int
    removals: Callable[[], Publish]
    subscriptions: set[int] = field(default_factory=set)

    async def run(self) -> None:
        async with background() as tasks:
            tasks.start_soon(self._carry_back)
            while True:
                command = await protocol.read_command(self.client.incoming, self.max_payload)
                match command:
                    case Publish():
                        await self._publish(command)
                    case Subscribe():
                        await self._subscribe(command)
                    case Unsubscribe():
                        self.subscriptions.discard(command.id)
                        await self.broker.send(bytes(command))
                    case _:
                        await self.broker.send(bytes(command))

    async def _carry_back(self) -> None:
        while True:
            await self.client.send(await protocol.read_frame(self.broker.incoming))

    async def _subscribe(self, command: Subscribe) -> None:
        has_room = len(self.subscriptions) < MAX_SUBSCRIPTIONS
        if has_room and self.rules.may_subscribe(command.subject):
            self.subscriptions.add(command.id)
            await self.broker.send(bytes(command))
            if command.subject == REMOVALS:
                await self.broker.send(bytes(self.removals()))
        else:
            await self._forbid("Subscription", command.subject)

    async def _publish(self, command: Publish) -> None:
        try:
            match allowed := self.rules.check(command):
                case Publish():
                    await self.broker.send(bytes(allowed))
                case Store(message):
                    size = len(message.headers) + len(message.body)
                    if size > self.max_payload + GROWTH:
                        raise Forbidden
                    await self._charge(len(message.subject) + size)
                    await self.broker.send(bytes(message))
                case CreateConsumer():
                    created = await self.limits.create_consumer(self.actor, allowed)
                    await self._answer(command, created)
        except Forbidden:
            await self._forbid("Publish", command.subject)
        except OverLimit as reason:
            await self._answer(command, {"error": {"code": 403, "refusal": str(reason)}})
        except MeshError as error:
            await self._answer(command, {"error": {"code": 503, "description": str(error)}})

    async def _charge(self, size: int) -> None:
        try:
            await self.limits.charge(self.actor, size)
        except OSError as error:
            raise MeshError(f"the host cannot store it: {error.strerror}") from None

    async def _answer(self, request: Publish, answer: Json) -> None:
        """Answer in JetStream's place. The rules have found the reply subject to be theirs."""
        if request.reply:
            await self.broker.send(bytes(Publish(request.reply, "", b"", encode(answer))))
        else:
            await self._forbid("Publish", request.subject)

    async def _forbid(self, verb: str, subject: str) -> None:
        """Send the broker's own words for a refusal, which leaves the connection open."""
        await self.client.send(
            protocol.error_line(f'Permissions Violation for {verb} to "{subject}"')
        )
