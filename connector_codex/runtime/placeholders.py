"""The empty files and folders that Codex's Linux sandbox puts in a workspace to reserve a name.

It removes them when a command ends, but not when the command is killed.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from connector_codex.runtime.rules import Rules, access

_RESERVED_FOLDERS = (".agents", ".aws", ".codex", ".git")
_PLACEHOLDER_MODE = stat.S_IFREG | 0o444


def reserved_files(rules: Rules) -> set[Path]:
    """Where a placeholder is or would be: at the first missing step of each path that we guard."""
    guarded = [path for path in rules if rules[path] != "write" and _is_vacant(path)]
    steps = {step for path in guarded for step in (path, *path.parents) if _is_vacant(step)}
    return {
        step for step in steps if step.parent not in steps and access(rules, step.parent) == "write"
    }


@contextmanager
def swept(folder: Path, rules: Rules) -> Iterator[None]:
    """Clear placeholders away before and after the block, unless another peer is using the folder.

    Removing one from under a running command would lift the rule that it stands for.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, lock)
            stack.callback(_sweep_if_alone, lock, rules)
            _sweep_if_alone(lock, rules)
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


def _sweep_if_alone(lock: int, rules: Rules) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return
    for path in reserved_files(rules):
        with suppress(OSError):
            path.unlink()
    for folder in (path for path in rules if rules[path] == "write"):
        for name in _RESERVED_FOLDERS:
            with suppress(OSError):
                (folder / name).rmdir()


def _is_vacant(path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return True
    return status.st_mode == _PLACEHOLDER_MODE and status.st_size == 0
