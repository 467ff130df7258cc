"""Works out from a git remote's URL which repository it is, and where its forge's API is."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from connector_codex.errors import SetupError
from connector_codex.settings import ForgeKind, ForgeSettings

_LIKE_SCP = re.compile(r"(?:[^@/]+@)?(\[[^\]]+\]|[^:/]+):(?!//)(.+)")
_REPOSITORY = re.compile(r"(.*?)/?([\w.-]+/[\w.-]+?)(?:\.git)?/*", re.ASCII)
_GITHUB = ("github.com", "www.github.com", "ssh.github.com", "api.github.com")


@dataclass(frozen=True)
class Address:
    api: str
    repository: str


def locate(remote_url: str, settings: ForgeSettings) -> Address:
    """Raises `SetupError`, which never quotes the remote's URL, since that may hold a password."""
    if scp := _LIKE_SCP.fullmatch(remote_url):
        remote_url = f"ssh://{scp[1]}/{scp[2].lstrip('/')}"
    try:
        remote = urlsplit(remote_url)
        host, port = remote.hostname or "", remote.port
    except ValueError:
        raise SetupError("The remote's URL cannot be read", "Check `git remote -v`.") from None
    if not (path := _REPOSITORY.fullmatch(remote.path)):
        cause = "The remote's URL does not end in OWNER/REPOSITORY"
        raise SetupError(cause, "Give --remote a remote that is on the forge.")
    host = f"[{host}]" if ":" in host else host
    if settings.url:
        site = settings.url
    elif remote.scheme in ("http", "https"):
        site = f"{remote.scheme}://{host}{f':{port}' if port else ''}{path[1]}"
        if remote.scheme == "http" and not _is_loopback(remote.hostname or ""):
            cause = "The remote is on plain HTTP, where the forge's token could be read on the way"
            raise SetupError(
                cause, "Give --forge-url an https address, or this one to accept that."
            )
    elif host:
        site = f"https://{host}"
    else:
        raise SetupError("The remote is a folder, so it names no forge", "Give --forge-url.")
    return Address(_api_of(site.rstrip("/"), settings.kind), path[2])


def _api_of(site: str, kind: ForgeKind) -> str:
    """Return the API's root, given that or the address of the forge's web pages."""
    host = urlsplit(site).hostname or ""
    if kind is ForgeKind.GITEA:
        return f"{site.removesuffix('/api/v1')}/api/v1"
    if host in _GITHUB:
        return "https://api.github.com"
    if host.endswith(".ghe.com"):
        return f"https://api.{host.removeprefix('api.')}"
    return f"{site.removesuffix('/api/v3')}/api/v3"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
