"""The commands and their help. Each imports its own work, so that `join` pays for no other."""

from collections.abc import Awaitable, Callable
from typing import Annotated, NoReturn

import typer

from connector_codex.cli.exits import ExitCode
from connector_codex.cli.running import run_until_stopped

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"`{line}`" for line in lines)])


def finish(
    work: Callable[[], Awaitable[ExitCode | None]], stopped: ExitCode = ExitCode.INTERRUPTED
) -> NoReturn:
    raise typer.Exit(run_until_stopped(work, stopped))
