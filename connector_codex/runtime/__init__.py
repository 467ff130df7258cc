"""The operator's Codex, set up safely: its account, and each scope's sandbox and files."""

from connector_codex.runtime.codex import Codex
from connector_codex.runtime.config.account import login_command
from connector_codex.runtime.doctor import Check, diagnose
from connector_codex.runtime.faults import LoggedOut
from connector_codex.runtime.sandbox.sandbox import TurnHooks
from connector_codex.runtime.stored_conversations import StoredConversations, drop_leftovers
from connector_codex.runtime.threads import Thread
from connector_codex.runtime.workspace import (
    Person,
    Workspace,
    check_workspace,
    has_moved,
    project_of,
)

__all__ = [
    "Check",
    "Codex",
    "LoggedOut",
    "Person",
    "StoredConversations",
    "Thread",
    "TurnHooks",
    "Workspace",
    "check_workspace",
    "diagnose",
    "drop_leftovers",
    "has_moved",
    "login_command",
    "project_of",
]
