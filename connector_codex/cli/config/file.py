"""The operator's config file, whose keys are the names of flags.

A flag that several commands share is a key at the top. Any flag of one command is a key in that
command's table, such as `[ask]`.
"""

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import typer
from typer.core import TyperOption

from connector_codex.errors import SetupError
from connector_codex.folders import config_root
from connector_codex.text import reworded

SERVERS = "mcp_servers"
"""The one key that is no flag."""
MAX_SIZE = 2**20


@dataclass(frozen=True)
class ConfigFile:
    path: Path | None = None
    entries: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, named: Path | None) -> Self:
        """The file that `--config` names, or else the user's own if there is one."""
        path = named or config_root() / "config.toml"
        if not (named or path.exists() or path.is_symlink()):
            return cls()
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_SIZE + 1)
            if len(text) > MAX_SIZE:
                raise SetupError(f"The config file {path} is over 1 MB", "Check the path.")
            return cls(path, tomllib.loads(text))
        except OSError as error:
            raise SetupError(f"Cannot read the config file {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise SetupError(f"The config file {path} is not UTF-8. Save it as UTF-8.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise cls(path).fault(f"it is not valid TOML: {error}") from None

    @property
    def servers(self) -> Mapping[str, object]:
        servers = self.entries.get(SERVERS, self.entries.get(key_of(SERVERS), {}))
        if not isinstance(servers, dict):
            raise self.fault(f"`{SERVERS}` must hold tables: [{SERVERS}.NAME]")
        return servers

    def fault(self, what: str) -> SetupError:
        return SetupError(f"Fix the config file {self.path}: {what.rstrip('.')}.")

    def located(self, text: str) -> str:
        """A relative path starts at the file. The current folder may be a sender's to write."""
        is_relative = self.path and text.strip() and not text.startswith("~")
        return str(self.path.parent / text) if self.path and is_relative else text

    def checked(
        self, shared: Collection[str], commands: Mapping[str, Collection[str]]
    ) -> dict[str, Any]:
        """The entries under their flags' names. `commands` has the flags of each command."""
        tables = {name: self.entries[name] for name in commands if name in self.entries}
        rest = {k: v for k, v in self.entries.items() if k not in tables}
        for key in rest:
            homes = [name for name, flags in commands.items() if key_of(key) in flags]
            if homes and key_of(key) not in shared:
                raise self.fault(f"`{key}` belongs under a command, such as [{homes[0]}]")
        entries = self._known(rest, [*shared, SERVERS], also=commands)
        for name, table in tables.items():
            if not isinstance(table, dict):
                raise self.fault(f"`{name}` must be a table: [{name}]")
            entries[name] = self._known(table, commands[name], where=f" under [{name}]")
        return entries

    def parse(self, value: object, option: TyperOption, context: typer.Context) -> Any:
        """What the flag would make of the same words."""
        key = key_of(option.opts[0])
        if option.is_flag:
            if not isinstance(value, bool):
                raise self.fault(f"`{key}` must be true or false, without quotes")
            return value
        items = value if option.multiple and isinstance(value, list) else [value]
        if any(type(item) not in (str, int, float) or "\0" in str(item) for item in items):
            expected = 'a list such as ["a", "b"]' if option.multiple else "one text or number"
            raise self.fault(f"`{key}` must be {expected}")
        words = [str(item) for item in items]
        if option.type_descriptor.item_type is Path:
            words = [self.located(word) for word in words]
        try:
            parsed = option.process_value(context, words if option.multiple else words[0])
        except (typer.BadParameter, SetupError) as error:
            raise self.fault(f"`{key}`: {reworded(str(error))}") from None
        if not all(map(str.strip, words)):
            raise self.fault(f"`{key}` is blank. Give it a value, or take it out")
        return parsed

    def _known(
        self,
        table: Mapping[str, Any],
        keys: Collection[str],
        *,
        also: Collection[str] = (),
        where: str = "",
    ) -> dict[str, Any]:
        spelled = {key_of(key): key for key in keys}
        known = {}
        for written, value in table.items():
            if (key := spelled.get(key_of(written))) is None:
                nearest = get_close_matches(written.lower(), [*keys, *also], n=1, cutoff=0)
                hint = f". The nearest key is `{nearest[0]}`" if nearest else ""
                raise self.fault(f"{written!r}{where} is no key{hint}")
            if key in known:
                raise self.fault(f"`{key}`{where} is there twice")
            known[key] = value
        return known


def key_of(name: str) -> str:
    """`--allow-host` and `allow_host` are both `allow-host`."""
    return name.lstrip("-").replace("_", "-")
