"""The broker's copies of the requests that are not settled yet."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from connector_codex.protocol import Outcome
from mesh import Delivery
from mesh.tasks import Signal


@dataclass
class _Held:
    scope: str
    copies: dict[tuple[str, int | None], Delivery] = field(default_factory=dict)


class Deliveries:
    def __init__(self, changes: Signal) -> None:
        self._changes = changes
        self._held: dict[str, _Held] = {}
        self.counts: Counter[str] = Counter()
        """By source."""

    def hold(self, key: str, scope: str, delivery: Delivery) -> None:
        """A redelivery takes the place of the delivery that it repeats."""
        copies = self._held.setdefault(key, _Held(scope)).copies
        place = (delivery.source, delivery.sequence)
        if place in copies:
            copies[place].release()
        else:
            self.counts[delivery.source] += 1
        copies[place] = delivery
        self._changes.fire()

    def owns(self, key: str) -> bool:
        """Whether the broker still counts the request as ours."""
        return key in self._held and not all(copy.lost for copy in self._held[key].copies.values())

    def load(self) -> int:
        """The slots that we owe work for: one for each scope, but one for each of its anycasts."""
        anycasts: Counter[str] = Counter()
        for held in self._held.values():
            anycasts[held.scope] += any(source == "anycast" for source, _ in held.copies)
        return sum(max(1, count) for count in anycasts.values())

    async def settle(self, keys: Iterable[str], outcome: Outcome | None) -> None:
        for delivery in self._take(keys):
            await (delivery.ack() if outcome == "completed" else delivery.term())

    async def hand_back(self, keys: Iterable[str], *, delay: float) -> None:
        for delivery in self._take(keys):
            await delivery.nak(delay)

    def let_go(self, keys: Iterable[str]) -> None:
        """For deliveries that the broker no longer counts as ours."""
        for delivery in self._take(keys):
            delivery.release()

    def _take(self, keys: Iterable[str]) -> list[Delivery]:
        held = [self._held.pop(key) for key in keys if key in self._held]
        taken = [copy for each in held for copy in each.copies.values()]
        self.counts.subtract(copy.source for copy in taken)
        self._changes.fire()
        return taken
