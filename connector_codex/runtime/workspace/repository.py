"""The operator's repository: reading its history, and adding a branch to it.

Git here only lists and copies. It compares no files, so it runs none of the repository's filters.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.git import Git, terminated
from connector_codex.runtime.workspace.store import Store, quoted
from connector_codex.state import write_whole
from connector_codex.system.paths import read_plain_file, real, within

PREFIX = "refs/heads/codex/"

_POINTER = "version https://git-lfs.github.com/spec/v1\n"


def top_of(folder: Path, git: Git) -> Path:
    """The top of the working tree that tracks files in `folder`. If none does, `folder` itself."""
    for top in (folder, *folder.parents):
        if within(real(Path.home()), [top]):
            break  # A repository of dotfiles is no project's history.
        if os.access(top / ".git/HEAD", os.F_OK) or read_plain_file(top / ".git"):
            if top == folder:
                return top
            ask = git.using(top).command("ls-files", "--", folder)
            tracked = subprocess.run(ask.argv, cwd=top, env=ask.env, capture_output=True).stdout
            return top if tracked else folder
    return folder


def operators_git(git: Git, top: Path) -> Git:
    """With the operator's own settings, for the sake of what they ignore everywhere."""
    own = {name: os.environ[name] for name in ("XDG_CONFIG_HOME",) if name in os.environ}
    return git.using(top, GIT_DIR=top / ".git", GIT_WORK_TREE=top, HOME=Path.home(), **own)


@dataclass(frozen=True)
class Repository:
    git: Git
    common: Path
    """Its `.git`, which for a linked worktree is elsewhere."""
    object_format: str

    @classmethod
    async def find(cls, git: Git, top: Path) -> "Repository | None":
        git = operators_git(git, top)
        options = ("--path-format=absolute", "--git-common-dir", "--show-object-format")
        found = await git("rev-parse", *options, ok=(0, 128))
        common, _, object_format = found.rpartition("\n")
        return cls(git, Path(common), object_format) if common else None

    async def head(self) -> str | None:
        return await self.git("rev-parse", "-q", "--verify", "HEAD^{commit}", ok=(0, 1)) or None

    async def current_branch(self) -> str | None:
        return await self.git("symbolic-ref", "-q", "HEAD", ok=(0, 1)) or None

    async def refs(self, *selection: str) -> dict[str, str]:
        listing = await self.git("for-each-ref", "--format=%(refname) %(objectname)", *selection)
        return dict(line.split(" ") for line in listing.split("\n") if line)

    async def setting(self, *question: str) -> str:
        return await self.git("config", *question, ok=(0, 1))

    async def private_ignores(self) -> str:
        """The rules that are in no `.gitignore`."""
        usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "git/ignore"
        everywhere = Path(await self.setting("--path", "core.excludesFile") or usual)
        files = (everywhere, self.common / "info/exclude")
        return "\n".join(read_plain_file(real(file), 2**20) for file in files)

    async def filters(self, paths: Collection[str]) -> dict[str, str]:
        """The filter that each path goes through on its way into git, if any does."""
        fields = await self.git.fields("check-attr", "--stdin", "filter", stdin=terminated(paths))
        found = zip(fields[::3], fields[2::3], strict=True)
        return {path: name for path, name in found if name not in ("unspecified", "unset")}

    async def lend(self, tips: Sequence[str], store: Store, withheld: Sequence[str]) -> None:
        """Copy history into the store, without any version of the files that are withheld."""
        if shallow := read_plain_file(real(self.common / "shallow"), 2**24):
            roots = {*shallow.split(), *read_plain_file(store.path / "shallow", 2**24).split()}
            write_whole(store.path / "shallow", terminated(sorted(roots), "\n"))
        both = self.beside(store)
        known = (await store.git("for-each-ref", "--format=%(objectname)", "refs/heads")).split()
        # A file that has only now become a secret is in the history that we have, too.
        note, searched = store.path / "searched", ascii(withheld)
        is_news = read_plain_file(note) != searched
        revisions = [*tips, *(each if is_news else f"^{each}" for each in known)]
        await store.withhold(await _versions(both, revisions, withheld))
        if is_news:
            write_whole(note, searched)
        await both.pack(tips, known, store.path)

    def beside(self, store: Store) -> Store:
        """The store, able to read this repository's objects as well."""
        objects = quoted(self.common / "objects")
        return replace(store, git=store.git.using(GIT_ALTERNATE_OBJECT_DIRECTORIES=objects))

    async def put(self, store: Store, branch: str, commit: str, *, was: str | None) -> None:
        """Move the branch, unless someone else has since we looked."""
        if await self._is_in_use(branch):
            raise SetupError(
                f"{short(branch)} is checked out in the operator's folder, so it cannot move",
                "Ask them to switch away from it, or send /commit --branch ANOTHER-NAME.",
            )
        if await self.git.holds("show-ref", "--verify", PREFIX.rstrip("/")):
            raise SetupError(
                f"The project has a branch named codex, so git cannot make {short(branch)}",
                "Ask the operator to rename it.",
            )
        known = await store.present(filter(None, [was, await self.head()]))
        with tempfile.TemporaryFile(dir=store.drafts) as pack:
            await store.pack([commit], known, pack)
            with anyio.CancelScope(shield=True):  # A kill would leave locks in their repository.
                await self.git("unpack-objects", "-q", stdin=pack)
                await self.git("update-ref", "-m", "cotal-codex", branch, commit, was or "")

    async def put_large_file(self, store: Store, blob: str) -> str:
        """Keep the content as Git LFS would, and return the blob of the pointer to it."""
        with tempfile.TemporaryFile(dir=store.drafts) as content:
            await store.git("cat-file", "blob", blob, stdout=content)
            size = os.fstat(content.fileno()).st_size
            if not size or os.pread(content.fileno(), len(_POINTER), 0) == _POINTER.encode():
                return blob

            def keep() -> str:
                content.seek(0)
                name = hashlib.file_digest(content, "sha256").hexdigest()
                home = self.common / "lfs/objects" / name[:2] / name[2:4] / name
                home.parent.mkdir(parents=True, exist_ok=True)
                content.seek(0)
                with home.with_suffix(".part").open("wb") as part:
                    shutil.copyfileobj(content, part)
                home.with_suffix(".part").replace(home)
                return name

            pointer = f"{_POINTER}oid sha256:{await anyio.to_thread.run_sync(keep)}\nsize {size}\n"
        return await store.git("hash-object", "-w", "--stdin", stdin=pointer)

    async def _is_in_use(self, branch: str) -> bool:
        if f"branch {branch}" in (await self.git("worktree", "list", "--porcelain")).split("\n"):
            return True
        # A rebase detaches HEAD, and cannot finish if its branch has moved.
        folders = [self.common, *self.common.glob("worktrees/*")]
        notes = (note for folder in folders for note in folder.glob("rebase-*/head-name"))
        return any(read_plain_file(real(note)) == branch for note in notes)


async def _versions(store: Store, revisions: Sequence[str], paths: Sequence[str]) -> set[str]:
    """Every blob that these paths, or a `.cotal` anywhere, have held."""
    options = ("--format=", "--raw", "--no-abbrev", "--no-renames", "--full-history", "-m")
    patterns = [":(glob)**/.cotal/**", *(f":(literal){path}" for path in paths)]
    git = store.git.using(GIT_LITERAL_PATHSPECS=0)
    wanted = terminated([*revisions, "--", *patterns], "\n")
    listing = await git("log", *options, "--root", "--stdin", stdin=wanted)
    rows = (line.split() for line in listing.split("\n") if line)
    return {row[3] for row in rows if row[1].startswith("100")}


def short(branch: str) -> str:
    return branch.removeprefix("refs/heads/")
