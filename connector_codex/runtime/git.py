"""Running git, with none of a repository's hooks, monitors or remotes."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import IO, Self

import anyio

from connector_codex.errors import SetupError
from connector_codex.system.paths import joined, search_path, within
from connector_codex.system.processes import Finished, Invocation, run, utility

OLDEST = (2, 38)
"""The first version of git that can merge without a working tree."""
TIMEOUT = 1800
"""Seconds, enough to copy a very large repository."""

NAME, EMAIL = "Codex", "codex@cotal.invalid"

_CONFIG = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.quotePath": "false",
    "merge.directoryRenames": "false",
    "safe.directory": "*",  # The owner does not matter, since nothing of theirs is run.
}
_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "none",  # A partial clone would fetch what it lacks.
    "GIT_AUTHOR_EMAIL": EMAIL,
    "GIT_AUTHOR_NAME": NAME,
    "GIT_COMMITTER_EMAIL": EMAIL,
    "GIT_COMMITTER_NAME": NAME,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_DEFAULT_REF_FORMAT": "files",  # We write the refs of our own repositories as files.
    "GIT_LITERAL_PATHSPECS": "1",
    "LC_ALL": "C",
}


class GitFailed(SetupError):
    def __init__(self, verb: str, complaint: str) -> None:
        super().__init__(f"git {verb} failed: {complaint}", "Try again, or tell the operator.")


@dataclass(frozen=True)
class Git:
    """The git program, with the folder, variables and settings that each run of it gets."""

    program: Path
    cwd: Path = Path("/")
    env: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, str] = field(default_factory=dict)
    confine: Callable[[Invocation], AbstractContextManager[Invocation]] = nullcontext
    """Puts each run into a sandbox."""

    @classmethod
    def find(cls, *, outside: Path) -> Self:
        folders = joined(folder for folder in search_path() if not within(folder, [outside]))
        program = shutil.which("git", path=folders)
        if program is None or _version(program) < OLDEST:
            needed = ".".join(map(str, OLDEST))
            raise SetupError(
                f"The peer needs git {needed} or later", "Install it, and put it on PATH."
            )
        return cls(Path(program))

    def using(self, cwd: Path | None = None, **env: object) -> Self:
        more = {name: str(value) for name, value in env.items()}
        return replace(self, cwd=cwd or self.cwd, env={**self.env, **more})

    def configured(self, config: Mapping[str, str]) -> Self:
        return replace(self, config={**self.config, **config})

    async def __call__(
        self,
        *arguments: str | Path,
        stdin: str | IO[bytes] = "",
        stdout: IO[bytes] | None = None,
        ok: Container[int] = (0,),
    ) -> str:
        """Run a git command, and return what it printed."""
        verb = str(arguments[0])
        done = await self._run(verb, self.command(*arguments), stdin, stdout)
        return _output(verb, done, ok)

    async def succeeds(self, *arguments: str | Path) -> bool:
        return (await self._run(str(arguments[0]), self.command(*arguments), "", None)).code == 0

    async def fields(self, verb: str, *arguments: str | Path, stdin: str = "") -> list[str]:
        """Run a git command with `-z`, and return the fields that it printed."""
        return (await self(verb, "-z", *arguments, stdin=stdin)).split("\0")[:-1]

    async def script(
        self, verb: str, text: str, *arguments: str | Path, stdout: IO[bytes] | None = None
    ) -> str:
        """Run several commands in one shell, and so in one sandbox. `verb` names it in errors."""
        command = replace(self.command(), argv=utility("sh", "-ec", text, "sh", *arguments).argv)
        return _output(verb, await self._run(verb, command, "", stdout), (0,))

    def command(self, *arguments: str | Path) -> Invocation:
        config = {**_CONFIG, **self.config}
        env = {**_VARIABLES, "PATH": f"{self.program.parent}:{os.defpath}", **self.env}
        env["GIT_CONFIG_COUNT"] = str(len(config))
        for number, (key, value) in enumerate(config.items()):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return Invocation([self.program, *arguments], env, self.cwd)

    async def _run(
        self, verb: str, command: Invocation, stdin: str | IO[bytes], stdout: IO[bytes] | None
    ) -> Finished:
        try:
            with self.confine(command) as confined, anyio.fail_after(TIMEOUT):
                source = os.fsencode(stdin) if isinstance(stdin, str) else stdin
                return await run(confined, stdin=source, stdout=stdout or subprocess.PIPE)
        except OSError as error:
            raise GitFailed(verb, error.strerror or "it took too long") from error


def terminated(fields: Iterable[str], end: str = "\0") -> str:
    return "".join(f"{each}{end}" for each in fields)


def _output(verb: str, done: Finished, ok: Container[int]) -> str:
    if done.code not in ok:
        raise GitFailed(verb, done.complaint or f"exit code {done.code}")
    return os.fsdecode(done.out).removesuffix("\n")


@cache
def _version(program: str) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], capture_output=True, env={}).stdout
    return tuple(map(int, re.findall(rb"\d+", said)[:2]))
