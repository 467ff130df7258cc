"""Opens pull requests, keeps their records true, and tells those who asked what becomes of them.

A record is written before the forge is asked to open its pull request. So if the forge's reply is
lost, to a crash, a timeout or a `/cancel`, the pull request is found again and not opened twice.
Each change to a record is one transaction with the notice about it, so that is sent once.
"""

from dataclasses import dataclass

import structlog

from connector_codex.forge import Forge, ForgeRefused, PullRequest
from connector_codex.host.access import AccessRules
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import ReplyAddress
from connector_codex.host.store.database import HOUR, Database
from connector_codex.host.store.pulls import Follower, Pull, Pulls

log = structlog.get_logger()

_NEWS = {
    "merged": "was merged: {url}\nYour next message here starts a new task.",
    "closed": "was closed without a merge: {url}\nIts work is still in this conversation.",
    "open": "was reopened: {url}",
}
_EXISTS_ALREADY = (409, 422)


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A pushed branch, and the pull request to open for it."""

    branch: str
    commit: str
    base: str
    title: str
    body: str


@dataclass(frozen=True)
class PullRequests:
    """The peer's pull requests on the forge, each with its record in the journal."""

    forge: Forge
    db: Database
    outbox: Outbox
    people: AccessRules

    @property
    def records(self) -> Pulls:
        return Pulls(self.db, self.forge.repository)

    async def open(self, proposal: Proposal, follower: Follower) -> tuple[Pull, bool]:
        """Return the branch's open pull request, and whether this request has opened it."""
        found = await self.forge.find(proposal.branch)
        intended = Pull(
            repository=self.forge.repository,
            branch=proposal.branch,
            base=proposal.base,
            head=proposal.commit,
            followers=(follower,),
            asked_at=self.db.now(),
        )
        if found:
            known = self.records.numbered(found.number)
            is_new = known is not None and known.followers[0].asker.key == follower.asker.key
            return self._adopt(intended, found), is_new
        intended = self.records.add(intended)
        try:
            found = await self.forge.open(
                proposal.branch, proposal.base, proposal.title, proposal.body
            )
        except ForgeRefused as refusal:
            self.records.remove(intended)
            is_a_repeat = refusal.status in _EXISTS_ALREADY
            if not (found := await self.forge.find(proposal.branch) if is_a_repeat else None):
                raise
        return self._adopt(intended, found), True

    async def confirm(self, intended: Pull, *, tells: bool) -> None:
        """Find out whether the forge did open a pull request whose reply was lost."""
        found = await self.forge.find(intended.branch)
        if found is None:  # It may have been merged or closed since.
            recent = await self.forge.updated_since(intended.asked_at - HOUR)
            strays = (each for each in recent if not self.records.numbered(each.number))
            found = next((each for each in strays if each.head == intended.head), None)
        if intended not in self.records.of_branch(intended.branch):
            return
        with self.db.transaction():
            if found:
                pull = self._adopt(intended, found)
                if tells and pull.state == "open":
                    self.tell(pull, f"Pull request #{pull.number} was opened after all: {pull.url}")
            elif intended.asked_at < self.db.now() - HOUR / 6:  # A slow forge may still be at it.
                self.records.remove(intended)

    async def refreshed(self, pull: Pull) -> Pull:
        assert pull.number
        return self.update(pull, await self.forge.pull_request(pull.number))

    def update(self, pull: Pull, found: PullRequest) -> Pull:
        """Record what the forge says of a pull request, and announce a change of its state."""
        before = self.records.latest(pull)
        news = {"state": found.state, "head": found.head, "base": found.base, "url": found.url}
        if before.state == "merged" or before.but(**news) == before:
            return before
        with self.db.transaction():
            pull = self.records.change(pull, **news)
            if pull.state != before.state:
                log.info("pull.changed", number=pull.number, state=pull.state)
                text = _NEWS[pull.state].format(url=pull.url)
                self.tell(pull, f"Pull request #{pull.number} {text}")
        return pull

    def tell(self, pull: Pull, text: str) -> None:
        for asker in self.audience(pull):
            self.outbox.remark([asker], "notice", text)

    def audience(self, pull: Pull) -> list[ReplyAddress]:
        """Return those who asked for the pull request, and may still make requests."""
        askers = (each.asker for each in self.records.latest(pull).followers)
        return [*filter(self.people.hears, askers)]

    def _adopt(self, intended: Pull, found: PullRequest) -> Pull:
        """Record a pull request in place of the intention. Asking again restores its tries."""
        with self.db.transaction():
            for each in self.records.of_branch(intended.branch):
                if each.number is None:
                    self.records.remove(each)
            pull = self.records.numbered(found.number)
            pull = pull or self.records.add(intended.but(number=found.number))
            followers = {each.scope: each for each in (*pull.followers, *intended.followers)}
            self.records.change(pull, followers=tuple(followers.values()), tries=0, failing=())
            return self.update(pull, found)
