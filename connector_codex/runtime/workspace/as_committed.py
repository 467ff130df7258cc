"""Taking the operator's uncommitted work out of their submodules and their filtered files.

A copy gets those from the operator's folder, since no commit of the project's holds their content.
A task that starts from a remote must get them as they are committed.
"""

from collections.abc import Mapping

from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace import filters
from connector_codex.runtime.workspace.listing import Listing, Selection
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import GITLINK, Entries, ObjectStore
from connector_codex.runtime.workspace.repository import Repository


class AsCommitted:
    def __init__(self, selection: Selection, git: Git, store: ObjectStore) -> None:
        self._selection = selection
        self._git = git
        self._store = store
        self._contents: dict[str, str] = {}
        """The entry of the content that each LFS pointer names. Finding it reads the whole file."""

    async def substitutions(
        self, shown: Entries, stored: Mapping[str, str], listing: Listing, repository: Repository
    ) -> Entries:
        """`shown` is how the folder's files differ from the `stored` ones."""
        found: dict[str, str | None] = {path: None for path, entry in shown.items() if not entry}
        for path, entry in shown.items():
            if entry and path in stored and not beneath(path, listing.submodules):
                found[path] = await self._content(stored[path], entry, repository)
        for path, commit in listing.submodules.items():
            if submodule := Repository.find(self._git, self._selection.top / path):
                found |= await self._files_of(submodule, commit, f"{path}/", shown, listing)
        return {path: entry for path, entry in found.items() if entry != stored.get(path)}

    async def _files_of(
        self, submodule: Repository, commit: str, prefix: str, shown: Entries, listing: Listing
    ) -> dict[str, str]:
        store, found = self._store, {}
        for line in await submodule.git.fields("ls-tree", "-r", commit):
            about, name = line.split("\t", 1)
            (mode, _, blob), path = about.split(), prefix + name
            is_left_out = path in listing.secret or path in listing.as_committed
            if mode == GITLINK or is_left_out or not self._selection.is_wanted(path):
                continue
            found[path] = entry = f"{mode} {blob}"
            if entry != shown.get(path):
                with store.temp_file() as content:
                    await submodule.git("cat-file", "blob", blob, stdout=content)
                    content.seek(0)
                    entry = (
                        f"{mode} {await store.git('hash-object', '-w', '--stdin', stdin=content)}"
                    )
                found[path] = await self._content(entry, shown.get(path), submodule)
        return found

    async def _content(self, stored: str, shown: str | None, repository: Repository) -> str:
        """The stored entry, or that of its content if it is an LFS pointer."""
        if not shown or self._contents.get(stored) != shown:
            self._contents[stored] = await filters.from_lfs_pointer(stored, repository, self._store)
        return self._contents[stored]
