"""Sending one message to a teammate, and gathering the replies to it."""

import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import anyio
from anyio.streams.memory import MemoryObjectSendStream

import mesh
from connector_codex import commands
from connector_codex.client import uploads
from connector_codex.client.downloads import Download, Downloads
from connector_codex.client.identity import ClientIdentity, open_identity
from connector_codex.client.questions import (
    SentQuestion,
    address_of,
    agents_named,
    conversation_at,
    is_other_software,
    is_result,
    mark_of,
    peer_for,
    why_unheard,
)
from connector_codex.client.schema import OutputSchema
from connector_codex.client.uploads import LocalFile
from connector_codex.commands import split_command
from connector_codex.errors import SetupError
from connector_codex.protocol import Detail, Outcome, ReplyMark, RequestOptions, Step
from connector_codex.system.tasks import background
from connector_codex.text import one_line
from mesh import Access, Channel, Client, Delivery, Direct, Member, MeshError, Role

HAND_BACK_DELAY = 1
RESTART_WAIT = 60
"""Seconds to wait for a teammate who is not on the roster."""


@dataclass(frozen=True, kw_only=True)
class AskRequest:
    target: str
    """A teammate or `role:NAME`. On a channel, the agent to mention if the text names none."""
    text: str
    channel: Channel | None = None
    conversation: str | None = None
    attached: tuple[LocalFile, ...] = ()
    schema: OutputSchema | None = None
    settings: tuple[str, ...] = ()
    """Slash commands, such as `/model NAME`, that are sent before the text."""
    commit: str | None = None
    """The message with which to commit the work, if the turn succeeds."""
    opens_a_pull_request: bool = False

    @property
    def afterwards(self) -> list[str]:
        """The commands that follow a turn that succeeds, each if the one before it did."""
        commit = [f"/commit -- {self.commit}"] if self.commit else []
        return [*commit, "/pr"] if self.opens_a_pull_request else commit

    @property
    def command(self) -> type[commands.AnyCommand] | None:
        addressed = re.match(r"\s*@(\S*\w)", self.text) if self.channel else None
        return split_command(self.text, addressed[1] if addressed else self.target)[0]

    def check(self) -> None:
        if self.commit is not None and (self.command or not self.commit.strip()):
            raise SetupError("--commit takes a message, and follows a task, not a slash command.")
        if self.opens_a_pull_request and self.command:
            raise SetupError("--pr follows a task, not a slash command. Send /pr by itself.")
        if not (self.text.strip() or self.attached):
            raise SetupError("The message is empty. Give some text, or pipe it in.")
        if self.command and (self.attached or self.schema):
            raise SetupError(f"/{self.command.name} takes no attachment or schema. Leave that out.")
        uploads.check_limits(self.attached)

    def needs_a_known_peer(self, address: Direct | Role) -> bool:
        """Say whether a cotal-codex peer must be picked, to read options or several messages."""
        has_options = isinstance(address, Direct) and (self.conversation or self.schema)
        return bool(self.attached or self.settings or self.afterwards or has_options)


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
    out: Path | None = None
    """The folder in which to save the files that come with the replies, if any."""
    was_sent: bool = False
    sender: str | None = None
    mark: ReplyMark = field(default_factory=lambda: ReplyMark(type="progress"))
    """The mark of the latest reply."""
    parts: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)
    downloads: list[Download] = field(default_factory=list)
    follow_ups: list["AskResult"] = field(default_factory=list)
    """The replies to each `/commit` or `/pr` that has been sent after the turn."""
    follow_ups_wanted: int = 0

    @property
    def outcome(self) -> Outcome | None:
        return self.mark.outcome

    @property
    def latest(self) -> "AskResult":
        """The replies to whatever was sent last."""
        return self.follow_ups[-1] if self.follow_ups else self

    @property
    def branch(self) -> str | None:
        """The branch that has the work, if it was committed."""
        branches = (each.mark.branch for each in (*reversed(self.follow_ups), self))
        return next(filter(None, branches), None)

    @property
    def pull_request(self) -> str | None:
        return self.latest.mark.pull_request

    def fits(self, schema: OutputSchema | None) -> bool:
        try:
            return schema is None or bool(schema.checked("".join(self.parts)))
        except ValueError:
            return False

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
    if request.channel:
        member = replace(member, channels=(request.channel.name,))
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
            await connection.run_command(address, command, done := AskResult(progress))
            if done.outcome != "completed":
                answer.sender, answer.mark, answer.notices = done.sender, done.mark, done.notices
                return
        question = await connection.prepare(address, request, answer)
        answer.was_sent, answer.follow_ups_wanted = True, len(request.afterwards)
        is_refused = False
        try:
            await connection.client.publish(question.message)
        except MeshError:
            is_refused = True
            raise
        finally:  # Ctrl-C can come after the broker has the message, and before its receipt.
            if not (request.command or is_refused):
                identity.history.save_question(identity.conversation, question)
        await connection.collect(question, answer)
        for command in request.afterwards if answer.fits(request.schema) else ():
            if answer.latest.outcome == "completed":
                answer.follow_ups.append(AskResult(progress))
                await connection.run_command(address, command, answer.latest)


async def resume(access: Access, member: Member, question: SentQuestion, answer: AskResult) -> None:
    """Gather the replies to an earlier `ask`: from the history, or else as they come."""
    address = question.message.address
    channel = address if isinstance(address, Channel) else None
    if channel:
        member = replace(member, channels=(channel.name,))
    async with open_identity(
        access, member, "ask", tell=answer.progress.tell, conversation=question.conversation
    ) as identity:
        for delivery in identity.history.messages(channel or identity.conversation):
            if question.is_replied_to_by(delivery) and not answer.outcome:
                answer.add(delivery)
                if answer.out and answer.mark.files:
                    downloads = Downloads(identity.history, question.message.sender.id)
                    answer.downloads = await downloads.save(delivery, answer.out)
        if not answer.outcome:
            # An open mesh gives us a new inbox, which can start in the past.
            actor = question.message.sender.id.partition(".")[2]
            member = replace(identity.member, actor=actor, inbox_since=question.asked_at - 1)
            async with _connect(access, identity, member, channel, since=0) as connection:
                await connection.collect(question, answer)


@dataclass(frozen=True)
class _Connection:
    client: Client
    identity: ClientIdentity
    deliveries: AsyncIterator[Delivery]
    """Our DMs, and the posts on the channel if there is one."""
    downloads: Downloads
    channel: Channel | None
    is_shared: bool
    """Whether the inbox is other commands' too, as it is under credentials."""

    async def run_command(self, address: Direct | Role, command: str, answer: AskResult) -> None:
        options = RequestOptions(conversation=self._conversation)
        question = self._question(address, command, options)
        await self.client.publish(question.message)
        await self.collect(question, answer, as_notices=True)

    async def prepare(
        self, address: Direct | Role, request: AskRequest, answer: AskResult
    ) -> SentQuestion:
        """Send the attachments, and return the message that is to follow them."""
        options = RequestOptions(
            conversation=self._conversation,
            interest=answer.progress.detail,
            files="content" if answer.out else "names",
            output_schema=request.schema.source if request.schema else None,
            attachments=uploads.announced(request.attached),
        )
        question = self._question(address, request.text, options)
        if self.client.spare(question.message) < 0:
            raise SetupError("The message is over the broker's size limit", "Send it with --file.")
        await uploads.upload(self.client, address, options.attachments, request.attached)
        if self.channel and request.attached:
            # A post could overtake the DMs. A peer reads those in order, and answers /help at once.
            ours = RequestOptions(conversation=self.identity.conversation)
            receipt = self.client.compose(address, "/help", extra=ours.as_extra())
            await self.client.publish(receipt)
            await self.collect(SentQuestion(receipt, address, 0), None)
        self.identity.save_sent(question.message, question.asked_at)
        return question

    async def collect(
        self, question: SentQuestion, answer: AskResult | None, *, as_notices: bool = False
    ) -> None:
        """Read until the question has its outcome. With no `answer`, its replies are dropped."""
        while True:
            reply = await self._next_reply(question)
            if answer:
                self.identity.save(reply)
                answer.add(reply, as_notice=as_notices)
            await reply.ack()
            if mark_of(reply.message).outcome:
                break
        if answer and answer.out and answer.mark.files:
            async with background() as tasks:
                tasks.start_soon(self._read_on, question)  # A post can overtake its files.
                answer.downloads = await self.downloads.save(reply, answer.out)
            await self.downloads.confirm(self.client, reply, answer.downloads)

    async def _read_on(self, question: SentQuestion) -> None:
        while self.channel:
            await (await self._next_reply(question)).ack()

    async def _next_reply(self, question: SentQuestion) -> Delivery:
        """Return the next reply to the question, having settled whatever came before it."""
        while True:
            delivery = await anext(self.deliveries)
            is_reply = question.is_replied_to_by(delivery)
            is_piece = self.downloads.keep_piece(delivery, is_reply=is_reply)
            if is_reply and not is_piece:
                return delivery
            is_for_another = self.is_shared and mark_of(delivery.message).type != "progress"
            if is_for_another and isinstance(delivery.address, Direct):
                await delivery.nak(HAND_BACK_DELAY)
            else:
                await delivery.ack()

    @property
    def _conversation(self) -> str | None:
        return conversation_at(self.channel, self.identity.conversation)

    def _question(self, address: Direct | Role, text: str, options: RequestOptions) -> SentQuestion:
        mentions: list[str] = []
        if self.channel and isinstance(address, Direct):
            agent = self.client.roster.get(address.principal)
            mentions = [agent.card.name] if agent else []
        message = self.client.compose(
            self.channel or address,
            text,
            context_id=secrets.token_hex(16),
            mentions=mentions,
            extra=options.as_extra(),
        )
        return SentQuestion(message, address, self.client.broker_time())


@asynccontextmanager
async def _connect(
    access: Access,
    identity: ClientIdentity,
    member: Member,
    channel: Channel | None,
    *,
    since: int | None = None,
) -> AsyncIterator[_Connection]:
    """Connect, to read DMs and the channel's posts: the new ones, or those after `since`."""
    async with mesh.connect(access, member) as client, background() as tasks:
        # The inbox first: with none, the work would be done for nobody.
        deliveries: AsyncIterator[Delivery] = client.inbox()
        sink, both = anyio.create_memory_object_stream[Delivery]()
        with sink, both:
            if channel:
                posts = client.posts(client.joined_at if since is None else since)
                tasks.start_soon(_pass_on, deliveries, sink)
                tasks.start_soon(_pass_on, posts, sink)
                deliveries = both
            downloads = Downloads(identity.history, client.principal)
            yield _Connection(
                client, identity, deliveries, downloads, channel, is_shared=access.authenticated
            )


async def _pass_on(source: AsyncIterator[Delivery], sink: MemoryObjectSendStream[Delivery]) -> None:
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        async for delivery in source:
            await sink.send(delivery)


@asynccontextmanager
async def _reach(
    access: Access, identity: ClientIdentity, request: AskRequest, progress: Progress
) -> AsyncIterator[tuple[_Connection, Direct | Role]]:
    """Connect so that the answer cannot be mistaken for the answer to another command."""
    async with _connect(access, identity, identity.member, request.channel) as connection:
        address = await _find(connection.client, request, progress)
        if (
            access.authenticated
            or request.channel
            or not is_other_software(connection.client, address)
        ):
            yield connection, address
            return
    async with (
        identity.set_apart(access, progress.tell) as member,
        _connect(access, identity, member, None) as connection,
    ):
        yield connection, address


async def _find(client: Client, request: AskRequest, progress: Progress) -> Direct | Role:
    """Resolve the request's target, waiting for a teammate that may only be restarting."""
    if request.channel:
        known = [peer.card.name for peer in client.roster.peers()]
        named = agents_named(client, mesh.mentions_in(request.text, known))
        if len(named) > 1:
            raise SetupError(
                "`ask` waits for one agent's answer", "Mention only one, or use `chat`."
            )
        request = replace(request, target=named[0].id if named else request.target)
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
    if request.channel and isinstance(address, Direct):
        agent = client.roster.get(address.principal)
        if reason := agent and why_unheard(agent.card, request.channel):
            raise SetupError(reason)
    return peer_for(client, address) if request.needs_a_known_peer(address) else address


def _is_absent(client: Client, request: AskRequest) -> bool:
    target = request.target.removeprefix("@")
    cards = [peer.card for peer in client.roster.peers()]
    if (role := target.removeprefix("role:")) != target:
        return request.needs_a_known_peer(Role(role)) and all(card.role != role for card in cards)
    if mesh.is_principal(target):
        return request.needs_a_known_peer(Direct(target)) and not client.roster.get(target)
    return all(card.name.lower() != target.strip().lower() for card in cards)
