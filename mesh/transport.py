"""nats-py, narrowed to one connection whose traffic is handed over in arrival order.

This is the only module that imports nats-py, and it overrides some of its private methods.
`_process_msg` would give each subscription a queue and a task, which loses the order between
them, and would end the reader for good on a subject or header that is not UTF-8. `_close` would
fail half-way on a dead socket, before it had told anyone. `_ping_interval` would give up a link
whose pong is only queued behind a large message.
"""

import asyncio
import logging
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import anyio

from mesh import pinning
from mesh.access import Access, Invitation
from mesh.errors import Denied, MeshError, Unreachable
from mesh.lazy_import import deferring

with deferring("aiohttp"):  # It takes a fifth of a client's start, and only `ws://` needs it.
    from nats.aio.client import Client
    from nats.errors import SecureConnWantedError, StaleConnectionError
    from nats.protocol.parser import Parser

DIAL_TIMEOUT = 5
PING_INTERVAL = 5
"""A link that stays silent through three of these is given up."""
SLOWEST_LINK = 10_000
"""The slowest upload that we wait for, in bytes a second. Nothing shows how far one has got."""

# nats-py upgrades to TLS behind its stream's back, so asyncio prints this at every orderly close.
logging.getLogger("asyncio").addFilter(
    lambda record: not str(record.msg).startswith("returning true from eof_received()")
)


@dataclass(frozen=True, slots=True)
class Packet:
    subject: str
    reply: str
    body: bytes
    headers: dict[str, str]
    """The headers, by their names in lower case."""
    status: str
    """The status line, such as `404 No Messages`, when the server speaks for itself."""

    @classmethod
    def parse(cls, subject: bytes, reply: bytes, body: bytes, header_block: bytes | None) -> Self:
        first, *lines = (header_block or b"").decode(errors="replace").split("\r\n")
        pairs = (line.partition(":") for line in lines if line)
        return cls(
            subject.decode(errors="replace"),
            reply.decode(errors="replace"),
            body,
            {name.strip().lower(): value.strip() for name, _, value in pairs},
            first.removeprefix("NATS/1.0").strip(),
        )


class _SilenceCountingParser(Parser):
    silences = 0
    """Ping intervals since any byte came, even of a message that is not whole yet."""

    async def parse(self, data: bytes = b"") -> None:
        self.silences = 0
        await super().parse(data)


class Transport(Client):
    def __init__(
        self,
        on_packet: Callable[[int, Packet], None],
        on_error: Callable[[str], None],
        on_close: Callable[[], None],
    ) -> None:
        super().__init__()
        self._on_packet, self._on_error, self._on_close = on_packet, on_error, on_close
        self._dialling = False
        self._ps = self._parser = _SilenceCountingParser(self)
        self._bytes_sent = self._bytes_confirmed = 0

    async def dial(self, server: str, *, access: Access, **options: Any) -> None:
        self._dialling = True
        try:
            with anyio.fail_after(DIAL_TIMEOUT):  # nats-py's own does not cover WebSockets.
                await self.connect(
                    server,
                    tls=_tls_for(access),
                    error_cb=self._report,
                    allow_reconnect=False,
                    connect_timeout=DIAL_TIMEOUT,
                    # With no limits here, sending never waits. Callers wait for answers instead.
                    pending_size=0,
                    flusher_queue_size=0,
                    **options,
                )
        except Exception as error:  # Sockets, TLS, aiohttp and the handshake each have their own.
            raise _explain(access.spelled(server), error) from None
        finally:
            self._dialling = False

    async def ping(self) -> asyncio.Future[bool]:
        """Return a future that is done once each side has read all that the other sent before."""
        pong, sent = asyncio.Future[bool](), self._bytes_sent

        def confirm(_: object) -> None:
            self._bytes_confirmed = sent

        pong.add_done_callback(confirm)
        self._pongs.append(pong)
        await self._send_command(b"PING\r\n")  # nats-py's own would overtake what is buffered.
        await self._flush_pending()
        return pong

    async def _ping_interval(self) -> None:
        while True:
            await asyncio.sleep(PING_INTERVAL)
            self._parser.silences += 1
            uploading = (self._bytes_sent - self._bytes_confirmed) / SLOWEST_LINK
            if (self._parser.silences - 2) * PING_INTERVAL > uploading:
                await self._process_op_err(StaleConnectionError())
                return
            await self.ping()

    async def _send_command(self, cmd: bytes) -> None:
        self._bytes_sent += len(cmd)
        await super()._send_command(cmd)

    async def _report(self, error: Exception) -> None:
        if self._dialling:
            raise error  # Or nats-py dials again, for minutes.
        self._on_error(str(error))

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        self._on_packet(sid, Packet.parse(subject, reply, data, headers))

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        self._on_close()
        self._pending_data_size = 0
        await super()._close(status, do_cbs)


def _tls_for(access: Access) -> ssl.SSLContext | None:
    if isinstance(access.auth, Invitation) and access.auth.pin:
        return pinning.trusting(access.auth.pin)
    if not access.pinned:
        return ssl.create_default_context() if access.tls else None
    context = ssl.create_default_context(cafile=access.pinned)
    context.check_hostname = False
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _explain(server: str, error: Exception) -> MeshError:
    text = str(error).lower()
    if reason := re.search(r"Authorization Violation: ([ -~]{1,300})'", str(error)):
        return Denied(f"{server} refused the login. {reason[1]}")
    if reason := re.search(r"Not Now: ([ -~]{1,300})'", str(error)):
        return Unreachable(f"{server} cannot take the connection now. {reason[1]}")
    if isinstance(error, pinning.WrongPin):
        return Unreachable(
            f"{server} does not have the key that the invitation names, so nothing was sent. "
            "Check the address, or ask the host for a new invitation."
        )
    if "authorization violation" in text or "authentication expired" in text:
        return Denied(f"{server} refused the login. Check the token, password or credentials.")
    if isinstance(error, SecureConnWantedError):
        return Unreachable(f"{server} offers no TLS, so nothing was sent. Check the address.")
    if isinstance(error, ssl.SSLCertVerificationError):
        return Unreachable(
            f"The certificate of {server} is not trusted. "
            "If `cotal-codex up` runs there, ask its host for an invitation. "
            "Otherwise check the host name, or set SSL_CERT_FILE to the mesh's CA."
        )
    if isinstance(error, ConnectionRefusedError) or "connect call failed" in text:
        cause = "nothing is listening there"
    else:
        cause = " ".join(str(error).split())[:200] or "it did not answer"
    return Unreachable(f"Cannot reach {server}: {cause}. Check the address, and that it is up.")
