"""The operator's Codex, set up safely: its binary, account, private home, sandbox and threads."""

from connector_codex.runtime.codex import Codex
from connector_codex.runtime.config.account import login_command
from connector_codex.runtime.doctor import Check, diagnose
from connector_codex.runtime.faults import LoggedOut
from connector_codex.runtime.threads import Thread
from connector_codex.runtime.workspace import check_workspace

__all__ = ["Check", "Codex", "LoggedOut", "Thread", "check_workspace", "diagnose", "login_command"]
