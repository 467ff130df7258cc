"""The person at the keyboard, as a member of a mesh."""

import getpass
import itertools
import os
import secrets
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TextIO

import anyio

from connector_codex import locks
from connector_codex.cli.config import folders, variables
from connector_codex.cli.config.agent_file import Persona
from connector_codex.cli.config.connection import (
    access_for,
    filed_link,
    link_channels,
    names_a_mesh,
    stated,
)
from connector_codex.cli.config.flags import MeshFlags
from connector_codex.cli.local_mesh import LocalMesh, find_running, running_in
from connector_codex.errors import SetupError
from mesh import Access, Creds, Grants, Member, Token, UserAuth

CHAT_INBOX_EXPIRY = 7 * 24 * 3600


@dataclass(frozen=True)
class Venue:
    access: Access
    channels: tuple[str, ...] = ()
    peer: str = Persona.name
    """Whom to talk to, unless the person says."""

    def target(self, typed: str | None) -> str:
        if typed == "":  # An unset shell variable, most likely, and not a wish for the default.
            raise SetupError("--to is blank. Name a teammate, or leave the flag out.")
        return typed or self.peer


def find_venue(flags: MeshFlags, channels: Sequence[str] | None = None) -> Venue:
    """The mesh that the flags or variables name; else the running `up`; else the usual one."""
    typed = variables.split(",".join(channels or ()))
    if not names_a_mesh(flags.typed()) and (local := _up_meant(flags)):
        return Venue(local.access, typed or tuple(local.channels), local.peer)
    linked = link_channels(flags.typed().link or variables.text("COTAL_LINK") or filed_link(flags))
    return Venue(access_for(stated(flags)), typed or linked or ())


def _up_meant(flags: MeshFlags) -> LocalMesh | None:
    """A mesh in the config file gives way only to an `up` that works in this very folder."""
    if not names_a_mesh(flags):
        return find_running()
    return here[1] if (here := running_in(Path.cwd())) else None


def own_name(typed: str | None, peer: str) -> str:
    if typed:
        return typed
    with suppress(KeyError, OSError):
        # Under the peer's own name, we would make that name ambiguous for everyone.
        if (login := getpass.getuser()).lower() != peer.lower():
            return login
    return "me"


def visitor(access: Access, name: str, channels: tuple[str, ...] = ()) -> Member:
    """A member with no identity beyond what its credentials give it."""
    uid = variables.text("COTAL_LIFECYCLE_UID") if isinstance(access.auth, UserAuth) else None
    return Member(name=name, kind="endpoint", lifecycle_uid=uid, channels=channels)


@asynccontextmanager
async def seated(
    access: Access,
    purpose: Literal["chat", "ask"],
    name: str,
    channels: tuple[str, ...] = (),
    *,
    to_cancel: bool = False,
) -> AsyncIterator[Member]:
    """A member that no other command on this machine is using, and the same one each time.

    A peer keeps one conversation for each principal, so a lasting one is what lets a
    conversation go on, and a shared one would mix two commands' questions and answers.
    A command that comes `to_cancel` is the member whose wait was last given up.
    """
    member = visitor(access, name, channels)
    if access.authenticated:
        with await _only_seat(access):
            yield member
        return
    seat, given_up = _free_seat(access, purpose, name, to_cancel=to_cancel)
    with seat:
        if not (actor := seat.read().strip()):
            locks.rewrite(seat, actor := secrets.token_hex(16))
        member = replace(member, actor=actor)
        if purpose == "chat":
            # One lasting inbox too, for the answers that come while the chat is closed.
            member = replace(member, lifecycle_uid=actor, inbox_expiry=CHAT_INBOX_EXPIRY)
        try:
            yield member
        except anyio.get_cancelled_exc_class():
            given_up.touch()
            raise
        given_up.unlink(missing_ok=True)


def _free_seat(access: Access, purpose: str, name: str, *, to_cancel: bool) -> tuple[TextIO, Path]:
    """The seat, and the file that marks it when its wait is given up."""
    # `up` keeps its token even when it has to change its port.
    broker = [access.auth.value] if isinstance(access.auth, Token) else sorted(access.servers)
    key = folders.label(name, access.space, *broker)
    marks: Iterable[Path] = (_seats() / f"{purpose}-{key}-{n}.given-up" for n in itertools.count(1))
    if to_cancel:
        marked = _seats().glob(f"{purpose}-{key}-*.given-up")
        marks = itertools.chain(sorted(marked, key=os.path.getmtime, reverse=True), marks)
    return next((seat, mark) for mark in marks if (seat := locks.claim(mark.with_suffix(""))))


async def _only_seat(access: Access) -> TextIO:
    """Credentials are one principal with one inbox, so their users take turns."""
    path = _seats() / folders.label(access.space, _principal(access))
    if not (seat := locks.claim(path)):
        print("Waiting for another chat or ask that uses these credentials.", file=sys.stderr)
    return seat or await locks.wait_to_claim(path)


def _principal(access: Access) -> str:
    auth = access.auth
    if isinstance(auth, UserAuth):
        return f"{auth.owner}.{auth.actor}"
    assert isinstance(auth, Creds)
    return Grants.read(auth.path).principal


def _seats() -> Path:
    return folders.state_root() / "seats"
