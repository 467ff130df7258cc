"""The commands of a person on the mesh."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from connector_codex.cli.commands import Json, examples, finish
from connector_codex.cli.config.flags import (
    MeshFlags,
    duration,
)
from connector_codex.cli.config.groups import absolute, grouped
from connector_codex.cli.exits import ExitCode
from connector_codex.client.identity import own_name
from connector_codex.errors import SetupError
from connector_codex.protocol import CONVERSATION, MAX_ATTACHED, MAX_ATTACHMENTS

app = typer.Typer()

OwnName = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Your display name.", show_default="your login")
]


def _conversation(text: str) -> str:
    if not re.fullmatch(CONVERSATION, text):
        raise typer.BadParameter(f"{text!r} is not a name of up to 64 letters, digits and . _ -")
    return text


def _word(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,128}", text):
        raise typer.BadParameter(f"{text!r} is not a single word")
    return text


def _option(metavar: str, text: str, parser: Callable[[str], object]) -> Any:
    return typer.Option(metavar=metavar, help=text, parser=parser)


Conversation = Annotated[
    str | None, _option("NAME", "A lasting conversation of that name.", _conversation)
]


@dataclass(frozen=True)
class Extras:
    """What `ask` can send beside its text."""

    image: Annotated[
        list[Path] | None,
        _option("FILE", "Show it a PNG, JPEG, GIF or WebP. Repeatable.", absolute),
    ] = None
    file: Annotated[
        list[Path] | None,
        _option(
            "FILE",
            f"Put a file in its sandbox. Repeatable. With the images, at most {MAX_ATTACHMENTS}, "
            f"of {MAX_ATTACHED // 10**6} MB in all.",
            absolute,
        ),
    ] = None
    output_schema: Annotated[
        Path | None, _option("FILE", "Print JSON that fits this JSON Schema, or fail.", absolute)
    ] = None
    model: Annotated[
        str | None, _option("NAME", "This conversation's model, from now on.", _word)
    ] = None
    effort: Annotated[str | None, _option("LEVEL", "Its reasoning effort, likewise.", _word)] = None
    new: Annotated[bool, typer.Option("--new", help="Ask in a conversation of its own.")] = False


@app.command(
    epilog=examples(
        "cotal-codex chat",
        "cotal-codex chat --link cotal://mesh.example/main --channel general --to '#general'",
    )
)
@grouped
def chat(
    where: MeshFlags,
    to: Annotated[
        str | None,
        typer.Option(metavar="WHOM", help="A name, #CHANNEL or role:ROLE.", show_default="codex"),
    ] = None,
    channel: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Read this channel. Repeatable.")
    ] = None,
    conversation: Conversation = None,
    name: OwnName = None,
) -> None:
    """Talk with a teammate or on a channel. With no flags it finds the running `up`."""
    from connector_codex.cli.commands import chat as teammate
    from connector_codex.cli.config import destination as person

    destination = person.find_destination(where, channel)
    parties = (own_name(name, destination.peer), destination.target(to))
    with destination.explaining_no_broker():
        finish(partial(teammate.chat, destination, *parties, conversation), stopped=ExitCode.DONE)


@app.command(
    epilog=examples(
        'cotal-codex ask "Why does the build fail?"',
        'git diff | cotal-codex ask --new "Review this" --to role:review --json',
        'cotal-codex ask --conversation login --image shot.png "Why is the button cut off?"',
    )
)
@grouped
def ask(
    where: MeshFlags,
    extras: Extras,
    text: Annotated[
        list[str] | None, typer.Argument(help="The message. What is piped in follows it.")
    ] = None,
    to: Annotated[
        str | None, typer.Option(metavar="WHOM", help="A name or role:ROLE.", show_default="codex")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="DURATION",
            help="How long to wait: 90s, 45m, 2h. A bare number is seconds.",
            parser=partial(duration, bare_unit="s"),
        ),
    ] = "1h",  # type: ignore[assignment]
    conversation: Conversation = None,
    last: Annotated[
        bool, typer.Option("--last", help="Print the latest ask's answer, waiting if need be.")
    ] = False,
    name: OwnName = None,
    as_json: Json = False,
) -> None:
    """Send one message and print its answer.

    Exits 0 if answered, 2 if refused or cancelled, 3 if the time ran out, 5 if the work failed.
    """
    from connector_codex.cli.commands import ask
    from connector_codex.cli.config import destination as person
    from connector_codex.cli.terminal.answer import AnswerPrinter
    from connector_codex.client.ask import AskRequest
    from connector_codex.client.schema import OutputSchema
    from connector_codex.client.uploads import LocalFile

    destination = person.find_destination(where)
    asker = (
        destination.access,
        person.person_member(destination.access, own_name(name, destination.peer)),
    )
    if last:
        if text or extras.image or extras.file or extras.new:
            raise SetupError("--last sends nothing", "Leave out the message and its flags.")
        with destination.explaining_no_broker():
            finish(partial(ask._print_last, *asker, conversation, AnswerPrinter(as_json), timeout))
    if extras.new and conversation:
        raise SetupError("--new and --conversation exclude each other", "Give one of them.")
    settings = {"model": extras.model, "effort": extras.effort}
    request = AskRequest(
        target=destination.target(to),
        text=" ".join(text or ()),
        conversation=f"new-{secrets.token_hex(4)}" if extras.new else conversation,
        attached=(
            *(LocalFile.read(path, "image") for path in extras.image or ()),
            *(LocalFile.read(path, "file") for path in extras.file or ()),
        ),
        schema=OutputSchema.read(extras.output_schema) if extras.output_schema else None,
        settings=tuple(f"/{command} {value}" for command, value in settings.items() if value),
    )
    with destination.explaining_no_broker():
        finish(partial(ask._send, *asker, request, AnswerPrinter(as_json), timeout))


@app.command(epilog=examples("cotal-codex who", "cotal-codex who --creds me.creds --json"))
@grouped
def who(where: MeshFlags, as_json: Json = False) -> None:
    """List who is on the mesh, and what they are doing."""
    from connector_codex.cli.commands import chat as teammate
    from connector_codex.cli.config import destination as person

    destination = person.find_destination(where)
    with destination.explaining_no_broker():
        finish(partial(teammate.who, destination, as_json=as_json))
