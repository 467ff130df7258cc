"""What a sender's commands may read, write and see of the environment.

A command starts from nothing. It gets the system's folders and the toolchains on PATH to read, its
scope's own HOME, /tmp and copy to write, and whatever the operator's flags add. A secret that lies
in a readable folder is covered with an empty mount. Nothing protected may lie in a writable folder,
so a flag that would put it there is refused at the start.

The scope's HOME is mounted at the path of the operator's, so what we open there is where tools look
for it. A folder that tools also write to, such as a cache, is a *view*: an overlay with the
operator's folder below, and the same folder of the scope's HOME above. So what a scope writes there
counts against its disk and goes with its HOME, and what it had there before still shows.
"""

import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import structlog

from connector_codex.errors import SetupError
from connector_codex.runtime import secret_files
from connector_codex.runtime.faults import writing
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.sandbox.caches import CACHES, PNPM, Cache, Caches
from connector_codex.runtime.sandbox.overlay import MountNamespace, Overlay, why_no_overlays
from connector_codex.runtime.sandbox.path_rules import Rules, access, is_named, rules_for
from connector_codex.runtime.sandbox.plan import Launcher, Mount, Plan
from connector_codex.runtime.sandbox.tool_settings import settings_files
from connector_codex.runtime.sandbox.toolchains import (
    SYSTEM,
    environment_elsewhere,
    find_toolchains,
    interpreter_of,
    virtual_environment,
)
from connector_codex.runtime.secret_files import SYSTEM_CONFIG
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.system.paths import (
    joined,
    links_on_the_way,
    make_way,
    outermost,
    overlaps,
    real,
    search_path,
    within,
)
from connector_codex.system.processes import Invocation

log = structlog.get_logger()

OTHER_HOME = Path("/home/sandbox")
"""A second path to a scope's HOME. What scopes installed under earlier releases names it."""

_INSTALLED_INTO = (".cache", ".cargo/bin", ".gradle", ".local", ".m2", ".virtualenvs", "bin", "go")
"""Where, in HOME, a command would install things beside the operator's."""
_VIEWS = ".views"
"""The folder in a scope's HOME for what it writes to views that lie outside HOME."""
_FOR_GIT = (SYSTEM_CONFIG / "alternatives", SYSTEM_CONFIG / "ld.so.cache")
_VARIABLES = {
    "LANG": "C.UTF-8",
    "USER": "codex",
    "LOGNAME": "codex",
    # Else a plain `npm test` has the sender told to get npm's registry allowed.
    "npm_config_update_notifier": "false",
    "pnpm_config_update_notifier": "false",
    "RUSTUP_AUTO_INSTALL": "0",  # Else rustup fails as it writes to its toolchains.
    "UV_LINK_MODE": "copy",  # A hard link cannot lead from HOME into the copy.
}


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
        temp: Path,
        skills: Sequence[Path] = (),
    ) -> None:
        """`top` is the root of the repository that holds `folder`, or else `folder` itself.

        `temp` is a folder for temporary files, on the file system of the scopes' own.
        """
        self.launcher = launcher
        self._temp = temp
        self._settings = settings
        self._folder, self._top = folder, top
        self._above = [each for each in (folder, *folder.parents) if within(each, [top])]
        self._passed_on = _passed_on(settings.env)
        self._writable = [*map(real, settings.allow_write)]
        self._environment = environment_elsewhere(
            self._above, trusts_files=settings.workspace_mode is not WorkspaceMode.SHARED
        )
        self._search = search_path()
        if self._environment:
            self._search.insert(0, self._environment / "bin")
        self._tools = find_toolchains(self._search, writable=[folder, *self._writable])
        self.protected = protected.adding(
            secret=(folder / ".cotal", top / ".cotal"),
            trusted=skills,
            installed=(*self._tools.paths, *settings_files()),
        )
        self._readable = [*self._tools.paths, *settings.allow_read, *skills]
        self._readable += secret_files.public_config()
        if settings.network:
            self._readable.append(SYSTEM_CONFIG / "resolv.conf")  # Often a link into /run.
        self.caches = Caches(settings, self._above)
        allowed = (*settings.allow_read, *settings.allow_write)
        self._private = [path for path in _not_public(SYSTEM_CONFIG) if path not in allowed]
        self._check_flags(self._private)
        self._private += self._secrets_in([*self._tools.paths, *(cache.root for cache in CACHES)])
        self._private += (p for p in secret_files.in_system_folders() if not is_named(p, settings))
        self._rules: dict[tuple[Cache, ...], Rules] = {}
        self._can_mount_overlays: bool | None = None
        self._trying = anyio.Lock(fast_acquire=True)

    @property
    def rules(self) -> Rules:
        """The rules as they are now. They change with the open caches, and as secrets are found."""
        if (opened := tuple(self.caches.opened)) not in self._rules:
            self._rules[opened] = self._write_rules()
        return self._rules[opened]

    async def can_mount_overlays(self) -> bool:
        """Whether overlays work in the state folder. It is tried once."""
        async with self._trying:
            if self._can_mount_overlays is None:
                why: str | None = "the sandbox has no mounts"
                if self.launcher.mount(self._temp, OTHER_HOME, "read").target == OTHER_HOME:
                    with writing(self._temp):
                        self._temp.mkdir(parents=True, exist_ok=True)
                        why = await why_no_overlays(self._temp)
                log.info("overlays.tried", works=why is None, why_not=why)
                self._can_mount_overlays = why is None
            return self._can_mount_overlays

    async def try_overlays(self) -> None:
        """Find out whether scopes can have writable views of the operator's folders."""
        if self.caches.has_overlays is None and self._views():
            self.caches.has_overlays = await self.can_mount_overlays()

    @property
    def tools(self) -> Sequence[Path]:
        """The operator's toolchains that commands may read, apart from the system's."""
        return self._tools.paths

    def scope_mounts(
        self, *, home: Path, temp: Path, copy: Path, read_only: bool = False
    ) -> ScopeMounts:
        """Ask the launcher where commands will find a scope's folders. They need not exist yet."""
        project = self.launcher.mount(copy, self._top, "read" if read_only else "write")
        return ScopeMounts(
            home=self.launcher.mount(home, self._home(), "write"),
            temp=self.launcher.mount(temp, Path("/tmp"), "write"),
            project=project,
            cwd=project.target / self._folder.relative_to(self._top),
        )

    def plan(self, own: ScopeMounts, namespace: MountNamespace | None = None) -> Plan:
        """Write the plan of a scope's sandbox. Its copy must exist, and nothing of it may run."""
        settings = self._settings
        files = namespace.view_of(own.project.source) if namespace else own.project.source
        venv = self._virtual_environment(files)
        interpreter = self._interpreter(venv) if venv else []
        views = self._views() if self.caches.has_overlays else []
        overlays = [self._overlay(folder, own.home) for folder in views]
        mounts = [
            own.project,
            *(Mount(path, path, "read") for path in map(real, interpreter)),
            *self.host_mounts(),
            *(Mount(each.upper, each.lower, "write") for each in overlays),
            *self._empty_caches(own.home.source),
        ]
        spelled = [Path.home(), *self._readable, *self.caches.paths, *interpreter]
        links = _other_spellings(spelled, mounts)
        scratch = [own.home, own.temp]
        scratch.append(self.launcher.mount(own.temp.source, Path("/var/tmp"), "write"))
        if any(within(each.upper, [own.home.source / _VIEWS]) for each in overlays):
            # HOME would show those views a second time, without the mounts that hide secrets.
            scratch.append(Mount(own.home.source / _VIEWS, own.home.target / _VIEWS, "deny"))
        if not overlaps(OTHER_HOME, [mount.target for mount in (own.home, *mounts)]):
            if overlays:
                links[OTHER_HOME] = own.home.target
            else:
                scratch.append(self.launcher.mount(own.home.source, OTHER_HOME, "write"))
        if venv:
            venv = own.project.target / venv.relative_to(self._top)
        return Plan(
            mounts=[*scratch, *mounts],
            links=links,
            cwd=own.cwd,
            env=self._variables(own, venv),
            network=settings.network,
            hosts=settings.allow_hosts,
            namespace=namespace,
            overlays=overlays,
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
        tools = [p for p in (*self._tools.paths, *_FOR_GIT) if not within(real(p), [self._top])]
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
        # The operator goes on installing into an environment that is in use.
        in_use = {entry.parent for entry in self._search}.intersection(self._tools.paths)
        if new := self._secrets_in(in_use).difference(self._private):
            self._private += new
            self._rules.clear()
        found = []
        for mount in self.host_mounts():
            with suppress(OSError):
                found.append((mount.target, mount.target.lstat().st_ino))
        return found

    def _secrets_in(self, installations: Iterable[Path]) -> set[Path]:
        found = {path for each in installations for path in secret_files.in_installation(each)}
        return found - {*self._settings.allow_read, *self._settings.allow_write, *self._tools.paths}

    def _write_rules(self) -> Rules:
        # A cache can lie among the system's folders, as /usr/local/cargo does.
        closed = (p for cache in CACHES if cache not in self.caches.opened for p in cache.paths)
        return rules_for(
            readable=[*SYSTEM, *self._readable, *self.caches.paths],
            writable=self._writable,
            denied=[
                *self.protected.secret,
                *self._private,
                *(path for path in closed if not is_named(path, self._settings)),
            ],
        )

    def _home(self) -> Path:
        """Where commands find their HOME: at the operator's, unless that place is taken."""
        home = real(Path.home())
        is_taken = access(self.rules, home) or home in map(Path, ("/", "/tmp", "/var/tmp"))
        if home.is_dir() and not is_taken:
            return home
        return Path("/run/home") if access(self.rules, OTHER_HOME) else OTHER_HOME

    def _views(self) -> list[Path]:
        """The operator's folders of which each scope gets a writable view, if overlays work."""
        shared = [real(Path.home() / name) for name in _INSTALLED_INTO]
        folders = [path for path in map(real, self._tools.paths) if within(path, shared)]
        if self.caches.are_shared:
            folders += (real(path) for cache in self.caches.used for path in cache.paths)
        kept = [self._top, *self._writable, *map(real, self.protected.secret)]
        return outermost(
            folder for folder in folders if folder.is_dir() and not overlaps(folder, kept)
        )

    def _overlay(self, folder: Path, home: Mount) -> Overlay:
        if within(folder, [home.target]):
            upper = home.source / folder.relative_to(home.target)
        else:
            upper = home.source / _VIEWS / folder.relative_to("/")
        make_way(home.source, upper, is_folder=True)
        return Overlay(folder, upper, self._temp / f"work-{secrets.token_hex(8)}")

    def _empty_caches(self, home: Path) -> Iterator[Mount]:
        """Give the scope a folder of its own where a cache is hidden, so that the tool can work."""
        for path in (real(path) for cache in self.caches.used for path in cache.paths):
            if self.rules.get(path) == "deny":
                make_way(home, own := home / _VIEWS / path.relative_to("/"), is_folder=True)
                yield self.launcher.mount(own, path, "write")

    def _variables(self, own: ScopeMounts, venv: Path | None) -> dict[str, str]:
        variables = _VARIABLES | self._tools.environment
        for cache in self.caches.opened:
            variables |= cache.environment
        if PNPM in self.caches.used and within(PNPM.root, [own.home.target]):
            # Else pnpm picks a store on the copy's mount, and rejects what the operator installed.
            variables |= PNPM.environment
        if python := venv or self._environment:
            is_condas = not venv and (python / "conda-meta").is_dir()
            variables["CONDA_PREFIX" if is_condas else "VIRTUAL_ENV"] = str(python)
        if venv and not self._settings.network:
            # Else `uv run` builds the project again, since its copy's files look new.
            variables["UV_NO_SYNC"] = "1"
        if not self._settings.network:
            # For the same reason, `pnpm run` would install again.
            variables["pnpm_config_verify_deps_before_run"] = "false"
        return {
            **variables,
            **{name: os.environ[name] for name in ("TZ",) if name in os.environ},
            **self._passed_on,
            "PATH": joined(dict.fromkeys([venv / "bin", *self._search] if venv else self._search)),
            "HOME": str(own.home.target),
            "TMPDIR": str(own.temp.target),
        }

    def _virtual_environment(self, files: Path) -> Path | None:
        """Find the operator's nearest virtual environment, if the scope's copy has it too."""
        venv = virtual_environment(self._above)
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
