"""Each scope's own HOME and TMPDIR. Once a command has run there, we follow nothing in it."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from connector_codex.runtime.faults import writing


def create(scratch: Path, git_files: Mapping[str, str]) -> None:
    """Make the folder if it is new."""
    if scratch.exists():
        return
    with writing(scratch):
        (scratch / ".config/git").mkdir(parents=True)
        for name, text in git_files.items():
            (scratch / ".config/git" / name).write_text(text)


def remove(scratch: Path) -> None:
    with suppress(OSError, RecursionError):
        # Go's module cache, for one, leaves folders that not even their owner may empty.
        scratch.chmod(0o700)
        for parent, names, _ in os.walk(scratch):
            for folder in (Path(parent, name) for name in names):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(scratch)
