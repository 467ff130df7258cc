"""A scope's copy on the disk. No other module knows how a copy is stored, or touches one.

A copy is a folder with the project's files and a `.git` of its own. A sender may have changed
anything in it, so it is read and written only from inside a sandbox, by one of two gits:

- Its *files* are handled by the store's git, with an index of ours. Nothing in the copy's `.git`
  bears on that. The index only spares git from reading unchanged files, and can be lost.
- Its *history* is handled by the copy's own git, which obeys the sender's settings. That sandbox
  holds nothing but the copy, and whatever comes out of it is checked.

What git ignores is copied in from outside, and only while nothing of the scope is running.
"""

import mmap
import os
import re
import secrets
import shutil
import stat
import sys
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import anyio
import structlog

from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import Git, GitFailed, terminated
from connector_codex.runtime.sandbox.plan import Mount
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import GITLINK, MAX_GARBAGE, CommitId, TreeId
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.repository import operators_git
from connector_codex.runtime.workspace.task import Move, ScopePaths, Task
from connector_codex.runtime.workspace.watch import Watch
from connector_codex.settings import spell_size
from connector_codex.state import write_whole
from connector_codex.system import disk
from connector_codex.system.paths import read_plain_file, real
from connector_codex.system.processes import run, utility

log = structlog.get_logger()

MAX_WORK = 512 * 2**20
"""Bytes of changed files. They are copied to be compared, where no scope's limit counts them."""
PATIENCE = 300
"""Seconds. A sender can make the copy's git wait for ever, as with a pipe in a file's place."""

_CP = ("-RPp",) if sys.platform == "darwin" else ("-RP", "--preserve=timestamps", "--reflink=auto")
_PRIVATE = ("-name", ".env*", "!", "-type", "d", "-o", "-name", ".cotal")
_REMOTES = ("-path", "*/.git/config")
"""A dependency that was installed from git keeps its address there, perhaps with a token."""

_UNFINISHED = {
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase",
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
    "unmerged": "a conflict",
    "sparse": "a sparse checkout",
}

_KNOWN = r"""
known=$(git rev-list --no-walk=unsorted --ignore-missing --missing=allow-any "$@" -- 2>/dev/null) ||
    known=
"""
"""Finds those of the commits in its arguments that the copy has."""

_READ_HISTORY = rf"""{_KNOWN}
[ -s .git/index ] || git read-tree HEAD 2>/dev/null || true
head=$(git rev-parse -q --verify 'HEAD^{{commit}}' 2>/dev/null) || head=
[ -n "$known" ] || {{ [ $# = 0 ] && [ -n "$head" ]; }} || exit 0
tips=$(
    git for-each-ref --format='%(objectname) %(refname)' refs/heads refs/stash
    for folder in .git/worktrees/*; do
        commit=$(git rev-parse -q --verify "${{folder#.git/}}/HEAD") &&
            echo "$commit ${{folder#.git/}}"
    done 2>/dev/null
    git reflog --format=%gs 2>/dev/null |
        sed -n 's/^checkout: moving from \([0-9a-f]\{{40,\}}\) to .*/\1 \1/p'
)
unfinished=$(
    cd .git && ls -d {" ".join(_UNFINISHED)} 2>/dev/null; cd ..
    [ -z "$(git ls-files --unmerged)" ] || echo unmerged
    [ "$(git config --type=bool core.sparseCheckout)" != true ] || echo sparse
) || true
printf '=%s\0' "$head" "$(git symbolic-ref -q HEAD)" "$unfinished" "$tips"
for start in $known; do
    git diff-index -z --cached --name-status --no-renames --diff-filter=AD $start -- || true
    break
done
printf '\0'
{{
    [ -z "$known" ] || printf '^%s\n' $known
    printf '%s\n' $head "$tips" | cut -d' ' -f1 | grep . |
        git rev-list --no-walk --ignore-missing --missing=allow-any --stdin
}} | git pack-objects -q --revs --stdout --missing=allow-any
"""
"""Prints NUL-terminated fields, an empty one, and then a pack of the commits that are new."""

_WRITE_HISTORY = r"""
input=$1 format=$2 on=$3 head=$4
if [ -e "$input/anew" ]; then
    if [ -d .git ] && [ ! -L .git ]; then find .git -mindepth 1 -delete; else rm -f .git; fi
    git init -q --template= --object-format="$format"
    git config extensions.partialClone withheld
    git config gc.autoDetach false
fi
rm -f .git/*.lock; find .git/refs -name '*.lock' -delete
[ ! -e "$input/git/packed-refs" ] || { rm -rf .git/refs .git/logs; mkdir -p .git/refs/heads; }
(cd "$input/git" && find . -type f) | while read -r file; do rm -f ".git/$file"; done
cp -R "$input/git/." .git
[ ! -e "$input/anew" ] || du -sk .git | cut -f1 >.git/first-size
git update-ref --no-deref --stdin <"$input/refs" || true
git update-ref -m cotal-codex "$on" "$head"
git symbolic-ref HEAD "$on"
git read-tree --reset -i "$head" || { rm -f .git/index; git read-tree "$head"; }
git ls-files -z -t | tr '\n\0' '\0\n' | sed -n 's/^S //p' | tr '\n\0' '\0\n' |
    git update-index -z --no-skip-worktree --stdin
git update-index -z --skip-worktree --stdin <"$input/substituted"
git update-index -q --refresh || true
for submodule in "$input"/submodules/*; do
    [ -d "$submodule" ] || continue
    (
        cd "./$(cat "$submodule/path")" || exit 0
        export GIT_DIR=.git
        git init -q --template= --object-format="$format"
        git index-pack --stdin <"$submodule/pack" >/dev/null
        cp "$submodule/commit" .git/HEAD
        cat "$submodule/commit" >>.git/shallow
        git read-tree --reset -i HEAD
    ) || true
done
"""

_LIST_FILES = r"""
git read-tree --reset -i "$1" || { rm -f "$GIT_INDEX_FILE"; git read-tree "$1"; }
git update-index -q --refresh >/dev/null || true
cp -p "$GIT_INDEX_FILE" "$2/index"
export GIT_INDEX_FILE=$2/index
git update-index -z --force-remove --stdin <"$2/untracked"
git ls-files -z --modified
printf '\0'
git ls-files -z --others --exclude-standard
"""
_STORE_FILES = r"""
export GIT_INDEX_FILE=$1/index
git update-index -z --force-remove --stdin <"$1/changed"
git update-index -z --add --replace --stdin <"$1/present"
git write-tree --missing-ok
"""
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


class Unreadable(SetupError):
    """The copy is in a state that only the model can mend."""


@dataclass(frozen=True)
class History:
    """What the copy's own git says. The commits that it names are in the store."""

    head: CommitId | None = None
    on: str | None = None
    """The branch that is checked out."""
    tips: Mapping[str, CommitId] = field(default_factory=dict)
    """Its branches, stash and other worktrees, and the commits left behind on a detached HEAD."""
    unfinished: str = ""
    """What git is in the middle of, such as "a rebase"."""
    staged: Mapping[str, bool] = field(default_factory=dict)
    """The paths that the model has begun (True) or ceased (False) to track."""


class Checkout:
    """Its callers hold the scope's lock, and have the store in use."""

    def __init__(self, paths: ScopePaths, project: Project, policy: Policy) -> None:
        self._paths = paths
        self._root = paths.copy
        self._project = project
        self._store = project.store
        self._policy = policy
        self._watch = Watch([paths.copy], tick=0.02)

    @property
    def exists(self) -> bool:
        return self._paths.copy.exists()

    @property
    def folder(self) -> Path:
        """What a sandbox mounts as the project, and what counts against the scope's disk."""
        return self._paths.copy

    async def create(self, task: Task, now: Snapshot, within: Mapping[str, str]) -> int:
        """Make the copy that the task's pending move describes, whole or not at all.

        `within` holds more refs for it. Returns its size.
        """
        assert task.pending
        state = self._paths.state
        disk.require_spare_space(state)
        async with self._store.temp_dir() as folder, disk.sparing_the_reserve(state):
            root = folder / "copy"
            (root / ".git").mkdir(parents=True)
            self._root = root
            try:
                await self.set_ignores(task, now)
                (self._notes / "index").unlink(missing_ok=True)
                await self._files_git(folder)("read-tree", "--reset", "-u", task.pending.after)
                await self._write_history(task, now, within, index=self._notes / "index")
                for path in now.ignored_copies:
                    await self._copy_ignored(path)
            finally:
                self._root = self._paths.copy
            disk.require_spare_space(state)
            size = await disk.size_of([root])
            with writing(state):
                await disk.flush_tree(root)
                self._root.parent.mkdir(exist_ok=True)
                root.rename(self._root)
                await disk.flush(state, [f"copies/{self._root.name}"])
        return size

    async def check_out(self, task: Task, now: Snapshot, within: Mapping[str, str]) -> None:
        """Make the task's pending move, and put the changed files safely on the disk."""
        assert task.pending
        await self.write_files(task.pending.before, task.pending.after)
        await self.set_ignores(task, now)
        with anyio.fail_after(PATIENCE):
            await self._write_history(task, now, within)

    async def write_files(self, before: TreeId, after: TreeId) -> None:
        """Turn the files of `before` into those of `after`, whatever is in their way."""
        store = self._store
        if not (changes := await store.changes(before, after)):
            return
        trees = [await store.write(await store.changes(after, before)), await store.write(changes)]
        gitlinks = [path for path, entry in changes.items() if entry and entry.startswith(GITLINK)]
        async with store.temp_dir() as folder:
            git = self._files_git(folder)
            arguments = ("checkout", _WRITE_FILES, git.env["WORK"], *trees, *gitlinks)
            try:
                await git.script(*arguments)
            except GitFailed:
                await git.script("chmod", _UNLOCK)
                await git.script(*arguments)
        with writing(self._root):
            await disk.flush(self._root, changes)

    async def read_history(self, known: Sequence[CommitId]) -> History | None:
        """Bring the model's commits into the store. `known` has `start`, then other given commits.

        Returns None if the copy has none of those, because its `.git` was deleted or replaced.
        """
        store = self._store
        try:
            with store.temp_file() as output, anyio.fail_after(PATIENCE):
                git = self._own_git(max_file=MAX_WORK if known else None)
                await git.script("history", _READ_HISTORY, *known, stdout=output)
                if not (size := os.fstat(output.fileno()).st_size):
                    return None
                with mmap.mmap(output.fileno(), 0) as text:
                    header = os.fsdecode(text[: (end := text.find(b"\0\0"))])
                history = _parse_history(header.split("\0"))
                if size - end > 64:  # An empty pack is shorter.
                    async with store.temp_dir() as folder:
                        output.seek(end + 2)
                        checks = ["--fsck-objects"] if known else []  # Old history is often untidy.
                        await store.git(
                            "index-pack", "--stdin", *checks, folder / "a.pack", stdin=output
                        )
                        output.seek(end + 2)
                        await store.git("unpack-objects", "-q", stdin=output)
                    store.expect_garbage()
                return history
        except (GitFailed, TimeoutError, ValueError) as error:
            log.warning("copy.history_unreadable", scope=self._paths.scope, cause=str(error))
            raise Unreadable(
                "The git repository in this conversation's copy is damaged, or its new commits "
                f"come to more than {spell_size(MAX_WORK)}",
                "Have Codex mend it, or delete its .git folder. The files stay either way.",
            ) from error

    async def read_files(
        self, start: TreeId, staged: Mapping[str, bool], not_work: Collection[str]
    ) -> TreeId:
        """Store the copy's files: those of `start`, and others that are staged or not ignored."""
        self._store.expect_garbage()
        async with self._store.temp_dir() as folder:
            try:
                return await self._read_files(start, staged, not_work, folder)
            except (GitFailed, PermissionError):
                await self._files_git(folder).script("chmod", _UNLOCK)
                return await self._read_files(start, staged, not_work, folder)

    async def may_have_changed(self, not_work: Collection[str]) -> bool:
        """Whether any file has changed since the last call. It starts no process."""
        skipped = {".git", *names.INSTALLED, *(f"{self._root}/{path}" for path in not_work)}
        return await self._watch.has_changed(skipped)

    def forget_last_look(self) -> None:
        self._watch.forget()

    async def ignored_results(self, task: Task) -> list[str]:
        """What the copy holds that git ignores, apart from dependencies and tools' caches."""
        async with self._store.temp_dir() as folder:
            git = self._files_git(folder)
            git = git.using(GIT_INDEX_FILE=f"{git.env['WORK']}/index")
            await git("read-tree", task.start.files)
            found = await git.fields("ls-files", "-o", "-i", "--exclude-standard", "--directory")
        paths = (path for path in found if not names.is_cache(path.rstrip("/")))
        paths = (p for p in paths if not names.is_dependency(self._root, p.rstrip("/")))
        return _outermost([path for path in paths if self._holds_more_than_caches(path)])

    def stale_ignored(self, task: Task, now: Snapshot) -> list[str]:
        """What git ignores and the copy should get, where it lacks it or has an older one."""
        return [
            path
            for path, fingerprint in now.ignored_copies.items()
            if task.ignored_copies.get(path) != fingerprint
            or not os.path.lexists(self._root / path)
        ]

    async def renew_ignored(self, task: Task, now: Snapshot, path: str) -> int:
        """Replace one such path. Returns the bytes by which the copy has grown."""
        disk.require_spare_space(self._paths.state)
        await self.set_ignores(task, now)
        return await self._copy_ignored(path)

    async def remove(self) -> None:
        """Delete the copy. It goes by one rename, as it came."""
        async with self._store.temp_dir() as folder:
            with suppress(FileNotFoundError):
                self._root.rename(folder / "copy")
            await disk.remove(folder / "copy", self._notes)

    # Files

    @property
    def _notes(self) -> Path:
        """The folder with our index of the copy and our ignore rules for it."""
        return self._paths.records / "files"

    async def _read_files(
        self, start: TreeId, staged: Mapping[str, bool], not_work: Collection[str], folder: Path
    ) -> TreeId:
        git = self._files_git(folder)
        work = git.env["WORK"]
        untracked = [path for path, is_tracked in staged.items() if not is_tracked]
        write_whole(folder / "untracked", terminated(untracked))
        fields = (await git.script("status", _LIST_FILES, start, work)).split("\0")[:-1]
        modified, others = fields[: fields.index("")], fields[fields.index("") + 1 :]
        others = await self._inside_repositories(others, git.using(GIT_INDEX_FILE=f"{work}/index"))
        if environments := names.environments_among(others, []):
            environments -= names.folders_of(await self._store.entries(start))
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
        submodules = [p for p in modified if os.path.lexists(self._root / p / ".git")]
        write_whole(folder / "changed", terminated(changed))
        write_whole(folder / "present", terminated([*sizes, *submodules]))
        git = self._files_git(folder, MAX_WORK)
        return TreeId(await git.script("add", _STORE_FILES, git.env["WORK"]))

    async def _inside_repositories(self, others: list[str], git: Git) -> list[str]:
        """Replace each repository that the model made by its files. A worktree's are not work.

        Git does not look into a repository unless the index has a file there, so we add one.
        """
        decoys: set[str] = set()
        while True:
            folders = (p for p in others if p.endswith("/") and (self._root / p / ".git").is_dir())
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
            if "/worktrees/" in read_plain_file(real(self._root) / folder / ".git")
        }
        return [path for path in others if not (path.endswith("/") or beneath(path, worktrees))]

    def _sizes(self, paths: Collection[str]) -> dict[str, int]:
        """The size of each path that git can store, with no link on the way to it."""
        sizes = {}
        for path in paths:
            whole = self._root / path
            with suppress(FileNotFoundError, NotADirectoryError):
                if real(whole.parent) == whole.parent:
                    status = whole.lstat()
                    if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                        sizes[path] = status.st_size
        return sizes

    def _holds_more_than_caches(self, path: str) -> bool:
        if not path.endswith("/"):
            return True
        files = (Path(at, name) for at, _, found in os.walk(self._root / path) for name in found)
        return any(not names.is_cache(str(file.relative_to(self._root))) for file in files)

    async def set_ignores(self, task: Task, now: Snapshot) -> None:
        store, start = self._store, task.start
        tracked = await store.git.fields("ls-tree", "-r", "--name-only", start.files)
        unstored = (
            p for p, entry in (await store.changes(start.files, start.commit)).items() if not entry
        )
        paths = [*self._project.withheld, *now.ignored_copies]
        paths += (path for path in unstored if not beneath(path, now.submodules))
        rules = [*names.installed_patterns(tracked), now.private_ignores, ".cotal"]
        with writing(self._notes):
            rules += map(names.as_pattern, paths)
            write_whole(self._notes / "ignore", terminated(rules, "\n"), durably=True)

    def _files_git(self, folder: Path, max_file: int | None = None) -> Git:
        """The store's git on the copy's files. Its variable `WORK` is where it sees `folder`."""
        self._notes.mkdir(parents=True, exist_ok=True)
        for lock in (*self._notes.glob("*.lock"), *folder.glob("*.lock")):
            lock.unlink()  # A kill left it: our caller holds the scope's lock.
        # A running command could swap a folder for a link as we read. It cannot guess this name.
        hidden = Path("/run", secrets.token_hex(16))
        mount = self._policy.launcher.mount
        mounts = [
            mount(self._root, hidden / "files", "write"),
            mount(self._notes, hidden / "notes", "write"),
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
        return replace(git, confine=partial(self._policy.confine, mounts, max_file))

    async def _copy_ignored(self, path: str) -> int:
        source, target = self._project.top / path, self._root / path
        # A link of the sender's on the way would have us write outside the copy.
        if real(source.parent) != source.parent or real(target.parent) != target.parent:
            return 0
        async with self._store.temp_dir() as folder:
            staged, old = folder / "new", folder / "old"
            done = await run(utility("cp", *_CP, source, staged, tethered=True))
            if "No space left" in done.complaint:
                raise disk.NoSpace
            await run(utility("chmod", "-R", "u+rwX", folder))
            unwanted = ("(", *_PRIVATE, "-o", *_REMOTES, ")", "-prune", "-exec", "rm", "-rf")
            await run(utility("find", staged, "-mindepth", "1", *unwanted, "{}", "+"))
            inside = [each for each in self._project.withheld if beneath(each, [path])]
            await disk.remove(*(staged / each.removeprefix(f"{path}/") for each in inside))
            grown = await disk.size_of([staged])
            with suppress(OSError):  # What we cannot read, or has no place there, stays out.
                target.parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(target) and os.path.lexists(staged):
                    target.rename(old)
                staged.rename(target)
            return max(0, grown - (0 if old.is_symlink() else await disk.size_of([old])))

    # History

    async def _write_history(
        self, task: Task, now: Snapshot, within: Mapping[str, str], index: Path | None = None
    ) -> None:
        """Give the copy's git the commits, refs and index of the move. The files are left alone."""
        store, move = self._store, task.pending
        assert move
        known = [] if index else await self._commits_it_has(move)
        refs = {**within, **move.refs}
        refs.pop(task.on, None)
        async with store.temp_dir() as folder:
            (packs := folder / "git/objects/pack").mkdir(parents=True)
            repository = self._project.repository
            source = store.git_reading(repository.common / "objects") if repository else None
            await store.pack({move.head, task.start.commit, *refs.values()}, known, packs, source)
            if known and now.is_partial:  # The copy may have got a commit without its files.
                await store.pack([await store.tree_of(move.head)], [move.before], packs)
            self._add_empty_files_for_withheld(folder / "git")
            for name, file in (("shallow", store.path / "shallow"), ("index", index)):
                if file and file.exists():
                    shutil.copy2(file, folder / "git" / name)
            write_whole(folder / "git/info/exclude", (self._notes / "ignore").read_bytes())
            if move.is_fresh or not known:
                lines = (f"{target} {ref}" for ref, target in sorted(refs.items()))
                write_whole(folder / "git/packed-refs", terminated(lines, "\n"))
                refs = {}
            if not known:
                (folder / "anew").touch()
            updates = (f"update {ref} {target}" for ref, target in refs.items())
            write_whole(folder / "refs", terminated(updates, "\n"))
            await self._add_substitutions(task, move, now, folder)
            mount = self._policy.launcher.mount(folder, Path("/run/input"), "read")
            object_format = repository.object_format if repository else "sha1"
            arguments = (mount.target, object_format, task.on, move.head)
            git = self._own_git(mount).configured({"core.fsync": "reference,index"})
            await git.script("checkout", _WRITE_HISTORY, *arguments)
            written = [
                f".git/{file.relative_to(folder / 'git')}" for file in folder.glob("git/**/*")
            ]
            if not index:
                await disk.flush(self._root, [*written, ".git/HEAD", ".git/config"])

    async def _commits_it_has(self, move: Move) -> list[str]:
        """Some commits that the copy's git has. None means that it is to be made anew.

        That is also the case when a fresh start finds that it has grown much since it was made,
        as it does when the operator's uncommitted work includes a file that is always changing.
        """
        limit = f"$((2 * $(cat .git/first-size) + {MAX_GARBAGE // 1024}))"
        has_grown = f'[ -f .git/first-size ] && [ "$(du -sk .git | cut -f1)" -gt {limit} ]'
        script = f"{_KNOWN} {has_grown if move.is_fresh else 'false'} || echo $known"
        found = await self._own_git().script("rev-list", script, *move.known)
        return sorted({*found.split()}.intersection(move.known))

    async def _add_substitutions(self, task: Task, move: Move, now: Snapshot, folder: Path) -> None:
        """Keep the copy's `git status` quiet about the files that differ from their commit.

        Each submodule gets a repository with its one commit, as after a shallow update.
        """
        store, start = self._store, task.start
        stored = {p: e for p, e in (await store.changes(start.files, start.commit)).items() if e}
        is_as_stored = await store.changes(start.commit, move.head) if stored else {}
        quiet = (p for p in stored if p not in now.submodules and p not in is_as_stored)
        write_whole(folder / "substituted", terminated(quiet))
        for number, (path, commit) in enumerate(now.submodules.items()):
            if not beneath(path, stored):
                continue
            git = operators_git(Git(store.git.program), self._project.top / path)
            listing = await git("rev-list", "--objects", "--no-walk", "--missing=allow-any", commit)
            rows = (line.partition(" ") for line in listing.split("\n"))
            objects = (
                id for id, _, name in rows if not self._project.is_withheld(f"{path}/{name}")
            )
            write_whole(folder / f"submodules/{number}/path", path)
            write_whole(folder / f"submodules/{number}/commit", f"{commit}\n")
            with (folder / f"submodules/{number}/pack").open("wb") as pack:
                await git(
                    "pack-objects", "-q", "--stdout", stdin=terminated(objects, "\n"), stdout=pack
                )

    def _add_empty_files_for_withheld(self, git_dir: Path) -> None:
        """Store an empty file under each withheld blob's id. At a gap, `git log -p` would die.

        Git checks an object's content against its id only in `fsck` and when it receives one. An
        object that leaves the copy is hashed anew, so these arrive as what they are.
        """
        for blob in self._store.withheld():
            write_whole(git_dir / "objects" / blob[:2] / blob[2:], zlib.compress(b"blob 0\0"))

    def _own_git(self, *more: Mount, max_file: int | None = None) -> Git:
        mount = self._policy.launcher.mount(self._root, Path("/run/files"), "write")
        root = mount.target
        git = Git(self._store.git.program, root, {"GIT_DIR": str(root / ".git")})
        git = git.using(GIT_WORK_TREE=root, GIT_NO_REPLACE_OBJECTS=1)
        return replace(git, confine=partial(self._policy.confine, [mount, *more], max_file))


def _parse_history(fields: list[str]) -> History:
    head, on, unfinished, tips = (each.removeprefix("=") for each in fields[:4])
    rows = [line.split(" ", 1) for line in tips.split("\n") if line]
    named = {name: CommitId(commit) for commit, name in rows}
    if not all(
        re.fullmatch("[0-9a-f]{40,64}", each) for each in [*named.values(), head or "0" * 40]
    ):
        raise ValueError("not an object's id")
    changes = zip(fields[5::2], fields[4::2], strict=True)
    return History(
        head=CommitId(head) or None,
        on=on if re.fullmatch(r"refs/heads/\S+", on) else None,
        tips=named,
        unfinished=next(
            (_UNFINISHED[each] for each in _UNFINISHED if each in unfinished.split()), ""
        ),
        staged={
            path: kind == "A" for path, kind in changes if not {".git", ".."} & {*path.split("/")}
        },
    )


def _outermost(paths: Sequence[str]) -> list[str]:
    roots = {path.rstrip("/") for path in paths}
    return [path for path in paths if not beneath(names.parent(path.rstrip("/")), roots)]
