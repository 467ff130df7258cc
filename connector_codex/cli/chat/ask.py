"""`ask`: one message, and its answer on stdout."""

import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Self

import anyio

import mesh
from connector_codex.cli.chat import enclosures
from connector_codex.cli.chat.enclosures import Enclosure
from connector_codex.cli.chat.inputs import OutputSchema, piped_in
from connector_codex.cli.chat.person import Seat, Venue, memory_of, seated
from connector_codex.cli.chat.questions import (
    Question,
    address_of,
    is_another_make,
    mark_of,
    peer_for,
)
from connector_codex.cli.chat.reply import Reply
from connector_codex.cli.exits import ExitCode, complain
from connector_codex.cli.text import one_line
from connector_codex.errors import SetupError
from connector_codex.protocol import Command, Wishes, parse_command
from mesh import Access, Channel, Client, Delivery, Direct, Member, Role

HAND_BACK_DELAY = 1
RESTART = 60
"""Seconds to wait for a teammate who is not on the roster."""

_GOES_ON = "The work may go on. `ask --last` waits for its answer, and `ask /cancel` stops it."


@dataclass(frozen=True, kw_only=True)
class Errand:
    target: str
    text: str
    conversation: str | None = None
    enclosed: tuple[Enclosure, ...] = ()
    schema: OutputSchema | None = None
    settings: tuple[str, ...] = ()
    """Commands for the conversation, which go first."""

    @property
    def command(self) -> Command | None:
        return parse_command(self.text, self.target)[0]

    async def with_stdin(self) -> Self:
        piped = "" if self.command else await piped_in()
        if isinstance(piped, Enclosure):
            return replace(self, enclosed=(*self.enclosed, piped))
        return replace(self, text="\n\n".join(part for part in (self.text, piped) if part.strip()))

    def check(self) -> None:
        if self.target.startswith("#"):
            raise SetupError("`ask` takes a teammate or role:NAME. For a channel, use `chat`.")
        if not (self.text.strip() or self.enclosed):
            raise SetupError("The message is empty. Give some text, or pipe it in.")
        if self.command and (self.enclosed or self.schema):
            raise SetupError(f"/{self.command} takes no attachment or schema. Leave that out.")
        enclosures.check_limits(self.enclosed)

    def needs_a_known_peer(self, address: Direct | Role) -> bool:
        """Several messages must all reach one holder of a role. A single one can be left to any."""
        has_wishes = isinstance(address, Direct) and (self.conversation or self.schema)
        return bool(self.enclosed or self.settings or has_wishes)


async def ask(
    venue: Venue, name: str, errand: Errand, *, timeout: float, as_json: bool
) -> ExitCode:
    reply, aftermath = Reply(errand.schema, as_json=as_json), "Nothing was sent."
    with anyio.move_on_after(timeout):
        errand = await errand.with_stdin()
        errand.check()
        is_cancel = errand.command is Command.CANCEL
        seating = seated(
            venue.access, "ask", name, conversation=errand.conversation, to_cancel=is_cancel
        )
        async with seating as seat, _reach(venue.access, seat, errand) as (line, address):
            for command in errand.settings:
                if (done := await line.obtain(address, command)).outcome != "completed":
                    return replace(done, as_json=as_json).print()
            question = await line.prepare(address, errand, reply)
            aftermath = _GOES_ON
            await line.client.publish(question.message)
            if not errand.command:
                seat.memory.keep_question(seat.conversation, question)
            await line.collect(question, reply)
    return _conclude(reply, f"No outcome after {timeout:g} s. {aftermath}")


async def last(
    venue: Venue, name: str, conversation: str | None, *, timeout: float, as_json: bool
) -> ExitCode:
    """The answer to the latest `ask`: as it is remembered, or else when it comes."""
    question = memory_of(venue.access).last_question(conversation)
    if question is None:
        raise SetupError("No `ask` is remembered here", "Give the flags that it was asked with.")
    wishes = Wishes.of(question.message) or Wishes()
    schema = OutputSchema(wishes.output_schema) if wishes.output_schema else None
    reply = Reply(schema, as_json=as_json)
    with anyio.move_on_after(timeout):
        async with seated(venue.access, "ask", name, conversation=wishes.conversation) as seat:
            for delivery in filter(
                question.is_replied_to_by, seat.memory.recall(seat.conversation)
            ):
                if not reply.outcome:
                    reply.add(delivery)
            if not reply.outcome:
                # An open mesh gives us a new inbox, which can start in the past.
                actor = question.message.sender.id.partition(".")[2]
                member = replace(seat.member, actor=actor, inbox_since=question.asked_at - 1)
                async with _dial(venue.access, seat, member) as line:
                    await line.collect(question, reply)
    return _conclude(reply, f"No outcome after {timeout:g} s. {_GOES_ON}")


@dataclass(frozen=True)
class _Line:
    client: Client
    seat: Seat
    inbox: AsyncIterator[Delivery]
    is_shared: bool
    """Whether the inbox is other commands' too, as it is under credentials."""

    async def obtain(self, address: Direct | Role, command: str) -> Reply:
        question = self._question(address, command, Wishes(conversation=self.seat.conversation))
        await self.client.publish(question.message)
        await self.collect(question, reply := Reply(is_an_aside=True))
        return reply

    async def prepare(self, address: Direct | Role, errand: Errand, reply: Reply) -> Question:
        """Send the attachments, and return the message that is to follow them."""
        wishes = Wishes(
            conversation=self.seat.conversation,
            interest=reply.interest,
            output_schema=errand.schema.source if errand.schema else None,
            attachments=enclosures.announced(errand.enclosed),
        )
        question = self._question(address, errand.text, wishes)
        if self.client.spare(question.message) < 0:
            raise SetupError("The message is over the broker's size limit", "Send it with --file.")
        await enclosures.upload(self.client, address, wishes.attachments, errand.enclosed)
        self.seat.keep_sent(question.message, question.asked_at)
        return question

    async def collect(self, question: Question, reply: Reply) -> None:
        async for delivery in self.inbox:
            if question.is_replied_to_by(delivery):
                self.seat.keep(delivery)
                reply.add(delivery)
            elif self.is_shared and mark_of(delivery.message).type != "progress":
                await delivery.nak(HAND_BACK_DELAY)
                continue
            await delivery.ack()
            if reply.outcome:
                return

    def _question(self, address: Direct | Role, text: str, wishes: Wishes) -> Question:
        context = secrets.token_hex(16)
        message = self.client.compose(address, text, context_id=context, extra=wishes.as_extra())
        return Question(message, address, self.client.broker_time())


@asynccontextmanager
async def _dial(access: Access, seat: Seat, member: Member) -> AsyncIterator[_Line]:
    async with mesh.connect(access, member) as client:
        # The inbox first: with none, the work would be done for nobody.
        yield _Line(client, seat, client.inbox(), is_shared=access.authenticated)


@asynccontextmanager
async def _reach(
    access: Access, seat: Seat, errand: Errand
) -> AsyncIterator[tuple[_Line, Direct | Role]]:
    """On a line where the answer cannot be taken for that to another command."""
    async with _dial(access, seat, seat.member) as line:
        address = await _find(line.client, errand)
        if access.authenticated or not is_another_make(line.client, address):
            yield line, address
            return
    async with _dial(access, seat, seat.apart) as line:
        yield line, address


async def _find(client: Client, errand: Errand) -> Direct | Role:
    """Whom to write to. A peer that is restarting is off the roster for a while."""
    patience = min(RESTART, anyio.current_effective_deadline() - anyio.current_time() - 0.1)
    if _is_absent(client, errand):
        names = ", ".join(peer.card.name for peer in client.roster.peers()) or "nobody"
        waiting = f"Waiting for {errand.target} to join, for up to {patience:.0f} s."
        print(one_line(f"{waiting} Here now: {names}."), file=sys.stderr)
        with anyio.move_on_after(patience):
            while _is_absent(client, errand):
                await client.roster.changed()
    address = address_of(client, errand.target)
    assert not isinstance(address, Channel)
    return peer_for(client, address) if errand.needs_a_known_peer(address) else address


def _is_absent(client: Client, errand: Errand) -> bool:
    target = errand.target.removeprefix("@")
    cards = [peer.card for peer in client.roster.peers()]
    if (role := target.removeprefix("role:")) != target:
        return errand.needs_a_known_peer(Role(role)) and all(card.role != role for card in cards)
    if mesh.is_principal(target):
        return errand.needs_a_known_peer(Direct(target)) and not client.roster.get(target)
    return all(card.name.lower() != target.strip().lower() for card in cards)


def _conclude(reply: Reply, if_unknown: str) -> ExitCode:
    code = reply.print()
    if reply.outcome is None:
        complain(if_unknown)
    return code
