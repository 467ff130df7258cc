"""Paths and files, handled with the care that a sender's links call for."""

import os
import secrets
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

MAX_LINKS = 40
"""The kernel gives up on a path after this many links, too."""


def real(path: Path) -> Path:
    """Resolve a path's links. Unlike `Path.resolve`, this does not raise on a loop of them."""
    return Path(os.path.realpath(path))


def within(path: Path, folders: Iterable[Path]) -> bool:
    """Whether `path` is one of `folders` or lies beneath one, going by its spelling."""
    # Several times quicker than `is_relative_to`, and start-up asks thousands of times.
    text = f"{path}/"
    return any(text.startswith(f"{str(folder).rstrip('/')}/") for folder in folders)


def overlaps(path: Path, others: Collection[Path]) -> bool:
    """Whether `path` is one of the others, lies beneath one, or holds one."""
    return within(path, others) or any(within(each, [path]) for each in others)


def outermost(paths: Iterable[Path]) -> list[Path]:
    """Sort the paths, and drop each that lies beneath another."""
    kept: list[Path] = []
    for path in sorted(paths):
        if not within(path, kept[-1:]):
            kept.append(path)
    return kept


def links_on_the_way(path: Path) -> Iterator[Path]:
    """Every symbolic link that opening `path` would follow, each where it really lies."""
    here, ahead, followed = Path("/"), list(path.parts), 0
    while ahead and followed < MAX_LINKS:
        step = here / ahead.pop(0)
        if os.path.islink(step):  # noqa: PTH114 - `Path.is_symlink` raises if it may not look.
            yield step
            followed += 1
            ahead[:0] = step.readlink().parts
        else:
            here = Path(os.path.normpath(step))


def read_plain_file(path: Path, limit: int = 32_768) -> str:
    """Read the start of a text file. It is empty if missing, a pipe, or reached through a link."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), open(path, "rb", opener=lambda name, _: os.open(name, flags)) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and real(path) == path:
            text = file.read(limit).decode("utf-8-sig", errors="replace")
            return text.replace("\r\n", "\n").strip()
    return ""


def make_way(root: Path, place: Path, *, is_folder: bool) -> None:
    """Make a folder or file beneath `root`, with no link on the way. A sender may have left some.

    Nothing of the sender's may be running, or it could put a link back.
    """
    steps = [step for step in (*reversed(place.parents), place) if step.parent.is_relative_to(root)]
    for step in steps:
        wants_folder = is_folder or step != place
        if step.is_symlink():
            step.unlink()
        elif step.exists() and step.is_dir() != wants_folder:
            step.rename(step.with_name(f"{step.name}.{secrets.token_hex(4)}"))
        if wants_folder:
            step.mkdir(exist_ok=True)
            if not os.access(step, os.R_OK | os.W_OK | os.X_OK):
                step.chmod(0o700)
        elif not step.exists():
            step.touch()


def search_path() -> list[Path]:
    """PATH's absolute entries. A relative one would find programs in the workspace."""
    entries = map(Path, os.get_exec_path())
    return list(dict.fromkeys(entry for entry in entries if entry.is_absolute()))


def joined(folders: Iterable[Path]) -> str:
    """Spell a list of folders as PATH does."""
    return os.pathsep.join(map(str, folders))
