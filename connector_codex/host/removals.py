"""Has a peer that joined the mesh of an `up` stop serving the people whom its host removes."""

from dataclasses import dataclass

from connector_codex.host.control.console import Console
from mesh import Removals


@dataclass(frozen=True)
class PeopleOfTheHost:
    """What a guest peer knows of its host's invitations: only who was removed."""

    removals: Removals

    def principal_of(self, name: str) -> None:
        return None

    def is_removed(self, principal: str) -> bool:
        return principal in self.removals.principals


async def end_work_of_the_removed(removals: Removals, console: Console) -> None:
    ended = frozenset[str]()
    while True:
        if removals.principals == ended:
            await removals.changed.wait()
        newly, ended = removals.principals - ended, removals.principals
        for principal in newly:
            await console.end_work_of(principal)
