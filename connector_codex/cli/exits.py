"""How a command ends."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, NoReturn

from connector_codex.text import one_line, printable

if TYPE_CHECKING:
    from connector_codex.protocol import Outcome


class ExitCode(IntEnum):
    """The exit codes, which are those of the official Cotal CLI."""

    DONE = 0
    CANNOT_RUN = 1
    REFUSED = 2
    UNKNOWN = 3
    FAILED = 5
    INTERRUPTED = 130


EXIT_CODES: dict["Outcome", ExitCode] = {
    "completed": ExitCode.DONE,
    "cancelled": ExitCode.REFUSED,
    "refused": ExitCode.REFUSED,
    "failed": ExitCode.FAILED,
}


def tell(text: str) -> None:
    """Print a remark on stderr, which leaves stdout to the result."""
    print(printable(text), file=sys.stderr)


def complain(reason: object) -> None:
    """Print one line on stderr, with the prefix that the official launcher looks for."""
    print(f"[cotal-codex] {one_line(str(reason))}", file=sys.stderr)


def fail(reason: object) -> NoReturn:
    complain(reason)
    sys.exit(ExitCode.CANNOT_RUN)


@contextmanager
def flushing_stdout() -> Iterator[None]:
    """Flush stdout at the end, so that a failed write is an error that we can explain."""
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])]
