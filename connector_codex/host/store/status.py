"""What `cotal-codex status` shows, read from the journal while the peer runs or after."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.host.request import ReplyAddress, ScopeId
from connector_codex.host.store.conversations import Conversations
from connector_codex.host.store.database import Database, open_database
from connector_codex.host.store.ledger import TurnLedger
from connector_codex.host.store.names import ScopeNames
from connector_codex.host.store.positions import ReadPositions
from connector_codex.host.store.requests import Requests
from connector_codex.host.store.scopes import SavedThread, Threads
from connector_codex.state import StateFolder


@dataclass(frozen=True)
class ScopeStatus:
    """One scope's line in `cotal-codex status`."""

    scope: str
    name: str | None
    """The scope's channel, or the name that its sender last gave."""
    subject: str | None
    branch: str | None
    work: str
    thread: str | None
    model: str | None
    open_requests: int
    turns: int
    tokens: int
    last_active: float | None
    """Seconds since the epoch."""


@dataclass(frozen=True)
class Status:
    """A peer and its scopes."""

    running: bool
    name: str
    principal: str
    scopes: list[ScopeStatus]


def reading(state_dir: Path) -> AbstractContextManager[Database]:
    folder = StateFolder(state_dir)
    if not folder.journal.exists():
        raise SetupError(f"No peer has run on {state_dir}. Name its folder with --state-dir.")
    return open_database(folder.journal, read_only=True)


def read_status(state_dir: Path) -> Status:
    with reading(state_dir) as db:
        threads = {scope: saved for scope, saved in Threads(db).all() if saved.last_active}
        open_counts, ledger = Requests(db).open_counts(), TurnLedger(db)
        for scope in map(ScopeId.parse, open_counts):
            threads.setdefault(scope, SavedThread())
        scopes = [
            ScopeStatus(
                scope=str(scope),
                name=ScopeNames(db).of(scope),
                **vars(Conversations(db, state_dir).summary(scope)),
                thread=saved.id,
                model=saved.chosen_model or saved.model,
                open_requests=open_counts.get(str(scope), 0),
                **vars(ledger.usage(scope)),
                last_active=saved.last_active or None,
            )
            for scope, saved in threads.items()
        ]
        return Status(StateFolder(state_dir).in_use(), *ReadPositions(db).peer(), scopes)


def posts_read_to(state_dir: Path) -> int:
    """Return the sequence up to which the peer has read the posts of all its channels."""
    with reading(state_dir) as db:
        return min((at.sequence for at in ReadPositions(db).cursors().values()), default=0)


def waiting_askers(state_dir: Path) -> list[ReplyAddress]:
    """Return who is waiting on each request that has no outcome yet."""
    with open_database(StateFolder(state_dir).journal, read_only=True) as db:
        return [job.request.asker for job in Requests(db).open_jobs()]
