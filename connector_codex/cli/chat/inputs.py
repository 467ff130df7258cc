"""What `ask` reads besides its arguments: stdin, and a schema for the answer."""

import codecs
import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import anyio

from connector_codex.cli.chat.enclosures import Enclosure
from connector_codex.errors import SetupError
from connector_codex.protocol import MAX_ATTACHED, MAX_SCHEMA, Wishes, image_type
from connector_codex.system.tasks import background

PATIENCE = 1
"""Seconds before saying that stdin has not ended."""


async def piped_in() -> str | Enclosure:
    """All of stdin: text, or an image. A terminal gives nothing."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""

    async def explain() -> None:
        await anyio.sleep(PATIENCE)
        print("Waiting for stdin to end. To send nothing from it, add </dev/null.", file=sys.stderr)

    async with background() as tasks:
        tasks.start_soon(explain)
        content = await _read_stdin()
    if len(content) > MAX_ATTACHED:
        raise SetupError(f"Stdin holds more than {MAX_ATTACHED // 10**6} MB", "Send less.")
    if image_type(content):
        return Enclosure.of("stdin", content)
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise SetupError("Stdin is neither text nor an image", "Send it with --file.")
    return text.replace("\r\n", "\n")


async def _read_stdin() -> bytes:
    """With no thread, which would keep the process alive after a timeout or a signal."""
    content = bytearray()
    while len(content) <= MAX_ATTACHED:
        with suppress(PermissionError):  # A plain file cannot be polled, and never blocks.
            await anyio.wait_readable(0)
        if not (chunk := os.read(0, 2**16)):
            break
        content += chunk
    return bytes(content)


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
            Wishes(output_schema=source)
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
