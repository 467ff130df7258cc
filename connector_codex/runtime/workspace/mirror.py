"""The mirror: a bare repository of ours with the remote's branches and tags, as last fetched.

With `--remote`, tasks build on these refs and not on the operator's. The store cannot serve for
this, because it lacks some of the history's files, which a fetch and a push count on.

Each fetch has refs of its own and shares only the objects. When it is done, its refs replace the
mirror's by one rename. So no scope waits for another's fetch, and a kill leaves no lock behind.
"""

import re
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import quote

import anyio
import structlog

from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import GitFailed, terminated
from connector_codex.runtime.workspace.objects import CommitId, ObjectStore
from connector_codex.runtime.workspace.remote import (
    DESTINATION,
    NO_ROOM,
    SOURCE,
    Connection,
    RemoteFailed,
)
from connector_codex.runtime.workspace.repository import PREFIX, PULLS, Repository, is_partial
from connector_codex.state import write_whole
from connector_codex.system import disk
from connector_codex.system.paths import read_plain_file

log = structlog.get_logger()

_FETCH = ("fetch", "--prune", "--no-tags", "--no-write-fetch-head", "--update-head-ok")
_USUAL_DEFAULTS = ("refs/heads/main", "refs/heads/master")


def pull_ref(word: str) -> str | None:
    """The ref of the pull request that a word such as `#12` names."""
    number = re.fullmatch(r"#([1-9][0-9]{0,9})", word)
    return f"{PULLS}{number[1]}/head" if number else None


class Mirror:
    """Its callers have the store in use."""

    def __init__(self, name: str, operators: Repository, store: ObjectStore) -> None:
        self.name = name
        """The remote's name in the operator's repository."""
        self.path = path = store.path / "mirrors" / quote(name, safe="")
        self.repository = Repository(
            store.git.using(GIT_DIR=path), path, path, operators.object_format
        )
        self.outage: tuple[float, RemoteFailed] | None = None
        """When the last fetch failed and why, if it did."""
        self._operators = operators
        self._store = store
        self._refs: tuple[str, dict[str, CommitId]] | None = None
        """The commit of each ref, after the text of the file that they were read from."""
        self._numbers = count(1)
        self._newest = 0
        """The number of the fetch whose refs the mirror has. They are numbered as they begin."""
        self._creating = anyio.Lock(fast_acquire=True)

    async def connect(self) -> Connection:
        return await Connection.to(self.name, self._operators)

    async def refs(self) -> dict[str, CommitId]:
        """A mirror that has lost a ref's commit is made anew. The store has every task's work."""
        try:
            return await self._commits()
        except GitFailed as fault:
            log.warning("mirror.damaged", cause=str(fault))
            (self.path / "packed-refs").unlink(missing_ok=True)
            return await self._commits()

    def default_branch(self, refs: Mapping[str, CommitId]) -> str | None:
        """The branch that the remote's HEAD names. A bare repository's often names none."""
        head = read_plain_file(self.path / "HEAD").removeprefix("ref: ")
        teams = [
            ref for ref in refs if ref.startswith("refs/heads/") and not ref.startswith(PREFIX)
        ]
        only = teams if len(teams) == 1 else []
        return next((ref for ref in (head, *_USUAL_DEFAULTS, *only) if ref in teams), None)

    async def fetch(self, *pulls: str) -> None:
        """Fetch the branches and tags, and these refs of pull requests. Raises `RemoteFailed`."""
        await self.refs()
        try:
            await self._fetch_within_the_disk(pulls)
        except RemoteFailed as failure:
            self.outage = anyio.current_time(), failure
            log.warning("remote.not_fetched", cause=failure.cause, git=failure.detail)
            raise
        self.outage = None

    def note_pushed(self, ref: str, commit: CommitId) -> None:
        """Take git's word for a push, where no fetch could follow it."""
        self._newest = next(self._numbers)
        self._write(self.path, self._read(self.path) | {ref: commit})

    async def receive(self, commit: CommitId) -> None:
        """Copy a commit from the store, with whatever of its history the remote lacks."""
        store, git = self._store, self.repository.git.configured({"core.fsync": "committed"})
        with store.temp_file() as pack:
            reading = store.git_reading(self.path / "objects")
            await store.pack([commit], {*(await self.refs()).values()}, pack, reading)
            await git("unpack-objects", "-q", stdin=pack)

    async def tidy(self) -> None:
        """Pack what many fetches have left. Git keeps any object that is under two weeks old."""
        if (self.path / "HEAD").exists():
            with suppress(GitFailed):
                await self.repository.git("gc", "--auto", "--quiet")

    async def _commits(self) -> dict[str, CommitId]:
        await self._create()
        if not self._refs or self._refs[0] != self._listing(self.path):
            self._refs = self._listing(self.path), await self.repository.refs(PULLS)
        return self._refs[1]

    async def _fetch_within_the_disk(self, pulls: tuple[str, ...]) -> None:
        try:
            async with disk.sparing_the_reserve(self.path):
                await self._fetch(pulls)
        except disk.NoSpace:
            raise RemoteFailed(self.name, NO_ROOM) from None

    async def _fetch(self, pulls: tuple[str, ...]) -> None:
        connection, number = await self.connect(), next(self._numbers)
        wanted = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]
        for ref in pulls:  # As patterns, since git fails for a plain name that the remote lacks.
            on_gitlab = ref.replace(PULLS, "refs/merge-requests/")
            wanted += (f"+{name}*:{ref}*" for name in (ref, on_gitlab))
        async with self.own_refs() as own:
            head = await connection.default_branch(own)
            await connection(own, *_FETCH, "--progress", SOURCE, *wanted)
            if connection.push_url != connection.url:  # It may be another repository, as a fork is.
                await connection(own, *_FETCH, "--progress", DESTINATION, f"+{PREFIX}*:{PREFIX}*")
            fetched = await self._list(own)
        refs = {ref: id for ref, id in self._read(self.path).items() if ref not in pulls}
        if number > self._newest:
            self._newest = number
            refs = {ref: id for ref, id in refs.items() if ref.startswith(PULLS)}
            refs |= {ref: id for ref, id in fetched.items() if not ref.startswith(PULLS)}
            if head:
                with writing(self.path):
                    write_whole(self.path / "HEAD", f"ref: {head}\n", durably=True)
        self._write(self.path, refs | {ref: fetched[ref] for ref in pulls if ref in fetched})

    @asynccontextmanager
    async def own_refs(self) -> AsyncIterator[Path]:
        """A repository that shares the mirror's objects, and starts with a copy of its refs."""
        async with self._store.temp_dir() as folder:
            with writing(folder):
                (folder / "refs").mkdir()
                (folder / "objects").symlink_to(self.path / "objects")
                for name in ("HEAD", "config", "packed-refs"):
                    shutil.copyfile(self.path / name, folder / name)
            yield folder

    async def _create(self) -> None:
        """Start from what the operator has fetched, so that the first fetch is a short one."""
        async with self._creating:
            if (self.path / "packed-refs").exists():
                return
            operators, theirs = self._operators, f"refs/remotes/{self.name}/"
            async with self._store.temp_dir() as folder:
                git = self.repository.git.using(GIT_DIR=folder / "git", GIT_ALLOW_PROTOCOL="file")
                await git(
                    "init", "--bare", "--template=", f"--object-format={operators.object_format}"
                )
                await git("config", "gc.autoDetach", "false")
                await git("config", "gc.packRefs", "false")  # We write that file ourselves.
                head = (await operators.full_name(f"{theirs}HEAD")).removeprefix(theirs)
                await git("symbolic-ref", "HEAD", f"refs/heads/{head or 'main'}")
                is_shallow = (operators.common / "shallow").exists()
                if not (is_shallow or is_partial(await operators.settings())):
                    wanted = (f"+{theirs}*:refs/heads/*", f"^{theirs}HEAD")
                    await git.succeeds(*_FETCH, "--no-auto-gc", operators.common, *wanted)
                self._write(folder / "git", await self._list(folder / "git"))
                await disk.remove(folder / "git/refs/heads", self.path)
                with writing(self.path):
                    await disk.flush_tree(folder / "git")
                    self.path.parent.mkdir(exist_ok=True)
                    (folder / "git").rename(self.path)

    async def _list(self, git_dir: Path) -> dict[str, str]:
        git = self.repository.git.using(GIT_DIR=git_dir)
        return _parsed(await git("for-each-ref", "--format=%(objectname) %(refname)"))

    def _listing(self, git_dir: Path) -> str:
        with writing(git_dir):
            return (git_dir / "packed-refs").read_text("utf-8", "surrogateescape")

    def _read(self, git_dir: Path) -> dict[str, str]:
        return _parsed(self._listing(git_dir))

    def _write(self, git_dir: Path, refs: Mapping[str, str]) -> None:
        text = terminated((f"{id} {ref}" for ref, id in sorted(refs.items())), "\n")
        with writing(git_dir):
            write_whole(
                git_dir / "packed-refs", text.encode("utf-8", "surrogateescape"), durably=True
            )


def _parsed(listing: str) -> dict[str, str]:
    rows = (line.partition(" ") for line in listing.split("\n") if line)
    return {ref: target for target, _, ref in rows}
