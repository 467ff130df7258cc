"""Holds the broker's deliveries of the requests that are not settled yet.

A request can have several deliveries, such as a live post and its stored copy, and they are settled
together. An anycast belongs to the broker: once our hold on it has lapsed, another peer may be
answering it, so we send no reply until it is delivered to us again.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from connector_codex.host.request import Reply, ReplyAddress, Request, ScopeId
from connector_codex.host.store.backlog import AckedBacklog, AckedDm
from connector_codex.host.store.requests import ParkedAnycasts
from connector_codex.protocol import Outcome
from connector_codex.system.tasks import Signal
from mesh import ACK, TERM, Delivery, nak_after


@dataclass
class _HeldRequest:
    scope: ScopeId
    asker: ReplyAddress | None = None
    """Who sent the request. It is known once there is a delivery."""
    copies: dict[tuple[str, int | None], Delivery] = field(default_factory=dict)


class Deliveries:
    """The unsettled deliveries, by their request's key."""

    def __init__(
        self, parking: ParkedAnycasts, acked: AckedBacklog, flush_journal: Callable[[], None]
    ) -> None:
        self.acked = acked
        self.changes = Signal()
        self.unacked_dms = 0
        self._flush_journal = flush_journal
        self._parking = parking
        self._held: dict[str, _HeldRequest] = {}
        self._let_go: set[str] = set()
        # Another peer may have the last run's anycasts by now, so they wait for a redelivery.
        parking.park_all()

    def expect(self, key: str, scope: ScopeId) -> None:
        """Count a request as held, even with no delivery: work that resumes needs a slot too."""
        self._held.setdefault(key, _HeldRequest(scope))

    def hold(self, request: Request, delivery: Delivery) -> None:
        """Keep a delivery until its request is settled.

        A redelivery replaces the one it repeats.
        """
        held = self._held.setdefault(request.key, _HeldRequest(request.scope))
        held.asker = request.asker
        copies, place = held.copies, (delivery.source, delivery.sequence)
        if place in copies:
            copies[place].release()
        elif delivery.source == "inbox":
            self.unacked_dms += 1
        copies[place] = delivery.emptied()
        self.changes.fire()

    def take_over_dms(self) -> None:
        """Ack every held DM. Only the journal will bring them back, so it is flushed first."""
        self._flush_journal()
        self.acked.add(
            AckedDm(sequence=sequence, asker=held.asker)
            for held in self._held.values()
            for source, sequence in held.copies
            if source == "inbox" and sequence and held.asker
        )
        for held in self._held.values():
            for place in [place for place in held.copies if place[0] == "inbox"]:
                held.copies.pop(place).settle(ACK)
        self.unacked_dms = 0

    def take_back(self, key: str) -> None:
        """Note that the broker has given us again an anycast that we had handed back."""
        self._parking.unpark(key)

    def owns(self, key: str) -> bool:
        """Whether the broker still counts the request as ours."""
        return key in self._held and not all(copy.lost for copy in self._held[key].copies.values())

    def has_lapsed(self, key: str) -> bool:
        """Whether we held the request in this run, and it may have gone to another peer since."""
        return (key in self._held or key in self._let_go) and not self.owns(key)

    def may_send(self, reply: Reply) -> bool:
        """Whether the reply may go. Another peer may have answered an anycast that we have lost."""
        return not reply.outcome or any(
            not asker.is_anycast or self.owns(asker.key) for asker in reply.askers
        )

    def load(self) -> int:
        """Return the slots that held work needs: one for a scope, or one for each anycast."""
        anycasts: Counter[ScopeId] = Counter()
        for held in self._held.values():
            anycasts[held.scope] += any(source == "anycast" for source, _ in held.copies)
        return sum(max(1, count) for count in anycasts.values())

    def settle(self, keys: Iterable[str], outcome: Outcome | None) -> None:
        for delivery in self._take(keys):
            delivery.settle(ACK if outcome == "completed" else TERM)

    def hand_back(self, keys: list[str], *, delay: float) -> None:
        self._parking.park(keys)
        for delivery in self._take(keys):
            delivery.settle(nak_after(delay))

    def let_go(self, keys: Iterable[str]) -> None:
        """Release those of the deliveries that the broker no longer counts as ours."""
        lapsed = [*filter(self.has_lapsed, keys)]
        for delivery in self._take(lapsed):
            delivery.release()
        self._let_go.update(lapsed)

    def _take(self, keys: Iterable[str]) -> list[Delivery]:
        keys = list(keys)
        self._let_go.difference_update(keys)
        self.acked.remove(keys)
        held = [self._held.pop(key) for key in keys if key in self._held]
        taken = [copy for each in held for copy in each.copies.values()]
        self.unacked_dms -= sum(copy.source == "inbox" for copy in taken)
        self.changes.fire()
        return taken
