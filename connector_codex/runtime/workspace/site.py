"""One workspace of the operator's, with all that its scopes share."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from connector_codex.errors import SetupError
from connector_codex.runtime.config.binary import Binary
from connector_codex.runtime.config.hooks import Hooks
from connector_codex.runtime.config.profile import Profile
from connector_codex.runtime.config.skills import operators_skills
from connector_codex.runtime.git import Git
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.sandbox.plan import Launcher
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.workspace.instructions import USUAL, Instructions
from connector_codex.runtime.workspace.project import Project
from connector_codex.runtime.workspace.repository import top_of
from connector_codex.runtime.workspace.store import Store
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.system.paths import real, within


@dataclass(frozen=True)
class Site:
    project: Project
    policy: Policy
    instructions: Instructions

    @classmethod
    def at(
        cls,
        folder: Path,
        settings: CodexSettings,
        binary: Binary,
        launcher: Launcher,
        profile: Profile,
        protected: Protected,
        hooks: Hooks | None = None,
    ) -> Self:
        state, mode = real(settings.state_dir), settings.workspace_mode
        git = Git.find(outside=folder)
        top = top_of(folder, git)
        programs = hooks.programs(folder) if hooks else []
        skills = operators_skills(settings.skills)
        protected = protected.adding(
            trusted=programs, installed=(binary.install, *binary.launchers)
        )
        policy = Policy(settings, launcher, protected, folder=folder, top=top, skills=[*skills])
        name = hashlib.sha256(bytes(folder)).hexdigest()[:16]
        project = Project(
            folder,
            top,
            git,
            Store.at(state / "stores" / name, git, state / "drafts"),
            secrets=policy.protected.secret,
            includes=[
                *settings.include,
                *(p for p in (*settings.allow_read, *skills) if real(p) != top),
            ],
            uncommitted=mode is not WorkspaceMode.ISOLATED,
        )
        file_names = (*USUAL, *profile.instruction_files)
        instructions = Instructions(
            project, file_names, profile.instruction_bytes, [*skills.values()]
        )
        return cls(project, policy, instructions)


def check_workspace(folder: Path, state_dir: Path) -> None:
    remedy = "Name the project's folder with --workspace."
    if not os.path.isdir(folder):  # noqa: PTH112 - `Path.is_dir` raises if it may not look.
        raise SetupError(f"The workspace {folder} is not a folder", remedy)
    if within(real(Path.home()), [folder]):
        raise SetupError(f"The workspace {folder} would open your home folder to senders", remedy)
    if within(real(state_dir), [folder]) or within(folder, [real(state_dir)]):
        raise SetupError(
            f"The workspace {folder} and the state folder {state_dir} overlap",
            "Keep them apart with --state-dir or --workspace.",
        )


def check_folders(settings: CodexSettings) -> None:
    folder = real(settings.workspace)
    check_workspace(folder, settings.state_dir)
    top = top_of(folder, Git.find(outside=folder))
    if settings.workspace_mode is WorkspaceMode.ISOLATED and not (top / ".git").exists():
        raise SetupError(
            f"--workspace-mode isolated copies what is committed, but {folder} has no .git",
            "Name a git repository with --workspace, or leave the mode out.",
        )
    for path in settings.include:
        if not within(real(path.parent) / path.name, [top]):
            raise SetupError(
                f"--include {path} is outside the project", "Use --allow-read for that."
            )
        if not os.path.lexists(path):
            raise SetupError(f"--include {path} does not exist", "Check the path.")
