"""Which peer an operator's command means."""

from dataclasses import replace
from pathlib import Path

import mesh
from connector_codex import folders
from connector_codex.broker.record import running_in
from connector_codex.cli.config.connection import names_a_mesh
from connector_codex.cli.config.flags import JoinFlags, MeshFlags, RunFlags
from connector_codex.cli.config.resolve import join_settings
from connector_codex.settings import Settings
from connector_codex.state import StateFolder


def peer_meant(flags: JoinFlags) -> Settings:
    """Those of `join` with the same flags, but in the folder of a spawn or of `up` if that fits."""
    settings = join_settings(replace(flags, run=RunFlags()))  # Those say nothing of which peer.
    if flags.codex.state_dir:
        return settings
    of_join, workspace = settings.codex.state_dir, settings.codex.workspace
    of_spawn = folders.launched_folder(settings.access, settings.member.name, workspace)
    folder = _last_used(of_spawn, of_join) or of_join
    if not names_a_mesh(flags.where.typed()):
        folder = _likeliest(folder, workspace, flags.where)
    return replace(settings, codex=replace(settings.codex, state_dir=folder))


def _last_used(*candidates: Path) -> Path | None:
    used = [folder for folder in map(StateFolder, candidates) if folder.journal.exists()]
    used.sort(key=lambda folder: (folder.in_use(), folder.journal.stat().st_mtime))
    return used[-1].path if used else None


def _likeliest(of_join: Path, workspace: Path, where: MeshFlags) -> Path:
    """The folder of the peer that runs now, else of the one that ran last, else of the next."""
    if StateFolder(of_join).in_use():
        return of_join
    if running := running_in(workspace):
        return running[0]
    of_up = folders.up_folder(workspace)
    if used := _last_used(of_up, of_join):
        return used
    return of_join if names_a_mesh(where) or mesh.local_mesh() else of_up
