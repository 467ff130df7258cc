"""What we owe one consumer: renewals for the deliveries that we hold, and verdicts on the rest.

Each delivery that we hold is a *lease*, which the broker ends after `ack_wait` unless it is
renewed. A *verdict* (ack, term or nak) ends it sooner. A verdict is noted at once and kept until
the broker confirms it, so an outage delays an ack but does not lose it. On a shared consumer, a
lease that ran out is *lost*: another holder may have the message by now.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from mesh.jetstream import Receipt, nanoseconds
from mesh.session import BrokerSession
from mesh.tasks import Signal
from mesh.wire import encode

ACK, TERM, NAK, IN_PROGRESS = b"+ACK", b"+TERM", b"-NAK", b"+WPI"
RENEWALS_PER_WAIT = 3


def nak_after(delay: float | None) -> bytes:
    return NAK + b" " + encode({"delay": nanoseconds(delay)}) if delay else NAK


@dataclass(eq=False, slots=True)
class Lease:
    leases: "Leases"
    receipt: Receipt
    renewed_at: float
    """A time no later than the broker's last renewal.

    It is by the wall clock, which counts a sleep.
    """

    @property
    def lost(self) -> bool:
        return self.leases.shared and time.time() - self.renewed_at > self.leases.ack_wait


class Leases:
    ack_wait: float

    def __init__(self, *, shared: bool) -> None:
        self.shared = shared
        """Whether other members read the same consumer."""
        self.unfinished: set[int] = set()
        """Sequences that our own consumer would deliver again, those handed back included."""
        self._held: set[Lease] = set()
        self._verdicts: dict[Lease, bytes] = {}
        self._renew_at = 0.0
        self._changed = Signal()

    @property
    def sequences(self) -> set[int]:
        """The sequences that we hold, or whose verdict is on its way."""
        return {lease.receipt.sequence for lease in (*self._held, *self._verdicts)}

    @property
    def renewal_interval(self) -> float:
        return self.ack_wait / RENEWALS_PER_WAIT

    @property
    def returning(self) -> bool:
        """Whether a nak is waiting to be sent."""
        return any(verdict.startswith(NAK) for verdict in self._verdicts.values())

    def hold(self, receipt: Receipt, *, asked_at: float) -> Lease:
        """Begin a lease.

        It dates from the pull, since we may have been frozen while it lay unread.
        """
        due = time.monotonic() + self.renewal_interval - (time.time() - asked_at)
        if not self._held or due < self._renew_at:
            self._renew_at = due
            self._changed.fire()
        if not self.shared:
            self.unfinished.add(receipt.sequence)
        self._held.add(lease := Lease(self, receipt, asked_at))
        return lease

    def settle(self, lease: Lease, verdict: bytes) -> None:
        if lease in self._held:
            self._held.remove(lease)
            self._verdicts[lease] = verdict
            self._changed.fire()

    def release(self, lease: Lease) -> None:
        self._held.discard(lease)

    def hand_back(self) -> None:
        for lease in sorted(self._held, key=lambda lease: lease.receipt.sequence):
            self.settle(lease, NAK)

    def void(self) -> None:
        """Forget every lease. The consumer is new, and our sequences may mean other messages."""
        for lease in self._held:
            lease.renewed_at = math.inf  # Never lost: there may be no copy left for anyone else.
        self._held.clear()
        self._verdicts.clear()
        self.unfinished.clear()

    async def due(self) -> None:
        while not self._verdicts and not self._renewal_due:
            await self._changed.wait(self._renew_at - time.monotonic() if self._held else None)

    async def flush(self, session: BrokerSession) -> None:
        started, verdicts = time.time(), dict(self._verdicts)
        renewing = self._renewal_due
        renewals = dict.fromkeys(self._held, IN_PROGRESS) if renewing else {}
        # A lost delivery may be another holder's by now: ours to finish, but not to keep or return.
        acks = [
            (lease.receipt.subject, ack)
            for lease, ack in (verdicts | renewals).items()
            if ack in (ACK, TERM) or not lease.lost
        ]
        await send_acks(session, acks)
        for lease, verdict in verdicts.items():
            self._verdicts.pop(lease, None)
            if verdict in (ACK, TERM):
                self.unfinished.discard(lease.receipt.sequence)
        for lease in renewals:
            if not lease.lost:
                lease.renewed_at = started
        if renewing:
            self._renew_at = time.monotonic() + self.renewal_interval

    @property
    def _renewal_due(self) -> bool:
        return bool(self._held) and time.monotonic() >= self._renew_at


async def send_acks(session: BrokerSession, acks: Sequence[tuple[str, bytes]]) -> None:
    """Send renewals and verdicts.

    The answer to the last confirms all, as they are read in order.
    """
    for subject, ack in acks[:-1]:
        await session.send(subject, ack)
    if acks:
        await session.request(*acks[-1])
