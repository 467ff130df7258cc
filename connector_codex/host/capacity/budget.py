"""The tokens that the peer, and each sender, may spend in a day."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from connector_codex.host.conversation.events import OverBudget
from connector_codex.host.request import Author
from connector_codex.host.store.database import DAY
from connector_codex.host.store.ledger import TurnLedger
from connector_codex.settings import Limits


@dataclass(frozen=True)
class Budget:
    """Checks spending against the daily limits. A day is UTC's, since senders share no other."""

    _ledger: TurnLedger
    _limits: Limits

    @property
    def per_day(self) -> int | None:
        return self._limits.tokens_per_day

    @property
    def spent_today(self) -> int:
        return self._ledger.spent_today()

    @property
    def is_spent(self) -> bool:
        """Whether the whole peer has used its tokens for today."""
        return bool(self.per_day and self.spent_today >= self.per_day)

    @property
    def resets_in(self) -> float:
        return DAY - self._ledger.now() % DAY

    def exceeded(self, senders: Iterable[Author]) -> set[OverBudget]:
        return {excess for sender in {*senders} if (excess := self.exceeded_by(sender))}

    def exceeded_by(self, sender: Author) -> OverBudget | None:
        """Return why the sender can have no more work today, or None if they can."""
        shared, own = self._limits.tokens_per_day, self._limits.sender_tokens_per_day
        if shared and self.is_spent:
            return OverBudget(None, f"This peer has used its {self._allowance(shared)}")
        if own and sender.has_own_budget and self._ledger.spent_today(sender.payer) >= own:
            return OverBudget(sender.payer, f"You have used your {self._allowance(own)}")
        return None

    def _allowance(self, tokens: int) -> str:
        hours, minutes = divmod(math.ceil(self.resets_in / 60), 60)
        return f"{tokens:,} tokens for today. That resets at 00:00 UTC, in {hours}h {minutes:02}m."
