"""The operator's own HTTP proxy, through which the tunnels of ours go on.

It is only ever asked to CONNECT, even for plain HTTP. A connection on which it took ordinary
requests would let a command follow an allowed one with another, for any host.
"""

import re
from base64 import b64encode
from contextlib import AsyncExitStack, suppress
from ipaddress import ip_network
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

from connector_codex.destinations import Destination

MAX_HEAD = 16_384
"""The most bytes in the head of a request or a response."""

_PORTS = {"http": 80, "https": 443}


class UpstreamFailed(Exception):
    """The text is for senders, so it holds neither the proxy's address nor its password."""


def proxy_for(destination: Destination, scheme: str) -> str | None:
    """Return the URL of the proxy that the peer's own variables name for this destination."""
    proxies = getproxies_environment()
    exceptions = re.split(r"[,\s]+", proxies.get("no", "").lower())
    if any(_excepts(entry, destination) for entry in exceptions):
        return None
    return proxies.get(scheme) or proxies.get("all")


def _excepts(entry: str, destination: Destination) -> bool:
    """Whether an entry of NO_PROXY covers the destination. It is `*`, a network or a domain."""
    with suppress(ValueError):
        network = ip_network(entry, strict=False)
        return destination.address is not None and destination.address in network
    with suppress(ValueError):
        named = Destination.parse(entry.lstrip("*."), default_port=destination.port)
        return destination.is_among([named, Destination(f"*.{named.host}", named.port)])
    return entry == "*"


async def connect(proxy: str, destination: Destination) -> ByteStream:
    """Open a tunnel. The proxy is given the host's name, since its own rules go by that."""
    try:
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        host, port = url.hostname or "", url.port or _PORTS[url.scheme]
    except (ValueError, KeyError):
        host = ""
    if not host or url.scheme not in _PORTS:
        raise UpstreamFailed("is not set to an http:// or https:// URL")
    lines = [f"CONNECT {destination.with_port} HTTP/1.1", f"Host: {destination.with_port}"]
    if url.username:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}"
        lines.append(f"Proxy-Authorization: Basic {b64encode(login.encode()).decode()}")
    try:
        async with AsyncExitStack() as unless_it_works:
            line: ByteStream
            if url.scheme == "https":
                line = await anyio.connect_tcp(host, port, tls=True, tls_standard_compatible=False)
            else:
                line = await anyio.connect_tcp(host, port)
            unless_it_works.push_async_callback(anyio.aclose_forcefully, line)
            tunnel = BufferedByteStream(line)
            await tunnel.send("\r\n".join([*lines, "", ""]).encode())
            status = int((await tunnel.receive_until(b"\r\n\r\n", MAX_HEAD))[9:12])
            if status != 200:
                raise UpstreamFailed(f"answered {status} for {destination}")
            unless_it_works.pop_all()
            return tunnel
    except (
        OSError,
        ValueError,
        anyio.BrokenResourceError,
        anyio.EndOfStream,
        anyio.IncompleteRead,
        anyio.DelimiterNotFound,
    ):
        raise UpstreamFailed("does not answer") from None
