"""A TCP relay in front of a broker: it shows what a client sends, and breaks the link on cue."""

from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import anyio
from anyio.abc import SocketAttribute

from mesh.tasks import background

BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)
SLICE = 4096


class Relay:
    def __init__(self, port, target):
        self.url = f"nats://127.0.0.1:{port}"
        self.sent = bytearray()
        """All that clients have sent."""
        self.received = bytearray()
        self.swallowed = bytearray()
        self.accepting = True
        self.rate = None
        """Bytes a second, which all links share in each direction."""
        self._turns = {True: anyio.Lock(), False: anyio.Lock()}
        self._choke = None
        self._target = target
        self._links = []
        self._silenced = set()
        self._paused = None

    def reroute(self, access):
        return replace(access, servers=(self.url,))

    def cut(self):
        """Close the links that are open."""
        while self._links:
            self._links.pop().cancel()

    def silence(self):
        """Let the links that are open stay so, but carry nothing."""
        self._silenced.update(self._links)

    def pause(self):
        """Hold everything back until `resume`."""
        self._paused = anyio.Event()

    def resume(self):
        self._paused.set()

    def choke(self, marker):
        """Hold back each link from where it carries `marker`. Returns the events held and free."""
        self._choke = marker, anyio.Event(), anyio.Event()
        return self._choke[1:]

    async def serve(self, client):
        with suppress(*BROKEN):
            async with client:
                if self.accepting:
                    async with await anyio.connect_tcp("127.0.0.1", self._target) as server:
                        await self._link(client, server)

    async def _link(self, client, server):
        async with anyio.create_task_group() as tasks:
            self._links.append(tasks.cancel_scope)
            tasks.start_soon(self._carry, client, server, tasks.cancel_scope, self.sent)
            tasks.start_soon(self._carry, server, client, tasks.cancel_scope, self.received)

    async def _carry(self, source, sink, link, record):
        with suppress(*BROKEN):
            async for chunk in source:
                if self._paused:
                    await self._paused.wait()
                if self._choke and self._choke[0] in chunk:
                    self._choke[1].set()
                    await self._choke[2].wait()
                if link in self._silenced:
                    self.swallowed += chunk
                else:
                    record += chunk
                    await self._send(chunk, sink, upward=record is self.sent)
        if link not in self._silenced:
            link.cancel()

    async def _send(self, chunk, sink, *, upward):
        if not self.rate:
            await sink.send(chunk)
            return
        for start in range(0, len(chunk), SLICE):
            piece = chunk[start : start + SLICE]
            async with self._turns[upward]:
                await anyio.sleep(len(piece) / self.rate if self.rate else 0)
            await sink.send(piece)


@asynccontextmanager
async def relay_to(broker):
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    relay = Relay(listener.extra(SocketAttribute.local_port), broker.port)
    async with listener, background() as tasks:
        tasks.start_soon(listener.serve, relay.serve)
        yield relay
