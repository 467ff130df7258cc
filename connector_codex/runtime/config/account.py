"""Whose account pays for the model."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.config.binary import find_binary
from connector_codex.runtime.config.profile import OPENAI, Profile
from connector_codex.runtime.faults import LoggedOut, writing
from connector_codex.settings import CodexSettings

KEY_VARIABLES = ("CODEX_API_KEY", "OPENAI_API_KEY")

_BILLED = "billed per token"
_LOG_IN = "Run `cotal-codex login`."


@dataclass(frozen=True)
class Account:
    description: str
    """For people, and free of secrets."""
    auth_file: Path | None = None
    """Linked, never copied: a refresh replaces the tokens, and would leave a copy's twin dead."""
    api_key: str | None = field(default=None, repr=False)
    """Handed to Codex over its pipe, and kept only in its memory."""
    saved_at: float | None = None
    """When `auth_file` was last written."""


def find_account(settings: CodexSettings, profile: Profile) -> Account:
    if settings.stand_in_url:
        return Account("the stand-in model, with no account")
    if profile.provider_id != OPENAI and not profile.provider.get("requires_openai_auth"):
        return _provider(profile)
    account = (
        _saved_login(_login_home(settings))
        or _profile_login(settings.codex_home, profile.login_store)
        or _environment_key()
    )
    if account is None:
        raise LoggedOut(
            f"Codex is not logged in at {settings.codex_home}",
            "Run `codex login` or `cotal-codex login`, or set OPENAI_API_KEY.",
        )
    return account


def login_command(settings: CodexSettings) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of a `codex login` for this peer alone.

    It gets a home of its own. In the one that the peer runs with, `auth.json` can be a link to the
    operator's, and a login would write through it.
    """
    binary = find_binary(settings.codex_bin)
    home = _login_home(settings)
    with writing(home):
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.mkdir(mode=0o700, exist_ok=True)
        (home / "config.toml").write_text('cli_auth_credentials_store = "file"\n')
    return [str(binary.path), "login"], {**os.environ, "CODEX_HOME": str(home)}


def _login_home(settings: CodexSettings) -> Path:
    return settings.state_dir / "login"


def _provider(profile: Profile) -> Account:
    variable = profile.provider.get("env_key")
    if variable and not os.environ.get(variable):
        raise SetupError(
            f"The provider {profile.provider_id!r} takes its key from {variable}, which is not set",
            "Set it in the peer's environment.",
        )
    return Account(f"the provider {profile.provider_id!r}")


def _profile_login(home: Path, store: str) -> Account | None:
    account = _saved_login(home) if store in ("file", "auto") else None
    if account is None and store in ("keyring", "auto"):
        # Going on to a key in the environment would bill someone who may have a subscription.
        raise SetupError(
            f"{home} keeps its login in the keyring, where only it can see it", _LOG_IN
        )
    return account


def _saved_login(home: Path) -> Account | None:
    path = home / "auth.json"
    try:
        login, saved_at = json.loads(path.read_bytes()), path.stat().st_mtime
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read the login in {path}", _LOG_IN) from error
    match login:
        case {"tokens": dict()} if login.get("auth_mode") != "apikey":
            description = f"the ChatGPT login in {home}"
        case {"OPENAI_API_KEY": str()}:
            description = f"the API key in {home}, {_BILLED}"
        case {"auth_mode": str(mode)} if mode not in ("apikey", "chatgpt"):
            description = f"the login in {home}"
        case _:
            return None
    return Account(description, path, saved_at=saved_at)


def _environment_key() -> Account | None:
    for name in KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            return Account(f"the API key in {name}, {_BILLED}", api_key=key)
    return None
