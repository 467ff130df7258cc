"""Each scope's own HOME and TMPDIR. Once a command has run there, we follow nothing in it."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from connector_codex.runtime.faults import writing


def create(scratch: Path, *, git_ignores: Sequence[Path]) -> None:
    """Make the folder if it is new. `git_ignores` are relative to the scope's working folder."""
    if scratch.exists():
        return
    with writing(scratch):
        (scratch / ".config/git").mkdir(parents=True)
        (scratch / ".config/git/ignore").write_text("".join(f"/{path}\n" for path in git_ignores))


def remove(scratch: Path) -> None:
    with suppress(OSError, RecursionError):
        # Go's module cache, for one, leaves folders that not even their owner may empty.
        scratch.chmod(0o700)
        for parent, names, _ in os.walk(scratch):
            for folder in (Path(parent, name) for name in names):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(scratch)
