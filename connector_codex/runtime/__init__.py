"""The operator's Codex, set up safely: its binary, account, private home, sandbox and threads."""

from .account import Account, login_command
from .codex import Codex
from .doctor import Check, diagnose
from .faults import LoggedOut
from .threads import Thread

__all__ = ["Account", "Check", "Codex", "LoggedOut", "Thread", "diagnose", "login_command"]
