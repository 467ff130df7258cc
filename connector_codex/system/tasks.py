"""Waiting for a change, and running tasks in the background.

`Signal` and `background` are written in `mesh`, which needs them too and imports nothing of ours.
"""

from collections.abc import Callable

import anyio

from mesh import Signal, background

__all__ = ["Signal", "background", "poll_until"]


async def poll_until(condition: Callable[[], object], *, every: float) -> None:
    """Wait for something that the system sends no event for. `every` is in seconds."""
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(every)
