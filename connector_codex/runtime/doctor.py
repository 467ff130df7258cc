"""The checks of a start, each reported by itself. No model is asked anything."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.codex import Codex
from connector_codex.runtime.config import machine_config
from connector_codex.runtime.config.account import KEY_VARIABLES, Account, find_account
from connector_codex.runtime.config.binary import NEWEST_TESTED, Binary, dotted, find_binary
from connector_codex.runtime.config.files import table
from connector_codex.runtime.config.profile import OPENAI, Profile, read_profile
from connector_codex.runtime.config.skills import operators_skills
from connector_codex.runtime.faults import BadProfile, writing
from connector_codex.runtime.killed_turn_cleanup import move_planted_files_aside
from connector_codex.runtime.mcp.placement import Server, place_servers
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.workspace import check_folders, listed, try_remote
from connector_codex.settings import CodexSettings
from connector_codex.system.paths import real
from connector_codex.text import counted

_PRIVATE = {
    "AGENTS.md": "your private instructions; use --agent-file",
    "AGENTS.override.md": "your private instructions; use --agent-file",
    "hooks.json": "use --hooks",
    "rules": "the sandbox decides what commands may do",
    "skills": "use --skills",
}
"""What a Codex home can hold beside its settings, each with what the peer has instead."""


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


async def diagnose(settings: CodexSettings) -> list[Check]:
    """Run every check. One that cannot run until another passes is left out."""
    checks: list[Check] = []

    @contextmanager
    def checking(name: str) -> Iterator[None]:
        try:
            yield
        except SetupError as fault:
            # Some settings are found wanting only when Codex starts, for another check.
            name = "profile" if isinstance(fault, BadProfile) else name
            checks.append(Check(name, False, fault.cause, fault.remedy))

    move_planted_files_aside(real(settings.state_dir))
    binary, usable = None, False
    profile, account = Profile({}), Account("none")
    with checking("codex"):
        binary = find_binary(settings.codex_bin)
        checks += [Check("codex", True, str(binary.path)), _version(binary)]
    with checking("login"):
        profile = read_profile(settings)
        checks += [Check("left out", True, each) for each in _left_out(settings, profile)]
        account = find_account(settings, profile)
        checks.append(Check("login", True, account.description))
    if binary and (effort := profile.config.get("model_reasoning_effort")):
        checks.append(await _effort(str(effort), binary, profile))
    with checking("workspace"):
        check_folders(settings)
        checks.append(Check("workspace", True, f"{settings.workspace} ({settings.workspace_mode})"))
        usable = True
    if usable and settings.remote:
        with checking("remote"):
            checks.append(Check("remote", True, await try_remote(settings)))
    if settings.skills:
        with checking("skills"):
            names = (folder.name for folder in operators_skills(settings.skills))
            checks.append(Check("skills", True, ", ".join(names)))
    if usable:
        with checking("mcp"):
            checks += [await _check_server(server) for server in place_servers(settings)]
    settings = replace(settings, skills=(), mcp_servers={})
    if not (binary and usable):
        return checks
    with checking("sandbox"):
        codex, reach = await _trial_run(replace(settings, hooks=None), binary, profile, account)
        checks += reach
        if unknown := ", ".join(codex.unknown_settings):
            checks.append(Check("left out", True, f"unknown to this Codex: {unknown}"))
        checks.append(
            Check(
                "sandbox", True, "Codex runs commands only there, out of reach of the state folder"
            )
        )
    if settings.hooks and checks[-1].ok:
        with checking("hooks"):
            await _trial_run(settings, binary, profile, account)
            checks.append(Check("hooks", True, f"Codex lists every hook in {settings.hooks}"))
    return checks


async def _check_server(server: Server) -> Check:
    from connector_codex.runtime.mcp.client import ServerUnavailable, fetch_offer, only_reads

    name, listing = f"mcp {server.name}", server.listing
    try:
        tools = (await fetch_offer(server)).tools
    except ServerUnavailable as fault:
        return Check(name, False, fault.cause, fault.remedy)
    named = {*listing.tools, *(listing.enabled_tools or ()), *listing.disabled_tools}
    if unknown := sorted(named - tools.keys()):
        return Check(name, False, f"It has no tool {unknown[0]!r}", f"It has {', '.join(tools)}.")
    offered = [tool for tool in tools.values() if listing.offers(tool.name)]
    asked = [t.name for t in offered if listing.needs_approval(t.name, only_reads=only_reads(t))]
    detail = counted(len(offered), "tool")
    if asked:
        detail += f"; these need approval: {', '.join(asked)}"
    return Check(name, True, detail)


def _version(binary: Binary) -> Check:
    detail = dotted(binary.version)
    if binary.version > NEWEST_TESTED:
        detail += f" (newer than {dotted(NEWEST_TESTED)}, the newest tested)"
    return Check("version", True, detail)


def _left_out(settings: CodexSettings, profile: Profile) -> list[str]:
    """List what the operator's own Codex would use and the peer's does not, a line per place."""
    home, machine = settings.codex_home, machine_config.MachineConfig.read()
    off = machine.switched_off()
    used = {*profile.passed_on, *KEY_VARIABLES}
    found = {
        **profile.left_out,
        home: [f"{name} ({why})" for name, why in _PRIVATE.items() if os.path.exists(home / name)],  # noqa: PTH110
        machine_config.FOLDER: [
            *(f"{key}.{name}" for key in ("features", "mcp_servers") for name in table(off, key)),
            *(key for key in ("hooks", "notify") if key in machine.defaults | machine.managed),
            *(f"skills/{skill.parent.name}" for skill in machine.skills),
        ],
    }
    found[home / ".env"] = [*sorted(profile.dotenv.keys() - used), *found.get(home / ".env", [])]
    lines = [f"{place}: {', '.join(names)}" for place, names in found.items() if names]
    if profile.provider_id == OPENAI and profile.environment.get("OPENAI_BASE_URL"):
        lines.append("OPENAI_BASE_URL, which Codex does not read (set openai_base_url)")
    return lines


async def _effort(effort: str, binary: Binary, profile: Profile) -> Check:
    """Check the reasoning effort. Codex sends any word, and the provider then refuses all."""
    known = await _efforts(binary, profile)
    close = get_close_matches(effort.lower(), known, n=1)
    # Another provider may have levels of its own.
    if not known or effort in known or not (close or profile.lists_models):
        return Check("effort", True, effort)
    choice = repr(close[0]) if close else f"one of {', '.join(known)}"
    remedy = f"Give --effort or model_reasoning_effort {choice}."
    return Check("effort", False, f"No model has the effort {effort!r}", remedy)


async def _efforts(binary: Binary, profile: Profile) -> list[str]:
    """List the efforts of all models, since a sender can change the model. It may be empty."""
    with (
        suppress(OSError, ValueError, LookupError, TypeError),
        tempfile.TemporaryDirectory() as home,
        anyio.move_on_after(10),
    ):
        command = [str(binary.path), "debug", "models", "--bundled"]
        done = await anyio.run_process(command, env={"CODEX_HOME": home}, check=False)
        catalogs = [done.stdout, *(path.read_bytes() for path in profile.catalog)]
        models = [model for catalog in catalogs for model in json.loads(catalog)["models"]]
        levels = [
            each["effort"] for model in models for each in model["supported_reasoning_levels"]
        ]
        return [*dict.fromkeys(["none", "minimal", *levels])]
    return []


async def _trial_run(
    settings: CodexSettings, binary: Binary, profile: Profile, account: Account
) -> tuple[Codex, list[Check]]:
    """Start Codex in a state folder of its own, since a peer may be running in the real one."""
    inside = settings.state_dir if os.access(settings.state_dir, os.W_OK) else None
    with (
        writing(settings.state_dir),
        tempfile.TemporaryDirectory(
            prefix="trial-", dir=inside, ignore_cleanup_errors=True
        ) as state,
    ):
        trial = replace(settings, state_dir=Path(state))
        protected = Protected.named_in(settings).adding(secret=[trial.state_dir])
        codex = Codex(trial, binary, profile, account, protected)
        async with codex.launch():
            return codex, await _what_senders_get(codex)


async def _what_senders_get(codex: Codex) -> list[Check]:
    project, policy = codex.workspaces.usual.project, codex.workspaces.usual.policy
    async with project.store_in_use():
        given, withheld = await project.survey()
    files = ["all that is committed"] if project.repository else []
    if given:
        files.append(listed(given, 20))
    hidden = [listed(withheld, 50)] if withheld else []
    lines = {
        "senders get": "; ".join(files) or "an empty folder",
        "tools": listed([*map(str, policy.tools)], 50),
        "withheld": "; ".join([*hidden, "your home folder, your variables and most of /etc"]),
        "caches": policy.caches.note_for_the_operator(),
    }
    return [Check(name, True, detail) for name, detail in lines.items() if detail]
