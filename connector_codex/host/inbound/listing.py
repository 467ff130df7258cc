"""Words `/list`, and points out a conversation's name that looks mistyped."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

from connector_codex.host.request import Request, ScopeId
from connector_codex.host.store.conversations import Conversations
from connector_codex.host.store.database import DAY, HOUR, Clock
from connector_codex.protocol import Outcome
from connector_codex.text import counted

MAX_LISTED = 50

_DRAWN = ("ask", "chat", "new")
"""The stems of the names that our clients make up."""
_UNITS = ((DAY, "day"), (HOUR, "hour"), (60, "minute"))


@dataclass(frozen=True)
class ConversationList:
    conversations: Conversations
    now: Clock

    def answer(self, request: Request, name: str | None) -> tuple[Outcome, str]:
        """List the conversations that the request may see, or only the one with this name."""
        visible = self._visible_to(request)
        shown = [each for each in visible if name in (None, each.origin)]
        if name and not shown:
            close = _closest(name, visible)
            hint = f"Did you mean {close}?" if close else "/list shows those that there are."
            return "refused", f"There is no conversation {name} here. {hint}"
        lines = [self._line(each, visible[each], request) for each in shown[:MAX_LISTED]]
        if older := len(shown[MAX_LISTED:]):
            lines.append(f"And {counted(older, 'older one')}. /list NAME shows one.")
        return "completed", "\n".join(lines) or "There is no conversation here yet."

    def warning_for(self, request: Request) -> str | None:
        """Return a notice if the request starts a conversation with nearly the name of another."""
        name = request.scope.origin
        if not name or request.hops or _stem(name) in _DRAWN:
            return None
        if self.conversations.exists(request.scope, ignoring=request.key):
            return None
        unlikely = (*_DRAWN, _stem(name))  # `issue-13` is no slip for `issue-12`.
        others = (s for s in self._visible_to(request) if _stem(s.origin or "") not in unlikely)
        close = _closest(name, others)
        return f"This starts a new conversation, {name}. Did you mean {close}?" if close else None

    def _visible_to(self, request: Request) -> dict[ScopeId, float]:
        """Return the sender's own conversations or, on a channel, that channel's.

        Another peer's model gets only its own, since the others belong to that peer's other scopes.
        """
        found = self.conversations.beside(request.scope, ignoring=request.key)
        if request.hops and request.scope.kind == "dm":
            return {scope: at for scope, at in found.items() if scope == request.scope}
        return found

    def _line(self, scope: ScopeId, last_use: float, request: Request) -> str:
        summary = self.conversations.summary(scope, ignoring=request.key)
        name = scope.origin or "(unnamed)"
        cells = (
            f"{name} (this one)" if scope == request.scope else name,
            summary.subject and f'"{summary.subject}"',
            summary.branch,
            summary.work,
            _ago(self.now() - last_use),
        )
        return " · ".join(filter(None, cells))


def _closest(name: str, scopes: Iterable[ScopeId]) -> str | None:
    names = {each.origin.lower(): each.origin for each in scopes if each.origin}
    # In a short name, two swapped letters are more than the cutoff allows.
    swapped = [each for each in names if sorted(each) == sorted(name.lower())]
    close = get_close_matches(name.lower(), names, n=1, cutoff=0.8) or swapped
    return names[close[0]] if close else None


def _stem(name: str) -> str:
    return re.sub(r"-[0-9a-f]{8}$|-m(\d+|[0-9a-f]{8})\b|[-_.]?\d+", "", name)


def _ago(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= size:
            return f"{counted(int(seconds // size), unit)} ago"
    return "just now"
