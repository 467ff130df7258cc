"""Bringing back what a scope has deleted from its views of the operator's folders.

An overlay keeps a deletion in the scope's HOME, as a *whiteout* in the file's place or as a mark on
the folder that was made in its place. Without those, the operator's files show again.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from connector_codex.system.paths import read_plain_file

_OPAQUE = "user.overlay.opaque"


def undelete(home: Path) -> set[Path]:
    """Undo the deletions in caches and tools. It follows no link, so commands may be running.

    Returns each `site-packages` that has lost a file. There a deletion may be half of an upgrade,
    so it can only be undone along with all else that the scope did to that folder.
    """
    damaged = set()
    for folder, files, descriptor in _walk(home):
        steps = folder.relative_to(home).parts
        whiteouts = [name for name in files if _is_whiteout(name, descriptor)]
        if "site-packages" not in steps:
            for name in whiteouts:
                with suppress(OSError):
                    os.unlink(name, dir_fd=descriptor)
            with suppress(OSError, AttributeError):  # Only Linux has it.
                os.removexattr(descriptor, _OPAQUE)
        elif whiteouts and "__pycache__" not in steps:
            damaged.add(home.joinpath(*steps[: steps.index("site-packages") + 1]))
    return damaged


def installed_in(packages: Path) -> list[str]:
    """The packages that the scope has put into a `site-packages`, apart from the project itself."""
    return [
        each.stem
        for each in packages.glob("*.dist-info")
        if stat.S_ISDIR(each.lstat().st_mode)
        and '"editable"' not in read_plain_file(each / "direct_url.json")
    ]


def _walk(home: Path) -> Iterator[tuple[Path, list[str], int]]:
    with suppress(OSError, RecursionError):
        for folder, _, files, descriptor in os.fwalk(home):
            yield Path(folder), files, descriptor


def _is_whiteout(name: str, folder: int) -> bool:
    with suppress(OSError):
        return stat.S_ISCHR(os.lstat(name, dir_fd=folder).st_mode)
    return False
