"""The pull requests of one repository on GitHub or Gitea. It knows nothing of scopes or the mesh.

    interface   what the host may ask of a forge     github, gitea   what differs between the two
    address     where a remote's API is              rest            what the two have in common
    api         requests, ETags and rate limits      markdown        text coming in, and going out

Code outside this package imports only what is named here.
"""

import re

from connector_codex.errors import SetupError
from connector_codex.forge.address import locate
from connector_codex.forge.interface import (
    Access,
    Check,
    Comment,
    Forge,
    ForgeAway,
    ForgeError,
    ForgeRefused,
    PullRequest,
    PullState,
    TokenRefused,
    User,
)
from connector_codex.forge.markdown import as_code, inert, mentions, plain, visible
from connector_codex.settings import FORGE_TOKEN, ForgeKind, ForgeSettings

__all__ = [
    "Access",
    "Check",
    "Comment",
    "Forge",
    "ForgeAway",
    "ForgeError",
    "ForgeRefused",
    "PullRequest",
    "PullState",
    "TokenRefused",
    "User",
    "as_code",
    "forge_of",
    "inert",
    "mentions",
    "plain",
    "visible",
]


def forge_of(remote_url: str, settings: ForgeSettings) -> Forge:
    """Return the forge that hosts a git remote, without contacting it. Raises `SetupError`."""
    # A peer with no forge never loads an HTTP client.
    from connector_codex.forge.api import Api
    from connector_codex.forge.gitea import Gitea
    from connector_codex.forge.github import GitHub

    if not re.fullmatch(r"[!-~]{8,}", settings.token):
        cause = f"--forge needs a token in {FORGE_TOKEN}"
        raise SetupError(cause, "Export one that may write to the repository's pull requests.")
    address = locate(remote_url, settings)
    kind = GitHub if settings.kind is ForgeKind.GITHUB else Gitea
    return kind(Api(address.api, settings.token), address.repository)
