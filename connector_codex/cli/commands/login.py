"""`login`: run `codex login` for one peer."""

import os
import sys
from typing import NoReturn

from connector_codex.cli.config.flags import JoinFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.find_peer import settings_to_start
from connector_codex.runtime import login_command


def run(arguments: list[str], flags: Sources[JoinFlags]) -> NoReturn:
    settings = settings_to_start(flags).codex
    argv, env = login_command(settings)
    print(f"Logging in the peer of {settings.state_dir}", file=sys.stderr)
    os.execve(argv[0], [*argv, *arguments], env)
