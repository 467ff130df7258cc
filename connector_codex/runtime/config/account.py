"""Whose account pays for the model."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w

from connector_codex.errors import SetupError
from connector_codex.runtime.config.binary import find_binary
from connector_codex.runtime.config.machine_config import REQUIREMENTS, MachineConfig
from connector_codex.runtime.config.profile import AWS, OPENAI, Profile, read_profile
from connector_codex.runtime.faults import LoggedOut, writing
from connector_codex.settings import FORGE_TOKEN, CodexSettings

KEY_VARIABLES = ("CODEX_API_KEY", "OPENAI_API_KEY")

_OTHER_LOGINS = ("CODEX_ACCESS_TOKEN", "OPENAI_FEDERATION_RULE_ID", "OPENAI_IDENTITY_TOKEN_FILE")
"""Variables that Codex would log in with, ahead of a saved login."""

_METHOD, _WORKSPACES = "forced_login_method", "forced_chatgpt_workspace_id"
_BILLED = "billed per token"
_LOG_IN = "Run `cotal-codex login`."


@dataclass(frozen=True)
class Account:
    description: str
    """The account in words, for people. It holds no secret."""
    auth_file: Path | None = None
    """The saved login. It is linked and never copied, since a refresh ends the old tokens."""
    api_key: str | None = field(default=None, repr=False)
    """A key that is handed to Codex over its pipe, and kept only in its memory."""
    saved_at: float | None = None
    """When `auth_file` was last written."""
    kind: str = "api"
    """The kind of login: `api`, `chatgpt` or `bedrock`."""
    workspace: str | None = None
    """The ChatGPT workspace that the login belongs to."""


def find_account(settings: CodexSettings, profile: Profile) -> Account:
    if settings.stand_in_url:
        return Account("the stand-in model, with no account")
    provider = profile.provider
    has_a_key = provider.keys() & {"env_key", "experimental_bearer_token"}
    if profile.provider_id != OPENAI and (has_a_key or not provider.get("requires_openai_auth")):
        return _provider(settings, profile)
    refusals = []
    for account in _accounts(settings, profile):
        if not (rule := _rule_against(account, profile)):
            return account
        refusals.append(f"{rule} rules out {account.description}")
        if account.kind == "chatgpt" and "workspace" in rule:
            break  # The wrong workspace is no reason to bill a key instead.
    if refusals:
        raise SetupError(refusals[0], "Run `cotal-codex login` with an account that it allows.")
    raise LoggedOut(
        f"Codex is not logged in at {settings.codex_home}",
        "Run `codex login` or `cotal-codex login`, or set OPENAI_API_KEY.",
    )


def login_files(settings: CodexSettings) -> list[Path]:
    return [home / "auth.json" for home in (_login_home(settings), settings.codex_home)]


def login_command(settings: CodexSettings) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of a `codex login` for this peer alone.

    It gets a home of its own. In the one that the peer runs with, `auth.json` can be a link to the
    operator's, and a login would write through it.
    """
    binary = find_binary(settings.codex_bin)
    home, profile = _login_home(settings), read_profile(settings)
    config = {key: profile.config[key] for key in (_METHOD, _WORKSPACES) if key in profile.config}
    with writing(home):
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.mkdir(mode=0o700, exist_ok=True)
        (home / "config.toml").write_text(
            tomli_w.dumps(config | {"cli_auth_credentials_store": "file"})
        )
    inherited = {name: value for name, value in os.environ.items() if name != FORGE_TOKEN}
    return [str(binary.path), "login"], {**inherited, **profile.passed_on, "CODEX_HOME": str(home)}


def _login_home(settings: CodexSettings) -> Path:
    return settings.state_dir / "login"


def _accounts(settings: CodexSettings, profile: Profile) -> Iterator[Account]:
    """Yield the accounts, best first. One that cannot be read is an error only if it is reached."""
    environment = profile.environment
    if account := _saved_login(_login_home(settings)):
        yield account
    for name in filter(environment.get, _OTHER_LOGINS):
        raise SetupError(
            f"Codex would log in with {name}, which the peer cannot use",
            "Unset it, or run `cotal-codex login`.",
        )
    if account := _profile_login(settings.codex_home, profile.login_store):
        yield account
    for name in KEY_VARIABLES:
        if key := environment.get(name, "").strip():
            place = f" of {settings.codex_home / '.env'}" if name in profile.dotenv else ""
            yield Account(f"the API key in {name}{place}, {_BILLED}", api_key=key)


def _rule_against(account: Account, profile: Profile) -> str | None:
    """Name the setting that forbids an account. Codex would start anyway, with no login."""
    machine, method = MachineConfig.read(), "chatgpt" if account.kind == "chatgpt" else "api"
    if (forced := profile.config.get(_METHOD, method)) != method:
        return f'{_METHOD} = "{forced}"'
    if not machine.allows("allowed_login_methods", method):
        return f"allowed_login_methods in {REQUIREMENTS}"
    if account.workspace is None:
        return None
    ids = profile.config.get(_WORKSPACES, [])
    ids = [
        text for each in (ids if isinstance(ids, list) else [ids]) if (text := str(each).strip())
    ]
    if ids and account.workspace not in ids:
        return _WORKSPACES
    if not machine.allows("allowed_chatgpt_workspaces", account.workspace):
        return f"allowed_chatgpt_workspaces in {REQUIREMENTS}"
    return None


def _provider(settings: CodexSettings, profile: Profile) -> Account:
    variable = profile.provider.get("env_key")
    if variable and not profile.environment.get(variable, "").strip():
        raise SetupError(
            f"The provider {profile.provider_id!r} takes its key from {variable}, which is not set",
            f"Set it in the peer's environment, or in {settings.codex_home / '.env'}.",
        )
    saved = _saved_login(settings.codex_home) if profile.cloud is AWS else None
    if saved and saved.kind == "bedrock":
        return saved
    how = f", with whatever {profile.cloud.name} credentials Codex finds" if profile.cloud else ""
    return Account(f"the provider {profile.provider_id!r}{how}")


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
    kind, workspace = "api", None
    match login:
        case {"tokens": dict(tokens)} if login.get("auth_mode") != "apikey":
            description = f"the ChatGPT login in {home}"
            kind, workspace = "chatgpt", tokens.get("account_id")
        case {"OPENAI_API_KEY": str()}:
            description = f"the API key in {home}, {_BILLED}"
        case {"auth_mode": str(mode)} if mode not in ("apikey", "chatgpt"):
            description = f"the login in {home}"
            kind = "bedrock" if "bedrock" in mode.lower() else "chatgpt"
        case _:
            return None
    return Account(description, path, saved_at=saved_at, kind=kind, workspace=workspace)
