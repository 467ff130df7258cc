"""The places that `--allow-host` can name, and the addresses that it can open.

An address is one of three kinds. A *public* one is open to any allowed name that leads to it. A
*private* one is open only if the operator has listed it by number. This machine's own addresses and
link-local ones, where clouds keep their credentials, are never open.
"""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv6Address,
    IPv6Interface,
    ip_address,
    ip_network,
)
from typing import Self
from urllib.parse import urlsplit

Address = IPv4Address | IPv6Address
Interface = IPv4Interface | IPv6Interface

HTTPS = 443

_NAME = re.compile(r"(?=.{1,253}$)(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_DOCUMENTATION = [ip_network(n) for n in ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24")]
"""These ranges are not routed, but are no LAN either: gateways use them for outside hosts."""
_IPV4_IN_IPV6 = [ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")]
_THIS_HOST = ip_network("0.0.0.0/8")


@dataclass(frozen=True)
class Destination:
    host: str
    """A name in lower case, `*.NAME` for every name beneath that one, or an address."""
    port: int = HTTPS

    @classmethod
    def parse(cls, text: str, *, default_port: int = HTTPS) -> Self:
        """Read `HOST` or `HOST:PORT`, with an IPv6 address in brackets. Raises `ValueError`."""
        url = urlsplit(f"//{text}")
        if url.netloc != text or url.port == 0 or re.search(r"[@%]|:$|.\[|\][^:]", text):
            raise ValueError(text)
        host = (url.hostname or "").removesuffix(".")
        if ":" in host:
            host = str(IPv6Address(host))
        elif not _NAME.fullmatch(host):
            raise ValueError(text)
        return cls(host, url.port or default_port)

    def __str__(self) -> str:
        """Spell the destination as `--allow-host` takes it."""
        return self.with_port.removesuffix(f":{HTTPS}")

    @property
    def with_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def address(self) -> Address | None:
        """The address, if the host is given by number."""
        with suppress(ValueError):
            return _unwrapped(ip_address(self.host))
        return None

    def is_among(self, listed: Iterable[Self]) -> bool:
        def covers(pattern: str) -> bool:
            is_wildcard = pattern.startswith("*.") and not self.address
            return self.host.endswith(pattern[1:]) if is_wildcard else self.host == pattern

        return any(each.port == self.port and covers(each.host) for each in listed)

    def is_never_open(self, own: Collection[Interface] = ()) -> bool:
        """Whether the host is plainly this machine or link-local. `own` has its interfaces."""
        address = self.address
        if address is None:
            return f".{self.host}".endswith(".localhost")
        return (
            address.is_loopback
            or address.is_link_local
            or address.is_multicast
            or address.is_unspecified
            or address in _THIS_HOST
            or any(address == interface.ip for interface in own)
        )

    def is_private(self, own: Collection[Interface]) -> bool:
        """Whether the host is an address on a LAN. Ours may have public ones, as with IPv6."""
        address = self.address
        if address is None:
            return False
        is_routed = address.is_global or any(address in net for net in _DOCUMENTATION)
        return not is_routed or any(address in interface.network for interface in own)


def _unwrapped(address: Address) -> Address:
    if any(address in net for net in _IPV4_IN_IPV6):
        return IPv4Address(address.packed[-4:])
    return address
