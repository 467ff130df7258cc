"""Making other people's text safe to show on a terminal."""

import re
from collections.abc import Sequence

# Controls other than tab and newline, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace every character that a terminal would act on with a replacement mark."""
    return _UNSAFE.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def counted(count: int, noun: str) -> str:
    """Spell a count with its noun, as in `1 file` and `2,000 files`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shortened(items: Sequence[str], limit: int) -> list[str]:
    """Return the first `limit` items, followed by a count of any others."""
    if len(items) <= limit:
        return list(items)
    return [*items[:limit], f"and {len(items) - limit:,} more"]
