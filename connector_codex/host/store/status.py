"""What `cotal-codex status` shows, read from the journal while the peer runs or after."""

from dataclasses import dataclass
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.host.store.database import open_database
from connector_codex.host.store.requests import Journal
from connector_codex.state import StateFolder


@dataclass(frozen=True)
class ScopeStatus:
    scope: str
    thread: str | None
    model: str | None
    open_requests: int
    turns: int
    tokens: int
    last_active: float | None
    """Seconds since the epoch."""


@dataclass(frozen=True)
class Status:
    running: bool
    name: str
    principal: str
    scopes: list[ScopeStatus]


def read_status(state_dir: Path) -> Status:
    folder = StateFolder(state_dir)
    if not folder.journal.exists():
        raise SetupError(f"No peer has run on {state_dir}. Name its folder with --state-dir.")
    with open_database(folder.journal, read_only=True) as db:
        journal = Journal(db)
        records = {record.name: record for record in journal.scopes() if record.last_active}
        for job in journal.open_jobs():
            records.setdefault(job.request.scope, journal.scope(job.request.scope))
        scopes = [
            ScopeStatus(
                scope=name,
                thread=record.thread,
                model=record.chosen_model or record.model,
                open_requests=journal.open_count(name),
                turns=record.turns,
                tokens=record.tokens,
                last_active=record.last_active or None,
            )
            for name, record in records.items()
        ]
        return Status(folder.in_use(), *journal.peer(), scopes)
