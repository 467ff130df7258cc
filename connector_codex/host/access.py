"""Who may ask, who may approve, and who is an agent."""

from dataclasses import dataclass

from mesh import Presence, Roster


def _listed(principal: str, entries: frozenset[str]) -> bool:
    owner = principal.partition(".")[0]
    # Everyone on an open or static mesh has the owner `local`, so it names nobody.
    return principal in entries or (owner != "local" and owner in entries)


@dataclass(frozen=True)
class People:
    roster: Roster
    allow_from: frozenset[str]
    operators: frozenset[str]

    def admits(self, principal: str) -> bool:
        return not self.allow_from or _listed(principal, self.allow_from)

    def is_operator(self, principal: str) -> bool:
        return _listed(principal, self.operators)

    def is_agent(self, principal: str) -> bool:
        return self.roster.kind_of(principal) == "agent"

    def teammates(self) -> list[Presence]:
        """Those whose words may reach the model. A name or an activity is words too."""
        return [peer for peer in self.roster.peers() if self.admits(peer.card.id)]

    def operator_principals(self) -> set[str]:
        """An owner has no inbox, so it stands for those of its people who are here."""
        present = {peer.card.id for peer in self.roster.peers() if peer.status != "offline"}
        people = {each for each in present if self.is_operator(each) and not self.is_agent(each)}
        return people | {entry for entry in self.operators if "." in entry}
