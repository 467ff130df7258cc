"""Who may ask, who may approve, and who is an agent."""

import re
from dataclasses import dataclass

from mesh import Presence, Roster

_OWNERS_CLIENT = re.compile(r"(u_[a-z2-7]{26})\.(?:cli|chat_[a-z2-7]{26})")
"""In user mode the auth service keeps these actors for an owner's `cotal send` and `cotal chat`."""


def stable_principal(principal: str) -> str:
    """Return the one principal that stands for all of an owner's own clients.

    In user mode, a person's chat has a new actor each time that it opens.
    """
    client = _OWNERS_CLIENT.fullmatch(principal)
    return f"{client[1]}.cli" if client else principal


def _listed(principal: str, entries: frozenset[str]) -> bool:
    owner = principal.partition(".")[0]
    # Everyone on an open or static mesh has the owner `local`, so it names nobody.
    return principal in entries or (owner != "local" and owner in entries)


@dataclass(frozen=True)
class AccessRules:
    """Applies `--allow-from` and `--operator`, and tells people from agents by the roster."""

    roster: Roster
    allow_from: frozenset[str]
    operators: frozenset[str]

    def admits(self, principal: str) -> bool:
        """Whether the allow-list lets this principal make requests. An empty list admits all."""
        return not self.allow_from or _listed(principal, self.allow_from)

    def is_operator(self, principal: str) -> bool:
        """Whether the principal may approve. A listed owner covers its clients, not its agents."""
        client = _OWNERS_CLIENT.fullmatch(principal)
        return principal in self.operators or (client is not None and client[1] in self.operators)

    def is_person(self, principal: str) -> bool:
        """Whether the principal is known to be a person. One off the roster may be an agent."""
        kind = self.roster.kind_of(principal)
        return bool(_OWNERS_CLIENT.fullmatch(principal)) or kind not in (None, "agent")

    def is_agent(self, principal: str) -> bool:
        return self.roster.kind_of(principal) == "agent" and not self.is_person(principal)

    def teammates(self) -> list[Presence]:
        """Return the roster's admitted members. Even a name is text that reaches the model."""
        return [peer for peer in self.roster.peers() if self.admits(peer.card.id)]

    def operator_principals(self) -> set[str]:
        """Return where to send a request for approval.

        An owner has no inbox, so a listed owner stands for those of its clients that are online.
        """
        present = {peer.card.id for peer in self.roster.peers() if peer.status != "offline"}
        return set(filter(self.is_operator, present)) | {
            entry for entry in self.operators if "." in entry
        }
