"""The source that polls the forge, and turns reviews, mentions and failed checks into requests.

One poll lists the pull requests that were updated, which shows merges and pushes. It then reads
those of ours that have changed, and a few of the others in turn, since a check changes no date and
a date is only good to a second. So a poll costs about the same however many are open.

A pull request has one *round* at a time. While its scope has an open request nothing new is read,
and then all that has come meanwhile is admitted together, to get one turn and one reply. An item is
marked as handled in the same transaction that journals its request.
"""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from uuid import uuid4

import anyio
import structlog

from connector_codex import commands
from connector_codex.forge import (
    Check,
    Comment,
    ForgeAway,
    ForgeError,
    ForgeRefused,
    PullRequest,
    TokenRefused,
    User,
)
from connector_codex.host.inbound import reviews
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.outbound.comments import THE_FORGE, is_a_peers
from connector_codex.host.outbound.pull_requests import PullRequests
from connector_codex.host.redaction import Redactor
from connector_codex.host.request import (
    Author,
    ByPullRequest,
    ReplyAddress,
    Request,
    Text,
    digest,
    framed_size,
)
from connector_codex.host.store.background import KEPT
from connector_codex.host.store.database import HOUR, JournalError
from connector_codex.host.store.pulls import Pull

log = structlog.get_logger()

IN_TURN = 5
"""How many pull requests that seem unchanged are read in one poll."""
RESERVE = 0.3
"""The part of the hourly allowance that is kept for those that have changed."""
LAST_RESERVE = 0.05
"""The part that is kept for a pull request that is being read, and for replies."""
MAX_TRIES = 2
CHECKS_PATIENCE = 600
"""Seconds for which a failed check waits for the others to end, so that one round has them all."""


@dataclass
class _Sighting:
    """What this run has seen of one pull request. All of it can be lost."""

    updated_at: float | None = None
    listed_at: float = -math.inf
    read_at: float = -math.inf
    has_changed: bool = False
    quiet: Sequence[Comment] | None = None
    """The discussion, when it last had nothing for us."""
    red_since: dict[str, float] = field(default_factory=dict)
    """When a check on the head commit was first seen to have failed, by that commit."""


class ForgeSource:
    def __init__(
        self, pulls: PullRequests, admission: Admission, redactor: Redactor, our_name: str
    ) -> None:
        self._pulls = pulls
        self._forge = pulls.forge
        self._records = pulls.records
        self._admission = admission
        self._redactor = redactor
        self._our_name = our_name
        self._seen: defaultdict[int, _Sighting] = defaultdict(_Sighting)
        self._listed_to: float | None = None
        self._faults: dict[int | None, str] = {}
        """The last fault of each pull request, or under None the forge's. Each is logged once."""

    async def run(self, every: float) -> None:
        while True:
            quiet = await self.poll()
            await anyio.sleep(max(every, quiet))

    async def poll(self) -> float:
        """Look at the forge once. Returns the seconds for which it wants to be left alone."""
        try:
            if self._records.unmerged() and self._forge.allowance_left > LAST_RESERVE:
                await self._poll()
        except JournalError:
            raise
        except Exception as error:
            if self._note_fault(None, error) and isinstance(error, TokenRefused):
                for pull in self._open():
                    self._pulls.tell(pull, f"I cannot follow pull request #{pull.number}. {error}")
            return error.wait if isinstance(error, ForgeAway) else 0
        if self._faults.pop(None, None):
            log.info("forge.back")
        return 0

    async def _poll(self) -> None:
        listed = await self._forge.updated_since(self._listed_to)
        ours = {pull.number: pull for pull in self._records.unmerged()}
        for found in listed:
            if pull := ours.get(found.number):
                self._take_in(pull, found)
        self._listed_to = max((each.updated_at for each in listed), default=self._listed_to)
        for pull in self._records.unmerged():
            if pull.number is None:
                await self._attempt(pull, self._confirm)
            elif self._is_unlisted(pull):
                await self._attempt(pull, self._look_up)
        self._stop_work_on_ended()
        idle = [pull for pull in self._open() if not self._admission.has_open_work(pull.scope)]
        idle.sort(key=lambda pull: self._seen[pull.id].read_at)
        changed = [pull for pull in idle if self._seen[pull.id].has_changed]
        for pull in changed:
            await self._attempt(pull, self._read)
        for pull in [pull for pull in idle if pull not in changed][:IN_TURN]:
            await self._attempt(pull, self._read, reserve=RESERVE)

    def _open(self) -> list[Pull]:
        return [each for each in self._records.unmerged() if each.number and each.state == "open"]

    def _is_unlisted(self, pull: Pull) -> bool:
        """Whether to ask for it by number: at the start, and hourly in case it was deleted."""
        listed_at = self._seen[pull.id].listed_at
        is_overdue = pull.state == "open" and listed_at < anyio.current_time() - HOUR
        return is_overdue or listed_at == -math.inf

    async def _attempt(
        self, pull: Pull, step: Callable[[Pull], Awaitable[None]], reserve: float = LAST_RESERVE
    ) -> None:
        """Take one step, if the allowance covers it. One pull request's fault holds up no other."""
        if self._forge.allowance_left <= reserve:
            return
        try:
            await step(pull)
        except Exception as error:
            is_for_all = isinstance(error, ForgeAway) and error.wait
            if is_for_all or isinstance(error, TokenRefused | JournalError):
                raise
            self._note_fault(pull.id, error)
        else:
            self._faults.pop(pull.id, None)

    def _note_fault(self, of: int | None, error: Exception) -> bool:
        """Log a fault, unless it is the same as the last. Returns whether it is new."""
        if self._faults.get(of) == str(error):
            return False
        self._faults[of] = str(error)
        if isinstance(error, ForgeError):
            log.warning("forge.failed", cause=str(error))
        else:  # A bug that ended the peer would end it again at every start.
            log.error("forge.fault", exc_info=error)
        return True

    # The state of each pull request

    def _take_in(self, pull: Pull, found: PullRequest) -> None:
        seen = self._seen[pull.id]
        seen.has_changed |= (found.updated_at, found.head) != (seen.updated_at, pull.head)
        seen.updated_at, seen.listed_at = found.updated_at, anyio.current_time()
        self._pulls.update(pull, found)

    async def _look_up(self, pull: Pull) -> None:
        assert pull.number
        try:
            found = await self._forge.pull_request(pull.number)
        except ForgeRefused as refusal:
            if refusal.status != 404:
                raise
            # The repository has just been listed, so only the pull request is gone.
            found = PullRequest(pull.number, pull.url, "closed", pull.head, pull.base, 0)
        self._take_in(pull, found)

    async def _confirm(self, intended: Pull) -> None:
        progress = self._admission.knows(intended.followers[0].asker.key)
        if progress is None or progress.outcome:  # Until then, `/pr` is seeing to it.
            await self._pulls.confirm(intended, tells=True)

    def _stop_work_on_ended(self) -> None:
        requests = self._admission.requests
        for scope in requests.scopes_of_kind("pull"):
            pull = self._records.of_scope(scope)
            if pull and pull.state != "open":
                askers = [j.request.asker for j in requests.open_jobs() if j.request.scope == scope]
                senders = {each.sender for each in askers if each.route.kind == "pull"}
                if senders and THE_FORGE not in senders:
                    stop = self._request(pull, uuid4().hex, THE_FORGE, "")
                    self._admission.admit(stop.but(command=commands.Cancel))

    # Rounds

    async def _read(self, pull: Pull) -> None:
        seen = self._seen[pull.id]
        seen.read_at = anyio.current_time()
        if not await self._read_discussion(pull):
            seen.has_changed = False
            await self._read_checks(pull)

    async def _read_discussion(self, pull: Pull) -> bool:
        """Start a round on what writers have asked for. Returns False if there is nothing."""
        assert pull.number
        seen, discussion = self._seen[pull.id], await self._forge.discussion(pull.number)
        if discussion == seen.quiet:
            return False
        handled, may_write = self._records.handled(pull), dict[User, bool | None]()
        names = reviews.our_names(discussion, self._our_name, await self._forge.account())
        asked: defaultdict[User, list[Comment]] = defaultdict(list)
        for comment in discussion:
            if comment.id in handled or not reviews.may_ask(comment, names):
                continue
            if await self._counts(pull, comment, may_write) and reviews.asks(comment, names):
                asked[comment.author].append(comment)
        if not asked:
            seen.quiet = None if None in may_write.values() else discussion
            return False
        taken = {each.id for comments in asked.values() for each in comments}
        talk = await self._talk(discussion, taken | self._records.handled(pull), may_write)
        if (await self._pulls.refreshed(pull)).state != "open":
            return True
        with self._pulls.db.transaction():
            self._records.change(pull, tries=0, failing=())
            self._records.mark_handled(pull, taken)
            for comment in talk:
                said = self._spoken(pull, [comment])
                self._admission.background.keep(pull.scope, said.but(sent_at=comment.at))
            for comments in asked.values():
                self._admission.admit(self._spoken(pull, comments))
        return True

    async def _counts(
        self, pull: Pull, comment: Comment, may_write: dict[User, bool | None]
    ) -> bool:
        """Whether the comment's author may write. `may_write` keeps the forge's answers."""
        if (author := comment.author) not in may_write:
            may_write[author] = await self._forge.may_write(author)
        if may_write[author] is None:
            self._tell_of_doubt(pull, author)
        elif not may_write[author]:  # For good: to make them a writer must not revive it.
            log.info("pull.ignored", number=pull.number, user=author.id)
            self._records.mark_handled(pull, [comment.id])
        return bool(may_write[author])

    async def _talk(
        self, discussion: Sequence[Comment], taken: set[str], may_write: dict[User, bool | None]
    ) -> list[Comment]:
        """Return what writers have lately said to each other, which a request may refer to."""
        talk = [each for each in discussion if not (each.id in taken or is_a_peers(each))][-KEPT:]
        for author in {each.author for each in talk} - may_write.keys():
            may_write[author] = await self._forge.may_write(author)
        return [each for each in talk if may_write[each.author]]

    def _tell_of_doubt(self, pull: Pull, author: User) -> None:
        if (item := f"doubt-{author.id}") not in self._records.handled(pull):
            with self._pulls.db.transaction():
                self._records.mark_handled(pull, [item])
                self._pulls.tell(
                    pull,
                    f"I am leaving what {author.login} asks on pull request #{pull.number}, since "
                    "the forge will not tell me whether they may write to the repository. The "
                    "operator can make the peer's account an admin of it.",
                )

    async def _read_checks(self, pull: Pull) -> None:
        head, now = pull.head, anyio.current_time()
        checks, handled = await self._forge.checks(head), self._records.handled(pull)
        pull, seen = self._records.latest(pull), self._seen[pull.id]
        # A quick check can pass before a slow one has even begun, so it takes those that failed.
        if pull.tries and {*pull.failing} <= {c.name for c in checks if c.state == "passed"}:
            pull = self._records.change(pull, tries=0, failing=())
        item = partial(_item, head)
        failed = [each for each in checks if each.state == "failed" and item(each) not in handled]
        if not failed or pull.followers[0].asker not in self._pulls.audience(pull):
            return
        seen.red_since = {head: seen.red_since.get(head, now)}
        is_early = now < seen.red_since[head] + CHECKS_PATIENCE
        if is_early and any(each.state == "running" for each in checks):
            return
        shown = failed[: reviews.MAX_CHECKS] if pull.tries < MAX_TRIES else []
        logs = [await self._forge.end_of_log(each) for each in shown]
        pull = await self._pulls.refreshed(pull)
        if (pull.state, pull.head) != ("open", head):
            return
        with self._pulls.db.transaction():
            self._records.mark_handled(pull, map(item, failed))
            self._records.change(pull, tries=pull.tries + 1, failing=tuple(c.name for c in failed))
            if pull.tries < MAX_TRIES:
                text = self._redactor.for_the_forge(reviews.failures(head, failed, logs))
                payer = pull.followers[0].asker.sender.but(is_agent=False)
                key = digest(str(pull.scope), pull.asked_at, *map(item, failed))
                self._admission.admit(self._request(pull, key, payer, text, is_a_check=True))
            elif pull.tries == MAX_TRIES:
                self._pulls.tell(
                    pull,
                    f"Checks still fail on pull request #{pull.number} after {MAX_TRIES} tries, so "
                    f"I have stopped: {pull.url}\nMention me there, or send /pr here, to go on.",
                )

    def _spoken(self, pull: Pull, comments: Sequence[Comment]) -> Request:
        user = comments[0].author
        key = digest(str(pull.scope), pull.asked_at, *(each.id for each in comments))
        sender = Author(principal=f"forge:{user.id}", name=user.login)
        return self._request(pull, key, sender, reviews.worded(comments))

    def _request(
        self, pull: Pull, key: str, sender: Author, text: str, *, is_a_check: bool = False
    ) -> Request:
        assert pull.number
        route = ByPullRequest(repository=pull.repository, number=pull.number, is_a_check=is_a_check)
        return Request(
            asker=ReplyAddress(key=key, sender=sender, route=route),
            parts=(Text(text=text),),
            sent_at=None,
            scope=pull.scope,
            size=framed_size(text),
            received_at=self._pulls.db.now(),
        )


def _item(commit: str, check: Check) -> str:
    """Name a check's failure on one commit. To run it again and fail again is nothing new."""
    return f"check-{digest(commit, check.name)}"
