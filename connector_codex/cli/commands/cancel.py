"""`cancel`: stop a conversation's work."""

from functools import partial
from pathlib import Path

from connector_codex.cli.config.flags import WhichPeerFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.control import call
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import find_peer
from connector_codex.cli.scopes import one_scope
from connector_codex.text import one_line


def run(named: str, flags: Sources[WhichPeerFlags]) -> ExitCode:
    return run_until_stopped(partial(_cancel, find_peer(flags), named))


async def _cancel(state_dir: Path, named: str) -> None:
    reply = await call(state_dir, "/cancel", scope=one_scope(state_dir, named).scope)
    print(one_line(reply["text"]))
