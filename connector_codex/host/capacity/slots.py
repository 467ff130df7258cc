"""The turns that may run at once, handed out in the order that they were asked for."""

from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from connector_codex.system.tasks import Signal

Grant = Callable[[], None]


class Slots:
    """Hands out the right to run a turn. While Codex is down, it hands out none."""

    def __init__(self, size: int, changes: Signal) -> None:
        self.size = size
        self.is_open = False
        self._changes = changes
        self._holders: set[object] = set()
        self._lent: Counter[object] = Counter()
        self._line: OrderedDict[object, Grant] = OrderedDict()
        self._exempt: dict[object, Grant] = {}

    @property
    def working(self) -> int:
        return len(self._holders - self._lent.keys())

    @property
    def waiting(self) -> int:
        """The number of turns that have lent out their slot while they wait for someone."""
        return len(self._lent)

    def open(self, is_open: bool) -> None:
        self.is_open = is_open
        self._hand_out()

    def request(self, owner: object, grant: Grant, *, exempt: bool = False) -> None:
        """Call `grant` when the owner's turn comes. An exempt owner waits only for Codex to run."""
        (self._exempt if exempt else self._line)[owner] = grant
        self._hand_out()

    def holds(self, owner: object) -> bool:
        return owner in self._holders

    def release(self, owner: object) -> None:
        self._holders.discard(owner)
        self._line.pop(owner, None)
        self._exempt.pop(owner, None)
        self._hand_out()

    @asynccontextmanager
    async def lend(self, owner: object) -> AsyncIterator[None]:
        """Let others have the slot while its turn waits: what it waits for may need one."""
        self._lent[owner] += 1
        self._hand_out()
        ticket = anyio.Event()
        try:
            yield
            self._line[ticket] = ticket.set
            self._line.move_to_end(ticket, last=False)
            self._hand_out()
            await ticket.wait()
        finally:
            self._lent -= Counter([owner])
            self.release(ticket)

    def _hand_out(self) -> None:
        while self.is_open and (self._exempt or (self._line and self.working < self.size)):
            owner, grant = self._exempt.popitem() if self._exempt else self._line.popitem(False)
            self._holders.add(owner)
            grant()
        self._changes.fire()
