"""Giving a command its flags in groups, filled in from the config file."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import typer
from typer.core import TyperGroup, TyperOption

from connector_codex.cli.config.file import ConfigFile, key_of
from connector_codex.errors import SetupError

_ADDED_UP = ("protect", "opt")
"""`scripts/run` and the launcher give these, and must not displace the file's."""
_ONLY_FOR_THE_PEER = {"chat": "creds", "ask": "creds"}
"""Credentials are one inbox, so a person who used the peer's would take its messages."""


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Flags that several commands share. Each field of a subclass is a key of the config file."""

    config: ConfigFile = field(default_factory=ConfigFile)
    filed: frozenset[str] = frozenset()
    """The fields whose values are the file's."""

    def typed(self) -> Self:
        """Without what the file says, for a setting where a variable comes in between."""
        defaults = {name: getattr(type(self), name) for name in self.filed}
        return replace(self, filed=frozenset(), **defaults)


def absolute(text: str | Path) -> Path:
    """Links are kept: credentials are often renewed by pointing one at a new file."""
    if not str(text).strip():
        raise typer.BadParameter("the path is empty")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise SetupError(f"{text} is in an unknown user's home folder. Check the path.") from None


def _for_every_command(
    *,
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A TOML file whose keys are the flags' names. Flags and variables outrank it.",
            parser=absolute,
            show_default="config.toml in your cotal-codex config folder",
        ),
    ] = None,
) -> None: ...


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of a command's dataclass parameters as if they were its own."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    flat = [p for name, p in own.items() if name not in groups]
    for group in groups.values():
        flat += [inspect.signature(group).parameters[name] for name in _flags_in(group)]
    flat += inspect.signature(_for_every_command).parameters.values()
    shared = [name for g in groups.values() if issubclass(g, Flags) for name in _flags_in(g)]

    @functools.wraps(command)
    def regroup(context: typer.Context, config: Path | None, **values: Any) -> None:
        file = ConfigFile.read(config)
        filed = _fill_in(values, file, context, shared)
        for name, group in groups.items():
            given = {flag: values.pop(flag) for flag in _flags_in(group)}
            origin = {"config": file, "filed": filed.intersection(given)}
            values[name] = group(**given, **origin if issubclass(group, Flags) else {})
        command(**values)

    regroup.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regroup.__annotations__ = {p.name: p.annotation for p in flat}
    return regroup


def _fill_in(
    values: dict[str, Any], file: ConfigFile, context: typer.Context, shared: Collection[str]
) -> frozenset[str]:
    """Give the flags that were left out the file's values. Returns their names."""
    root, command = context.find_root().command, context.command.name or ""
    assert isinstance(root, TyperGroup)
    entries = file.checked(
        [key_of(name) for group in Flags.__subclasses__() for name in _flags_in(group)],
        {name: _options(each) for name, each in root.commands.items()},
    )
    filed = set()
    for key, option in _options(context.command).items():
        name = option.name
        is_shared = name in shared and name != _ONLY_FOR_THE_PEER.get(command)
        written = entries.get(command, {}).get(key, entries.get(key) if is_shared else None)
        if written is None:
            continue
        value = file.parse(written, option, context)
        source = context.get_parameter_source(name)
        if source and source.name == "DEFAULT":
            values[name] = value
            filed.add(name)
        elif name in _ADDED_UP:
            values[name] = [*(value or ()), *values[name]]
    return frozenset(filed)


def _flags_in(group: Any) -> list[str]:
    return [each.name for each in fields(group) if not each.kw_only]


def _options(command: Any) -> dict[str, TyperOption]:
    options = (each for each in command.params if isinstance(each, TyperOption))
    return {key_of(each.opts[0]): each for each in options if each.name != "config"}
