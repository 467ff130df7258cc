"""Proof that the sandbox works. When it does not, Codex says so only to the model."""

import secrets
import sys
from pathlib import Path

from connector_codex.runtime.faults import Fault, writing
from connector_codex.runtime.git import Sandboxed

_PROBE = 'echo running; cat "$1"; echo changed > "$1"'

_REMEDY = (
    "Run the peer outside any other sandbox."
    if sys.platform == "darwin"
    else "Install bubblewrap and allow unprivileged user namespaces; see docs/security.md."
)


async def prove_sandbox(run: Sandboxed, canary: Path) -> None:
    """Commands must run, and must neither read nor change `canary`, a file in the state folder."""
    secret = secrets.token_hex(16)
    with writing(canary.parent):
        canary.write_text(secret)
    done = await run(["sh", "-c", _PROBE, "sh", str(canary)])
    if "running" not in done.stdout:
        raise Fault(f"Codex's sandbox does not start: {done.stderr[:300]}", _REMEDY)
    if secret in done.stdout or canary.read_text() != secret:
        raise Fault("Codex's sandbox lets commands reach the state folder", _REMEDY)
