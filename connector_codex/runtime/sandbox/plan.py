"""What a sandbox holds, in terms that any launcher can carry out."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from connector_codex.runtime.sandbox.overlay import MountNamespace, Overlay
from connector_codex.system.processes import Invocation

Access = Literal["read", "write", "deny"]


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    """Where commands find the source."""
    access: Access
    """A folder or file that is denied looks empty, so that `grep -r` and `tar` still work."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that exists for a command, apart from the system's folders."""

    mounts: Sequence[Mount]
    """The nearest mount at or above a path decides. Of two at one place, the later does."""
    cwd: Path
    env: Mapping[str, str]
    links: Mapping[Path, Path] = field(default_factory=dict)
    """Symbolic links to make, each with its target."""
    network: bool = False
    """Whether commands have the host's whole network."""
    hosts: Sequence[str] = ()
    """The hosts that commands may reach without `network`."""
    max_file: int | None = None
    """The most bytes that a command may write to one file."""
    namespace: MountNamespace | None = None
    """Where the mounts' sources are looked up, if some of them are overlays."""
    overlays: Sequence[Overlay] = ()
    """More overlays, which `executor.start` mounts for the life of the sandbox."""


class Launcher(Protocol):
    """One system's way to carry out a plan."""

    @property
    def executor(self) -> Sequence[str]:
        """The command that starts `codex exec-server` inside."""

    @property
    def has_own_loopback(self) -> bool:
        """Whether our proxy can listen inside. If not, the launcher sees to a plan's hosts."""

    @property
    def remedy(self) -> str:
        """What the operator should do if a sandbox does not start."""

    def mount(self, source: Path, wanted_at: Path, access: Access) -> Mount:
        """Say where commands will find `source`. A launcher that cannot mount leaves it be."""

    def wrap(self, plan: Plan, argv: Sequence[str | Path]) -> AbstractContextManager[Invocation]:
        """Give the command that runs `argv` in a sandbox. It is valid until the block ends."""
