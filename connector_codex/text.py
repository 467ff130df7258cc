"""Making other people's text safe to show on a terminal."""

import re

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


def counted(count: int, noun: str) -> str:
    """Spell a count with its noun, as in `1 file` and `2,000 files`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
