"""Empty files and folders that reserve, in a workspace, the guarded names that do not exist.

On Linux a rule is a mount, which needs something to sit on. Codex makes that for each command and
removes it afterwards, which lifts the rule for every other command that is running. It leaves alone
what was there before, so we put them there for as long as it runs.
"""

import fcntl
import os
import stat
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from connector_codex.runtime import imports
from connector_codex.runtime.paths import real, search_path
from connector_codex.runtime.rules import Rules, access

_CODEX_RESERVES = (".agents", ".aws", ".codex", ".git")
"""In every writable folder, unasked."""

_OURS = stat.S_ISVTX
"""The sticky bit tells our placeholders from the operator's own empty files, even after a crash."""
_CODEXS = stat.S_IFREG | 0o444


def reserved(rules: Rules) -> list[Path]:
    """The paths that we guard, and where a command could otherwise create the real thing."""
    guarded = [path for path in rules if rules[path] != "write"]
    return [path for path in guarded if access(rules, path.parent) == "write" and _is_vacant(path)]


def hold(folder: Path, rules: Rules) -> None:
    """Make the placeholders that are missing."""
    if sys.platform != "linux":
        return
    folders = [folder / name for name in _CODEX_RESERVES if access(rules, folder) == "write"]
    for path in (*folders, *reserved(rules)):
        if not os.path.lexists(path) and real(path) == path:
            searched = map(real, [*search_path(), *imports.search_path()])
            is_folder = path in folders or path.name == ".cotal" or path in searched
            with suppress(OSError):
                _make(path, is_folder=is_folder)


class Sweeper(ExitStack):
    """Clears placeholders away, but never from under another peer that is using their folder."""

    def __init__(self) -> None:
        super().__init__()
        self._folders: set[Path] = set()

    def look_after(self, folder: Path, rules: Rules) -> None:
        """Sweep what a crash left behind now, and everything on leaving the block."""
        if folder in self._folders:
            return
        self._folders.add(folder)
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY)
            self.callback(os.close, lock)
            self.callback(_sweep_if_alone, lock, rules)
            _sweep_if_alone(lock, rules)
            fcntl.flock(lock, fcntl.LOCK_SH)


def _make(path: Path, *, is_folder: bool) -> None:
    if not path.parent.exists():
        _make(path.parent, is_folder=True)
    if is_folder:
        path.mkdir(0o777 | _OURS)
    else:
        path.touch(0o666 | _OURS, exist_ok=False)


def _sweep_if_alone(lock: int, rules: Rules) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return
    for folder in (path for path in rules if rules[path] == "write"):
        for name in _CODEX_RESERVES:
            with suppress(OSError):
                (folder / name).rmdir()
    for path in sorted(rules, reverse=True):
        if access(rules, path.parent) == "write" and real(path) == path and _is_vacant(path):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()


def _is_vacant(path: Path) -> bool:
    """Whether there is nothing at `path`, or only a placeholder."""
    try:
        status = path.lstat()
        empty = not any(path.iterdir()) if stat.S_ISDIR(status.st_mode) else status.st_size == 0
    except OSError:
        return not os.path.lexists(path)
    return empty and (bool(status.st_mode & _OURS) or status.st_mode == _CODEXS)
