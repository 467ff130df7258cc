"""What a sender's commands may read, write and see of the environment.

A command starts from nothing. It gets the system's folders and the toolchains on PATH to read, its
scope's own HOME, /tmp and copy to write, and whatever the operator's flags add. A secret that lies
in a readable folder is covered with an empty mount. Nothing protected may lie in a writable folder,
so a flag that would put it there is refused at the start.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.sandbox.overlay import MountNamespace
from connector_codex.runtime.sandbox.path_rules import rules_for
from connector_codex.runtime.sandbox.plan import Launcher, Mount, Plan
from connector_codex.runtime.sandbox.toolchains import (
    SYSTEM,
    find_toolchains,
    interpreter_of,
    virtual_environment,
)
from connector_codex.settings import CodexSettings
from connector_codex.system.paths import joined, links_on_the_way, real, search_path, within
from connector_codex.system.processes import Invocation

SYSTEM_CONFIG = Path("/etc")
HOME = Path("/home/sandbox")


@dataclass(frozen=True, kw_only=True)
class ScopeMounts:
    """One scope's own folders, each with the place where its commands find it."""

    home: Mount
    temp: Mount
    project: Mount
    """The scope's copy of the repository."""
    cwd: Path
    """Where commands find the workspace, which may be a subfolder of the project."""


class Policy:
    """The sandbox's rules for one workspace, which are the same for all its scopes."""

    def __init__(
        self,
        settings: CodexSettings,
        launcher: Launcher,
        protected: Protected,
        *,
        folder: Path,
        top: Path,
        skills: Sequence[Path] = (),
    ) -> None:
        """`top` is the root of the repository that holds `folder`, or else `folder` itself."""
        self.launcher = launcher
        self._settings = settings
        self._folder, self._top = folder, top
        self._passed_on = _passed_on(settings.env)
        self._writable = [*map(real, settings.allow_write)]
        self._tools = find_toolchains(
            search_path(),
            writable=[folder, *self._writable],
            network=settings.network or bool(settings.allow_hosts),
        )
        self.protected = protected.adding(
            secret=(folder / ".cotal", top / ".cotal"), trusted=skills, installed=self._tools.paths
        )
        self._readable = [*self._tools.paths, *settings.allow_read, *skills]
        if settings.network:
            self._readable.append(SYSTEM_CONFIG / "resolv.conf")  # Often a link into /run.
        allowed = (*settings.allow_read, *settings.allow_write)
        private = [path for path in _not_public(SYSTEM_CONFIG) if path not in allowed]
        self._check_flags(private)
        self.rules = rules_for(
            readable=[*SYSTEM, *self._readable],
            writable=self._writable,
            denied=[*self.protected.secret, *private],
        )

    def scope_mounts(
        self, *, home: Path, temp: Path, copy: Path, read_only: bool = False
    ) -> ScopeMounts:
        """Ask the launcher where commands will find a scope's folders. They need not exist yet."""
        project = self.launcher.mount(copy, self._top, "read" if read_only else "write")
        return ScopeMounts(
            home=self.launcher.mount(home, HOME, "write"),
            temp=self.launcher.mount(temp, Path("/tmp"), "write"),
            project=project,
            cwd=project.target / self._folder.relative_to(self._top),
        )

    def plan(self, own: ScopeMounts, namespace: MountNamespace | None = None) -> Plan:
        """Write the plan of a scope's sandbox. Its copy must exist."""
        settings = self._settings
        files = namespace.view_of(own.project.source) if namespace else own.project.source
        venv = self._virtual_environment(files)
        interpreter = self._interpreter(venv) if venv else []
        var_tmp = self.launcher.mount(own.temp.source, Path("/var/tmp"), "write")
        mounts = [
            *(own.home, own.temp, var_tmp, own.project),
            *(Mount(path, path, "read") for path in map(real, interpreter)),
            *self.host_mounts(),
        ]
        if venv:
            venv = own.project.target / venv.relative_to(self._top)
        search = [venv / "bin", *search_path()] if venv else search_path()
        environment = {
            **self._tools.environment,
            "LANG": "C.UTF-8",
            "USER": "codex",
            "LOGNAME": "codex",
            # Else a plain `npm test` has the sender told to get npm's registry allowed.
            "npm_config_update_notifier": "false",
            **{name: os.environ[name] for name in ("TZ",) if name in os.environ},
            **self._passed_on,
            "PATH": joined(dict.fromkeys(search)),
            "HOME": str(own.home.target),
            "TMPDIR": str(own.temp.target),
        }
        if venv and "VIRTUAL_ENV" not in self._passed_on:
            environment["VIRTUAL_ENV"] = str(venv)
        return Plan(
            mounts=mounts,
            links=_other_spellings([*self._readable, *interpreter], mounts),
            cwd=own.cwd,
            env=environment,
            network=settings.network,
            hosts=settings.allow_hosts,
            namespace=namespace,
        )

    def confine(
        self,
        mounts: Sequence[Mount],
        max_file: int | None,
        command: Invocation,
        namespace: MountNamespace | None = None,
    ) -> AbstractContextManager[Invocation]:
        """Wrap a program of ours that must look at a sender's files.

        It gets those and the tools.
        """
        tools = [path for path in self._tools.paths if not within(real(path), [self._top])]
        visible = [Mount(real(path), real(path), "read") for path in tools if path.exists()]
        around = [*SYSTEM, *(mount.target for mount in visible)]
        visible += [
            m for m in self.host_mounts() if m.access == "deny" and within(m.target, around)
        ]
        plan = Plan(
            mounts=[*visible, *mounts],
            links=_other_spellings(tools, visible),
            cwd=command.cwd,
            env=command.env,
            max_file=max_file,
            namespace=namespace,
        )
        return self.launcher.wrap(plan, command.argv)

    def masks(self) -> list[tuple[Path, int]]:
        """List the host's mounted paths with their inodes.

        A path that is new, or was replaced by a rename, has no mount in a running sandbox. So a
        sandbox must be started again when this list changes.
        """
        found = []
        for mount in self.host_mounts():
            with suppress(OSError):
                found.append((mount.target, mount.target.lstat().st_ino))
        return found

    def _virtual_environment(self, files: Path) -> Path | None:
        """Find the operator's nearest virtual environment, if the scope's copy has it too."""
        above = (self._folder, *self._folder.parents)
        venv = virtual_environment(folder for folder in above if within(folder, [self._top]))
        is_there = venv and os.path.lexists(files / venv.relative_to(self._top))
        return venv if is_there else None

    def _interpreter(self, venv: Path) -> list[Path]:
        untrusted = [self._top, *self._writable, *map(real, self.protected.secret)]
        parts = interpreter_of(venv, untrusted=untrusted)
        # A part that holds a secret would show it: the rules hide only what they had opened.
        return [part for part in parts if not any(within(p, [real(part)]) for p in untrusted)]

    def host_mounts(self) -> Iterator[Mount]:
        """The rules as mounts. In the project, the copy covers all but the writable folders."""
        for path, granted in self.rules.items():
            is_covered = within(path, [self._top]) and granted != "write"
            if path not in SYSTEM and not is_covered and os.access(path, os.F_OK):
                yield Mount(path, path, granted)

    def _check_flags(self, private: Sequence[Path]) -> None:
        """Refuse a flag that would open a protected path, or that would not do what it says."""
        settings = self._settings
        for path in (*settings.allow_read, *settings.allow_write, *settings.include):
            if within(real(path), map(real, self.protected.secret)):
                raise SetupError(
                    f"{path} holds the peer's own secrets and cannot be opened to senders",
                    "Take it out of --allow-read, --allow-write and --include.",
                )
        if not settings.allow_write:
            return
        kept = [*self.protected.paths, *private]
        for folder in settings.allow_write:
            self._check_writable(folder, kept)
        for path in (*self._readable, *settings.allow_write, self._top, *kept):
            for link in links_on_the_way(path):
                if within(link.parent, self._writable):
                    raise SetupError(
                        f"The peer relies on {path}, but a sender could replace the link {link}",
                        "Use the real path instead, or put the real thing in the link's place.",
                    )

    def _check_writable(self, folder: Path, kept: Sequence[Path]) -> None:
        if within(self._folder, [real(folder)]):
            raise SetupError(
                f"--allow-write cannot open {folder}, since it holds the workspace, of which "
                "each conversation has a copy",
                "Use --workspace-mode shared, or name a folder inside or beside the workspace.",
            )
        for path in kept:
            if within(real(path), [real(folder)]):
                raise SetupError(
                    f"--allow-write {folder} would open {path}, which is secret, or is run or "
                    "loaded outside the sandbox, so senders must not write to it",
                    "Name a folder that does not hold it.",
                )
        if not folder.is_dir():
            raise SetupError(
                f"--allow-write takes only a folder, not {folder}",
                "Create it, or name the folder that holds it.",
            )


def _other_spellings(paths: Sequence[Path], mounts: Sequence[Mount]) -> dict[Path, Path]:
    """Give a link for each path that is mounted under its real name, but known by another.

    A second mount would do too, but would show what is hidden beneath the first.
    """
    covered = [*SYSTEM, *(mount.target for mount in mounts)]
    links: dict[Path, Path] = {}
    for path in sorted(path for path in paths if ".." not in path.parts):
        if real(path) != path and not within(path, [*covered, *links]):
            links[path] = real(path)
    return links


def _passed_on(names: Sequence[str]) -> dict[str, str]:
    """Read the variables that `--env` names."""
    for name in names:
        if not re.fullmatch(r"\w+", name, re.ASCII):
            shown = name.partition("=")[0]
            raise SetupError(
                f"--env takes only a variable's name, as in --env {shown}", "Export it first."
            )
        if name in ("HOME", "PATH", "TMPDIR"):
            raise SetupError(f"The peer sets {name} for commands itself", "Take it out of --env.")
        if name not in os.environ:
            raise SetupError(f"--env names {name}, which is not set", "Export it, or leave it out.")
    return {name: os.environ[name] for name in names}


def _not_public(folder: Path) -> Iterator[Path]:
    """Find what we can read in a system folder and others cannot, such as a service's secrets."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() or not os.access(entry, os.R_OK):
                continue
            if not entry.stat().st_mode & stat.S_IROTH:
                yield Path(entry)
            elif entry.is_dir():
                yield from _not_public(Path(entry))
