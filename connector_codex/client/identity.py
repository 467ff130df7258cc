"""Who a person is on a mesh, and which of their conversations a command is in.

A person is one principal in all their commands. On an open mesh its actor is drawn once and saved.
Commands can then run at once, each in a conversation that it holds a lock on: the first chat has
the unnamed conversation, the second `chat-2`, the first ask `ask`, and so on. With credentials
there is only one inbox, so commands take turns.

An invitation gives the actor. Its person may have several machines, which share no lock. So each
machine's chats have their own inboxes, and its asks their own conversations.

The locks and the actor are files in `seats/`, under the state root.
"""

import getpass
import hashlib
import itertools
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TextIO

import anyio

from connector_codex import folders, locks
from connector_codex.client.history import ChatHistory
from connector_codex.client.questions import mark_of
from connector_codex.errors import SetupError
from connector_codex.settings import DEFAULT_NAME
from mesh import (
    Access,
    Channel,
    Creds,
    Delivery,
    Grants,
    Invitation,
    Member,
    Message,
    Token,
    UserAuth,
    device,
)

CHAT_INBOX_EXPIRY = 7 * 24 * 3600


def own_name(typed: str | None, peer: str) -> str:
    """Choose the person's display name: the one that they typed, or else their login."""
    if typed:
        return typed
    with suppress(KeyError, OSError):
        # Under the peer's own name, we would make that name ambiguous for everyone.
        if (login := getpass.getuser()).lower() != peer.lower():
            return login
    return "me"


@dataclass(frozen=True)
class ClientIdentity:
    member: Member
    conversation: str | None
    """The conversation's name. None is the unnamed one, which other Cotal clients write in too."""
    history: ChatHistory

    @asynccontextmanager
    async def set_apart(self, access: Access, tell: Callable[[str], None]) -> AsyncIterator[Member]:
        """Yield a member that gets only its own answers from a teammate with no conversations.

        On an open mesh it has a principal of its own. An invitation has only one, so it waits.
        """
        if isinstance(access.auth, Invitation):
            with await _lock_credentials(access, tell):
                yield self.member
        else:
            yield replace(self.member, actor=_id_of(self.member, self.conversation))

    def save(self, delivery: Delivery) -> None:
        mark = mark_of(delivery.message)
        if mark.type == "progress":
            return
        if isinstance(delivery.address, Channel):
            self.history.save(delivery.address, delivery)
        else:
            self.history.save(mark.conversation if mark.covers else self.conversation, delivery)

    def save_sent(self, message: Message, at: float) -> None:
        self.save(Delivery(message, message.sender.id, message.address, "history", sent_at=at))


def history_of(access: Access) -> ChatHistory:
    return ChatHistory(_chats_folder(_key(access)))


@asynccontextmanager
async def open_identity(
    access: Access,
    member: Member,
    purpose: Literal["chat", "ask"],
    *,
    tell: Callable[[str], None],
    conversation: str | None = None,
    to_cancel: bool = False,
) -> AsyncIterator[ClientIdentity]:
    """Give `member` the person's principal, and hold one of their conversations for the block.

    Unless a conversation is named, it is the first that no other command is using. A command that
    comes `to_cancel` joins the one whose answer the person last stopped waiting for.
    """
    history = history_of(access)
    history.open()
    meant: list[str | None] = []
    if conversation:
        meant = [conversation]
    elif to_cancel:
        meant = history.given_up()
    with ExitStack() as held:
        if access.authenticated:
            held.enter_context(await _lock_credentials(access, tell))
            conversation = next(iter(meant), None)
        else:
            member = replace(member, actor=await _actor(access))
            if isinstance(access.auth, Invitation):
                if member.name not in (access.auth.name, own_name(None, DEFAULT_NAME)):
                    tell(f"Your invitation names you {access.auth.name}, so --name is not used.")
                member = replace(member, name=access.auth.name)
            if purpose == "chat" or not conversation:  # Several may ask in a named one.
                choices = (
                    meant
                    if conversation
                    else itertools.chain(meant, _default_conversations(access, purpose))
                )
                conversation = _first_free(access, purpose, choices, held)
            if purpose == "chat":
                member = _with_durable_inbox(access, member, conversation, history)
        try:
            yield ClientIdentity(member, conversation, history)
        except anyio.get_cancelled_exc_class():
            if purpose == "ask":
                history.note_wait(conversation, given_up=True)
            raise
        if purpose == "ask":
            history.note_wait(conversation, given_up=False)


async def own_principal(access: Access) -> str:
    """Return the person's principal on a mesh without Cotal's credentials."""
    return f"local.{await _actor(access)}"


def move_identity(old: Access, new: Access) -> None:
    """Give the person the same actor and chats on a mesh whose token has changed."""
    for place in (_actor_file, _chats_folder):
        with suppress(OSError):  # They may have none, or a run that was cut has moved it.
            place(_key(old)).rename(place(_key(new)))


def _default_conversations(access: Access, purpose: str) -> Iterator[str | None]:
    stem = purpose + _machine_suffix(access)
    yield None if purpose == "chat" else stem
    yield from (f"{stem}-{number}" for number in itertools.count(2))


def _machine_suffix(access: Access) -> str:
    """Return what sets this machine's conversations apart. A person's first needs nothing."""
    auth = access.auth
    if not isinstance(auth, Invitation) or auth.machine == 1:
        return ""
    return f"-m{auth.machine or device.proof('conversation')[:8]}"


def _first_free(
    access: Access, purpose: str, conversations: Iterable[str | None], held: ExitStack
) -> str | None:
    for each in conversations:
        if lock := locks.claim(_lock_folder() / folders.label(purpose, _key(access), each or "")):
            held.enter_context(lock)
            return each
    raise SetupError("That conversation is open in another chat", "Go there, or leave it first.")


def _with_durable_inbox(
    access: Access, member: Member, conversation: str | None, history: ChatHistory
) -> Member:
    """Give a chat an inbox that keeps what comes while it is closed.

    A new inbox starts after the last message that `ask` has saved.
    """
    uid = _id_of(member, conversation)
    if isinstance(access.auth, Invitation):
        uid = device.proof(f"inbox {uid}")
    since = max((each.sent_at for each in history.messages(conversation)), default=None)
    return replace(member, lifecycle_uid=uid, inbox_expiry=CHAT_INBOX_EXPIRY, inbox_since=since)


def _id_of(member: Member, conversation: str | None) -> str | None:
    if not conversation:
        return member.actor
    return hashlib.sha256(f"{member.actor}/{conversation}".encode()).hexdigest()[:32]


async def _actor(access: Access) -> str:
    """Return the person's actor on an open mesh, which is drawn on first use."""
    if isinstance(access.auth, Invitation):
        return access.auth.actor
    with await locks.wait_to_claim(_actor_file(_key(access))) as file:
        if not (actor := file.read().strip()):
            locks.rewrite(file, actor := secrets.token_hex(16))
        return actor


def _key(access: Access) -> str:
    """Return a file name for this person on this mesh, whatever display name they use."""
    if access.authenticated:
        return folders.label(access.space, _principal(access))
    if isinstance(access.auth, Invitation):
        return _key_that_drew(access.auth.actor) or folders.label(access.space, access.auth.actor)
    # `up` keeps its token even when it has to change its port.
    broker = [access.auth.value] if isinstance(access.auth, Token) else sorted(access.servers)
    return folders.label(own_name(None, DEFAULT_NAME), access.space, *broker)


def _key_that_drew(actor: str) -> str | None:
    """Find the key under which this machine used an actor before an invitation adopted it."""
    for path in sorted(_lock_folder().glob(_actor_file("*").name)):
        if path.read_bytes().strip() == actor.encode():
            return path.name.removeprefix("chat-").removesuffix("-1")
    return None


def _actor_file(key: str) -> Path:
    return _lock_folder() / f"chat-{key}-1"


def _chats_folder(key: str) -> Path:
    return folders.state_root() / "chats" / key


async def _lock_credentials(access: Access, tell: Callable[[str], None]) -> TextIO:
    """Wait until no other command uses these credentials, since they have only one inbox."""
    path = _lock_folder() / _key(access)
    if not (lock := locks.claim(path)):
        tell("Waiting for another chat or ask that uses these credentials.")
    return lock or await locks.wait_to_claim(path)


def _principal(access: Access) -> str:
    auth = access.auth
    if isinstance(auth, UserAuth):
        return f"{auth.owner}.{auth.actor}"
    assert isinstance(auth, Creds)
    return Grants.read(auth.path).principal


def _lock_folder() -> Path:
    return folders.state_root() / "seats"
