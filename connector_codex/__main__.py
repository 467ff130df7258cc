"""`python -m connector_codex` is `cotal-codex`."""

import sys
from pathlib import Path

from connector_codex.cli import main

# `-m` imports from the current folder. That is the workspace, which the sandbox would then have
# to keep read-only.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parents[1]:
    del sys.path[0]

main()
