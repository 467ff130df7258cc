"""Sending one message to a teammate, and gathering the replies to it."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

import anyio

import mesh
from connector_codex import commands
from connector_codex.client import uploads
from connector_codex.client.identity import ClientIdentity, open_identity
from connector_codex.client.questions import (
    SentQuestion,
    address_of,
    is_other_software,
    is_result,
    mark_of,
    peer_for,
)
from connector_codex.client.schema import OutputSchema
from connector_codex.client.uploads import LocalFile
from connector_codex.commands import split_command
from connector_codex.errors import SetupError
from connector_codex.protocol import Detail, Outcome, ReplyMark, RequestOptions, Step
from connector_codex.text import one_line
from mesh import Access, Channel, Client, Delivery, Direct, Member, Role

HAND_BACK_DELAY = 1
RESTART_WAIT = 60
"""Seconds to wait for a teammate who is not on the roster."""


@dataclass(frozen=True, kw_only=True)
class AskRequest:
    target: str
    text: str
    conversation: str | None = None
    attached: tuple[LocalFile, ...] = ()
    schema: OutputSchema | None = None
    settings: tuple[str, ...] = ()
    """Slash commands, such as `/model NAME`, that are sent before the text."""

    @property
    def command(self) -> type[commands.AnyCommand] | None:
        return split_command(self.text, self.target)[0]

    def check(self) -> None:
        if self.target.startswith("#"):
            raise SetupError("`ask` takes a teammate or role:NAME. For a channel, use `chat`.")
        if not (self.text.strip() or self.attached):
            raise SetupError("The message is empty. Give some text, or pipe it in.")
        if self.command and (self.attached or self.schema):
            raise SetupError(f"/{self.command.name} takes no attachment or schema. Leave that out.")
        uploads.check_limits(self.attached)

    def needs_a_known_peer(self, address: Direct | Role) -> bool:
        """Say whether a cotal-codex peer must be picked, to read options or several messages."""
        has_options = isinstance(address, Direct) and (self.conversation or self.schema)
        return bool(self.attached or self.settings or has_options)


class Progress(Protocol):
    """The user interface of `ask`, which shows what happens before the outcome."""

    @property
    def detail(self) -> Detail | None: ...

    def show_steps(self, steps: Sequence[Step]) -> None: ...

    def tell(self, text: str) -> None: ...


@dataclass
class AskResult:
    """The replies to one request. It fills as they come, so a timeout loses none of them."""

    progress: Progress
    was_sent: bool = False
    sender: str | None = None
    mark: ReplyMark = field(default_factory=lambda: ReplyMark(type="progress"))
    """The mark of the latest reply."""
    parts: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)

    @property
    def outcome(self) -> Outcome | None:
        return self.mark.outcome

    def add(self, delivery: Delivery, *, as_notice: bool = False) -> None:
        message, mark = delivery.message, mark_of(delivery.message)
        if message.id in self.seen:
            return
        self.seen.add(message.id)
        self.sender, self.mark = delivery.sender, mark
        if mark.steps:
            self.progress.show_steps(mark.steps)
        elif is_result(mark) and not as_notice:
            self.parts.append(message.text)
        else:
            self.notices.append(message.text)
            self.progress.tell(message.text)


async def ask(access: Access, member: Member, request: AskRequest, answer: AskResult) -> None:
    """Send a request, and gather its replies in `answer` until one has an outcome.

    If the peer turns down one of the request's settings, that is the answer, and nothing is sent.
    """
    request.check()
    progress = answer.progress
    async with (
        open_identity(
            access,
            member,
            "ask",
            tell=progress.tell,
            conversation=request.conversation,
            to_cancel=request.command is commands.Cancel,
        ) as identity,
        _reach(access, identity, request, progress) as (connection, address),
    ):
        for command in request.settings:
            done = await connection.run_command(address, command, progress)
            if done.outcome != "completed":
                answer.sender, answer.mark, answer.notices = done.sender, done.mark, done.notices
                return
        question = await connection.prepare(address, request, progress.detail)
        answer.was_sent = True
        await connection.client.publish(question.message)
        if not request.command:
            identity.history.save_question(identity.conversation, question)
        await connection.collect(question, answer)


async def resume(access: Access, member: Member, question: SentQuestion, answer: AskResult) -> None:
    """Gather the replies to an earlier `ask`: from the history, or else as they come."""
    conversation = (RequestOptions.of(question.message) or RequestOptions()).conversation
    async with open_identity(
        access, member, "ask", tell=answer.progress.tell, conversation=conversation
    ) as identity:
        for delivery in identity.history.messages(identity.conversation):
            if question.is_replied_to_by(delivery) and not answer.outcome:
                answer.add(delivery)
        if not answer.outcome:
            # An open mesh gives us a new inbox, which can start in the past.
            actor = question.message.sender.id.partition(".")[2]
            member = replace(identity.member, actor=actor, inbox_since=question.asked_at - 1)
            async with _connect(access, identity, member) as connection:
                await connection.collect(question, answer)


@dataclass(frozen=True)
class _Connection:
    client: Client
    identity: ClientIdentity
    inbox: AsyncIterator[Delivery]
    is_shared: bool
    """Whether the inbox is other commands' too, as it is under credentials."""

    async def run_command(
        self, address: Direct | Role, command: str, progress: Progress
    ) -> AskResult:
        options = RequestOptions(conversation=self.identity.conversation)
        question, answer = self._question(address, command, options), AskResult(progress)
        await self.client.publish(question.message)
        await self.collect(question, answer, as_notices=True)
        return answer

    async def prepare(
        self, address: Direct | Role, request: AskRequest, detail: Detail | None
    ) -> SentQuestion:
        """Send the attachments, and return the message that is to follow them."""
        options = RequestOptions(
            conversation=self.identity.conversation,
            interest=detail,
            output_schema=request.schema.source if request.schema else None,
            attachments=uploads.announced(request.attached),
        )
        question = self._question(address, request.text, options)
        if self.client.spare(question.message) < 0:
            raise SetupError("The message is over the broker's size limit", "Send it with --file.")
        await uploads.upload(self.client, address, options.attachments, request.attached)
        self.identity.save_sent(question.message, question.asked_at)
        return question

    async def collect(
        self, question: SentQuestion, answer: AskResult, *, as_notices: bool = False
    ) -> None:
        async for delivery in self.inbox:
            if question.is_replied_to_by(delivery):
                self.identity.save(delivery)
                answer.add(delivery, as_notice=as_notices)
            elif self.is_shared and mark_of(delivery.message).type != "progress":
                await delivery.nak(HAND_BACK_DELAY)
                continue
            await delivery.ack()
            if answer.outcome:
                return

    def _question(self, address: Direct | Role, text: str, options: RequestOptions) -> SentQuestion:
        context = secrets.token_hex(16)
        message = self.client.compose(address, text, context_id=context, extra=options.as_extra())
        return SentQuestion(message, address, self.client.broker_time())


@asynccontextmanager
async def _connect(
    access: Access, identity: ClientIdentity, member: Member
) -> AsyncIterator[_Connection]:
    async with mesh.connect(access, member) as client:
        # The inbox first: with none, the work would be done for nobody.
        yield _Connection(client, identity, client.inbox(), is_shared=access.authenticated)


@asynccontextmanager
async def _reach(
    access: Access, identity: ClientIdentity, request: AskRequest, progress: Progress
) -> AsyncIterator[tuple[_Connection, Direct | Role]]:
    """Connect so that the answer cannot be mistaken for the answer to another command."""
    async with _connect(access, identity, identity.member) as connection:
        address = await _find(connection.client, request, progress)
        if access.authenticated or not is_other_software(connection.client, address):
            yield connection, address
            return
    async with _connect(access, identity, identity.separate_member) as connection:
        yield connection, address


async def _find(client: Client, request: AskRequest, progress: Progress) -> Direct | Role:
    """Resolve the request's target, waiting for a teammate that may only be restarting."""
    patience = min(RESTART_WAIT, anyio.current_effective_deadline() - anyio.current_time() - 0.1)
    if _is_absent(client, request):
        names = ", ".join(peer.card.name for peer in client.roster.peers()) or "nobody"
        waiting = f"Waiting for {request.target} to join, for up to {patience:.0f} s."
        progress.tell(one_line(f"{waiting} Here now: {names}."))
        with anyio.move_on_after(patience):
            while _is_absent(client, request):
                await client.roster.changed()
    address = address_of(client, request.target)
    assert not isinstance(address, Channel)
    return peer_for(client, address) if request.needs_a_known_peer(address) else address


def _is_absent(client: Client, request: AskRequest) -> bool:
    target = request.target.removeprefix("@")
    cards = [peer.card for peer in client.roster.peers()]
    if (role := target.removeprefix("role:")) != target:
        return request.needs_a_known_peer(Role(role)) and all(card.role != role for card in cards)
    if mesh.is_principal(target):
        return request.needs_a_known_peer(Direct(target)) and not client.roster.get(target)
    return all(card.name.lower() != target.strip().lower() for card in cards)
