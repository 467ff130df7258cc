"""The gateway of `up` in front of the soak's broker, and the colleagues who come through it."""

import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

import anyio

import mesh
from connector_codex.broker.gateway.server import disconnect_removed, run_gateway
from connector_codex.broker.people import PeopleFile
from connector_codex.broker.record import BrokerRecord
from connector_codex.broker.tls import own_pin
from mesh.errors import Unreachable
from tests.support.broker import free_port


class Gateway:
    def __init__(self, record, state_dir):
        self.port = record.gateway_port
        self._record = record
        self._people = PeopleFile(state_dir)

    async def invite(self, name, actor, role=None):
        async with self._people.changing() as people:
            ticket = people.find_or_add(name, actor).add_ticket(role, reusable=False)
        invitation = mesh.Invitation(actor, ticket, name, role, self._record.pin)
        return replace(
            self._record.access, servers=(self._record.gateway_address,), auth=invitation
        )

    async def revoke(self, name):
        async with self._people.changing() as people:
            people.named(name).removed_at = time.time()
        await disconnect_removed(self._record)


@asynccontextmanager
async def gateway_to(port, state_dir):
    (state_dir / "mesh").mkdir(parents=True)
    where = {"gateway_port": free_port(), "pin": own_pin(state_dir)}
    record = BrokerRecord(port, "an open broker takes any token", "", "", (), **where)
    async with run_gateway(record, state_dir, "local.operator"):
        yield Gateway(record, state_dir)


class Colleague:
    """Someone with an invitation and the product's own client."""

    def __init__(self, access):
        self.name = access.auth.name
        self.principal = f"local.{access.auth.actor}"
        self.is_shut_out = anyio.Event()
        self._access = access

    async def stay(self, task_status=anyio.TASK_STATUS_IGNORED):
        """Be connected until the gateway refuses the invitation."""
        try:
            async with _connected(self._access) as self.client:
                task_status.started()
                await anyio.sleep_forever()
        except* mesh.Denied:
            self.is_shut_out.set()

    async def publish(self, message):
        while True:
            with suppress(mesh.Unavailable):
                return await self.client.publish(message)

    async def try_again(self, to, text):
        """Dial anew and send, as someone might who has been shut out."""
        with suppress(mesh.Denied):
            async with _connected(self._access) as client:
                await client.publish(client.compose(to, text))


@asynccontextmanager
async def _connected(access):
    """Connect, once the gateway has its broker again."""
    member = mesh.Member(access.auth.name, "endpoint")
    async with AsyncExitStack() as stack:
        while True:
            with suppress(Unreachable, mesh.Unavailable):
                connecting = mesh.connect(access, member, watch_roster=False)
                client = await stack.enter_async_context(connecting)
                break
            await anyio.sleep(0.1)
        yield client
