"""The broker's clock, which is the only one that its dates may be compared with."""

import time

import anyio


class BrokerClock:
    """The last time that the broker gave, and what has passed since. It lags by the link's delay.

    Until the broker has given any, it is our own.
    """

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self.known = anyio.Event()

    def set(self, now: float) -> None:
        self._offset = now - time.monotonic()
        self.known.set()

    def now(self) -> float:
        return time.monotonic() + self._offset
