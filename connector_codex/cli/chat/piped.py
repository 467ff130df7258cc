"""A chat that a program drives: each line of stdin is sent once the one before has its outcome."""

import sys

import anyio

from connector_codex.cli.chat.person import Seat
from connector_codex.cli.chat.questions import is_result, mark_of
from connector_codex.cli.chat.session import Apply, Chat
from connector_codex.cli.exits import ExitCode, complain
from connector_codex.cli.text import one_line, open_stdin, printable
from connector_codex.protocol import Interest
from mesh import Client, Delivery

PATIENCE = 5
"""Seconds before saying why a mention might never be answered."""


class PlainScreen:
    """Answers go to stdout, and everything else to stderr."""

    interest: Interest | None = None

    async def show(self, delivery: Delivery, *, is_reply: bool) -> None:
        message, mark = delivery.message, mark_of(delivery.message)
        text = printable(message.text)
        if is_reply and is_result(mark):
            # The parts of a split answer run on, and only the last has an outcome.
            print(text, end="\n" if mark.outcome and not text.endswith("\n") else "", flush=True)
        else:
            print(f"{one_line(message.sender.name)}: {text}", file=sys.stderr)

    async def tell(self, text: str) -> None:
        print(text, file=sys.stderr)


async def converse(
    client: Client, seat: Seat, target: str, peer: str, apply: Apply | None = None
) -> ExitCode:
    chat = Chat(client, seat, PlainScreen(), target, peer, apply)
    stdin = open_stdin()
    async with chat.listening():
        while line := await anyio.to_thread.run_sync(stdin.readline, abandon_on_cancel=True):
            if not await chat.enter(line.removesuffix("\n")):
                break
            await _outcome(chat)
    return chat.exit_code


async def _outcome(chat: Chat) -> None:
    with anyio.move_on_after(PATIENCE):
        await chat.answered()
    if chat.open_here and chat.target.startswith("#"):  # Presence does not say who reads what.
        complain(f"Still waiting. A mention reaches only those who read {chat.target}.")
    await chat.answered()
