"""Checking an answer against the JSON Schema that it was asked to fit."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from connector_codex.errors import SetupError
from connector_codex.protocol import MAX_SCHEMA, RequestOptions


@dataclass(frozen=True)
class OutputSchema:
    """Codex passes a schema to the model, but checks neither it nor the answer."""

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
        """The answer as one line of JSON. Raises `ValueError`, with the reason, if it is unfit."""
        from jsonschema import exceptions, validators
        from referencing import Registry

        schema = json.loads(self.source)
        kind = validators.validator_for(schema)
        # An empty registry, or a `$ref` would be fetched from wherever it points.
        validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
        try:
            value = json.loads(answer)
            error = exceptions.best_match(validator.iter_errors(value))
        except json.JSONDecodeError:
            raise ValueError("it is not JSON") from None
        except Exception as cause:  # As above: a `$ref` can lead to anything.
            raise ValueError(f"it cannot be checked ({str(cause)[:300]})") from None
        if error:
            raise ValueError(f"at {error.json_path}, {error.message[:300]}")
        return json.dumps(value, allow_nan=False)
