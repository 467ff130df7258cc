"""The commands of a person on the mesh."""

from functools import partial
from typing import Annotated

import typer

from connector_codex.cli.commands import Json, examples, finish
from connector_codex.cli.config.flags import (
    MeshFlags,
    duration,
)
from connector_codex.cli.config.groups import grouped
from connector_codex.cli.exits import ExitCode

app = typer.Typer()

OwnName = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Your display name.", show_default="your login")
]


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
    name: OwnName = None,
) -> None:
    """Talk with a teammate or on a channel. With no flags it finds the running `up`."""
    from connector_codex.cli.chat import person, teammate

    venue = person.find_venue(where, channel)
    parties = (person.own_name(name, venue.peer), venue.target(to))
    finish(partial(teammate.chat, venue, *parties), stopped=ExitCode.DONE)


@app.command(
    epilog=examples(
        'cotal-codex ask "Why does the build fail?"',
        "git diff | cotal-codex ask --to role:review --json",
    )
)
@grouped
def ask(
    where: MeshFlags,
    text: Annotated[
        list[str] | None, typer.Argument(help="The message. Read from stdin if left out.")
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
    name: OwnName = None,
    as_json: Json = False,
) -> None:
    """Send one message and print its answer.

    Exits 0 if answered, 2 if refused or cancelled, 3 if the time ran out, 5 if the work failed.
    """
    from connector_codex.cli.chat import ask, person

    venue = person.find_venue(where)
    request = (venue, person.own_name(name, venue.peer), venue.target(to), ask.message_from(text))
    finish(partial(ask.ask, *request, timeout=timeout, as_json=as_json))


@app.command(epilog=examples("cotal-codex who", "cotal-codex who --creds me.creds --json"))
@grouped
def who(where: MeshFlags, as_json: Json = False) -> None:
    """List who is on the mesh, and what they are doing."""
    from connector_codex.cli.chat import person, teammate

    finish(partial(teammate.who, person.find_venue(where), as_json=as_json))
