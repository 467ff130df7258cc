"""A person's side of a conversation: what a typed line does, and what is still unanswered."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Protocol

import anyio

import mesh
from connector_codex.cli.chat.questions import EXIT_CODES, Question, address_of, mark_of
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.tables import roster_table
from connector_codex.errors import SetupError
from connector_codex.protocol import parse_command
from mesh import Address, Card, Channel, Client, Delivery, Direct, MeshError, Message
from mesh.tasks import Signal

HELP = """\
/to NAME, /to #CHANNEL, /to role:ROLE   choose where your lines go
/reply TEXT                             answer what a teammate has just written to you
/apply [SCOPE]                          put the work into your folder (in the chat of `up`)
/who                                    list the teammates
/quit                                   leave (or Ctrl-D)
Tab completes. Alt-Enter starts a new line. On a channel, @NAME asks that teammate."""

QUIT = ("/quit", "/exit")

Apply = Callable[[str], Awaitable[str]]
"""Puts a scope's work into the folder, and says what it did. Only the chat of `up` has one."""

_CHANGED = "The changes are in this conversation's own copy of the project. /diff shows them, "


class Screen(Protocol):
    async def show(self, delivery: Delivery, *, is_reply: bool) -> None: ...

    async def tell(self, text: str) -> None:
        """Say something of the chat's own."""


class Chat:
    def __init__(
        self, client: Client, screen: Screen, target: str, peer: str, apply: Apply | None = None
    ) -> None:
        self._apply = apply
        self.client = client
        self.target = target
        self.exit_code = ExitCode.DONE
        """That of the worst outcome so far."""
        self._screen = screen
        self._questions: list[Question] = []
        self._last_asked = [peer]
        """The agents whom a command on a channel is for."""
        self._address: Address | None = None
        self._seen: deque[tuple[str, str]] = deque(maxlen=1000)
        self._closed_one = Signal()
        self._to_answer: Delivery | None = None

    @property
    def open_here(self) -> list[Question]:
        """The questions that the next line would add to, or cancel."""
        return [q for q in self._questions if q.message.address == self._address]

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        async with self.client.present(), anyio.create_task_group() as tasks:
            tasks.start_soon(self._read, self.client.inbox())
            tasks.start_soon(self._read, self.client.posts(since=self.client.joined_at))
            yield
            tasks.cancel_scope.cancel()

    async def enter(self, line: str) -> bool:
        """Act on a typed line. False means that the person has left."""
        match line.split():
            case []:
                pass
            case [word] if word in QUIT:
                return False
            case ["/who"]:
                await self._screen.tell(roster_table(self.client.roster.peers()))
            case ["/apply", *words] if len(words) <= 1:
                await self._screen.tell(await self._apply_work(*words))
            case ["/to" | "/reply"]:
                await self._screen.tell(HELP)
            case ["/to", *words]:
                target = " ".join(words)
                self._address, self.target = address_of(self.client, target), target
            case ["/reply", *_]:
                await self._reply(line.split(maxsplit=1)[1])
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
        self._address = self._address or address_of(self.client, self.target)
        now = self.client.broker_time()
        if isinstance(self._address, Channel):
            message = self.client.compose(self._address, text, mentions=self._mentions(text))
            agents = self._agents_named(message)
            self._last_asked = [agent.name for agent in agents] or self._last_asked
            questions = [Question(message, Direct(agent.id), now) for agent in agents]
        else:
            message = self.client.compose(self._address, text)
            questions = [Question(message, self._address, now)]
        # Noted first, since a reply can overtake the broker's receipt.
        self._questions += questions
        try:
            await self.client.publish(message)
        except MeshError:
            self._forget(questions)
            raise

    async def _apply_work(self, scope: str | None = None) -> str:
        if self._apply is None:
            raise SetupError("That is for the peer's operator, who can run `cotal-codex apply`.")
        on_a_channel = self.target.startswith("#")
        here = f"channel:{self.target[1:]}" if on_a_channel else f"dm:{self.client.principal}"
        return await self._apply(scope or here)

    def _ways_home(self) -> str:
        if self._apply:
            return f"{_CHANGED}/apply puts them in your folder, and /commit on a branch."
        return f"{_CHANGED}and /commit puts them on a branch."

    async def _reply(self, text: str) -> None:
        """An ordinary line would go to our own conversation, and not to the one that asked."""
        if self._to_answer is None:
            raise SetupError("Nobody has written to you unasked. Just type your message.")
        asked = self._to_answer.message
        answer = self.client.compose(
            Direct(self._to_answer.sender), text, reply_to=asked.id, context_id=asked.context_id
        )
        await self.client.publish(answer)

    def _mentions(self, text: str) -> list[str]:
        # On a channel a peer heeds a command only if it is mentioned.
        if text.lstrip().startswith("/") and parse_command(text, "")[0]:
            return self._last_asked
        return list(mesh.mentions_in(text, (peer.card.name for peer in self.client.roster.peers())))

    def _agents_named(self, post: Message) -> list[Card]:
        return [
            peer.card
            for peer in self.client.roster.peers()
            if peer.card.kind == "agent"
            and peer.status != "offline"
            and peer.card.name.lower() in post.mentions
        ]

    async def _read(self, deliveries: AsyncIterator[Delivery]) -> None:
        async for delivery in deliveries:
            key = (delivery.sender, delivery.message.id)
            replied = [q for q in self._questions if q.is_replied_to_by(delivery)]
            if not delivery.message.id or key not in self._seen:
                self._seen.append(key)
                await self._screen.show(delivery, is_reply=bool(replied))
                if replied and (mark := mark_of(delivery.message)).changed and mark.outcome:
                    await self._screen.tell(self._ways_home())
                if not replied and _invites_a_reply(delivery):
                    self._to_answer = delivery
                    await self._screen.tell("Answer that with /reply TEXT.")
            # Before the questions close, since a piped chat ends with its last one.
            await delivery.ack()
            if replied and (outcome := mark_of(delivery.message).outcome):
                self.exit_code = max(self.exit_code, EXIT_CODES[outcome])
                self._forget(replied)

    def _forget(self, questions: list[Question]) -> None:
        self._questions = [q for q in self._questions if q not in questions]
        self._closed_one.fire()


def _invites_a_reply(delivery: Delivery) -> bool:
    is_dm = isinstance(delivery.address, Direct)
    return is_dm and bool(delivery.message.context_id) and not delivery.message.reply_to
