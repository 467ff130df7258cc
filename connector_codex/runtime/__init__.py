"""The operator's Codex, set up safely: its account, and each scope's sandbox and files."""

from connector_codex.runtime.archive import Archive, drop_leftovers
from connector_codex.runtime.codex import Codex
from connector_codex.runtime.config.account import login_command
from connector_codex.runtime.doctor import Check, diagnose
from connector_codex.runtime.faults import LoggedOut
from connector_codex.runtime.sandbox.sandbox import TurnHooks
from connector_codex.runtime.threads import Thread
from connector_codex.runtime.workspace.copied import Person, Result
from connector_codex.runtime.workspace.directory import project_of
from connector_codex.runtime.workspace.report import View
from connector_codex.runtime.workspace.saved import Saved, saved_copy
from connector_codex.runtime.workspace.scope import Workspace
from connector_codex.runtime.workspace.site import check_workspace

__all__ = [
    "Archive",
    "Check",
    "Codex",
    "LoggedOut",
    "Person",
    "Result",
    "Saved",
    "Thread",
    "TurnHooks",
    "View",
    "Workspace",
    "check_workspace",
    "diagnose",
    "drop_leftovers",
    "login_command",
    "project_of",
    "saved_copy",
]
