"""One scope's dealings with pull requests: `/pr`, and the push that ends each round of review.

Two kinds of scope take part. A conversation sends `/pr`, and its task ends after the merge. The
pull request's own scope starts from the branch, and pushes to it before each answer.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import structlog

from connector_codex.commands import MAX_TITLE
from connector_codex.errors import SetupError
from connector_codex.forge import ForgeError, as_code, inert, plain
from connector_codex.host.conversation.events import CommandDone
from connector_codex.host.outbound.pull_requests import Proposal, PullRequests
from connector_codex.host.redaction import Redactor, without_paths
from connector_codex.host.request import (
    BranchName,
    ByPullRequest,
    PullRequestLink,
    ReplyAddress,
    ScopeId,
    clip,
)
from connector_codex.host.scopes import work_commands
from connector_codex.host.scopes.prompt import person
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.store.pulls import Follower, Pull, has_unseen_merge
from connector_codex.runtime import Codex
from connector_codex.runtime.workspace import (
    DEFAULT_MESSAGE,
    BranchUpdate,
    ModelNeeded,
    TaskStatus,
    how_to_resolve,
    listed,
)
from connector_codex.text import shortened

log = structlog.get_logger()

MAX_LISTED = 100
"""The most commits that a pull request's text lists."""

_LEFT_OVER = (
    "The copy has work from an earlier turn that was not pushed. It will be pushed with this "
    "turn's, so look at it with git, and finish it or take it back."
)


@dataclass(frozen=True, kw_only=True)
class PullRequestWork:
    scope: ScopeId
    thread: ScopeThread
    codex: Codex
    pulls: PullRequests | None
    """None if the peer has no forge."""
    has_remote: bool
    redactor: Redactor
    our_name: str

    @property
    def _mention(self) -> str:
        return as_code(f"@{self.our_name}")

    # In a conversation

    async def task_status(self) -> TaskStatus:
        """Report on the task, with a merge that only the forge has told of so far."""
        task = await self.thread.workspace.status()
        if self.pulls and has_unseen_merge(self.pulls.db, self.scope, task.branch):
            return replace(task, is_merged=True)
        return task

    async def end_merged_task(self) -> None:
        """End the task if its pull request has been merged, so that no more work builds on it."""
        if not self.pulls:
            return
        records = self.pulls.records
        for pull in records.merged_for(self.scope):
            assert pull.number
            try:
                await self.thread.workspace.note_merged(pull.branch, pull.number, pull.head)
            except SetupError as error:  # The next turn or command tries again.
                log.warning("pull.task_not_ended", cause=self.redactor.for_the_log(str(error)))
                return
            followers = tuple(
                each.but(has_moved_on=True) if each.scope == self.scope else each
                for each in records.latest(pull).followers
            )
            records.change(pull, followers=followers)

    def follow(self, branch: str, asker: ReplyAddress) -> None:
        """Have whoever works on a branch hear of its open pull request, as if they had sent /pr."""
        if not self.pulls:
            return
        for pull in self.pulls.records.of_branch(branch):
            if pull.number and pull.state == "open" and not pull.is_followed_by(self.scope):
                follower = Follower(scope=self.scope, asker=asker)
                self.pulls.records.change(pull, followers=(*pull.followers, follower))

    async def open(self, title: str, asker: ReplyAddress) -> CommandDone:
        """Carry out `/pr`. Every step can be repeated."""
        if not self.has_remote:
            remedy = "/commit puts the work on a branch. The operator can add --remote and --forge."
            raise SetupError("This peer has no remote, so it opens no pull requests", remedy)
        earlier = await self._earlier()
        if earlier and earlier.state == "closed":
            return CommandDone(
                f"Pull request #{earlier.number} was closed without a merge, so nothing was done. "
                "Reopen it, or send /commit --branch NEW-NAME and then /pr for another. "
                f"{earlier.url}",
                "refused",
            )
        await self.end_merged_task()
        result = await self.thread.workspace.commit(None, title, person(asker))
        text, update = work_commands.committed(result), result.published
        if earlier and earlier.state == "merged" and (not update or update.commit == earlier.head):
            text = f"Pull request #{earlier.number} was merged, and there is no work since."
            return CommandDone(
                f"{text} {earlier.url}", enclosed=(PullRequestLink(url=earlier.url),)
            )
        if not (update and update.push):
            return work_commands.not_committed(result, "No pull request was opened.")
        branch = BranchName(name=update.branch)
        if update.push.failure:
            return CommandDone(
                f"{text} Send /pr again once it can be pushed.", "refused", (branch,)
            )
        if not self.pulls:
            text = f"This peer has no forge, so open the pull request yourself. {text}"
            return CommandDone(text, "completed" if update.push.link else "refused", (branch,))
        text = text.removesuffix(f" The remote's link: {update.push.link}")
        try:
            follower = Follower(scope=self.scope, asker=asker)
            pull, is_new = await self.pulls.open(await self._proposal(update, title), follower)
        except ForgeError as error:
            text += f" The forge has confirmed no pull request. {error} /pr is safe to repeat."
            return CommandDone(text, "failed", (branch,))
        said = "Opened pull request #{}" if is_new else "Pull request #{} is open already"
        text += f" {said.format(pull.number)}: {pull.url}"
        return CommandDone(text, enclosed=(branch, PullRequestLink(url=pull.url)))

    async def _earlier(self) -> Pull | None:
        """Return the pull request that this conversation has for its branch, as it is by now."""
        if not (self.pulls and (branch := (await self.thread.workspace.status()).branch)):
            return None
        with suppress(ForgeError):  # The work is pushed all the same, and the reply says the rest.
            for each in self.pulls.records.of_branch(branch):
                if each.number is None:
                    await self.pulls.confirm(each, tells=False)
                elif each.state != "merged":
                    await self.pulls.refreshed(each)
        ours = [
            pull
            for pull in self.pulls.records.of_branch(branch)
            if pull.number and any(each.scope == self.scope for each in pull.followers)
        ]
        return ours[-1] if ours else None

    async def _proposal(self, update: BranchUpdate, title: str) -> Proposal:
        """The text is the commits and who asked. None of the conversation goes to the forge."""
        if not (base := update.target or await self.codex.workspaces.remote_default_branch()):
            remedy = "Start the task from a branch, with /new --from."
            raise SetupError("The remote has no default branch to merge into", remedy)
        redact = self.redactor.for_the_forge
        subjects = [clip(redact(plain(each)), MAX_TITLE) for each in update.subjects]
        body = [f"- {each}" for each in shortened([*map(as_code, subjects)], MAX_LISTED)]
        if update.requested_by:
            body.append(f"\nRequested by {', '.join(map(as_code, update.requested_by))}.")
        body.append(
            f"\nWritten by Codex. Request changes, or mention {self._mention}, and it answers here."
        )
        # A title that a person typed may mean to mention someone. A commit's may be the model's.
        title = redact(plain(title)) or inert(redact(plain(await self._title_of(update))))
        return Proposal(
            branch=update.branch,
            commit=update.commit,
            base=base,
            title=clip(title, MAX_TITLE),
            body="\n".join(body),
        )

    async def _title_of(self, update: BranchUpdate) -> str:
        """Return the first subject that someone has worded, or else name the changed files."""
        if worded := next((each for each in update.subjects if each != DEFAULT_MESSAGE), None):
            return worded
        stat = (await self.thread.workspace.diff(stat=True)).patch.text
        files = re.findall(r"(?m)^ (.+?) +\| ", stat)
        return f"Update {listed(files, 3)}" if files else update.branch

    # In a pull request's own scope

    async def before_a_turn(self, askers: Sequence[ReplyAddress]) -> str:
        """Bring the task up to date with the forge. Returns what the model should know of that."""
        if self.scope.kind != "pull":
            await self.end_merged_task()
            return ""
        if not _on_the_forge(askers):
            return ""
        pulls, pull = self._own()
        try:
            await self.thread.workspace.join_branch(pull.branch, pull.base, person(askers[-1]))
        except ModelNeeded as needed:  # The next turn is told again, if this one does not end.
            return pulls.records.change(pull, unfinished=_to_finish(needed)).unfinished
        status = await self.thread.workspace.status()
        left_over = _LEFT_OVER if status.is_edited or status.is_unpushed else ""
        return f"{pull.unfinished}\n{left_over}".strip()

    async def push(self, askers: Sequence[ReplyAddress], *, is_answered: bool) -> str:
        """Push a round's work. Returns the sentence for its reply that says what became of it."""
        if not (asked := _on_the_forge(askers)):
            return ""
        if not is_answered:
            return "Nothing was pushed, since the turn did not finish."
        pulls, pull = self._own()
        with suppress(ForgeError):  # It is the remote, and not the forge, that takes the push.
            pull = await pulls.refreshed(pull)
        if pull.state != "open":
            return f"Nothing was pushed, since this pull request was {pull.state} meanwhile."
        where = f"pull request #{pull.number}"
        is_for_checks = all(_is_a_check(each) for each in asked)
        pulls.records.change(pull, unfinished="")
        try:
            message = "Fix the failed checks" if is_for_checks else "Address review comments"
            commit = await self._push(pulls, pull, asked, message)
        except SetupError as error:
            if isinstance(error, ModelNeeded):
                pulls.records.change(pull, unfinished=_to_finish(error))
            # The error's remedy is a slash command, and none can reach this scope.
            why = f"{without_paths(error.cause).rstrip('.')}. The work is kept"
            why += f": mention {self._mention} on the pull request to go on with it."
            pulls.tell(pull, f"I could not push my work on {where}. {why} {pull.url}")
            return f"**Not pushed.** {why}"
        if commit:
            return f"Pushed {commit[:10]}."
        if is_for_checks:
            pulls.tell(pull, f"A check fails on {where}, and I found nothing to change: {pull.url}")
        return "Nothing was changed, so nothing was pushed."

    async def _push(
        self, pulls: PullRequests, pull: Pull, asked: Sequence[ReplyAddress], message: str
    ) -> str | None:
        """Return the commit that this round has pushed, now or before a crash, if it has one."""
        workspace, key = self.thread.workspace, asked[0].key
        if (is_repeated := pull.round == key) and pull.pushed:
            return pull.pushed
        status = await workspace.status()
        if status.is_edited or status.is_unpushed:
            pulls.records.change(pull, round=key, pushed=None)
        result = await workspace.commit(None, message, person(asked[-1]), only_to=pull.branch)
        update = result.published
        if update and update.push and update.push.failure:
            raise update.push.failure
        if not (update and (update.summary or is_repeated)):
            if result.aside:
                raise SetupError(f"Codex left its work on {', '.join(result.aside)}")
            return None
        names = dict.fromkeys(person(each).name for each in asked if not _is_a_check(each))
        reason = ", ".join(names) or "a failed check"
        with pulls.db.transaction():
            pulls.records.change(pull, round=key, pushed=update.commit)
            text = f"Pushed {update.commit[:7]} to pull request #{pull.number}, for {reason}"
            pulls.tell(pull, f"{text}: {pull.url}")
        return update.commit

    def _own(self) -> tuple[PullRequests, Pull]:
        if not (self.pulls and (pull := self.pulls.records.of_scope(self.scope))):
            remedy = "The operator can start it with the same --remote and --forge again."
            raise SetupError("The peer no longer follows this pull request", remedy)
        return self.pulls, pull


def _to_finish(needed: ModelNeeded) -> str:
    return f"{needed.cause}. Finish that first.\n{how_to_resolve(needed.files)}"


def _on_the_forge(askers: Sequence[ReplyAddress]) -> list[ReplyAddress]:
    """What only the operator has asked for, through `attach`, is not pushed by itself."""
    return [each for each in askers if isinstance(each.route, ByPullRequest)]


def _is_a_check(asker: ReplyAddress) -> bool:
    return isinstance(asker.route, ByPullRequest) and asker.route.is_a_check
