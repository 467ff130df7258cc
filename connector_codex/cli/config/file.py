"""The operator's config file, whose keys are the names of flags.

A flag that several commands share is a key at the top. Any flag of one command is a key in that
command's table, such as `[ask]`.
"""

import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, TypeVar, get_args, get_origin, get_type_hints

import cyclopts

from connector_codex.cli.config.flags import COMMAND_FLAGS, COMMON, SHARED_GROUPS, Flags
from connector_codex.errors import SetupError
from connector_codex.folders import config_root

F = TypeVar("F", bound=Flags)

SERVERS = "mcp_servers"
"""The key of the MCP servers' tables, which is the only one that is not a flag's name."""
MAX_SIZE = 2**20


@dataclass(frozen=True)
class ConfigFile:
    path: Path | None = None
    entries: Mapping[str, Any] = field(default_factory=dict, repr=False)
    started_by: str | None = None
    """`up` or `join`, for a command about that one's peer. Its table then counts as the top."""

    @classmethod
    def read(cls, named: Path | None) -> Self:
        """Read the file that `--config` names, or else the user's own if there is one."""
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

    def text(self, key: str, command: str) -> str:
        """Return one key as `command` would get it, without checking that command's others."""
        top, tables = self._checked()
        return str((top | tables.get(command, {})).get(key, ""))

    def fault(self, what: str) -> SetupError:
        return SetupError(f"Fix the config file {self.path}: {what.rstrip('.')}.")

    def flags(self, kind: type[F], command: str | None = None) -> F:
        """Return what the file says of `kind`: the keys at its top, under those for `command`."""
        top, tables = self._checked()
        inherited = {
            key for group in SHARED_GROUPS if issubclass(kind, group) for key in keys_of(group)
        }
        if command in ("chat", "ask"):
            # Credentials are one inbox, so a person who used the peer's would take its messages.
            inherited.remove("creds")
        top |= tables.get(self.started_by or "", {})
        entries = {key: value for key, value in top.items() if key in inherited}
        entries |= tables.get(command or "", {})
        return self._parse(kind, entries) if entries else kind()

    def _parse(self, kind: type[F], entries: dict[str, Any]) -> F:
        hints = {key_of(name): hint for name, hint in get_type_hints(kind).items()}
        for key, value in entries.items():
            self._check_type(key, value, hints[key])
        source = cyclopts.config.Dict(entries, source=str(self.path))
        parser = cyclopts.App(default_command=kind, default_parameter=COMMON, config=source)
        try:
            _, bound, _ = parser.parse_args(
                [], exit_on_error=False, print_error=False, verbose=False
            )
        except cyclopts.CycloptsError as error:
            said = str(error).replace(f" from {self.path}", "")
            raise self.fault(re.sub(r"for \[(\S+)\]", r"for `\1`", said, count=1)) from None
        for key, value in entries.items():
            if any(not str(item).strip() for item in _items(value)):
                raise self.fault(f"`{key}` is blank. Give it a value, or take it out")
        return kind(**bound.kwargs)

    def _check_type(self, key: str, value: object, hint: Any) -> None:
        """Refuse what Cyclopts would turn into text, such as `hooks = false`."""
        wanted, _ = get_args(hint)
        if wanted is bool:
            if not isinstance(value, bool):
                raise self.fault(f"`{key}` must be true or false, without quotes")
            return
        is_list = get_origin(wanted) is list
        items = _items(value) if is_list else [value]
        if any(type(item) not in (str, int, float) or "\0" in str(item) for item in items):
            expected = 'a list such as ["a", "b"]' if is_list else "one text or number"
            raise self.fault(f"`{key}` must be {expected}")

    def _checked(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """Return the keys at the top and each command's table, and refuse an unknown key."""
        shared = [key for group in SHARED_GROUPS for key in keys_of(group)]
        top, tables = {}, {}
        for key, value in self.entries.items():
            if key not in COMMAND_FLAGS:
                homes = [
                    name for name, kind in COMMAND_FLAGS.items() if key_of(key) in keys_of(kind)
                ]
                if homes and key_of(key) not in shared:
                    raise self.fault(f"`{key}` belongs under a command, such as [{homes[0]}]")
                top[key] = value
            elif isinstance(value, dict):
                tables[key] = self._known(
                    value, keys_of(COMMAND_FLAGS[key]), where=f" under [{key}]"
                )
            else:
                raise self.fault(f"`{key}` must be a table: [{key}]")
        return self._known(top, [*shared, SERVERS], also=COMMAND_FLAGS), tables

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
    """Spell a field or key as its flag is: `allow_host` is `allow-host`, `from_` is `from`."""
    return name.removesuffix("_").replace("_", "-")


def keys_of(kind: type[Flags]) -> list[str]:
    return [key_of(each.name) for each in fields(kind) if each.name != "config"]


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
