"""The commands and their help. Each imports its own work, so that `join` pays for no other."""

import io
import logging
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, NoReturn

import typer

from connector_codex.cli.config import variables
from connector_codex.cli.config.flags import (
    CardFlags,
    CodexFlags,
    MeshFlags,
    RunFlags,
    TrustFlags,
    duration,
    grouped,
)
from connector_codex.cli.exits import ExitCode, fail, flushing_stdout
from connector_codex.cli.logs import log_to
from connector_codex.cli.running import run_until_stopped
from connector_codex.errors import SetupError, first_of
from mesh import MeshError

app = typer.Typer(
    rich_markup_mode="markdown", context_settings={"help_option_names": ["-h", "--help"]}
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OwnName = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Your display name.", show_default="your login")
]


def _examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"`{line}`" for line in lines)])


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"cotal-codex {metadata.version('cotal-codex')}")
        raise typer.Exit


@app.callback(
    invoke_without_command=True,
    epilog=_examples(
        "cotal-codex up",
        'cotal-codex ask "Why does the build fail?"',
        "cotal-codex join --server nats://mesh.example:4222 --creds codex.creds",
    ),
)
def overview(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version", "-V", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """An OpenAI Codex teammate for a Cotal mesh. Start with `up`."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


@app.command(epilog=_examples("cotal-codex up", "echo 'Run the tests.' | cotal-codex up"))
@grouped
def up(card: CardFlags, codex: CodexFlags, run: RunFlags) -> None:
    """Start a local mesh, a Codex peer on it, and a chat with that peer.

    With no Codex login a stand-in model answers: it runs a line that starts with `!` in the
    sandbox and echoes the rest.
    """
    from connector_codex.cli.up import up

    _run(partial(up, card, codex, run), stopped=ExitCode.DONE)


@app.command(
    epilog=_examples(
        "cotal-codex join --link cotal://mesh.example/main --channel general",
        "cotal-codex join --server nats://mesh.example:4222 --creds codex.creds",
        "cotal-codex join --name reviewer --role review --workspace-mode read-only",
    )
)
@grouped
def join(
    where: MeshFlags, card: CardFlags, codex: CodexFlags, trust: TrustFlags, run: RunFlags
) -> None:
    """Join a mesh and answer its messages. The same as `cotal connector codex-app-server`.

    Where a flag is left out, the `COTAL_*` variables decide, then the agent file, then the
    official CLI's current mesh.
    """
    from connector_codex.cli.config.resolve import join_settings
    from connector_codex.host.peer import serve

    log_to(sys.stderr, run.log_format)
    settings = join_settings(where, card, codex, trust, run)
    if material := variables.path("COTAL_LAUNCH_MATERIAL"):
        from connector_codex.cli.config.material import discard_material

        discard_material(material)
    _run(partial(serve, settings), stopped=ExitCode.DONE)


@app.command(
    epilog=_examples(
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
    _run(partial(teammate.chat, venue, *parties), stopped=ExitCode.DONE)


@app.command(
    epilog=_examples(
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
    _run(partial(ask.ask, *request, timeout=timeout, as_json=as_json))


@app.command(epilog=_examples("cotal-codex who", "cotal-codex who --creds me.creds --json"))
@grouped
def who(where: MeshFlags, as_json: Json = False) -> None:
    """List who is on the mesh, and what they are doing."""
    from connector_codex.cli.chat import person, teammate

    _run(partial(teammate.who, person.find_venue(where), as_json=as_json))


@app.command(epilog=_examples("cotal-codex status", "cotal-codex status --state-dir DIR --json"))
@grouped
def status(
    where: MeshFlags,
    card: CardFlags,
    codex: CodexFlags,
    trust: TrustFlags,
    run: RunFlags,
    as_json: Json = False,
) -> None:
    """Show a peer's scopes, open requests and usage, while it runs or after.

    Give it the flags that you give `join`, so that it finds the same peer.
    """
    from connector_codex.cli import operate

    settings = operate.settings_meant(where, card, codex, trust)
    operate.status(settings.codex.state_dir, as_json=as_json)


@app.command(
    epilog=_examples("cotal-codex apply", "cotal-codex apply ada", "cotal-codex apply '#general'")
)
@grouped
def apply(
    where: MeshFlags,
    card: CardFlags,
    codex: CodexFlags,
    trust: TrustFlags,
    run: RunFlags,
    scope: Annotated[
        str | None,
        typer.Argument(
            help="A person, #CHANNEL, branch or scope.", show_default="the one with work"
        ),
    ] = None,
) -> None:
    """Put a conversation's work into your folder: all of it, or nothing and the reason.

    Give it the flags that you give `join`, so that it finds the same peer.
    """
    from connector_codex.cli import operate
    from connector_codex.cli.apply import apply

    async def report() -> None:
        print(await apply(operate.settings_meant(where, card, codex, trust).codex, scope))

    _run(report)


@app.command(epilog=_examples("cotal-codex doctor", "cotal-codex doctor --hooks hooks.json --json"))
@grouped
def doctor(
    where: MeshFlags,
    card: CardFlags,
    codex: CodexFlags,
    trust: TrustFlags,
    run: RunFlags,
    as_json: Json = False,
) -> None:
    """Check Codex, its login, the sandbox and the broker. Takes the flags of `join`.

    It spends no tokens and prints no secret.
    """
    from connector_codex.cli import operate

    settings = operate.settings_meant(where, card, codex, trust)
    _run(partial(operate.doctor, settings, where, as_json=as_json))


@app.command(epilog=_examples("cotal-codex login", "cotal-codex login -- --device-auth"))
@grouped
def login(
    where: MeshFlags,
    card: CardFlags,
    codex: CodexFlags,
    trust: TrustFlags,
    run: RunFlags,
    arguments: Annotated[
        list[str] | None, typer.Argument(help="For `codex login`, after `--`.")
    ] = None,
) -> None:
    """Log in a peer's private Codex home, for a server or a keyring login.

    Give it the flags that you give `join`, so that it finds the same peer.
    """
    from connector_codex.cli import operate

    operate.login(operate.settings_meant(where, card, codex, trust), arguments or [])


@app.command(epilog=_examples('cotal ext add "$(cotal-codex extension-path)"'))
def extension_path(
    factory: Annotated[
        bool,
        typer.Option("--factory", help="For a CLI that says it `uses the old plugin contract`."),
    ] = False,
) -> None:
    """Print the folder of the extension that lets the official CLI launch this peer."""
    from connector_codex.extension import write_package

    print(write_package(factory=factory))


def _run(
    work: Callable[[], Awaitable[ExitCode | None]], stopped: ExitCode = ExitCode.INTERRUPTED
) -> NoReturn:
    raise typer.Exit(run_until_stopped(work, stopped))


def run(args: Sequence[str]) -> NoReturn:
    """Run a command, and turn each fault that the user can mend into one last line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may not spell all that others write.
    log_to(sys.stderr, level=logging.ERROR)
    command = typer.main.get_command(app)
    try:
        with flushing_stdout():
            sys.exit(command.main(args, prog_name="cotal-codex", standalone_mode=False))
    except Exception as caught:
        match error := first_of(caught):
            case typer.TyperException():
                said = error.format_message()
                fail(f"{said}{'' if said.endswith(('.', '?')) else '.'} See --help.")
            case SetupError() | MeshError():
                fail(error)
            case BrokenPipeError():
                sys.exit(ExitCode.CANNOT_RUN)
            case UnicodeEncodeError():
                fail("A path, flag or variable is not UTF-8. Rename it, or use a UTF-8 locale.")
            case OSError(strerror=str(reason)):
                fail(f"{error.filename or 'The system says'}: {reason}.")
        raise
