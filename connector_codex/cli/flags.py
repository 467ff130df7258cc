"""The flags that several commands share, in groups."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import mesh
from connector_codex.errors import SetupError
from connector_codex.settings import Approvals, Limits, WorkspaceMode

_SECONDS = {"s": 1, "m": 60, "h": 3600}


class LogFormat(StrEnum):
    CONSOLE = "console"
    JSON = "json"


def absolute(text: str | Path) -> Path:
    """Links are kept: credentials are often renewed by pointing one at a new file."""
    if not str(text).strip():
        raise typer.BadParameter("the path is empty")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise SetupError(f"{text} is in an unknown user's home folder. Check the path.") from None


def duration(text: str, *, bare_unit: str) -> float:
    """Seconds."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smh]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a duration such as 90s, 45m or 2h")
    return float(match[1]) * _SECONDS[match[2] or bare_unit]


def _identity(text: str) -> str:
    if not (mesh.is_principal(text) or (mesh.is_owner(text) and text != "local")):
        raise typer.BadParameter(
            f"{text!r} is not a principal (OWNER.ACTOR) or a u_… owner. Anyone can take a name, "
            "and `local` is everyone; `cotal-codex who` lists principals"
        )
    return text


def _options(panel: str) -> Callable[..., Any]:
    def option(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
        return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **more)

    return option


_mesh = _options("Mesh")
_card = _options("Identity")
_codex = _options("Codex")
_sandbox = _options("Sandbox")
_trust = _options("Who may ask")
_limit = _options("Limits and logs")


@dataclass(frozen=True)
class MeshFlags:
    server: Annotated[str | None, _mesh("URL", "The broker; several are split by commas.")] = None
    space: Annotated[str | None, _mesh("NAME", "The space.", show_default="main")] = None
    link: Annotated[
        str | None, _mesh("cotal://…", "A join link. COTAL_LINK keeps its token out of `ps`.")
    ] = None
    creds: Annotated[Path | None, _mesh("FILE", "NATS credentials.", parser=absolute)] = None


@dataclass(frozen=True)
class CardFlags:
    name: Annotated[str | None, _card("TEXT", "Display name.", show_default="codex")] = None
    role: Annotated[str | None, _card("NAME", "Take this role's anycasts.")] = None
    channel: Annotated[list[str] | None, _card("NAME", "Read this channel. Repeatable.")] = None
    agent_file: Annotated[
        Path | None, _card("FILE", "A persona: card, channels, instructions.", parser=absolute)
    ] = None


@dataclass(frozen=True)
class CodexFlags:
    workspace: Annotated[
        Path | None,
        _sandbox("DIR", "Where Codex works.", parser=absolute, show_default="the current folder"),
    ] = None
    workspace_mode: Annotated[
        WorkspaceMode,
        _sandbox("MODE", "shared, isolated (a checkout for each scope) or read-only."),
    ] = WorkspaceMode.SHARED
    network: Annotated[bool, _sandbox(None, "Let commands use the network.", "--network")] = False
    allow_read: Annotated[
        list[Path] | None, _sandbox("PATH", "Let commands read it. Repeatable.", parser=absolute)
    ] = None
    allow_write: Annotated[
        list[Path] | None, _sandbox("PATH", "Let commands write it. Repeatable.", parser=absolute)
    ] = None
    protect: Annotated[
        list[Path] | None,
        _sandbox("PATH", "Keep this part of the workspace read-only. Repeatable.", parser=absolute),
    ] = None
    env: Annotated[
        list[str] | None, _sandbox("NAME", "Let commands see this variable. Repeatable.")
    ] = None
    state_dir: Annotated[
        Path | None, _codex("DIR", "Journal, identity and Codex's private home.", parser=absolute)
    ] = None
    codex_bin: Annotated[Path | None, _codex("FILE", "The Codex to run.", parser=absolute)] = None
    codex_home: Annotated[
        Path | None,
        _codex("DIR", "Your profile: login, model.", parser=absolute, show_default="~/.codex"),
    ] = None
    model: Annotated[str | None, _codex("NAME", "Replaces the profile's model.")] = None
    effort: Annotated[str | None, _codex("LEVEL", "Reasoning effort, such as low or high.")] = None
    opt: Annotated[
        list[str] | None, _codex("KEY=VALUE", "A model or provider setting. Repeatable.")
    ] = None
    hooks: Annotated[Path | None, _codex("FILE", "A hooks.json to trust.", parser=absolute)] = None


@dataclass(frozen=True)
class TrustFlags:
    allow_from: Annotated[
        list[str] | None,
        _trust("ID", "Hear only this principal or u_… owner. Repeatable.", parser=_identity),
    ] = None
    operator: Annotated[
        list[str] | None, _trust("ID", "Who may approve. Repeatable.", parser=_identity)
    ] = None
    approvals: Annotated[
        Approvals, _trust(None, "Whether Codex may ask an operator to go beyond the sandbox.")
    ] = Approvals.NEVER


@dataclass(frozen=True)
class RunFlags:
    max_turns: Annotated[int, _limit("N", "Turns at once.", min=1)] = Limits.max_turns
    turns_per_hour: Annotated[int, _limit("N", "Turns an hour in one scope.", min=1)] = (
        Limits.turns_per_hour
    )
    turn_timeout: Annotated[
        float | None,
        _limit(
            "DURATION",
            "The longest turn: 90s, 45m, 2h. A bare number is minutes.",
            parser=functools.partial(duration, bare_unit="m"),
            show_default=f"{Limits.turn_timeout / 60:g}m",
        ),
    ] = None
    log_format: Annotated[
        LogFormat | None, _limit(None, "How to log.", show_default="console on a terminal")
    ] = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of a command's dataclass parameters as if they were its own."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    flat = [p for name, p in own.items() if name not in groups]
    for group in groups.values():
        flat += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def regroup(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    regroup.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regroup.__annotations__ = {p.name: p.annotation for p in flat}
    return regroup
