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
from connector_codex.cli.config import launched, variables
from connector_codex.cli.config.agent_file import Persona, read_agent_file
from connector_codex.cli.config.connection import access_for, filed_link, link_channels, stated
from connector_codex.cli.config.flags import (
    CardFlags,
    CodexFlags,
    JoinFlags,
    MeshFlags,
    RunFlags,
    TrustFlags,
)
from connector_codex.cli.config.groups import Flags
from connector_codex.cli.config.material import Material, read_material
from connector_codex.errors import SetupError
from connector_codex.settings import ApprovalMode, CodexSettings, Events, Limits, Settings
from mesh import Access, Creds, Kind, Member, UserAuth

log = structlog.get_logger()


def join_settings(flags: JoinFlags) -> Settings:
    where, card, codex, trust, run = flags.where, flags.card, flags.codex, flags.trust, flags.run
    if is_launched := launched.is_launched():  # Then no file says who the peer is, or on what mesh.
        where, card = where.typed(), card.typed()
    access = access_for(stated(where))
    persona = _inherited_persona(where, card, codex)
    _check_launch(access, persona)
    _check_approvals(access, trust)
    if is_launched:  # The name that is shown can change.
        codex = launched.placed(codex, access, variables.text("COTAL_NAME") or persona.name)
    state_dir = codex.state_dir or folders.peer_folder(access, persona.name)
    settings = peer_settings(access, persona, codex, run, state_dir)
    path = variables.path("COTAL_LAUNCH_MATERIAL")
    material = read_material(path) if path else Material()
    return replace(
        settings,
        member=replace(
            settings.member,
            actor=variables.text("COTAL_ID"),
            lifecycle_uid=variables.text("COTAL_LIFECYCLE_UID"),
            environment=variables.text("COTAL_ENVIRONMENT"),
            role_from_creds=not is_launched,
        ),
        codex=replace(settings.codex, approvals=trust.approvals),
        allow_from=frozenset(trust.allow_from or ()),
        operators=frozenset(trust.operator or ()),
        events=_events(run, material),
        prompt=material.prompt,
        backfill_floor=variables.count("COTAL_BACKFILL_FLOOR"),
    )


def typed_persona(card: CardFlags, codex: CodexFlags) -> Persona:
    """What the flags and the config file alone say, with the agent file that they name."""
    return _with_flags(_named_persona(card, codex), card.typed(), codex.typed())


def workspace_of(codex: CodexFlags) -> Path:
    return (codex.workspace or Path.cwd()).resolve()


def peer_settings(
    access: Access, persona: Persona, codex: CodexFlags, run: RunFlags, state_dir: Path
) -> Settings:
    _check_attention(persona)
    return Settings(
        access=access,
        member=_member(persona),
        codex=_codex_settings(access, persona, codex, state_dir),
        limits=Limits(
            max_turns=run.max_turns,
            turns_per_hour=run.turns_per_hour,
            turn_timeout=run.turn_timeout or Limits.turn_timeout,
            tokens_per_day=run.tokens_per_day,
            sender_tokens_per_day=run.sender_tokens_per_day,
            prune_after=run.prune_older_than,
        ),
        events=Events.ON if run.events else Events.OFF,
        persona=persona.body,
        quiet=frozenset(persona.quiet),
        muted=frozenset(persona.muted),
    )


def _inherited_persona(where: MeshFlags, card: CardFlags, codex: CodexFlags) -> Persona:
    link = where.typed().link
    by_variable = None if link else link_channels(variables.text("COTAL_LINK"))
    if by_variable and "channel" in card.filed:
        card = replace(card, channel=None)
    if not card.typed().agent_file and (path := variables.path("COTAL_AGENT_FILE")):
        # The launcher has already merged these three into variables and flags.
        persona = replace(read_agent_file(path), model=None, variant=None, options={})
        persona = _over_the_file(persona, card, codex)
    else:
        persona = _named_persona(card, codex)
    if persona.subscribe is None:
        persona = persona.overridden(subscribe=by_variable or link_channels(filed_link(where)))
    persona = _with_variables(persona).overridden(subscribe=link_channels(link))
    return _with_flags(persona, card.typed(), codex.typed())


def _named_persona(card: CardFlags, codex: CodexFlags) -> Persona:
    if path := card.typed().agent_file:
        return _over_the_file(read_agent_file(path), card, codex)
    persona = read_agent_file(card.agent_file) if card.agent_file else Persona()
    return _with_flags(persona, card, codex)


def _over_the_file(persona: Persona, card: CardFlags, codex: CodexFlags) -> Persona:
    """An agent file's persona, with its gaps filled from the config file."""
    return _with_flags(persona, card, codex).overridden(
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


def _with_flags(persona: Persona, card: CardFlags, codex: CodexFlags) -> Persona:
    channels = variables.channels(card.channel) if card.channel else None
    return persona.overridden(
        name=card.name,
        role=card.role,
        subscribe=channels,
        model=codex.model or None,
        variant=codex.effort or None,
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
    access: Access, persona: Persona, flags: CodexFlags, state_dir: Path
) -> CodexSettings:
    programs, secrets = _credential_files(access)
    typed = flags.typed()
    home = typed.codex_home or variables.path("CODEX_HOME") or flags.codex_home
    return CodexSettings(
        state_dir=state_dir.resolve(),
        workspace=workspace_of(flags),
        workspace_given=flags.workspace is not None,
        workspace_mode=flags.workspace_mode,
        codex_bin=typed.codex_bin or variables.path("COTAL_CODEX_BIN") or flags.codex_bin,
        codex_home=home or Path.home() / ".codex",
        profile=flags.profile,
        model=persona.model,
        effort=persona.variant,
        options=(*(f"{k}={v}" for k, v in persona.options.items()), *(flags.opt or ())),
        hooks=flags.hooks,
        skills=tuple(flags.skills or ()),
        config_file=flags.config.path,
        mcp_servers=flags.config.servers,
        env=tuple(flags.env or ()),
        include=tuple(flags.include or ()),
        allow_hosts=tuple(flags.allow_host or ()),
        network=flags.network,
        max_disk=flags.max_disk or CodexSettings.max_disk,
        max_memory=flags.max_memory or CodexSettings.max_memory,
        allow_read=tuple(flags.allow_read or ()),
        allow_write=tuple(flags.allow_write or ()),
        secrets=(*secrets, *_config_files(flags)),
        trusted=(*programs, *(flags.protect or ()), *([persona.path] if persona.path else ())),
    )


def _config_files(flags: Flags) -> list[Path]:
    """They may hold tokens, and whoever wrote one could name a program to run unsandboxed."""
    path = flags.config.path
    return [folders.config_root(), *([path] if path and path.is_file() else [])]


def _credential_files(access: Access) -> tuple[list[Path], list[Path]]:
    """The programs that make our credentials, and the files that hold them."""
    match access.auth:
        case Creds(path):
            return [], [path]
        case UserAuth(sentinel=sentinel, bearer_command=(program, *arguments)):
            named = [shutil.which(program) or program, *(a.split("=", 1)[-1] for a in arguments)]
            files = [Path(name).absolute() for name in named if os.path.isfile(name)]  # noqa: PTH113
            programs = [file for file in files if os.access(file, os.X_OK)]
            return programs, [sentinel, *(file for file in files if file not in programs)]
    return [], []


def _events(run: RunFlags, material: Material) -> Events:
    wanted = run.typed().events
    if material.events_required or variables.switch("COTAL_EVENTS_REQUIRED"):
        if wanted is False:
            raise SetupError("This mesh requires events. Drop --no-events.")
        return Events.REQUIRED
    if wanted is None:
        wanted = variables.switch("COTAL_EVENTS") if variables.text("COTAL_EVENTS") else run.events
    return Events.ON if wanted else Events.OFF


def _check_launch(access: Access, persona: Persona) -> None:
    if variables.text("COTAL_ACCEPTED_TOKEN") and not isinstance(access.auth, Creds):
        raise SetupError("COTAL_ACCEPTED_TOKEN belongs to a creds file. Give one, or unset it.")
    if persona.capabilities:
        # A capability permits tools and asks for nothing, so the peer can do without them.
        log.warning("launch.capabilities_unused", capabilities=persona.capabilities)


def _check_approvals(access: Access, trust: TrustFlags) -> None:
    if trust.approvals is ApprovalMode.NEVER:
        return
    if not access.authenticated:
        raise SetupError(
            "--approvals ask needs a mesh with per-user credentials: on this one anyone could "
            "pose as the operator. Join with --creds, or drop the flag."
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
