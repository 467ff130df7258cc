"""Which mesh and teammate `chat`, `ask` and `who` talk to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from connector_codex.broker.record import BrokerRecord, find_running, running_in
from connector_codex.cli.config import variables
from connector_codex.cli.config.connection import (
    access_for,
    link_in_file,
    stated,
    stated_without_file,
)
from connector_codex.cli.config.flags import MeshFlags
from connector_codex.cli.config.remembered import remembered_link, remembered_once_accepted
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.config.values import channel_names
from connector_codex.errors import SetupError, ungrouped
from connector_codex.settings import DEFAULT_NAME
from mesh import Access, Link, Member, Unreachable, UserAuth, local_mesh


@dataclass(frozen=True)
class Destination:
    access: Access
    channels: tuple[str, ...] = ()
    peer: str = DEFAULT_NAME
    """The teammate to talk to when `--to` is left out."""
    is_a_guess: bool = False
    """Whether the address is only the default, which no flag, variable or file has named."""

    def target(self, typed: str | None) -> str:
        if typed == "":  # An unset shell variable, most likely, so the default would be a guess.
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
                "Start `cotal-codex up`, or give your invitation with --link.",
            ) from error


def find_destination(
    flags: Sources[MeshFlags], channels: Sequence[str] | None = None
) -> Destination:
    """Choose the mesh that the flags or variables name, else a running `up`, else the default.

    A remembered invitation counts only where no mesh is named, and no `up` runs in this folder.
    """
    typed = channel_names(channels or ())
    if not (stated(flags) or running_in(Path.cwd())) and (link := remembered_link()):
        return Destination(link.access, typed or link.channels, link.peer or DEFAULT_NAME)
    if not stated_without_file(flags.typed) and (broker := _running_up(flags)):
        return Destination(broker.access, typed or tuple(broker.channels), broker.peer)
    given = stated(flags)
    link = Link(access_for(given))
    if text := flags.typed.link or variables.text("COTAL_LINK") or link_in_file(flags):
        link = remembered_once_accepted(replace(Link.parse(text), access=link.access))
    peer = link.peer or flags.file.text("name", "join") or DEFAULT_NAME
    return Destination(link.access, typed or link.channels, peer, not (given or local_mesh()))


def _running_up(flags: Sources[MeshFlags]) -> BrokerRecord | None:
    """Find the `up` to talk to. It outranks the config file's mesh only in its own folder."""
    if not stated(flags):
        return find_running()
    return here[1] if (here := running_in(Path.cwd())) else None


def person_member(access: Access, name: str, channels: tuple[str, ...] = ()) -> Member:
    """Describe a person as a member that has no identity beyond that of its credentials."""
    uid = variables.text("COTAL_LIFECYCLE_UID") if isinstance(access.auth, UserAuth) else None
    return Member(name=name, kind="endpoint", lifecycle_uid=uid, channels=channels)
