"""GitHub, and GitHub Enterprise."""

import re
from collections.abc import AsyncGenerator
from typing import Any, ClassVar
from urllib.parse import quote

from connector_codex.forge.interface import Check, Comment, ForgeError, ForgeRefused, User
from connector_codex.forge.rest import (
    MAX_PAGES,
    CommentJson,
    Json,
    LineCommentJson,
    PermissionJson,
    RestForge,
    ReviewJson,
    from_status,
)

LOG_BYTES = 200_000
"""How much of a log's end is searched for the step that failed."""

_TIMESTAMP = re.compile(r"^\ufeff?\d{4}-\d\d-\d\dT[\d:.]+Z ", re.MULTILINE)
_UP_TO_THE_LAST_ERROR = re.compile(r".*^##\[error\][^\n]*", re.DOTALL | re.MULTILINE)


class _Output(Json, frozen=True):
    title: str | None = None
    summary: str | None = None


class _App(Json, frozen=True):
    slug: str | None = None


class _CheckRun(Json, frozen=True):
    id: int
    name: str
    conclusion: str | None = None
    output: _Output = _Output()
    app: _App | None = None

    def parsed(self) -> Check:
        summary = "\n".join(filter(None, [self.output.title, self.output.summary]))
        job = self.id if self.app and self.app.slug == "github-actions" else None
        match self.conclusion:
            case None:
                return Check(self.name, "running")
            case "success":
                return Check(self.name, "passed")
            case "failure" | "timed_out":
                return Check(self.name, "failed", summary, job)
        return Check(self.name, "skipped")


class _CheckRuns(Json, frozen=True):
    check_runs: list[_CheckRun]


class _Status(Json, frozen=True):
    context: str
    state: str
    description: str | None = None


class _Statuses(Json, frozen=True):
    statuses: list[_Status]


class GitHub(RestForge):
    asks_for_changes = "CHANGES_REQUESTED"
    latest_first: ClassVar = {"sort": "updated", "direction": "desc"}

    async def may_write(self, user: User) -> bool | None:
        path = f"{self._path}/collaborators/{quote(user.login, safe='')}/permission"
        try:
            return (await self._api.get(PermissionJson, path)).may_write
        except ForgeRefused as refusal:
            return False if refusal.status == 404 else None

    async def comments(self, number: int) -> list[Comment]:
        comments = await self._all(list[CommentJson], f"/issues/{number}/comments")
        return [each.parsed() for each in comments]

    async def checks(self, commit: str) -> list[Check]:
        checks: list[Check] = []
        async for page in self._pages(_CheckRuns, f"/commits/{commit}/check-runs"):
            checks += (run.parsed() for run in page.check_runs)
        async for page in self._pages(_Statuses, f"/commits/{commit}/status"):
            checks += (from_status(s.context, s.state, s.description) for s in page.statuses)
        return checks

    async def end_of_log(self, check: Check) -> str:
        if check.job is None:
            return ""
        try:
            log = await self._api.tail(f"{self._path}/actions/jobs/{check.job}/logs", LOG_BYTES)
        except ForgeError:  # It may have expired, or the token may not read Actions.
            return ""
        log = _TIMESTAMP.sub("", log)
        # The clean-up steps that follow a failure can be longer than all that the model is shown.
        return found[0] if (found := _UP_TO_THE_LAST_ERROR.match(log)) else log

    async def _reviews(self, number: int) -> tuple[list[ReviewJson], list[LineCommentJson]]:
        if not (reviews := await self._all(list[ReviewJson], f"/pulls/{number}/reviews")):
            return [], []
        return reviews, await self._all(list[LineCommentJson], f"/pulls/{number}/comments")

    async def _pages(self, shape: type[Any], path: str, **query: str) -> AsyncGenerator[Any]:
        url = self._api.url(f"{self._path}{path}", {**query, "per_page": 100})
        for _ in range(MAX_PAGES):
            page = await self._api.page(shape, url)
            yield page.body
            if not page.following:
                return
            url = page.following
