"""Tells the senders of anycasts that wait because the role's only peers have spent their budgets.

A peer cannot see an anycast without taking it from the queue. So while no other holder of the role
can work, it takes each one, sends a notice, and holds it unjournalled. All go back to the queue
when the budget resets or such a holder appears.
"""

from contextlib import suppress

import anyio

from connector_codex.host.capacity.gate import Gate
from connector_codex.host.conversation.state import Job
from connector_codex.host.inbound.router import Router
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.system.tasks import background
from mesh import Client, Delivery, MeshError, nak_after

MAX_HELD = 500
"""The most anycasts that are held. At twice this, the broker would give no holder any more."""
ROSTER_CHECK = 5
"""Seconds between looks for a holder of the role who can work."""


class WaitingAnycasts:
    def __init__(self, client: Client, router: Router, outbox: Outbox, gate: Gate) -> None:
        self._client = client
        self._router = router
        self._outbox = outbox
        self._gate = gate
        self._told: set[str] = set()

    async def until_budget_resets(self) -> None:
        while self._gate.budget.is_spent:
            is_alone = await self._is_alone()
            async with background() as tasks:
                if is_alone:
                    tasks.start_soon(self._hold)
                await self._until_a_change(was_alone=is_alone)
        self._told.clear()

    async def _until_a_change(self, *, was_alone: bool) -> None:
        while self._gate.budget.is_spent:
            await anyio.sleep(min(ROSTER_CHECK, self._gate.budget.resets_in))
            if await self._is_alone() != was_alone:
                return

    async def _hold(self) -> None:
        held: list[Delivery] = []
        try:
            while len(held) < MAX_HELD:
                held.append(delivery := await self._client.next_anycast())
                await self._client.roster.look_up(delivery)
                if self._waits(delivery):
                    held[-1] = delivery.emptied()
                else:
                    self._router.route(held.pop())
            await anyio.sleep_forever()
        finally:
            for delivery in held:
                delivery.settle(nak_after(None))

    def _waits(self, delivery: Delivery) -> bool:
        """Return whether the anycast needs tokens, and if so tell its sender once."""
        request = self._router.parser.request(delivery, None)
        known = self._router.admission.knows(request.key)
        excess = self._gate.budget.exceeded_by(request.asker.sender)
        is_admitted = self._router.people.admits(delivery.sender)
        if not (excess and Job(request).costs) or (known and known.outcome):
            return False
        if is_admitted and request.key not in self._told:
            self._told.add(request.key)
            text = f"{excess.reason} Your request waits for that, or for another peer of the role."
            self._outbox.remark([request.asker], "notice", text)
        return True

    async def _is_alone(self) -> bool:
        """Whether the role has no other holder with tokens left."""
        client = self._client
        with suppress(MeshError):
            await client.roster.refresh()
        return not any(
            peer.card.role == client.member.role
            and peer.card.id != client.principal
            and peer.status != "offline"
            and not (peer.condition and peer.condition.code == "billing")
            for peer in client.roster.peers()
        )
