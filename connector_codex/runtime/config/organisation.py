"""An organisation's rules and settings, which only a running Codex can report.

They come with a ChatGPT Business login or from a Mac's MDM, and Codex renews them as it runs. They
are treated like the machine's own, in `machine_config`: a rule that the peer cannot work under is
refused by name, and what the settings would add for senders is switched off.
"""

from functools import reduce

from connector_codex.app_server import AppServer, Json
from connector_codex.runtime.config.files import merge, table
from connector_codex.runtime.config.machine_config import (
    ASK,
    REQUIREMENTS,
    MachineConfig,
    added_features,
)
from connector_codex.runtime.faults import BadProfile
from connector_codex.runtime.threads import APPROVALS, SANDBOX

_ASK = "Ask your organisation's Codex administrator to change it, or use another login."

_NEEDED = {
    "allowed_approval_policies": ("allowedApprovalPolicies", APPROVALS),
    "allowed_sandbox_modes": ("allowedSandboxModes", SANDBOX),
    "allowed_permission_profiles": ("allowedPermissionProfiles", f":{SANDBOX}"),
}
"""Each rule, with its name in Codex's answer and the value that it must allow."""
_WHY = "The peer needs it, since Codex's own sandbox cannot start inside the peer's."

_BENEATH_OURS = ("enterpriseManaged", "mdm")
_ABOVE_OURS = ("legacyManagedConfigTomlFromMdm",)


async def overrides(server: AppServer, fixed: Json) -> Json:
    """Return the settings with which a thread undoes what the organisation adds.

    `fixed` is our own settings. Raises `BadProfile` if a rule leaves the peer no way to work.
    """
    rules, layers = await server.requirements(), await server.config_layers()
    _check_rules(rules, fixed)

    def settings_of(kinds: tuple[str, ...]) -> Json:
        return reduce(merge, (config for kind, config in reversed(layers) if kind in kinds), {})

    theirs = MachineConfig(settings_of(_BENEATH_OURS), settings_of(_ABOVE_OURS), {}, ())
    off = theirs.switched_off()
    if forced := theirs.forced(merge(off, fixed)):
        raise _forced(forced)
    features = {name: False for name in off["features"] if name not in fixed["features"]}
    return {"mcp_servers": off["mcp_servers"], "features": features}


def _check_rules(rules: Json, fixed: Json) -> None:
    for rule, (key, needed) in _NEEDED.items():
        if (allowed := rules.get(key)) is None:
            continue
        if allowed.get(needed) if isinstance(allowed, dict) else needed in allowed:
            continue
        is_local = rule in MachineConfig.read().requirements
        place, ask = (REQUIREMENTS, ASK) if is_local else ("your organisation's rules", _ASK)
        remedy = ask if needed == APPROVALS else f"{_WHY} {ask}"
        raise BadProfile(f"{rule} in {place} rules out {needed!r}", remedy)
    for name in added_features(table(rules, "featureRequirements")):
        if not fixed["features"].get(name):
            raise _forced(f"features.{name}")


def _forced(setting: str) -> BadProfile:
    return BadProfile(f"Your organisation forces {setting}, which senders must not get", _ASK)
