"""The operator's repository: reading its refs and history, and adding a branch to it.

Git here only lists and copies. It compares no files, so it runs none of the repository's filters.
"""

import os
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.git import Git, terminated
from connector_codex.runtime.workspace.objects import CommitId, ObjectStore
from connector_codex.state import write_whole
from connector_codex.system.paths import read_plain_file, real, within

PREFIX = "refs/heads/codex/"
"""The start of every branch that a task makes."""
PULLS = "refs/pull/"
"""The start of the refs that hold the heads of pull requests."""

_NAMED = ("refs/heads", "refs/remotes", "refs/tags")


def top_of(folder: Path, git: Git) -> Path:
    """The top of the working tree that tracks files in `folder`. If none does, `folder` itself."""
    for top in (folder, *folder.parents):
        if within(real(Path.home()), [top]):
            break  # A repository of dotfiles is no project's history.
        if _has_git(top):
            if top == folder or _ask(operators_git(git, top), "ls-files", "--", folder):
                return top
            break
    return folder


def operators_git(git: Git, top: Path) -> Git:
    """Git for a working tree of the operator's, with their settings, such as what they ignore."""
    own = {name: os.environ[name] for name in ("XDG_CONFIG_HOME",) if name in os.environ}
    return git.using(top, GIT_DIR=top / ".git", GIT_WORK_TREE=top, HOME=Path.home(), **own)


def short(ref: str) -> str:
    return ref.split("/", 2)[-1]


def is_partial(settings: Mapping[str, str]) -> bool:
    """Whether these are the settings of a partial clone, which may get a commit's files later."""
    return any(key.endswith((".promisor", ".partialclone")) for key in settings)


@dataclass(frozen=True)
class Repository:
    git: Git
    own: Path
    """The folder that holds this working tree's HEAD."""
    common: Path
    """The folder that holds the objects and refs. It differs from `own` in a linked worktree."""
    object_format: str

    @classmethod
    def find(cls, git: Git, top: Path) -> Self | None:
        """None for a plain folder. A `.git` that git cannot read is an error.

        Taking it for a plain folder would give senders the files that it ignores.
        """
        if not _has_git(top):
            return None
        git = operators_git(git, top)
        places = ("--path-format=absolute", "--git-dir", "--git-common-dir")
        own, common, object_format = _ask(git, "rev-parse", *places, "--show-object-format")
        return cls(git, Path(own), Path(common), object_format)

    def check(self) -> None:
        """Raise `SetupError` if git cannot read the index or the branches. It blocks."""
        _ask(self.git, "ls-files", "--", ".git")
        _ask(self.git, "rev-list", "--max-count=1", "--branches")

    def has(self, name: str) -> bool:
        """Whether the name is a commit's. It blocks, so it is for start-up."""
        with suppress(SetupError):
            return bool(
                _ask(self.git, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
            )
        return False

    def shares_history_with(self, store: Git) -> bool:
        """Whether it has one of the last commits that the store's snapshot saw. It blocks."""
        with suppress(SetupError):
            return any(map(self.has, _ask(store, "rev-list", "--max-count=20", "project", "--")))
        return False

    async def resolve(self, name: str) -> CommitId | None:
        question = ("rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return CommitId(await self.git(*question, ok=(0, 1, 128))) or None

    async def full_name(self, name: str) -> str:
        """The ref that a name such as `main` or `@{-1}` stands for, or nothing."""
        question = ("rev-parse", "-q", "--verify", "--symbolic-full-name", "--end-of-options")
        return await self.git(*question, name, ok=(0, 1, 128))

    async def current_branch(self) -> str | None:
        return await self.git("symbolic-ref", "-q", "HEAD", ok=(0, 1)) or None

    async def refs(self, *more: str) -> dict[str, CommitId]:
        """The commit of each branch, remote branch and tag, and of the refs under `more`."""
        layout = "--format=%(refname) %(objecttype) %(objectname) %(*objecttype) %(*objectname)"
        rows = map(str.split, (await self.git("for-each-ref", layout, *_NAMED, *more)).split("\n"))
        return {row[0]: CommitId(row[-1]) for row in rows if row and row[-2] == "commit"}

    async def refs_within(self, commits: Collection[CommitId]) -> dict[str, str]:
        """The refs that point into the history of these commits, each with its object."""
        within = (f"--merged={commit}" for commit in commits)
        listing = await self.git("for-each-ref", "--format=%(refname) %(objectname)", *within)
        rows = (line for line in listing.split("\n") if line.startswith(_NAMED))
        return dict(row.split(" ") for row in rows)

    async def is_reachable(self, commit: CommitId, tips: Collection[CommitId]) -> bool:
        """Whether the commit is in the history of any of the tips."""
        revisions = terminated([commit, *(f"^{tip}" for tip in tips)], "\n")
        found = await self.git("rev-list", "-1", "--stdin", stdin=revisions, ok=(0, 128))
        return not found and await self.resolve(commit) is not None

    async def settings(self) -> dict[str, str]:
        """The operator's git settings, with lower-case names."""
        rows = (field.partition("\n") for field in await self.git.fields("config", "--list"))
        return {key.lower(): value if newline else "true" for key, newline, value in rows}

    async def private_ignores(self) -> str:
        """The ignore rules that are in no `.gitignore`."""
        named = await self.git("config", "--path", "core.excludesFile", ok=(0, 1))
        files = (Path(named or _users_file("ignore")), self.common / "info/exclude")
        return "\n".join(read_plain_file(real(file), 2**20) for file in files)

    def private_attributes(self, settings: Mapping[str, str]) -> Path | None:
        """The repository's own file of attributes that are not committed, or else the user's."""
        users = Path(settings.get("core.attributesfile") or _users_file("attributes")).expanduser()
        return next(
            filter(os.path.isfile, (self.common / "info/attributes", self.git.cwd / users)), None
        )

    def branch_being_rebased(self, folder: Path | None = None) -> str | None:
        notes = (folder or self.own).glob("rebase-*/head-name")
        return next(filter(None, (read_plain_file(real(note)) for note in notes)), None)

    async def copy_history(
        self,
        tips: Sequence[CommitId],
        store: ObjectStore,
        git: Git,
        is_withheld: Callable[[str], bool],
    ) -> None:
        """Copy the tips' history into the store, without any version of a withheld file.

        `git` is the store's, able to read that history.
        """
        if shallow := read_plain_file(real(self.common / "shallow"), 2**24):
            roots = {*shallow.split(), *read_plain_file(store.path / "shallow", 2**24).split()}
            write_whole(store.path / "shallow", terminated(sorted(roots), "\n"), durably=True)
        earlier = store.kept("history")
        known = [earlier] if earlier else []
        revisions = terminated([*tips, *(f"^{each}" for each in known)], "\n")
        if not await git("rev-list", "-1", "--stdin", stdin=revisions):
            return
        await store.withhold(await versions_of(is_withheld, revisions, store, git))
        await store.pack(tips, known, store.path / "objects/pack", git)
        await store.keep("history", [*known, *tips])

    async def put(
        self, store: ObjectStore, ref: str, commit: CommitId, *, was: CommitId | None, on: CommitId
    ) -> None:
        """Move the branch to the commit, unless it has left `was`. `on` is the commit's base."""
        known = [each for each in (was, on) if each and await self.resolve(each)]
        git = self.git.configured({"core.fsync": "committed,reference"})
        with store.temp_file() as pack:
            await store.pack([commit], known, pack)
            with anyio.CancelScope(shield=True):  # A kill would leave locks in their repository.
                await git("unpack-objects", "-q", stdin=pack)
                await git("update-ref", "-m", "cotal-codex", ref, commit, was or "")

    async def put_from(
        self, other: "Repository", ref: str, commit: CommitId, *, was: CommitId | None
    ) -> None:
        """As `put`, for a commit in a repository that may be far ahead of this one."""
        git = self.git.configured({"core.fsync": "committed,reference", "protocol.version": "2"})
        only_objects = ("--no-tags", "--no-write-fetch-head", "--no-auto-gc")
        quietly = ("--no-recurse-submodules", "--no-write-commit-graph", "--no-prune")
        local = git.using(GIT_ALLOW_PROTOCOL="file")
        await local("fetch", *only_objects, *quietly, other.common, commit)
        with anyio.CancelScope(shield=True):
            await git("update-ref", "-m", "cotal-codex", ref, commit, was or "")

    async def is_in_use(self, ref: str) -> bool:
        """Whether the branch is checked out or being rebased, in any of the working trees."""
        if f"branch {ref}" in (await self.git("worktree", "list", "--porcelain")).split("\n"):
            return True
        folders = [self.common, *self.common.glob("worktrees/*")]
        return ref in map(self.branch_being_rebased, folders)


def holds_most_files(folder: Path, store: Git) -> bool:
    """Whether over half of the files of the store's snapshot are there, unchanged. It blocks."""
    git = store.using(folder, GIT_WORK_TREE=folder)
    with suppress(SetupError):
        return 2 * len(_ask(git, "ls-files", "--modified")) < len(_ask(git, "ls-files"))
    return False


async def versions_of(
    is_wanted: Callable[[str], bool], revisions: str, store: ObjectStore, git: Git
) -> set[str]:
    """Every blob that a wanted path has held in this range of history."""
    options = ("--objects", "--filter=object:type=blob", "--missing=allow-any", "--stdin")
    with store.temp_file() as listing:
        await git("rev-list", *options, stdin=revisions, stdout=listing)

        def search() -> set[str]:
            with open(listing.fileno(), "rb", closefd=False) as lines:
                lines.seek(0)
                rows = (os.fsdecode(line[:-1]).partition(" ") for line in lines)
                return {blob for blob, _, path in rows if path and is_wanted(path)}

        return await anyio.to_thread.run_sync(search)


def _users_file(name: str) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "git" / name


def _has_git(folder: Path) -> bool:
    """Whether the folder has a `.git` with anything in it. Bare Codex leaves empty ones."""
    git = folder / ".git"
    is_closed = os.access(git, os.F_OK) and not os.access(git, os.R_OK)
    return is_closed or bool(read_plain_file(real(git))) or any(git.glob("[Hcor]*"))


def _ask(git: Git, *arguments: str | Path) -> list[str]:
    """Run git before the event loop has started, and return its lines."""
    command = git.command(*arguments)
    done = subprocess.run(command.argv, cwd=command.cwd, env=command.env, capture_output=True)
    if done.returncode:
        raise SetupError(
            f"Git cannot read the repository in {git.cwd}: {os.fsdecode(done.stderr)}",
            f"Mend it, or put a git that can read it before {git.program} on PATH.",
        )
    return os.fsdecode(done.stdout).splitlines()
