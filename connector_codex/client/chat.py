"""A person's side of a conversation: what a typed line does, and what is still unanswered."""

import os
import re
import shlex
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import anyio

import mesh
from connector_codex import folders
from connector_codex.client import uploads
from connector_codex.client.downloads import Downloads, not_fetched
from connector_codex.client.identity import ClientIdentity
from connector_codex.client.questions import (
    SentQuestion,
    address_of,
    agents_named,
    conversation_at,
    mark_of,
    peer_for,
    why_unheard,
)
from connector_codex.client.uploads import LocalFile
from connector_codex.commands import HOW_TO_SEND_AS_TEXT, Cancel, misspelling, split_command
from connector_codex.errors import SetupError
from connector_codex.protocol import (
    CONVERSATION,
    Attachment,
    Detail,
    Outcome,
    ReplyMark,
    RequestOptions,
)
from connector_codex.system.tasks import Signal
from connector_codex.text import one_line
from mesh import (
    Address,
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
/switch [NAME]   move to a conversation that /list shows; --new NAME starts one
/attach PATH     send an image or a file with your next line
/reply TEXT      answer what a teammate has just written to you
/apply [SCOPE]   put the work into your folder (in the chat of `up`)
/who             list the teammates
/quit            leave (or Ctrl-D)
Tab completes. Alt-Enter starts a new line. On a channel, @NAME asks someone."""

QUIT = ("/quit", "/exit")
OWN_COMMANDS = ("apply", "attach", "exit", "quit", "reply", "switch", "to", "who")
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

    async def show_earlier(self, messages: Sequence[Delivery]) -> None:
        """Show the end of a conversation that the chat has opened or moved to."""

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
        self._downloads = Downloads(identity.history, client.principal)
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
        self._own_requests: deque[str] = deque(maxlen=100)
        """The ids of commands that the chat has sent by itself, whose replies are not shown."""
        self._own_reply: Message | None = None
        self._closed_one = Signal()
        self._to_answer: Delivery | None = None

    @property
    def conversation(self) -> str | None:
        return self._identity.conversation

    @property
    def open_here(self) -> list[SentQuestion]:
        """The questions that the next line would add to, or cancel."""
        here = self._address, conversation_at(self._address, self.conversation)
        return [q for q in self._questions if (q.message.address, q.conversation) == here]

    def tail(self) -> list[Delivery]:
        """Return the last messages of the channel or conversation that lines now go to."""
        place = self.conversation if self._is_direct else Channel(self.target[1:])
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
            case ["/switch", *words]:
                await self._switch(words)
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
            agents = agents_named(self.client, mentions)
            self._last_asked = [agent.name for agent in agents] or self._last_asked
            asked = []
            for agent in agents:
                if reason := why_unheard(agent, to):
                    self.outcomes.add("refused")
                    await self._screen.tell(reason)
                else:
                    asked.append(Direct(agent.id))
        else:
            if attached:  # Its pieces, and so all that follows, must reach one holder of a role.
                to = self._address = peer_for(self.client, to)
            asked = [to]
        if attached:
            await self._upload(attachments, asked)
        options = RequestOptions(
            conversation=conversation_at(to, self.conversation),
            interest=self._screen.detail,
            attachments=attachments,
            files="content",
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
        if await self._run_quietly("/help", peer, peer) is None:
            raise SetupError("The attachment has not been received", "Send your line again.")

    async def _run_quietly(self, command: str, to: Address, peer: Direct) -> Message | None:
        """Send a command that a peer answers at once. Returns its reply, or None if none comes."""
        options = RequestOptions(conversation=conversation_at(to, self.conversation))
        mentions = self._last_asked if isinstance(to, Channel) else ()
        request = self.client.compose(to, command, mentions=mentions, extra=options.as_extra())
        self._own_requests.append(request.id)
        await self._publish(request, [peer])
        with anyio.move_on_after(RECEIPT_TIMEOUT):
            await self._closed_one.until(lambda: request.id in self._closed)
            return self._own_reply
        self._forget([q for q in self._questions if q.message is request])
        return None

    async def _switch(self, words: Sequence[str]) -> None:
        """Move to another conversation. The connection stays, and its inbox gets all our DMs."""
        is_new = [*words[:1]] == ["--new"]
        name = " ".join(words[1:] if is_new else words)
        if name in ("", "(unnamed)") and not is_new:
            name = ""
        elif not re.fullmatch(CONVERSATION, name):
            remedy = "Usage: /switch [--new] NAME, with up to 64 letters, digits and . _ -"
            raise SetupError("That is not a conversation's name", remedy)
        elif not is_new:
            await self._check_exists(name)
        self._identity = replace(self._identity, conversation=name or None)
        self._seen += map(_key_of, self._identity.history.messages(self.conversation))
        await self._screen.show_earlier(self.tail() if self._is_direct else [])
        await self._screen.tell(
            f"This is {f'the conversation {name}' if name else 'the unnamed conversation'}."
        )

    async def _check_exists(self, name: str) -> None:
        """Ask the peer, since the conversation may have been started on another machine."""
        to = self._address or address_of(self.client, self.target)
        if isinstance(to, Channel):
            agents = agents_named(self.client, self._last_asked)
            if not agents or why_unheard(agents[0], to):
                raise SetupError("No peer here can say whether that exists", "Use /switch --new.")
            peer = peer_for(self.client, Direct(agents[0].id))
        else:
            to = peer = peer_for(self.client, to)
        if (reply := await self._run_quietly(f"/list {name}", to, peer)) is None:
            raise SetupError("The peer has not said whether that exists", "Try again.")
        if mark_of(reply).outcome != "completed":
            raise SetupError(one_line(f"{reply.text} To start it, type /switch --new {name}"))

    @property
    def _is_direct(self) -> bool:
        return not self.target.startswith("#")

    async def _apply_work(self, scope: str) -> str:
        if self._apply is None:
            raise SetupError("That is for the peer's operator, who can run `cotal-codex apply`.")
        place, name = f"dm:{self.client.principal}", self.conversation
        if not self._is_direct:
            channel = Channel(self.target[1:])
            place, name = f"channel:{channel.name}", conversation_at(channel, name)
        return await self._apply(scope or "#".join(filter(None, [place, name])))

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

    async def _read(self, deliveries: AsyncIterator[Delivery]) -> None:
        async for delivery in deliveries:
            replied = [q for q in self._questions if q.is_replied_to_by(delivery)]
            is_news = not delivery.message.id or _key_of(delivery) not in self._seen
            if any(q.message.id in self._own_requests for q in replied):
                self._seen.append(_key_of(delivery))
                self._own_reply = delivery.message
            elif is_news and not self._downloads.keep_piece(delivery, is_reply=bool(replied)):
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
        if is_elsewhere and isinstance(delivery.address, Direct) and self._has_left(mark):
            if mark.type == "progress":
                return
            await self._screen.tell(f"From the conversation {mark.conversation or '(unnamed)'}:")
        await self._screen.show(delivery, is_reply=is_reply)
        self._identity.save(delivery)
        if mark.files:
            await self._save_files(delivery, is_reply=is_reply)
        if is_reply and mark.changed and mark.outcome:
            await self._screen.tell(self._how_to_take_changes())
        if not is_reply and _invites_a_reply(delivery):
            self._to_answer = delivery
            await self._screen.tell("Answer that with /reply TEXT.")

    def _has_left(self, mark: ReplyMark) -> bool:
        """Say whether a reply is to a DM that was sent before a `/switch`."""
        asked = (q.message for q in self._questions if q.message.id in mark.covers)
        return not any(isinstance(each.address, Channel) for each in asked)

    async def _save_files(self, reply: Delivery, *, is_reply: bool) -> None:
        if not (is_reply or self._downloads.is_for_us(reply)):
            await self._screen.tell(not_fetched(mark_of(reply.message)))
            return
        downloads = await self._downloads.save(reply, folders.downloads())
        await self._downloads.confirm(self.client, reply, downloads)
        if any(each.problem for each in downloads):
            self.outcomes.add("failed")
        await self._screen.tell("\n".join(map(str, downloads)))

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
