"""The mesh that `up` runs: its nats-server, and the record by which other commands find it."""

import json
import re
import secrets
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TextIO

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from connector_codex import locks
from connector_codex.cli.config import folders, variables
from connector_codex.cli.config.connection import DEFAULT_SPACE
from connector_codex.cli.door import Certificate, Door, address
from connector_codex.cli.programs import on_path
from connector_codex.errors import SetupError
from connector_codex.state import write_whole
from connector_codex.system.processes import Invocation, spawn
from mesh import Access, Token

START_TIMEOUT = 60
STOP_TIMEOUT = 1
RENEWAL_CHECK = 60
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LocalMesh:
    port: int
    token: str
    workspace: str
    peer: str
    """The display name of its Codex."""
    channels: Sequence[str]
    host: str = LOOPBACK
    pinned: str | None = None
    """Its certificate, if it has one. This machine need not know the issuer or the name."""

    @property
    def access(self) -> Access:
        pinned = Path(self.pinned) if self.pinned else None
        server = address(self.host, self.port)
        return Access((server,), DEFAULT_SPACE, Token(self.token), bool(pinned), pinned)


def find_nats_server() -> Path:
    if chosen := variables.path("NATS_SERVER_BIN"):
        if not chosen.is_file():
            raise SetupError(f"NATS_SERVER_BIN names {chosen}, which is no file. Fix or unset it.")
        return chosen
    for program in on_path("nats-server", "/usr/sbin", "/opt/homebrew/bin", "/usr/local/bin"):
        return program
    raise SetupError(
        "nats-server is not installed. Run `apt-get install nats-server` or "
        "`brew install nats-server`, or set NATS_SERVER_BIN."
    )


def running_in(workspace: Path) -> tuple[Path, LocalMesh] | None:
    """The state folder and mesh of the innermost `up` that works there."""
    around = [up for up in _running() if workspace.is_relative_to(up[1].workspace)]
    return max(around, key=lambda up: len(up[1].workspace), default=None)


def find_running() -> LocalMesh | None:
    """The mesh of the `up` that works here, or else of the only one."""
    if here := running_in(Path.cwd()):
        return here[1]
    meshes = [local for _, local in _running()]
    if len(meshes) > 1:
        places = ", ".join(sorted(local.workspace for local in meshes))
        raise SetupError(f"`up` runs in several folders ({places}). Go to the one you mean.")
    return meshes[0] if meshes else None


@asynccontextmanager
async def run_local_mesh(
    program: Path,
    state_dir: Path,
    workspace: Path,
    peer: str,
    channels: Sequence[str],
    door: Door | None = None,
) -> AsyncIterator[LocalMesh]:
    """Run the server for as long as the block does. Its token stays inside the state folder."""
    path = _record_in(state_dir)
    if not (record := locks.claim(path)):
        raise SetupError("`up` is already running here. Talk to it with `cotal-codex chat`.")
    with record:
        # The link outlives a restart, so that whoever joined with it comes back unaided.
        saved = _parse(record.read())
        token = saved.token if saved else secrets.token_hex(16)
        port = door.port if door else _free_port(saved.port if saved else 0)
        local = LocalMesh(port, token, str(workspace), peer, channels)
        if door:
            door.check_free()
            pinned = str(_pin(door.tls, path.parent)) if door.tls else None
            local = replace(local, host=door.from_here, pinned=pinned)
        locks.rewrite(record, json.dumps(asdict(local)))
        async with _serving(program, path.parent, local, record, door):
            with _listed(state_dir):
                yield local


def _record_in(state_dir: Path) -> Path:
    return state_dir / "mesh" / "record.json"


def _parse(text: str) -> LocalMesh | None:
    try:
        return LocalMesh(**json.loads(text))
    except (ValueError, TypeError):
        return None


def _running() -> Iterator[tuple[Path, LocalMesh]]:
    for link in (folders.state_root() / "running").glob("*"):
        # An unclaimed record is a dead one, and its port may be somebody else's by now.
        if local := _parse(locks.read_claimed(_record_in(link)) or ""):
            yield link.resolve(), local


@contextmanager
def _listed(state_dir: Path) -> Iterator[None]:
    link = folders.state_root() / "running" / folders.label(state_dir.name, str(state_dir))
    link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(state_dir)
    try:
        yield
    finally:
        link.unlink(missing_ok=True)


def _free_port(preferred: int) -> int:
    with suppress(OSError), socket.create_server((LOOPBACK, preferred)) as probe:
        return int(probe.getsockname()[1])
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


@asynccontextmanager
async def _serving(
    program: Path, folder: Path, local: LocalMesh, record: TextIO, door: Door | None
) -> AsyncIterator[None]:
    config = {
        "listen": address(door.host if door else LOOPBACK, local.port),
        "authorization": {"token": local.token},
        "jetstream": {"store_dir": "store"},
        "logtime": False,
    }
    if tls := door and door.tls:
        config["tls"] = {"cert_file": str(tls.chain), "key_file": str(tls.key), "timeout": 10}
    (folder / "nats.conf").touch(mode=0o600)
    (folder / "nats.conf").write_text(
        json.dumps(config, indent=2, ensure_ascii=False), encoding="utf-8"
    )
    command = Invocation(
        [program, "--config", "nats.conf"],
        env={},
        cwd=folder,
        # The server shares our claim, so no second one opens the store while it shuts down.
        descriptors=[record.fileno()],
        tethered=True,
        grace=STOP_TIMEOUT,
    )
    async with spawn(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        log = _log_lines(server)
        await _until_ready(log)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_watch, log)
            if tls:
                tasks.start_soon(_follow_renewals, server, tls, folder)
            yield
            tasks.cancel_scope.cancel()


async def _log_lines(server: Process) -> AsyncIterator[str]:
    assert server.stderr
    stream = BufferedByteReceiveStream(server.stderr)
    with suppress(anyio.IncompleteRead):
        while True:
            line = await stream.receive_until(b"\n", max_bytes=1 << 20)
            yield re.sub(r"^\[\d+\] \[\w+\] ", "", line.decode(errors="replace"))


async def _until_ready(log: AsyncIterator[str]) -> None:
    line = "it printed nothing"
    with anyio.move_on_after(START_TIMEOUT):
        async for line in log:
            if line == "Server is ready":
                return
    raise SetupError(f"nats-server did not start: {line}")


async def _watch(log: AsyncIterator[str]) -> None:
    async for _ in log:
        pass
    raise SetupError("nats-server has stopped. Run `up` again; the conversation is kept.")


def _pin(certificate: Certificate, folder: Path) -> Path:
    write_whole(path := folder / "certificate.pem", certificate.pem)
    return path


async def _follow_renewals(server: Process, loaded: Certificate, folder: Path) -> None:
    """A certificate may last for less time than the server runs. A reload drops no client."""
    while True:
        await anyio.sleep(RENEWAL_CHECK)
        with suppress(SetupError, OSError):  # The renewal may be half done.
            if (present := Certificate.read(loaded.chain, loaded.key)) != loaded:
                _pin(present, folder)
                server.send_signal(signal.SIGHUP)
                loaded = present
