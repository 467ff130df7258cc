"""The host from the poll to the journal and back out to the forge, with no scopes behind it."""

from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

from connector_codex.forge import forge_of
from connector_codex.host.access import AccessRules
from connector_codex.host.capacity.budget import Budget
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.inbound.forge import ForgeSource
from connector_codex.host.inbound.listing import ConversationList
from connector_codex.host.loop_guard import LoopGuard
from connector_codex.host.outbound.comments import CommentSender
from connector_codex.host.outbound.deliveries import Deliveries
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.outbound.pull_requests import Proposal, PullRequests
from connector_codex.host.redaction import Redactor
from connector_codex.host.request import Author, ByMessage, IdSigner, ReplyAddress, ScopeId
from connector_codex.host.store.background import Background
from connector_codex.host.store.backlog import AckedBacklog
from connector_codex.host.store.conversations import Conversations
from connector_codex.host.store.database import open_database
from connector_codex.host.store.ledger import TurnLedger
from connector_codex.host.store.pulls import Follower
from connector_codex.host.store.requests import Outcomes, ParkedAnycasts, Requests
from connector_codex.host.store.scopes import LoopCounts
from connector_codex.host.store.uploads import Uploads
from connector_codex.settings import Limits

ALICE = Follower(
    scope=ScopeId("dm", "local.alice"),
    asker=ReplyAddress(
        key="pr", sender=Author(principal="local.alice", name="alice"), route=ByMessage(id="1")
    ),
)


class Watcher:
    def __init__(self, forge, db, folder, token):
        self.forge, self.db, self._folder = forge, db, folder
        self.redactor = Redactor(lambda: [token], {})
        self.sender = CommentSender(forge, db, IdSigner("secret"), self.redactor, "codex")
        self.restart()

    def restart(self, allow_from=()):
        db, people = self.db, AccessRules(None, frozenset(allow_from), frozenset())
        deliveries = Deliveries(ParkedAnycasts(db), AckedBacklog(self._folder / "acked"), db.flush)
        self.outbox = Outbox(Outcomes(db), deliveries, {}, db.now, self.redactor)
        self.admission = Admission(
            requests=Requests(db),
            uploads=Uploads(db),
            background=Background(db),
            deliveries=deliveries,
            outbox=self.outbox,
            approvals=None,
            people=people,
            loop_guard=LoopGuard(LoopCounts(db), db.now, quiet=600),
            budget=Budget(TurnLedger(db), Limits()),
            listing=ConversationList(Conversations(db, self._folder), db.now),
            scopes=SimpleNamespace(post=lambda scope, event: None),
        )
        self.pulls = PullRequests(self.forge, db, self.outbox, people)
        self.poll = ForgeSource(self.pulls, self.admission, self.redactor, "codex").poll

    async def opens(self, branch, commit="none"):
        proposal = Proposal(branch=branch, commit=commit, base="main", title="Count on", body="")
        return (await self.pulls.open(proposal, ALICE))[0]

    def open_requests(self):
        requests = Requests(self.db)
        return [requests.whole(job.request.key) for job in requests.open_jobs()]

    async def round(self):
        """Poll once, and close the requests that that makes. Returns their texts by sender."""
        await self.poll()
        if requests := self.open_requests():
            self.outbox.drop([each.asker for each in requests], "completed")
        return {each.asker.sender.name: each.text for each in requests}

    def background(self, pull):
        return "\n".join(said.text for said in Background(self.db).unread(pull.scope))

    def told(self):
        """Take the notices that wait for Alice."""
        waiting = [q for q in Outcomes(self.db).unsent() if q.reply.route_kind == "message"]
        for queued in waiting:
            Outcomes(self.db).finish(queued.place, [])
        return [queued.reply.text for queued in waiting]


@asynccontextmanager
async def watching(remote, settings, folder):
    async with aclosing(forge_of(remote, settings)) as forge:
        with open_database(folder / "journal") as db:
            yield Watcher(forge, db, folder, settings.token)
