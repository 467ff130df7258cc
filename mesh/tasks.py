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
LONGEST_PAUSE = 2


class Signal:
    """A way to wake whoever is waiting now. Waiters check their own condition, in a loop."""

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

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


class Backoff:
    """The pauses between attempts. Each new cause is logged as `event`: an outage is one line."""

    def __init__(self, event: str, longest_pause: float = LONGEST_PAUSE) -> None:
        self._event = event
        self._longest_pause = longest_pause
        self._pause = FIRST_PAUSE
        self._cause = ""

    async def after(self, error: MeshError) -> None:
        if isinstance(error, Disconnected):  # The connection reports, and waits out, its own.
            await anyio.sleep(FIRST_PAUSE)
            return
        if str(error) != self._cause:
            self._cause = str(error)
            log.warning(self._event, cause=self._cause)
        await anyio.sleep(self._pause)
        self._pause = min(2 * self._pause, self._longest_pause)


async def retry_until_done(
    event: str, step: Callable[[], Awaitable[T]], *, longest_pause: float = LONGEST_PAUSE
) -> T:
    """Try `step` until it works."""
    backoff = Backoff(event, longest_pause)
    while True:
        try:
            return await step()
        except MeshError as error:
            await backoff.after(error)


async def repeat(event: str, step: Callable[[], Awaitable[object]]) -> None:
    """Run `step` again and again for ever, with a pause after each failure."""
    while True:
        await retry_until_done(event, step)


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
