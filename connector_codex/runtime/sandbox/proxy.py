"""A sandbox's only way out: HTTPS to the hosts that the operator allows.

A sandbox has a network of its own, with nothing in it but loopback. The peer opens a listening
socket inside that network and serves it from outside, as an HTTP CONNECT proxy. For each tunnel it
checks the host's name, looks the name up once, refuses any address on this machine or its LAN, and
connects to an address that it has checked. It never looks inside TLS.
"""

import re
import resource
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from ipaddress import IPv4Address, ip_address, ip_network
from urllib.parse import urlsplit

import anyio
import psutil
from anyio.abc import ByteReceiveStream, SocketListener, SocketStream, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

from connector_codex.errors import SetupError
from connector_codex.system.processes import Invocation, run

PORT = 43128
HTTPS = 443
MAX_CONNECTIONS = 64
"""The most tunnels for one scope. They cost the peer's descriptors, so the rest wait."""
TIMEOUT = 30

VARIABLES = {
    spelling: value
    for name, value in {
        "http_proxy": f"http://127.0.0.1:{PORT}",
        "https_proxy": f"http://127.0.0.1:{PORT}",
        "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0,.localhost",
    }.items()
    for spelling in (name, name.upper())
}

HOST_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_-]+(\.[a-z0-9_-]+)*")

_DOCUMENTATION_RANGES = [
    ip_network(net) for net in ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24")
]
"""These ranges are not routed, but are no LAN either: gateways use them for outside hosts."""
_IPV4_IN_IPV6 = [ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")]

_LISTEN_INSIDE = """
import ctypes, fcntl, os, socket, sys
pid, port, channel = map(int, sys.argv[1:])
network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
owner = fcntl.ioctl(network, 0xB701)  # NS_GET_USERNS
libc = ctypes.CDLL(None, use_errno=True)
if libc.setns(owner, 0) or libc.setns(network, 0):
    sys.exit(os.strerror(ctypes.get_errno()))
listener = socket.create_server(("127.0.0.1", port), backlog=1024)
socket.send_fds(socket.socket(fileno=channel), [b"."], [listener.fileno()])
"""
"""A process with threads cannot enter a namespace, so this short-lived one does it for us.

It only opens the socket and hands it back. It runs nothing of a sender's, and sees no file of
theirs, since it does not enter the sandbox's mounts.
"""


class TunnelRefused(Exception):
    """The proxy will not connect.

    The text is the status line, which is all that some tools show.
    """


def is_listed(host: str, patterns: Iterable[str]) -> bool:
    return any(host == p or (p.startswith("*.") and host.endswith(p[1:])) for p in patterns)


async def listen_inside(pid: int) -> SocketListener:
    """Listen on the loopback that the process `pid` has."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        arguments = map(str, (pid, PORT, theirs.fileno()))
        argv = [sys.executable, "-I", "-S", "-c", _LISTEN_INSIDE, *arguments]
        done = await run(Invocation(argv, {}, descriptors=[theirs.fileno()]))
        if done.code:
            cause = f"The proxy cannot listen in the sandbox: {done.complaint}"
            raise SetupError(cause, "Run `cotal-codex doctor`.")
        _, (descriptor,), *_ = socket.recv_fds(ours, 1, 1)
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    return await SocketListener.from_socket(listener)


def limit_for_all_scopes() -> anyio.Semaphore:
    """Bound the tunnels of all scopes. Each takes two descriptors, and the peer keeps half."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return anyio.Semaphore(max(1, descriptors // 4))


async def serve(
    listener: SocketListener, allows: Callable[[str], Awaitable[bool]], shared: anyio.Semaphore
) -> None:
    """Run one sandbox's proxy for ever. `shared` comes from `limit_for_all_scopes`."""
    own = anyio.Semaphore(MAX_CONNECTIONS)

    async def serve_client(client: SocketStream, *, task_status: TaskStatus[None]) -> None:
        with suppress(OSError, anyio.BrokenResourceError, anyio.IncompleteRead):
            async with client, own, shared:
                task_status.started()
                await _tunnel(client, allows)

    async with listener, anyio.create_task_group() as tasks:
        while True:
            await tasks.start(serve_client, await listener.accept())


async def _tunnel(client: SocketStream, allows: Callable[[str], Awaitable[bool]]) -> None:
    incoming = BufferedByteReceiveStream(client)
    try:
        host = await _destination(incoming)
        if not await allows(host):
            raise TunnelRefused(
                f"403 {host} is not allowed. The operator can add --allow-host {host}"
            )
        server = await _connect(host)
    except TunnelRefused as refusal:
        body = f"{str(refusal)[4:]}\n"
        head = f"HTTP/1.1 {refusal}\r\nContent-Length: {len(body)}\r\nConnection: close"
        await client.send(f"{head}\r\n\r\n{body}".encode())
        return
    async with server, anyio.create_task_group() as tasks:

        async def copy(source: ByteReceiveStream, sink: SocketStream) -> None:
            try:
                async for chunk in source:
                    await sink.send(chunk)
                await sink.send_eof()
            except (OSError, anyio.BrokenResourceError):
                tasks.cancel_scope.cancel()

        tasks.start_soon(copy, incoming, server)
        with suppress(OSError, anyio.BrokenResourceError):
            await client.send(b"HTTP/1.1 200 Connected\r\n\r\n")
        await copy(server, client)


async def _destination(request: BufferedByteReceiveStream) -> str:
    try:
        with anyio.fail_after(TIMEOUT):
            method, target, *_ = (await request.receive_until(b"\r\n\r\n", 16_384)).split()
        address = urlsplit((b"//" + target if method == b"CONNECT" else target).decode("ascii"))
        host, port = (address.hostname or "").removesuffix("."), address.port
    except (ValueError, anyio.DelimiterNotFound):
        raise TunnelRefused("400 That is not a request for a proxy") from None
    if not HOST_NAME.fullmatch(host):
        raise TunnelRefused("403 Only a host that --allow-host names can be reached")
    if (method, port) != (b"CONNECT", HTTPS):
        raise TunnelRefused(f"403 --allow-host {host} opens only HTTPS on port {HTTPS}")
    return host


async def _connect(host: str) -> SocketStream:
    """Connect to an address that we have checked, since a second lookup could give another."""
    try:
        found = await anyio.getaddrinfo(host, HTTPS, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise TunnelRefused(f"502 {host} has no address") from None
    addresses = [address for *_, (address, _) in found]
    if not all(map(_is_on_the_internet, addresses)):
        raise TunnelRefused(
            f"403 {host} is on the operator's own network, which --allow-host keeps shut"
        )
    for address in addresses:
        with suppress(OSError), anyio.fail_after(TIMEOUT / len(addresses)):
            return await anyio.connect_tcp(address, HTTPS)
    raise TunnelRefused(f"502 {host} does not answer")


def _is_on_the_internet(text: str) -> bool:
    address = ip_address(text)
    if any(address in net for net in _IPV4_IN_IPV6):
        address = IPv4Address(address.packed[-4:])
    if not (address.is_global or any(address in net for net in _DOCUMENTATION_RANGES)):
        return False
    # This machine and its neighbours may have public addresses, as is usual with IPv6.
    for own in (each for interface in psutil.net_if_addrs().values() for each in interface):
        if own.family in (socket.AF_INET, socket.AF_INET6) and own.netmask:
            bits = int(ip_address(own.netmask)).bit_count()
            if address in ip_network((own.address.partition("%")[0], bits), strict=False):
                return False
    return True
