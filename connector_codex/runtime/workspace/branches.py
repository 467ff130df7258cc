"""Which branch of the operator's repository is whose."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.git import EMAIL
from connector_codex.runtime.workspace.copy import Copy
from connector_codex.runtime.workspace.project import Snapshot
from connector_codex.runtime.workspace.repository import PREFIX, short
from connector_codex.state import write_whole
from connector_codex.system.paths import read_plain_file


class Branches:
    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._store = copy.store
        self._record = copy.record

    async def tip(self, now: Snapshot) -> str | None:
        """Where the scope's branch is. None if it is gone, or its name is now someone else's."""
        branch, known = self._record.branch, self._record.tip
        if not (branch and (tip := now.branches.get(branch)) and self._is_ours(branch)):
            return None
        if tip == known:
            return tip
        await self._copy.project.lend(tip)
        if known and await self._store.contains(tip, known):
            return tip
        # A reviewer may have amended or rebased it, which keeps the author.
        commits = await self._store.log(tip, since=[self._copy.footing.fork, now.commit])
        return tip if any(commit.email == EMAIL for commit in commits) else None

    def refreshed(self, now: Snapshot, branches: Mapping[str, str]) -> Snapshot:
        """With the others as they are. Ours stays as we read it, so that no new commit is lost."""
        ours = self._record.branch
        others = {name: tip for name, tip in branches.items() if name != ours}
        return replace(now, branches={n: t for n, t in now.branches.items() if n == ours} | others)

    async def choose(self, now: Snapshot, name: str | None, hint: str, commit: str) -> str:
        """The branch that `commit` is to go on."""
        current = self._record.branch
        if current and current in now.branches and not await self.tip(now):
            current = None
        if name is None:
            numbered = (f"{PREFIX}{hint}{f'-{n}' * (n > 1)}" for n in count(1))
            return current or next(each for each in numbered if not _rival(now, each))
        branch = PREFIX + name.removeprefix("codex/")
        if len(name) > 100 or not await self._store.git.holds("check-ref-format", branch):
            raise SetupError(
                "That is not a branch's name", "Write it as in /commit --branch fix-login."
            )
        if branch == current or (rival := _rival(now, branch)) is None:
            return branch
        is_an_earlier_one = rival == branch and self._is_ours(branch)
        if is_an_earlier_one and await self._store.contains(commit, now.branches[branch]):
            return branch
        raise SetupError(
            f"There is a branch {short(rival)} already, with other work", "Choose another name."
        )

    def is_anothers(self, branch: str) -> bool:
        return self._deed(branch).exists() and not self._is_ours(branch)

    def claim(self, branch: str) -> None:
        write_whole(self._deed(branch), self._copy.scope)

    def _is_ours(self, branch: str) -> bool:
        return read_plain_file(self._deed(branch)) == self._copy.scope

    def _deed(self, branch: str) -> Path:
        return self._store.path / "owners" / hashlib.sha256(ascii(branch).encode()).hexdigest()


def _rival(now: Snapshot, branch: str) -> str | None:
    """One that has the name, as a file system that ignores case would see it, or is in its way."""
    ours = f"{branch.lower()}/"
    theirs = ((f"{each.lower()}/", each) for each in now.branches)
    return next(
        (each for key, each in theirs if key.startswith(ours) or ours.startswith(key)), None
    )
