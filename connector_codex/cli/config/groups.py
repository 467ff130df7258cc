"""Giving a command its flags in groups, filled in from the config file."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import typer
from typer.core import TyperGroup, TyperOption

from connector_codex.cli.config.file import ConfigFile, key_of
from connector_codex.errors import SetupError

Owner = Callable[..., object]
"""A command, or a group of flags."""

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
    found = [*_flags_of(command)]
    flat = [
        *(flag for _, flag in found),
        *inspect.signature(_for_every_command).parameters.values(),
    ]
    shared = [flag.name for owner, flag in found if owner in Flags.__subclasses__()]

    @functools.wraps(command)
    def regroup(context: typer.Context, config: Path | None, **values: Any) -> None:
        file = ConfigFile.read(config)
        filed = _fill_in(values, file, context, shared)

        def call(owner: Owner) -> object:
            given = {
                p.name: call(p.annotation) if _is_a_group(p) else values[p.name]
                for p in _parameters(owner)
            }
            origin = {"config": file, "filed": filed.intersection(given)}
            return owner(**given, **origin if owner in Flags.__subclasses__() else {})

        call(command)

    regroup.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regroup.__annotations__ = {p.name: p.annotation for p in flat}
    return regroup


def _flags_of(owner: Owner) -> Iterator[tuple[Owner, inspect.Parameter]]:
    """Each with the group that declares it. Its own come first, since one may have no default."""
    for each in sorted(_parameters(owner), key=_is_a_group):
        yield from _flags_of(each.annotation) if _is_a_group(each) else [(owner, each)]


def _parameters(owner: Owner) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(owner).parameters.values() if p.kind != p.KEYWORD_ONLY]


def _is_a_group(parameter: inspect.Parameter) -> bool:
    return is_dataclass(parameter.annotation)


def _fill_in(
    values: dict[str, Any], file: ConfigFile, context: typer.Context, shared: Collection[str]
) -> frozenset[str]:
    """Give the flags that were left out the file's values. Returns their names."""
    root, command = context.find_root().command, context.command.name or ""
    assert isinstance(root, TyperGroup)
    entries = file.checked(
        [key_of(p.name) for group in Flags.__subclasses__() for p in _parameters(group)],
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


def _options(command: Any) -> dict[str, TyperOption]:
    options = (each for each in command.params if isinstance(each, TyperOption))
    return {key_of(each.opts[0]): each for each in options if each.name != "config"}
