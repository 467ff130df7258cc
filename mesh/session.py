"""One connection to one server, from dial to loss.

Nothing outlives a session: when it ends, every call in flight fails at once, and nothing is
buffered for later. NATS reports a denial apart from the call that caused it, so the two are
matched here, and a denied call fails as denied instead of timing out.
"""

import asyncio
import itertools
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio

from mesh.errors import Denied, Disconnected, MeshError, NoResponders, TooLarge, Unavailable
from mesh.transport import Packet, Transport

REQUEST_TIMEOUT = 5
"""Seconds that the broker has for an answer. Time on the link, either way, does not count."""
QUICK_ANSWER = 0.5
"""Seconds within which most answers come, so that they cost no ping."""
CLOSE_TIMEOUT = 0.2
LINGERING_HANDLERS = 32

Handler = Callable[[Packet], None]


class PendingCall:
    """A wait for one outcome, whichever comes first."""

    def __init__(self, subjects: tuple[str, ...]) -> None:
        self.subjects = subjects
        self._outcome: asyncio.Future[Packet | MeshError] = asyncio.Future()

    def end(self, outcome: Packet | MeshError) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    async def check_not_refused(self, transport: Transport) -> None:
        """Confirm a call that has no answer. A refusal would come before the pong."""
        either: list[asyncio.Future[Any]] = [self._outcome, await transport.ping()]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._outcome.done() and isinstance(outcome := self._outcome.result(), MeshError):
            raise outcome

    async def answer(self, transport: Transport, timeout: float) -> Packet:
        # The first pong shows that the request has arrived, the second that no answer is under way.
        for patience in (QUICK_ANSWER, timeout):
            if not self._outcome.done():
                await asyncio.wait([self._outcome], timeout=patience)
            if not self._outcome.done():
                either: list[asyncio.Future[Any]] = [self._outcome, await transport.ping()]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        subject = self.subjects[0]
        self.end(Unavailable(f"The broker gave no answer on {subject}."))
        outcome = self._outcome.result()
        if isinstance(outcome, MeshError):
            raise outcome
        if outcome.status.startswith("503") and not outcome.reply:
            raise NoResponders(f"Nothing on the broker serves {subject}.")
        return outcome


class BrokerSession:
    def __init__(self, connection_id: str) -> None:
        self.lost = anyio.Event()
        self.on_refusal: Callable[[str], None] | None = None
        """This is called with the subject, in lower case, of each refused subscription."""
        self._transport = Transport(self._dispatch, self._note_error, self._end)
        self._inbox = f"_INBOX_{connection_id}.{secrets.token_hex(8)}"
        self._numbers = itertools.count()
        self._calls: dict[str, PendingCall] = {}
        self._handlers: dict[int, Handler] = {}
        self._lingering: deque[int] = deque()

    async def open(self, server: str, **options: Any) -> None:
        try:
            await self._transport.dial(server, **options)
            await self.subscribe(f"{self._inbox}.*", self._answer)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        with anyio.move_on_after(CLOSE_TIMEOUT, shield=True):
            await self._transport.close()

    @property
    def max_payload(self) -> int:
        return self._transport.max_payload

    @property
    def server_version(self) -> tuple[int, int, int]:
        version = self._transport.connected_server_version
        return version.major, version.minor, version.patch

    @property
    def other_servers(self) -> list[str]:
        """The rest of the cluster, as this server has announced it."""
        return [url.geturl() for url in self._transport.discovered_servers]

    def new_inbox(self) -> str:
        return f"{self._inbox}_{next(self._numbers)}"

    async def send(
        self, subject: str, body: bytes, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        self._check_alive()
        # nats-py does not count the headers, and the server hangs up on whoever miscounts.
        if (size := wire_size(body, headers)) > self.max_payload:
            raise TooLarge(f"The message has {size} bytes; the broker takes {self.max_payload}.")
        await self._transport.publish(subject, body, reply, headers or None)

    async def request(
        self, subject: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> Packet:
        reply = f"{self._inbox}.{next(self._numbers)}"
        with self._call(subject, reply) as call:
            await self.send(subject, body, reply, headers)
            return await call.answer(self._transport, REQUEST_TIMEOUT)

    async def request_many(
        self, subject: str, body: bytes, *, reply: str, take: Callable[[Packet], bool], wait: float
    ) -> Packet:
        """Send a request, and give its answers to `take` until it says that one was the last."""

        def hear(packet: Packet) -> None:
            # Looked up, since this handler lingers and must not keep the last answer's body.
            if take(packet) and (waiting := self._calls.get(reply)):
                waiting.end(packet)

        with self._call(subject, reply) as call:
            async with self.subscription(reply, hear):
                await self.send(subject, body, reply)
                return await call.answer(self._transport, wait + REQUEST_TIMEOUT)

    async def subscribe(self, subject: str, handler: Handler) -> Any:
        self._check_alive()
        subscription = await self._transport.subscribe(subject)
        self._handlers[subscription._id] = handler
        return subscription

    async def subscribe_or_fail(self, subject: str, handler: Handler) -> None:
        """Return only once the broker has accepted it. It cannot time out, and so be made twice."""
        with self._call(subject, subject) as call:
            await self.subscribe(subject, handler)
            await call.check_not_refused(self._transport)

    @asynccontextmanager
    async def subscription(self, subject: str, handler: Handler) -> AsyncIterator[None]:
        """Subscribe for the block. `handler` still gets what was on its way when that ended."""
        subscription = await self.subscribe(subject, handler)
        try:
            yield
        finally:
            self._lingering.append(subscription._id)
            if len(self._lingering) > LINGERING_HANDLERS:
                del self._handlers[self._lingering.popleft()]
            if not self.lost.is_set():
                await subscription.unsubscribe()

    async def catch_up(self) -> None:
        """Return once the server has read all that we sent, and we all that it sent."""
        with suppress(NoResponders):
            await self.request("$JS.API.INFO")

    async def idle(self, seconds: float | None) -> None:
        """Sleep, but raise as soon as the session ends."""
        with anyio.move_on_after(seconds):
            await self.lost.wait()
        self._check_alive()

    @contextmanager
    def _call(self, subject: str, reply: str) -> Iterator[PendingCall]:
        self._calls[reply] = call = PendingCall((subject, reply))
        try:
            yield call
        finally:
            del self._calls[reply]

    def _check_alive(self) -> None:
        if self.lost.is_set():
            raise _disconnected()

    def _dispatch(self, subscription: int, packet: Packet) -> None:
        if handler := self._handlers.get(subscription):
            handler(packet)

    def _answer(self, packet: Packet) -> None:
        if call := self._calls.get(packet.subject):
            call.end(packet)

    def _note_error(self, text: str) -> None:
        denial = re.search(r'permissions violation for (publish|subscription) to "(.*?)"', text)
        if not denial:
            return
        verb, subject = denial.groups()
        for call in self._calls.values():
            if subject in map(str.lower, call.subjects):
                call.end(Denied(f"The credentials have no grant for {call.subjects[0]}."))
        if verb == "subscription" and self.on_refusal:
            self.on_refusal(subject)

    def _end(self) -> None:
        self.lost.set()
        for call in self._calls.values():
            call.end(_disconnected())


def wire_size(body: bytes, headers: dict[str, str] | None) -> int:
    """The bytes that count against the server's `max_payload`."""
    if not headers:
        return len(body)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return len(f"NATS/1.0\r\n{lines}\r\n") + len(body)


def _disconnected() -> Disconnected:
    return Disconnected("The connection to the broker was lost.")
