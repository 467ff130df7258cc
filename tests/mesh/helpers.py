"""Small verbs that the scenarios share."""

from contextlib import asynccontextmanager

import anyio
import pytest

import mesh
from tests.support.waiting import PATIENCE


@asynccontextmanager
async def joined(space, name, **how):
    async with mesh.connect(*await space.admit(name, **how)) as client:
        yield client


async def say(client, to, text, **how):
    address = mesh.Direct(to.principal) if isinstance(to, mesh.Client) else to
    message = client.compose(address, text, **how)
    await client.publish(message)
    return message


async def soon(awaitable):
    with anyio.fail_after(PATIENCE):
        return await awaitable


async def receive(deliveries):
    return await soon(anext(deliveries))


async def texts(deliveries, count):
    return [(await receive(deliveries)).message.text for _ in range(count)]


async def sees(client, condition):
    """Wait on the roster's own signal until `condition(roster)` holds."""
    with anyio.fail_after(PATIENCE):
        while not condition(client.roster):
            await client.roster.changed()


async def consumer_info(space, kind, member):
    return await space.api("CONSUMER.INFO.{}.{}".format(*space.consumer(kind, member)))


def events(logs, name):
    return [entry for entry in logs if entry["event"] == name]


async def refusal(error, access, member):
    """The one line with which connecting fails."""
    with anyio.fail_after(PATIENCE), pytest.raises(error, match=r"\A[^\n]+\Z") as raised:
        async with mesh.connect(access, member):
            pass
    return str(raised.value)
