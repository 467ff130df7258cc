"""A scope's own `.git`. Once a command could have touched it, git runs there only in a sandbox."""

import re
import shutil
import tempfile
import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio

from connector_codex.runtime.git import Git, GitFailed, terminated
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.workspace.files import MAX_WORK
from connector_codex.runtime.workspace.store import Store, beneath, tolerate_gaps
from connector_codex.state import write_whole
from connector_codex.system.paths import read_plain_file

PATIENCE = 300
"""Seconds. A sender can make git wait for ever there, as with a pipe in a file's place."""

_UNLOCK = "rm -f .git/*.lock; find .git/refs -name '*.lock' -delete"
"""A command that was killed leaves them."""


class History:
    def __init__(self, root: Path, store: Store, policy: Policy) -> None:
        self._root = root
        self._store = store
        self._policy = policy

    async def create(
        self, commit: str, *, on: str | None, tags: Mapping[str, str], ignores: str
    ) -> None:
        """With no remote, hook or other branch. Only for a folder that no command has seen."""
        store, folder = self._store, self._root / ".git"
        git = Git(store.git.program, self._root)
        object_format = await store.git("rev-parse", "--show-object-format")
        await git("init", "--template=", f"--object-format={object_format}")
        await store.pack([commit, *tags.values()], [], folder)
        await tolerate_gaps(git)
        await self._stand_in_for_withheld(git)
        if (roots := store.path / "shallow").exists():
            shutil.copy(roots, folder)
        write_whole(folder / "info/exclude", ignores)
        write_whole(folder / "packed-refs", terminated((f"{tags[t]} {t}" for t in tags), "\n"))
        await git("symbolic-ref", "HEAD", on or "refs/heads/main")
        await git("update-ref", "HEAD", commit)

    async def move_to(self, commit: str, *, had: str, quiet: Collection[str]) -> None:
        """Point its current branch and its index at the commit. The files are left alone."""
        store, git = self._store, self._git()
        with anyio.move_on_after(PATIENCE), tempfile.TemporaryFile(dir=store.drafts) as pack:
            if not await git.holds("cat-file", "-e", commit):
                has_it = await git.holds("cat-file", "-e", had)
                await git("init", "--template=")  # The model may have deleted it.
                await store.pack([commit], [had] * has_it, pack)
                await git("index-pack", "--stdin", "--promisor", stdin=pack)
                if roots := read_plain_file(store.path / "shallow", 2**24):
                    await git.shell("cat >.git/shallow", f"{roots}\n")
            await git.shell(_UNLOCK)
            await self._stand_in_for_withheld(git)
            await git("update-ref", "-m", "cotal-codex", "HEAD", commit)
            await self.index_as(commit, quiet)

    async def add_tags(self, tags: Mapping[str, str], *, within: str) -> None:
        """`within` is a commit that it has, whose history they name."""
        git = self._git()
        with anyio.move_on_after(PATIENCE), tempfile.TemporaryFile(dir=self._store.drafts) as pack:
            await self._store.pack(tags.values(), [within], pack)
            await git("unpack-objects", "-q", stdin=pack)
            updates = (f"update {name} {target}" for name, target in tags.items())
            await git("update-ref", "--stdin", stdin=terminated(updates, "\n"))

    async def index_as(self, commit: str, quiet: Collection[str]) -> None:
        """Its `git status` should show no change where we have filled in or left out a file."""
        git, roots = self._git(), {*quiet}
        await git("read-tree", "--reset", "-i", commit)
        if skipped := [path for path in await git.fields("ls-files") if beneath(path, roots)]:
            await git("update-index", "-z", "--skip-worktree", "--stdin", stdin=terminated(skipped))

    async def fetch(self, name: str, *, since: str | None) -> str | None:
        """Bring what the name stands for into the store. None if it is not to be had."""
        git = self._git(max_file=MAX_WORK if since else None)
        with anyio.move_on_after(PATIENCE), tempfile.TemporaryFile(dir=self._store.drafts) as pack:
            try:
                commit = await git("rev-parse", "--verify", f"{name}^{{commit}}")
                if commit == since:
                    return commit
                if not re.fullmatch("[0-9a-f]{40,64}", commit):
                    return None
                wanted = terminated([commit, *([f"^{since}"] if since else [])], "\n")
                options = ("-q", "--revs", "--stdout", "--missing=allow-any")
                await git("pack-objects", *options, stdin=wanted, stdout=pack)
                pack.seek(0)
                checks = ["--fsck-objects"] if since else []  # Old history is often untidy.
                await self._store.git("index-pack", "--stdin", *checks, stdin=pack)
            except GitFailed:
                return None
            return commit
        return None

    async def has_work_aside(self) -> bool:
        """Whether a stash or another branch has commits that the files do not stand on."""
        with anyio.move_on_after(PATIENCE):
            return bool(await self._git()("rev-list", "--max-count=1", "--all", "--not", "HEAD"))
        return True

    async def _stand_in_for_withheld(self, git: Git) -> None:
        """An empty file under each one's id. At a gap, `git log -p` would try to fetch, and die."""
        if places := [f".git/objects/{blob[:2]} {blob[2:]}" for blob in self._store.withheld()]:
            empty = "".join(f"\\{byte:03o}" for byte in zlib.compress(b"blob 0\0"))
            script = f"while read -r at name; do mkdir -p $at; printf '{empty}' >$at/$name; done"
            await git.shell(script, terminated(places, "\n"))

    def _git(self, max_file: int | None = None) -> Git:
        mount = self._policy.launcher.mount(self._root, Path("/run/files"), "write")
        root = mount.target
        git = Git(self._store.git.program, root, {"GIT_DIR": str(root / ".git")})
        return replace(git, confine=partial(self._policy.confine, [mount], max_file))
