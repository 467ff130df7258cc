"""Finding the peer that an operator's command means, and the settings that it ran with.

`--state-dir` names a peer outright. Otherwise the usual peer is meant: that of a plain `join`, or
the `up` of this workspace, whichever is running or ran last. If neither has run, it is the peer
that works in this folder. If a name is given and the usual peer has another, the name is looked up
among all the peers under the state root.

The config file's `[up]` or `[join]` counts too, whichever command started that peer.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import mesh
from connector_codex import folders
from connector_codex.broker.record import record_path, running_in
from connector_codex.cli.config import variables
from connector_codex.cli.config.connection import access_for, stated, stated_without_file
from connector_codex.cli.config.flags import JoinFlags, WhichPeerFlags
from connector_codex.cli.config.remembered import remembered_link
from connector_codex.cli.config.resolve import join_settings
from connector_codex.cli.config.sources import Sources
from connector_codex.errors import SetupError
from connector_codex.host.store.positions import ReadPositions
from connector_codex.host.store.status import reading
from connector_codex.settings import DEFAULT_NAME, CodexSettings, Settings
from connector_codex.state import StateFolder

F = TypeVar("F", bound=WhichPeerFlags | JoinFlags)


def find_peer(flags: Sources[WhichPeerFlags]) -> Path:
    """Return the peer's state folder."""
    flags, typed = with_peers_table(flags), flags.typed
    if typed.state_dir:
        found = _name_in(typed.state_dir) if typed.name else None
        if typed.name and found and not _is_named(typed.state_dir, typed.name):
            cause = f"{typed.state_dir} is the state folder of {found}, not of {typed.name}"
            raise SetupError(cause, "Give either --name or --state-dir.")
        return typed.state_dir.resolve()
    join = _as_join(flags)
    settings = join_settings(join)
    usual, name = _usual_folder(join, settings), typed.name or settings.member.name
    if not (typed.name or flags.from_file.state_dir or _last_used(usual)):
        # An invitation names its peer, so whoever started that one has typed no name.
        here = _last_used(*filter(_works_here, folders.all_state_folders()))
        if here and name == DEFAULT_NAME:
            return here
    if not typed.name and (invitation := guests_invitation(join, usual)):
        host = invitation.spelled(invitation.servers[0])
        raise SetupError(
            f"That command runs on the host, and you are a guest of {host}",
            "Ask its operator. In `chat`, /help lists what you can do from here.",
        )
    is_this_up = flags.file.started_by == "up" and _last_used(usual)  # Its name may be a flag's.
    if not typed.name and (name == DEFAULT_NAME or flags.from_file.state_dir or is_this_up):
        return usual
    return usual if _is_named(usual, name) else _look_up(name)


def with_peers_table(flags: Sources[F]) -> Sources[F]:
    """Add the config file's `[up]` or `[join]`: the one whose peer runs, or else ran last."""
    if flags.file.started_by or flags.file.entries.keys().isdisjoint(("up", "join")):
        return flags
    if stated_without_file(_as_join(flags).typed):
        return flags.for_peer_of("join")
    started_by, name = {}, flags.typed.name
    for command in ("up", "join"):
        with suppress(SetupError, mesh.MeshError):  # One table's mistake must not hide the other.
            join = _as_join(flags.for_peer_of(command))
            folder = _usual_folder(join, join_settings(join))
            is_its_own = record_path(folder).exists() == (command == "up")
            if is_its_own and (not name or _is_named(folder, name)):
                started_by[folder] = command
    if latest := _last_used(*started_by):
        return flags.for_peer_of(started_by[latest])
    for_join = flags.for_peer_of("join")
    is_for_join = "up" not in flags.file.entries or stated(_as_join(for_join))
    return for_join if is_for_join else flags.for_peer_of("up")


def guests_invitation(flags: Sources[JoinFlags], state_dir: Path) -> mesh.Access | None:
    """Return the person's invitation, unless the folder that they would mean holds a peer."""
    given, remembered = stated(flags), remembered_link()
    access = access_for(given) if given else remembered and remembered.access
    if access and isinstance(access.auth, mesh.Invitation) and not _last_used(state_dir):
        return access
    return None


def saved_settings(flags: Sources[WhichPeerFlags]) -> CodexSettings:
    """Return the settings that the peer last ran with, and all the paths that it protected.

    The config file and the variables supply whatever the state folder has not saved.
    """
    flags = with_peers_table(flags)
    folder = StateFolder(find_peer(flags))
    settings = folder.load_settings(join_settings(_as_join(flags)).codex)
    # The variable is the way out if the saved program has moved.
    return replace(settings, codex_bin=variables.path("COTAL_CODEX_BIN") or settings.codex_bin)


def settings_to_start(flags: Sources[JoinFlags]) -> Settings:
    """Return the settings for `doctor` and `login`, whose peer may never have run."""
    flags = with_peers_table(flags)
    if flags.file.started_by == "up" or not stated(flags):
        flags = _as_join(flags)  # The peer of `up` takes names, and has an operator.
    settings = join_settings(flags)
    folder, of_join = _usual_folder(flags, settings), settings.codex.state_dir
    if flags.typed.name and not _is_named(folder, flags.typed.name) and _last_used(of_join):
        folder = of_join
    return replace(settings, codex=replace(settings.codex, state_dir=folder))


def _as_join(flags: Sources[WhichPeerFlags | JoinFlags]) -> Sources[JoinFlags]:
    """Return the flags of a `join` with these flags and this config file.

    Who may ask and approve is left out, since `join` checks that against flags that we may lack.
    """

    def laid_over(base: JoinFlags, own: WhichPeerFlags | JoinFlags) -> JoinFlags:
        if not isinstance(own, JoinFlags):
            own = replace(base, name=own.name, state_dir=own.state_dir)
        return replace(own, approvals=None, allow_from=None, operator=None)

    from_file = laid_over(flags.file.flags(JoinFlags), flags.from_file)
    return Sources(laid_over(JoinFlags(), flags.typed), from_file, flags.file)


def _usual_folder(flags: Sources[JoinFlags], settings: Settings) -> Path:
    """Return the folder of the peer that runs now, else that ran last, else that would run next."""
    of_join, workspace = settings.codex.state_dir, settings.codex.workspace
    if flags.merged.state_dir:
        return of_join
    of_spawn = folders.launched_folder(settings.access, settings.member.name, workspace)
    joined = _last_used(of_spawn, of_join) or of_join
    if stated_without_file(flags.typed) or StateFolder(joined).in_use():
        return joined
    if running := running_in(workspace):
        return running[0]
    of_up = folders.up_folder(workspace)
    if used := _last_used(of_up, joined):
        return used
    return joined if stated(flags) or mesh.local_mesh() else of_up


def _last_used(*candidates: Path) -> Path | None:
    used = [folder for folder in map(StateFolder, candidates) if folder.journal.exists()]
    used.sort(key=lambda folder: (folder.in_use(), folder.journal.stat().st_mtime))
    return used[-1].path if used else None


def _look_up(name: str) -> Path:
    """Find a peer by name. Of several, take the one that works here, and then the one that runs."""
    names = {}
    for path in folders.all_state_folders():
        with suppress(SetupError):  # One damaged journal must not hide the other peers.
            if found := _name_in(path):
                names[path] = found
    named = [path for path in names if names[path].casefold() == name.casefold()]
    if not named:
        others = f"These have: {', '.join(sorted(set(names.values())))}. " if names else ""
        remedy = f"{others}If it has a state folder of your choice, give --state-dir."
        raise SetupError(f"No peer has run under the name {name}", remedy)
    if len(named) > 1:
        named = [path for path in named if _works_here(path)] or named
        named = [path for path in named if StateFolder(path).in_use()] or named
    if len(named) > 1:
        choices = ", ".join(map(str, named))
        raise SetupError(f"Several peers are named {name}", f"Give --state-dir one of: {choices}")
    return named[0]


def _works_here(state_dir: Path) -> bool:
    workspace = StateFolder(state_dir).saved_workspace()
    return workspace is not None and Path.cwd().is_relative_to(workspace)


def _is_named(state_dir: Path, name: str) -> bool:
    return (_name_in(state_dir) or "").casefold() == name.casefold()


def _name_in(state_dir: Path) -> str | None:
    """Return the name under which the folder's peer last joined."""
    if not StateFolder(state_dir).journal.exists():
        return None
    with reading(state_dir) as db:
        return ReadPositions(db).peer()[0]
