"""Who may ask, who may approve, and who is an agent."""

import re
from dataclasses import dataclass

from connector_codex.host.request import ReplyAddress
from connector_codex.settings import Invited
from mesh import Presence, Roster, is_owner, is_principal

_OWNERS_CLIENT = re.compile(r"(u_[a-z2-7]{26})\.(?:cli|chat_[a-z2-7]{26})")
"""In user mode the auth service keeps these actors for an owner's `cotal send` and `cotal chat`."""


def stable_principal(principal: str) -> str:
    """Return the one principal that stands for all of an owner's own clients.

    In user mode, a person's chat has a new actor each time that it opens.
    """
    client = _OWNERS_CLIENT.fullmatch(principal)
    return f"{client[1]}.cli" if client else principal


def principal_named(entry: str, invited: Invited | None) -> str | None:
    """Return the principal or owner that a list's entry means. An uninvited name means nobody."""
    if is_principal(entry) or is_owner(entry):
        return entry
    return invited.principal_of(entry) if invited else None


def _listed(principal: str, entries: set[str]) -> bool:
    owner = principal.partition(".")[0]
    # Everyone on an open or static mesh has the owner `local`, so it names nobody.
    return principal in entries or (owner != "local" and owner in entries)


@dataclass(frozen=True)
class AccessRules:
    """Applies `--allow-from` and `--operator`, and tells people from agents by the roster."""

    roster: Roster
    allow_from: frozenset[str]
    operators: frozenset[str]
    invited: Invited | None = None

    def admits(self, principal: str) -> bool:
        """Whether this principal may make requests. An empty list admits all but the removed."""
        if self.is_removed(principal):
            return False
        return not self.allow_from or _listed(principal, self._resolved(self.allow_from))

    def is_removed(self, principal: str) -> bool:
        return self.invited is not None and self.invited.is_removed(principal)

    def hears(self, asker: ReplyAddress) -> bool:
        """Whether a sender is admitted, or came by a route that has its own check."""
        return not asker.route.obeys_allow_list or self.admits(asker.sender.principal)

    def is_operator(self, principal: str) -> bool:
        """Whether the principal may approve. A listed owner covers its clients, not its agents."""
        client = _OWNERS_CLIENT.fullmatch(principal)
        operators = self._resolved(self.operators)
        return principal in operators or (client is not None and client[1] in operators)

    def is_person(self, principal: str) -> bool:
        """Whether the principal is known to be a person. One off the roster may be an agent."""
        kind = self.roster.kind_of(principal)
        return bool(_OWNERS_CLIENT.fullmatch(principal)) or kind not in (None, "agent")

    def is_agent(self, principal: str) -> bool:
        return self.roster.kind_of(principal) == "agent" and not self.is_person(principal)

    def proves_name(self, principal: str, name: str) -> bool:
        """Whether the operator invited this principal under this name."""
        return self.invited is not None and self.invited.principal_of(name) == principal

    def teammates(self) -> list[Presence]:
        """Return the roster's admitted members. Even a name is text that reaches the model."""
        return [peer for peer in self.roster.peers() if self.admits(peer.card.id)]

    def operator_principals(self) -> set[str]:
        """Return where to send a request for approval.

        An owner has no inbox, so a listed owner stands for those of its clients that are online.
        """
        present = {peer.card.id for peer in self.roster.peers() if peer.status != "offline"}
        listed = filter(is_principal, self._resolved(self.operators))
        return {*filter(self.is_operator, present), *listed}

    def _resolved(self, entries: frozenset[str]) -> set[str]:
        named = (principal_named(entry, self.invited) for entry in entries)
        return {each for each in named if each and not self.is_removed(each)}
