"""Overlay mounts: a private, writable view of a folder that many scopes share.

An ordinary user can mount an overlay in a user namespace of their own. We make one, mount each
overlay over its own upper folder, and hold the namespace open by its descriptors, with no process.
A sandbox that starts inside it finds the merged view at the upper folder's usual path. Several may
do so at once, which is how our git writes to a copy while the scope's servers go on running.

Writing to the upper folder from outside while it is mounted would leave the view stale.
"""

import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import anyio

from connector_codex.errors import SetupError
from connector_codex.system import disk
from connector_codex.system.processes import Invocation, run, spawn, utility

_MOUNT = r"""
while [ $# -gt 0 ]; do
    layers=lowerdir=/proc/self/fd/3,upperdir=/proc/self/fd/4,workdir=/proc/self/fd/5
    mount -t overlay overlay -o $layers,userxattr,volatile "$2" 3<"$1" 4<"$2" 5<"$3"
    shift 3
done
echo mounted
read -r _
"""
"""Descriptors stand for the paths, which could hold a comma and would show in /proc/mounts.
Without `volatile`, unmounting would wait for all that anyone has written to the disk."""
_REMOUNT = "for each; do mount --no-canonicalize -o remount overlay /proc/self/fd/$each; done"


@dataclass(frozen=True)
class Overlay:
    lower: Path
    """The shared folder, which is never written."""
    upper: Path
    """What a scope has added or changed."""
    work: Path
    """The kernel's scratch folder, on the same file system as `upper`. It is emptied each time."""


@dataclass(frozen=True)
class MountNamespace:
    """A view of the host's files with some overlays mounted. It lasts until it is closed."""

    _user: int
    _mounts: int
    _root: int

    @classmethod
    async def create(cls, overlays: Sequence[Overlay], inside: Self | None = None) -> Self:
        """Mount the overlays, along with those of `inside`. Raises `SetupError` if it cannot."""
        await disk.remove(*(each.work for each in overlays))
        for each in overlays:
            each.work.mkdir(parents=True)
        paths = [path for each in overlays for path in (each.lower, each.upper, each.work)]
        new_user = [] if inside else ["--user", "--map-root-user"]
        argv = utility("unshare", *new_user, "--mount", "--propagation=slave").argv
        argv = [*(inside.entry if inside else ()), *argv, "/bin/sh", "-ec", _MOUNT, "sh", *paths]
        async with spawn(Invocation(argv, {"PATH": os.defpath, "LC_ALL": "C"})) as process:
            assert process.stdout
            assert process.stderr
            with suppress(anyio.EndOfStream):
                await process.stdout.receive()
                places = (f"/proc/{process.pid}/{name}" for name in ("ns/user", "ns/mnt", "root"))
                return cls(*(os.open(place, os.O_RDONLY) for place in places))
            complaint = b"".join([chunk async for chunk in process.stderr]).decode(errors="replace")
        raise SetupError(f"Cannot mount an overlay: {complaint}", "Run `cotal-codex doctor`.")

    @property
    def entry(self) -> Sequence[str | Path]:
        """The start of a command line that runs a program in the namespace."""
        ours = f"/proc/{os.getpid()}/fd"
        namespaces = (f"--user={ours}/{self._user}", f"--mount={ours}/{self._mounts}")
        return utility("nsenter", *namespaces, "--preserve-credentials", "--").argv

    def view_of(self, path: Path) -> Path:
        """Where this process can read a path as the namespace shows it."""
        return Path(f"/proc/{os.getpid()}/fd/{self._root}{path}")

    async def refresh(self, roots: Sequence[int]) -> None:
        """Have overlays show their folders as they are now. `roots` has a descriptor of each.

        An overlay remembers what it has looked up, even that a file is missing, until a remount.
        """
        argv = [*self.entry, "/bin/sh", "-c", _REMOUNT, "sh", *map(str, roots)]
        await run(Invocation(argv, {"PATH": os.defpath}, descriptors=roots))

    def close(self) -> None:
        """Let go. The overlays are unmounted once the last sandbox inside has ended."""
        for descriptor in (self._user, self._mounts, self._root):
            os.close(descriptor)


@asynccontextmanager
async def mounted(
    overlays: Sequence[Overlay], inside: MountNamespace | None
) -> AsyncIterator[MountNamespace | None]:
    """Add overlays to a namespace for the block, and then delete their work folders."""
    if not overlays:
        yield inside
        return
    try:
        with closing(await MountNamespace.create(overlays, inside)) as namespace:
            yield namespace
    finally:
        with anyio.CancelScope(shield=True):
            await disk.remove(*(each.work for each in overlays))


async def why_no_overlays(folder: Path) -> str | None:
    """Try an overlay in this folder. Returns what is wrong, or None if it works.

    A mount alone proves nothing: on a file system without extended attributes it succeeds, and
    then a folder of the lower layer cannot be removed.
    """
    root = Path(tempfile.mkdtemp(dir=folder))
    overlay = Overlay(root / "lower", root / "upper", root / "work")
    try:
        (overlay.lower / "folder/file").mkdir(parents=True)
        overlay.upper.mkdir()
        namespace = await MountNamespace.create([overlay])
        try:
            script = 'cd "$0" && [ -e folder/file ] && rm -r folder && mkdir folder && ls folder'
            argv = [*namespace.entry, "/bin/sh", "-c", script, overlay.upper]
            done = await run(Invocation(argv, {"PATH": os.defpath}))
        finally:
            namespace.close()
    except (SetupError, OSError) as error:
        return error.cause if isinstance(error, SetupError) else str(error)
    finally:
        await disk.remove(root)
    return (done.complaint or "A removed folder came back") if done.code or done.out else None
