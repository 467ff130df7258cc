"""Which mesh and teammate `chat`, `ask` and `who` talk to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from connector_codex.broker.record import BrokerRecord, find_running, running_in
from connector_codex.cli.config import variables
from connector_codex.cli.config.agent_file import Persona
from connector_codex.cli.config.connection import (
    access_for,
    filed_link,
    link_channels,
    names_a_mesh,
    stated,
)
from connector_codex.cli.config.flags import MeshFlags
from connector_codex.errors import SetupError, ungrouped
from mesh import Access, Member, Unreachable, UserAuth, local_mesh


@dataclass(frozen=True)
class Destination:
    access: Access
    channels: tuple[str, ...] = ()
    peer: str = Persona.name
    """The teammate to talk to when `--to` is left out."""
    is_a_guess: bool = False
    """Whether the address is only the default, which no flag, variable or file has named."""

    def target(self, typed: str | None) -> str:
        if typed == "":  # An unset shell variable, most likely, and not a wish for the default.
            raise SetupError("--to is blank. Name a teammate, or leave the flag out.")
        return typed or self.peer

    @contextmanager
    def explaining_no_broker(self) -> Iterator[None]:
        """If the default address does not answer, say how to name a mesh or start one."""
        try:
            with ungrouped():
                yield
        except Unreachable as error:
            if not self.is_a_guess:
                raise
            raise SetupError(
                f"No `up` is running, and no mesh answers at {self.access.servers[0]}",
                "Start `cotal-codex up`, or give your team's join link with --link.",
            ) from error


def find_destination(flags: MeshFlags, channels: Sequence[str] | None = None) -> Destination:
    """The mesh that the flags or variables name; else the running `up`; else the usual one."""
    typed = variables.channels(channels or ())
    if not names_a_mesh(flags.typed()) and (local := _up_meant(flags)):
        return Destination(local.access, typed or tuple(local.channels), local.peer)
    linked = link_channels(flags.typed().link or variables.text("COTAL_LINK") or filed_link(flags))
    peer = str(flags.config.entries.get("name", Persona.name))
    is_a_guess = not (names_a_mesh(flags) or local_mesh())
    return Destination(access_for(stated(flags)), typed or linked or (), peer, is_a_guess)


def _up_meant(flags: MeshFlags) -> BrokerRecord | None:
    """A mesh in the config file gives way only to an `up` that works in this very folder."""
    if not names_a_mesh(flags):
        return find_running()
    return here[1] if (here := running_in(Path.cwd())) else None


def person_member(access: Access, name: str, channels: tuple[str, ...] = ()) -> Member:
    """Describe a person as a member that has no identity beyond that of its credentials."""
    uid = variables.text("COTAL_LIFECYCLE_UID") if isinstance(access.auth, UserAuth) else None
    return Member(name=name, kind="endpoint", lifecycle_uid=uid, channels=channels)
