"""Linux's launcher: namespaces and mounts, made by bubblewrap."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.config.binary import Binary
from connector_codex.runtime.sandbox import seccomp
from connector_codex.runtime.sandbox.limits import MAX_TASKS
from connector_codex.runtime.sandbox.plan import Access, Mount, Plan
from connector_codex.runtime.sandbox.toolchains import SYSTEM
from connector_codex.runtime.secret_files import stand_in_for
from connector_codex.system.paths import make_way, real, within
from connector_codex.system.processes import Invocation, utility

CODEX = Path("/run/codex")
"""Where a sandbox has Codex. Its own path may lie in the workspace, which the copy covers."""
SHARED_MEMORY = 2**30

_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent"),
    *("--cap-drop", "ALL"),
    *("--hostname", "localhost"),  # A name that does not resolve holds Codex up for 5 s.
)
_KERNEL = (
    *("--proc", "/proc", "--dev", "/dev", "--size", str(SHARED_MEMORY), "--tmpfs", "/dev/shm"),
    *("--ro-bind", "/proc/sys", "/proc/sys"),  # Root needs no capability to write most of it.
)

_REMEDY = "Install bubblewrap 0.8 or later and allow user namespaces; see docs/security.md."


class Bubblewrap:
    has_own_loopback = True
    remedy = _REMEDY

    def __init__(self, binary: Binary) -> None:
        self._install = binary.install
        self._codex = CODEX / binary.path.relative_to(binary.install)
        self.executor = [str(self._codex), "exec-server", "--listen", "stdio"]
        self._program = _find_bubblewrap(binary)
        # Tools behave differently for root: `tar`, for one, would try to give files away.
        self._uid, self._gid = (os.getuid(), os.getgid()) if os.getuid() else (1000, 1000)

    def mount(self, source: Path, wanted_at: Path, access: Access) -> Mount:
        return Mount(source, wanted_at, access)

    @contextmanager
    def wrap(self, plan: Plan, argv: Sequence[str | Path]) -> Iterator[Invocation]:
        descriptors: list[int] = []
        with ExitStack() as files:

            def data(content: bytes) -> str:
                descriptors.append(os.memfd_create("data"))
                files.callback(os.close, descriptors[-1])
                os.pwrite(descriptors[-1], content, 0)
                return str(descriptors[-1])

            user = f"codex:x:{self._uid}:{self._gid}:Codex:{plan.env.get('HOME', '/')}:/bin/bash\n"
            options: list[str | Path] = [*_ISOLATION, *_system_folders()]
            if plan.network:
                options.append("--share-net")
            options += ["--uid", str(self._uid), "--gid", str(self._gid), *_KERNEL]
            options += ["--ro-bind", self._install, CODEX, "--seccomp", data(seccomp.program())]
            options += _links(plan)
            sealed = [Path("/dev"), Path("/")]
            for mount in _in_order(plan):
                if mount.access != "deny":
                    kind = "--bind" if mount.access == "write" else "--ro-bind"
                    options += [kind, mount.source, mount.target]
                elif mount.source.is_dir():
                    options += ["--tmpfs", mount.target]
                    sealed.append(mount.target)
                else:
                    shown = data(stand_in_for(mount.source).encode())
                    options += ["--perms", "0444", "--ro-bind-data", shown, mount.target]
            options += ["--ro-bind-data", data(user.encode()), "/etc/passwd"]
            options += ["--ro-bind-data", data(f"codex:x:{self._gid}:\n".encode()), "/etc/group"]
            options += [word for folder in sealed for word in ("--remount-ro", folder)]
            command = [self._program, *options, "--chdir", plan.cwd, "--", *_prlimit(plan), *argv]
            if plan.namespace:
                command = [*plan.namespace.entry, *command]
            yield Invocation(command, plan.env, descriptors=descriptors, tethered=True)


def _find_bubblewrap(binary: Binary) -> str | Path:
    """Prefer the system's to Codex's. Where AppArmor limits namespaces, only it may be allowed."""
    with suppress(SetupError):
        program = Path(utility("bwrap").argv[0])
        if b"--disable-userns" in program.read_bytes():
            return program
    if (bundled := binary.install / "codex-resources/bwrap").is_file():
        return bundled
    raise SetupError(
        "Neither the system nor this Codex has a bubblewrap that is new enough", _REMEDY
    )


def _system_folders() -> Iterator[str | Path]:
    for folder in SYSTEM:
        if folder.is_symlink():
            yield from ("--symlink", folder.readlink(), folder)
        else:
            yield from ("--ro-bind-try", folder, folder)


def _prlimit(plan: Plan) -> list[str | Path]:
    """Set the limits inside, where the count of processes is the scope's and not the operator's."""
    limits = [f"--nproc={MAX_TASKS}", "--core=0"]
    if plan.max_file is not None:
        limits.append(f"--fsize={plan.max_file}")
    return [*utility("prlimit", *limits).argv]


def _in_order(plan: Plan) -> list[Mount]:
    """Sort the mounts outermost first, and see to it that no mount point is a link.

    Bubblewrap follows links as it makes a mount point, out into the host's files. In a scope's own
    folders we make the point ourselves, which is safe because nothing of the scope runs meanwhile
    to put a link back. In the host's folders we change nothing, and refuse instead.
    """
    ordered = sorted({m.target: m for m in plan.mounts}.values(), key=lambda mount: mount.target)
    above: list[Mount] = []
    for mount in ordered:
        while above and not within(mount.target, [above[-1].target]):
            above.pop()
        if above and above[-1].access != "deny":
            outer = above[-1]
            point = outer.source / mount.target.relative_to(outer.target)
            if outer.source != outer.target:
                view = plan.namespace.view_of if plan.namespace else Path
                make_way(view(outer.source), view(point), is_folder=mount.source.is_dir())
            elif real(point) != point:
                raise SetupError(f"{point} has become a link", "Put the real thing in its place.")
        above.append(mount)
    return ordered


def _links(plan: Plan) -> Iterator[str | Path]:
    """Give the options for the plan's links. Those in a scope's own folders we make ourselves."""
    for link, target in plan.links.items():
        above = [mount for mount in plan.mounts if within(link, [mount.target])]
        if not above:
            yield from ("--symlink", target, link)
            continue
        outer = max(above, key=lambda mount: mount.target)
        place = outer.source / link.relative_to(outer.target)
        make_way(outer.source, place.parent, is_folder=True)
        if place.is_symlink():
            place.unlink()
        with suppress(FileExistsError):
            place.symlink_to(target)
