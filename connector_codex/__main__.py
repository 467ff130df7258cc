"""`python -m connector_codex` is `cotal-codex`."""

import os
import sys

# `-m` puts the current folder first on the path, and a sender may have written a `shutil.py` there.
if not sys.flags.safe_path:
    here = sys.path.pop(0)
    if here == os.path.dirname(os.path.dirname(__file__)):  # noqa: PTH120 - So might `pathlib`.
        sys.path.append(here)  # A checkout of ours, which has `mesh` too.

from connector_codex.cli import main

main()
