"""Reading Codex's files of settings and of variables, as Codex reads them."""

import os
import re
import tomllib
from io import StringIO
from pathlib import Path

from dotenv.parser import parse_stream

from connector_codex.app_server import Json
from connector_codex.runtime.faults import BadProfile

_REFERENCE = re.compile(r"\\(\$)|\$\{(\w+)\}|\$(\w+)")


def read_toml(path: Path, remedy: str) -> Json:
    """Read a file of settings. One that does not exist has none."""
    try:
        return tomllib.loads(_text(path, remedy))
    except tomllib.TOMLDecodeError as error:
        raise BadProfile(f"Cannot read {path}: {error}", remedy) from error


def read_dotenv(path: Path) -> tuple[dict[str, str], list[int]]:
    """Return a file's variables, and the numbers of the lines that Codex would skip too."""
    variables: dict[str, str] = {}
    skipped = []
    # A folder of that name is a virtual environment.
    text = "" if os.path.isdir(path) else _text(path, "Mend it, or move it away.")  # noqa: PTH112

    def expand(found: re.Match[str]) -> str:
        name = found[2] or found[3]
        return found[1] or variables.get(name, os.environ.get(name, ""))

    # The library's own expansion reaches into single quotes, and would change a key with a `$`.
    for line in parse_stream(StringIO(text)):
        written = line.original.string
        if line.key and line.value is not None and "\0" not in written:
            is_literal = written.partition("=")[2].lstrip().startswith("'")
            variables[line.key] = line.value if is_literal else _REFERENCE.sub(expand, line.value)
        elif line.key or line.error:
            skipped.append(line.original.line + written.removesuffix(written.lstrip()).count("\n"))
    return {k: v for k, v in variables.items() if not k.upper().startswith("CODEX_")}, skipped


def merge(base: Json, override: Json) -> Json:
    merged = dict(base)
    for key, value in override.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged


def table(config: Json, key: str) -> Json:
    """Return the table under `key`, or an empty one. Codex will complain of any other value."""
    return value if isinstance(value := config.get(key), dict) else {}


def leaves(config: Json, prefix: str = "") -> Json:
    """Flatten the settings, each under its dotted name."""
    found: Json = {}
    for key, value in config.items():
        is_table = isinstance(value, dict)
        found |= leaves(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return found


def without(config: Json, dotted: str) -> Json:
    """Copy the settings, leaving out the one with this dotted name."""
    return {
        key: without(value, dotted.removeprefix(f"{key}."))
        if isinstance(value, dict) and dotted.startswith(f"{key}.")
        else value
        for key, value in config.items()
        if key != dotted
    }


def _text(path: Path, remedy: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeError:
        raise BadProfile(f"Cannot read {path}: it is not UTF-8", "Save it as UTF-8.") from None
    except OSError as error:
        raise BadProfile(f"Cannot read {path}: {error.strerror}", remedy) from error
