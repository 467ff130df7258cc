"""Which projects a state folder's conversations work in."""

from collections import Counter
from pathlib import Path

from connector_codex.host.store.database import Database, open_database
from connector_codex.host.store.scopes import Threads
from connector_codex.runtime import project_of
from connector_codex.state import StateFolder


def projects_in(db: Database, state_dir: Path) -> Counter[Path]:
    """Return each project's folder, with its number of conversations."""
    projects = (
        project_of(state_dir, scope.slug, Path(saved.cwd) if saved.cwd else None)
        for scope, saved in Threads(db).all()
    )
    return Counter(filter(None, projects))


def read_projects(state_dir: Path) -> set[Path]:
    """Return a state folder's projects, without changing or locking it."""
    if not (journal := StateFolder(state_dir).journal).exists():
        return set()
    with open_database(journal, read_only=True) as db:
        return set(projects_in(db, state_dir))
