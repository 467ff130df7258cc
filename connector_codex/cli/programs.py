"""Finding other programs."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from connector_codex.errors import SetupError


def on_path(name: str, *also: str) -> Iterator[Path]:
    """Every executable of that name on PATH, then in the folders `also`."""
    for folder in (*os.get_exec_path(), *also):
        # A relative entry means the current folder: the workspace, where the model can write.
        if Path(folder).is_absolute() and (program := shutil.which(name, path=folder)):
            yield Path(program)


def find_nats_server() -> Path:
    from connector_codex.cli.config import variables

    if chosen := variables.path("NATS_SERVER_BIN"):
        if not chosen.is_file():
            raise SetupError(f"NATS_SERVER_BIN names {chosen}, which is no file. Fix or unset it.")
        return chosen
    for program in on_path("nats-server", "/usr/sbin", "/opt/homebrew/bin", "/usr/local/bin"):
        return program
    raise SetupError(
        "nats-server is not installed. Run `apt-get install nats-server` or "
        "`brew install nats-server`, or set NATS_SERVER_BIN."
    )
