"""Putting a task's branch on the remote. It only adds commits, and only to `codex/` branches."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import structlog

from connector_codex.errors import SetupError
from connector_codex.runtime.git import EMAIL, GitFailed
from connector_codex.runtime.workspace import ci_files, filters, names
from connector_codex.runtime.workspace.mirror import Mirror
from connector_codex.runtime.workspace.objects import CommitId
from connector_codex.runtime.workspace.remote import (
    DESTINATION,
    Connection,
    RemoteFailed,
    Reply,
    said_by_remote,
)
from connector_codex.runtime.workspace.repository import PREFIX, PULLS, Repository, short

log = structlog.get_logger()

_SLOWNESS = 3
"""How many times longer than in a fetch the remote may be silent, since it runs its hooks."""
_MAX_QUOTED = 400
_AGAIN = "Send /commit to try again."


@dataclass(frozen=True)
class Push:
    """What has become of a branch's commit on the remote."""

    remote: str
    failure: SetupError | None = None
    """Why the remote lacks it, and the next step, worded for senders. None if it has it."""
    link: str | None = None
    """The address that the remote printed, at this push of the branch or an earlier one."""
    was_overtaken: bool = False
    """Whether it failed because someone else moved the branch first."""


@dataclass(frozen=True)
class Pusher:
    mirror: Mirror
    operators: Repository
    allows_ci: bool
    """`--allow-ci-changes`."""

    async def held_back(self, tip: CommitId) -> list[str]:
        """The CI files that keep a commit in the mirror from being pushed."""
        if self.allows_ci:
            return []
        return await ci_files.changed_by(
            tip, await self._on_the_remote(), self.mirror.repository.git
        )

    async def copy_to_operator(self, ref: str, tip: CommitId) -> bool:
        """Give their repository the branch too, unless they are using it or have added to it."""
        operators, mirrored = self.operators, self.mirror.repository
        if (was := await operators.resolve(ref)) == tip:
            return True
        if await operators.is_in_use(ref):
            return False
        would_drop = was and not await mirrored.is_reachable(was, [tip])
        if would_drop and await operators.git("log", "-1", "--format=%ce", ref, "--") != EMAIL:
            return False
        try:
            await operators.put_from(mirrored, ref, tip, was=was)
        except GitFailed as fault:  # The remote can have the work all the same.
            log.warning("branch.not_copied", cause=str(fault))
            return False
        return True

    def not_pushed(self, failure: RemoteFailed) -> Push:
        return Push(self.mirror.name, SetupError(failure.cause, _AGAIN))

    async def push(self, ref: str, tip: CommitId, was: CommitId | None) -> Push:
        """Move the remote's branch from `was` on to `tip`, and then fetch to see that it has."""
        mirror, name = self.mirror, self.mirror.name
        assert ref.startswith(PREFIX)
        assert not was or await mirror.repository.is_reachable(was, [tip])
        if held := await self.held_back(tip):
            return Push(name, _changes_ci(held))
        try:
            connection = await mirror.connect()
            await self._upload_lfs_files(connection, tip)
        except RemoteFailed as failure:
            return self.not_pushed(_logged(failure))
        refusal, link = None, None
        try:
            link = await self._send(connection, ref, tip, was)
        except RemoteFailed as failure:
            refusal = failure
        try:
            await mirror.fetch()
        except RemoteFailed:
            if not refusal:
                mirror.note_pushed(ref, tip)
        found = (await mirror.refs()).get(ref)
        if found and await mirror.repository.is_reachable(tip, [found]):
            return Push(name, link=link)
        if found != was:
            why = SetupError(f"Someone has just changed {short(ref)} on {name}", _AGAIN)
            return Push(name, why, was_overtaken=True)
        return self.not_pushed(
            _logged(refusal or RemoteFailed(name, "took the commit, but does not have it"))
        )

    async def _send(
        self, connection: Connection, ref: str, tip: CommitId, was: CommitId | None
    ) -> str | None:
        """Returns the link that the remote prints."""
        # Without the lease, a commit that a reviewer has just taken off the branch would come back.
        options = ("--porcelain", "--progress", f"--force-with-lease={ref}:{was or ''}")
        reply = await connection.run(
            self.mirror.path, "push", *options, DESTINATION, f"{tip}:{ref}", slowness=_SLOWNESS
        )
        if reply.code:
            raise _refusal(connection, reply) or connection.failure(reply)
        return connection.link_in(reply)

    async def _upload_lfs_files(self, connection: Connection, tip: CommitId) -> None:
        """Git LFS does this from a hook, and we run none."""
        git, known = self.mirror.repository.git, await self._on_the_remote()
        files = await filters.lfs_files_added(tip, known, git, self.operators)
        for at in range(0, len(files), 500):
            upload = ("lfs", "push", "--object-id", DESTINATION, *files[at : at + 500])
            async with self.mirror.own_refs() as own:  # It notes the address in its repository.
                (own / "lfs").mkdir()
                (own / "lfs/objects").symlink_to(self.operators.common / "lfs/objects")
                reply = await connection.run(own, *upload, slowness=_SLOWNESS)
            if reply.code:
                detail = connection.failure(reply).detail
                raise RemoteFailed(connection.name, "did not get the files for Git LFS", detail)

    async def _on_the_remote(self) -> set[CommitId]:
        """A pull request's head does not count, since a stranger's fork may have supplied it."""
        return {tip for ref, tip in (await self.mirror.refs()).items() if not ref.startswith(PULLS)}


def _refusal(connection: Connection, reply: Reply) -> RemoteFailed | None:
    if "[rejected] (stale info)" in reply.out:
        return RemoteFailed(connection.name, "had just changed the branch")
    if not (rejected := re.search(r"(?m)^!\t\S+\t\[remote rejected\] \((.*)\)$", reply.out)):
        return None
    words = connection.without_credentials(" ".join([*said_by_remote(reply), f"({rejected[1]})"]))
    quoted = words[:_MAX_QUOTED].replace('"', "'").replace("`", "'")
    return RemoteFailed(connection.name, f'refused it, and said: "{quoted}"')


def _logged(failure: RemoteFailed) -> RemoteFailed:
    """A refusal's words stay out of the log, since they may repeat a sender's commit message."""
    log.warning("remote.not_pushed", cause=failure.cause.partition(",")[0], git=failure.detail)
    return failure


def _changes_ci(paths: Sequence[str]) -> SetupError:
    return SetupError(
        f"It changes {names.listed(paths)}, which CI would run with the repository's secrets "
        "before any review",
        "Have Codex undo that and send /commit, or ask the operator to push the branch or to "
        "allow such changes with --allow-ci-changes.",
    )
