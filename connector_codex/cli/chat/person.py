"""The person at the keyboard, as a member of a mesh."""

import getpass
import hashlib
import itertools
import secrets
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TextIO

import anyio

from connector_codex import locks
from connector_codex.cli.chat.memory import Memory
from connector_codex.cli.chat.questions import mark_of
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
from connector_codex.errors import SetupError, ungrouped
from mesh import (
    Access,
    Channel,
    Creds,
    Delivery,
    Grants,
    Member,
    Message,
    Token,
    Unreachable,
    UserAuth,
    local_mesh,
)

CHAT_INBOX_EXPIRY = 7 * 24 * 3600


@dataclass(frozen=True)
class Venue:
    access: Access
    channels: tuple[str, ...] = ()
    peer: str = Persona.name
    """Whom to talk to, unless the person says."""
    is_a_guess: bool = False
    """Nobody has named this mesh, and nothing on this machine points to it."""

    def target(self, typed: str | None) -> str:
        if typed == "":  # An unset shell variable, most likely, and not a wish for the default.
            raise SetupError("--to is blank. Name a teammate, or leave the flag out.")
        return typed or self.peer

    @contextmanager
    def visited(self) -> Iterator[None]:
        """That an address which they never gave is silent would tell the person nothing."""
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


def find_venue(flags: MeshFlags, channels: Sequence[str] | None = None) -> Venue:
    """The mesh that the flags or variables name; else the running `up`; else the usual one."""
    typed = variables.channels(channels or ())
    if not names_a_mesh(flags.typed()) and (local := _up_meant(flags)):
        return Venue(local.access, typed or tuple(local.channels), local.peer)
    linked = link_channels(flags.typed().link or variables.text("COTAL_LINK") or filed_link(flags))
    peer = str(flags.config.entries.get("name", Persona.name))
    is_a_guess = not (names_a_mesh(flags) or local_mesh())
    return Venue(access_for(stated(flags)), typed or linked or (), peer, is_a_guess)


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


@dataclass(frozen=True)
class Seat:
    member: Member
    conversation: str | None
    """None for the one that the person's chat opens, and that any other client would write in."""
    memory: Memory

    @property
    def apart(self) -> Member:
        """For a teammate that knows nothing of conversations, and tells only principals apart."""
        return replace(self.member, actor=_id_of(self.member, self.conversation))

    def keep(self, delivery: Delivery) -> None:
        mark = mark_of(delivery.message)
        if mark.type == "progress":
            return
        if isinstance(delivery.address, Channel):
            self.memory.keep(delivery.address, delivery)
        else:
            self.memory.keep(mark.conversation if mark.covers else self.conversation, delivery)

    def keep_sent(self, message: Message, at: float) -> None:
        self.keep(Delivery(message, message.sender.id, message.address, "history", sent_at=at))


def memory_of(access: Access) -> Memory:
    return Memory(folders.state_root() / "chats" / _key(access))


@asynccontextmanager
async def seated(
    access: Access,
    purpose: Literal["chat", "ask"],
    name: str,
    channels: tuple[str, ...] = (),
    *,
    conversation: str | None = None,
    to_cancel: bool = False,
) -> AsyncIterator[Seat]:
    """The person, who is one principal in all their commands, in one of their conversations.

    Unless one is named, it is the first that no other command is using. A command that comes
    `to_cancel` is in the one whose wait was last given up.
    """
    member, memory = visitor(access, name, channels), memory_of(access)
    memory.open()
    meant: list[str | None] = [conversation] if conversation else memory.given_up() * to_cancel
    with ExitStack() as held:
        if access.authenticated:
            held.enter_context(await _only_seat(access))
            conversation = next(iter(meant), None)
        else:
            member = replace(member, actor=await _actor(access))
            if purpose == "chat" or not conversation:  # Several may ask in a named one.
                choices = meant if conversation else itertools.chain(meant, _usual(purpose))
                conversation = _first_free(access, purpose, choices, held)
            if purpose == "chat":
                member = _with_a_lasting_inbox(member, conversation, memory)
        try:
            yield Seat(member, conversation, memory)
        except anyio.get_cancelled_exc_class():
            if purpose == "ask":
                memory.note_wait(conversation, given_up=True)
            raise
        if purpose == "ask":
            memory.note_wait(conversation, given_up=False)


def _usual(purpose: str) -> Iterator[str | None]:
    yield None if purpose == "chat" else purpose
    yield from (f"{purpose}-{number}" for number in itertools.count(2))


def _first_free(
    access: Access, purpose: str, conversations: Iterable[str | None], held: ExitStack
) -> str | None:
    for each in conversations:
        if seat := locks.claim(_seats() / folders.label(purpose, _key(access), each or "")):
            held.enter_context(seat)
            return each
    raise SetupError("That conversation is open in another chat", "Go there, or leave it first.")


def _with_a_lasting_inbox(member: Member, conversation: str | None, memory: Memory) -> Member:
    """For what comes while the chat is closed. A new one starts where `ask` has left off."""
    uid = _id_of(member, conversation)
    since = max((each.sent_at for each in memory.recall(conversation)), default=None)
    return replace(member, lifecycle_uid=uid, inbox_expiry=CHAT_INBOX_EXPIRY, inbox_since=since)


def _id_of(member: Member, conversation: str | None) -> str | None:
    if not conversation:
        return member.actor
    return hashlib.sha256(f"{member.actor}/{conversation}".encode()).hexdigest()[:32]


async def _actor(access: Access) -> str:
    """Drawn once for each mesh that gives us none."""
    with await locks.wait_to_claim(_seats() / f"chat-{_key(access)}-1") as file:
        if not (actor := file.read().strip()):
            locks.rewrite(file, actor := secrets.token_hex(16))
        return actor


def _key(access: Access) -> str:
    """Stands for the person on that mesh, whatever name they show."""
    if access.authenticated:
        return folders.label(access.space, _principal(access))
    # `up` keeps its token even when it has to change its port.
    broker = [access.auth.value] if isinstance(access.auth, Token) else sorted(access.servers)
    return folders.label(own_name(None, Persona.name), access.space, *broker)


async def _only_seat(access: Access) -> TextIO:
    """Credentials are one principal with one inbox, so their users take turns."""
    path = _seats() / _key(access)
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
