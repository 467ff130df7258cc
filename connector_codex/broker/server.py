"""Starting and stopping the nats-server of `up`, and starting it again when it is out of service.

Once a write has failed, the server stays up but stores nothing until it is restarted. 2.15 logs
that, while 2.9 can hang without a word. So the server is stopped as soon as the disk is nearly
full, its log reports a failed write, or its streams stop answering. It starts when there is room.
"""

import json
import re
import secrets
import socket
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TextIO

import anyio
import structlog
from anyio.abc import Process, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

import mesh
from connector_codex import locks
from connector_codex.broker.listener import Listener, address
from connector_codex.broker.record import (
    LOOPBACK,
    BrokerRecord,
    listed_as_running,
    parse_record,
    record_path,
)
from connector_codex.broker.tls import own_pin
from connector_codex.broker.upgrade import retire_shared_token
from connector_codex.errors import SetupError, ungrouped
from connector_codex.system import disk
from connector_codex.system.processes import Invocation, run, spawn
from connector_codex.system.tasks import poll_until

log = structlog.get_logger()

START_TIMEOUT = 60
STOP_TIMEOUT = 1
DISK_CHECK = 1
STREAM_CHECK = 30
"""Seconds between checks that the streams answer, and the time that they have to do so."""
SYNCS_ON_REQUEST = (2, 10)
"""The first version that has `sync_interval`. An earlier one refuses to start with that key."""

_STORE_FAILED = re.compile(r"no space left on device|disk quota exceeded|will be DISABLED")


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
        saved = parse_record(record.read())
        if saved and not saved.gateway_port:
            saved = retire_shared_token(state_dir, saved)
        # The ports and the token outlive a restart, so that whoever joined comes back unaided.
        gateway_port = listener.port if listener else _free_port(saved.gateway_port if saved else 0)
        local = BrokerRecord(
            port=_free_port(saved.port if saved else 0, other_than=gateway_port),
            token=saved.token if saved else secrets.token_hex(16),
            workspace=str(workspace),
            peer=peer,
            channels=channels,
            gateway_host=listener.name if listener else LOOPBACK,
            gateway_port=gateway_port,
            pin=own_pin(state_dir),
        )
        if listener:
            listener.bind().close()  # No invitation is to name an address that cannot be served.
            local = replace(local, pin=None if listener.tls else local.pin)
        locks.rewrite(record, json.dumps(asdict(local)))
        async with _serving(program, path.parent, local, record):
            with listed_as_running(state_dir):
                yield local


@asynccontextmanager
async def open_store(program: Path, state_dir: Path) -> AsyncIterator[BrokerRecord]:
    """Run a server for this process alone, on the store of an `up` that is stopped."""
    path = record_path(state_dir)
    if not (record := locks.claim(path)):
        raise SetupError("`up` is starting or stopping here", "Try again.")
    with record:
        private = BrokerRecord(_free_port(0), secrets.token_hex(16), "", "", ())
        async with _serving(program, path.parent, private, record):
            yield private


def _free_port(preferred: int, other_than: int = 0) -> int:
    with suppress(OSError), socket.create_server((LOOPBACK, preferred)) as probe:
        if (port := int(probe.getsockname()[1])) != other_than:
            return port
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = int(probe.getsockname()[1])
    return _free_port(0, other_than) if port == other_than else port


@asynccontextmanager
async def _serving(
    program: Path, folder: Path, local: BrokerRecord, record: TextIO
) -> AsyncIterator[None]:
    jetstream = {"store_dir": "store"}
    if await _version(program) >= SYNCS_ON_REQUEST:
        jetstream["sync_interval"] = "1s"  # With "always", each reply would wait for the disk.
    config = {
        "listen": address(LOOPBACK, local.port),
        "authorization": {"token": local.token},
        "jetstream": jetstream,
        "logtime": False,
    }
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
    # The server has a task of its own, but must outlast the clean-up of the block's clients.
    life = anyio.CancelScope()
    with ungrouped():
        async with anyio.create_task_group() as tasks:
            await tasks.start(_keep_running, command, local.access, life)
            try:
                yield
            finally:
                life.cancel()


async def _version(program: Path) -> tuple[int, ...]:
    said = await run(Invocation([program, "--version"], env={}, tethered=True))
    return tuple(map(int, re.findall(rb"\d+", said.out)[:2]))


async def _keep_running(
    command: Invocation,
    access: mesh.Access,
    life: anyio.CancelScope,
    *,
    task_status: TaskStatus[None],
) -> None:
    has_started = False
    with life:
        while True:
            starting = spawn(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
            async with starting as server:
                lines = _log_lines(server)
                await _until_ready(lines)
                if has_started:
                    log.info("broker.restarted")
                else:
                    has_started = life.shield = True
                    task_status.started()
                cause = await _until_out_of_service(lines, access, command.cwd)
            log.error("broker.stopped", cause=cause, remedy="It starts again when there is room.")
            await anyio.sleep(disk.PAUSE)  # A quota can refuse writes while the disk shows room.
            await disk.wait_for_space(lambda: disk.free_space(command.cwd), at_least=disk.ENOUGH)


async def _log_lines(server: Process) -> AsyncIterator[str]:
    assert server.stderr
    stream = BufferedByteReceiveStream(server.stderr)
    with suppress(anyio.IncompleteRead):
        while True:
            line = await stream.receive_until(b"\n", max_bytes=1 << 20)
            yield re.sub(r"^\[\d+\] \[\w+\] ", "", line.decode(errors="replace"))


async def _until_ready(lines: AsyncIterator[str]) -> None:
    line = "it printed nothing"
    with anyio.move_on_after(START_TIMEOUT):
        async for line in lines:
            if line == "Server is ready":
                return
    raise SetupError(f"nats-server did not start: {line}")


async def _until_out_of_service(
    lines: AsyncIterator[str], access: mesh.Access, folder: Path
) -> str:
    """Return the first reason to restart the server. If it exits, raise `SetupError`."""
    cause = "the disk is full"

    async def read_log() -> None:
        async for line in lines:
            if _STORE_FAILED.search(line):
                return watchers.cancel_scope.cancel()
        raise SetupError("nats-server has stopped. Run `up` again; the conversation is kept.")

    async def watch_disk() -> None:
        await poll_until(lambda: disk.free_space(folder) < disk.FULL, every=DISK_CHECK)
        watchers.cancel_scope.cancel()

    async with anyio.create_task_group() as watchers:
        watchers.start_soon(read_log)
        watchers.start_soon(watch_disk)
        await _until_unresponsive(access)
        cause = "it does not answer"
        watchers.cancel_scope.cancel()
    return cause


async def _until_unresponsive(access: mesh.Access) -> None:
    """Return once the streams have failed to answer twice running. Once may be only load."""
    failures = 0
    while failures < 2:
        await anyio.sleep(STREAM_CHECK)
        failures += 1
        with anyio.move_on_after(STREAM_CHECK), suppress(mesh.MeshError):
            await mesh.create_space(access)  # This looks up each stream.
            failures = 0
