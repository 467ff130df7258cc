"""What a sender's commands may read, write and see of the environment."""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.config.binary import Binary
from connector_codex.runtime.sandbox import imports
from connector_codex.runtime.sandbox.plan import Launcher, Mount, Plan
from connector_codex.runtime.sandbox.rules import Reach, Rules, access, rules_for
from connector_codex.runtime.sandbox.toolchains import (
    SYSTEM,
    find_toolchains,
    interpreter_of,
    virtual_environment,
)
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.system.paths import joined, real, search_path, within
from connector_codex.system.processes import Invocation

SYSTEM_CONFIG = Path("/etc")
HOME = Path("/home/sandbox")


@dataclass(frozen=True, kw_only=True)
class Quarters:
    """What one scope's sandbox has beside the host's folders."""

    home: Path
    temp: Path
    project: Mount
    """Its copy of the repository, or else the shared folder."""
    more: Sequence[Mount] = ()
    env: Mapping[str, str]


class Policy:
    """For one workspace. `top` is that of its repository, or else the folder itself."""

    def __init__(
        self,
        settings: CodexSettings,
        binary: Binary,
        launcher: Launcher,
        *,
        folder: Path,
        top: Path,
        trusted: Sequence[Path],
        skills: Sequence[Path] = (),
    ) -> None:
        """`trusted` is whatever else runs or loads outside the sandbox."""
        self.launcher = launcher
        self._settings = settings
        self._folder, self._top = folder, top
        self.is_shared = settings.workspace_mode is WorkspaceMode.SHARED
        self._passed_on = _passed_on(settings.env)
        self._tools = find_toolchains(
            search_path(),
            writable=[folder, *map(real, settings.allow_write)],
            network=settings.network or bool(settings.allow_hosts),
        )
        self.secrets = [
            *(settings.state_dir, settings.codex_home, Path.home() / ".cotal"),
            *(folder / ".cotal", top / ".cotal", *settings.secrets),
        ]
        self._protected = [
            *(binary.install, *binary.launchers, *self._tools.paths),
            *(*imports.own_install(), *settings.trusted, *trusted, *skills),
        ]
        self._readable = [*self._tools.paths, *settings.allow_read, *skills]
        if settings.network:
            self._readable.append(SYSTEM_CONFIG / "resolv.conf")  # Often a link into /run.
        self.rules = self._host_rules()
        self._check_flags()

    @property
    def reserved(self) -> list[Path]:
        """What has a rule in a writable folder. The rule does nothing while it does not exist."""
        rules = self.rules
        return [p for p in rules if rules[p] != "write" and access(rules, p.parent) == "write"]

    def cwd(self, project: Mount) -> Path:
        return self._seen_at(self._folder, project)

    def plan(self, quarters: Quarters) -> Plan:
        settings = self._settings
        home, temp = (
            Mount(quarters.home, HOME, "write"),
            Mount(quarters.temp, Path("/tmp"), "write"),
        )
        venv = self._virtual_environment(quarters.project)
        interpreter = self._interpreter(venv) if venv else []
        mounts = [
            *(home, temp, Mount(quarters.temp, Path("/var/tmp"), "write"), quarters.project),
            *(Mount(path, path, "read") for path in map(real, interpreter)),
            *self.host_mounts(),
            *quarters.more,
        ]
        if venv:
            venv = self._seen_at(venv, quarters.project)
        search = [venv / "bin", *search_path()] if venv else search_path()
        environment = {
            **self._tools.environment,
            **({"VIRTUAL_ENV": str(venv)} if venv else {}),
            "LANG": "C.UTF-8",
            "USER": "codex",
            "LOGNAME": "codex",
            # Else a plain `npm test` has the sender told to get npm's registry allowed.
            "npm_config_update_notifier": "false",
            **{name: os.environ[name] for name in ("TZ",) if name in os.environ},
            **quarters.env,
            **self._passed_on,
            "PATH": joined(dict.fromkeys(search)),
            "HOME": str(self.launcher.seen_at(home)),
            "TMPDIR": str(self.launcher.seen_at(temp)),
        }
        return Plan(
            mounts=mounts,
            links=_other_spellings([*self._readable, *interpreter], mounts),
            cwd=self.cwd(quarters.project),
            env=environment,
            network=settings.network,
            hosts=settings.allow_hosts,
        )

    def confine(
        self, mounts: Sequence[Mount], max_file: int | None, command: Invocation
    ) -> AbstractContextManager[Invocation]:
        """For a program of ours that must look at a sender's files: it gets those and the tools."""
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
        )
        return self.launcher.wrap(plan, command.argv)

    def masks(self) -> list[tuple[Path, int]]:
        """What has a mount, by inode: a path that is new, or replaced by renaming, has none."""
        found = []
        for mount in self.host_mounts():
            with suppress(OSError):
                found.append((mount.target, mount.target.lstat().st_ino))
        return found

    def _seen_at(self, path: Path, project: Mount) -> Path:
        return self.launcher.seen_at(project) / path.relative_to(project.target)

    def _virtual_environment(self, project: Mount) -> Path | None:
        """The nearest of the operator's, if the scope has it too."""
        above = (self._folder, *self._folder.parents)
        venv = virtual_environment(folder for folder in above if within(folder, [project.target]))
        is_there = venv and os.path.lexists(project.source / venv.relative_to(project.target))
        return venv if is_there else None

    def _interpreter(self, venv: Path) -> list[Path]:
        writable = [path for path, granted in self.rules.items() if granted == "write"]
        untrusted = [self._top, *writable, *map(real, self.secrets)]
        parts = interpreter_of(venv, untrusted=untrusted)
        # One that holds a secret would show it, since no rule hides what nothing had opened.
        return [part for part in parts if not any(within(p, [real(part)]) for p in untrusted)]

    def _host_rules(self) -> Rules:
        settings = self._settings
        allowed = (*settings.allow_read, *settings.allow_write)
        denied = [*self.secrets, *(p for p in _not_public(SYSTEM_CONFIG) if p not in allowed)]
        writable = [path for path in settings.allow_write if path.is_dir()]
        writable += [self._folder] * self.is_shared
        writable += imports.unused_folders(writable=writable, guarded=[*self._protected, *denied])
        # The original of a copy is out of reach, even in a folder that --allow-write names.
        copied = [] if self.is_shared else [self._top]
        return rules_for(
            Reach(
                readable=[*SYSTEM, *self._readable],
                writable=writable,
                protected=[*self._protected, *imports.search_path(), *copied],
                denied=denied,
            )
        )

    def host_mounts(self) -> Iterator[Mount]:
        inside = [
            path for path in map(real, self._settings.allow_write) if within(path, [self._top])
        ]
        for path, granted in self.rules.items():
            copied = not self.is_shared and within(path, [self._top]) and not within(path, inside)
            if path not in SYSTEM and not copied and os.access(path, os.F_OK):
                yield Mount(path, path, granted)

    def _check_flags(self) -> None:
        """Refuse an `--allow-read` or `--allow-write` that would not do what it says."""
        settings = self._settings
        for path in (*settings.allow_read, *settings.allow_write, *settings.include):
            if within(real(path), map(real, self.secrets)):
                raise SetupError(
                    f"{path} holds the peer's own secrets and cannot be opened to senders",
                    "Take it out of --allow-read, --allow-write and --include.",
                )
        for path in settings.allow_write:
            is_the_project = within(self._folder, [real(path)]) and within(real(path), [self._top])
            if is_the_project and not self.is_shared:
                raise SetupError(
                    f"--allow-write cannot open {path}, since each conversation has a copy of it",
                    "Use --workspace-mode shared, or name a folder inside it.",
                )
            if access(self.rules, real(path)) == "write":
                continue
            if within(real(path), map(real, [*self._protected, *imports.search_path()])):
                raise SetupError(
                    f"{path} is run or loaded outside the sandbox, so senders must not write to it",
                    "Take it out of --allow-write.",
                )
            raise SetupError(
                f"Outside a shared workspace, --allow-write takes only a folder, not {path}",
                "Create it, or name the folder that holds it.",
            )


def _other_spellings(paths: Sequence[Path], mounts: Sequence[Mount]) -> dict[Path, Path]:
    """Programs know a path as it was spelled. A second mount would show what is hidden."""
    covered = [*SYSTEM, *(mount.target for mount in mounts)]
    links: dict[Path, Path] = {}
    for path in sorted(path for path in paths if ".." not in path.parts):
        if real(path) != path and not within(path, [*covered, *links]):
            links[path] = real(path)
    return links


def _passed_on(names: Sequence[str]) -> dict[str, str]:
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
    """What we can read in a system folder and other users cannot, such as a service's secrets."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() or not os.access(entry, os.R_OK):
                continue
            if not entry.stat().st_mode & stat.S_IROTH:
                yield Path(entry)
            elif entry.is_dir():
                yield from _not_public(Path(entry))
