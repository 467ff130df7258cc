"""Stands for a scope's running turn, if it has one, to the sandbox and to whatever else asks."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from connector_codex import app_server as codex
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import Asker, Request
from connector_codex.host.scopes.turn import Turn

MAX_UNTOLD = 5

TellTheModel = Callable[[str], Awaitable[None]]


class Attendant:
    """The sandbox's `TurnHooks`. What happens between turns is kept for the next."""

    def __init__(
        self, attend: Callable[[list[Request], TellTheModel], Turn], outbox: Outbox
    ) -> None:
        self.turn: Turn | None = None
        self._attend = attend
        self._outbox = outbox
        self._untold: list[str] = []

    def begin(self, requests: list[Request], tell_the_model: TellTheModel) -> None:
        self.turn = self._attend(requests, tell_the_model)

    def dismiss(self) -> None:
        turn, self.turn = self.turn, None
        if turn:
            turn.dismiss()

    def observe(self, event: codex.Event) -> None:
        if self.turn:
            self.turn.observe(event)
        elif isinstance(event, codex.ToolCall | codex.Question):
            event.decline()

    def catch_up(self, askers: Sequence[Asker]) -> list[str]:
        """Tell them what has happened since the last turn. Returns that, for the model."""
        untold, self._untold = self._untold, []
        for text in untold:
            self._outbox.remark(askers, "notice", text)
        return untold

    def tell(self, text: str) -> None:
        if self.turn:
            self.turn.announce(text)
        elif text not in self._untold:
            self._untold = [*self._untold, text][-MAX_UNTOLD:]

    async def may_reach(self, host: str) -> bool:
        """Between turns there is nobody to ask or to tell."""
        return await self.turn.may_reach(host) if self.turn else False

    def waiting(self, reason: str) -> AbstractAsyncContextManager[None]:
        return self.turn.waiting(reason) if self.turn else nullcontext()

    async def may_use(self, server: str, tool: str, arguments: codex.Json) -> bool:
        return await self.turn.may_use(server, tool, arguments) if self.turn else False
