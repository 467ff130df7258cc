"""A peer that the official launcher started belongs to the folder that it was started in."""

from dataclasses import replace
from pathlib import Path

import structlog

from connector_codex import folders
from connector_codex.cli.config import variables
from connector_codex.cli.config.flags import CodexFlags
from connector_codex.errors import SetupError
from mesh import Access

log = structlog.get_logger()


def is_launched() -> bool:
    return variables.path("COTAL_LAUNCH_MATERIAL") is not None


def placed(codex: CodexFlags, access: Access, name: str) -> CodexFlags:
    """The config file serves every project, so it has no say in these two."""
    typed = codex.typed()
    workspace = (typed.workspace or Path.cwd()).resolve()
    state_dir = typed.state_dir or _state_folder(access, name, workspace)
    filed = codex.filed - {"workspace", "state_dir"}
    return replace(codex, workspace=workspace, state_dir=state_dir, filed=filed)


def _state_folder(access: Access, name: str, workspace: Path) -> Path:
    """The folder that goes by name alone, as in 0.1.0, serves if all its conversations are here."""
    from connector_codex.host.store.projects import read_projects

    own, named = folders.launched_folder(access, name, workspace), folders.peer_folder(access, name)
    if own.exists():
        return own
    try:
        projects = read_projects(named)
    except SetupError as fault:
        log.warning("state.not_taken_over", cause=str(fault))
        return own
    if workspace in projects and len(projects) > 1:
        cause = f"{named} also has conversations of other projects. `join` by hand still opens it."
        log.warning("state.not_taken_over", cause=cause)
    return named if projects == {workspace} else own
