"""Waiting for a condition on state that plain, synchronous code changes."""

from collections.abc import Callable

import anyio


class Changes:
    def __init__(self) -> None:
        self._next: anyio.Event | None = None

    def announce(self) -> None:
        if self._next:
            self._next.set()
            self._next = None

    async def next(self) -> None:
        self._next = self._next or anyio.Event()
        await self._next.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()
