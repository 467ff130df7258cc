"""Three real nats-servers, and a space whose streams they replicate."""

from contextlib import ExitStack
from functools import partial

import pytest

from mesh.layout import stream_configs
from mesh.subjects import Space
from tests.support.broker import Broker, free_port
from tests.support.space import OpenSpace
from tests.support.waiting import eventually

FAILOVER = 150
"""Elections take seconds, but history has been refused for a minute after them."""


@pytest.fixture
def cluster(folder):
    ports = [free_port() for _ in range(3)]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                Broker(
                    folder / str(port),
                    f"server_name: n{port}\n"
                    f'cluster {{ name: c, listen: "127.0.0.1:{port}", routes: [{routes}] }}',
                )
            )
            for port in ports
        ]


class ReplicatedSpace(OpenSpace):
    async def create(self):
        for name, config in stream_configs(Space(self.name)).items():
            if not name.startswith(("INBOX", "DLV", "EVP")):
                await eventually(partial(self._replicate, config), "a leader", FAILOVER)

    async def _replicate(self, config):
        created = await self.api(f"STREAM.CREATE.{config['name']}", config | {"num_replicas": 3})
        return "error" not in created
