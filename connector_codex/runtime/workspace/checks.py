"""Whether the workspace, its remote and the settings fit together, at a start and in `doctor`."""

import os
import re
import tempfile
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace.remote import (
    DESTINATION,
    SOURCE,
    Connection,
    RemoteFailed,
    address_of,
)
from connector_codex.runtime.workspace.repository import PREFIX, Repository, short, top_of
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.system.paths import real, within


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
    """Refuse settings that do not fit the workspace, and a repository that git cannot read."""
    folder, mode = real(settings.workspace), settings.workspace_mode
    check_workspace(folder, settings.state_dir)
    git = Git.find(outside=folder)
    repository = Repository.find(git, top := top_of(folder, git))
    if repository:
        repository.check()
    elif mode is WorkspaceMode.ISOLATED:
        raise SetupError(
            f"--workspace-mode isolated copies what is committed, but {folder} has no .git",
            "Name a git repository with --workspace, or leave the mode out.",
        )
    if settings.base and mode is WorkspaceMode.SHARED:
        cause = "In a shared workspace every task builds on what you have checked out"
        raise SetupError(cause, "Leave out --base, or use --workspace-mode copy.")
    if settings.remote and mode is WorkspaceMode.SHARED:
        cause = "In a shared workspace the work goes into your folder, and not to a remote"
        raise SetupError(cause, "Leave out --remote, or use --workspace-mode copy.")
    if settings.allow_ci_changes and not settings.remote:
        raise SetupError("--allow-ci-changes is about what is pushed", "Add --remote NAME.")
    if settings.remote:
        remote_url(settings)
    elif settings.base and not (repository and repository.has(settings.base)):
        cause = f"--base {settings.base} is not a branch, tag or commit in {folder}"
        raise SetupError(cause, "Check its name with `git branch --all`.")
    for path in settings.include:
        if not within(real(path.parent) / path.name, [top]):
            raise SetupError(
                f"--include {path} is outside the project", "Use --allow-read for that."
            )
        if not os.path.lexists(path):
            raise SetupError(f"--include {path} does not exist", "Check the path.")


def remote_url(settings: CodexSettings) -> str:
    """The address that `--remote` fetches from, with no credential in it. It blocks."""
    assert settings.remote
    folder = real(settings.workspace)
    git = Git.find(outside=folder)
    if not (repository := Repository.find(git, top_of(folder, git))):
        cause = f"--remote needs a git repository, and {folder} is in none"
        raise SetupError(cause, "Name one with --workspace, or leave out --remote.")
    return address_of(settings.remote, repository)


async def try_remote(settings: CodexSettings) -> str:
    """See that `--remote` lets the peer fetch and push, changing nothing. Returns a description."""
    name, url, folder = settings.remote, remote_url(settings), real(settings.workspace)
    git = Git.find(outside=folder)
    repository = Repository.find(git, top_of(folder, git))
    assert name
    assert repository
    connection, step = await Connection.to(name, repository), "fetch"
    with tempfile.TemporaryDirectory() as temp:
        empty = Path(temp)
        await git("init", "--bare", f"--object-format={repository.object_format}", empty)
        try:
            base = settings.base or short(await connection.default_branch(empty) or "")
            wanted = [base.removeprefix(f"{name}/")] if base else ["main", "master"]
            found = (await connection(empty, "ls-remote", SOURCE, *wanted)).split()
            step = "push"
            await connection(empty, "push", "--dry-run", DESTINATION, f":{PREFIX}doctor")
        except RemoteFailed as failure:
            said = f" ({failure.detail})" if failure.detail else ""
            remedy = f"See that `git {step} {name}` works here without asking anything."
            raise SetupError(f"{failure.cause}{said}", remedy) from None
    if not (found or re.fullmatch("[0-9a-f]{7,64}", base)):
        cause = f"The remote {name} has no {base or 'default branch'}"
        raise SetupError(cause, "Push it, or name another branch with --base.")
    return (
        f"{name} ({url}) can be fetched and pushed to. Tasks start from {base or short(found[1])}"
    )
