"""Where a mesh is, and how to get in."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from mesh.errors import Invalid
from mesh.names import ACTOR, OWNER, ROLE, check_display_name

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


@dataclass(frozen=True)
class Invitation:
    """One member's way in through the gateway of `cotal-codex up`, which proves who they are."""

    actor: str
    ticket: str = field(repr=False)
    name: str
    role: str | None = None
    """The role whose anycasts the member may take."""
    pin: str | None = None
    """The SHA-256 of the gateway's certificate. With none, an authority must vouch for that."""
    machine: int | None = 1
    """Which of the member's machines it is for. None is any number of them."""
    on_accepted: Callable[[], None] | None = field(default=None, repr=False, compare=False)
    """This is called each time that the gateway has let us in."""

    def __post_init__(self) -> None:
        ACTOR.check(self.actor)
        check_display_name(self.name)
        if self.role is not None:
            ROLE.check(self.role)


Auth = Token | Password | Creds | UserAuth | Invitation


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
        if isinstance(self.auth, Invitation):
            object.__setattr__(self, "tls", True)

    @property
    def authenticated(self) -> bool:
        """Whether the mesh has Cotal's credentials, and so a daemon and provisioned inboxes."""
        return isinstance(self.auth, Creds | UserAuth)

    @property
    def proves_senders(self) -> bool:
        """Whether each member is tied to its principal. Under a shared secret none is."""
        return self.authenticated or isinstance(self.auth, Invitation)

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
