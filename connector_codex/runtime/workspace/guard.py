"""Keeping a shared folder's special names from senders.

One that exists is covered by a mount. One that does not cannot be, so if it appears while a
sender's process could have made it, it is moved aside.
"""

import json
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import structlog

from connector_codex.runtime.git import Git
from connector_codex.runtime.paths import read_plain_file, real, within, write_whole
from connector_codex.runtime.processes import run, system
from connector_codex.runtime.sandbox.plan import Mount
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.project import Project

log = structlog.get_logger()

_HIDDEN = (".git", ".cotal")
_SETTINGS = (".agents", ".codex", ".gitmodules")


@dataclass(frozen=True)
class Survey:
    guarded: dict[str, str]
    """Each guarded path that exists. For a link, where it leads."""
    env_files: tuple[Path, ...]


class Guard:
    def __init__(
        self,
        project: Project,
        note: Path,
        *,
        instructions: Sequence[str],
        reserved: Sequence[Path],
        readable: Sequence[Path],
        writable: Sequence[Path],
    ) -> None:
        """`note` exists while senders' processes may run, and lists what was there before."""
        self._project = project
        self._folder = project.folder
        self._note = note
        self._instructions = instructions
        self._reserved = [*reserved, *(project.folder / name for name in _SETTINGS)]
        self._readable = {*map(real, readable)}
        self._lifted = {*map(real, writable)}
        self._suspects: dict[object, Callable[[], bool]] = {}
        self._lock = anyio.Lock()

    def is_genuine(self, path: Path) -> bool:
        before = self._before()
        if before is None or not within(path, [self._folder]) or path in self._lifted:
            return True
        return before.get(str(path)) == _identity(path)

    async def admit(self, scope: object, is_running: Callable[[], bool]) -> None:
        """Before a sender's command. `is_running` says whether the scope could still write."""
        async with self._lock:
            self._suspects[scope] = is_running
            if not self._note.exists():
                write_whole(self._note, json.dumps((await self._survey()).guarded))

    async def sweep(self) -> list[str]:
        """Move aside what has appeared, and return its paths from the workspace."""
        async with self._lock:
            if (before := self._before()) is None:
                return []
            self._suspects = {scope: test for scope, test in self._suspects.items() if test()}
            found = (await self._survey()).guarded
            moved = [path for path in sorted(found) if before.get(path) != found[path]]
            moved = [path for path in moved if _move_aside(Path(path))]
            for path, target in before.items():  # No mount can hold a link in place.
                if target and real(Path(path).parent) == Path(path).parent:
                    with suppress(OSError):
                        Path(path).symlink_to(target)
            if not self._suspects:
                self._note.unlink()
        return [os.path.relpath(path, self._folder) for path in moved]

    async def mounts(self) -> dict[Mount, int]:
        """Each with its inode, since a file that is replaced by renaming loses its mount."""
        survey = await self._survey()
        covers: dict[Path, Mount] = {}
        for path in map(Path, survey.guarded):
            if path.name in _HIDDEN and path != self._project.top / ".git":
                covers[real(path)] = Mount(real(path), real(path), "deny")
            elif self._is_near_the_top(path) and self.is_genuine(path):
                pins = [p for p in real(path).parents if within(p.parent, [self._folder])]
                covers = {pin: Mount(pin, pin, "write") for pin in pins} | covers
                covers[real(path)] = Mount(real(path), real(path), "read")
        committed = await self._as_committed(survey.env_files)
        for path in map(real, survey.env_files):
            if path not in self._lifted and path not in committed and path.is_file():
                covers[path] = Mount(path, path, "read" if path in self._readable else "deny")
        hidden = [path for path, mount in covers.items() if mount.access != "write"]
        inodes = {}
        for path, mount in covers.items():
            is_open = mount.access == "deny" or not within(path.parent, hidden)
            if within(path.parent, [self._folder]) and is_open:
                with suppress(OSError):
                    inodes[mount] = path.lstat().st_ino
        return inodes

    def _is_near_the_top(self, path: Path) -> bool:
        """Deeper instructions are read by no scope, unless it goes looking."""
        return path.parent == self._folder and path.name not in _HIDDEN

    def _before(self) -> dict[str, str] | None:
        text = read_plain_file(self._note, 2**26)
        return dict(json.loads(text)) if text else None

    async def _survey(self) -> Survey:
        hidden = ("(", "-name", ".git", "-o", "-name", ".cotal", ")", "-print0", "-prune")
        search = system("find", self._folder, *hidden, "-o", "-name", ".env*", "-print0")
        if "Permission denied" in (done := await run(search)).complaint:
            # A sender can close a folder, to hide something in it from us, and open it later.
            mine = ("-type", "d", "-user", str(os.getuid()), "!", "-perm", "-500")
            await run(system("find", self._folder, *mine, "-exec", "chmod", "u+rx", "{}", ";"))
            done = await run(search)
        found = [Path(os.fsdecode(each)) for each in done.out.split(b"\0")[:-1]]
        guarded = [path for path in found if path.name in _HIDDEN]
        guarded += [*self._reserved, *(self._folder / name for name in self._instructions)]
        return Survey(
            {str(p): _identity(p) for p in guarded if os.path.lexists(p) and p not in self._lifted},
            tuple(p for p in found if names.is_env_file(p.name) and not names.is_template(p.name)),
        )

    async def _as_committed(self, paths: Sequence[Path]) -> set[Path]:
        """Those that hold nothing that the history does not show."""
        repository = await self._project.open()
        plain = [path for path in paths if real(path) == path and path.is_file()]
        return {
            path for path in plain if repository and await self._is_committed(repository.git, path)
        }

    async def _is_committed(self, git: Git, path: Path) -> bool:
        name = f"HEAD:{self._project.relative(path)}"
        blob = await git("rev-parse", "-q", "--verify", name, ok=(0, 1, 128))
        return bool(blob) and blob == await git(
            "hash-object", "--no-filters", "--", path, ok=(0, 128)
        )


def _identity(path: Path) -> str:
    with suppress(OSError):
        return str(path.readlink())
    return ""


def _move_aside(path: Path) -> bool:
    """Step by step from the root, since a running command can turn any folder into a link."""
    aside = f"{path.name}.set-aside-{secrets.token_hex(3)}"
    try:
        with _opened(path.parent) as folder:
            with suppress(PermissionError):
                os.fchmod(folder, os.fstat(folder).st_mode | 0o700)
            os.rename(path.name, aside, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError as error:
        log.error("workspace.not_moved_aside", path=ascii(str(path)), cause=error.strerror)
        return False
    log.warning("workspace.moved_aside", path=ascii(str(path)), to=aside)
    return True


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open("/", os.O_RDONLY)
    try:
        for name in folder.parts[1:]:
            inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        yield descriptor
    finally:
        os.close(descriptor)
