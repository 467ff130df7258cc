"""A scope's changes: showing them, its own checkout, and bringing its commits home.

Outside the sandbox git runs only in the operator's repository, and in a checkout that no command
has touched yet. The two sides exchange a bundle, which is data and carries no configuration.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import anyio

from connector_codex.app_server import Finished
from connector_codex.runtime.faults import Fault, writing
from connector_codex.runtime.paths import joined, search_path
from connector_codex.runtime.workspace import ENV_PATTERNS

Sandboxed = Callable[[list[str]], Awaitable[Finished]]

NO_CHANGES = "No uncommitted changes."
NOTHING_TO_COMMIT = "Nothing to commit."

MAX_DIFF_BYTES = 60_000
MAX_MESSAGE_CHARS = 10_000
GIT_TIMEOUT = 600
"""Seconds, enough to clone a very large repository."""

_NO_HISTORY = 3
_NO_USER_CONFIG = "export GIT_CONFIG_GLOBAL=/dev/null GIT_OPTIONAL_LOCKS=0"

_DIFF = f"""{_NO_USER_CONFIG}
git rev-parse --git-dir >/dev/null 2>&1 || exit {_NO_HISTORY}
base=$(git rev-parse -q --verify HEAD || git hash-object -t tree /dev/null)
{{
  git diff --no-ext-diff --no-color --relative --ignore-submodules=dirty "$base" -- "$@"
  git ls-files -z --others --exclude-standard -- "$@" |
    xargs -0 -n 1 git diff --no-ext-diff --no-color --no-index -- /dev/null 2>/dev/null
}} | head -c {MAX_DIFF_BYTES}
"""

# Plumbing only: `git add` and `git commit` look into nested repositories, and so obey their config.
_COMMIT = f"""{_NO_USER_CONFIG}
set -e
find .git -name '*.lock' -type f -delete  # Only we write there, so these are a cut commit's.
export GIT_AUTHOR_NAME=Codex GIT_AUTHOR_EMAIL=codex@cotal.invalid
export GIT_COMMITTER_NAME=Codex GIT_COMMITTER_EMAIL=codex@cotal.invalid
git diff-files -z --name-only --diff-filter=D --ignore-submodules=dirty |
  git update-index -z --force-remove --stdin
git ls-files -z --cached --others --exclude-standard | git update-index -z --add --remove --stdin
tree=$(git write-tree)
if [ "$tree" != "$(git rev-parse 'HEAD^{{tree}}')" ]; then
  git update-ref HEAD "$(git commit-tree -p HEAD -m "$1" "$tree")"
fi
if [ "$(git rev-parse HEAD)" != "$(git rev-parse refs/delivered)" ]; then
  git bundle create --quiet "$2" refs/delivered..HEAD
  git rev-parse --short HEAD
  git diff-tree --shortstat refs/delivered HEAD
fi
"""


async def show_changes(run: Sandboxed) -> str:
    """What differs from the last commit, new files included, as the scope itself could see it."""
    hidden = [f":(exclude,glob){name}" for name in (*ENV_PATTERNS, ".cotal", ".cotal/**")]
    done = await run(["sh", "-c", _DIFF, "sh", *hidden])
    if done.exit_code == _NO_HISTORY:
        raise Fault("The workspace is not in a git repository", "There is no diff to show.")
    if done.exit_code or (done.stderr and not done.stdout):
        raise Fault(f"git could not compare the files: {done.stderr[-500:]}", "Try again.")
    if not done.stdout:
        return NO_CHANGES
    fence = "```"
    while fence in done.stdout:
        fence += "`"
    cut = len(done.stdout.encode()) >= MAX_DIFF_BYTES
    note = f"\n\nThat is the first {MAX_DIFF_BYTES // 1000} kB; there is more." if cut else ""
    return f"{fence}diff\n{done.stdout.rstrip()}\n{fence}{note}"


@dataclass(frozen=True)
class Checkout:
    """A scope's own clone. It is never deleted, since it may hold work that is nowhere else."""

    root: Path

    @property
    def folder(self) -> Path:
        return self.root / "work"

    @property
    def repository(self) -> Path:
        """Kept beside the clone and not in it, where a command might change it."""
        return (self.root / "repository").readlink()

    @property
    def branch(self) -> str:
        return f"codex/{self.root.name}"

    def set_aside(self) -> None:
        with writing(self.root):
            self.root.rename(f"{self.root}~{time.time_ns()}")

    async def create(self, repository: Path) -> None:
        """Start from the scope's branch if the repository has it, else from its HEAD."""
        resumed = await _git(repository, "branch", "--list", self.branch)
        with writing(self.root):
            self.root.parent.mkdir(exist_ok=True)
            draft = Checkout(Path(tempfile.mkdtemp(prefix="~", dir=self.root.parent)))
            try:
                await draft._clone(repository, self.branch if resumed else None)
                draft.root.rename(self.root)
            finally:
                shutil.rmtree(draft.root, ignore_errors=True)

    async def commit(self, run: Sandboxed, message: str, outbox: Path) -> str:
        """`run` may write to the clone's `.git` and to `outbox`, which no scope can reach."""
        bundle = outbox / "commits.bundle"
        message = message.replace("\0", "").strip()[:MAX_MESSAGE_CHARS] or "Work by Codex"
        done = await run(["sh", "-c", _COMMIT, "sh", message, str(bundle)])
        if done.exit_code:
            raise Fault(
                f"git could not commit: {done.stderr[-500:]}", "The files are as they were."
            )
        if not done.stdout:
            return NOTHING_TO_COMMIT
        try:
            await _git(self.repository, "bundle", "verify", str(bundle))
        except Fault:  # What it builds on is gone, as after a squash merge and `git gc`.
            await run(["git", "bundle", "create", "--quiet", str(bundle), "HEAD"])
        await self._deliver(bundle)
        await run(["git", "update-ref", "refs/delivered", "HEAD"])
        commit, _, summary = done.stdout.strip().partition("\n")
        left_out = "".join(f"\n{line}" for line in done.stderr.splitlines()[:10])
        return f"Committed {commit} to the branch {self.branch}: {summary.strip()}.{left_out}"

    async def _clone(self, repository: Path, branch: str | None) -> None:
        # Not a local clone, which would share every object: other scopes' branches among them.
        options = ["--quiet", "--no-local", "--single-branch", "--no-tags", "--template="]
        options += ["--branch", branch] if branch else []
        await _git(self.root, "clone", *options, "--", str(repository), str(self.folder))
        await _git(self.folder, "update-ref", "refs/delivered", "HEAD")
        (self.root / "repository").symlink_to(repository)

    async def _deliver(self, bundle: Path) -> None:
        only_the_branch = ("--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        refspec = f"HEAD:refs/heads/{self.branch}"
        try:
            await _git(
                self.repository, "fetch", "--no-auto-gc", *only_the_branch, str(bundle), refspec
            )
        except Fault as error:
            raise Fault(
                f"The work is committed, but {self.branch} cannot take it: {error.cause}",
                "Ask the operator to rename that branch, then send /commit again.",
            ) from error


async def _git(folder: Path, *arguments: str) -> str:
    environment = {"PATH": joined(search_path()), "LC_ALL": "C"}
    command = ["git", "-c", f"core.hooksPath={os.devnull}", *arguments]
    remedy = "The workspace must be a git repository with a commit, and git must be installed."
    try:
        with anyio.fail_after(GIT_TIMEOUT):
            done = await anyio.run_process(command, cwd=folder, env=environment, check=False)
    except OSError as error:
        raise Fault(
            f"git {arguments[0]} did not run: {error.strerror or 'timeout'}", remedy
        ) from error
    if done.returncode:
        reason = done.stderr.decode(errors="replace")[-500:]
        raise Fault(f"git {arguments[0]} failed: {reason}", remedy)
    return done.stdout.decode(errors="replace")
