"""Keeping a shared folder's special names from senders.

One that exists is covered by a mount. One that does not cannot be, so if it appears while a
sender's process could have made it, it is moved aside.
"""

import errno
import json
import os
import secrets
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import structlog

from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import Git
from connector_codex.runtime.sandbox.plan import Access, Mount
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.sandbox.rules import Rules, access
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.instructions import Instructions
from connector_codex.runtime.workspace.repository import Repository
from connector_codex.state import write_whole
from connector_codex.system.paths import (
    links_on_the_way,
    read_plain_file,
    real,
    within,
)
from connector_codex.system.processes import run, utility

log = structlog.get_logger()

Identity = str | None
"""Where a link leads. Empty for anything else, and None for nothing."""

Inode = tuple[int, int]
"""Its number, which follows a file that is moved, and its count of names."""

NOTES = "guards"
MAX_ENV_FILES = 500
"""Hiding one takes a descriptor, and five of the 9,000 arguments that bubblewrap allows."""

_HIDDEN = (".git", ".cotal")
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class Guard:
    def __init__(
        self,
        instructions: Instructions,
        policy: Policy,
        note: Path,
        *,
        readable: Sequence[Path],
        writable: Sequence[Path],
    ) -> None:
        """`note` exists while senders' processes may run, and says what was there before."""
        self._instructions = instructions
        self._project = instructions.project
        self._folder = self._project.folder
        self._policy = policy
        self._note = note
        self._readable = {*map(real, readable)}
        self._lifted = {*map(real, writable)}
        self._suspects: dict[object, Callable[[], bool]] = {}
        self._settled: set[Inode] | None = None
        """The `.env` files that were there when we last hid them, or when no sender ran."""
        self._lock = anyio.Lock()

    def is_genuine(self, path: Path) -> bool:
        """Whether no sender can have had a hand in what `path` leads to."""
        if (before := _read(self._note)) is None:
            return True
        covered = [each for each, was in before.items() if was == ""]
        return all(
            before[step] == _identity(step) if step in before else within(step, covered)
            for step in self._exposed([path])
        )

    async def repository(self) -> Repository | None:
        """The operator's. A `.git` that a sender made could point to any other of theirs."""
        async with self._lock:
            if self._project.repository or self.is_genuine(self._project.top / ".git"):
                return await self._project.open()
        return None

    async def admit(self, scope: object, is_running: Callable[[], bool]) -> None:
        """Before a sender's command. `is_running` says whether the scope could still write."""
        if not (self._policy.is_shared or self._policy.reserved):
            return
        async with self._lock:
            self._suspects[scope] = is_running
            if not self._note.exists():
                hidden, env_files = await self._search() if self._policy.is_shared else ([], [])
                self._settled = _inodes(env_files)
                hidden += [self._folder / ".git"] * self._policy.is_shared
                guarded = [*hidden, *self._obeyed(), *self._policy.reserved]
                paths = [*hidden, *self._exposed(guarded)]
                with writing(self._note.parent):
                    write_whole(self._note, json.dumps({str(p): _identity(p) for p in paths}))

    async def sweep(self) -> list[str]:
        """Move aside what has appeared, and return its paths from the workspace."""
        async with self._lock:
            if (before := _read(self._note)) is None:
                return []
            self._suspects = {scope: test for scope, test in self._suspects.items() if test()}
            # The note says whether the folder was shared, since a crashed run may have left it.
            hidden, env_files = (
                await self._search() if self._folder / ".git" in before else ([], [])
            )
            moved = [path for path in hidden if path not in before and _move_aside(path)]
            moved += _restore(before) + self._thin_out(env_files)
            if not self._suspects:
                self._note.unlink()
        return [os.path.relpath(path, self._folder) for path in sorted(moved)]

    async def mounts(self) -> dict[Mount, int]:
        """Each with its inode, since a file that is replaced by renaming loses its mount."""
        hidden, found = await self._search()
        repository = await self.repository()
        hidden += [repository.common] if repository else []  # It need not be called `.git`.
        own_git = self._project.top / ".git"
        covers: Rules = {}

        def cover(paths: Iterable[Path], granted: Access) -> None:
            """Only ever to narrow, or else it would lift one of the policy's rules."""
            for path in sorted(map(real, paths)):
                now = access(self._policy.rules | covers | {own_git: "deny"}, path)
                narrows = now == "write" or (now, granted) == ("read", "deny")
                if narrows and within(path.parent, [self._folder]) and os.path.lexists(path):
                    covers[path] = granted

        cover((p for p in hidden if real(p) == p or self.is_genuine(p)), "deny")
        cover((p for p in self._obeyed() if self.is_genuine(p) and p not in self._lifted), "read")
        # Renaming a folder would carry a guarded name off, and leave its place to a sender.
        cover({folder for path in covers for folder in path.parents}, "write")
        env_files = [p for p in map(real, found) if p not in self._lifted and _is_a_file(p)]
        self._check_number(env_files)
        self._settled = _inodes(found)
        cover((path for path in env_files if path in self._readable), "read")
        for path in env_files:
            is_committed = repository and await self._is_committed(repository.git, path)
            if not (is_committed or path in self._readable):
                cover([path], "deny")
        inodes = {}
        for path, granted in covers.items():
            with suppress(OSError):
                inodes[Mount(path, path, granted)] = path.lstat().st_ino
        return inodes

    def _thin_out(self, env_files: Sequence[Path]) -> list[Path]:
        """Or one sender could make more than can be hidden, and so stop everyone's commands."""
        files = [*filter(os.path.isfile, env_files)]
        if self._settled is None or len(files) <= MAX_ENV_FILES:
            return []
        return [path for path in files if _move_aside(path, sparing=self._settled)]

    def _check_number(self, env_files: Sequence[Path]) -> None:
        if len(env_files) > MAX_ENV_FILES:
            tops = Counter(os.path.relpath(p.parent, self._folder).split("/")[0] for p in env_files)
            where = names.listed([f"{top}/" for top, _ in tops.most_common(3)])
            raise SetupError(
                f"The shared folder has {len(env_files):,} .env files, in {where}, and only "
                f"{MAX_ENV_FILES} can be hidden",
                "Ask the operator to move them or delete them, or to use --workspace-mode copy.",
            )

    def _obeyed(self) -> list[Path]:
        return [*self._instructions.sources(), self._folder / ".gitmodules"]

    def _exposed(self, paths: Iterable[Path]) -> list[Path]:
        """The steps on the way to these paths that a sender could make or replace."""
        steps = (step for path in paths for step in (*links_on_the_way(path), real(path)))
        rules = self._policy.rules
        return [s for s in steps if access(rules, s.parent) == "write" and s not in self._lifted]

    async def _search(self) -> tuple[list[Path], list[Path]]:
        """The folder's hidden names and its `.env` files, at any depth."""
        # A sender can close a folder, to hide something in it from us, and open it later.
        closed = ("-type", "d", "-user", str(os.getuid()), "!", "-perm", "-500")
        reopen = (*closed, "-exec", "chmod", "u+rx", "{}", ";", "-false")
        hidden = ("(", "-name", ".git", "-o", "-name", ".cotal", ")", "-print0", "-prune")
        search = (*hidden, "-o", *reopen, "-o", "-name", ".env*", "-print0")
        done = await run(utility("find", self._folder, *search))
        found = [Path(os.fsdecode(each)) for each in done.out.split(b"\0")[:-1]]
        return (
            [path for path in found if path.name in _HIDDEN],
            [p for p in found if names.is_env_file(p.name) and not names.is_template(p.name)],
        )

    async def _is_committed(self, git: Git, path: Path) -> bool:
        """Whether it holds nothing that the history does not show."""
        if not within(path, [self._folder]):
            return False
        name = f"HEAD:{self._project.relative(path)}"
        blob = await git("rev-parse", "-q", "--verify", name, ok=(0, 1, 128))
        return bool(blob) and blob == await git(
            "hash-object", "--no-filters", "--", path, ok=(0, 128)
        )


def undo_a_crash(state: Path) -> None:
    """Before we look for any program: a sender may have filled a PATH entry that was missing."""
    with suppress(OSError):
        for note in (state / NOTES).iterdir():
            _restore(_read(note) or {})


def _read(note: Path) -> dict[Path, Identity] | None:
    with suppress(ValueError):  # There is none, or it is a draft.
        noted = json.loads(read_plain_file(note, 2**26))
        return {Path(path): was for path, was in noted.items()}
    return None


def _restore(before: dict[Path, Identity]) -> list[Path]:
    """Make these paths what they were. Returns what was moved aside."""
    # A link in the place of a folder above would make a guarded path lead anywhere.
    steps = {next(links_on_the_way(path), path) for path in before}
    new = sorted(step for step in steps if _identity(step) not in (None, before.get(step)))
    moved = [path for path in new if _move_aside(path)]
    for path, target in before.items():  # No mount can hold a link in place.
        if target:
            with suppress(OSError), _opened(path.parent) as folder:
                os.symlink(target, path.name, dir_fd=folder)
    return moved


def _identity(path: Path) -> Identity:
    with suppress(OSError):
        return str(path.readlink())
    return "" if os.path.lexists(path) else None


def _is_a_file(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:  # A command could still get there, step by step.
            raise SetupError(
                f"A file named {path.name!a} lies too deep in the shared folder to be hidden",
                "Ask the operator to move it or delete it.",
            ) from error
        return False


def _inodes(paths: Iterable[str | Path], folder: int | None = None) -> set[Inode]:
    found = set()
    for path in paths:
        with suppress(OSError):
            status = os.lstat(path, dir_fd=folder)
            found.add((status.st_ino, status.st_nlink))
    return found


def _move_aside(path: Path, sparing: Set[Inode] = frozenset()) -> bool:
    name = f"_{path.name}" if names.is_env_file(path.name) else path.name
    # Cut, since a sender can use up all the length that a name may have.
    aside = f"{name[:50]}.set-aside-{secrets.token_hex(3)}"
    try:
        with _opened(path.parent) as folder:
            if _inodes([path.name], folder) & sparing:
                return False
            if (mode := os.fstat(folder).st_mode) & 0o700 != 0o700:
                os.chmod(".", mode | 0o700, dir_fd=folder)
            os.rename(path.name, aside, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError as error:
        log.error("workspace.not_moved_aside", path=ascii(str(path)), cause=error.strerror)
        return False
    log.warning("workspace.moved_aside", path=ascii(str(path)), to=aside)
    return True


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """Step by step from the root, since a running command can turn any folder into a link."""
    descriptor = os.open("/", _PASS_THROUGH)
    try:
        for name in folder.parts[1:]:
            inner = os.open(name, _PASS_THROUGH, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        yield descriptor
    finally:
        os.close(descriptor)
