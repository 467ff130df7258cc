"""From flags, variables and files to the `Settings` of a peer.

Strongest first: a flag, a variable, the agent file, the link in `COTAL_LINK`, the config file, the
default. The config file outranks an agent file that it names itself.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import cast

import structlog

import mesh
from connector_codex import folders
from connector_codex.broker.people import PeopleFile
from connector_codex.cli.config import launched, variables
from connector_codex.cli.config.agent_file import Persona, read_agent_file
from connector_codex.cli.config.connection import access_for, link_channels, link_in_file, stated
from connector_codex.cli.config.flags import (
    CodexFlags,
    JoinFlags,
    LimitFlags,
    PeerFlags,
    TrustFlags,
)
from connector_codex.cli.config.material import LaunchMaterial, read_material
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.config.values import channel_names
from connector_codex.errors import SetupError
from connector_codex.settings import (
    FORGE_TOKEN,
    ApprovalMode,
    CodexSettings,
    EventPlaneMode,
    ForgeSettings,
    Limits,
    Settings,
)
from mesh import Access, Creds, Invitation, Kind, Member, UserAuth, device

log = structlog.get_logger()

_DECIDED_BY_THE_LAUNCHER = (
    *("server", "space", "link", "creds"),
    *("name", "role", "channel", "agent_file"),
    *("workspace", "state_dir"),
)
"""The keys that a launched peer ignores in the config file, which serves every project."""


def join_settings(flags: Sources[JoinFlags]) -> Settings:
    if is_launched := launched.is_launched():
        flags = flags.ignoring_in_file(*_DECIDED_BY_THE_LAUNCHER)
    access, persona = access_for(stated(flags)), _join_persona(flags)
    if isinstance(access.auth, Invitation):  # The gateway puts that name on all that it sends.
        persona = persona.overridden(name=access.auth.name)
    _check_launch(access, persona)
    _check_no_names(flags.merged)
    _check_approvals(access, flags.merged)
    state_dir = flags.merged.state_dir
    if is_launched and not state_dir:
        name = variables.text("COTAL_NAME") or persona.name  # The display name can change.
        state_dir = launched.state_folder(access, name, workspace_of(flags.merged))
    settings = peer_settings(
        access, persona, flags, state_dir or folders.peer_folder(access, persona.name)
    )
    path = variables.path("COTAL_LAUNCH_MATERIAL")
    material = read_material(path) if path else LaunchMaterial()
    return replace(
        settings,
        member=replace(
            settings.member,
            actor=variables.text("COTAL_ID"),
            lifecycle_uid=variables.text("COTAL_LIFECYCLE_UID"),
            environment=variables.text("COTAL_ENVIRONMENT"),
            role_from_creds=not is_launched,
        ),
        codex=replace(
            settings.codex,
            approvals=flags.merged.approvals or ApprovalMode.NEVER,
            workspace_given=is_launched or settings.codex.workspace_given,
        ),
        allow_from=frozenset(flags.merged.allow_from or ()),
        operators=frozenset(flags.merged.operator or ()),
        events=_events(flags, material),
        prompt=material.prompt,
        backfill_floor=variables.count("COTAL_BACKFILL_FLOOR"),
    )


def up_persona(flags: Sources[PeerFlags]) -> Persona:
    """Say who the peer of `up` is. Variables have no say, since they may name another peer."""
    return _with_flags(_persona_in_files(flags), flags.typed)


def workspace_of(flags: CodexFlags) -> Path:
    return (flags.workspace or Path.cwd()).resolve()


def peer_settings(
    access: Access, persona: Persona, flags: Sources[PeerFlags], state_dir: Path
) -> Settings:
    _check_attention(persona)
    merged = flags.merged
    return Settings(
        access=access,
        member=_member(persona),
        codex=_codex_settings(access, persona, flags, state_dir),
        forge=_forge_settings(merged),
        limits=Limits(
            max_turns=merged.max_turns or Limits.max_turns,
            turns_per_hour=merged.turns_per_hour or Limits.turns_per_hour,
            turn_timeout=merged.turn_timeout or Limits.turn_timeout,
            tokens_per_day=merged.tokens_per_day,
            sender_tokens_per_day=merged.sender_tokens_per_day,
            prune_after=merged.prune_older_than,
            models=tuple(merged.allow_model or ()),
            efforts=tuple(merged.allow_effort or ()),
        ),
        events=EventPlaneMode.ON if merged.events else EventPlaneMode.OFF,
        persona=persona.body,
        quiet=frozenset(persona.quiet),
        muted=frozenset(persona.muted),
    )


def for_local_up(settings: Settings, flags: CodexFlags) -> Settings:
    """Apply the defaults of an `up` that only its operator can send to, until they invite."""
    if flags.caches is not None:
        return settings
    people = PeopleFile(settings.codex.state_dir)
    codex = replace(settings.codex, caches=True, has_guests=lambda: bool(people.latest().present))
    return replace(settings, codex=codex)


def _join_persona(flags: Sources[JoinFlags]) -> Persona:
    typed = flags.typed
    linked = None if typed.link else link_channels(variables.text("COTAL_LINK"))
    if linked:
        flags = flags.ignoring_in_file("channel")
    if not typed.agent_file and (path := variables.path("COTAL_AGENT_FILE")):
        # The launcher has already merged these three into variables and flags.
        persona = replace(read_agent_file(path), model=None, variant=None, options={})
        persona = _with_gaps_filled(persona, flags.from_file)
    else:
        persona = _persona_in_files(flags)
    if persona.subscribe is None:
        persona = persona.overridden(subscribe=linked or link_channels(link_in_file(flags)))
    persona = _with_variables(persona).overridden(subscribe=link_channels(typed.link))
    return _with_flags(persona, typed)


def _persona_in_files(flags: Sources[PeerFlags]) -> Persona:
    """Combine the agent file with the config file, which outranks one that it names itself."""
    if path := flags.typed.agent_file:
        return _with_gaps_filled(read_agent_file(path), flags.from_file)
    path = flags.from_file.agent_file
    return _with_flags(read_agent_file(path) if path else Persona(), flags.from_file)


def _with_gaps_filled(persona: Persona, flags: PeerFlags) -> Persona:
    return _with_flags(persona, flags).overridden(
        name=persona.name,
        role=persona.role,
        subscribe=persona.subscribe,
        model=persona.model,
        variant=persona.variant,
    )


def _with_variables(persona: Persona) -> Persona:
    return persona.overridden(
        name=variables.text("COTAL_DISPLAY_NAME") or variables.text("COTAL_NAME"),
        role=variables.text("COTAL_ROLE"),
        kind=variables.text("COTAL_KIND"),
        subscribe=variables.items("COTAL_SUBSCRIBE"),
        allow_subscribe=variables.items("COTAL_ALLOW_SUBSCRIBE"),
        allow_publish=variables.items("COTAL_ALLOW_PUBLISH"),
        quiet=variables.items("COTAL_QUIET") or None,
        muted=variables.items("COTAL_MUTED") or None,
        capabilities=variables.items("COTAL_CAPABILITIES") or None,
        model=variables.text("COTAL_MODEL"),
        variant=variables.text("COTAL_VARIANT"),
    )


def _with_flags(persona: Persona, flags: PeerFlags) -> Persona:
    return persona.overridden(
        name=flags.name,
        role=flags.role,
        subscribe=channel_names(flags.channel) if flags.channel else None,
        model=flags.model or None,
        variant=flags.effort or None,
    )


def _member(persona: Persona) -> Member:
    channels = persona.subscribe or ()
    return Member(
        name=persona.name,
        kind=cast(Kind, persona.kind),  # `Member` checks it.
        role=persona.role,
        channels=channels,
        may_read=channels if persona.allow_subscribe == () else persona.allow_subscribe,
        may_post=persona.allow_publish,
        description=persona.description,
        tags=persona.tags,
        meta=persona.meta,
        channel_modes=dict.fromkeys(persona.quiet, "quiet") | dict.fromkeys(persona.muted, "muted"),
    )


def _codex_settings(
    access: Access, persona: Persona, sources: Sources[CodexFlags], state_dir: Path
) -> CodexSettings:
    programs, secrets = _credential_files(access)
    typed, flags = sources.typed, sources.merged
    home = typed.codex_home or variables.path("CODEX_HOME") or flags.codex_home
    return CodexSettings(
        state_dir=state_dir.resolve(),
        workspace=workspace_of(flags),
        workspace_given=flags.workspace is not None,
        workspace_mode=flags.workspace_mode or CodexSettings.workspace_mode,
        base=flags.base,
        remote=flags.remote,
        allow_ci_changes=bool(flags.allow_ci_changes),
        allow_refs=tuple(flags.allow_ref or ()),
        codex_bin=typed.codex_bin or variables.path("COTAL_CODEX_BIN") or flags.codex_bin,
        codex_home=home or Path.home() / ".codex",
        profile=flags.profile,
        model=persona.model,
        effort=persona.variant,
        options=(*(f"{k}={v}" for k, v in persona.options.items()), *(flags.opt or ())),
        hooks=flags.hooks,
        skills=tuple(flags.skills or ()),
        config_file=sources.file.path,
        mcp_servers=sources.file.servers,
        env=tuple(flags.env or ()),
        include=tuple(flags.include or ()),
        allow_hosts=tuple(flags.allow_host or ()),
        network=bool(flags.network),
        caches=bool(flags.caches),
        max_disk=flags.max_disk or CodexSettings.max_disk,
        max_memory=flags.max_memory or CodexSettings.max_memory,
        max_total_memory=flags.max_total_memory,
        allow_read=tuple(flags.allow_read or ()),
        allow_write=tuple(flags.allow_write or ()),
        secrets=(*secrets, *_config_files(sources.file.path)),
        trusted=(*programs, *(flags.protect or ()), *([persona.path] if persona.path else ())),
    )


def _forge_settings(flags: PeerFlags) -> ForgeSettings | None:
    """A missing token is refused only as the peer starts, since `status` needs none."""
    token = variables.text(FORGE_TOKEN)
    for name in flags.env or ():
        if token and token in os.environ.get(name, ""):
            cause = f"--env {name} would give every sender the forge's token"
            raise SetupError(cause, "Take it out of --env.")
    if flags.forge is None:
        if flags.forge_url or flags.forge_poll:
            cause = "--forge-url and --forge-poll need a forge"
            raise SetupError(cause, "Add --forge github or --forge gitea.")
        return None
    poll = flags.forge_poll or ForgeSettings.poll
    return ForgeSettings(kind=flags.forge, token=token or "", url=flags.forge_url, poll=poll)


def _config_files(path: Path | None) -> list[Path]:
    """List the config files, which may hold tokens and can name programs to run unsandboxed."""
    return [folders.config_root(), *([path] if path and path.is_file() else [])]


def _credential_files(access: Access) -> tuple[list[Path], list[Path]]:
    """List the programs that make the peer's credentials, and the files that hold them."""
    match access.auth:
        case Invitation():
            return [], [device.folder()]
        case Creds(path):
            return [], [path]
        case UserAuth(sentinel=sentinel, bearer_command=(program, *arguments)):
            named = [shutil.which(program) or program, *(a.split("=", 1)[-1] for a in arguments)]
            files = [Path(name).absolute() for name in named if os.path.isfile(name)]  # noqa: PTH113
            programs = [file for file in files if os.access(file, os.X_OK)]
            return programs, [sentinel, *(file for file in files if file not in programs)]
    return [], []


def _events(flags: Sources[LimitFlags], material: LaunchMaterial) -> EventPlaneMode:
    wanted = flags.typed.events
    if material.events_required or variables.switch("COTAL_EVENTS_REQUIRED"):
        if wanted is False:
            raise SetupError("This mesh requires events. Drop --no-events.")
        return EventPlaneMode.REQUIRED
    if wanted is None and variables.text("COTAL_EVENTS"):
        wanted = variables.switch("COTAL_EVENTS")
    if wanted is None:
        wanted = flags.from_file.events
    return EventPlaneMode.ON if wanted else EventPlaneMode.OFF


def _check_launch(access: Access, persona: Persona) -> None:
    if variables.text("COTAL_ACCEPTED_TOKEN") and not isinstance(access.auth, Creds):
        raise SetupError("COTAL_ACCEPTED_TOKEN belongs to a creds file. Give one, or unset it.")
    if persona.capabilities:
        # A capability permits tools and asks for nothing, so the peer can do without them.
        log.warning("launch.capabilities_unused", capabilities=persona.capabilities)


def _check_no_names(trust: TrustFlags) -> None:
    for entry in (*(trust.allow_from or ()), *(trust.operator or ())):
        if not (mesh.is_principal(entry) or mesh.is_owner(entry)):
            raise SetupError(
                f"{entry!r} is not a principal (OWNER.ACTOR) or a u_… owner",
                "Only `up` takes a name there. `cotal-codex who` lists principals.",
            )


def _check_approvals(access: Access, trust: TrustFlags) -> None:
    if trust.approvals is not ApprovalMode.ASK:
        return
    if not access.proves_senders:
        raise SetupError(
            "--approvals ask needs a mesh with per-user credentials: on this one anyone could "
            "pose as the operator. Join with --creds or an invitation, or drop the flag."
        )
    if not trust.operator:
        raise SetupError("--approvals ask has nobody to ask. Name them with --operator.")


def _check_attention(persona: Persona) -> None:
    readable = persona.allow_subscribe or persona.subscribe or ()
    for channel in (*persona.quiet, *persona.muted):
        if channel in persona.quiet and channel in persona.muted:
            raise SetupError(f"#{channel} is both quiet and muted. Choose one.")
        if {"*", ">"} & set(channel):
            raise SetupError(f"A wildcard such as {channel} cannot be quiet or muted. Name each.")
        if not any(mesh.channel_matches(pattern, channel) for pattern in readable):
            raise SetupError(f"#{channel} is quiet or muted, but not readable. Subscribe to it.")
