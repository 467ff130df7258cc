"""The operator's download caches, which `--caches` opens to senders.

A cache holds whatever any project of the operator's has fetched, private code included. So it is
opened only for a tool that this project uses, and never with the tool's settings or credentials.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from connector_codex.runtime.sandbox.path_rules import is_named
from connector_codex.runtime.sandbox.tool_settings import MAVEN_REPOSITORY
from connector_codex.runtime.sandbox.toolchains import ToolFolder
from connector_codex.settings import CodexSettings

_DEPTH = 3
_MAX_NAMES = 20_000
"""How deep and how long we look for the files that show which tools a project uses."""
_NOT_THE_PROJECTS = ("node_modules", "vendor", "target", "build", "dist", "venv", "deps")


@dataclass(frozen=True, kw_only=True)
class Cache(ToolFolder):
    used_with: tuple[str, ...]
    """A project uses the tool if it has a file with one of these names."""
    is_essential: bool = False
    """Whether the tool runs dependencies from here, and puts none into the project.

    Such a tool needs its cache for every build.
    """


class _Maven(Cache):
    @property
    def environment(self) -> dict[str, str]:
        # Maven notes which mirror each file came from, and without the operator's settings would
        # take none of those for Central's. Under another name, it finds no such notes.
        options = ["-Daether.enhancedLocalRepository.trackingFilename=_sandbox.repositories"]
        if " " not in str(self.root):  # Maven splits the variable there.
            options.append(f"-D{MAVEN_REPOSITORY}={self.root}")
        return {"MAVEN_OPTS": " ".join(options)}


class _Pnpm(Cache):
    @property
    def environment(self) -> dict[str, str]:
        return super().environment | {"pnpm_config_store_dir": str(self.root)}  # From pnpm 11 on.


_GRADLE = ("build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts")
PNPM = _Pnpm(
    "pnpm", "npm_config_store_dir", ".local/share/pnpm/store", used_with=("pnpm-lock.yaml",)
)
CACHES = (
    Cache(
        "cargo",
        "CARGO_HOME",
        ".cargo",
        ("registry", "git"),
        used_with=("Cargo.toml",),
        is_essential=True,
    ),
    Cache("Go", "GOMODCACHE", "go/pkg/mod", used_with=("go.mod",), is_essential=True),
    _Maven("Maven", MAVEN_REPOSITORY, ".m2/repository", used_with=("pom.xml",), is_essential=True),
    Cache(
        "Gradle",
        "GRADLE_USER_HOME",
        ".gradle",
        ("caches/modules-2",),
        used_with=_GRADLE,
        is_essential=True,
    ),
    Cache(
        "pre-commit",
        "PRE_COMMIT_HOME",
        ".cache/pre-commit",
        used_with=(".pre-commit-config.yaml",),
        is_essential=True,
    ),
    Cache("npm", "npm_config_cache", ".npm", ("_cacache",), used_with=("package.json",)),
    PNPM,
    Cache("pnpm", None, ".cache/pnpm", used_with=PNPM.used_with),
    Cache("Yarn", None, ".cache/yarn", used_with=("yarn.lock",)),
    Cache("Yarn", None, ".yarn/berry/cache", used_with=(".pnp.cjs", "yarn.lock")),
    Cache("uv", "UV_CACHE_DIR", ".cache/uv", used_with=("uv.lock", "pyproject.toml")),
    Cache(
        "pip",
        "PIP_CACHE_DIR",
        ".cache/pip",
        used_with=("pyproject.toml", "requirements.txt", "setup.py"),
    ),
    Cache(
        "poetry",
        "POETRY_CACHE_DIR",
        ".cache/pypoetry",
        ("artifacts", "cache"),
        used_with=("poetry.lock",),
    ),
)


class Caches:
    """Which caches one project's commands get, and what people are told of that."""

    def __init__(self, settings: CodexSettings, folders: Sequence[Path]) -> None:
        """`folders` has the workspace, and then those above it in its repository."""
        self.used = _used_by(folders)
        self.has_overlays: bool | None = None
        """Whether scopes can have writable views. It is None until that has been tried."""
        self._settings = settings

    @property
    def are_shared(self) -> bool:
        has_guests = self._settings.has_guests
        return self._settings.caches and not (has_guests and has_guests())

    @property
    def opened(self) -> list[Cache]:
        """The caches that commands get.

        Without overlays they are read-only, which would stop a tool that can fetch from doing so.
        """
        if not self.are_shared:
            return []
        if self.has_overlays:
            return self.used
        can_fetch = self._settings.network or self._settings.allow_hosts
        return [cache for cache in self.used if cache.is_essential and not can_fetch]

    @property
    def paths(self) -> list[Path]:
        return [path for cache in self.opened for path in cache.paths]

    def note_for_the_model(self) -> str:
        """The note is empty if the project has no use for any cache."""
        notes = []
        if opened := _tools_of(self.opened):
            notes.append(f"The download caches of {opened} are filled: try their offline modes.")
        if missing := _tools_of(self._missing()):
            notes.append(f"The download caches of {missing} start empty.")
            if not self.are_shared:
                notes.append("If a build needs them, say that the operator must add --caches.")
        return " ".join(notes)

    def note_for_the_operator(self) -> str:
        notes = []
        if opened := _tools_of(self.opened):
            how = "a private view of" if self.has_overlays else "to read"
            notes.append(f"senders get {how} all that you have fetched with {opened}")
        if missing := _tools_of(self._missing()):
            why = "overlays do not work here" if self.are_shared else "--caches opens them"
            notes.append(f"the project needs your caches of {missing}, which are withheld: {why}")
        return "; ".join(notes)

    def _missing(self) -> list[Cache]:
        """The caches that commands do not get, although the project cannot be built without."""
        return [
            cache
            for cache in self.used
            if cache.is_essential
            and cache not in self.opened
            and not all(is_named(path, self._settings) for path in cache.paths)
        ]


def _used_by(folders: Sequence[Path]) -> list[Cache]:
    names = {*islice(_names_beneath(folders[0]), _MAX_NAMES)}

    def is_used(name: str) -> bool:
        return name in names or any(os.path.lexists(folder / name) for folder in folders)

    return [cache for cache in CACHES if any(map(is_used, cache.used_with)) and cache.paths]


def _tools_of(caches: Sequence[Cache]) -> str:
    return ", ".join(dict.fromkeys(cache.program for cache in caches))


def _names_beneath(top: Path) -> Iterator[str]:
    pending = deque([(str(top), 1)])
    while pending:
        folder, depth = pending.popleft()
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                yield entry.name
                is_own = not entry.name.startswith(".") and entry.name not in _NOT_THE_PROJECTS
                if depth < _DEPTH and is_own and entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, depth + 1))
