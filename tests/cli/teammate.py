"""A teammate on a real mesh, whose every reply the test writes."""

from contextlib import asynccontextmanager
from dataclasses import replace

import anyio

import mesh
from connector_codex.protocol import ReplyMark
from mesh import Channel, Direct, Link
from tests.support.waiting import PATIENCE


class Teammate:
    def __init__(self, client):
        self.client = client
        self._inbox = client.inbox()
        self._posts = client.posts(since=client.joined_at)

    async def hears(self):
        return await self._next(anext(self._inbox))

    async def reads(self):
        return await self._next(anext(self._posts))

    async def takes(self):
        return await self._next(self.client.next_anycast())

    async def replies(self, request, text, type="answer", outcome="completed", **fields):
        """As our peer does."""
        mark = ReplyMark(type=type, covers=(request.message.id,), outcome=outcome)
        await self.writes_back(request, text, extra=mark.as_extra(), **thread_of(request), **fields)

    async def writes_back(self, request, text, **fields):
        to = request.address if isinstance(request.address, Channel) else Direct(request.sender)
        await self.client.publish(self.client.compose(to, text, **fields))

    async def _next(self, arrival):
        with anyio.fail_after(PATIENCE):
            delivery = await arrival
        await delivery.ack()
        return delivery


def thread_of(request):
    return {"reply_to": request.message.id, "context_id": request.message.context_id}


@asynccontextmanager
async def teammate(space, name, meta=(), **card):
    access, member = await space.admit(name, kind="agent", **card)
    async with mesh.connect(access, replace(member, meta=dict(meta))) as client, client.present():
        yield Teammate(client)


async def admitted(space, channels=()):
    """The flags with which a person gets onto the mesh."""
    access, _ = await space.admit("ada", kind="endpoint", channels=channels, may_post=channels)
    if access.authenticated:
        return ("--server", access.servers[0], "--creds", access.auth.path)
    return ("--link", str(Link(access, ())))
