"""The `COTAL_*` variables, read by the official launcher's rules."""

import os
from pathlib import Path

from connector_codex.cli.config.flags import absolute
from connector_codex.errors import SetupError

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def text(name: str) -> str | None:
    """A blank variable counts as unset."""
    return os.environ.get(name, "").strip() or None


def path(name: str) -> Path | None:
    value = text(name)
    return absolute(value) if value else None


def items(name: str) -> tuple[str, ...] | None:
    """A list that is set but empty says "none", where an unset one leaves the choice open."""
    return split(os.environ[name]) if name in os.environ else None


def switch(name: str) -> bool:
    value = (text(name) or "no").lower()
    if value not in _TRUE + _FALSE:
        raise SetupError(f"{name} is {value!r}. Set it to 1 or 0.")
    return value in _TRUE


def count(name: str) -> int:
    value = text(name) or "0"
    if not value.isdecimal():
        raise SetupError(f"{name} is {value!r}. Set it to a whole number, 0 or more.")
    return int(value)


def split(commas: str) -> tuple[str, ...]:
    return tuple(item for part in commas.split(",") if (item := part.strip()))
