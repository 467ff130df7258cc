"""How a command ends."""

import signal
import sys
from enum import IntEnum
from typing import NoReturn

from connector_codex.cli.text import one_line


class ExitCode(IntEnum):
    """The numbers are the official CLI's."""

    DONE = 0
    CANNOT_RUN = 1
    REFUSED = 2
    UNKNOWN = 3
    FAILED = 5
    INTERRUPTED = 130


def complain(reason: object) -> None:
    """One line, under the prefix that the official launcher shows its operator."""
    print(f"[cotal-codex] {one_line(str(reason))}", file=sys.stderr)


def fail(reason: object) -> NoReturn:
    complain(reason)
    sys.exit(ExitCode.CANNOT_RUN)


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])]
