"""A real nats-server on loopback, and the fixtures that give a test a space on one."""

import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import asynccontextmanager

import pytest

from tests.support.folders import scratch_folder
from tests.support.operator import Operator
from tests.support.space import AuthSpace, OpenSpace

START_TIMEOUT = 30


def nats_server():
    search = f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin"
    found = os.environ.get("NATS_SERVER_BIN") or shutil.which("nats-server", path=search)
    assert found, "nats-server is not installed: run scripts/test, or set NATS_SERVER_BIN."
    return found


def free_port():
    """One below the ephemeral range, where no outgoing connection takes it during a restart."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 32_000)))
            except OSError:
                continue
            return probe.getsockname()[1]


class Broker:
    """As a context manager it starts, and is killed at the end. It keeps its port and store."""

    def __init__(self, folder, config=""):
        self.folder = folder
        self.config = config
        """More of the server's configuration, read at each start."""
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.process = None
        self._log = folder / "nats.log"
        folder.mkdir(parents=True, exist_ok=True)
        self._log.touch()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        """All that it has logged, over every start."""
        return self._log.read_text(errors="replace")

    def start(self):
        config = self.folder / "nats.conf"
        config.write_text(
            f'listen: "127.0.0.1:{self.port}"\n'
            f'jetstream {{ store_dir: "{self.folder / "store"}" }}\n{self.config}'
        )
        logged = len(self.log)
        with self._log.open("a") as log:
            command = [nats_server(), "-c", config]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + START_TIMEOUT
        while "Server is ready" not in self.log[logged:]:
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"nats-server did not start:\n{self.log[logged:]}")
            time.sleep(0.01)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def wipe(self):
        """Delete the store of a broker that is stopped."""
        shutil.rmtree(self.folder / "store")


@asynccontextmanager
async def authenticated_space(*, later=True):
    """A space in operator mode, with a delivery daemon. Violations are for the test to judge."""
    operator = Operator()
    with scratch_folder() as folder, Broker(folder, operator.server_config()) as broker:
        async with AuthSpace(broker, operator, later=later) as space:
            yield space


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """A client that leaves gives up on the broker sooner than a busy machine can stall."""
    monkeypatch.setattr("mesh.client.LEAVE_TIMEOUT", 5)
    monkeypatch.setattr("mesh.presence.FAREWELL_TIMEOUT", 5)


@pytest.fixture
def broker():
    with scratch_folder() as folder, Broker(folder) as broker:
        yield broker


@pytest.fixture
async def space(broker):
    async with OpenSpace(broker) as space:
        yield space


@pytest.fixture
async def auth_space():
    async with authenticated_space() as space:
        yield space


@pytest.fixture(params=["open", "creds", "creds-later"])
async def any_space(request):
    if request.param == "open":
        with scratch_folder() as folder, Broker(folder) as broker:
            async with OpenSpace(broker) as space:
                yield space
    else:
        async with authenticated_space(later=request.param == "creds-later") as space:
            yield space
            assert space.violations == []
