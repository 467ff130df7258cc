"""What carries over from the operator's Codex profile, and what `--opt` may add to it.

Only the settings on an allow-list carry over: those that choose the model, its provider and who
pays. Any other could give senders a tool or lift the sandbox. The layers are Codex's own, each over
the one before:

    /etc/codex/config.toml, config.toml, NAME.config.toml, --opt and --effort,
    /etc/codex/managed_config.toml and requirements.toml, --model
"""

import json
import os
import re
import tomllib
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

from connector_codex.app_server import Json
from connector_codex.runtime.config import machine_config
from connector_codex.runtime.config.files import leaves, merge, read_dotenv, read_toml, table
from connector_codex.runtime.faults import BadProfile
from connector_codex.settings import CodexSettings

MODEL_KEYS = frozenset(
    {
        "chatgpt_base_url",
        "compact_prompt",
        "daybreak",
        "forced_chatgpt_workspace_id",
        "forced_login_method",
        "model",
        "model_auto_compact_token_limit",
        "model_auto_compact_token_limit_scope",
        "model_catalog_json",
        "model_context_window",
        "model_post_turn_compact_threshold_percent",
        "model_provider",
        "model_providers",
        "model_reasoning_effort",
        "model_reasoning_summary",
        "model_verbosity",
        "openai_base_url",
        "personality",
        "responses_api_metadata",
        "review_model",
        "service_tier",
        "tool_output_token_limit",
    }
)
"""Settings known to choose and tune the model and who pays, and to leave isolation alone."""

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

_STORE = "cli_auth_credentials_store"
_MEND = "Mend it, or name another profile with --codex-home."

_PROXIES = ("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_REACHING_THE_MODEL = (
    *_PROXIES,
    *(name.lower() for name in _PROXIES),
    *("CODEX_CA_CERTIFICATE", "SSL_CERT_DIR", "SSL_CERT_FILE"),
    *("CODEX_OSS_BASE_URL", "CODEX_OSS_PORT", "OPENAI_ORGANIZATION", "OPENAI_PROJECT"),
)


@dataclass(frozen=True)
class CloudCredentialSources:
    """Where a cloud's own library looks for credentials."""

    name: str
    prefixes: tuple[str, ...]
    folder: str
    """The folder of credentials, in the operator's home."""


AWS = CloudCredentialSources("AWS", ("AWS_",), ".aws")
GOOGLE = CloudCredentialSources("Google Cloud", ("GOOGLE_", "CLOUDSDK_"), ".config/gcloud")
CLOUDS = {"amazon-bedrock": AWS, "amazon-bedrock-runtime": AWS, "gcp": GOOGLE}


@dataclass(frozen=True, repr=False)
class Profile:
    config: Json
    """The settings that carry over. Of the providers, it has only the one in use."""
    login_store: str = "file"
    origin: str = "the profile"
    """Where the operator wrote these settings."""
    dotenv: dict[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    """The files that were read. Any of them can hold a key."""
    left_out: dict[Path, list[str]] = field(default_factory=dict)
    """What each file has that does not reach the peer's Codex."""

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
        """The table of the provider in use. It is empty for one that is built into Codex."""
        return dict(self.config.get("model_providers", {}).get(self.provider_id, {}))

    @property
    def cloud(self) -> CloudCredentialSources | None:
        return AWS if "aws" in self.provider else CLOUDS.get(self.provider_id)

    @property
    def lists_models(self) -> bool:
        """Whether Codex's list of models is this provider's. For others it lists OpenAI's."""
        has_catalog = self.catalog or "model_catalog_url" in self.provider
        return bool(has_catalog) or self.provider_id in (OPENAI, *CLOUDS)

    @property
    def environment(self) -> dict[str, str]:
        """The variables that the operator's own Codex would see, where `.env` wins."""
        return {**os.environ, **self.dotenv}

    @property
    def passed_on(self) -> dict[str, str]:
        """The part of `environment` that reaching the provider takes."""
        if self.provider_id == STAND_IN:
            return {}
        # A program that fetches a token could need any of the file's.
        names = {*self.variables, *_REACHING_THE_MODEL, *(self.dotenv if self.helpers else ())}
        prefixes = self.cloud.prefixes if self.cloud else ()
        return {k: v for k, v in self.environment.items() if k in names or k.startswith(prefixes)}

    @property
    def variables(self) -> list[str]:
        """The environment variables that the provider's key and headers come from."""
        key = [self.provider["env_key"]] if "env_key" in self.provider else []
        return [*key, *map(str, self.provider.get("env_http_headers", {}).values())]

    @property
    def helpers(self) -> dict[tuple[str, ...], list[str]]:
        """The commands that Codex runs unsandboxed for credentials, by their provider's keys."""
        places = {
            place: reduce(table, place, self.provider)
            for place in [("auth",), ("aws", "credential_export")]
        }
        return {
            place: [str(word) for word in (helper["command"], *helper.get("args", []))]
            for place, helper in places.items()
            if "command" in helper
        }

    @property
    def instruction_files(self) -> list[str]:
        """The names that stand in for AGENTS.md in a folder that has none."""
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
    """Read the model settings from every layer, and check them."""
    options = [parse_option(option) for option in settings.options]
    if settings.stand_in_url:
        return _stand_in(settings.stand_in_url)
    home, machine = settings.codex_home, machine_config.MachineConfig.read()
    own = _read_own(home, settings.profile)
    saved = {machine_config.DEFAULTS: machine.defaults, **own}
    imposed = {
        machine_config.MANAGED: machine.managed,
        machine_config.REQUIREMENTS: machine.requirements,
    }
    asked = [*options, {"model_reasoning_effort": settings.effort} if settings.effort else {}]
    wanted = reduce(merge, [*map(_carried_over, saved.values()), *asked])
    config = reduce(merge, map(_carried_over, imposed.values()), wanted)
    files = saved | imposed
    dotenv, skipped = read_dotenv(home / ".env")
    left_out = {path: _not_carried_over(each) for path, each in own.items()}
    left_out[home / ".env"] = [f"line {number} (not NAME=VALUE)" for number in skipped]
    origins = [str(path) for path, each in files.items() if path in own or _carried_over(each)]
    if options:
        origins.append("--opt")
    if settings.model:
        config["model"] = settings.model
    profile = Profile(
        config,
        reduce(merge, files.values()).get(_STORE, "file"),
        " or ".join(origins),
        dotenv,
        tuple(path for path in (*own, home / ".env") if os.path.isfile(path)),  # noqa: PTH113
        left_out,
    )
    _check_types(profile)
    if "gateway_oauth" in profile.provider:
        raise BadProfile(
            f"The provider {profile.provider_id!r} signs in by gateway_oauth, whose login only "
            f"{home} can use",
            "Give the peer a provider with env_key or auth.command, in a --profile of its own.",
        )
    machine.require("allowed_model_providers", profile.provider_id)
    return _self_contained(profile, home)


def parse_option(option: str) -> Json:
    """Read `KEY=VALUE` as Codex would, so that no spelling of a key gets past the check."""
    key, equals, value = option.partition("=")
    parsed = _toml(option) or _toml(f"{key} = {_quoted(value.strip())}")
    if not (equals and parsed):
        raise BadProfile(
            f"--opt {key!r} is not KEY=VALUE", "Write it as in --opt model_verbosity=low."
        )
    for name in parsed.keys() - _CARRIED_OVER:
        raise BadProfile(
            f"--opt does not take {name!r}, which could change permissions or isolation",
            f"Use {_FLAG_FOR[name]}."
            if name in _FLAG_FOR
            else f"It takes {', '.join(sorted(_CARRIED_OVER))}.",
        )
    return parsed


def _stand_in(url: str) -> Profile:
    provider = {"name": STAND_IN, "base_url": url, "wire_api": "responses"}
    return Profile(
        {"model": STAND_IN, "model_provider": STAND_IN, "model_providers": {STAND_IN: provider}}
    )


def _read_own(home: Path, name: str | None) -> dict[Path, Json]:
    paths = [home / "config.toml"]
    if name is not None:
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise BadProfile(
                f"--profile takes a plain name, not {name!r}",
                f"For {home / 'work.config.toml'}, write --profile work.",
            )
        paths.append(home / f"{name}.config.toml")
    own = {path: read_toml(path, _MEND) for path in paths}
    for path, config in own.items():
        if "profile" in config:
            old = config["profile"]
            raise BadProfile(
                f"Codex no longer takes `profile = {old!r}` in {path}",
                f"Remove it, move [profiles.{old}] to {old}.config.toml, and use --profile {old}.",
            )
        if name in table(config, "profiles"):
            raise BadProfile(
                f"Codex no longer takes [profiles.{name}] in {path}",
                f"Move its settings to {paths[-1]}.",
            )
    if name and not os.path.isfile(paths[-1]):  # noqa: PTH113
        # Codex would go on without it, and a slip of the finger would choose who pays.
        raise BadProfile(f"--profile {name} needs {paths[-1]}", "Create it, or check the name.")
    return own


def _carried_over(config: Json) -> Json:
    features = {
        k: v for k, v in table(config, "features").items() if k in machine_config.ACCOUNT_FEATURES
    }
    kept = {key: value for key, value in config.items() if key in _CARRIED_OVER}
    return kept | ({"features": features} if features else {})


def _not_carried_over(config: Json) -> list[str]:
    """Name the settings that are left out. A value could be a secret, so none is given."""
    names = []
    for key in sorted(config.keys() - _CARRIED_OVER - {_STORE}):
        if key in ("features", "mcp_servers", "profiles"):
            names += [f"{key}.{name}" for name in table(config, key)]
        else:
            names.append(f"{key} (use {_FLAG_FOR[key]})" if key in _FLAG_FOR else key)
    return [name for name in names if name not in leaves(_carried_over(config))]


def _self_contained(profile: Profile, home: Path) -> Profile:
    """Make the settings stand on their own in another folder, without other providers' keys."""

    def absolute(path: str) -> str:
        return str(home / os.path.expanduser(path))  # noqa: PTH111 - `Path`'s raises on `~nobody`.

    config, provider = dict(profile.config), profile.provider
    if file := provider.get("credential_file"):
        provider["credential_file"] = absolute(file)
    if auth := provider.get("auth"):
        provider["auth"] = auth | {"cwd": absolute(auth["cwd"])} if "cwd" in auth else auth
    if profile.provider_id in config.pop("model_providers", {}):
        config["model_providers"] = {profile.provider_id: provider}
    if catalog := config.get("model_catalog_json"):
        config["model_catalog_json"] = path = absolute(catalog)
        if not os.access(path, os.R_OK):
            raise profile.refusal("model_catalog_json", f"{path} cannot be read")
    return replace(profile, config=config)


def _check_types(profile: Profile) -> None:
    """Check the settings that we read before Codex starts. Codex checks the rest."""

    def setting(within: Json, key: str, kind: type) -> Any:
        if not isinstance(value := within.get(key, kind()), kind):
            raise profile.refusal(key, "it has the wrong type")
        return value

    config = profile.config
    if config.get("forced_login_method", "api") not in ("api", "chatgpt"):
        raise profile.refusal("forced_login_method", "it is neither `chatgpt` nor `api`")
    setting(config, "model", str)
    setting(config, "model_catalog_json", str)
    setting(config, "project_doc_fallback_filenames", list)
    setting(config, "project_doc_max_bytes", int)
    providers = setting(config, "model_providers", dict)
    provider = setting(providers, setting(config, "model_provider", str) or OPENAI, dict)
    setting(provider, "env_key", str)
    setting(provider, "env_http_headers", dict)
    setting(provider, "credential_file", str)
    setting(setting(provider, "auth", dict), "args", list)
    setting(setting(provider, "auth", dict), "cwd", str)
    setting(setting(setting(provider, "aws", dict), "credential_export", dict), "args", list)


def _toml(text: str) -> Json:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return {}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
