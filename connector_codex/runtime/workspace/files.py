"""A scope's working files, read and written by our own git from inside a sandbox.

That git has our repository and our index, so nothing in the scope's `.git` bears on it.
"""

import secrets
import stat
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.git import Git, GitFailed, terminated
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.store import Store, quoted
from connector_codex.settings import spell_size
from connector_codex.state import write_whole
from connector_codex.system.paths import real

MAX_WORK = 512 * 2**20
"""Bytes of changed files. They are copied to be compared, where no scope's limit counts them."""


class TooMuch(SetupError):
    pass


class Files:
    def __init__(self, root: Path, notes: Path, store: Store, policy: Policy) -> None:
        """`notes` is a folder for the index, which holds the tree to compare the files to."""
        self._root = root
        self._notes = notes
        self._store = store
        self._policy = policy

    @property
    def index(self) -> Path:
        return self._notes / "index"

    def ignore(self, rules: str) -> None:
        write_whole(self._notes / "ignore", rules)

    async def check_out(self, tree: str) -> None:
        self.index.unlink(missing_ok=True)
        await self._git()("read-tree", "--reset", "-u", tree)

    async def compare_to(self, tree: str) -> None:
        await self._git()("read-tree", "--reset", "-i", tree)

    async def changed(self, *within: str) -> list[str]:
        """The paths that differ, or are new and not ignored."""
        git = self._git()
        listing = ("ls-files", "--exclude-standard", "--modified", "--others", "--deduplicate")
        paths = await git.fields(*listing, "--", *filter(None, within))
        if not any(path.endswith("/") for path in paths):
            return paths
        # Git does not look into a repository that the model made, unless it tracks a file there.
        git = git.using(GIT_INDEX_FILE=f"{git.env['GIT_INDEX_FILE']}.deeper")
        (self._notes / "index.deeper").write_bytes(self.index.read_bytes())
        empty, decoys = await git("hash-object", "--stdin"), set[str]()
        while new := {f"{path}.decoy" for path in paths if path.endswith("/")} - decoys:
            decoys |= new
            entries = terminated(f"100644 {empty}\t{path}" for path in new)
            await git("update-index", "-z", "--index-info", stdin=entries)
            paths = await git.fields(*listing, "--", *filter(None, within))
        return [path for path in paths if path not in decoys and not path.endswith("/")]

    async def capture(self, start: str, paths: Sequence[str]) -> str:
        """The tree `start`, with these paths as they are now."""
        if not paths:
            return start
        try:
            return await self._capture(start, paths)
        except (GitFailed, PermissionError):
            await self._unlock()
        return await self._capture(start, paths)

    async def _capture(self, start: str, paths: Sequence[str]) -> str:
        sizes = {path: size for path in paths if (size := self._size(path)) is not None}
        if sum(sizes.values()) > MAX_WORK:
            largest = names.listed(sorted(sizes, key=sizes.__getitem__, reverse=True), 3)
            raise TooMuch(
                f"The changed files come to more than {spell_size(MAX_WORK)}: {largest}",
                "Have Codex delete those that are not work, or add them to .gitignore.",
            )
        git = self._git(index="captured", max_file=MAX_WORK)
        await git("read-tree", start)
        # First, so that a file can take a folder's place, or a link that of a folder.
        await git("update-index", "-z", "--force-remove", "--stdin", stdin=terminated(paths))
        await git("update-index", "-z", "--add", "--replace", "--stdin", stdin=terminated(sizes))
        return await git("write-tree", "--missing-ok")

    async def change(self, before: str, after: str) -> None:
        """Remove the files of `before` and write those of `after`, whatever is in their way."""
        git = self._git(index="changing")
        await git("read-tree", before)
        try:
            await git("read-tree", "--reset", "-u", after)
        except GitFailed:
            await self._unlock()
            await git("read-tree", before)
            await git("read-tree", "--reset", "-u", after)

    def _size(self, path: str) -> int | None:
        """None unless it is a file or a link, with no link on the way to it."""
        whole = self._root / path
        if real(whole.parent) != whole.parent:
            return None
        try:
            status = whole.lstat()
        except OSError as error:
            if isinstance(error, PermissionError):
                raise  # It is not gone.
            return None
        is_a_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        return status.st_size if is_a_file else None

    async def _unlock(self) -> None:
        """Give the owner back what a command took: to read files, and to change folders."""
        git = self._git()
        script = (
            r"find . -type d ! -perm -700 -exec chmod u+rwx {} \; "
            r"-o -type f ! -perm -400 -exec chmod u+r {} \;"
        )
        await git.shell(script)

    def _git(self, *, index: str = "index", max_file: int | None = None) -> Git:
        self._notes.mkdir(parents=True, exist_ok=True)
        for lock in self._notes.glob("*.lock"):
            lock.unlink()  # A kill left it: our caller holds the scope's lock.
        # A running command could swap a folder for a link as we read. It cannot guess this name.
        hidden, store = Path("/run", secrets.token_hex(16)), self._store
        on_a_pad = store.objects != store.path / "objects"
        mount = self._policy.launcher.mount
        mounts = [
            mount(self._root, hidden / "files", "write"),
            mount(self._notes, hidden / "notes", "write"),
            mount(store.path, hidden / "store", "read"),
            mount(store.objects, hidden / "objects", "write" if on_a_pad else "read"),
        ]
        files, notes, repository, objects = (each.target for each in mounts)
        git = store.git.using(
            files,
            GIT_DIR=repository,
            GIT_WORK_TREE=files,
            GIT_INDEX_FILE=notes / index,
            GIT_OBJECT_DIRECTORY=objects,
            GIT_ALTERNATE_OBJECT_DIRECTORIES=quoted(repository / "objects"),
            GIT_CONFIG_COUNT=2,
            GIT_CONFIG_KEY_0="core.excludesFile",
            GIT_CONFIG_VALUE_0=notes / "ignore",
            GIT_CONFIG_KEY_1="checkout.workers",
            GIT_CONFIG_VALUE_1=0,
        )
        return replace(git, confine=partial(self._policy.confine, mounts, max_file))
