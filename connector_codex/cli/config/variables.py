"""The `COTAL_*` variables, read by the official launcher's rules."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from connector_codex.cli.config.groups import absolute
from connector_codex.errors import SetupError

T = TypeVar("T")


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
    return _parsed(name, TypeAdapter(bool), "1 or 0")


def count(name: str) -> int:
    return _parsed(name, TypeAdapter(NonNegativeInt), "a whole number, 0 or more")


def _parsed(name: str, kind: TypeAdapter[T], expected: str) -> T:
    try:
        return kind.validate_python(value := text(name) or "0")
    except ValidationError:
        raise SetupError(f"{name} is {value!r}. Set it to {expected}.") from None


def split(commas: str) -> tuple[str, ...]:
    return tuple(item for part in commas.split(",") if (item := part.strip()))


def channels(lists: Iterable[str]) -> tuple[str, ...]:
    """The names in a repeated `--channel`. People write `#general` wherever else they name one."""
    return tuple(name.removeprefix("#") for name in split(",".join(lists)))
