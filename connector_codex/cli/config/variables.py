"""The `COTAL_*` variables, read by the official launcher's rules."""

import os
from pathlib import Path
from typing import TypeVar

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from connector_codex.cli.config.values import absolute, split
from connector_codex.errors import SetupError

T = TypeVar("T")


def text(name: str) -> str | None:
    """Return a variable's value. A blank variable counts as unset."""
    return os.environ.get(name, "").strip() or None


def path(name: str) -> Path | None:
    value = text(name)
    return checked_path(value) if value else None


def checked_path(text: str) -> Path:
    """Make a path absolute that a variable or the launch material has given."""
    try:
        return absolute(text)
    except ValueError as error:
        raise SetupError(str(error), "Check the path.") from None


def items(name: str) -> tuple[str, ...] | None:
    """Return a comma list. One that is set but empty means "none", and an unset one gives None."""
    return split(os.environ[name]) if name in os.environ else None


def switch(name: str) -> bool:
    return _parsed(name, TypeAdapter(bool), "1 or 0")


def count(name: str) -> int:
    return _parsed(name, TypeAdapter(NonNegativeInt), "a whole number, 0 or more")


def _parsed(name: str, kind: TypeAdapter[T], expected: str) -> T:
    try:
        return kind.validate_python(value := text(name) or "0")
    except ValidationError:
        raise SetupError(f"{name} is {value!r}. Set it to {expected}.") from None
