"""What is special in a project's folder. A sender may have written anything there."""

import hashlib
import os
import re
import stat
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import structlog

from connector_codex.runtime.faults import Fault
from connector_codex.runtime.paths import is_literal, joined, real, search_path, within

log = structlog.get_logger()

AGENTS_MD = "AGENTS.md"
MAX_TEXT_BYTES = 32_768
"""As much of an AGENTS.md as Codex itself would read."""

ENV_PATTERNS = (
    ".en[v]",  # As a plain name it would get a placeholder, which programs might load.
    ".env*[!e]",
    ".env*[!lt]e",
    *(".env*[!p]le", ".env*[!m]ple", ".env*[!a]mple"),
    *(".env*[!a]te", ".env*[!l]ate", ".env*[!p]late"),
)
"""Every `.env*` but an example, sample or template. Codex has no way to make an exception to a
pattern, so these spell out each way of not ending like one. It matches them before each command."""


def check_workspace(folder: Path, state_dir: Path) -> None:
    remedy = "Name the project's folder with --workspace."
    if not os.path.isdir(folder):  # noqa: PTH112 - `Path.is_dir` raises if it may not look.
        raise Fault(f"The workspace {folder} is not a folder", remedy)
    if within(real(Path.home()), [folder]):
        raise Fault(f"The workspace {folder} would open your home folder to senders", remedy)
    if within(real(state_dir), [folder]) or within(folder, [real(state_dir)]):
        raise Fault(
            f"The workspace {folder} and the state folder {state_dir} overlap",
            "Keep them apart with --state-dir or --workspace.",
        )


def env_denials(folder: Path, allowed: Sequence[Path]) -> tuple[list[str], list[Path]]:
    """Patterns and files that together hide the folder's `.env` files, but for those `allowed`."""
    files = [path for path in folder.glob(".env*") if is_env_file(path.name)]
    spared = [path.name for path in allowed if real(path.parent) == folder]
    spared += [path.name for path in files if real(path) in map(real, allowed)]
    patterns = [each for each in ENV_PATTERNS if not _matches(spared, [each])]
    # A pattern also passes over links. What one leads to outside the folder is hidden anyway.
    missed = [
        real(path)
        for path in files
        if path.name not in spared and (path.is_symlink() or not _matches([path.name], patterns))
    ]
    return patterns, [path for path in missed if _can_have_a_rule(path, folder) and path.is_file()]


def is_env_file(name: str) -> bool:
    return _matches([name], ENV_PATTERNS)


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def agents_md_source(folder: Path, records: Path) -> Path:
    """The folder's instructions: AGENTS.md, or the file that it was first seen to link to.

    The sandbox can protect a link's target but not the link, so we keep a link of our own.
    """
    path = folder / AGENTS_MD
    record = records / hashlib.sha256(bytes(folder)).hexdigest()[:16]
    if not record.is_symlink():
        if not path.is_symlink():
            return path
        records.mkdir(parents=True, exist_ok=True)
        record.symlink_to(real(path))
    source = record.readlink()
    if source != real(path):
        log.warning("workspace.agents_md_replaced", using=str(source), to_accept_delete=str(record))
    return source


def read_plain_file(path: Path) -> str:
    """The start of a file's text. Nothing, if it is missing, a pipe, or reached through a link."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and real(path) == path:
                text = os.read(descriptor, MAX_TEXT_BYTES).decode("utf-8-sig", errors="replace")
                return text.replace("\r\n", "\n").strip()
        finally:
            os.close(descriptor)
    return ""


def repository_top(folder: Path) -> Path:
    """The top of the working tree that tracks files in `folder`. If none does, `folder` itself."""
    for top in (folder, *folder.parents):
        if within(real(Path.home()), [top]):
            break  # A repository of dotfiles is no project's history.
        if os.access(top / ".git/HEAD", os.F_OK) or read_plain_file(top / ".git"):
            return top if top == folder or _tracks(top, folder) else folder
    return folder


def _tracks(top: Path, folder: Path) -> bool:
    # The monitor is the one program that a repository's settings could have this command run.
    git = ["git", "-c", "core.fsmonitor=false", "--literal-pathspecs"]
    with suppress(OSError, subprocess.SubprocessError):
        return bool(
            subprocess.check_output(
                [*git, "ls-files", "--", folder],
                cwd=top,
                env={"PATH": joined(search_path())},
                stderr=subprocess.DEVNULL,
                timeout=30,
            )
        )
    return False


def git_paths(folder: Path, top: Path) -> list[Path]:
    """What git must read outside `folder` to work in it: the history, and the rules from above."""
    above = [each for each in folder.parents if within(each, [top])]
    paths = [each / name for each in above for name in (".git", ".gitattributes", ".gitignore")]
    present = [path for path in paths if path.exists() and _can_have_a_rule(path, top)]
    return [*present, *_linked_history(top)]


def _linked_history(folder: Path) -> list[Path]:
    """Where git keeps the history of a linked worktree or a submodule, outside the folder."""
    pointer = read_plain_file(folder / ".git")
    if not pointer.startswith("gitdir: "):
        return []
    private = real(folder / pointer.removeprefix("gitdir: "))
    # Anyone could have written that pointer, so it counts only if the other end points back.
    if real(private / read_plain_file(private / "gitdir")) == folder / ".git":
        return [private.parent.parent] if private.parent.name == "worktrees" else []
    owners = _git_values(private / "config", "worktree")
    return [private] if any(real(private / owner) == folder for owner in owners) else []


def submodule_gits(folder: Path) -> Iterator[Path]:
    """The operator's own `git status` obeys the configuration that it finds in each of these."""
    for name in _git_values(folder / ".gitmodules", "path"):
        yield folder / ".gitmodules"
        with suppress(OSError, ValueError):
            # If it is not checked out, a placeholder for its `.git` would make git fail.
            checked_out = any((folder / name).iterdir())
            guarded = folder / name / ".git" if checked_out else folder / name
            if guarded.exists() and _can_have_a_rule(guarded, folder):
                yield guarded


def _can_have_a_rule(path: Path, folder: Path) -> bool:
    """For paths that a sender may have chosen, so that no choice keeps the peer from starting."""
    return within(path, [folder]) and real(path) == path and is_literal(path)


def _git_values(config: Path, key: str) -> list[str]:
    return re.findall(rf"^\s*{key}\s*=\s*(.+)$", read_plain_file(config), re.MULTILINE)
