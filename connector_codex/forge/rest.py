"""The calls and the JSON that GitHub and Gitea have in common."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from datetime import datetime
from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from connector_codex.forge.api import Api
from connector_codex.forge.interface import Access, Check, Comment, PullRequest, PullState, User

MAX_PAGES = 100
"""The most pages of one list that are read."""

_DELETED_USER = User(-1, "ghost")
_SAME_MOMENT = 5
"""Seconds by which a review's own comments may be dated after it."""


class Json(BaseModel, frozen=True, defer_build=True):
    """The base of the shapes of replies. Fields that we do not use are dropped."""


class _Permissions(Json, frozen=True):
    push: bool = False
    admin: bool = False


class RepositoryJson(Json, frozen=True):
    id: int
    permissions: _Permissions = _Permissions()


class PermissionJson(Json, frozen=True):
    permission: str

    @property
    def may_write(self) -> bool:
        return self.permission in ("write", "admin", "owner")


class _Branch(Json, frozen=True):
    ref: str
    sha: str
    repo: RepositoryJson | None = None


class PullJson(Json, frozen=True):
    number: int
    html_url: str
    state: Literal["open", "closed"]
    merged_at: datetime | None = None
    updated_at: datetime
    head: _Branch
    base: _Branch

    def is_from(self, branch: str) -> bool:
        """Whether it comes from this branch, and not from a fork's of the same name."""
        head, base = self.head.repo, self.base.repo
        return self.head.ref == branch and bool(head and base and head.id == base.id)

    def parsed(self) -> PullRequest:
        state: PullState = "merged" if self.merged_at else self.state
        updated_at = self.updated_at.timestamp()
        return PullRequest(
            self.number, self.html_url, state, self.head.sha, self.base.ref, updated_at
        )


class _Authored(Json, frozen=True):
    id: int
    user: User | None = None
    body: str | None = None

    @property
    def author(self) -> User:
        return self.user or _DELETED_USER


class CommentJson(_Authored, frozen=True):
    created_at: datetime

    def parsed(self, kind: str = "comment", **more: Any) -> Comment:
        at, body = self.created_at.timestamp(), self.body or ""
        return Comment(id=f"{kind}-{self.id}", author=self.author, body=body, at=at, **more)


class LineCommentJson(CommentJson, frozen=True):
    pull_request_review_id: int | None = None
    path: str
    diff_hunk: str = ""
    line: int | None = None
    position: int | None = None


class ReviewJson(_Authored, frozen=True):
    state: str
    submitted_at: datetime | None = None
    updated_at: datetime | None = None
    dismissed: bool = False
    comments_count: int = 0

    @property
    def at(self) -> float:
        """When it was submitted. Gitea's `submitted_at` is when its draft was begun."""
        date = self.updated_at or self.submitted_at
        return date.timestamp() if date else 0

    @property
    def is_dismissed(self) -> bool:
        return self.dismissed or self.state == "DISMISSED"

    def includes(self, comment: LineCommentJson) -> bool:
        """Gitea also files each reply, whoever wrote it, under the review that it answers."""
        is_later = comment.created_at.timestamp() > self.at + _SAME_MOMENT
        return comment.author == self.author and not is_later


class RestForge(ABC):
    """The base of both forges. A subclass supplies its paging, reviews, writers and checks."""

    asks_for_changes: ClassVar[str]
    """The state of a review that does."""
    latest_first: ClassVar[dict[str, str]]
    """The query that sorts pull requests by their last update."""

    def __init__(self, api: Api, repository: str) -> None:
        self.repository = repository
        self._api = api
        self._path = f"/repos/{repository}"
        self._account: User | None = None

    @property
    def allowance_left(self) -> float:
        return self._api.allowance_left

    async def aclose(self) -> None:
        await self._api.aclose()

    async def account(self) -> User:
        self._account = self._account or await self._api.get(User, "/user")
        return self._account

    async def access(self) -> Access:
        account = await self.account()
        return Access(account, (await self._api.get(RepositoryJson, self._path)).permissions.push)

    async def pull_request(self, number: int) -> PullRequest:
        return (await self._api.get(PullJson, f"{self._path}/pulls/{number}")).parsed()

    async def updated_since(self, moment: float | None) -> list[PullRequest]:
        found: list[PullRequest] = []
        listing = self._pages(list[PullJson], "/pulls", state="all", **self.latest_first)
        async with aclosing(listing) as pages:
            async for page in pages:
                found += (each.parsed() for each in page)
                if moment is None or not found or found[-1].updated_at < moment:
                    break
        return found

    async def find(self, branch: str) -> PullRequest | None:
        head = f"{self.repository.partition('/')[0]}:{branch}"  # Gitea ignores this filter.
        pulls = await self._all(list[PullJson], "/pulls", state="open", head=head)
        return next((each.parsed() for each in pulls if each.is_from(branch)), None)

    async def open(self, branch: str, base: str, title: str, body: str) -> PullRequest:
        fields = {"head": branch, "base": base, "title": title, "body": body}
        return (await self._api.post(PullJson, f"{self._path}/pulls", **fields)).parsed()

    async def discussion(self, number: int) -> list[Comment]:
        reviews, on_lines = await self._reviews(number)
        said = [*await self.comments(number), *self._published(reviews, on_lines)]
        return sorted(said, key=lambda comment: comment.at)

    async def comment(self, number: int, body: str) -> None:
        await self._api.post(CommentJson, f"{self._path}/issues/{number}/comments", body=body)

    async def end_of_log(self, check: Check) -> str:
        return ""

    @abstractmethod
    async def comments(self, number: int) -> list[Comment]: ...

    @abstractmethod
    async def _reviews(self, number: int) -> tuple[list[ReviewJson], list[LineCommentJson]]:
        """Return the reviews, the oldest first, and all their comments on lines."""

    @abstractmethod
    def _pages(self, shape: type[Any], path: str, **query: str) -> AsyncGenerator[Any]:
        """Yield the body of each page of one of the repository's lists."""

    async def _all(self, shape: type[list[Any]], path: str, **query: str) -> list[Any]:
        return [item async for page in self._pages(shape, path, **query) for item in page]

    def _published(
        self, reviews: Sequence[ReviewJson], on_lines: Iterable[LineCommentJson]
    ) -> Iterator[Comment]:
        """Yield what the reviews say, apart from those that are pending or dismissed."""
        approved = {each.author: each.id for each in reviews if each.state == "APPROVED"}
        submitted = {each.id: each for each in reviews if each.state != "PENDING"}

        def asks(review: ReviewJson) -> bool:
            is_withdrawn = approved.get(review.author, 0) > review.id
            return review.state == self.asks_for_changes and not is_withdrawn

        for review in submitted.values():
            if not review.is_dismissed and (review.body or asks(review)):
                yield Comment(
                    id=f"review-{review.id}",
                    author=review.author,
                    body=review.body or "",
                    at=review.at,
                    asks_for_changes=asks(review),
                )
        for each in on_lines:
            parent = submitted.get(each.pull_request_review_id or 0)
            if parent and not (parent.is_dismissed and parent.includes(each)):
                yield each.parsed(
                    "line",
                    asks_for_changes=parent.includes(each) and asks(parent),
                    path=each.path,
                    line=self._line_of(each),
                    hunk=each.diff_hunk,
                )

    def _line_of(self, comment: LineCommentJson) -> int | None:
        return comment.line


def from_status(context: str, state: str, description: str | None) -> Check:
    """Return the check that a commit status stands for."""
    match state:
        case "pending":
            return Check(context, "running")
        case "success":
            return Check(context, "passed")
        case "failure" | "error":
            return Check(context, "failed", description or "")
    return Check(context, "skipped")
