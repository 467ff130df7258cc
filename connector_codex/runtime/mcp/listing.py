"""The `[mcp_servers.NAME]` tables of the config file, in Codex's own form.

As in Codex, an unknown key is logged and ignored. But one that looks like a misspelt restriction is
refused, or every sender would get what the operator meant to withhold.
"""

import os
import re
from difflib import get_close_matches
from itertools import pairwise
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

import structlog
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from connector_codex.errors import SetupError
from connector_codex.runtime.config import secrets
from connector_codex.settings import CodexSettings

log = structlog.get_logger()

Mode = Literal["auto", "writes", "prompt", "approve"]
Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Header = Annotated[str, Field(pattern=r"^[ -~]*$")]

_ONLY_WITH = {
    "command": {"args", "cwd", "env", "env_vars"},
    "url": {"bearer_token_env_var", "http_headers", "env_http_headers"},
}
_RESTRICTIONS = (
    *("enabled", "enabled_tools", "disabled_tools", "tools"),
    *("default_tools_approval_mode", "approval_mode"),
)


def _variable_name(entry: object) -> object:
    """Read an entry of `env_vars`, which may also be a table such as `{name = "TOKEN"}`."""
    if isinstance(entry, dict) and entry.get("source", "local") == "local":
        return entry.get("name")
    return entry


class _Table(BaseModel, extra="allow", strict=True, frozen=True, defer_build=True):
    @model_validator(mode="after")
    def _has_no_misspelt_restriction(self) -> Self:
        for key in self.model_extra or {}:
            if nearest := get_close_matches(key, _RESTRICTIONS, n=1, cutoff=0.75):
                raise ValueError(f"{key!r} is no key here. The nearest key is `{nearest[0]}`")
        return self


class ToolRule(_Table, frozen=True):
    approval_mode: Mode | None = None


class Listing(_Table, frozen=True):
    command: Word | None = None
    args: list[Word] = []
    cwd: Word | None = None
    env: dict[str, Word] = {}
    env_vars: list[Annotated[str, BeforeValidator(_variable_name)]] = []
    url: str | None = None
    bearer_token_env_var: str | None = None
    http_headers: dict[str, Header] = {}
    env_http_headers: dict[str, str] = {}
    enabled: bool = True
    required: bool = False
    startup_timeout_sec: PositiveFloat = 30
    tool_timeout_sec: Annotated[float, Field(gt=0, le=24 * 3600)] = 60
    enabled_tools: list[str] | None = None
    disabled_tools: list[str] = []
    default_tools_approval_mode: Mode = "auto"
    tools: dict[str, ToolRule] = {}

    @model_validator(mode="before")
    @classmethod
    def _takes_milliseconds(cls, table: object) -> object:
        match table:
            case {"startup_timeout_ms": int(milliseconds), **rest}:
                return {"startup_timeout_sec": milliseconds / 1000, **rest}
        return table

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("it needs either `command` or `url`")
        other = "url" if self.command else "command"
        if stray := sorted(self.model_fields_set & _ONLY_WITH[other]):
            raise ValueError(f"`{stray[0]}` is for a server with a `{other}`")
        if self.url and urlsplit(self.url).scheme not in ("http", "https"):
            raise ValueError("`url` must start with http:// or https://")
        if self.default_tools_approval_mode == "approve":
            raise ValueError(
                "senders would get every tool that it ever adds. Approve each by name instead, "
                'as in tools.NAME.approval_mode = "approve"'
            )
        return self

    def offers(self, tool: str) -> bool:
        is_enabled = self.enabled_tools is None or tool in self.enabled_tools
        return is_enabled and tool not in self.disabled_tools

    def needs_approval(self, tool: str, *, only_reads: bool) -> bool:
        rule = self.tools.get(tool)
        mode = (rule and rule.approval_mode) or self.default_tools_approval_mode
        return mode == "prompt" or not (mode == "approve" or only_reads)

    @property
    def variables(self) -> list[str]:
        """The names of the peer's variables that the server is given."""
        named = (*self.env_vars, self.bearer_token_env_var, *self.env_http_headers.values())
        return [name for name in named if name]

    @property
    def environment(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.env_vars if name in os.environ} | self.env

    @property
    def headers(self) -> dict[str, str]:
        named = self.env_http_headers.items()
        found = {header: os.environ.get(name, "").strip() for header, name in named}
        if token := os.environ.get(self.bearer_token_env_var or "", "").strip():
            found["Authorization"] = f"Bearer {token}"
        return self.http_headers | {header: value for header, value in found.items() if value}

    @property
    def named_values(self) -> list[tuple[str, str]]:
        """Every value that the server is given, with the name or flag that it comes under."""
        words = [part for word in self.args for part in _flag_and_value(word)]
        flags = [(a if a.startswith("-") else "", b) for a, b in pairwise(["", *words])]
        return [*self.environment.items(), *self.headers.items(), *flags, ("", self.url or "")]

    @property
    def secrets(self) -> set[str]:
        return secrets.of_named_values(self.named_values)


def read_listings(settings: CodexSettings) -> dict[str, Listing]:
    """Check and return the tables of the servers that are enabled."""

    def fault(name: str, what: str) -> SetupError:
        return SetupError(
            f"[mcp_servers.{name}] cannot be used: {what}", f"Fix it in {settings.config_file}."
        )

    listings = {}
    for name, table in settings.mcp_servers.items():
        if isinstance(table, dict) and table.get("enabled") is False:
            continue
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            raise fault(ascii(name), "a server's name takes only letters, digits, - and _")
        try:
            listings[name] = Listing.model_validate(table)
        except ValidationError as error:
            raise fault(name, _mistake(error)) from None
        rules = listings[name].tools.values()
        if unknown := [key for each in (listings[name], *rules) for key in each.model_extra or {}]:
            log.warning("mcp.keys_ignored", server=name, keys=unknown)
    return listings


def _flag_and_value(word: str) -> list[str]:
    return word.split("=", 1) if re.match(r"[\w-]+=", word) else [word]


def _mistake(error: ValidationError) -> str:
    """Describe the first mistake. The error's own text would quote values, which may be secret."""
    first = error.errors()[0]
    place = [str(step) for step in first["loc"]]
    if first["type"] == "model_type":
        return f"{f'`{place[-1]}`' if place else 'it'} must be a table"
    what = first["msg"].removeprefix("Value error, ")
    return f"`{'.'.join(place)}`: {what}" if place else what
