"""The paths that are kept from senders, as one value.

    kind        for example                           a command      `apply`    with no review
    secret      a login, the state folder             cannot read    refuses    refuses
    trusted     --protect, a hook's script            cannot write   refuses    refuses
    installed   Codex, the peer, what is on PATH      cannot write   writes     refuses

`Protected.named_in` starts the value from the settings. `Codex` adds what its profile, hooks and
MCP servers name, and each workspace's `Policy` adds the rest for its folder: `policy.protected` is
the whole. `why_guarded` answers for the last column.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Self

import connector_codex
import mesh
from connector_codex.settings import CodexSettings
from connector_codex.system.paths import links_on_the_way, real, within

GUARDED_NAMES = frozenset(
    (".git", ".gitmodules", ".cotal", ".codex", ".agents", "agents.md", "agents.override.md")
)
"""Names that git, Cotal or Codex obey wherever they find them. A disk may ignore their case."""

_IMPORTED_AT_START = {*sys.stdlib_module_names, "sitecustomize", "usercustomize"}
_PLUGIN_METADATA = (".dist-info", ".egg-info")
"""A folder with such an ending can declare a plugin, which pydantic would load."""


@dataclass(frozen=True)
class Protected:
    """A path stands for all that lies beneath it, and need not exist."""

    secret: tuple[Path, ...] = ()
    trusted: tuple[Path, ...] = ()
    installed: tuple[Path, ...] = ()

    @classmethod
    def named_in(cls, settings: CodexSettings) -> Self:
        """The paths that are known before any file of Codex's has been read."""
        homes = (settings.state_dir, settings.codex_home, Path.home() / ".cotal")
        return cls(
            secret=(*homes, *settings.secrets),
            trusted=(*settings.trusted, *settings.skills),
            installed=_own_install(),
        )

    def adding(
        self,
        *,
        secret: Iterable[Path] = (),
        trusted: Iterable[Path] = (),
        installed: Iterable[Path] = (),
    ) -> "Protected":
        return Protected(
            tuple(dict.fromkeys((*self.secret, *secret))),
            tuple(dict.fromkeys((*self.trusted, *trusted))),
            tuple(dict.fromkeys((*self.installed, *installed))),
        )

    @property
    def paths(self) -> list[Path]:
        """Every protected path, and the folders that this process imports from."""
        return [*self.secret, *self.trusted, *self.installed, *_import_folders()]

    def why_guarded(self, top: Path, path: str) -> str | None:
        """Why a sender's change to `path` may not reach the project at `top` with no review.

        `top` is a real path. The answer follows the file's name in a sentence, or is None.
        """
        place = top / path
        if GUARDED_NAMES.intersection(path.lower().split("/")):
            return "has a name that git, Cotal or Codex obeys"
        if _affects(place, self.secret):
            return "is one of the peer's secrets"
        if _affects(place, self.trusted):
            return "is named by --protect, or is run or loaded by the peer"
        if _affects(place, self.installed) or _could_be_imported(place):
            return "is run or loaded outside the sandbox"
        return None


def _affects(place: Path, protected: Sequence[Path]) -> bool:
    """Whether writing `place` changes one of these paths, or a link or folder on the way to one."""
    targets = [*map(real, protected)]
    steps = [*targets, *(link for path in protected for link in links_on_the_way(path))]
    return within(place, targets) or any(within(step, [place]) for step in steps)


def _own_install() -> tuple[Path, ...]:
    packages = [path for package in (connector_codex, mesh) for path in package.__path__]
    places = (sys.executable, sys.prefix, sys.base_prefix, *packages)
    return tuple(Path(place).absolute() for place in places)


def _import_folders() -> list[Path]:
    return [Path(entry).absolute() for entry in sys.path]


def _could_be_imported(place: Path) -> bool:
    """Whether this process could load the file, now or at its next start.

    An editable install puts a project's folder on `sys.path`, where a new `sitecustomize.py` would
    run. So all of that folder counts, apart from its present subfolders that we never import.
    """
    folders = [*map(real, _import_folders())]
    for index, folder in enumerate(folders):
        if within(folder, [place]):
            return True
        if within(place, [folder]):
            name, *inner = place.relative_to(folder).parts
            shadowed = [str(later) for later in folders[index:] if later != folder]
            if not (inner and os.path.isdir(folder / name)) or _is_looked_for(name, shadowed):  # noqa: PTH112
                return True
    return False


def _is_looked_for(name: str, shadowed: list[str]) -> bool:
    if name.startswith((".", "_")) or name.lower().endswith(_PLUGIN_METADATA):
        return True
    if name in _IMPORTED_AT_START or name in sys.modules:
        return True
    return PathFinder.find_spec(name, shadowed) is not None
