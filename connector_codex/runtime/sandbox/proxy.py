"""A sandbox's only way out: the hosts that the operator allows.

A sandbox has a network of its own, with nothing in it but loopback. The peer opens a listening
socket inside that network and serves it from outside, as an HTTP proxy. For each connection it
checks the host's name and port, looks the name up once, checks the addresses by the rules of
`destinations`, and connects to one that it has checked. It never looks inside TLS.

If the operator has a proxy of their own, the connection goes on through that. Such a network often
has no DNS for outside names, so a name that has no address here is left to that proxy.
"""

import resource
import socket
import sys
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_interface
from urllib.parse import urlsplit

import anyio
import psutil
from anyio.abc import ByteReceiveStream, ByteStream, SocketListener, SocketStream, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

from connector_codex.destinations import Destination, Interface
from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox import upstream
from connector_codex.system.processes import Invocation, run

PORT = 43128
MAX_CONNECTIONS = 64
"""The most tunnels for one scope. They cost the peer's descriptors, so the rest wait."""
TIMEOUT = 30
OPTIONAL_LOOKUP = 3
"""Seconds to wait for a name's addresses when the operator's proxy can do without them."""

_URL = f"http://127.0.0.1:{PORT}"
_USUAL_VARIABLES = {
    spelling: value
    for name, value in {
        "http_proxy": _URL,
        "https_proxy": _URL,
        "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0,.localhost",
    }.items()
    for spelling in (name, name.upper())
}
_JAVA_OPTIONS = (
    *(f"-D{scheme}.proxyHost=127.0.0.1" for scheme in ("http", "https")),
    *(f"-D{scheme}.proxyPort={PORT}" for scheme in ("http", "https")),
    "-Dhttp.nonProxyHosts=localhost|*.localhost|127.*|[::1]|0.0.0.0",
    "-Daether.connector.http.useSystemProperties=true",  # Else Maven 3.9 ignores the others.
)
OFFLINE = {
    "CARGO_NET_OFFLINE": "true",
    "CONDA_OFFLINE": "true",
    "COREPACK_ENABLE_NETWORK": "0",
    "GOPROXY": "off",
    "MAMBA_OFFLINE": "true",
    "MAVEN_ARGS": "--offline",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_RETRIES": "0",
    "UV_OFFLINE": "1",
    "YARN_ENABLE_NETWORK": "0",
    "npm_config_offline": "true",
    "pnpm_config_fetch_retries": "0",  # Even offline, it asks the registry about a lock file.
    "pnpm_config_offline": "true",
}
"""These variables make tools use what they have and fail at once, where they would keep trying."""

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


@dataclass(frozen=True)
class Rules:
    """What one sandbox may reach."""

    listed: Collection[Destination]
    may_reach: Callable[[str], Awaitable[bool]]
    """Decides on a destination that is not listed."""


@dataclass(frozen=True)
class _Request:
    destination: Destination
    plain_head: bytes = b""
    """For plain HTTP, the head of the request as the server is to get it."""


def pointing_at_us(env: Mapping[str, str], *, is_offline: bool) -> dict[str, str]:
    """Return a sandbox's variables, with those that lead programs to the proxy.

    Some programs need a setting of their own. Java announces that on stderr each time it starts,
    so those are left out where no host could be reached anyway.
    """
    if is_offline:
        return {**env, **_USUAL_VARIABLES}
    java = " ".join([env.get("JAVA_TOOL_OPTIONS", ""), *_JAVA_OPTIONS]).strip()
    own = {"JAVA_TOOL_OPTIONS": java, "NODE_USE_ENV_PROXY": "1", "YARN_HTTPS_PROXY": _URL}
    return {**env, **_USUAL_VARIABLES, **own}


async def listen_inside(pid: int) -> SocketListener:
    """Listen on the loopback that the process `pid` has."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        arguments = map(str, (pid, PORT, theirs.fileno()))
        argv = [sys.executable, "-I", "-S", "-c", _LISTEN_INSIDE, *arguments]
        done = await run(Invocation(argv, {}, descriptors=[theirs.fileno()]))
        if done.code:
            reason = done.complaint.rpartition("\n")[2]  # The last line of Python's traceback.
            cause = f"The proxy cannot listen in the sandbox: {reason}"
            raise SetupError(cause, "Try again. If it lasts, run `cotal-codex doctor`.")
        _, (descriptor,), *_ = socket.recv_fds(ours, 1, 1)
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    return await SocketListener.from_socket(listener)


def limit_for_all_scopes() -> anyio.Semaphore:
    """Bound the tunnels of all scopes. Each takes two descriptors, and the peer keeps half."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return anyio.Semaphore(max(1, descriptors // 4))


async def serve(listener: SocketListener, rules: Rules, shared: anyio.Semaphore) -> None:
    """Run one sandbox's proxy for ever. `shared` comes from `limit_for_all_scopes`."""
    own = anyio.Semaphore(MAX_CONNECTIONS)

    async def serve_client(client: SocketStream, *, task_status: TaskStatus[None]) -> None:
        with suppress(OSError, anyio.BrokenResourceError, anyio.IncompleteRead):
            async with client, own, shared:
                task_status.started()
                await _tunnel(client, rules)

    async with listener, anyio.create_task_group() as tasks:
        while True:
            await tasks.start(serve_client, await listener.accept())


async def _tunnel(client: SocketStream, rules: Rules) -> None:
    incoming = BufferedByteReceiveStream(client)
    try:
        request = await _read_request(incoming)
        server = await _connect(request, rules)
    except TunnelRefused as refusal:
        body = f"{str(refusal)[4:]}\n"
        head = f"HTTP/1.1 {refusal}\r\nContent-Length: {len(body)}\r\nConnection: close"
        await client.send(f"{head}\r\n\r\n{body}".encode())
        return
    async with server, anyio.create_task_group() as tasks:

        async def copy(first: bytes, source: ByteReceiveStream, sink: ByteStream) -> None:
            try:
                if first:
                    await sink.send(first)
                async for chunk in source:
                    await sink.send(chunk)
                await sink.send_eof()
            except (OSError, anyio.BrokenResourceError, NotImplementedError):  # TLS has no EOF.
                tasks.cancel_scope.cancel()

        tasks.start_soon(copy, request.plain_head, incoming, server)
        await copy(b"" if request.plain_head else b"HTTP/1.1 200 Connected\r\n\r\n", server, client)


async def _read_request(incoming: BufferedByteReceiveStream) -> _Request:
    try:
        with anyio.fail_after(TIMEOUT):
            return _parse(await incoming.receive_until(b"\r\n\r\n", upstream.MAX_HEAD))
    except (ValueError, anyio.DelimiterNotFound):
        raise TunnelRefused("400 That is not a request for a proxy") from None


def _parse(head: bytes) -> _Request:
    first, *headers = head.decode("latin-1").split("\r\n")
    method, target, version = first.split()
    url = urlsplit(target)
    if "*" in url.netloc or (method == "CONNECT" and "*" in target):
        raise ValueError(target)
    if method == "CONNECT":
        return _Request(Destination.parse(target))
    if url.scheme != "http":
        raise ValueError(target)
    path = url._replace(scheme="", netloc="", path=url.path or "/").geturl()
    # A client would send its next request on the same connection, whichever host that is for.
    kept = [line for line in headers if not line.lower().startswith(("connection:", "proxy-"))]
    lines = [f"{method} {path} {version}", *kept, "Connection: close", "", ""]
    destination = Destination.parse(url.netloc, default_port=80)
    return _Request(destination, "\r\n".join(lines).encode("latin-1"))


async def _connect(request: _Request, rules: Rules) -> ByteStream:
    wanted, own = request.destination, _interfaces()
    check_addresses(wanted, [wanted], rules.listed, own)  # Nobody is asked what nobody can allow.
    if not (wanted.is_among(rules.listed) or await rules.may_reach(str(wanted))):
        raise TunnelRefused(
            f"403 {wanted} is not allowed. The operator can add --allow-host {wanted}"
        )
    via = upstream.proxy_for(wanted, "http" if request.plain_head else "https")
    found = await _look_up(wanted, patience=OPTIONAL_LOOKUP if via else TIMEOUT)
    check_addresses(wanted, found, rules.listed, own)
    if via:
        try:
            with anyio.move_on_after(TIMEOUT):
                return await upstream.connect(via, wanted)
        except upstream.UpstreamFailed as failure:
            raise TunnelRefused(f"502 The operator's proxy {failure}") from None
        raise TunnelRefused("502 The operator's proxy does not answer")
    for each in found:  # Not the name, since a second lookup could give another address.
        with suppress(OSError), anyio.fail_after(TIMEOUT / len(found)):
            return await anyio.connect_tcp(each.host, each.port)
    raise TunnelRefused(f"502 {wanted} {'does not answer' if found else 'has no address'}")


def check_addresses(
    wanted: Destination,
    found: Sequence[Destination],
    listed: Collection[Destination],
    own: Collection[Interface],
) -> None:
    """Refuse `wanted` unless all that it leads to is open. `own` has this machine's interfaces."""
    if any(each.is_never_open(own) for each in found):
        raise TunnelRefused(
            f"403 {wanted} is the operator's machine or link-local, which --allow-host never opens"
        )
    if any(each.is_private(own) and not each.is_among(listed) for each in found):
        raise TunnelRefused(
            f"403 {wanted} is on the operator's own network. They can open it by giving "
            "--allow-host its address"
        )


async def _look_up(wanted: Destination, *, patience: float) -> list[Destination]:
    with suppress(OSError, UnicodeError), anyio.fail_after(patience):
        found = await anyio.getaddrinfo(wanted.host, wanted.port, type=socket.SOCK_STREAM)
        return [Destination(str(ip_address(host)), wanted.port) for *_, (host, _) in found]
    return []


def _interfaces() -> list[Interface]:
    found = []
    for own in (each for interface in psutil.net_if_addrs().values() for each in interface):
        if own.family in (socket.AF_INET, socket.AF_INET6):
            address = ip_address(own.address.partition("%")[0])
            mask = int(ip_address(own.netmask)) if own.netmask else 2**address.max_prefixlen - 1
            found.append(ip_interface(f"{address}/{mask.bit_count()}"))
    return found
