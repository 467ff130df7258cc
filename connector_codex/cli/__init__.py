"""The two executables. They import the rest only once they know that they need it."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from connector_codex.cli.exits import ExitCode, fail, stop_signals
from connector_codex.cli.programs import on_path

_HANDED_OVER = "COTAL_CODEX_HANDED_OVER"


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run the `cotal-codex` executable."""
    args = sys.argv[1:] if args is None else args
    # A stop may come while we are still importing, long before the event loop listens. There is
    # nothing to clear up yet, and a `SystemExit` could be lost in a callback of importlib's.
    stopped = ExitCode.DONE if args and args[0] in ("join", "up", "chat") else ExitCode.INTERRUPTED
    for number in stop_signals():
        signal.signal(number, lambda *_: os._exit(stopped))
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed, so its number would go to our first socket.
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115

    # What the imports make lasts to the end, and searching it for cycles would take a fifth of a
    # short command's time. `run_until_stopped` turns the collector on again.
    gc.disable()
    atexit.register(gc.freeze)

    from connector_codex.cli.app import run

    run(args)


def cotal() -> NoReturn:
    """Run the `cotal` executable: our connector, or else the official CLI that it would hide."""
    args = sys.argv[1:]
    if args[:2] == ["connector", "codex-app-server"]:
        main(["join", *args[2:]])
    _exec_official_cli(args)


def _exec_official_cli(args: list[str]) -> NoReturn:
    # The next `cotal` may be another copy of us, or a version manager's shim that leads back
    # here. Exec keeps the pid, which tells this chain's record from one that a parent left.
    pid, *tried = os.environ.get(_HANDED_OVER, "").split(os.pathsep)
    if pid != str(os.getpid()):
        tried = []
    tried.append(os.path.realpath(sys.argv[0]))
    for program in on_path("cotal"):
        if (real := os.path.realpath(program)) not in tried:
            record = os.pathsep.join([str(os.getpid()), *tried, real])
            try:
                os.execve(program, [str(program), *args], {**os.environ, _HANDED_OVER: record})
            except OSError as error:
                fail(f"Cannot run {program}: {error.strerror}. Reinstall the official Cotal CLI.")
    fail(
        "This `cotal` offers only `cotal connector codex-app-server`, and the official CLI is not "
        "on PATH. See `cotal-codex --help`, or `npm install -g cotal-ai`."
    )
