"""The address at which the gateway accepts other machines."""

import socket
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Self

from connector_codex.broker.tls import Certificate
from connector_codex.errors import SetupError


@dataclass(frozen=True)
class Listener:
    host: str
    """An address of this machine, or the one that stands for all of them."""
    port: int
    name: str
    """The host name that goes into invitations."""
    tls: Certificate | None

    @classmethod
    def resolve(cls, name: str, port: int, tls: Certificate | None) -> Self:
        """Find the address to bind for the host `name`, and the name that others should dial."""
        try:
            host = str(socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0][4][0])
        except (OSError, UnicodeError):
            raise SetupError(
                f"--listen names {name}, which has no address", "Give one of this machine's."
            ) from None
        if ip_address(host).is_unspecified:
            name = socket.gethostname()
        if tls and name not in tls.names:
            name = next((each for each in tls.names if "*" not in each), name)
        return cls(host, port, name, tls)

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise SetupError(
                f"Cannot listen on {address(self.host, self.port)}: {reason}",
                "Give --listen a free port on an address of this machine.",
            ) from None


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
