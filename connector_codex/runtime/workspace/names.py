"""What a path's name says about it. Paths here are as git spells them: from the top, with `/`."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from connector_codex.system.paths import read_plain_file

INSTALLED = ("node_modules", ".venv", "__pycache__")
"""Folders that tools fill. They are ignored even where the project forgets to, or has no git."""
ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
"""What marks a folder as a Python environment."""
RULES = (".gitignore", ".gitattributes", ".gitmodules", "/.git")
"""The endings of the paths that change how git sees other paths."""

_DEPENDENCIES = {
    *("node_modules", "bower_components", "jspm_packages", ".yarn", ".pnp.cjs", ".pnp.loader.mjs"),
    *(".venv", "__pypackages__", ".pixi", "vendor", "deps", "Pods", ".dart_tool", "elm-stuff"),
}
_GENERATED = re.compile(
    r"_version\.pyi?|next-env\.d\.ts|.+\.egg-info|__generated__|.+\.(so|pyd|dylib|node)"
    r"|.+_pb2(_grpc)?\.pyi?|.+_pb\.(js|ts|d\.ts|rb)|.+\.pb(\.gw)?\.(go|h|cc|dart|swift)"
    r"|.+\.(g|freezed)\.dart|.+_templ\.go|zz_generated.+\.go|routeTree\.gen\.ts|Cargo\.lock"
    r"|go\.work\.sum|maven-wrapper\.jar"
)
_MADE_FROM_SETTINGS = re.compile(r"(env|secret|config|setting|credential|key).*\.g\.dart")
_FOR_GENERATED = ("gen", "generated", "_generated", "proto", "protos", "pb")
_LOCK_FILE = re.compile(
    r".*[.-]lock(\.(json|yaml|toml)|b|ed)?|pylock(\..+)?\.toml|npm-shrinkwrap\.json|go\.sum"
    r"|(requirements|constraints).*\.txt"
)
_MANIFEST = re.compile(
    r"package(-lock)?\.json|.*[.-]lock(\.yaml)?|pyproject\.toml|setup\.(py|cfg)|requirements.*\.txt"
)
_CACHE = re.compile(r"__pycache__|\.(\w+[_-])?cache|\.vite(-temp)?|\.hypothesis|.*\.py[co]")


def beneath(path: str, roots: Collection[str]) -> bool:
    """Whether the path is one of the roots or lies in one. The empty root is the top."""
    while path not in roots:
        if not path:
            return False
        path = parent(path)
    return True


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def folders_of(paths: Iterable[str]) -> set[str]:
    """Every folder that holds one of the paths, at any depth, apart from the top."""
    found: set[str] = set()
    for path in paths:
        while (path := parent(path)) and path not in found:
            found.add(path)
    return found


def is_cotals(path: str) -> bool:
    return ".cotal" in path.split("/")


def is_cache(path: str) -> bool:
    return any(map(_CACHE.fullmatch, path.split("/")))


def is_lock_file(path: str) -> bool:
    """Whether the file fixes the versions of a project's packages."""
    return bool(_LOCK_FILE.fullmatch(path.rpartition("/")[2]))


def is_manifest(path: str) -> bool:
    """Whether the file says which packages a project has."""
    return bool(_MANIFEST.fullmatch(path.rpartition("/")[2]))


def is_dependency(top: Path, ignored: str) -> bool:
    """Whether something that git ignores is what the project's code needs in order to run."""
    *above, name = ignored.split("/")
    if name in _DEPENDENCIES or above[-1:] in ([".yarn"], ["vendor"]):
        return True
    return any(os.access(top / ignored / mark, os.F_OK) for mark in ENVIRONMENTS)


def is_generated(place: Path) -> bool:
    """Whether something that git ignores is plainly code that a build made, and others import."""
    name = place.name
    if name in _FOR_GENERATED and place.is_dir() and not place.is_symlink():
        files = (Path(at, each) for at, _, found in os.walk(place) for each in found)
        code = [file for file in files if file.name != "__init__.py" and not is_cache(file.name)]
        return bool(code) and all(map(is_generated, code))
    if name == "go.work":
        # Without it, Go builds on the published version of a module that the task has edited.
        # But it builds nothing if that file names a module which the copy lacks.
        return not re.search(r'[\s("](\.\.|/\w)', read_plain_file(place))
    if not _GENERATED.fullmatch(name) or _MADE_FROM_SETTINGS.search(name):
        return False
    # Python would load a compiled module in place of the source beside it, however that is edited.
    source = place.with_name(f"{name.partition('.')[0]}.py")
    return not (name.endswith((".so", ".pyd")) and os.path.lexists(source))


def environments_among(untracked: Iterable[str], tracked: Iterable[str]) -> set[str]:
    """The Python environments that hold some of the untracked files, whatever their names.

    A folder with a tracked file is the project's own, even if it is called `venv`.
    """
    marks = (re.fullmatch(r"(.+)/(pyvenv\.cfg|conda-meta/history)", path) for path in untracked)
    found = {mark[1] for mark in marks if mark}
    return found and found - folders_of(tracked)


def installed_patterns(tracked: Iterable[str]) -> list[str]:
    """Ignore rules for the `INSTALLED` folders, apart from those that hold tracked files."""
    suspects = (path for path in tracked if any(name in path for name in INSTALLED))
    own = (each for each in folders_of(suspects) if each.rpartition("/")[2] in INSTALLED)
    return [*INSTALLED, *(f"!{as_pattern(folder)}" for folder in sorted(own))]


def as_pattern(path: str) -> str:
    """The line of an ignore file that matches just this path."""
    return "/" + re.sub(r"([*?\[\\ ])", r"\\\1", path).replace("\n", "?")


def listed(paths: Sequence[str], most: int = 10) -> str:
    """Join paths for a sentence. A sender chose these names, so none may start a line."""
    shown = ", ".join(path if path.isprintable() else ascii(path) for path in paths[:most])
    return shown if len(paths) <= most else f"{shown} and {len(paths) - most:,} more"
