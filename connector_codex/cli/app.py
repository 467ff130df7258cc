"""The command line as a whole: its overview, and how a fault ends it."""

import io
import logging
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperOption

from connector_codex.cli.commands import examples, operating, overseeing, serving, talking
from connector_codex.cli.exits import ExitCode, fail, flushing_stdout
from connector_codex.cli.logs import log_to
from connector_codex.errors import SetupError, first_of
from connector_codex.text import reworded
from mesh import MeshError

app = typer.Typer(
    rich_markup_mode="markdown", context_settings={"help_option_names": ["-h", "--help"]}
)
for commands in (serving, talking, operating, overseeing):
    app.add_typer(commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"cotal-codex {metadata.version('cotal-codex')}")
        raise typer.Exit


@app.callback(
    invoke_without_command=True,
    epilog=examples(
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


def _show_switches_bare(command: Any, parent: typer.Context | None = None) -> None:
    """Typer's help has `--json <bool>`, as if a switch took a value."""
    context = typer.Context(command, parent, **command.context_settings)
    for each in command.get_params(context):
        if isinstance(each, TyperOption) and each.is_flag:
            each.metavar = ""
    for each in command.commands.values() if parent is None else ():
        _show_switches_bare(each, context)


def run(args: Sequence[str]) -> NoReturn:
    """Run a command, and turn each fault that the user can mend into one last line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may not spell all that others write.
    log_to(sys.stderr, level=logging.ERROR)
    command = typer.main.get_command(app)
    _show_switches_bare(command)
    try:
        with flushing_stdout():
            sys.exit(command.main(args, prog_name="cotal-codex", standalone_mode=False))
    except Exception as caught:
        match error := first_of(caught):
            case typer.TyperException():
                said = reworded(error.format_message())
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
