"""`ask`: one message, and its answer on stdout."""

import json
import secrets
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import anyio

import mesh
from connector_codex.cli.chat.person import Venue, seated
from connector_codex.cli.chat.questions import EXIT_CODES, Question, address_of, is_result, mark_of
from connector_codex.cli.exits import ExitCode, complain
from connector_codex.cli.text import open_stdin, printable
from connector_codex.errors import SetupError
from connector_codex.protocol import Command, Outcome, parse_command
from mesh import Channel, Client, Delivery

HAND_BACK_DELAY = 1


@dataclass
class Reply:
    """What has come back so far."""

    sender: str | None = None
    parts: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    outcome: Outcome | None = None
    seen: set[str] = field(default_factory=set)

    def add(self, delivery: Delivery) -> None:
        message, mark = delivery.message, mark_of(delivery.message)
        if message.id in self.seen:
            return
        self.seen.add(message.id)
        self.sender, self.outcome = delivery.sender, mark.outcome
        if is_result(mark):
            self.parts.append(message.text)
        else:
            self.notices.append(message.text)
            print(printable(message.text), file=sys.stderr)


def message_from(words: list[str] | None) -> str:
    if not words and sys.stdin.isatty():
        raise SetupError("There is nothing to ask. Give the message, or pipe it in.")
    text = " ".join(words) if words else open_stdin().read()
    if not text.strip():
        raise SetupError("The message is empty. Give some text.")
    return text


async def ask(
    venue: Venue, name: str, target: str, text: str, *, timeout: float, as_json: bool
) -> ExitCode:
    reply, aftermath = Reply(), "Nothing was sent."
    is_cancel = parse_command(text, target)[0] is Command.CANCEL
    with anyio.move_on_after(timeout):
        async with (
            seated(venue.access, "ask", name, to_cancel=is_cancel) as member,
            mesh.connect(venue.access, member) as client,
        ):
            inbox = client.inbox()  # First: with no inbox, the work would be done for nobody.
            question = _compose(client, target, text)
            aftermath = "The work may go on; `/cancel`, asked the same way, stops it."
            await client.publish(question.message)
            await _collect(inbox, question, reply)
    _print(reply, as_json=as_json)
    if reply.outcome is None:
        complain(f"No outcome after {timeout:g} s. {aftermath}")
        return ExitCode.UNKNOWN
    return EXIT_CODES[reply.outcome]


def _compose(client: Client, target: str, text: str) -> Question:
    if target.startswith("#"):
        raise SetupError("`ask` takes a teammate or role:NAME. For a channel, use `chat`.")
    address = address_of(client, target)
    assert not isinstance(address, Channel)
    message = client.compose(address, text, context_id=secrets.token_hex(16))
    return Question(message, address, client.broker_time())


async def _collect(inbox: AsyncIterator[Delivery], question: Question, reply: Reply) -> None:
    async for delivery in inbox:
        if not question.is_replied_to_by(delivery):
            # Under credentials this inbox is shared: the message is another command's to read.
            await delivery.nak(HAND_BACK_DELAY)
            continue
        reply.add(delivery)
        await delivery.ack()
        if reply.outcome:
            return


def _print(reply: Reply, *, as_json: bool) -> None:
    text = "".join(reply.parts)
    if as_json:
        fields = {"outcome": reply.outcome or "unknown", "text": text, "notices": reply.notices}
        print(json.dumps(fields | {"from": reply.sender}))
    elif text:
        print(printable(text).removesuffix("\n"))
