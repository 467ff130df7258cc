"""What carries over from the operator's Codex profile, and what `--opt` may add to it."""

import json
import os
import tomllib
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from connector_codex.app_server import Json
from connector_codex.runtime.faults import BadProfile
from connector_codex.settings import CodexSettings

MODEL_KEYS = frozenset(
    {
        "chatgpt_base_url",
        "model",
        "model_auto_compact_token_limit",
        "model_catalog_json",
        "model_context_window",
        "model_provider",
        "model_providers",
        "model_reasoning_effort",
        "model_reasoning_summary",
        "model_verbosity",
        "openai_base_url",
        "personality",
        "service_tier",
        "tool_output_token_limit",
    }
)
"""Settings known to choose and tune the model, and to leave permissions and isolation alone."""

INSTRUCTION_KEYS = frozenset({"project_doc_fallback_filenames", "project_doc_max_bytes"})
"""Settings that choose among a project's AGENTS.md files."""

_CARRIED_OVER = MODEL_KEYS | INSTRUCTION_KEYS

_FLAG_FOR = {
    "approval_policy": "--approvals",
    "default_permissions": "--workspace-mode",
    "developer_instructions": "--agent-file",
    "hooks": "--hooks",
    "instructions": "--agent-file",
    "permissions": "--allow-read, --allow-write or --network",
    "sandbox_mode": "--workspace-mode",
    "sandbox_workspace_write": "--allow-write or --network",
    "shell_environment_policy": "--env",
}

STAND_IN = "stand-in"
OPENAI = "openai"


@dataclass(frozen=True, repr=False)
class Profile:
    config: Json
    """Only what carries over, and of the providers only the one in use."""
    login_store: str = "file"
    origin: str = "the profile"
    """Where the operator wrote these settings."""

    def refusal(self, setting: str, reason: str) -> BadProfile:
        return BadProfile(f"Codex cannot use {setting}: {reason}", f"Mend it in {self.origin}.")

    @property
    def model(self) -> str | None:
        return self.config.get("model")

    @property
    def provider_id(self) -> str:
        return str(self.config.get("model_provider", OPENAI))

    @property
    def provider(self) -> Json:
        """Empty for a provider that is built into Codex."""
        return dict(self.config.get("model_providers", {}).get(self.provider_id, {}))

    @property
    def variables(self) -> list[str]:
        """The environment variables that the provider's key and headers come from."""
        key = [self.provider["env_key"]] if "env_key" in self.provider else []
        return [*key, *map(str, self.provider.get("env_http_headers", {}).values())]

    @property
    def token_command(self) -> list[str]:
        """What Codex runs, outside the sandbox, to get the provider's token."""
        auth = self.provider.get("auth", {})
        words = [auth["command"], *auth.get("args", [])] if "command" in auth else []
        return [str(word) for word in words]

    @property
    def instruction_files(self) -> list[str]:
        """What stands in for AGENTS.md in a folder that has none."""
        names = self.config.get("project_doc_fallback_filenames", [])
        return [name for name in map(str, names) if name.strip(".") and "/" not in name]

    @property
    def instruction_bytes(self) -> int:
        return max(0, int(self.config.get("project_doc_max_bytes", 32_768)))

    @property
    def catalog(self) -> list[Path]:
        path = self.config.get("model_catalog_json")
        return [Path(path)] if path else []


def read_profile(settings: CodexSettings) -> Profile:
    """The profile's model settings, under `--opt`, under `--model` and `--effort`."""
    options = [parse_option(option) for option in settings.options]
    if settings.stand_in_url:
        return _stand_in(settings.stand_in_url)
    path = settings.codex_home / "config.toml"
    saved = _read_config(path)
    flags = {"model": settings.model, "model_reasoning_effort": settings.effort}
    layers = [
        {key: value for key, value in saved.items() if key in _CARRIED_OVER},
        *options,
        {key: value for key, value in flags.items() if value},
    ]
    profile = Profile(
        reduce(merge, layers),
        saved.get("cli_auth_credentials_store", "file"),
        f"{path} or --opt" if options else str(path),
    )
    _check_types(profile)
    return _settle(profile, settings.codex_home)


def parse_option(option: str) -> Json:
    """Read `KEY=VALUE` as Codex would, so that no spelling of a key gets past the check."""
    key, equals, value = option.partition("=")
    table = _toml(option) or _toml(f"{key} = {_quoted(value.strip())}")
    if not (equals and table):
        raise BadProfile(
            f"--opt {key!r} is not KEY=VALUE", "Write it as in --opt model_verbosity=low."
        )
    for name in table.keys() - _CARRIED_OVER:
        raise BadProfile(
            f"--opt does not take {name!r}, which could change permissions or isolation",
            f"Use {_FLAG_FOR[name]}."
            if name in _FLAG_FOR
            else f"It takes {', '.join(sorted(_CARRIED_OVER))}.",
        )
    return table


def merge(base: Json, override: Json) -> Json:
    merged = dict(base)
    for key, value in override.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged


def _stand_in(url: str) -> Profile:
    provider = {"name": STAND_IN, "base_url": url, "wire_api": "responses"}
    return Profile(
        {"model": STAND_IN, "model_provider": STAND_IN, "model_providers": {STAND_IN: provider}}
    )


def _read_config(path: Path) -> Json:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise BadProfile(
            f"Cannot read {path}: {error}", "Mend it, or name another profile with --codex-home."
        ) from error


def _settle(profile: Profile, home: Path) -> Profile:
    """Make the settings stand on their own in another folder, without other providers' keys."""
    config = dict(profile.config)
    used = config.get("model_provider")
    providers = config.pop("model_providers", {})
    if used in providers:
        config["model_providers"] = {used: providers[used]}
    if catalog := config.get("model_catalog_json"):
        path = home / os.path.expanduser(catalog)  # noqa: PTH111 - `Path`'s raises on `~nobody`.
        if not os.access(path, os.R_OK):
            raise profile.refusal("model_catalog_json", f"{path} cannot be read")
        config["model_catalog_json"] = str(path)
    return replace(profile, config=config)


def _check_types(profile: Profile) -> None:
    """Codex checks every setting when it starts. These are the ones that we read before that."""

    def setting(table: Json, key: str, kind: type) -> Any:
        if not isinstance(value := table.get(key, kind()), kind):
            raise profile.refusal(key, "it has the wrong type")
        return value

    config = profile.config
    setting(config, "model", str)
    setting(config, "model_catalog_json", str)
    setting(config, "project_doc_fallback_filenames", list)
    setting(config, "project_doc_max_bytes", int)
    providers = setting(config, "model_providers", dict)
    provider = setting(providers, setting(config, "model_provider", str), dict)
    setting(provider, "env_key", str)
    setting(provider, "env_http_headers", dict)
    setting(setting(provider, "auth", dict), "args", list)


def _toml(text: str) -> Json:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return {}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
