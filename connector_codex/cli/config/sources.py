"""A command's flags from each of its two sources: the command line, and the config file.

Most settings need only `merged`. The others have a variable or an agent file that ranks between
the two sources, or a secret that must stay with the source that gave it.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, TypeVar

from connector_codex.cli.config.file import ConfigFile
from connector_codex.cli.config.flags import Flags

F_co = TypeVar("F_co", bound=Flags, covariant=True)
F = TypeVar("F", bound=Flags)

_ADDED_UP = ("protect", "opt")
"""The lists that a flag adds to, since `scripts/run` and the launcher give them unasked."""


@dataclass(frozen=True)
class Sources(Generic[F_co]):
    typed: F_co
    from_file: F_co
    file: ConfigFile = field(default_factory=ConfigFile)
    command: str | None = None
    """The command whose table `from_file` includes."""

    @cached_property
    def merged(self) -> F_co:
        """The file's flags, with those of the command line laid over them."""
        stated = {name: value for name, value in vars(self.typed).items() if value is not None}
        for name in stated.keys() & _ADDED_UP:
            stated[name] = [*(getattr(self.from_file, name) or ()), *stated[name]]
        return replace(self.from_file, **stated)

    def ignoring_in_file(self, *names: str) -> "Sources[F_co]":
        return replace(self, from_file=replace(self.from_file, **dict.fromkeys(names)))

    def for_peer_of(self, started_by: str) -> "Sources[F_co]":
        """Read the file again, with the table of `up` or `join` beneath the command's own."""
        file = replace(self.file, started_by=started_by)
        return replace(self, from_file=file.flags(type(self.typed), self.command), file=file)


def with_config_file(command: str | None, typed: F) -> Sources[F]:
    file = ConfigFile.read(typed.config)
    return Sources(typed, file.flags(type(typed), command), file, command)
