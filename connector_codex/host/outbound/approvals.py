"""Asking the operators whether a turn may reach an unlisted host, or use a tool that writes."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field

import anyio

from connector_codex import commands
from connector_codex.host.access import AccessRules
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import ReplyAddress, ScopeId
from mesh import MeshError


@dataclass
class _Pending:
    decided: anyio.Event = field(default_factory=anyio.Event)
    approved: bool = False


class Approvals:
    """Sends operators a code for each question, and waits for `/approve` or `/deny`.

    Codes live in memory and only while their turn waits, so none outlives its request.
    """

    def __init__(self, people: AccessRules, outbox: Outbox, *, timeout: float) -> None:
        self._people = people
        self._outbox = outbox
        self._timeout = timeout
        self._pending: dict[str, _Pending] = {}

    async def ask(self, scope: ScopeId, question: str) -> bool:
        """Return whether an operator approved. No operator, or no answer in time, is a refusal."""
        # Without the roster, operators who are listed by principal can still be asked.
        with suppress(MeshError):
            await self._people.roster.refresh()
        operators = self._people.operator_principals()
        if not operators:
            return False
        code = secrets.token_hex(4).upper()
        text = (
            f"In {scope}, {question}\n"
            f"/approve {code} or /deny {code}. Silence denies in {self._timeout / 60:.3g} min."
        )
        for principal in operators:
            self._outbox.ask_for_approval(principal, text, code)
        pending = self._pending[code] = _Pending()
        try:
            with anyio.move_on_after(self._timeout):
                await pending.decided.wait()
            return pending.approved
        finally:
            self._pending.pop(code, None)

    def decide(self, decision: commands.Decision, asker: ReplyAddress) -> None:
        if not self._people.is_operator(asker.sender.principal):
            self._outbox.close([asker], "refused", "Only an operator of this peer can decide that.")
        elif pending := self._pending.pop(decision.code, None):
            pending.approved = isinstance(decision, commands.Approve)
            pending.decided.set()
            self._outbox.close([asker], "completed", "Approved." if pending.approved else "Denied.")
        else:
            text = "Nothing is waiting under that code. It may have been decided or have expired."
            self._outbox.close([asker], "refused", text)
