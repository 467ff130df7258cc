"""The machine-wide Codex configuration, which applies to a private home as to any other.

Its choice of model and account holds, and so does whatever it forbids. What it would add for
senders is switched off or, where it outranks us, stops the peer.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from connector_codex.app_server import Json
from connector_codex.runtime.config.files import leaves, merge, read_toml, table
from connector_codex.runtime.faults import BadProfile

FOLDER = Path("/etc/codex")
DEFAULTS = FOLDER / "config.toml"
MANAGED = FOLDER / "managed_config.toml"
REQUIREMENTS = FOLDER / "requirements.toml"

ASK = "Ask this machine's administrator to change it, or run the peer on another machine."

ACCOUNT_FEATURES = frozenset(
    {
        *("fast_mode", "ultrafast_mode", "respect_system_proxy", "system_proxy_fallback"),
        *("api_key_cyber_access_programs", "api_key_model_discovery", "use_agent_identity"),
        "enable_request_compression",
    }
)
"""Features that decide the price of a request, its route, or how it is sent."""

_HARMLESS_FEATURES = ACCOUNT_FEATURES | {
    *("code_mode_host", "shell_tool", "unified_exec", "unified_exec_tty", "view_image"),
    *("default_mode_request_user_input", "personality", "sleep_tool"),
}
"""Features that senders have anyway. Any other may bring a tool, now or in a later Codex."""


@dataclass(frozen=True, repr=False)
class MachineConfig:
    defaults: Json
    """Settings that a home's own override."""
    managed: Json
    """Settings that override a home's own."""
    requirements: Json
    skills: tuple[Path, ...]

    @classmethod
    def read(cls) -> "MachineConfig":
        skills = [
            Path(folder, "SKILL.md")
            for folder, _, files in os.walk(FOLDER / "skills", followlinks=True)
            if "SKILL.md" in files
        ]
        return cls(
            read_toml(DEFAULTS, ASK),
            read_toml(MANAGED, ASK),
            read_toml(REQUIREMENTS, ASK),
            tuple(sorted(skills)),
        )

    def switched_off(self) -> Json:
        """The settings that undo what the machine adds."""
        both = merge(self.defaults, self.managed)
        return {
            "mcp_servers": {name: {"enabled": False} for name in table(both, "mcp_servers")},
            "features": dict.fromkeys(added_features(table(both, "features")), False),
            "skills": {"config": [{"path": str(path), "enabled": False} for path in self.skills]},
        }

    def check(self, fixed: Json) -> None:
        """Refuse what outranks `fixed`, our own settings, to give senders more."""
        features = table(fixed, "features")
        for key in ("features", "feature_requirements"):
            for name in added_features(table(self.requirements, key)):
                if not features.get(name):
                    raise _forced(REQUIREMENTS, f"{key}.{name}")
        if setting := self.forced(fixed):
            raise _forced(MANAGED, setting)

    def forced(self, fixed: Json) -> str | None:
        """Name a managed setting that overrides `fixed` to give senders more."""
        for name in added_features(table(self.managed, "features")):
            if not table(fixed, "features").get(name):
                return f"features.{name}"
        guarded = ("agents", "mcp_servers", "notify", "skills", "web_search")
        ours = leaves({key: fixed[key] for key in guarded if key in fixed})
        for name, value in leaves(self.managed).items():
            if ours.get(name, value) != value:
                return name
        return None

    def allows(self, key: str, value: str) -> bool:
        allowed = self.requirements.get(key)
        return not isinstance(allowed, list) or value in allowed

    def require(self, key: str, value: str) -> None:
        if not self.allows(key, value):
            raise BadProfile(f"{key} in {REQUIREMENTS} rules out {value!r}, which is needed", ASK)


def added_features(features: Json) -> list[str]:
    on = (k for k, v in features.items() if v is True or table(features, k).get("enabled"))
    return [name for name in on if name not in _HARMLESS_FEATURES]


def _forced(path: Path, setting: str) -> BadProfile:
    return BadProfile(f"{path} forces {setting}, which senders must not get", ASK)
