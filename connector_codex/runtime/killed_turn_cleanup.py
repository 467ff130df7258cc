"""Putting right what release 0.2.0 left in the operator's folders if it was killed in a turn.

That release let commands write in the operator's own folder, and afterwards moved aside any
guarded name that they had made, such as a `.git` or a missing PATH entry. Meanwhile it kept a note
in the state folder's `guards/`. The note maps each guarded path to what it was before: null for
nothing, a link's target, or "" for anything else. A note that is still there marks work undone.
"""

import hashlib
import json
import os
import secrets
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import structlog

from connector_codex.system.paths import links_on_the_way, read_plain_file, real
from connector_codex.system.processes import utility

log = structlog.get_logger()

_NOTES = "guards"


def move_planted_files_aside(state: Path) -> None:
    """Call this before looking for any program: a sender may have filled a missing PATH entry."""
    for note in (state / _NOTES).glob("*"):
        try:
            noted = json.loads(read_plain_file(note, 2**26))
        except ValueError:  # It is a draft, so no command had run yet.
            continue
        before = {Path(path): was for path, was in noted.items()}
        _restore(before)
        for folder in (path.parent for path in before if path.name == ".git"):
            if hashlib.sha256(bytes(folder)).hexdigest()[:16] == note.name:  # The shared folder.
                for path in _repositories_in(folder) - before.keys():
                    _move_aside(path)


def forget_notes(state: Path) -> None:
    """Only the peer that holds the state folder may: a running 0.2.0 still needs its notes."""
    shutil.rmtree(state / _NOTES, ignore_errors=True)


def _restore(before: dict[Path, str | None]) -> None:
    # A link in the place of a folder above would make a guarded path lead anywhere.
    steps = {next(links_on_the_way(path), path) for path in before}
    for step in sorted(steps):
        if _identity(step) not in (None, before.get(step)):
            _move_aside(step)
    for path, target in before.items():
        if target and real(path.parent) == path.parent:
            with suppress(OSError):
                path.symlink_to(target)


def _identity(path: Path) -> str | None:
    with suppress(OSError):
        return str(path.readlink())
    return "" if os.path.lexists(path) else None


def _repositories_in(folder: Path) -> set[Path]:
    """Every `.git` and `.cotal`, even in a folder that a sender closed in order to hide one."""
    named = ("(", "-name", ".git", "-o", "-name", ".cotal", ")", "-print0", "-prune")
    closed = ("-type", "d", "-user", str(os.getuid()), "!", "-perm", "-500")
    find = utility("find", folder, *named, "-o", *closed, "-exec", "chmod", "u+rx", "{}", ";")
    found = subprocess.run(find.argv, env=find.env, capture_output=True).stdout
    return {Path(os.fsdecode(each)) for each in found.split(b"\0")[:-1]}


def _move_aside(path: Path) -> None:
    """No sender's process is left to swap a folder for a link, so plain paths are safe here."""
    if real(path.parent) != path.parent:
        return
    # Cut short, since a sender can use up all the length that a name may have.
    aside = f"{path.name[:50]}.set-aside-{secrets.token_hex(3)}"
    try:
        if not os.access(path.parent, os.W_OK | os.X_OK):
            path.parent.chmod(path.parent.stat().st_mode | 0o700)
        path.rename(path.with_name(aside))
    except OSError as error:
        log.error("workspace.not_moved_aside", path=ascii(str(path)), cause=error.strerror)
    else:
        log.warning("workspace.moved_aside", path=ascii(str(path)), to=aside)
