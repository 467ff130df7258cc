"""The soak's operator, who commits, pushes and switches branches, and always has a draft open."""

import itertools
import subprocess
from contextlib import contextmanager, suppress

from smoke.soak.evidence import UNCOMMITTED
from tests.support.machine import git, put, repository


class Project:
    def __init__(self, folder):
        self.folder = repository(folder, {"app.py": "one\n"})
        self.remote = folder.with_name("remote.git")
        self._numbers = itertools.count()
        git(folder, "branch", "side")
        git(folder, "clone", "--bare", ".", self.remote)
        git(self.remote, "config", "core.logAllRefUpdates", "always")
        git(folder, "remote", "add", "origin", self.remote)
        self._draft()

    def commit(self):
        """Only `main` is pushed, so `side` gathers commits that the remote must never get."""
        name = f"change{next(self._numbers)}.txt"
        put(self.folder / name, "Committed.\n")
        git(self.folder, "add", name)
        git(self.folder, "commit", "-m", f"Add {name}", name)
        with suppress(subprocess.CalledProcessError):  # The remote may be away.
            git(self.folder, "push", "origin", "main")
        self._draft()

    def switch(self):
        is_on_main = git(self.folder, "branch", "--show-current") == "main"
        git(self.folder, "switch", "side" if is_on_main else "main")

    @contextmanager
    def remote_away(self):
        hidden = self.remote.rename(self.remote.with_suffix(".away"))
        try:
            yield
        finally:
            hidden.rename(self.remote)

    def _draft(self):
        """Change a tracked file, a staged one and an untracked one."""
        for name in ("app.py", "staged.txt", "untracked.txt"):
            put(self.folder / name, f"{UNCOMMITTED} Draft {next(self._numbers)}.\n")
        git(self.folder, "add", "staged.txt")
