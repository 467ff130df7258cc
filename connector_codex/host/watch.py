"""Tells a scope's people and its model what happens to its sandbox."""

from connector_codex.host.scopes.turn import Attendant

MAX_UNTOLD = 5


class Watch:
    """The sandbox's `Minder`. What happens between turns is kept for the next."""

    def __init__(self) -> None:
        self._attendant: Attendant | None = None
        self._untold: list[str] = []

    def attended_by(self, attendant: Attendant | None) -> None:
        self._attendant = attendant

    def catch_up(self) -> list[str]:
        untold, self._untold = self._untold, []
        return untold

    def tell(self, text: str) -> None:
        if self._attendant:
            self._attendant.announce(text)
        elif text not in self._untold:
            self._untold = [*self._untold, text][-MAX_UNTOLD:]

    async def may_reach(self, host: str) -> bool:
        """Between turns there is nobody to ask or to tell."""
        return await self._attendant.may_reach(host) if self._attendant else False
