"""The project's history as packs that many copies read, so that each need not have its own.

Each set of packs holds the history of one commit, which every sender may read. A copy names it in
`objects/info/alternates`, and its sandbox mounts it read-only. The store cannot serve for this,
because it also holds other scopes' work and commits that the operator has since amended away.
"""

import hashlib
from collections.abc import Callable, Collection
from pathlib import Path

import anyio

from connector_codex.runtime.faults import writing
from connector_codex.runtime.workspace.objects import CommitId, ObjectStore
from connector_codex.system import disk

WORTH_SHARING = 2**20
"""Bytes of packs. A smaller history is simply copied."""
MAX_BEHIND = 200
"""Commits that a new copy may need of its own before a new set of packs is made."""


class SharedHistories:
    def __init__(self, store: ObjectStore, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._newest: CommitId | None = None
        self._lock = anyio.Lock(fast_acquire=True)

    async def choose(self, base: CommitId) -> CommitId | None:
        """The commit whose history a new copy on this base is to share, if any."""
        store = self._store
        if sum(p.stat().st_size for p in store.path.glob("objects/pack/*.pack")) < WORTH_SHARING:
            return None
        made = (CommitId(each.name.partition("-")[0]) for each in self._folder.glob("*"))
        for tip in await store.present({*made}):
            since = (f"--max-count={MAX_BEHIND}", "--count", f"{tip}..{base}")
            is_recent = tip == base or int(await store.git("rev-list", *since)) < MAX_BEHIND
            if is_recent and await store.contains(base, CommitId(tip)):
                base = CommitId(tip)
                break
        self._newest = base
        return base

    async def objects(self, tip: CommitId) -> Path:
        """The folder with the commit's history. It is made if it is missing."""
        store = self._store
        async with self._lock:
            folder = self.folder_of(tip)
            if not folder.exists():
                async with store.temp_dir() as temp:
                    (temp / "objects/pack").mkdir(parents=True)
                    await store.pack([tip], [], temp / "objects/pack")
                    with writing(self._folder):
                        await disk.flush_tree(temp / "objects")
                        self._folder.mkdir(parents=True, exist_ok=True)
                        (temp / "objects").rename(folder)
            return folder

    def folder_of(self, tip: CommitId) -> Path:
        """The name changes when a file becomes a secret, so that the packs are made without it."""
        withheld = hashlib.sha256(" ".join(sorted(self._store.withheld())).encode()).hexdigest()
        return self._folder / f"{tip}-{withheld[:8]}"

    async def remove_unused(self, in_use: Callable[[], Collection[CommitId | None]]) -> None:
        async with self._lock, self._store.temp_dir() as gone:
            kept = {*in_use(), self._newest}
            for folder in [*self._folder.glob("*")]:
                if folder.name.partition("-")[0] not in kept:
                    folder.rename(gone / folder.name)
            await disk.remove(gone)
