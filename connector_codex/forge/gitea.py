"""Gitea."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar
from urllib.parse import quote

from connector_codex.forge.interface import Access, Check, Comment, ForgeRefused, User
from connector_codex.forge.rest import (
    MAX_PAGES,
    CommentJson,
    Json,
    LineCommentJson,
    PermissionJson,
    RepositoryJson,
    RestForge,
    ReviewJson,
    from_status,
)


class _Limits(Json, frozen=True):
    max_response_items: int


class _Team(Json, frozen=True):
    id: int
    units_map: dict[str, str] | None = None

    @property
    def may_write(self) -> bool:
        return PermissionJson(permission=(self.units_map or {}).get("repo.code", "")).may_write


class _Event(Json, frozen=True):
    type: str
    review_id: int = 0


class _Status(Json, frozen=True):
    context: str
    status: str
    description: str | None = None


class _Statuses(Json, frozen=True):
    statuses: list[_Status] | None = None


class Gitea(RestForge):
    asks_for_changes = "REQUEST_CHANGES"
    latest_first: ClassVar = {"sort": "recentupdate"}

    _page_size: int | None = None

    async def access(self) -> Access:
        access = await super().access()
        is_admin = (await self._api.get(RepositoryJson, self._path)).permissions.admin
        knows_writers = is_admin or all(team.may_write for team in await self._teams())
        return replace(access, knows_writers=knows_writers)

    async def may_write(self, user: User) -> bool | None:
        """Only an admin may ask that. Others can list the possible assignees.

        Those are the writers and, in an organisation, also the teams that may only read. A team's
        members are shown only to each other.
        """
        path = f"{self._path}/collaborators/{quote(user.login, safe='')}/permission"
        with suppress(ForgeRefused):
            return (await self._api.get(PermissionJson, path)).may_write
        if user not in await self._api.get(list[User], f"{self._path}/assignees"):
            return False
        teams = await self._teams()
        if all(team.may_write for team in teams):
            return True
        for team in teams:
            if team.may_write:
                with suppress(ForgeRefused):
                    await self._api.get(User, f"/teams/{team.id}/members/{quote(user.login)}")
                    return True
        return None

    async def comments(self, number: int) -> list[Comment]:
        path = f"{self._path}/issues/{number}/comments"  # This list has no pages.
        return [each.parsed() for each in await self._api.get(list[CommentJson], path)]

    async def checks(self, commit: str) -> list[Check]:
        return [
            from_status(each.context, each.status, each.description)
            async for page in self._pages(_Statuses, f"/commits/{commit}/status")
            for each in page.statuses or ()
        ]

    async def _teams(self) -> list[_Team]:
        try:
            return await self._api.get(list[_Team], f"{self._path}/teams")
        except ForgeRefused as refusal:
            if refusal.status == 405:  # A person owns the repository.
                return []
            return [_Team(id=0)]  # For all that we know, there is a team of readers.

    async def _reviews(self, number: int) -> tuple[list[ReviewJson], list[LineCommentJson]]:
        reviews: list[ReviewJson] = await self._all(list[ReviewJson], f"/pulls/{number}/reviews")
        if any(review.dismissed for review in reviews):
            reviews = await self._with_true_dismissals(number, reviews)
        on_lines = []
        for review in reviews:
            if review.comments_count and review.state != "PENDING":
                path = f"{self._path}/pulls/{number}/reviews/{review.id}/comments"
                on_lines += await self._api.get(list[LineCommentJson], path)
        return reviews, on_lines

    async def _with_true_dismissals(
        self, number: int, reviews: list[ReviewJson]
    ) -> list[ReviewJson]:
        """Gitea also calls a review dismissed once its author has written another.

        The timeline names those that a person dismissed, which takes their forerunners along.
        """
        events = await self._api.get(list[_Event], f"{self._path}/issues/{number}/timeline")
        by_hand = {event.review_id for event in events if event.type == "dismiss_review"}
        last = {each.author: each.id for each in reviews if each.dismissed and each.id in by_hand}
        return [
            each.model_copy(update={"dismissed": each.id <= last.get(each.author, 0)})
            if each.dismissed
            else each
            for each in reviews
        ]

    async def _pages(self, shape: type[Any], path: str, **query: str) -> AsyncGenerator[Any]:
        """A short page need not be the last, since others' pending reviews are left out of it."""
        if self._page_size is None:
            limits = await self._api.get(_Limits, "/settings/api")
            self._page_size = min(50, limits.max_response_items)
        for number in range(1, MAX_PAGES + 1):
            paging = {**query, "limit": str(self._page_size), "page": str(number)}
            page = await self._api.page(shape, self._api.url(f"{self._path}{path}", paging))
            yield page.body
            if number * self._page_size >= (page.total or 0):
                return

    def _line_of(self, comment: LineCommentJson) -> int | None:
        return comment.position or None
