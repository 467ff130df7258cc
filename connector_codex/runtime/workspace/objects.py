"""The store: a bare repository of ours, where the project's trees and the copies' are merged.

Anything may be written to it, and lasts until its writer leaves `in_use`. To last longer, an
object must be named in a call of `keep`, which also puts it safely on the disk. The rest is
pruned when it has grown large and nobody is using the store.

The store lacks some blobs of the project's history: those that a partial clone never had, and
every version of a *withheld* file. So it is marked as a partial clone itself, which makes git
tolerate the gaps, and each withheld blob has a replace ref that makes it read as empty.
"""

import re
import tempfile
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NewType

import anyio
import structlog

from connector_codex import locks
from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import EMAIL, NAME, Git, GitFailed, terminated
from connector_codex.runtime.workspace.names import beneath
from connector_codex.state import write_whole
from connector_codex.system import disk
from connector_codex.system.paths import read_plain_file

log = structlog.get_logger()

CommitId = NewType("CommitId", str)
TreeId = NewType("TreeId", str)
Treeish = CommitId | TreeId
Entries = Mapping[str, str | None]
"""For each path, its mode and object id, or None if it is gone."""

GITLINK = "160000"
"""The mode of a submodule's entry."""
PEER_EMAIL = "peer@cotal.invalid"
"""The author of the commits that `synthetic_commit` makes."""
MAX_GARBAGE = 32 * 2**20
"""Bytes of new loose objects after which the store is pruned."""
DISPLACED = re.compile(r"~(conversation|project)-0-g[0-9a-f]{40,64}$")
"""What a merge adds to a file's name where the other side has a folder or a link of that name."""

_CLEARING = 0.5
"""Seconds that a cancel waits for a temporary folder to go. A large one goes in the background."""


@dataclass(frozen=True)
class Merged:
    tree: TreeId
    """The result, with markers in the files that conflict."""
    conflicts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Commit:
    """What a commit says, read from one or for writing one."""

    tree: TreeId
    message: str
    name: str = NAME
    email: str = EMAIL
    date: str = ""
    committer: str = EMAIL
    parents: tuple[CommitId, ...] = ()
    id: CommitId = CommitId("")


class ObjectStore:
    def __init__(self, path: Path, git: Git, temp: Path) -> None:
        self.path = path
        self.git = git.using(GIT_DIR=path)
        self.temp = temp
        """The folder for temporary files, which each start of the peer empties."""
        self._trees: dict[Treeish, TreeId] = {}
        self._empty: TreeId | None = None
        self._is_checked = False
        self._has_grown = False

    # Keeping objects

    @asynccontextmanager
    async def in_use(self, object_format: str) -> AsyncIterator[None]:
        """Make the store if there is none, and hold off pruning for as long as the block runs."""
        with writing(self.path.parent):
            if not (self.path / "HEAD").exists():
                await self._create(object_format)
            lock = await locks.wait_to_claim(self.path / "in-use.lock", shared=True)
        with lock:
            if not self._is_checked:
                await self._repair()
                self._is_checked = True
            yield
        if self._has_grown:
            await self.prune()

    async def keep(self, name: str, objects: Iterable[Treeish], note: str = "Keep") -> CommitId:
        """Hold these through pruning and power cuts, in place of what `name` held before."""
        parents = await self._as_commits([*dict.fromkeys(objects)])
        anchor = await self.empty_commit(*parents, message=note)
        listing = ("--objects", "--no-object-names", "--missing=allow-any")
        new = (await self.git("rev-list", *listing, anchor, "--not", "--branches")).split()
        with writing(self.path):
            await disk.flush(self.path, [f"objects/{each[:2]}/{each[2:]}" for each in new])
            # Not `update-ref`, whose lock file a kill would leave behind.
            with tempfile.TemporaryDirectory(dir=self.temp) as folder:
                write_whole(draft := Path(folder, "ref"), f"{anchor}\n", durably=True)
                draft.replace(self.path / "refs/heads" / name)
            await disk.flush(self.path, [f"refs/heads/{name}"])
        self._has_grown = True
        return anchor

    def kept(self, name: str) -> CommitId | None:
        """The commit whose parents are what `name` holds, and whose message is its note."""
        return CommitId(read_plain_file(self.path / "refs/heads" / name)) or None

    def rename(self, old: str, new: str) -> None:
        (self.path / "refs/heads" / old).replace(self.path / "refs/heads" / new)

    def let_go(self, name: str) -> None:
        (self.path / "refs/heads" / name).unlink(missing_ok=True)

    def expect_garbage(self) -> None:
        """Note that objects were written by another git than the store's own."""
        self._has_grown = True

    async def prune(self) -> None:
        """Delete what nothing keeps, if there may be much of it and nobody is using the store."""
        if not (self.path / "HEAD").exists() or not (
            lock := locks.claim(self.path / "in-use.lock")
        ):
            return
        note, self._has_grown = self.path / "pruned-size", False
        with lock:
            try:
                if await self._loose_bytes() > int(read_plain_file(note) or 0) + MAX_GARBAGE:
                    await self.git("prune", "--expire=now")
                    await self.git("gc", "--auto", "--quiet", "--no-prune")
                    write_whole(note, str(await self._loose_bytes()))
            except (GitFailed, OSError) as fault:
                log.warning("store.not_pruned", cause=str(fault))

    @asynccontextmanager
    async def temp_dir(self) -> AsyncIterator[Path]:
        with writing(self.temp):
            self.temp.mkdir(exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self.temp))
        try:
            yield folder
        finally:
            with anyio.move_on_after(_CLEARING, shield=True):
                await disk.remove(folder)

    def temp_file(self) -> IO[bytes]:
        with writing(self.temp):
            return tempfile.TemporaryFile(dir=self.temp, buffering=0)

    # Passing objects between repositories

    def git_reading(self, *objects: Path) -> Git:
        """The store's git, able to read other repositories' objects as well."""
        escaped = (re.sub(r'(["\\])', r"\\\1", str(each)) for each in objects)
        quoted = (f'"{each}"' for each in escaped)  # Else a colon would split a path.
        return self.git.using(GIT_ALTERNATE_OBJECT_DIRECTORIES=":".join(quoted))

    async def pack(
        self,
        wanted: Iterable[str],
        known: Iterable[str],
        to: Path | IO[bytes],
        git: Git | None = None,
    ) -> None:
        """Write what `wanted` needs and `known` lacks to a file, or to a folder of packs."""
        git = git or self.git
        withheld = await self.present(self.withheld(), git)
        revisions = terminated([*wanted, *(f"^{each}" for each in (*known, *withheld))], "\n")
        pack = ("pack-objects", "-q", "--delta-base-offset")
        with self.temp_file() as listing:
            # `pack-objects --revs` would die at a tree that a partial clone lacks.
            walk = ("rev-list", "--objects", "--missing=allow-any", "--stdin")
            await git(*walk, stdin=revisions, stdout=listing)
            listing.seek(0)
            if isinstance(to, Path):
                for name in (await git(*pack, "--non-empty", to / "pack", stdin=listing)).split():
                    (to / f"pack-{name}.promisor").touch()
            else:
                await git(*pack, "--stdout", stdin=listing, stdout=to)
                to.seek(0)

    async def present(self, objects: Collection[str], git: Git | None = None) -> set[str]:
        """Those that exist. `cat-file -e` would read every pack to explain one that does not."""
        if not objects:
            return set()
        git = (git or self.git).using(GIT_NO_REPLACE_OBJECTS=1)
        options = ("--no-walk", "--objects", "--filter=tree:0", "--no-object-names")
        tolerant = ("--ignore-missing", "--missing=allow-any", "--stdin")
        found = await git("rev-list", *options, *tolerant, stdin=terminated(objects, "\n"))
        return {*found.split()}.intersection(objects)

    def withheld(self) -> set[str]:
        return {file.name for file in self.path.glob("refs/replace/*") if not file.suffix}

    async def withhold(self, blobs: Collection[str]) -> None:
        empty = await self.git("hash-object", "-w", "--stdin") if blobs else ""
        for blob in {*blobs} - {empty}:
            write_whole(self.path / "refs/replace" / blob, f"{empty}\n", durably=True)

    def release(self, blobs: Iterable[str]) -> None:
        for blob in blobs:
            (self.path / "refs/replace" / blob).unlink()

    # Trees

    async def tree_of(self, treeish: Treeish) -> TreeId:
        if tree := self._trees.get(treeish):
            return tree
        return self._remember(treeish, await self.git("rev-parse", f"{treeish}^{{tree}}"))

    async def entries(self, tree: Treeish) -> dict[str, str]:
        rows = (line.split("\t", 1) for line in await self.git.fields("ls-tree", "-r", tree))
        return {path: " ".join(about.split()[::2]) for about, path in rows}

    async def paths(self, tree: Treeish, *roots: str) -> list[str]:
        return await self.git.fields("ls-tree", "-r", "--name-only", tree, *roots)

    async def changes(self, old: Treeish, new: Treeish) -> dict[str, str | None]:
        """The paths that differ, as they are in `new`."""
        if self._trees.get(old, old) == self._trees.get(new, new):
            return {}
        return parse_changes(await self.git.fields("diff-tree", "-r", "--no-renames", old, new))

    async def lost_files(self, old: Treeish, new: Treeish) -> set[str]:
        """The files of `old` that `new` lacks."""
        return {path for path, entry in (await self.changes(old, new)).items() if not entry}

    async def renames(self, old: Treeish, new: Treeish) -> dict[str, str]:
        """For each file of `old` that git finds under another name in `new`, that name."""
        if old == new:
            return {}
        listing = ("-r", "-M", "--name-status", "--diff-filter=R", old, new)
        fields = await self.git.fields("diff-tree", *listing)
        return dict(zip(fields[1::3], fields[2::3], strict=True))

    async def lost_folders(self, old: TreeId, new: TreeId) -> set[str]:
        """The folders of `old` that `new` lacks."""
        if old == new:
            return set()
        options = ("-r", "-d", "--name-only")
        before, after = [{*await self.git.fields("ls-tree", *options, t)} for t in (old, new)]
        return before - after

    async def write(self, entries: Entries, onto: Treeish | None = None) -> TreeId:
        """Make a tree of the entries, or of `onto` with the entries changed."""
        if not entries:
            return await self.tree_of(onto) if onto else self._tree(await self.git("mktree"))
        gone = "0" * len(onto or "")
        lines = [f"0 {gone}\t{path}" for path, entry in entries.items() if onto and not entry]
        lines += [f"{entry}\t{path}" for path, entry in entries.items() if entry]
        with writing(self.temp), tempfile.TemporaryDirectory(dir=self.temp) as folder:
            git = self.git.using(GIT_INDEX_FILE=f"{folder}/index")
            if onto:
                await git("read-tree", onto)
            await git("update-index", "-z", "--index-info", stdin=terminated(lines))
            return self._tree(await git("write-tree", "--missing-ok"))

    async def replace_paths(self, tree: Treeish, paths: Collection[str], source: Treeish) -> TreeId:
        """The tree, with these files and folders as they are in `source`."""
        roots = {*paths}
        changes = await self.changes(tree, source) if roots else {}
        return await self.write({p: e for p, e in changes.items() if beneath(p, roots)}, tree)

    async def merge(self, base: Treeish, ours: Treeish, theirs: Treeish) -> Merged:
        """Merge three trees. Markers call our side "conversation", and theirs "project"."""
        base, ours, theirs = [await self.tree_of(each) for each in (base, ours, theirs)]
        if base == ours:
            return Merged(theirs)
        if theirs in (base, ours):
            return Merged(ours)
        parent = await self.synthetic_commit(base)
        # Git labels a marker with a side's name as it was given. Any text that ends in `-0-g` and
        # an id names that commit, because `git describe` prints such names.
        sides = [
            f"{label}-0-g{await self.synthetic_commit(tree, parent)}"
            for label, tree in (("conversation", ours), ("project", theirs))
        ]
        options = ("--write-tree", "-z", "--name-only", "--no-messages")
        tree, *conflicts = (await self.git("merge-tree", *options, *sides, ok=(0, 1))).split("\0")
        if not tree:
            raise GitFailed("merge-tree", "the store lacks one of the files")
        return Merged(self._tree(tree), tuple(filter(None, conflicts)))

    async def merge_taking_theirs(self, base: Treeish, ours: Treeish, theirs: Treeish) -> TreeId:
        """Merge three trees, and take each file that conflicts whole from `theirs`."""
        merged = await self.merge(base, ours, theirs)
        paths = {*merged.conflicts, *(DISPLACED.sub("", path) for path in merged.conflicts)}
        if paths:  # A file that our side renamed conflicts only under its new name.
            paths |= {old for old, new in (await self.renames(base, ours)).items() if new in paths}
        return await self.replace_paths(merged.tree, paths, theirs)

    async def holds(self, tree: Treeish, old: Treeish, new: Treeish) -> bool:
        """Whether the tree already has every change from `old` to `new`."""
        return await self.merge(old, new, tree) == Merged(await self.tree_of(tree))

    # Commits

    async def contains(self, commit: CommitId, ancestor: CommitId) -> bool:
        if commit == ancestor:
            return True
        return await self.git.succeeds("merge-base", "--is-ancestor", ancestor, commit)

    async def parents(self, commit: CommitId) -> list[CommitId]:
        return [*map(CommitId, (await self.git("rev-parse", f"{commit}^@")).split())]

    async def merge_bases(self, one: CommitId, other: CommitId) -> list[CommitId]:
        found = await self.git("merge-base", "--all", one, other, ok=(0, 1))
        return [*map(CommitId, found.split())]

    async def log(
        self, tip: CommitId, *, since: Sequence[CommitId], most: int = -1
    ) -> list[Commit]:
        """The commits along first parents that `since` lacks, oldest first."""
        layout = "--format=%T%x00%B%x00%an%x00%ae%x00%ad%x00%ce%x00%P%x00%H"
        options = ("--first-parent", "--reverse", "--date=raw", f"--max-count={most}", layout)
        fields = await self.git.fields("log", *options, tip, "--not", *since)
        commits = []
        for at in range(0, len(fields), 8):
            tree, message, name, email, date, committer, parents, commit = fields[at : at + 8]
            about = (message.strip(), name, email, date, committer)
            ids = tuple(map(CommitId, parents.split())), CommitId(commit)
            commits.append(Commit(self._remember(ids[1], tree), *about, *ids))
        return commits

    async def commit(self, commit: Commit, *parents: CommitId, at: str = "") -> CommitId:
        """Write the commit on these parents, with Codex as its committer."""
        git = self.git.using(
            GIT_AUTHOR_NAME=commit.name or NAME,
            GIT_AUTHOR_EMAIL=commit.email,
            GIT_AUTHOR_DATE=commit.date,
            GIT_COMMITTER_DATE=at,
        )
        options = [word for parent in dict.fromkeys(parents) for word in ("-p", parent)]
        made = await git("commit-tree", *options, commit.tree, stdin=f"{commit.message}\n")
        self._remember(CommitId(made), commit.tree)
        return CommitId(made)

    async def synthetic_commit(
        self, tree: TreeId, *parents: CommitId, message: str = "Start"
    ) -> CommitId:
        """Write a commit that belongs on no branch, and is the same whenever it is made.

        It has the date of its newest parent. Git stops a walk of history by the dates, so an
        older one would make every walk from it slow or wrong.
        """
        dates = await self.git("log", "--no-walk", "-1", "--format=%ct", *parents) if parents else 0
        date = f"@{dates} +0000"
        commit = Commit(tree, message, "cotal-codex", PEER_EMAIL, date)
        return await self.commit(commit, *parents, at=date)

    async def empty_commit(self, *parents: CommitId, message: str = "Start") -> CommitId:
        """Write a synthetic commit with no files, which stands for the history of its parents."""
        self._empty = self._empty or await self.write({})  # Git has it even after pruning.
        return await self.synthetic_commit(self._empty, *parents, message=message)

    def _tree(self, tree: str) -> TreeId:
        return self._remember(TreeId(tree), tree)

    def _remember(self, treeish: Treeish, tree: str) -> TreeId:
        if len(self._trees) > 2000:
            self._trees.clear()
        self._trees[treeish] = self._trees[TreeId(tree)] = TreeId(tree)
        return TreeId(tree)

    async def _as_commits(self, objects: Sequence[Treeish]) -> list[CommitId]:
        """The commits, and one more for each tree that none of them has."""
        trees = {each: await self.tree_of(each) for each in objects}
        commits = [CommitId(each) for each in objects if trees[each] != each]
        bare = {*trees.values()} - {trees[each] for each in commits}
        # With no parent it would be dated 1970, and a walk would read all history to reach it.
        return [*commits, *[await self.synthetic_commit(t, *commits[:1]) for t in sorted(bare)]]

    async def _loose_bytes(self) -> int:
        return 1024 * int((await self.git("count-objects")).split()[2])

    async def _create(self, object_format: str) -> None:
        async with self.temp_dir() as folder:
            git = self.git.using(GIT_DIR=folder / "git")
            await git("init", "--bare", "--template=", f"--object-format={object_format}")
            await git("config", "extensions.partialClone", "withheld")
            await git("config", "gc.autoDetach", "false")
            await git("config", "gc.packRefs", "false")  # We read and write them as files.
            await disk.flush(folder / "git", ["HEAD", "config"])
            self.path.parent.mkdir(exist_ok=True)
            if not (self.path / "HEAD").exists():  # Another scope may have been quicker.
                if self.path.exists():
                    self.path.rename(folder / "remains")
                (folder / "git").rename(self.path)

    async def _repair(self) -> None:
        """Delete the empty files that a power cut leaves, and let go of whatever needed them.

        Git takes an object's file for the object, and would never write it again. A ref that
        names no object goes too, since it would fail every scope's commands.
        """

        def empty_files() -> list[Path]:
            files = self.path.glob("objects/*/*")
            return [f for f in files if f.suffix != ".promisor" and not f.stat().st_size]

        empty = await anyio.to_thread.run_sync(empty_files)
        for file in empty:
            for part in file.parent.glob(f"{file.stem}.*") if file.suffix else [file]:
                part.unlink(missing_ok=True)
        refs = {ref: self.kept(ref.name) or "" for ref in self.path.glob("refs/heads/*")}
        ids = [each for each in refs.values() if re.fullmatch("[0-9a-f]{40,64}", each)]
        present = await self.present(ids)
        for ref in [ref for ref, commit in refs.items() if commit not in present]:
            log.warning("store.damaged", ref=ref.name)
            ref.unlink(missing_ok=True)
        if not empty:
            return
        log.warning("store.damaged", empty_files=len(empty))
        (self.path / "index").unlink(missing_ok=True)
        lost = {f"?{file.parent.name}{file.name}" for file in empty}
        for ref in [*self.path.glob("refs/heads/*")]:
            walk = ("rev-list", "--objects", "--missing=print", "--quiet", ref.read_text().strip())
            try:
                is_whole = lost.isdisjoint((await self.git(*walk)).split())
            except GitFailed:
                is_whole = False
            if not is_whole or any(file.parent.name == "pack" for file in empty):
                ref.unlink()


def parse_changes(fields: Sequence[str]) -> dict[str, str | None]:
    """The new entries in git's raw format for a diff."""
    rows = zip(map(str.split, fields[::2]), fields[1::2], strict=True)
    return {path: None if row[4] == "D" else f"{row[1]} {row[3]}" for row, path in rows}
