"""`join`: run a peer on an existing mesh."""

import sys
from contextlib import suppress
from functools import partial

from connector_codex.cli.config import variables
from connector_codex.cli.config.flags import JoinFlags
from connector_codex.cli.config.material import discard_material
from connector_codex.cli.config.resolve import join_settings
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.logs import log_to
from connector_codex.errors import SetupError
from connector_codex.host import peer
from connector_codex.text import printable


def run(flags: Sources[JoinFlags]) -> ExitCode:
    log_to(sys.stderr, flags.merged.log_format)
    settings = join_settings(flags)
    typed, invited = flags.typed.name, settings.member.name
    if typed and typed.casefold() != invited.casefold():
        raise SetupError(
            f"This invitation is for {invited}, not {typed}",
            f"Drop --name, or ask the host for `cotal-codex invite {typed}`.",
        )
    if material := variables.path("COTAL_LAUNCH_MATERIAL"):
        discard_material(material)
    serve = partial(peer.serve, settings, show=_print_answer)
    return run_until_stopped(serve, stopped=ExitCode.DONE)


def _print_answer(text: str) -> None:
    with suppress(OSError):  # The launcher's terminal may be gone, and the peer stays.
        print(printable(text), flush=True)
