"""Posts the reply to a round of review as one comment on its pull request.

A forge cannot be told to drop a repeat. So each comment begins with a hidden mark that is derived
from its requests, and is posted only if the pull request has none with that mark. The same mark
tells the peer's comments from those of a person who shares its account.
"""

from dataclasses import dataclass

import anyio
import structlog

from connector_codex.forge import Comment, Forge, ForgeAway, ForgeRefused, as_code, inert, plain
from connector_codex.host.outbound import replies
from connector_codex.host.redaction import Redactor
from connector_codex.host.request import Author, ByPullRequest, IdSigner, Reply
from connector_codex.host.store.database import Database
from connector_codex.host.store.pulls import Pull, Pulls
from connector_codex.host.store.requests import QueuedReply
from mesh import Denied, Unavailable

log = structlog.get_logger()

MAX_COMMENT = 15_000
"""The most characters of an answer that are posted. GitHub takes 65,536 after all escaping."""
MAX_WAIT = 300
"""The longest wait between attempts, in seconds, unless the forge asks for more."""
AFTER_A_LOST_POST = 10
"""Seconds for the forge to finish a post whose reply was lost, before we look for the comment."""

THE_FORGE = Author(principal="forge", name="the forge")
"""The sender of the `/cancel` that stops work on a pull request that is merged or closed."""

_MARK = "<!-- cotal-codex "
_POSTSCRIPT = "\n\n[peer] "


def is_a_peers(comment: Comment) -> bool:
    """Whether this peer or another wrote it. Two that answered each other would never stop."""
    return comment.body.startswith(_MARK)


@dataclass
class CommentSender:
    """The sender for the route of pull requests."""

    forge: Forge | None
    db: Database
    signer: IdSigner
    redactor: Redactor
    our_name: str
    _retry_at: float = 0
    _wait: float = 1

    @property
    def is_connected(self) -> bool:
        return anyio.current_time() >= self._retry_at

    async def until_connected(self) -> None:
        while not self.is_connected:  # noqa: ASYNC110  The time can be put off meanwhile.
            await anyio.sleep_until(self._retry_at)

    async def send(self, queued: QueuedReply) -> list[Reply]:
        """Post a reply that closes its requests. Progress is dropped, since a round gets one."""
        reply = queued.reply
        stopped_nothing = all(each.sender == THE_FORGE for each in reply.askers)
        if stopped_nothing or not (reply.outcome and reply.parts):
            return []
        route, forge = reply.askers[-1].route, self.forge
        assert isinstance(route, ByPullRequest)
        is_ours = forge and forge.repository == route.repository
        pull = Pulls(self.db, route.repository).numbered(route.number)
        if not (forge and is_ours and pull):
            raise Denied(f"The peer no longer follows pull requests of {route.repository}.")
        mark = f"{_MARK}{self.signer.sign(reply.askers[0].key, reply.nonce)} -->"
        least_wait = 0
        try:
            comments = await forge.comments(route.number)
            if not any(each.body.startswith(mark) for each in comments):
                least_wait = AFTER_A_LOST_POST
                await forge.comment(route.number, f"{mark}\n{self._worded(reply, pull)}")
        except ForgeAway as error:
            self._back_off(max(error.wait, least_wait))
            raise Unavailable(str(error)) from None
        except ForgeRefused as error:
            log.error("reply.undeliverable", keys=reply.closes, cause=str(error))
            asker = pull.followers[0].asker
            text = f"I could not post my reply on pull request #{pull.number}. {error}"
            notice = replies.remark(asker.sender.principal, [asker], "notice", text)
            return [notice, reply.but(parts=())]
        self._wait = 1
        return []

    def _back_off(self, least: float) -> None:
        """Put off the next attempt. Replies that fail together double the wait only once."""
        if self.is_connected:
            self._wait = min(2 * self._wait, MAX_WAIT)
        self._retry_at = max(self._retry_at, anyio.current_time() + max(least, self._wait))

    def _worded(self, reply: Reply, pull: Pull) -> str:
        """Return the model's words and then ours, each made inert apart, so ours always show."""
        text = self.redactor.for_the_forge(plain(reply.text))
        words, _, ours = text.rpartition(_POSTSCRIPT) if _POSTSCRIPT in text else (text, "", "")
        if reply.outcome == "cancelled" and pull.state != "open":
            words = f"This pull request was {pull.state}, so I stopped working on it."
        if len(words) > MAX_COMMENT:
            words, ours = words[:MAX_COMMENT], f"The answer was too long to post whole. {ours}"
        ours = inert(ours)
        if reply.outcome != "completed" and pull.state == "open":
            ours = f"{ours} Mention {as_code(f'@{self.our_name}')} to try again.".strip()
        return f"{inert(words)}\n\n---\n{ours}" if ours else inert(words)
