"""The flags that several commands share, in groups."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

import mesh
from connector_codex.cli.config.groups import Flags, absolute
from connector_codex.cli.config.variables import channels, split
from connector_codex.settings import (
    SIZE_UNITS,
    ApprovalMode,
    CodexSettings,
    Limits,
    WorkspaceMode,
    spell_size,
)

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_AGES = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6}
_SMALLEST = 4 * 2**20


class LogFormat(StrEnum):
    CONSOLE = "console"
    JSON = "json"


def duration(text: str, *, bare_unit: str) -> float:
    """Seconds."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smh]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a duration such as 90s, 45m or 2h")
    return float(match[1]) * _SECONDS[match[2] or bare_unit]


def age(text: str) -> float:
    """Seconds. It takes no bare number and no `m`: a wrong guess at either could delete a lot."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s|min|[hdw])", text.strip().lower())
    if not match or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not an age such as 30min, 12h, 90d or 4w")
    return float(match[1]) * _AGES[match[2]]


def _tokens(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([km]?)", re.sub("[,_]", "", text).lower())
    if not match or (count := round(float(match[1]) * _MULTIPLES[match[2]])) < 1:
        raise typer.BadParameter(f"{text!r} is not a number of tokens such as 500000, 500k or 20M")
    return count


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match or (size := int(float(match[1]) * SIZE_UNITS[match[2]])) < _SMALLEST:
        least = spell_size(_SMALLEST)
        raise typer.BadParameter(f"{text!r} is not a size such as 500M or 20G, of {least} or more")
    return size


def _host(text: str) -> str:
    name = text.strip().lower().removesuffix(".")
    if not re.fullmatch(r"(\*\.)?([a-z0-9_-]+\.)*[a-z0-9_-]+", name):
        raise typer.BadParameter(
            f"{text!r} is not a host's name such as example.com or *.example.com, with no port or "
            "path. For every host, use --network"
        )
    return name


@dataclass(frozen=True)
class Listen:
    host: str
    port: int


def _listen(text: str) -> Listen:
    with suppress(ValueError):
        url = urlsplit(f"//{text.strip()}")
        if url.hostname and url.port and url.netloc == text.strip() and "@" not in text:
            return Listen(url.hostname, url.port)
    raise typer.BadParameter(f"{text!r} is not HOST:PORT, such as 0.0.0.0:4222 or [::1]:4222")


def _identity(text: str) -> str:
    if not (mesh.is_principal(text) or (mesh.is_owner(text) and text != "local")):
        raise typer.BadParameter(
            f"{text!r} is not a principal (OWNER.ACTOR) or a u_… owner. Anyone can take a name, "
            "and `local` is everyone; `cotal-codex who` lists principals"
        )
    return text


def _as_for(use: Callable[[str], object]) -> Callable[[str], str]:
    """`mesh` would refuse it later, when nobody knows which flag or file it came from."""

    def parse(text: str) -> str:
        try:
            use(text)
        except mesh.Invalid as error:
            raise typer.BadParameter(str(error)) from None
        return text

    return parse


_servers = _as_for(lambda text: [mesh.Access((each,), "any") for each in split(text)])
_channels = _as_for(lambda text: mesh.Member("any", channels=channels([text])))


def _options(panel: str) -> Callable[..., Any]:
    def option(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
        return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **more)

    return option


_mesh = _options("Mesh")
_hosting = _options("Hosting")
_card = _options("Identity")
_codex = _options("Codex")
_sandbox = _options("Sandbox")
_trust = _options("Who may ask")
_limit = _options("Limits and logs")


@dataclass(frozen=True)
class MeshFlags(Flags):
    server: Annotated[
        str | None, _mesh("URL", "The broker; several are split by commas.", parser=_servers)
    ] = None
    space: Annotated[str | None, _mesh("NAME", "The space.", show_default="main")] = None
    link: Annotated[
        str | None,
        _mesh(
            "cotal://…",
            "A join link. COTAL_LINK keeps its token out of `ps`.",
            parser=_as_for(mesh.Link.parse),
        ),
    ] = None
    creds: Annotated[Path | None, _mesh("FILE", "NATS credentials.", parser=absolute)] = None


@dataclass(frozen=True)
class UpFlags(Flags):
    headless: Annotated[
        bool, _hosting(None, "Serve until stopped, with no chat.", "--headless/--no-headless")
    ] = False
    listen: Annotated[
        Listen | None, _hosting("HOST:PORT", "Let other machines join here.", parser=_listen)
    ] = None
    tls_cert: Annotated[
        Path | None, _hosting("FILE", "Require TLS of them, with this PEM chain.", parser=absolute)
    ] = None
    tls_key: Annotated[
        Path | None, _hosting("FILE", "Its key, if that is not in the same file.", parser=absolute)
    ] = None


@dataclass(frozen=True)
class CardFlags(Flags):
    name: Annotated[
        str | None,
        _card("TEXT", "Display name.", parser=_as_for(mesh.Member), show_default="codex"),
    ] = None
    role: Annotated[
        str | None, _card("NAME", "Take this role's anycasts.", parser=_as_for(mesh.Role))
    ] = None
    channel: Annotated[
        list[str] | None, _card("NAME", "Read this channel. Repeatable.", parser=_channels)
    ] = None
    agent_file: Annotated[
        Path | None, _card("FILE", "A persona: card, channels, instructions.", parser=absolute)
    ] = None


@dataclass(frozen=True)
class CodexFlags(Flags):
    workspace: Annotated[
        Path | None,
        _sandbox("DIR", "Where Codex works.", parser=absolute, show_default="the current folder"),
    ] = None
    workspace_mode: Annotated[
        WorkspaceMode,
        _sandbox(
            "MODE",
            "copy (each conversation has its own), isolated (a copy of what is committed), "
            "shared (all edit your folder) or read-only.",
        ),
    ] = WorkspaceMode.COPY
    include: Annotated[
        list[Path] | None,
        _sandbox("PATH", "Copy this too, though git ignores it. Repeatable.", parser=absolute),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        _sandbox(
            "NAME",
            "Let commands reach it by HTTPS, as in `*.example.com`. Repeatable.",
            parser=_host,
        ),
    ] = None
    network: Annotated[
        bool, _sandbox(None, "Let commands use the whole network.", "--network/--no-network")
    ] = False
    max_disk: Annotated[
        int | None,
        _sandbox(
            "SIZE",
            "What a conversation may add.",
            parser=_size,
            show_default=spell_size(CodexSettings.max_disk),
        ),
    ] = None
    max_memory: Annotated[
        int | None,
        _sandbox(
            "SIZE",
            "For a conversation's commands.",
            parser=_size,
            show_default=spell_size(CodexSettings.max_memory),
        ),
    ] = None
    allow_read: Annotated[
        list[Path] | None, _sandbox("PATH", "Let commands read it. Repeatable.", parser=absolute)
    ] = None
    allow_write: Annotated[
        list[Path] | None, _sandbox("PATH", "Let commands write it. Repeatable.", parser=absolute)
    ] = None
    protect: Annotated[
        list[Path] | None,
        _sandbox(
            "PATH", "Let no sender's work change this in your folder. Repeatable.", parser=absolute
        ),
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
    profile: Annotated[
        str | None, _codex("NAME", "Lay NAME.config.toml over config.toml, as Codex does.")
    ] = None
    model: Annotated[str | None, _codex("NAME", "Replaces the profile's model.")] = None
    effort: Annotated[str | None, _codex("LEVEL", "Reasoning effort, such as low or high.")] = None
    opt: Annotated[
        list[str] | None, _codex("KEY=VALUE", "A model or provider setting. Repeatable.")
    ] = None
    hooks: Annotated[Path | None, _codex("FILE", "A hooks.json to trust.", parser=absolute)] = None
    skills: Annotated[
        list[Path] | None, _codex("DIR", "Offer the skills in it too. Repeatable.", parser=absolute)
    ] = None


@dataclass(frozen=True)
class TrustFlags(Flags):
    allow_from: Annotated[
        list[str] | None,
        _trust("ID", "Hear only this principal or u_… owner. Repeatable.", parser=_identity),
    ] = None
    operator: Annotated[
        list[str] | None, _trust("ID", "Who may approve. Repeatable.", parser=_identity)
    ] = None
    approvals: Annotated[
        ApprovalMode,
        _trust(None, "Whether an operator is asked about an unlisted host, or a tool that writes."),
    ] = ApprovalMode.NEVER


@dataclass(frozen=True)
class RunFlags(Flags):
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
    tokens_per_day: Annotated[
        int | None, _limit("N", "For the whole peer, such as 20M. Days are UTC.", parser=_tokens)
    ] = None
    sender_tokens_per_day: Annotated[
        int | None, _limit("N", "For each sender.", parser=_tokens)
    ] = None
    prune_older_than: Annotated[
        float | None, _limit("AGE", "Run `prune` daily with this age, such as 90d.", parser=age)
    ] = None
    events: Annotated[
        bool | None,
        _mesh(None, "Show work on Cotal's dashboard, and let editors in.", "--events/--no-events"),
    ] = None
    log_format: Annotated[
        LogFormat | None, _limit(None, "How to log.", show_default="console on a terminal")
    ] = None


@dataclass(frozen=True)
class JoinFlags:
    """All those of `join`. The operator's commands take them too, so as to find the same peer."""

    where: MeshFlags
    card: CardFlags
    codex: CodexFlags
    trust: TrustFlags
    run: RunFlags
