"""The secret that tells this machine from others that hold the same invitation.

The gateway ties an invitation to the first machine that presents it. So a link that is left in a
log or a chat is of no use to whoever finds it there.
"""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from mesh.errors import Invalid


def folder() -> Path:
    return platformdirs.user_state_path("cotal-codex") / "invitations"


def proof(subject: str) -> str:
    """Return 32 hex digits that only this machine can make, and that differ for each `subject`."""
    return hmac.new(_secret(), subject.encode(), "sha256").hexdigest()[:32]


def _secret() -> bytes:
    """Read the secret, which is drawn on first use. It is on the disk before any dial uses it."""
    path = folder() / "device"
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(secrets.token_hex(32).encode())
                os.fsync(draft.fileno())
                with suppress(FileExistsError):  # Another command was first.
                    path.hardlink_to(draft.name)
        return path.read_bytes()
    except OSError as error:
        raise Invalid(
            f"Cannot keep this machine's secret in {path}: {error.strerror}. "
            "Set XDG_STATE_HOME to a folder that you can write."
        ) from None
