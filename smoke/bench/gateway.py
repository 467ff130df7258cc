"""What the gateway adds to a message: `python -m smoke.bench.gateway`.

A second process publishes 1 KB DMs and waits for each acknowledgement, by turns straight to the
broker and through the gateway. So each is timed over two passes of the gateway, in and out.
"""

import os
import statistics
import sys
import time

import anyio

import mesh
from tests.broker.hosting import hosting
from tests.support.broker import nats_server
from tests.support.folders import scratch_folder

MESSAGES = 2000


async def publish(*links):
    accesses = [mesh.Link.parse(link).access for link in links]
    times = [[], []]
    async with (
        mesh.connect(accesses[0], mesh.Member("a")) as direct,
        mesh.connect(accesses[1], mesh.Member("b")) as invited,
    ):
        for _ in range(MESSAGES):
            for client, taken in zip((direct, invited), times, strict=True):
                message = client.compose(mesh.Direct("local.nobody"), "x" * 1000)
                began = time.perf_counter()
                await client.publish(message)
                taken.append(1000 * (time.perf_counter() - began))
    print(
        "Median ms: {:.2f} direct, {:.2f} through the gateway".format(
            *map(statistics.median, times)
        )
    )


async def serve():
    with scratch_folder() as folder:
        os.environ["XDG_STATE_HOME"] = str(folder)
        async with hosting(nats_server(), folder / "state") as host:
            links = [str(mesh.Link(each)) for each in (host.record.access, await host.invite("b"))]
            began = time.process_time()
            await anyio.run_process(
                [sys.executable, "-m", __spec__.name, *links], stdout=None, stderr=None
            )
            used = 1000 * (time.process_time() - began) / MESSAGES
            print(f"The gateway's CPU ms a message: {used:.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        anyio.run(publish, *sys.argv[1:])
    else:
        anyio.run(serve)
