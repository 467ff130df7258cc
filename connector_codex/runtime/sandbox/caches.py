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

from connector_codex.runtime.sandbox.toolchains import ToolFolder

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


_GRADLE = ("build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts")
PNPM = Cache(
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
    Cache("Maven", None, ".m2/repository", used_with=("pom.xml",), is_essential=True),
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


def used_by(folders: Sequence[Path]) -> list[Cache]:
    """Find the caches of a project's tools. `folders` has the workspace, then those above it."""
    names = {*islice(_names_beneath(folders[0]), _MAX_NAMES)}

    def is_used(name: str) -> bool:
        return name in names or any(os.path.lexists(folder / name) for folder in folders)

    return [cache for cache in CACHES if any(map(is_used, cache.used_with)) and cache.paths]


def tools_of(caches: Sequence[Cache]) -> str:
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
