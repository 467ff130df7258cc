"""JSON as other members write it.

The standard library does the parsing, because JavaScript emits lone surrogates and pydantic's
parser refuses them. Pydantic then checks the shape.
"""

import json
import time
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from mesh.errors import Invalid

MAX_DEPTH = 100
"""The deepest JSON that we accept. Python and pydantic can safely write that again."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def encode(value: object) -> bytes:
    # Python's escape for a lone surrogate, `\ud800`, is also JSON's.
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def decode(data: bytes | str) -> dict[str, Any]:
    try:
        value = json.loads(data if isinstance(data, str) else data.decode())
    except (ValueError, RecursionError):
        raise Invalid("The data is not UTF-8 JSON.") from None
    if not isinstance(value, dict):
        raise Invalid("The data is not a JSON object.")
    if _too_deep(value):
        raise Invalid("The data is nested too deeply.")
    return value


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return False
    return True


class WireModel(BaseModel):
    """A JSON object with camelCase keys."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        allow_inf_nan=False,
        frozen=True,
        defer_build=True,
    )

    @classmethod
    def from_json(cls, data: bytes | str) -> Self:
        return cls.from_wire(decode(data))

    @classmethod
    def from_wire(cls, fields: object) -> Self:
        try:
            return cls.model_validate(fields, by_name=False)
        except ValidationError:
            # Pydantic's own text quotes the input, which must stay out of logs.
            raise Invalid(f"The data is not a valid {cls.__name__.lower()}.") from None

    def to_wire(self) -> dict[str, Any]:
        """Write the fields that are present. Official readers discard a record that says `null`."""
        fields = type(self).model_fields
        present = {
            field.alias or name: _plain(value)
            for name, field in fields.items()
            if self._writes(name, value := getattr(self, name))
        }
        return {**(self.model_extra or {}), **present}

    def to_json(self) -> str:
        return encode(self.to_wire()).decode()

    def _writes(self, field: str, value: object) -> bool:
        return value is not None


def _plain(value: object) -> object:
    # Not `model_dump`, which cannot write a key that holds a lone surrogate.
    if isinstance(value, WireModel):
        return value.to_wire()
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
