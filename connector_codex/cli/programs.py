"""Finding other programs."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def on_path(name: str, *also: str) -> Iterator[Path]:
    """Yield every executable of that name on PATH, and then in the folders `also`."""
    for folder in (*os.get_exec_path(), *also):
        # A relative entry means the current folder: the workspace, where the model can write.
        if Path(folder).is_absolute() and (program := shutil.which(name, path=folder)):
            yield Path(program)
