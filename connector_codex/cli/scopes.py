"""Finding the scope that an operator names, and naming one to them."""

from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.host.request import ScopeId, clip
from connector_codex.host.store.database import Database
from connector_codex.host.store.names import ScopeNames
from connector_codex.host.store.status import ScopeStatus, read_status, reading
from connector_codex.text import one_line

MAX_NAME = 30


def scopes_called(db: Database, word: str) -> list[ScopeId]:
    if scopes := ScopeNames(db).scopes_called(word):
        return scopes
    raise SetupError(f"No conversation is called {word!r}", "`cotal-codex status` lists them.")


def with_conversation(name: str, scope: ScopeId) -> str:
    """Add the conversation's name to a person's, since they can have several."""
    return f"{name} ({clip(scope.origin, MAX_NAME)})" if scope.origin else name


def one_scope(state_dir: Path, named: str | None) -> ScopeStatus:
    """Pick, of the scopes that the name fits, the one with open requests, or else the latest."""
    scopes = read_status(state_dir).scopes
    if named is not None:
        with reading(state_dir) as db:
            called = {*map(str, scopes_called(db, named))}
        scopes = [each for each in scopes if each.scope in called]
    busy = [each for each in scopes if each.open_requests]
    if len(busy) > 1:
        choices = ", ".join(map(label, busy))
        raise SetupError(f"Several conversations have work in hand. Name one by its id: {choices}.")
    if not scopes:
        raise SetupError("There is no conversation yet", "Send the peer a message first.")
    return (busy or scopes)[0]


def label(scope: ScopeStatus) -> str:
    return one_line(f"{scope.name} ({scope.scope})" if scope.name else scope.scope)
