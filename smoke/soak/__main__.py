"""python -m smoke.soak --messages 40000 --faults 1200

After `kill -INT` it sends no more, waits for what is open, and audits what it has.
"""

import argparse
import signal
import time
from pprint import pprint

import anyio

from mesh.tasks import background
from smoke.soak.run import soak

DEFAULTS = {"seed": 1, "messages": 40_000, "faults": 1200, "scopes": 50, "burst": 24}


async def soak_until_interrupted(options):
    enough = anyio.Event()

    async def listen(signals):
        async for _ in signals:
            enough.set()

    with anyio.open_signal_receiver(signal.SIGINT) as signals:
        async with background() as tasks:
            tasks.start_soon(listen, signals)
            return await soak(**options, enough=enough)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    began = time.monotonic()
    report = anyio.run(soak_until_interrupted, vars(parser.parse_args()))
    pprint(report, width=120)
    print(f"{time.monotonic() - began:.0f} s")
    raise SystemExit(bool(report.problems or report.unanswered))


if __name__ == "__main__":
    main()
