"""What a sender's commands may read, write and see of the environment."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from connector_codex.app_server import Json
from connector_codex.runtime import imports, workspace
from connector_codex.runtime.config.binary import Binary
from connector_codex.runtime.faults import Fault
from connector_codex.runtime.paths import real, search_path, within
from connector_codex.runtime.placeholders import reserved
from connector_codex.runtime.rules import Reach, Rules, access, rules_for
from connector_codex.runtime.toolchains import find_toolchains
from connector_codex.settings import CodexSettings, WorkspaceMode

SYSTEM_CONFIG = Path("/etc")


@dataclass(frozen=True)
class Confinement:
    """The sandbox around one folder."""

    folder: Path
    top: Path
    """Of the repository that the folder is a part of, or else the folder itself."""
    rules: Rules
    denied_patterns: Sequence[str]
    network: bool
    agents_md: Path | None

    @property
    def writable(self) -> bool:
        """Whether a command can change any of the folder."""
        inside = [path for path in self.rules if within(path, [self.folder])]
        return any(access(self.rules, path) == "write" for path in (self.folder, *inside))

    @cached_property
    def git_files(self) -> dict[str, str]:
        """The user's git settings, so that git reports no trace of the sandbox as a change."""
        held = [path for path in reserved(self.rules) if within(path, [self.folder])]
        return {
            "ignore": "".join(f"/{path.relative_to(self.top)}\n" for path in held),
            # Git takes the files that it cannot see, outside the folder, for deleted.
            "config": f"[diff]\nrelative = {self.top != self.folder}\n",
        }

    def for_committing(self) -> "Confinement":
        """For our own git and nothing of the model's: it must read every file, and write `.git`."""
        rules = {path: self.rules[path] for path in self.rules if not within(path, [self.folder])}
        rules[self.folder] = rules[self.folder / ".git"] = "write"
        return replace(self, rules=rules, denied_patterns=(), network=False)

    def profile(self, scratch: Path) -> Json:
        """As Codex's configuration has it. The scratch folder is all that differs among scopes."""
        filesystem = {
            ":minimal": "read",
            **{str(path): granted for path, granted in self.rules.items()},
            **dict.fromkeys(self.denied_patterns, "deny"),
            str(scratch): "write",
        }
        return {"filesystem": filesystem, "network": {"enabled": self.network}}


class Sandbox:
    def __init__(
        self,
        settings: CodexSettings,
        binary: Binary,
        *,
        secrets: Sequence[Path],
        trusted: Sequence[Path],
    ) -> None:
        """`trusted` is whatever else runs or loads outside the sandbox."""
        self._settings = settings
        self._workspace = real(settings.workspace)
        self._allowed = (*settings.allow_read, *settings.allow_write)
        tools = find_toolchains(
            search_path(),
            writable=[self._workspace, *map(real, settings.allow_write)],
            network=settings.network,
        )
        self._environment = tools.environment | _passed_on(settings.env)
        self._readable = [binary.install, *tools.paths, *settings.allow_read]
        if settings.network:
            self._readable.append(real(SYSTEM_CONFIG / "resolv.conf"))  # Often a link into /run.
        self._protected = [
            *(binary.install, *binary.launchers, *tools.paths),
            *(*imports.own_install(), *settings.trusted, *trusted),
        ]
        self._denied = [
            *(settings.state_dir, settings.codex_home, Path.home() / ".cotal"),
            *(*settings.secrets, *secrets),
            *(path for path in _not_public(SYSTEM_CONFIG) if path not in self._allowed),
        ]

    def environment(self, scratch: Path) -> dict[str, str]:
        """A command's variables, besides PATH, the user's name and the locale."""
        return self._environment | {
            "HOME": str(scratch),
            "TMPDIR": str(scratch),
            "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",  # The workspace is a mount of its own.
        }

    def around(self, folder: Path, *, project: Path, trusted: Sequence[Path]) -> Confinement:
        """`folder` is `project` itself or a checkout of it. That may be a former workspace."""
        settings = self._settings
        top = workspace.repository_top(folder) if folder == project else folder
        histories = workspace.git_paths(folder, top)
        patterns: list[str] = []
        denied = [*self._denied]
        for each in {self._workspace, folder}:
            names, files = workspace.env_denials(each, self._allowed)
            patterns += [f"{each}/{name}" for name in names]
            denied += [each / ".cotal", *files]
        protected = [*self._protected, *trusted, *histories]
        protected += self._kept_intact({self._workspace, project}, top)
        folders = [path for path in settings.allow_write if path.is_dir()]
        if settings.workspace_mode is WorkspaceMode.SHARED or folder != project:
            folders.append(folder)
        folders += imports.unused_folders(writable=folders, guarded=[*protected, *denied])
        rules = rules_for(
            Reach(
                readable=[folder, *histories, *self._readable],
                writable=folders,
                protected=[*protected, *imports.search_path()],
                denied=denied,
            )
        )
        return Confinement(folder, top, rules, patterns, settings.network, self._agents_md(project))

    def check_flags(self, confinement: Confinement) -> None:
        """Refuse an `--allow-read` or `--allow-write` that would not do what it says."""
        for path in self._allowed:
            if access(confinement.rules, real(path)) == "deny":
                raise Fault(
                    f"{path} holds the peer's own secrets and cannot be opened to senders",
                    "Take it out of --allow-read and --allow-write.",
                )
        for path in self._settings.allow_write:
            if access(confinement.rules, real(path)) == "write":
                continue
            if within(real(path), map(real, [*self._protected, *imports.search_path()])):
                raise Fault(
                    f"{path} is run or loaded outside the sandbox, so senders must not write to it",
                    "Take it out of --allow-write.",
                )
            raise Fault(
                f"Outside a writable workspace, --allow-write takes only a folder, not {path}",
                "Create it, or name the folder that holds it.",
            )

    def _agents_md(self, folder: Path) -> Path | None:
        source = workspace.agents_md_source(folder, self._settings.state_dir / "links")
        secrets = [path for path in map(real, self._denied) if within(path, [folder])]
        hidden = within(source, [folder / ".cotal", *secrets]) or workspace.is_env_file(source.name)
        return source if within(source, [folder]) and not hidden else None

    def _kept_intact(self, projects: set[Path], top: Path) -> Iterator[Path]:
        """A project's own files that stay read-only, unless `--allow-write` names them."""
        paths = [real(path) for path in self._settings.allow_read]
        paths = [path for path in paths if workspace.is_env_file(path.name)]
        paths += filter(None, map(self._agents_md, projects))
        for repository in {top, *projects}:
            paths += workspace.submodule_gits(repository)
        lifted = [real(path) for path in self._settings.allow_write]
        return (path for path in paths if path not in lifted)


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
