"""Reading a scope's files from inside a sandbox, so that no path or link leads out of it.

The sandbox has the plan of the scope's own, but no network and nothing to write to. It is a second
one, so the servers that the scope has left running go on.
"""

import os
from dataclasses import replace
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox.plan import Launcher, Mount, Plan
from connector_codex.system.paths import within
from connector_codex.system.processes import run, utility

TIMEOUT = 20
"""Seconds to wait for one file. A running command could swap it for a pipe as it is opened."""
MAX_PATH = 4096

_FOLDER, _MISSING, _SPECIAL, _CLOSED = 64, 65, 66, 67
_READ = f"""
[ ! -d "$1" ] || exit {_FOLDER}
[ -e "$1" ] || exit {_MISSING}
[ -f "$1" ] || exit {_SPECIAL}
[ -r "$1" ] || exit {_CLOSED}
exec "$2" -c "$3" "$1"
"""
_NO_SUCH_FILE = "there is no such file"
_REASONS = {
    _MISSING: _NO_SUCH_FILE,
    _SPECIAL: "it is not a plain file",
    _CLOSED: "its permissions forbid reading it",
}


class NotRead(SetupError):
    """A file could not be read. The message is a clause that says why, for senders."""


class IsAFolder(NotRead):
    """The path names a folder."""


async def read_file(launcher: Launcher, plan: Plan, path: str, *, limit: int) -> bytes:
    """Return up to `limit` bytes of the file that the scope's commands find at this path."""
    if "\0" in path or len(os.fsencode(path)) > MAX_PATH:
        raise NotRead(_NO_SUCH_FILE)
    home = plan.env["HOME"]
    place = Path(home, path[2:]) if path.startswith("~/") else plan.cwd / path
    reader = replace(
        plan,
        mounts=[_read_only(each) for each in _mounts_for(plan, Path(os.path.normpath(place)))],
        cwd=Path("/"),
        env={"HOME": home, "LC_ALL": "C"},
        network=False,
        hosts=(),
    )
    argv = utility("sh", "-c", _READ, "sh", place, utility("head").argv[0], str(limit)).argv
    with launcher.wrap(reader, argv) as command, anyio.move_on_after(TIMEOUT):
        done = await run(command)
        if done.code == _FOLDER:
            raise IsAFolder("it is a folder")
        if done.code:
            raise NotRead(_REASONS.get(done.code, "it could not be read"))
        return done.out
    raise NotRead("reading it took too long")


def _read_only(mount: Mount) -> Mount:
    return replace(mount, access="read") if mount.access == "write" else mount


def _mounts_for(plan: Plan, place: Path) -> list[Mount]:
    """Return the plan's mounts, such that none has its mount point in a folder of the scope's.

    A mount point is made outside the sandbox, and a command that is still running could meanwhile
    put a link on the way to it. So where one of the scope's folders holds another mount, as its
    /tmp does if the project is under /tmp, only the one of the two that has `place` is kept.
    """
    above = [each.target for each in plan.mounts if within(place, [each.target])]
    nearest = max(above, key=lambda target: len(target.parts), default=None)
    mounts = [*plan.mounts]
    for own in (each for each in plan.mounts if each.source != each.target):
        inside = [each for each in mounts if own.target in each.target.parents]
        if inside:
            left_out = inside if own.target == nearest else [own]
            mounts = [each for each in mounts if each not in left_out]
    return mounts
