"""Copying the project's commits into the store, from the operator's repository or the mirror."""

from collections.abc import Collection, Mapping
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace.listing import Selection
from connector_codex.runtime.workspace.mirror import Mirror
from connector_codex.runtime.workspace.objects import (
    GITLINK,
    CommitId,
    ObjectStore,
)
from connector_codex.runtime.workspace.repository import (
    Repository,
    is_partial,
    versions_of,
)
from connector_codex.state import write_whole
from connector_codex.system.paths import read_plain_file


class NotFetched(SetupError):
    def __init__(self, commit: CommitId) -> None:
        super().__init__(
            f"The operator's partial clone lacks the files of the commit {commit[:7]}",
            "Ask them to check it out once, which fetches them.",
        )


class ProjectHistory:
    def __init__(
        self,
        store: ObjectStore,
        selection: Selection,
        repository: Repository | None,
        mirror: Mirror | None,
    ) -> None:
        self._store = store
        self._selection = selection
        self._repository = repository
        self._mirror = mirror
        self._copied: set[CommitId] = set()
        self._lock = anyio.Lock(fast_acquire=True)

    @property
    def git(self) -> Git:
        """The store's git, able to read the objects of the operator and of the remote as well."""
        sources = (self._repository, self._mirror.repository if self._mirror else None)
        places = (each.common / "objects" for each in sources if each)
        return self._store.git_reading(*filter(Path.exists, places))

    def forget_if_lost(self) -> None:
        """A repair of the store may have let go of all that was copied."""
        if not self._store.kept("history"):
            self._copied.clear()

    async def copy_in(self, *commits: CommitId) -> None:
        """Bring these commits of the project's, with their history, into the store."""
        async with self._lock:
            if self._repository and (new := [*{*commits} - self._copied]):
                git = self.git
                await self._repository.copy_history(
                    new, self._store, git, self._selection.is_withheld
                )
                self._copied = {*new} if len(self._copied) > 1000 else {*new, *self._copied}

    async def withhold_secrets(self) -> None:
        """A file that has only now become a secret is in the history that the store has, too."""
        store, searched = self._store, ascii(self._selection.withheld)
        if read_plain_file(note := store.path / "searched") != searched:
            if anchors := await store.git("rev-parse", "--branches"):
                await store.withhold(
                    await versions_of(self._selection.is_withheld, anchors, store, store.git)
                )
            write_whole(note, searched)

    async def release(self, entries: Mapping[str, str]) -> None:
        """An ordinary file may happen to have the content of one that is withheld."""
        if withheld := self._store.withheld():
            shown = withheld & {entry.split()[1] for entry in entries.values()}
            self._store.release(shown)
            await self._copy_blobs(shown)

    async def absent(self, entries: Mapping[str, str], settings: Mapping[str, str]) -> list[str]:
        """The paths whose content a partial clone has not fetched."""
        if not is_partial(settings):
            return []
        blobs = {path: e.split()[1] for path, e in entries.items() if not e.startswith(GITLINK)}
        wanted = {*blobs.values()}
        absent = wanted - await self._store.present(wanted)
        absent -= await self._copy_blobs(absent)
        return [path for path, blob in blobs.items() if blob in absent]

    async def copy_trees(self, commit: CommitId, settings: Mapping[str, str]) -> None:
        """A partial clone may get a commit's trees later than the commit, or never."""
        if not (self._repository and is_partial(settings)):
            return
        store, listing = self._store, ("ls-tree", "-r", "-d", commit)
        if not await store.git.succeeds(*listing):
            git = self.git
            if not await git.succeeds(*listing):
                raise NotFetched(commit)
            tree = await git("rev-parse", f"{commit}^{{tree}}")
            await store.withhold(await versions_of(self._selection.is_withheld, tree, store, git))
            await store.pack([tree], [], store.path / "objects/pack", git)

    async def _copy_blobs(self, blobs: Collection[str]) -> set[str]:
        if not self._repository:
            return set()
        git = self.git
        if present := await self._store.present(blobs, git):
            await self._store.pack(present, [], self._store.path / "objects/pack", git)
        return present
