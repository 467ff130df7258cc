"""What this process imports, now or at its next start. No sender may change any of it.

An editable install puts a project's folder on `sys.path`, where a new `sitecustomize.py` would run
at the next start. So such a folder is read-only, but for the subfolders that we have no use for.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

import connector_codex
import mesh
from connector_codex.system.paths import real, within

_LOOKED_FOR = {*sys.stdlib_module_names, "sitecustomize", "usercustomize"}
_METADATA = (".dist-info", ".egg-info")
"""These can declare plugins, which pydantic would load."""


def own_install() -> list[Path]:
    packages = [path for package in (connector_codex, mesh) for path in package.__path__]
    places = (sys.executable, sys.prefix, sys.base_prefix, *packages)
    return [Path(place).absolute() for place in places]


def search_path() -> list[Path]:
    return [Path(entry).absolute() for entry in sys.path]


def unused_folders(*, writable: Sequence[Path], guarded: Sequence[Path]) -> list[Path]:
    """The folders that would be writable but for lying directly in an entry of `sys.path`."""
    roots, entries = [*map(real, writable)], [*map(real, search_path())]
    inside = [entry for entry in entries if within(entry, roots)]
    kept = [*map(real, guarded)] if inside else []
    return [
        folder
        for entry in inside
        if not within(entry, kept)
        for folder in _subfolders(entry)
        if not within(folder, kept) and not _may_load(folder.name, entry, entries)
    ]


def _subfolders(folder: Path) -> Iterator[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]


def _may_load(name: str, entry: Path, entries: list[Path]) -> bool:
    if name.startswith((".", "_")) or name.lower().endswith(_METADATA):
        return True
    shadowed = [str(later) for later in entries[entries.index(entry) :] if later != entry]
    return name in _LOOKED_FOR or name in sys.modules or bool(PathFinder.find_spec(name, shadowed))
