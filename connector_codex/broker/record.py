"""How other commands find the broker of a running `up`.

A broker's port and token are in `mesh/record.json` in its state folder, and the record is locked
for as long as the broker runs. A link under `running/` points to each such state folder.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from connector_codex import folders, locks
from connector_codex.broker.listener import address
from connector_codex.errors import SetupError
from connector_codex.system.paths import read_plain_file, real
from mesh import Access, Token

LOOPBACK = "127.0.0.1"
SPACE = "main"


@dataclass(frozen=True)
class BrokerRecord:
    port: int
    token: str
    workspace: str
    peer: str
    """The display name of the peer that runs beside the broker."""
    channels: Sequence[str]
    gateway_host: str = LOOPBACK
    """The host name that goes into invitations."""
    gateway_port: int = 0
    """This is 0 in a record of 0.2.0, which had no gateway."""
    pin: str | None = None
    """The pin that goes into invitations. A certificate from `--tls-cert` needs none."""

    @property
    def access(self) -> Access:
        return Access((address(LOOPBACK, self.port),), SPACE, Token(self.token))

    @property
    def gateway_address(self) -> str:
        return address(self.gateway_host, self.gateway_port)

    @property
    def gateway_is_local(self) -> bool:
        return self.gateway_host in (LOOPBACK, "::1", "localhost")


def running_in(workspace: Path) -> tuple[Path, BrokerRecord] | None:
    """Return the state folder and broker of the innermost `up` that contains `workspace`."""
    around = [up for up in _running() if workspace.is_relative_to(up[1].workspace)]
    return max(around, key=lambda up: len(up[1].workspace), default=None)


def find_running() -> BrokerRecord | None:
    """Return the broker of the `up` for the current folder, or else the only one that runs."""
    if here := running_in(Path.cwd()):
        return here[1]
    meshes = [local for _, local in _running()]
    if len(meshes) > 1:
        places = ", ".join(sorted(local.workspace for local in meshes))
        raise SetupError(f"`up` runs in several folders ({places}). Go to the one you mean.")
    return meshes[0] if meshes else None


def record_path(state_dir: Path) -> Path:
    return state_dir / "mesh" / "record.json"


def store_path(state_dir: Path) -> Path:
    return state_dir / "mesh" / "store"


def saved_record(state_dir: Path) -> BrokerRecord | None:
    """Return the record of the `up` that runs on this state folder, or that last did."""
    return parse_record(read_plain_file(real(record_path(state_dir)), 2**16))


def running_record(state_dir: Path) -> BrokerRecord | None:
    """Return the record only while its broker runs. Afterwards its port may be somebody else's."""
    return parse_record(locks.read_claimed(record_path(state_dir)) or "")


def parse_record(text: str) -> BrokerRecord | None:
    try:
        saved = json.loads(text)
        known = [each.name for each in fields(BrokerRecord) if each.name in saved]
        return BrokerRecord(**{name: saved[name] for name in known})
    except (ValueError, TypeError):
        return None


def _running() -> Iterator[tuple[Path, BrokerRecord]]:
    for link in (folders.state_root() / "running").glob("*"):
        if local := running_record(link):
            yield link.resolve(), local


@contextmanager
def listed_as_running(state_dir: Path) -> Iterator[None]:
    link = folders.state_root() / "running" / folders.label(state_dir.name, str(state_dir))
    link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(state_dir)
    try:
        yield
    finally:
        link.unlink(missing_ok=True)
