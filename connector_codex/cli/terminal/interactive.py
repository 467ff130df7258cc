"""A chat at a terminal: messages scroll by above a prompt that stays live."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

import anyio
from prompt_toolkit import PromptSession
from prompt_toolkit.application import in_terminal
from prompt_toolkit.buffer import ValidationState
from prompt_toolkit.completion import (
    CompleteEvent,
    Completer,
    Completion,
    PathCompleter,
    WordCompleter,
)
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.validation import Validator

from connector_codex import commands
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.tables import roster_table
from connector_codex.cli.terminal.renderer import Renderer
from connector_codex.client.chat import OWN_COMMANDS, QUIT, Apply, Chat
from connector_codex.client.downloads import not_fetched
from connector_codex.client.identity import ClientIdentity
from connector_codex.client.questions import mark_of
from connector_codex.errors import SetupError
from connector_codex.protocol import Detail
from connector_codex.text import one_line
from mesh import Channel, Client, Delivery, Direct, MeshError, Presence

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
FRAME = 0.1
COMMANDS = sorted(f"/{name}" for name in (*commands.BY_NAME, *OWN_COMMANDS))


class _RawInput(Vt100Input):
    def cooked_mode(self) -> AbstractContextManager[None]:
        """Keep the terminal raw while printing, so that Ctrl-C cancels work and not the chat."""
        return nullcontext()


class _TypedLines(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError):  # On a full disk, the line must be sent all the same.
            super().store_string(string)


class _Completer(Completer):
    def __init__(self, words: Callable[[], Iterable[str]]) -> None:
        self._words = WordCompleter(lambda: list(words()), ignore_case=True, WORD=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        command, space, path = document.text_before_cursor.partition(" ")
        if command == "/attach" and space:
            return PathCompleter(expanduser=True).get_completions(Document(path), event)
        return self._words.get_completions(document, event)


class InteractiveScreen:
    detail: Detail | None = "live"

    def __init__(
        self,
        client: Client,
        identity: ClientIdentity,
        target: str,
        peer: str,
        apply: Apply | None = None,
    ) -> None:
        self._client = client
        self._chat = Chat(client, identity, self, target, peer, apply)
        self._renderer = Renderer(sys.stdout, indent="  ")
        self._last_line = ""
        self._session: PromptSession[str] = PromptSession(
            self._prompt,
            input=_RawInput(sys.stdin),
            history=_TypedLines(identity.history.typed_lines),
            completer=_Completer(self._words),
            complete_while_typing=False,
            key_bindings=self._keys(),
            validator=Validator.from_callable(
                lambda line: client.connected or line.strip() in QUIT,
                "Not sent. Press Enter again when the broker is back.",
                move_cursor_to_end=True,
            ),
            validate_while_typing=False,
            erase_when_done=True,
        )

    async def run(self, reason_to_stay: Callable[[], str | None]) -> None:
        await self.show_earlier(self._chat.tail())
        name = self._chat.conversation
        named = f"This is your conversation {name}. " if name else ""
        await self.tell(f"{named}Type a message. /help lists the commands, and Ctrl-D leaves.")
        async with self._chat.listening(), anyio.create_task_group() as tasks:
            tasks.start_soon(self._animate)
            while await self._take_line() or await self._stays(reason_to_stay()):
                pass
            tasks.cancel_scope.cancel()

    async def show(self, delivery: Delivery, *, is_reply: bool) -> None:
        if steps := mark_of(delivery.message).steps:
            await self._print(partial(self._renderer.steps, steps))
        else:
            await self._print(partial(self._renderer.received, delivery))

    async def show_earlier(self, messages: Sequence[Delivery]) -> None:
        for earlier in messages:
            if earlier.sender == self._client.principal:
                await self._echo(earlier.message.text)
            else:
                await self.show(earlier, is_reply=False)
                if (mark := mark_of(earlier.message)).files:
                    await self.tell(not_fetched(mark))

    async def show_roster(self, peers: Sequence[Presence]) -> None:
        await self.tell(roster_table(peers))

    async def tell(self, text: str) -> None:
        await self._print(partial(self._renderer.remark, text, "dim"))

    async def _echo(self, line: str) -> None:
        name, target = self._client.member.name, self._chat.target
        await self._print(partial(self._renderer.typed, name, target, line))

    async def _print(self, render: Callable[[], str]) -> None:
        # A long answer takes a while to lay out, and under `up` the peer shares this event loop.
        drawn = await anyio.to_thread.run_sync(render, abandon_on_cancel=True)
        async with in_terminal():
            print(drawn, end="", flush=True)

    async def _take_line(self) -> bool:
        try:
            line = await self._session.prompt_async(handle_sigint=False)
        except EOFError:
            return False
        if not line.strip():
            return True
        self._last_line = line
        await self._echo(line)
        try:
            return await self._chat.enter(line)
        except (MeshError, SetupError) as error:
            await self._print(partial(self._renderer.remark, str(error), "red"))
            return True

    async def _stays(self, reason: str | None) -> bool:
        if reason is None:
            return False
        await self._print(partial(self._renderer.remark, reason, "yellow"))
        answer = "yes"  # A second Ctrl-C or Ctrl-D insists.
        with suppress(EOFError):
            question: PromptSession[str] = PromptSession(interrupt_exception=EOFError)
            answer = await question.prompt_async("Leave anyway? [y/N] ", handle_sigint=False)
        if stays := answer.strip().lower() not in ("y", "yes"):
            await self.tell("Staying. `up --headless` serves with no chat.")
        return stays

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("c-c")
        def back_out(event: KeyPressEvent) -> None:
            cancel = "/cancel mine" if self._chat.target.startswith("#") else "/cancel"
            if event.current_buffer.text:
                event.current_buffer.reset()
            elif self._chat.attached:
                self._chat.attached.clear()
            elif self._client.connected and self._chat.open_here and self._last_line != cancel:
                event.app.exit(result=cancel)
            else:
                event.app.exit(exception=EOFError())

        return keys

    def _words(self) -> Iterator[str]:
        yield from COMMANDS
        yield from (f"#{channel}" for channel in self._client.channels)
        for peer in self._client.roster.peers():
            name = one_line(peer.card.name)
            yield from (name, f"@{name}")

    def _prompt(self) -> StyleAndTextTuples:
        prompt = ("bold ansicyan", f"{one_line(self._chat.target)}> ")
        names = ", ".join(each.name for each in self._chat.attached)
        attached = f"Attached: {names} · Ctrl-C takes that off\n" if names else ""
        return [("ansiyellow", self._status() + attached), prompt]

    def _status(self) -> str:
        """A line above the prompt, during an outage or while a question is open where lines go."""
        if outage := self._client.outage:
            return f"{outage} Reconnecting.\n"
        if not (question := next(iter(self._chat.open_here), None)):
            return ""
        asked = question.asked
        peer = self._client.roster.get(asked.principal) if isinstance(asked, Direct) else None
        name = one_line(peer.card.name) if peer else "NAME"
        doing = "waiting for an answer"
        if peer and peer.status in ("working", "offline"):
            doing = f"{name} is {peer.status}"
        how = f"write @{name}" if isinstance(question.message.address, Channel) else "type"
        frame = SPINNER[int(time.monotonic() / FRAME) % len(SPINNER)]
        waited = time.time() - question.message.ts / 1000
        return f"{frame} {doing} · {waited:.0f}s · {how} to add to it, or /cancel\n"

    async def _animate(self) -> None:
        shown = ""
        while True:
            await anyio.sleep(FRAME)
            if (status := self._status()) != shown:
                shown = status
                # A line that an outage turned down may be entered again.
                self._session.default_buffer.validation_state = ValidationState.UNKNOWN
                self._session.app.invalidate()


async def converse(
    client: Client,
    identity: ClientIdentity,
    target: str,
    peer: str,
    apply: Apply | None,
    reason_to_stay: Callable[[], str | None],
) -> ExitCode:
    await InteractiveScreen(client, identity, target, peer, apply).run(reason_to_stay)
    return ExitCode.DONE
