"""The part of the NATS protocol that the gateway speaks.

It is narrower than the server's own: capitals only, no queue groups, and one known header.
"""

import re
from dataclasses import dataclass

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from mesh import Invalid
from mesh.wire import decode

MAX_LINE = 4096
END = b"\r\n"

_PUB = re.compile(r"PUB ([!-~]+) +(?:([!-~]+) )?([0-9]{1,8})")
_HPUB = re.compile(r"HPUB ([!-~]+) +(?:([!-~]+) )?([0-9]{1,8}) ([0-9]{1,8})")
_SUB = re.compile(r"SUB ([!-~]+) +([0-9]{1,18})")
_UNSUB = re.compile(r"UNSUB ([0-9]{1,18}) ?")


class ProtocolError(Exception):
    """A client has sent something that cannot be parsed. Its connection ends."""


@dataclass(frozen=True, slots=True)
class Publish:
    subject: str
    reply: str
    """The subject for an answer, which is empty if none is wanted."""
    headers: bytes
    body: bytes

    def __bytes__(self) -> bytes:
        subjects, size = f"{self.subject} {self.reply}".strip(), len(self.headers) + len(self.body)
        if self.headers:
            line = f"HPUB {subjects} {len(self.headers)} {size}"
        else:
            line = f"PUB {subjects} {size}"
        return line.encode() + END + self.headers + self.body + END


@dataclass(frozen=True, slots=True)
class Subscribe:
    subject: str
    id: int

    def __bytes__(self) -> bytes:
        return f"SUB {self.subject} {self.id}\r\n".encode()


@dataclass(frozen=True, slots=True)
class Unsubscribe:
    id: int

    def __bytes__(self) -> bytes:
        return f"UNSUB {self.id}\r\n".encode()


@dataclass(frozen=True, slots=True)
class Ping:
    def __bytes__(self) -> bytes:
        return b"PING\r\n"


@dataclass(frozen=True, slots=True)
class Pong:
    def __bytes__(self) -> bytes:
        return b"PONG\r\n"


Command = Publish | Subscribe | Unsubscribe | Ping | Pong


async def read_login(client: BufferedByteReceiveStream) -> tuple[str, str]:
    """Read the `CONNECT` line, and return its user and password. Each is empty if it is absent."""
    verb, _, options = (await _read_line(client)).partition(" ")
    if verb != "CONNECT":
        raise ProtocolError("Expected CONNECT")
    try:
        fields = decode(options)
    except Invalid:
        raise ProtocolError("Unreadable CONNECT") from None
    match fields:
        case {"user": str(user), "pass": str(password)} if (user + password).isascii():
            return user, password
    return "", ""


async def read_command(client: BufferedByteReceiveStream, max_payload: int) -> Command:
    line = await _read_line(client)
    if match := _PUB.fullmatch(line):
        body = await _read_payload(client, int(match[3]), max_payload)
        return Publish(match[1], match[2] or "", b"", body)
    if (match := _HPUB.fullmatch(line)) and (split := int(match[3])) <= int(match[4]):
        payload = await _read_payload(client, int(match[4]), max_payload)
        return Publish(match[1], match[2] or "", payload[:split], payload[split:])
    if match := _SUB.fullmatch(line):
        return Subscribe(match[1], int(match[2]))
    if match := _UNSUB.fullmatch(line):
        return Unsubscribe(int(match[1]))
    if line == "PING":
        return Ping()
    if line == "PONG":
        return Pong()
    raise ProtocolError("Unknown Protocol Operation")


async def read_frame(broker: BufferedByteReceiveStream) -> bytes:
    """Read one line of the broker's with its payload, so that no error of ours lands inside it."""
    line = await broker.receive_until(END, 16 * MAX_LINE)
    if not line.startswith((b"MSG ", b"HMSG ")):
        return line + END
    return line + END + await broker.receive_exactly(int(line.rpartition(b" ")[2]) + len(END))


def error_line(text: str) -> bytes:
    return f"-ERR '{text}'\r\n".encode()


async def _read_line(client: BufferedByteReceiveStream) -> str:
    try:
        line = await client.receive_until(END, MAX_LINE + len(END))
    except anyio.DelimiterNotFound:
        raise ProtocolError("Maximum Control Line Exceeded") from None
    return line.decode(errors="replace")


async def _read_payload(client: BufferedByteReceiveStream, size: int, max_payload: int) -> bytes:
    if size > max_payload:
        raise ProtocolError("Maximum Payload Violation")
    payload = await client.receive_exactly(size + len(END))
    if not payload.endswith(END):
        raise ProtocolError("Wrong Payload Size")
    return payload[:size]
