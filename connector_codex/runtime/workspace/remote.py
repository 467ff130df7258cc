"""Talking to the operator's remote with their git settings and credentials, and never a prompt.

Git runs on a repository of ours. What it needs of the operator's configuration is read afresh for
each connection and passed in its environment, so no token is written to the disk. Git's own
messages can hold one, so senders get only our words for what went wrong.
"""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import anyio
from anyio.abc import ByteReceiveStream

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace.repository import Repository
from connector_codex.system.paths import joined, search_path
from connector_codex.system.processes import Invocation, run, spawn
from connector_codex.text import one_line

SILENCE = 20.0
"""Seconds for which a remote may show no progress."""
LONGEST = 600
"""Seconds for one run of git, however well it goes."""

SOURCE, DESTINATION = "source", "destination"
"""What git is to call the remote's address for fetching, and the one for pushing."""
NO_ROOM = "has more than the peer's disk has room for"

_MAX_OUTPUT = 16_000
"""Bytes that are kept of the end of each stream."""
_HOW_TO_CONNECT = re.compile(
    r"(credential|http|ssh|protocol)\..+|lfs\.(?!storage).+|core\.(sshcommand|gitproxy)|.+\.fsck.*"
)
_OF_A_REMOTE = ("proxy", "proxyauthmethod", "uploadpack", "receivepack", "vcs", "lfsurl")
_PASSED_ON = re.compile(r"GIT_(SSH|SSL|PROXY|HTTP|CONFIG|EXEC_PATH|ALLOW_PROTOCOL).*|(?!GIT_).*")
"""Git's other variables choose a repository, ask for a password, or trace one to stderr."""
_UNATTENDED = {
    "GIT_ASKPASS": "",
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS": "false",
    "SSH_ASKPASS_REQUIRE": "never",
    "GIT_LFS_FORCE_PROGRESS": "1",
    "LC_ALL": "C",
}
_OUR_CONFIG = (
    ("core.hooksPath", os.devnull),
    ("core.fsync", "committed"),
    ("maintenance.auto", "false"),
)
_CAUSES = {
    r"Host key verification failed|certificate": "could not prove who it is",
    r"could not read (Username|Password)|Authentication failed|Permission denied \(|error: 401": (
        "asks for a login that the operator's git does not have"
    ),
    r"error: 403|[Pp]ermission.* denied|Access denied": "does not give the operator access",
    r"not found|not appear to be a git repository": "has no such repository",
    r"No space left": NO_ROOM,
}
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s']*")
_KEY = re.compile(r"(?i:(?<=bearer )|(?<=basic ))\S{8,}|(?![0-9a-f]{7,12}\b)\b[\w+=]{20,}")
_ADDRESS = re.compile(r"https?://[\w.~:/?#@!$&+,;=%\[\]-]{1,500}(?<![.,;:])(?!\w)", re.ASCII)
_OF_A_PULL_REQUEST = re.compile(r"/(pulls?|compare|merge_requests|pull-requests)\b")
_PROGRESS = re.compile(r"(?<![^\r\n])[^\r\n]*\d% \(\d+/\d+\)[^\r\n]*")
_HIDDEN = "[hidden]"


class RemoteFailed(SetupError):
    def __init__(self, remote: str, what: str, detail: str = "") -> None:
        super().__init__(f"The remote {remote} {what}", "Try again, or tell the operator.")
        self.detail = detail
        """Git's own words, without credentials. They are for the operator alone."""


@dataclass(frozen=True)
class Reply:
    """What one run of git has printed."""

    code: int
    out: str
    err: str = field(repr=False)


@dataclass(frozen=True, repr=False)
class Connection:
    """The operator's settings for one remote, as they were just read."""

    name: str
    repository: Repository
    url: str
    push_url: str
    config: Sequence[tuple[str, str]]

    @classmethod
    async def to(cls, name: str, repository: Repository) -> Self:
        async def ask(*arguments: str) -> str:
            done = await run(_as_the_operator(repository, *arguments))
            if done.code:
                raise RemoteFailed(name, "is no longer set up in the operator's repository")
            return os.fsdecode(done.out).removesuffix("\n")

        url = await ask("remote", "get-url", "--", name)
        push_url = await ask("remote", "get-url", "--push", "--", name)
        config = [(f"remote.{SOURCE}.url", url), (f"remote.{DESTINATION}.url", push_url)]
        for setting in (await ask("config", "--list", "-z")).split("\0"):
            key, has_value, value = setting.partition("\n")
            value = value if has_value else "true"
            if _HOW_TO_CONNECT.fullmatch(key):
                config.append((key, value))
            elif (own := key.removeprefix(f"remote.{name}.")) in _OF_A_REMOTE:
                config += ((f"remote.{each}.{own}", value) for each in (SOURCE, DESTINATION))
        return cls(name, repository, url, push_url, config)

    async def __call__(self, git_dir: Path, *arguments: str) -> str:
        """Run git on a repository of ours, and return what it printed. Raises `RemoteFailed`."""
        reply = await self.run(git_dir, *arguments)
        if reply.code:
            raise self.failure(reply)
        return reply.out

    async def run(self, git_dir: Path, *arguments: str, slowness: int = 1) -> Reply:
        """Raises `RemoteFailed` only if git is silent for `slowness` times `SILENCE`."""
        config = [*self.config, *_OUR_CONFIG]
        env = {name: value for name, value in _environment().items() if "GIT_CONFIG" not in name}
        env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        env |= {"GIT_DIR": str(git_dir), "GIT_CONFIG_COUNT": str(len(config))}
        for number, (key, value) in enumerate(config):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        git = self.repository.git  # A relative address or helper starts from the operator's folder.
        command = Invocation([git.program, *arguments], env, git.cwd, tethered=True)
        out, err = bytearray(), bytearray()
        with anyio.move_on_after(LONGEST), anyio.move_on_after(SILENCE * slowness) as silence:
            async with spawn(command, stdin=subprocess.DEVNULL) as process:

                async def read(stream: ByteReceiveStream | None, into: bytearray) -> None:
                    assert stream
                    async for chunk in stream:
                        into[:] = (into + chunk)[-_MAX_OUTPUT:]
                        silence.deadline = anyio.current_time() + SILENCE * slowness

                async with anyio.create_task_group() as readers:
                    readers.start_soon(read, process.stdout, out)
                    readers.start_soon(read, process.stderr, err)
                return Reply(
                    await process.wait(), os.fsdecode(bytes(out)), err.decode("utf-8", "replace")
                )
        raise RemoteFailed(self.name, "did not answer in time")

    async def default_branch(self, git_dir: Path) -> str | None:
        """The ref that the remote's HEAD names. Git lists it only if that branch exists."""
        listing = await self(git_dir, "ls-remote", "--symref", SOURCE, "HEAD")
        head = re.search(r"(?m)^ref: (refs/heads/\S+)\tHEAD$", listing)
        return head[1] if head else None

    def failure(self, reply: Reply) -> RemoteFailed:
        causes = (what for sign, what in _CAUSES.items() if re.search(sign, reply.err))
        detail = self.without_credentials(_PROGRESS.sub("", reply.err))[-500:]
        return RemoteFailed(self.name, next(causes, "could not be reached"), detail)

    def without_credentials(self, text: str) -> str:
        """The text on one line, less what we know to be a credential and what looks like one."""
        text = _QUERY.sub("", _USER.sub("", text))
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        return one_line(_KEY.sub(_HIDDEN, text))

    def link_in(self, reply: Reply) -> str | None:
        """The address that the remote has printed. One for a pull request comes first."""
        found = _ADDRESS.findall(_USER.sub("", "\n".join(said_by_remote(reply))))
        links = [link for link in found if not any(each in link for each in self._secrets)]
        return next(filter(_OF_A_PULL_REQUEST.search, links), links[0] if links else None)

    @property
    def _secrets(self) -> list[str]:
        """A token stands in an address as its password, or else as its user."""
        found = []
        for url in (self.url, self.push_url):
            if url.startswith("http") and (login := _USER.search(url)):
                user, _, password = login[0].removesuffix("@").partition(":")
                if password not in ("", "x-oauth-basic"):
                    found.append(password)
                elif user not in url[login.end() :]:  # Else it only names the repository's owner.
                    found.append(user)
        found += (v.split()[-1] for k, v in self.config if k.endswith(".extraheader") and v.strip())
        return sorted(filter(None, {*found, *map(unquote, found)}), key=len, reverse=True)


def said_by_remote(reply: Reply) -> list[str]:
    """The lines that the remote's hooks have printed, less its counts of progress."""
    lines = re.findall(r"(?m)^remote: *([^\r\n]*\S) *$", reply.err)
    return [line for line in lines if not _PROGRESS.search(line)]


def address_of(name: str, repository: Repository) -> str:
    """The remote's address, with no credential in it. It blocks, so it is for start-up."""
    command = _as_the_operator(repository, "remote", "get-url", "--", name)
    done = subprocess.run(command.argv, cwd=command.cwd, env=command.env, capture_output=True)
    if done.returncode:
        cause = f"--remote {name} is not a remote of the repository in {command.cwd}"
        raise SetupError(cause, "Check its name with `git remote`.")
    return _QUERY.sub("", _USER.sub("", os.fsdecode(done.stdout).strip()))


def _as_the_operator(repository: Repository, *arguments: str) -> Invocation:
    """Git with every one of the operator's settings, for commands that only read those."""
    env = _environment() | {"GIT_DIR": str(repository.own)}
    return Invocation([repository.git.program, *arguments], env, repository.git.cwd)


def _environment() -> dict[str, str]:
    passed_on = {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
    return passed_on | _UNATTENDED | {"PATH": joined(search_path())}
