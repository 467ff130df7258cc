"""A repository of our own, where the project's trees and a scope's are compared and merged."""

import re
import tempfile
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Self

import anyio

from connector_codex.runtime.git import EMAIL, NAME, Git, terminated
from connector_codex.state import write_whole
from connector_codex.system.disk import remove

Entries = Mapping[str, str | None]
"""For each path, its mode and object id, or None if it is gone."""

OURS, THEIRS = "conversation", "project"
"""How conflict markers name the two sides."""

_LONG_AGO = "@0 +0000"
_CLEARING = 0.5
"""Seconds that a cancel waits for a draft to be deleted. A large one goes in the background."""


@dataclass(frozen=True)
class Merged:
    tree: str
    """With markers in the files that conflict."""
    conflicts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Commit:
    tree: str
    message: str
    name: str = NAME
    email: str = EMAIL
    date: str = ""
    committer: str = EMAIL


def beneath(path: str, roots: Collection[str]) -> bool:
    """For paths as git spells them. The empty one is the top."""
    while path not in roots:
        if not path:
            return False
        path = path.rpartition("/")[0]
    return True


@dataclass(frozen=True)
class Store:
    git: Git
    path: Path
    objects: Path
    """Where new objects go."""
    drafts: Path

    @classmethod
    def at(cls, path: Path, git: Git, drafts: Path) -> Self:
        return cls(git.using(GIT_DIR=path), path, path / "objects", drafts)

    async def create(self, object_format: str) -> None:
        if self.path.exists():
            return
        async with self.draft() as draft:
            git = self.git.using(GIT_DIR=draft / "git")
            await git("init", "--bare", "--template=", f"--object-format={object_format}")
            await tolerate_gaps(git)
            await git("config", "gc.packRefs", "false")  # We read and write them as files.
            self.path.parent.mkdir(exist_ok=True)
            if not self.path.exists():  # Another scope may have been quicker.
                (draft / "git").rename(self.path)

    @asynccontextmanager
    async def draft(self) -> AsyncIterator[Path]:
        """A folder that lasts as long as the block. After a crash, the next start removes it."""
        self.drafts.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self.drafts))
        try:
            yield folder
        finally:
            with anyio.move_on_after(_CLEARING, shield=True):
                await remove(folder)

    @asynccontextmanager
    async def scratchpad(self) -> AsyncIterator[Self]:
        """The store, but what is added to it goes with the block, unless we `keep` it."""
        async with self.draft() as objects:
            (objects / "pack").mkdir()
            git = self.git.using(
                GIT_OBJECT_DIRECTORY=objects, GIT_ALTERNATE_OBJECT_DIRECTORIES=quoted(self.objects)
            )
            yield replace(self, git=git, objects=objects)

    async def keep(self, name: str, commits: Iterable[str], trees: Iterable[str]) -> None:
        """Hold these for good, in place of what was last kept under the name."""
        parents = [*commits, *[await self.stand_in(tree) for tree in {*trees}]]
        anchor = await self.stand_in(await self.write({}), *parents)
        if self.objects != self.path / "objects":
            for file in sorted(self.objects.glob("*/*"), key=lambda file: file.suffix == ".idx"):
                home = self.path / "objects" / file.relative_to(self.objects)
                home.parent.mkdir(exist_ok=True)
                file.replace(home)
        # Not `update-ref`, whose lock file a kill would leave behind.
        draft = self.objects / f"{name}.ref"
        draft.write_text(f"{anchor}\n")
        draft.replace(self.path / "refs/heads" / name)

    def let_go(self, name: str) -> None:
        (self.path / "refs/heads" / name).unlink(missing_ok=True)

    def keeps(self, name: str) -> bool:
        return (self.path / "refs/heads" / name).exists()

    async def pack(self, wanted: Iterable[str], known: Iterable[str], to: Path | IO[bytes]) -> None:
        """The objects that `wanted` needs and `known` lacks, into a repository or a file."""
        plain = replace(self, git=self.git.using(GIT_NO_REPLACE_OBJECTS=1))
        withheld = await plain.present(self.withheld())
        revisions = terminated([*wanted, *(f"^{each}" for each in (*known, *withheld))], "\n")
        options = ("pack-objects", "-q", "--revs", "--delta-base-offset", "--missing=allow-any")
        if not isinstance(to, Path):
            await self.git(*options, "--stdout", stdin=revisions, stdout=to)
            to.seek(0)
            return
        names = await self.git(*options, "--non-empty", to / "objects/pack/pack", stdin=revisions)
        for name in names.split():
            (to / f"objects/pack/pack-{name}.promisor").touch()

    def withheld(self) -> set[str]:
        """The blobs that read as empty, and go into no pack."""
        return {file.name for file in self.path.glob("refs/replace/*") if not file.suffix}

    async def withhold(self, blobs: Iterable[str]) -> None:
        empty = await self.git("hash-object", "-w", "--stdin")
        for blob in {*blobs} - {empty}:
            write_whole(self.path / "refs/replace" / blob, f"{empty}\n")

    def release(self, blobs: Iterable[str]) -> None:
        for blob in blobs:
            (self.path / "refs/replace" / blob).unlink()

    async def tree_of(self, commit: str) -> str:
        return await self.git("rev-parse", f"{commit}^{{tree}}")

    async def present(self, objects: Iterable[str]) -> list[str]:
        return [each for each in objects if await self.git.holds("cat-file", "-e", each)]

    async def contains(self, commit: str, ancestor: str) -> bool:
        return await self.git.holds("merge-base", "--is-ancestor", ancestor, commit)

    async def entries(self, tree: str) -> dict[str, str]:
        listing = await self.git.fields("ls-tree", "-r", tree)
        rows = (line.split("\t", 1) for line in listing)
        return {path: " ".join(about.split()[::2]) for about, path in rows}

    async def staged(self, index: Path) -> dict[str, str]:
        listing = await self.git.using(GIT_INDEX_FILE=index).fields("ls-files", "-s")
        rows = (line.split("\t", 1) for line in listing)
        return {path: about.rpartition(" ")[0] for about, path in rows}

    async def changes(self, old: str, new: str) -> dict[str, str | None]:
        """What differs, as it is in `new`."""
        if old == new:
            return {}
        fields = await self.git.fields("diff-tree", "-r", "--no-renames", old, new)
        rows = zip(map(str.split, fields[::2]), fields[1::2], strict=True)
        return {path: None if row[4] == "D" else f"{row[1]} {row[3]}" for row, path in rows}

    async def write(self, entries: Entries, onto: str | None = None) -> str:
        if onto and not entries:
            return onto
        if not entries:
            return await self.git("mktree")
        gone = "0" * len(onto or "")
        lines = [f"0 {gone}\t{path}" for path, entry in entries.items() if onto and not entry]
        lines += [f"{entry}\t{path}" for path, entry in entries.items() if entry]
        with tempfile.TemporaryDirectory(dir=self.drafts) as folder:
            git = self.git.using(GIT_INDEX_FILE=f"{folder}/index")
            if onto:
                await git("read-tree", onto)
            await git("update-index", "-z", "--index-info", stdin=terminated(lines))
            return await git("write-tree", "--missing-ok")

    async def graft(self, tree: str, paths: Collection[str], source: str) -> str:
        """The tree, with these paths as they are in `source`."""
        roots = {*paths}
        changes = await self.changes(tree, source) if roots else {}
        return await self.write({p: e for p, e in changes.items() if beneath(p, roots)}, tree)

    async def merge(self, base: str, ours: str, theirs: str) -> Merged:
        if base == ours:
            return Merged(theirs)
        if theirs in (base, ours):
            return Merged(ours)
        parent = await self.stand_in(base)
        # Git takes what `git describe` might print for a commit, and labels the markers with it.
        sides = [
            f"{label}-0-g{await self.stand_in(tree, parent)}"
            for label, tree in ((OURS, ours), (THEIRS, theirs))
        ]
        options = ("--write-tree", "-z", "--name-only", "--no-messages")
        tree, *conflicts = (await self.git("merge-tree", *options, *sides, ok=(0, 1))).split("\0")
        return Merged(tree, tuple(filter(None, conflicts)))

    async def lacking(self, tree: str, old: str, new: str) -> set[str]:
        """The paths where `tree` does not hold the change from `old` to `new`."""
        merged = await self.merge(old, tree, new)
        return {*await self.changes(tree, merged.tree), *merged.conflicts}

    async def unresolved(self, old: str, new: str) -> list[str]:
        """The files that have gained markers of ours."""
        marker = f"-G^<<<<<<<+ {OURS}-0-g"
        return await self.git.fields("diff-tree", "-r", "--name-only", marker, old, new)

    async def commit(self, commit: Commit, *parents: str) -> str:
        git = self.git.using(
            GIT_AUTHOR_NAME=commit.name or NAME,
            GIT_AUTHOR_EMAIL=commit.email,
            GIT_AUTHOR_DATE=commit.date,
        )
        options = [word for parent in dict.fromkeys(parents) for word in ("-p", parent)]
        return await git("commit-tree", *options, commit.tree, stdin=f"{commit.message}\n")

    async def stand_in(self, tree: str, *parents: str, message: str = "Start") -> str:
        """A commit that is the same whenever it is made."""
        undated = replace(self, git=self.git.using(GIT_COMMITTER_DATE=_LONG_AGO))
        return await undated.commit(Commit(tree, message, date=_LONG_AGO), *parents)

    async def log(self, tip: str, *, since: Sequence[str], limit: int = 500) -> list[Commit]:
        """Along first parents, oldest first."""
        layout = "--format=%T%x00%B%x00%an%x00%ae%x00%ad%x00%ce"
        options = ("--first-parent", "--reverse", "--date=raw", f"--max-count={limit}", layout)
        fields = await self.git.fields("log", *options, tip, "--not", *since)
        rows = (fields[at : at + 6] for at in range(0, len(fields), 6))
        return [Commit(tree, text.strip(), *people) for tree, text, *people in rows]

    async def tidy(self) -> None:
        await self.git("gc", "--auto", "--quiet", "--no-prune")
        await self.git("prune", "--expire=1.day.ago")


async def tolerate_gaps(git: Git) -> None:
    """Let a repository lack objects: those that we withhold, and those that the project lacks."""
    await git("config", "extensions.partialClone", "withheld")
    await git("config", "gc.autoDetach", "false")


def quoted(path: Path) -> str:
    """For git's lists of folders, where a colon would split it."""
    return '"' + re.sub(r'(["\\])', r"\\\1", str(path)) + '"'
