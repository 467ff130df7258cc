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
"""The first that can merge without a working tree."""
TIMEOUT = 1800
"""Seconds, enough to copy a very large repository."""

NAME, EMAIL = "Codex", "codex@cotal.invalid"

_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.quotePath=false",
    "merge.directoryRenames=false",
    "safe.directory=*",  # The owner does not matter, since nothing of theirs is run.
)
_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "none",  # A partial clone would fetch what it lacks.
    "GIT_AUTHOR_EMAIL": EMAIL,
    "GIT_AUTHOR_NAME": NAME,
    "GIT_COMMITTER_EMAIL": EMAIL,
    "GIT_COMMITTER_NAME": NAME,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    "LC_ALL": "C",
}


class GitFailed(SetupError):
    def __init__(self, verb: str, complaint: str) -> None:
        super().__init__(f"git {verb} failed: {complaint}", "Try again, or tell the operator.")


@dataclass(frozen=True)
class Git:
    program: Path
    cwd: Path = Path("/")
    env: Mapping[str, str] = field(default_factory=dict)
    confine: Callable[[Invocation], AbstractContextManager[Invocation]] = nullcontext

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

    async def __call__(
        self,
        *arguments: str | Path,
        stdin: str | IO[bytes] = "",
        stdout: IO[bytes] | None = None,
        ok: Container[int] = (0,),
    ) -> str:
        done = await self._run(arguments, stdin, stdout)
        if done.code not in ok:
            raise GitFailed(str(arguments[0]), done.complaint or f"exit code {done.code}")
        return os.fsdecode(done.out).removesuffix("\n")

    async def holds(self, *arguments: str | Path) -> bool:
        return (await self._run(arguments, "", None)).code == 0

    async def fields(self, verb: str, *arguments: str | Path, stdin: str = "") -> list[str]:
        return (await self(verb, "-z", *arguments, stdin=stdin)).split("\0")[:-1]

    async def shell(self, script: str, stdin: str = "") -> None:
        """Run a script where git would run, and as confined."""
        command = replace(utility("sh", "-c", script), cwd=self.cwd, env={"PATH": os.defpath})
        with self.confine(command) as confined:
            await run(confined, stdin=stdin.encode())

    def command(self, *arguments: str | Path) -> Invocation:
        options = [word for setting in _SETTINGS for word in ("-c", setting)]
        env = {**_VARIABLES, "PATH": joined([self.program.parent]), **self.env}
        return Invocation([self.program, *options, *arguments], env, self.cwd)

    async def _run(
        self, arguments: tuple[str | Path, ...], stdin: str | IO[bytes], stdout: IO[bytes] | None
    ) -> Finished:
        try:
            with self.confine(self.command(*arguments)) as command, anyio.fail_after(TIMEOUT):
                source = os.fsencode(stdin) if isinstance(stdin, str) else stdin
                return await run(command, stdin=source, stdout=stdout or subprocess.PIPE)
        except OSError as error:
            raise GitFailed(str(arguments[0]), error.strerror or "it took too long") from error


def terminated(fields: Iterable[str], end: str = "\0") -> str:
    return "".join(f"{each}{end}" for each in fields)


@cache
def _version(program: str) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], capture_output=True, env={}).stdout
    return tuple(map(int, re.findall(rb"\d+", said)[:2]))
