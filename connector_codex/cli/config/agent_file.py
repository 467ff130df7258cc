"""Agent files: a YAML mapping between `---` lines, then the instructions in Markdown."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from connector_codex.errors import SetupError
from connector_codex.settings import DEFAULT_NAME

T = TypeVar("T")

_LAYOUT = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_RETIRED = {"channels": "subscribe", "publish": "allowPublish"}
_FOR_THE_LAUNCHER = ("agent", "owner", "endpoints", "eventPayloads")


@dataclass(frozen=True, kw_only=True)
class Persona:
    """Who a peer is. The defaults are those of one that has no agent file."""

    name: str = DEFAULT_NAME
    role: str | None = None
    kind: str = "agent"
    description: str | None = None
    tags: tuple[str, ...] = ()
    subscribe: tuple[str, ...] | None = None
    allow_subscribe: tuple[str, ...] | None = None
    allow_publish: tuple[str, ...] | None = None
    quiet: tuple[str, ...] = ()
    muted: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    model: str | None = None
    variant: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    meta: dict[str, str] = field(default_factory=dict)
    body: str = ""
    path: Path | None = None

    def overridden(self, **values: Any) -> "Persona":
        """Return a copy with each of `values` that is not None. An empty list counts."""
        return replace(self, **{key: value for key, value in values.items() if value is not None})


def read_agent_file(path: Path) -> Persona:
    try:
        return replace(_parse(path.read_text(encoding="utf-8-sig")), path=path)
    except OSError as error:
        raise SetupError(f"Cannot read the agent file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"The agent file {path} is not UTF-8. Save it as UTF-8.") from None
    except ValueError as error:
        raise SetupError(f"Fix the agent file {path}: {error}.") from None


def _parse(text: str) -> Persona:
    layout = _LAYOUT.fullmatch(text)
    if not layout:
        raise ValueError("it must start with its settings between two `---` lines")
    header = _load(layout[1], first_line=text.count("\n", 0, layout.start(1)) + 1)
    for old, new in _RETIRED.items():
        if old in header:
            raise ValueError(f"`{old}` is retired; use `{new}`")
    take_text = partial(_take, header, kind=str, expected="be text")
    take_list = partial(_take, header, kind=tuple[str, ...], expected="be a list such as [a, b]")
    if not (name := take_text("name")):
        raise ValueError("it needs a `name`")
    return Persona(
        name=name,
        role=take_text("role"),
        kind=take_text("kind") or Persona.kind,
        description=take_text("description"),
        tags=take_list("tags") or (),
        subscribe=take_list("subscribe"),
        allow_subscribe=take_list("allowSubscribe") or None,
        allow_publish=take_list("allowPublish") or (),
        quiet=take_list("quiet") or (),
        muted=take_list("muted") or (),
        capabilities=take_list("capabilities") or (),
        model=take_text("model"),
        variant=take_text("variant"),
        options=_take(header, "launchOptions", dict[str, str], "map each key to one value") or {},
        meta={k: v for k, v in header.items() if isinstance(v, str) and k not in _FOR_THE_LAUNCHER},
        body=layout[2].strip(),
    )


def _load(source: str, first_line: int) -> dict[str, Any]:
    try:
        # The base loader keeps every scalar a string: a channel may be called `no` or `2026`.
        header = yaml.load(source, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        raise ValueError(f"line {line} is not valid YAML ({error.problem})") from None
    except yaml.YAMLError as error:
        raise ValueError(f"its settings are not valid YAML ({error})") from None
    if not isinstance(header, dict):
        raise ValueError("its settings must be `key: value` lines")
    return {key: value for key, value in header.items() if value not in ("", "~", "null")}


def _take(header: dict[str, Any], key: str, kind: type[T], expected: str) -> T | None:
    try:
        return TypeAdapter(kind).validate_python(header.pop(key)) if key in header else None
    except ValidationError:
        raise ValueError(f"`{key}` must {expected}") from None
