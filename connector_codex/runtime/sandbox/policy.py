"""What a sender's commands may read, write and see of the environment."""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from connector_codex.runtime.config.binary import Binary
from connector_codex.runtime.faults import Fault
from connector_codex.runtime.paths import joined, real, search_path, within
from connector_codex.runtime.processes import Command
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
    ) -> None:
        """`trusted` is whatever else runs or loads outside the sandbox."""
        self.launcher = launcher
        self._settings = settings
        self._folder, self._top = folder, top
        self._is_shared = settings.workspace_mode is WorkspaceMode.SHARED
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
            *(*imports.own_install(), *settings.trusted, *trusted),
        ]
        self._readable = [*self._tools.paths, *settings.allow_read]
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
        return self.launcher.seen_at(project) / self._folder.relative_to(project.target)

    def plan(self, quarters: Quarters) -> Plan:
        settings = self._settings
        home, temp = (
            Mount(quarters.home, HOME, "write"),
            Mount(quarters.temp, Path("/tmp"), "write"),
        )
        cwd, search = self.cwd(quarters.project), search_path()
        interpreter: list[Path] = []
        if venv := virtual_environment(self._folder):
            search.insert(0, cwd / venv.name / "bin")
            interpreter = interpreter_of(venv)
        mounts = [
            *(home, temp, Mount(quarters.temp, Path("/var/tmp"), "write"), quarters.project),
            *(Mount(path, path, "read") for path in interpreter if self._is_absent(real(path))),
            *self.host_mounts(),
            *quarters.more,
        ]
        environment = {
            **self._tools.environment,
            **({"VIRTUAL_ENV": str(cwd / venv.name)} if venv else {}),
            "LANG": "C.UTF-8",
            "USER": "codex",
            "LOGNAME": "codex",
            **{name: os.environ[name] for name in ("TZ",) if name in os.environ},
            **quarters.env,
            **self._passed_on,
            "PATH": joined(dict.fromkeys(search)),
            "HOME": str(self.launcher.seen_at(home)),
            "TMPDIR": str(self.launcher.seen_at(temp)),
        }
        return Plan(
            mounts=mounts,
            links=_other_spellings(self._readable, mounts),
            cwd=cwd,
            env=environment,
            network=settings.network,
            hosts=settings.allow_hosts,
        )

    def confine(
        self, mounts: Sequence[Mount], max_file: int | None, command: Command
    ) -> AbstractContextManager[Command]:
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
        """What is hidden, by inode: a file that is replaced by renaming loses its mask."""
        found = []
        for path in self._hidden:
            with suppress(OSError):
                found.append((path, path.lstat().st_ino))
        return found

    @cached_property
    def _hidden(self) -> list[Path]:
        return [path for path, granted in self.rules.items() if granted == "deny"]

    def _host_rules(self) -> Rules:
        settings = self._settings
        allowed = (*settings.allow_read, *settings.allow_write)
        denied = [*self.secrets, *(p for p in _not_public(SYSTEM_CONFIG) if p not in allowed)]
        writable = [path for path in settings.allow_write if path.is_dir()]
        writable += [self._folder] * self._is_shared
        writable += imports.unused_folders(writable=writable, guarded=[*self._protected, *denied])
        return rules_for(
            Reach(
                readable=[*SYSTEM, *self._readable],
                writable=writable,
                protected=[*self._protected, *imports.search_path()],
                denied=denied,
            )
        )

    def host_mounts(self) -> Iterator[Mount]:
        opened = [path for path in map(real, self._settings.allow_write) if path != self._top]
        inside = [path for path in opened if within(path, [self._top])]
        for path, granted in self.rules.items():
            copied = not self._is_shared and within(path, [self._top]) and not within(path, inside)
            if path not in SYSTEM and not copied and os.access(path, os.F_OK):
                yield Mount(path, path, granted)

    def _is_absent(self, path: Path) -> bool:
        return access(self.rules, path) is None and not within(path, [self._top])

    def _check_flags(self) -> None:
        """Refuse an `--allow-read` or `--allow-write` that would not do what it says."""
        settings = self._settings
        for path in (*settings.allow_read, *settings.allow_write, *settings.include):
            if within(real(path), map(real, self.secrets)):
                raise Fault(
                    f"{path} holds the peer's own secrets and cannot be opened to senders",
                    "Take it out of --allow-read, --allow-write and --include.",
                )
        for path in settings.allow_write:
            if access(self.rules, real(path)) == "write":
                continue
            if within(real(path), map(real, [*self._protected, *imports.search_path()])):
                raise Fault(
                    f"{path} is run or loaded outside the sandbox, so senders must not write to it",
                    "Take it out of --allow-write.",
                )
            raise Fault(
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
            raise Fault(
                f"--env takes only a variable's name, as in --env {shown}", "Export it first."
            )
        if name in ("HOME", "PATH", "TMPDIR"):
            raise Fault(f"The peer sets {name} for commands itself", "Take it out of --env.")
        if name not in os.environ:
            raise Fault(f"--env names {name}, which is not set", "Export it, or leave it out.")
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
