"""Starting and stopping the nats-server of `up`."""

import json
import re
import secrets
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TextIO

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from connector_codex import locks
from connector_codex.broker.listener import Listener, address
from connector_codex.broker.record import (
    LOOPBACK,
    BrokerRecord,
    listed_as_running,
    parse_record,
    record_path,
)
from connector_codex.broker.tls import Certificate
from connector_codex.errors import SetupError
from connector_codex.state import write_whole
from connector_codex.system.processes import Invocation, spawn

START_TIMEOUT = 60
STOP_TIMEOUT = 1
RENEWAL_CHECK = 60


@asynccontextmanager
async def run_broker(
    program: Path,
    state_dir: Path,
    workspace: Path,
    peer: str,
    channels: Sequence[str],
    listener: Listener | None = None,
) -> AsyncIterator[BrokerRecord]:
    """Run the server for as long as the block does. Its token stays inside the state folder."""
    path = record_path(state_dir)
    if not (record := locks.claim(path)):
        raise SetupError("`up` is already running here. Talk to it with `cotal-codex chat`.")
    with record:
        # The link outlives a restart, so that whoever joined with it comes back unaided.
        saved = parse_record(record.read())
        token = saved.token if saved else secrets.token_hex(16)
        port = listener.port if listener else _free_port(saved.port if saved else 0)
        local = BrokerRecord(port, token, str(workspace), peer, channels)
        if listener:
            listener.check_free()
            pinned = str(_pin(listener.tls, path.parent)) if listener.tls else None
            local = replace(local, host=listener.local_host, pinned=pinned)
        locks.rewrite(record, json.dumps(asdict(local)))
        async with _serving(program, path.parent, local, record, listener):
            with listed_as_running(state_dir):
                yield local


def _free_port(preferred: int) -> int:
    with suppress(OSError), socket.create_server((LOOPBACK, preferred)) as probe:
        return int(probe.getsockname()[1])
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


@asynccontextmanager
async def _serving(
    program: Path, folder: Path, local: BrokerRecord, record: TextIO, listener: Listener | None
) -> AsyncIterator[None]:
    config = {
        "listen": address(listener.host if listener else LOOPBACK, local.port),
        "authorization": {"token": local.token},
        "jetstream": {"store_dir": "store"},
        "logtime": False,
    }
    if tls := listener and listener.tls:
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
    """Reload the server when its certificate is renewed. A reload drops no client."""
    while True:
        await anyio.sleep(RENEWAL_CHECK)
        with suppress(SetupError, OSError):  # The renewal may be half done.
            if (present := Certificate.read(loaded.chain, loaded.key)) != loaded:
                _pin(present, folder)
                server.send_signal(signal.SIGHUP)
                loaded = present
