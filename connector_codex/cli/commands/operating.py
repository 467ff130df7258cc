"""The commands that look after a peer from outside."""

from functools import partial
from typing import Annotated

import typer

from connector_codex.cli.commands import Json, examples, finish
from connector_codex.cli.config.flags import JoinFlags
from connector_codex.cli.config.groups import grouped
from connector_codex.cli.finding import peer_meant

app = typer.Typer()


@app.command(epilog=examples("cotal-codex status", "cotal-codex status --state-dir DIR --json"))
@grouped
def status(flags: JoinFlags, as_json: Json = False) -> None:
    """Show a peer's scopes, open requests and usage, while it runs or after.

    Give it the flags that you give `join`, so that it finds the same peer.
    """
    from connector_codex.cli import operate

    settings = peer_meant(flags)
    operate.status(settings.codex.state_dir, as_json=as_json)


@app.command(
    epilog=examples("cotal-codex apply", "cotal-codex apply ada", "cotal-codex apply '#general'")
)
@grouped
def apply(
    flags: JoinFlags,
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
    from connector_codex.cli.apply import apply

    async def report() -> None:
        print(await apply(peer_meant(flags).codex, scope))

    finish(report)


@app.command(epilog=examples("cotal-codex doctor", "cotal-codex doctor --hooks hooks.json --json"))
@grouped
def doctor(flags: JoinFlags, as_json: Json = False) -> None:
    """Check Codex, its login, the sandbox and the broker. Takes the flags of `join`.

    It spends no tokens and prints no secret.
    """
    from connector_codex.cli import operate

    settings = peer_meant(flags)
    finish(partial(operate.doctor, settings, flags.where, as_json=as_json))


@app.command(epilog=examples("cotal-codex login", "cotal-codex login -- --device-auth"))
@grouped
def login(
    flags: JoinFlags,
    arguments: Annotated[
        list[str] | None, typer.Argument(help="For `codex login`, after `--`.")
    ] = None,
) -> None:
    """Log in a peer's private Codex home, for a server or a keyring login.

    Give it the flags that you give `join`, so that it finds the same peer.
    """
    from connector_codex.cli import operate

    operate.login(peer_meant(flags), arguments or [])


@app.command(epilog=examples('cotal ext add "$(cotal-codex extension-path)"'))
def extension_path(
    factory: Annotated[
        bool,
        typer.Option("--factory", help="For a CLI that says it `uses the old plugin contract`."),
    ] = False,
) -> None:
    """Print the folder of the extension that lets the official CLI launch this peer."""
    from connector_codex.extension import write_package
    from connector_codex.folders import config_root

    print(write_package(config_root(), factory=factory))
