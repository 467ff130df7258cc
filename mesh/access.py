"""Where a mesh is, and how to get in."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from mesh.errors import Invalid
from mesh.names import ACTOR, OWNER

DEFAULT_PORT = 4222


@dataclass(frozen=True)
class Token:
    value: str = field(repr=False)


@dataclass(frozen=True)
class Password:
    user: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Creds:
    """A NATS creds file that the mesh's operator minted. It may be re-signed in place."""

    path: Path


@dataclass(frozen=True)
class UserAuth:
    """User mode: the mesh's shared sentinel creds, and a command that prints a bearer token."""

    owner: str
    actor: str
    sentinel: Path
    bearer_command: tuple[str, ...] = field(repr=False)

    def __post_init__(self) -> None:
        OWNER.check(self.owner)
        ACTOR.check(self.actor)
        if not self.bearer_command:
            raise Invalid("The bearer command is empty: name the program that prints the token.")


Auth = Token | Password | Creds | UserAuth


@dataclass(frozen=True)
class Access:
    servers: tuple[str, ...]
    """The brokers' addresses, in one spelling, so that two ways to write one compare equal."""
    space: str
    auth: Auth | None = None
    tls: bool = False
    """Whether to refuse a server that offers no TLS, before any credential is sent."""
    pinned: Path | None = None
    """A file with the server's own certificate, which is then the only one trusted, by any name."""

    def __post_init__(self) -> None:
        if not self.servers:
            raise Invalid("No server is named: give one, such as nats://127.0.0.1:4222.")
        if not self.space.strip():
            raise Invalid("The space's name is empty: give one, such as `main`.")
        object.__setattr__(self, "servers", tuple(map(_as_url, self.servers)))

    @property
    def authenticated(self) -> bool:
        """Whether the broker ties each member to its principal. A shared secret does not."""
        return isinstance(self.auth, Creds | UserAuth)

    def spelled(self, server: str) -> str:
        """The address as people should read it, which says if TLS is required."""
        return server.replace("nats://", "tls://", 1) if self.tls else server


def host_and_port(url: SplitResult) -> str:
    host = url.hostname or ""
    return f"{f'[{host}]' if ':' in host else host}:{url.port or DEFAULT_PORT}"


def _as_url(server: str) -> str:
    if "@" in server:
        raise Invalid("A server address may not hold credentials: put them in a cotal:// link.")
    with suppress(ValueError):
        url = urlsplit(server if "://" in server else f"nats://{server}")
        if url.hostname and url.port != 0 and server.isprintable() and " " not in server:
            if url.scheme in ("ws", "wss"):  # Behind an HTTP edge, with its ports and paths.
                return url.geturl()
            if url.scheme in ("nats", "tls") and url.path in ("", "/"):
                return f"{url.scheme}://{host_and_port(url)}"
    raise Invalid(
        f"{server!r} is not a server address: write nats://host:port, or tls://, ws:// or wss://."
    )
