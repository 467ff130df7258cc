"""Taking and printing times."""

import time
from statistics import median

import anyio

REST = 0.1
"""Seconds between samples, so that one side's after-work is not charged to the other."""


async def timed(work):
    await anyio.sleep(REST)
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


def report(title, samples):
    middle, worst = median(samples) * 1000, max(samples) * 1000
    print(f"{title}: {middle:.0f} ms, at worst {worst:.0f} ms (n={len(samples)})")


async def compare(title, rounds, *sides):
    """Each side is an async function of the round that returns seconds. They take turns first."""
    samples = {side: [] for side in sides}
    for round in range(rounds):
        for side in sides[:: 1 if round % 2 else -1]:
            samples[side].append(await side(round))
    ours, base = (median(samples[side]) * 1000 for side in sides)
    print(f"{title}: {ours:.1f} ms against {base:.1f} ms, {ours / base:.3f}x (n={rounds})")
