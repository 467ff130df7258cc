"""The commands that run a peer."""

import signal
import sys
from contextlib import suppress
from functools import partial

import typer

from connector_codex.cli.commands import examples, finish
from connector_codex.cli.config import variables
from connector_codex.cli.config.flags import CardFlags, CodexFlags, JoinFlags, RunFlags, UpFlags
from connector_codex.cli.config.groups import grouped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.logs import log_to
from connector_codex.text import printable

app = typer.Typer()


@app.command(
    epilog=examples(
        "cotal-codex up",
        "echo 'Run the tests.' | cotal-codex up",
        "cotal-codex up --headless --listen 0.0.0.0:4222 --tls-cert cert.pem --tls-key key.pem",
    )
)
@grouped
def up(hosting: UpFlags, card: CardFlags, codex: CodexFlags, run: RunFlags) -> None:
    """Start a local mesh, a Codex peer on it, and a chat with that peer.

    With no Codex login a stand-in model answers: it runs a line that starts with `!` in the
    sandbox and echoes the rest. `--headless` needs a login.
    """
    from connector_codex.cli.up import up

    if hosting.headless:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It outlasts the terminal that started it.
    finish(partial(up, hosting, card, codex, run), stopped=ExitCode.DONE)


@app.command(
    epilog=examples(
        "cotal-codex join --link cotal://mesh.example/main --channel general",
        "cotal-codex join --server nats://mesh.example:4222 --creds codex.creds",
        "cotal-codex join --name reviewer --role review --workspace-mode read-only",
    )
)
@grouped
def join(flags: JoinFlags) -> None:
    """Join a mesh and answer its messages. The same as `cotal connector codex-app-server`.

    Where a flag is left out, the `COTAL_*` variables decide, then the agent file, then the
    official CLI's current mesh.
    """
    from connector_codex.cli.config.resolve import join_settings
    from connector_codex.host.peer import serve

    log_to(sys.stderr, flags.run.log_format)
    settings = join_settings(flags)
    if material := variables.path("COTAL_LAUNCH_MATERIAL"):
        from connector_codex.cli.config.material import discard_material

        discard_material(material)
    finish(partial(serve, settings, show=_print_answer), stopped=ExitCode.DONE)


def _print_answer(text: str) -> None:
    with suppress(OSError):  # The launcher's terminal may be gone, and the peer stays.
        print(printable(text), flush=True)
