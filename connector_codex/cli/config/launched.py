"""What differs for a peer that the official launcher has started."""

from pathlib import Path

import structlog

from connector_codex import folders
from connector_codex.cli.config import variables
from connector_codex.errors import SetupError
from mesh import Access

log = structlog.get_logger()


def is_launched() -> bool:
    return variables.path("COTAL_LAUNCH_MATERIAL") is not None


def state_folder(access: Access, name: str, workspace: Path) -> Path:
    """Choose the state folder of a launched peer, which has one for each project.

    A folder that goes by the name alone, as 0.1.0 made them, is used if all its conversations are
    in this project.
    """
    from connector_codex.host.store.scope_projects import read_projects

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
