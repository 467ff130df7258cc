"""Checking an answer against the JSON Schema that it was asked to fit."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from connector_codex.errors import SetupError
from connector_codex.protocol import MAX_SCHEMA, RequestOptions


@dataclass(frozen=True)
class OutputSchema:
    """A JSON Schema. Codex passes it to the model, but checks neither it nor the answer."""

    source: str

    @classmethod
    def read(cls, path: Path) -> Self:
        from jsonschema import SchemaError, validators

        with path.open("rb") as file:
            content = file.read(10 * MAX_SCHEMA)
        try:
            schema = json.loads(content)
            source = json.dumps(schema, separators=(",", ":"))
            RequestOptions(output_schema=source)
            validators.validator_for(schema).check_schema(schema)
        except (json.JSONDecodeError, SchemaError) as error:
            cause = error.message if isinstance(error, SchemaError) else error
            raise SetupError(f"{path} is not a JSON Schema: {cause}", "Mend it.") from error
        except Exception as error:  # The validator trips over an odd schema in many ways.
            remedy = f"Give one JSON object, of at most {MAX_SCHEMA:,} characters."
            raise SetupError(f"{path} cannot be used as a schema", remedy) from error
        return cls(source)

    def checked(self, answer: str) -> str:
        """Return the answer as one line of JSON, or raise `ValueError` with why it does not fit."""
        from jsonschema import exceptions, validators
        from referencing import Registry

        schema = json.loads(self.source)
        kind = validators.extend(validators.validator_for(schema), {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]
        schema.pop("$schema", None)  # Or a `$ref` to the root would go back to the stock validator.
        # An empty registry, or a `$ref` would be fetched from wherever it points.
        validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
        try:
            value = json.loads(_without_fence(answer))
            error = exceptions.best_match(validator.iter_errors(value))
        except json.JSONDecodeError:
            raise ValueError("it is not JSON") from None
        except Exception as cause:  # A `$ref` can lead to anything, so any error is possible.
            raise ValueError(f"it cannot be checked ({str(cause)[:300]})") from None
        if error:
            raise ValueError(f"at {error.json_path}, {error.message[:300]}")
        return json.dumps(value, allow_nan=False)


def _without_fence(answer: str) -> str:
    """Strip a Markdown code fence that encloses the whole answer, as some models write one."""
    fenced = re.fullmatch(r"(`{3,9}|~{3,9})[ \w]*\r?\n(.*)\1", answer.strip(), re.DOTALL)
    return fenced[2] if fenced else answer


def _multiple_of(validator: Any, step: float, value: object, _: object) -> Iterator[Exception]:
    """Check `multipleOf` in decimals. In binary floats, 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")
