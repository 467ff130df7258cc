"""A person's side of a conversation: what a typed line does, and what is still unanswered."""

import os
import shlex
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

import anyio

import mesh
from connector_codex.client import uploads
from connector_codex.client.identity import ClientIdentity
from connector_codex.client.questions import SentQuestion, address_of, mark_of, peer_for
from connector_codex.client.uploads import LocalFile
from connector_codex.commands import HOW_TO_SEND_AS_TEXT, Cancel, misspelling, split_command
from connector_codex.errors import SetupError
from connector_codex.protocol import (
    Attachment,
    Detail,
    Outcome,
    RequestOptions,
)
from connector_codex.system.tasks import Signal
from mesh import (
    Address,
    Card,
    Channel,
    Client,
    Delivery,
    Direct,
    MeshError,
    Message,
    Presence,
    Role,
)

HELP = """\
/to WHOM         choose where lines go: a NAME, #CHANNEL or role:ROLE
/attach PATH     send an image or a file with your next line
/reply TEXT      answer what a teammate has just written to you
/apply [SCOPE]   put the work into your folder (in the chat of `up`)
/who             list the teammates
/quit            leave (or Ctrl-D)
Tab completes. Alt-Enter starts a new line. On a channel, @NAME asks someone."""

QUIT = ("/quit", "/exit")
OWN_COMMANDS = ("apply", "attach", "exit", "quit", "reply", "to", "who")
TAIL = 6
"""The number of earlier messages that a chat shows when it opens."""
RECEIPT_TIMEOUT = 60
FRESH = 10
"""Seconds for which a note is worth showing, if it is about no question of this run."""

Apply = Callable[[str], Awaitable[str]]
"""A function that applies a scope's work, and says what it did. Only the chat of `up` has one."""

_CHANGED = "The changes are in this conversation's own copy of the project.\n/diff shows them, "


class Screen(Protocol):
    """The user interface of a chat."""

    detail: Detail | None

    async def show(self, delivery: Delivery, *, is_reply: bool) -> None: ...

    async def show_roster(self, peers: Sequence[Presence]) -> None: ...

    async def tell(self, text: str) -> None:
        """Show a remark that comes from the chat itself, and not from a teammate."""


class Chat:
    def __init__(
        self,
        client: Client,
        identity: ClientIdentity,
        screen: Screen,
        target: str,
        peer: str,
        apply: Apply | None = None,
    ) -> None:
        self._apply = apply
        self.client = client
        self.target = target
        self.outcomes: set[Outcome] = set()
        """The outcomes that the lines of this chat have had so far."""
        self.attached: list[LocalFile] = []
        """The files that go with the next message."""
        self._identity = identity
        self._screen = screen
        self._questions: list[SentQuestion] = []
        self._last_asked = [peer]
        """The agents whom a command on a channel is for."""
        self._address: Address | None = None
        self._seen: deque[tuple[str, str]] = deque(maxlen=1000)
        for place in (*map(Channel, client.channels), identity.conversation):
            self._seen += map(_key_of, identity.history.messages(place))
        self._watched: deque[str] = deque(maxlen=100)
        """The ids of messages whose work we have seen step by step."""
        self._closed: deque[str] = deque(maxlen=100)
        self._receipt_requests: deque[str] = deque(maxlen=100)
        self._closed_one = Signal()
        self._to_answer: Delivery | None = None

    @property
    def open_here(self) -> list[SentQuestion]:
        """The questions that the next line would add to, or cancel."""
        return [q for q in self._questions if q.message.address == self._address]

    def tail(self) -> list[Delivery]:
        """Return the last messages of the channel or conversation that lines now go to."""
        place = (
            Channel(self.target[1:]) if self.target.startswith("#") else self._identity.conversation
        )
        return [*self._identity.history.messages(place)][-TAIL:]

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        client, history, conversation = (
            self.client,
            self._identity.history,
            self._identity.conversation,
        )
        read_to = history.channel_mark(conversation)
        since = read_to[0] if read_to and client.still_counts(*read_to) else client.joined_at
        async with client.present(), anyio.create_task_group() as tasks:
            tasks.start_soon(self._read, client.inbox())
            tasks.start_soon(self._read, client.posts(since=since))
            try:
                yield
            finally:
                with anyio.move_on_after(1, shield=True), suppress(MeshError):
                    if client.channels:
                        mark = await client.channel_mark()
                        history.save_channel_mark(conversation, mark, client.last_post_at)
            tasks.cancel_scope.cancel()

    async def enter(self, line: str) -> bool:
        """Act on a typed line. False means that the person has left."""
        if not line.strip():
            return True
        first, *rest = line.split()
        match [first.lower(), *rest]:
            case [word] if word in QUIT:
                return False
            case ["/who"]:
                await self._screen.show_roster(self.client.roster.peers())
            case [word, *_] if word in ("/who", *QUIT):
                self.outcomes.add("refused")
                await self._screen.tell(f"{word} takes no argument. {HOW_TO_SEND_AS_TEXT}")
            case ["/apply", *words]:
                await self._screen.tell(await self._apply_work(" ".join(words)))
            case ["/to" | "/reply" | "/attach"]:
                await self._screen.tell(HELP)
            case ["/to", *words]:
                target = " ".join(words)
                self._address, self.target = address_of(self.client, target), target
            case ["/reply", *_]:
                await self._reply(line.split(maxsplit=1)[1])
            case ["/attach", *_]:
                await self._attach(line.split(maxsplit=1)[1].strip())
            case [word] if hint := misspelling(word, "", OWN_COMMANDS):
                self.outcomes.add("refused")
                await self._screen.tell(hint)
            case ["/help"]:
                await self._screen.tell(HELP)
                await self._send(line)
            case _:
                await self._send(line)
        return True

    async def answered(self) -> None:
        """Wait until every question has had its outcome."""
        await self._closed_one.until(lambda: not self._questions)

    async def _send(self, text: str) -> None:
        # A name is looked up once, so that a newcomer who takes it does not take the conversation.
        to = self._address = self._address or address_of(self.client, self.target)
        mentions = self._mentions(text) if isinstance(to, Channel) else []
        attached = [] if split_command(text, self._last_asked[0])[0] else self.attached
        attachments = uploads.announced(attached)
        asked: list[Direct | Role]
        if isinstance(to, Channel):
            agents = self._agents_named(mentions)
            self._last_asked = [agent.name for agent in agents] or self._last_asked
            asked = [Direct(agent.id) for agent in agents]
        else:
            if attached:  # Its pieces, and so all that follows, must reach one holder of a role.
                to = self._address = peer_for(self.client, to)
            asked = [to]
        if attached:
            await self._upload(attachments, asked)
        options = RequestOptions(
            conversation=self._identity.conversation,
            interest=self._screen.detail,
            attachments=attachments,
        )
        message = self.client.compose(to, text, mentions=mentions, extra=options.as_extra())
        self._identity.save_sent(message, self.client.broker_time())
        await self._publish(message, asked)
        attached.clear()
        if text.startswith("@") and mentions and self._is_unknown(mentions[0]):
            await self._screen.tell(f"Nobody named {mentions[0]} is here now. /who lists who is.")

    def _is_unknown(self, name: str) -> bool:
        return all(peer.card.name.lower() != name.lower() for peer in self.client.roster.peers())

    async def _publish(self, message: Message, asked: Sequence[Direct | Role]) -> None:
        questions = [SentQuestion(message, each, self.client.broker_time()) for each in asked]
        # Noted first, since a reply can overtake the broker's receipt.
        self._questions += questions
        try:
            await self.client.publish(message)
        except MeshError:
            self._forget(questions)
            raise

    async def _attach(self, typed: str) -> None:
        file = await anyio.to_thread.run_sync(
            LocalFile.read, _path_in(typed), abandon_on_cancel=True
        )
        uploads.check_limits([*self.attached, file])
        self.attached.append(file)
        await self._screen.tell(f"The {file.kind} {file.name} goes with your next line.")

    async def _upload(
        self, attachments: Sequence[Attachment], asked: Sequence[Direct | Role]
    ) -> None:
        if not asked:
            raise SetupError("An attachment is for an agent", "Mention one, as in @NAME.")
        for peer in [peer_for(self.client, each) for each in asked]:
            await uploads.upload(self.client, peer, attachments, self.attached)
            if isinstance(self._address, Channel):
                await self._until_read_by(peer)

    async def _until_read_by(self, peer: Direct) -> None:
        """Wait until the peer has read our DMs, which a channel post could otherwise overtake.

        A peer reads DMs in order and answers /help at once, so that answer is a receipt.
        """
        options = RequestOptions(conversation=self._identity.conversation)
        receipt_request = self.client.compose(peer, "/help", extra=options.as_extra())
        self._receipt_requests.append(receipt_request.id)
        await self._publish(receipt_request, [peer])
        with anyio.move_on_after(RECEIPT_TIMEOUT):
            await self._closed_one.until(lambda: receipt_request.id in self._closed)
            return
        self._forget([q for q in self._questions if q.message is receipt_request])
        raise SetupError("The attachment has not been received", "Send your line again.")

    async def _apply_work(self, scope: str) -> str:
        if self._apply is None:
            raise SetupError("That is for the peer's operator, who can run `cotal-codex apply`.")
        on_a_channel = self.target.startswith("#")
        ours = "#".join(filter(None, [self.client.principal, self._identity.conversation]))
        here = f"channel:{self.target[1:]}" if on_a_channel else f"dm:{ours}"
        return await self._apply(scope or here)

    def _how_to_take_changes(self) -> str:
        if self._apply:
            return f"{_CHANGED}/apply puts them in your folder, and /commit on a branch."
        return f"{_CHANGED}and /commit puts them on a branch."

    async def _reply(self, text: str) -> None:
        """Answer a teammate's question in the conversation that asked it, and not in ours."""
        if self._to_answer is None:
            raise SetupError("Nobody has written to you unasked. Just type your message.")
        asked = self._to_answer.message
        answer = self.client.compose(
            Direct(self._to_answer.sender), text, reply_to=asked.id, context_id=asked.context_id
        )
        await self.client.publish(answer)

    def _mentions(self, text: str) -> list[str]:
        # On a channel a peer heeds a command only if it is mentioned.
        if text.lstrip().startswith("/") and split_command(text, "")[0]:
            return self._last_asked
        return list(mesh.mentions_in(text, (peer.card.name for peer in self.client.roster.peers())))

    def _agents_named(self, mentions: list[str]) -> list[Card]:
        return [
            peer.card
            for peer in self.client.roster.peers()
            if peer.card.kind == "agent"
            and peer.status != "offline"
            and peer.card.name.lower() in map(str.lower, mentions)
        ]

    async def _read(self, deliveries: AsyncIterator[Delivery]) -> None:
        async for delivery in deliveries:
            replied = [q for q in self._questions if q.is_replied_to_by(delivery)]
            is_news = not delivery.message.id or _key_of(delivery) not in self._seen
            if is_news and not any(q.message.id in self._receipt_requests for q in replied):
                self._seen.append(_key_of(delivery))
                await self._show_and_save(delivery, is_reply=bool(replied))
            # Before the questions close, since a piped chat ends with its last one.
            await delivery.ack()
            if replied and (outcome := mark_of(delivery.message).outcome):
                is_cancel = all(self._is_cancel(each.message) for each in replied)
                self.outcomes.add("completed" if is_cancel and outcome == "cancelled" else outcome)
                self._forget(replied)

    def _is_cancel(self, sent: Message) -> bool:
        return split_command(sent.text, self._last_asked[0])[0] is Cancel

    async def _show_and_save(self, delivery: Delivery, *, is_reply: bool) -> None:
        mark = mark_of(delivery.message)
        is_elsewhere = mark.covers and mark.conversation != self._identity.conversation
        if is_elsewhere and isinstance(delivery.address, Direct) and not is_reply:
            if self._identity.history.knows(mark.conversation):  # Anyone can make a name up.
                self._identity.save(delivery)  # Under credentials, no other inbox has it.
            return
        if mark.type == "progress" and not self._is_worth_showing(delivery, is_reply=is_reply):
            return
        await self._screen.show(delivery, is_reply=is_reply)
        self._identity.save(delivery)
        if is_reply and mark.changed and mark.outcome:
            await self._screen.tell(self._how_to_take_changes())
        if not is_reply and _invites_a_reply(delivery):
            self._to_answer = delivery
            await self._screen.tell("Answer that with /reply TEXT.")

    def _is_worth_showing(self, note: Delivery, *, is_reply: bool) -> bool:
        mark = mark_of(note.message)
        covers = {*mark.covers}
        is_fresh = note.source == "live" or note.sent_at > self.client.broker_time() - FRESH
        if not mark.steps:  # A channel's notes only repeat the steps.
            is_repeated = isinstance(note.address, Channel) and covers & {*self._watched}
            return (is_reply or is_fresh) and not is_repeated
        self._watched += covers - {*self._watched}
        # Steps bear no name. So of work from an earlier run, we show only the addressee's.
        sender = self.client.roster.get(note.sender)
        is_addressee = sender is not None and sender.card.name == self.target
        goes_on = is_fresh and is_addressee and covers.isdisjoint(self._closed)
        return self._screen.detail == "live" and (is_reply or goes_on)

    def _forget(self, questions: list[SentQuestion]) -> None:
        self._questions = [q for q in self._questions if q not in questions]
        self._closed += (question.message.id for question in questions)
        self._closed_one.fire()


def _key_of(delivery: Delivery) -> tuple[str, str]:
    return delivery.sender, delivery.message.id


def _path_in(typed: str) -> Path:
    """Read a typed path, which a terminal quotes or escapes if a file was dropped on it."""
    with suppress(ValueError):
        if not os.path.lexists(typed) and len(words := shlex.split(typed)) == 1:
            [typed] = words
    return Path(os.path.expanduser(typed.replace("\0", "")))  # noqa: PTH111 - This never raises.


def _invites_a_reply(delivery: Delivery) -> bool:
    is_dm = isinstance(delivery.address, Direct)
    return is_dm and bool(delivery.message.context_id) and not delivery.message.reply_to
