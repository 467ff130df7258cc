"""The few ways in which this package waits, retries and runs things in the background."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import structlog
from anyio.abc import TaskGroup

from mesh.errors import Disconnected, MeshError

log = structlog.get_logger("mesh")

T = TypeVar("T")

FIRST_PAUSE = 0.05


class Signal:
    """Wakes whoever is waiting now. Waiters check their own condition, in a loop."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def fire(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self, timeout: float | None = None) -> None:
        self._event = event = self._event or anyio.Event()
        with anyio.move_on_after(timeout):
            await event.wait()


async def insist(event: str, step: Callable[[], Awaitable[T]], *, longest_pause: float = 2) -> T:
    """Try `step` until it works. Each new cause is logged as `event`, so an outage is one line."""
    pause, cause = FIRST_PAUSE, ""
    while True:
        try:
            return await step()
        except Disconnected:
            await anyio.sleep(FIRST_PAUSE)  # The connection reports its own troubles.
        except MeshError as error:
            if str(error) != cause:
                log.warning(event, cause=(cause := str(error)))
            await anyio.sleep(pause)
            pause = min(2 * pause, longest_pause)


async def repeat(event: str, step: Callable[[], Awaitable[object]]) -> None:
    while True:
        await insist(event, step)


@asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """A task group that ends with the block, and does not wrap a lone error in a group."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error
