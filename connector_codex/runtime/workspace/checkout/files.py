"""A copy's files, read and written by the store's git from inside a sandbox.

That git has our settings and an index of ours, so nothing in the copy's `.git` bears on it. The
index only spares it from reading unchanged files, and can be lost.
"""

import os
import secrets
import stat
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio

from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import Git, GitFailed, terminated
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.checkout.folder import MAX_WORK, CopyFolder, Unreadable
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import (
    GITLINK,
    CommitId,
    Entries,
    TreeId,
    parse_changes,
)
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.task import Task
from connector_codex.settings import spell_size
from connector_codex.state import write_whole
from connector_codex.system import disk
from connector_codex.system.paths import read_plain_file, real

_LIST_FILES = r"""
git diff-index --cached --quiet "$1" -- 2>/dev/null ||
    git read-tree --reset -i "$1" || { rm -f "$GIT_INDEX_FILE"; git read-tree "$1"; }
git update-index -q --refresh >/dev/null || true
cp -p "$GIT_INDEX_FILE" "$2/index"
export GIT_INDEX_FILE=$2/index
[ ! -s "$2/untracked" ] || git update-index -z --force-remove --stdin <"$2/untracked"
git ls-files -z --modified 2>"$2/warnings"
printf '\0'
git ls-files -z --others --exclude-standard 2>>"$2/warnings"
! grep 'Permission denied' "$2/warnings" >&2
"""
"""Git only warns of a folder that it cannot read, and would leave out the changes in it."""
_STORE_FILES = r"""
export GIT_INDEX_FILE=$1/index
git update-index -z --force-remove --stdin <"$1/changed"
git update-index -z --add --replace --stdin <"$1/present"
git write-tree --missing-ok
"""
_COMPARE_PATHS = r"""
export GIT_INDEX_FILE=$1/index
start=$2
shift 2
git ls-tree -z -r "$start" -- "$@" | git update-index -z --index-info
git ls-files -z --cached --others --exclude-standard -- "$@" |
    git update-index -z --add --remove --replace --info-only --stdin
git diff-index -z --cached --no-renames "$start" -- "$@"
"""
"""Its index holds only the paths that it is given, so a larger project costs it no more."""
_WRITE_FILES = r"""
export GIT_INDEX_FILE=$1/index
git read-tree "$2"
git read-tree --reset -u "$3"
shift 3
for emptied_submodule; do rm -rf "./$emptied_submodule/.git"; done
"""
_UNLOCK = r"""
find . -type d ! -perm -700 -exec chmod u+rwx {} \; -o -type f ! -perm -400 -exec chmod u+r {} \;
"""
"""Gives the owner back what a command took: to read files, and to change folders."""


class CopyFiles:
    def __init__(self, copy: CopyFolder, project: Project) -> None:
        self._copy = copy
        self._project = project
        self._store = project.store
        self._installed: tuple[CommitId, list[str]] | None = None

    async def fill(self, tree: TreeId) -> None:
        """Write every file of a new copy."""
        (self._copy.notes / "index").unlink(missing_ok=True)
        async with self._store.temp_dir() as folder:
            await self._git(folder)("read-tree", "--reset", "-u", tree)

    async def write(self, before: TreeId, after: TreeId) -> Collection[str]:
        """Turn the files of `before` into those of `after`, whatever is in their way."""
        store = self._store
        if not (changes := await store.changes(before, after)):
            return ()
        trees = [await store.write(await store.changes(after, before)), await store.write(changes)]
        gitlinks = [path for path, entry in changes.items() if entry and entry.startswith(GITLINK)]
        async with store.temp_dir() as folder:
            git = self._git(folder)
            arguments = ("checkout", _WRITE_FILES, git.env["WORK"], *trees, *gitlinks)
            try:
                await git.script(*arguments)
            except GitFailed:
                await git.script("chmod", _UNLOCK)
                await git.script(*arguments)
        with writing(self._copy.root):
            await disk.flush(self._copy.root, changes)
        return changes

    async def read(
        self, start: TreeId, staged: Mapping[str, bool], not_work: Collection[str]
    ) -> TreeId:
        """Store the copy's files: those of `start`, and others that are staged or not ignored."""
        self._store.expect_garbage()
        async with self._store.temp_dir() as folder:
            try:
                return await self._read(start, staged, not_work, folder)
            except (GitFailed, PermissionError):
                await self._git(folder).script("chmod", _UNLOCK)
                # The index may now vouch for a file that git could not check.
                (self._copy.notes / "index").unlink(missing_ok=True)
                return await self._read(start, staged, not_work, folder)

    async def compare(self, start: TreeId, paths: Collection[str]) -> Entries | None:
        """How these paths differ from `start`. None if that takes a `read` of the whole copy."""
        marks = (".git", *names.ENVIRONMENTS)
        if any(path.endswith(names.RULES) for path in paths) or any(
            os.path.lexists(self._copy.root / folder / mark)
            for folder in names.folders_of(paths)
            for mark in marks
        ):
            return None
        async with self._store.temp_dir() as folder:
            git = self._git(folder)
            said = await git.script("status", _COMPARE_PATHS, git.env["WORK"], start, *paths)
        return parse_changes(said.split("\0")[:-1])

    async def ignored_results(self, task: Task, beside: Collection[str] | None = None) -> list[str]:
        """What git ignores, apart from caches, and from dependencies or else the paths `beside`."""
        async with self._store.temp_dir() as folder:
            git = self._git(folder)
            git = git.using(GIT_INDEX_FILE=f"{git.env['WORK']}/index")
            await git("read-tree", task.start.files)
            found = await git.fields("ls-files", "-o", "-i", "--exclude-standard", "--directory")
        paths = (path for path in found if not names.is_cache(path.rstrip("/")))
        if beside is None:
            paths = (p for p in paths if not names.is_dependency(self._copy.root, p.rstrip("/")))
        else:
            known = {*beside, *names.folders_of(beside)}
            paths = (p for p in paths if p.rstrip("/") not in known and not beneath(p, beside))
        return _outermost([path for path in paths if self._holds_more_than_caches(path)])

    async def set_ignores(self, task: Task, now: Snapshot) -> None:
        store, start = self._store, task.start
        if not self._installed or self._installed[0] != task.committed:
            tracked = await store.paths(start.files)
            self._installed = task.committed, names.installed_patterns(tracked)
        unstored = (
            p for p, entry in (await store.changes(start.files, start.commit)).items() if not entry
        )
        paths = [*self._project.selection.withheld, *now.ignored_copies]
        paths += (path for path in unstored if not beneath(path, now.submodules))
        rules = [*self._installed[1], now.private_ignores, ".cotal"]
        text = os.fsencode(terminated([*rules, *map(names.as_pattern, paths)], "\n"))
        with writing(file := self._copy.notes / "ignore"):
            if not (file.exists() and file.read_bytes() == text):
                write_whole(file, text, durably=True)

    async def _read(
        self, start: TreeId, staged: Mapping[str, bool], not_work: Collection[str], folder: Path
    ) -> TreeId:
        git = self._git(folder)
        work = git.env["WORK"]
        untracked = [path for path, is_tracked in staged.items() if not is_tracked]
        write_whole(folder / "untracked", terminated(untracked))
        fields = (await git.script("status", _LIST_FILES, start, work)).split("\0")[:-1]
        modified, others = fields[: fields.index("")], fields[fields.index("") + 1 :]
        others = await self._inside_repositories(others, git.using(GIT_INDEX_FILE=f"{work}/index"))
        if environments := names.environments_among(others, []):
            environments -= names.folders_of(await self._store.paths(start))
        left_out = {*not_work, *environments}
        changed = {*modified, *(path for path in others if not beneath(path, left_out))}
        changed |= {path for path, is_tracked in staged.items() if is_tracked}
        if not (changed or untracked):
            return start
        sizes = await anyio.to_thread.run_sync(self._sizes, changed)
        if sum(sizes.values()) > MAX_WORK:
            largest = names.listed(sorted(sizes, key=sizes.__getitem__, reverse=True), 3)
            raise Unreadable(
                f"The changed files come to more than {spell_size(MAX_WORK)}: {largest}",
                "Have Codex delete those that are not work, or add them to .gitignore.",
            )
        submodules = [p for p in modified if os.path.lexists(self._copy.root / p / ".git")]
        write_whole(folder / "changed", terminated(changed))
        write_whole(folder / "present", terminated([*sizes, *submodules]))
        git = self._git(folder, MAX_WORK)
        return TreeId(await git.script("add", _STORE_FILES, git.env["WORK"]))

    async def _inside_repositories(self, others: list[str], git: Git) -> list[str]:
        """Replace each repository that the model made by its files. A worktree's are not work.

        Git does not look into a repository unless the index has a file there, so we add one.
        """
        decoys: set[str] = set()
        while True:
            folders = (
                p for p in others if p.endswith("/") and (self._copy.root / p / ".git").is_dir()
            )
            if not (new := {f"{path}.decoy" for path in folders} - decoys):
                break
            decoys |= new
            empty = await self._store.git("hash-object", "--stdin")
            entries = terminated(f"100644 {empty}\t{path}" for path in new)
            await git("update-index", "-z", "--index-info", stdin=entries)
            others = await git.fields("ls-files", "--others", "--exclude-standard")
        if decoys:
            await git("update-index", "-z", "--force-remove", "--stdin", stdin=terminated(decoys))
        # Git takes a worktree for a plain folder here, since its link is to the sandbox's path.
        worktrees = {
            folder
            for folder in names.folders_of(others)
            if "/worktrees/" in read_plain_file(real(self._copy.root) / folder / ".git")
        }
        return [path for path in others if not (path.endswith("/") or beneath(path, worktrees))]

    def _sizes(self, paths: Collection[str]) -> dict[str, int]:
        """The size of each path that git can store, with no link on the way to it."""
        sizes = {}
        for path in paths:
            whole = self._copy.root / path
            with suppress(FileNotFoundError, NotADirectoryError):
                if real(whole.parent) == whole.parent:
                    status = whole.lstat()
                    if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                        sizes[path] = status.st_size
        return sizes

    def _holds_more_than_caches(self, path: str) -> bool:
        if not path.endswith("/"):
            return True
        files = (
            Path(at, name) for at, _, found in os.walk(self._copy.root / path) for name in found
        )
        return any(not names.is_cache(str(file.relative_to(self._copy.root))) for file in files)

    def _git(self, folder: Path, max_file: int | None = None) -> Git:
        """The store's git on the copy's files. Its variable `WORK` is where it sees `folder`."""
        self._copy.notes.mkdir(parents=True, exist_ok=True)
        for lock in (*self._copy.notes.glob("*.lock"), *folder.glob("*.lock")):
            lock.unlink()  # A kill left it: our caller holds the scope's lock.
        # A running command could swap a folder for a link as we read. It cannot guess this name.
        hidden = Path("/run", secrets.token_hex(16))
        mount = self._copy.mount
        mounts = [
            mount(self._copy.root, hidden / "files", "write"),
            mount(self._copy.notes, hidden / "notes", "write"),
            mount(folder, hidden / "work", "write"),
            mount(self._store.path, hidden / "store", "read"),
            mount(self._store.path / "objects", hidden / "objects", "write"),
        ]
        files, notes, seen, store, objects = (each.target for each in mounts)
        git = self._store.git.using(
            files,
            GIT_DIR=store,
            GIT_OBJECT_DIRECTORY=objects,
            GIT_WORK_TREE=files,
            GIT_INDEX_FILE=notes / "index",
            WORK=seen,
        ).configured({"core.excludesFile": str(notes / "ignore"), "checkout.workers": "0"})
        return replace(git, confine=self._copy.confining(mounts, max_file))


def _outermost(paths: Sequence[str]) -> list[str]:
    roots = {path.rstrip("/") for path in paths}
    return [path for path in paths if not beneath(names.parent(path.rstrip("/")), roots)]
