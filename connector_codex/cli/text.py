"""Text on its way in from stdin, and on its way out to a terminal."""

import re
from typing import TextIO

# Controls other than tab and newline, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with a replacement mark for every character that a terminal would act on."""
    return _UNSAFE.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def reworded(complaint: str) -> str:
    """Typer's complaint about a value, without the prefix that its validator adds."""
    return complaint.replace("Value error, ", "", 1)


def open_stdin() -> TextIO:
    """A reader of its own: Python cannot exit while a thread is blocked on `sys.stdin`."""
    return open(0, encoding="utf-8-sig", errors="replace", closefd=False)
