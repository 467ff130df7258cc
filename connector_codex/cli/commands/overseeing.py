"""The commands that show an operator the work and its cost, and let them step in."""

from functools import partial
from typing import Annotated, Literal

import anyio
import typer

from connector_codex.cli.commands import Json, examples, finish
from connector_codex.cli.config.flags import JoinFlags, age
from connector_codex.cli.config.groups import grouped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.finding import peer_meant
from connector_codex.errors import SetupError

app = typer.Typer()

_SCOPE = "A person's name, a #CHANNEL or a scope's id."
Scope = Annotated[str | None, typer.Argument(help=_SCOPE, show_default="all")]
Since = Annotated[
    float, typer.Option(metavar="AGE", help="How far back to look: 12h, 30d.", parser=age)
]


@app.command(epilog=examples("cotal-codex watch", "cotal-codex watch '#general'"))
@grouped
def watch(flags: JoinFlags, scope: Scope = None) -> None:
    """Show live who is being served, the current command, the queue and the tokens."""
    from connector_codex.cli.watch import watch

    state_dir = peer_meant(flags).codex.state_dir
    finish(partial(watch, state_dir, scope), stopped=ExitCode.DONE)


@app.command(epilog=examples("cotal-codex cancel ada", "cotal-codex cancel '#general'"))
@grouped
def cancel(
    flags: JoinFlags,
    scope: Annotated[str, typer.Argument(help=_SCOPE)],
) -> None:
    """Stop a conversation's work, drop what is queued there, and tell its people."""
    from connector_codex.cli import control

    finish(partial(control.cancel, peer_meant(flags).codex.state_dir, scope))


@app.command(epilog=examples("cotal-codex attach", "cotal-codex attach ada"))
@grouped
def attach(
    flags: JoinFlags,
    scope: Annotated[
        str | None, typer.Argument(help=_SCOPE, show_default="the one at work, or the latest")
    ] = None,
) -> None:
    """Open Codex's own terminal interface on a conversation: watch, type, steer, interrupt.

    Nothing there changes the sandbox or the settings. Leaving it leaves the work running.
    """
    from connector_codex.cli import control

    settings = peer_meant(flags).codex
    thread = anyio.run(control.thread_to_attach, settings.state_dir, scope)
    raise typer.Exit(control.attach(settings, thread))


@app.command(epilog=examples("cotal-codex history", "cotal-codex history ada --since 30d"))
@grouped
def history(
    flags: JoinFlags,
    scope: Scope = None,
    since: Since = "7d",  # type: ignore[assignment]
    as_json: Json = False,
) -> None:
    """List turns: when, for whom, what they did and cost. With a SCOPE, show what was said."""
    from connector_codex.cli import records

    state_dir = peer_meant(flags).codex.state_dir
    records.history(state_dir, scope, period=since, as_json=as_json)


@app.command(epilog=examples("cotal-codex usage", "cotal-codex usage --by day --since 30d --json"))
@grouped
def usage(
    flags: JoinFlags,
    by: Annotated[
        Literal["person", "scope", "model", "day"], typer.Option(help="What to add up by.")
    ] = "person",
    since: Since = "7d",  # type: ignore[assignment]
    as_json: Json = False,
) -> None:
    """Show who spent how many tokens, while the peer runs or after."""
    from connector_codex.cli import records

    records.usage(peer_meant(flags).codex.state_dir, by, period=since, as_json=as_json)


@app.command(epilog=examples("cotal-codex prune --older-than 90d --dry-run"))
@grouped
def prune(
    flags: JoinFlags,
    older_than: Annotated[
        float | None, typer.Option(metavar="AGE", help="How long idle, such as 90d.", parser=age)
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove old conversations for good, and their copies.

    A copy stays while it has work that is neither in your folder nor on a branch.
    """
    from connector_codex.cli import control

    settings = peer_meant(flags).codex
    if not (older_than := older_than or flags.run.prune_older_than):
        raise SetupError("`prune` needs an age", "Give one, as in --older-than 90d.")
    finish(partial(control.prune, settings, age=older_than, dry_run=dry_run))
