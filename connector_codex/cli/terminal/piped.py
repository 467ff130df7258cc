"""A chat that a program drives: each line of stdin is sent once the one before has its outcome."""

import sys
from collections.abc import Sequence

import anyio

from connector_codex.cli.exits import EXIT_CODES, ExitCode, complain
from connector_codex.cli.tables import roster_table
from connector_codex.cli.terminal.stdin import open_stdin
from connector_codex.client.chat import Apply, Chat
from connector_codex.client.identity import ClientIdentity
from connector_codex.client.questions import is_result, mark_of
from connector_codex.protocol import Detail
from connector_codex.text import one_line, printable
from mesh import Client, Delivery, Presence

PATIENCE = 5
"""Seconds before saying why a mention might never be answered."""


class PipedScreen:
    """A screen that prints answers on stdout, and everything else on stderr."""

    detail: Detail | None = None

    async def show(self, delivery: Delivery, *, is_reply: bool) -> None:
        message, mark = delivery.message, mark_of(delivery.message)
        text = printable(message.text)
        if is_reply and is_result(mark):
            # The parts of a split answer run on, and only the last has an outcome.
            print(text, end="\n" if mark.outcome and not text.endswith("\n") else "", flush=True)
        else:
            print(f"{one_line(message.sender.name)}: {text}", file=sys.stderr)

    async def show_earlier(self, messages: Sequence[Delivery]) -> None:
        """Show nothing, since a program would take an earlier answer for a new one."""

    async def show_roster(self, peers: Sequence[Presence]) -> None:
        print(roster_table(peers), file=sys.stderr)

    async def tell(self, text: str) -> None:
        print(printable(text), file=sys.stderr)


async def converse(
    client: Client, identity: ClientIdentity, target: str, peer: str, apply: Apply | None = None
) -> ExitCode:
    chat = Chat(client, identity, PipedScreen(), target, peer, apply)
    stdin = open_stdin()
    async with chat.listening():
        while line := await anyio.to_thread.run_sync(stdin.readline, abandon_on_cancel=True):
            if not await chat.enter(line.removesuffix("\n")):
                break
            await _outcome(chat)
    return max((EXIT_CODES[each] for each in chat.outcomes), default=ExitCode.DONE)


async def _outcome(chat: Chat) -> None:
    with anyio.move_on_after(PATIENCE):
        await chat.answered()
    if chat.open_here and chat.target.startswith("#"):  # Other agents do not say what they read.
        complain(f"Still waiting. A mention reaches only those who read {chat.target}.")
    await chat.answered()
