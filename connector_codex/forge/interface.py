"""What the host may ask of a forge, and the values that it gets back."""

from dataclasses import dataclass
from typing import Literal, Protocol

from connector_codex.errors import SetupError

PullState = Literal["open", "closed", "merged"]


class ForgeError(SetupError):
    """A call to the forge has failed. The text holds no token, and may be shown to a sender."""


class ForgeAway(ForgeError):
    """The same call may work later. If it was a write, it may have been carried out."""

    def __init__(self, cause: str, remedy: str = "Try again later.", *, wait: float = 0) -> None:
        super().__init__(cause, remedy)
        self.wait = wait
        """The seconds for which the forge has asked to be left alone."""


class TokenRefused(ForgeAway):
    """The token is wrong, revoked or expired, so nothing works until the operator replaces it."""


class ForgeRefused(ForgeError):
    """The forge has understood this one call, and will not carry it out."""

    def __init__(self, cause: str, remedy: str, *, status: int) -> None:
        super().__init__(cause, remedy)
        self.status = status


@dataclass(frozen=True)
class User:
    id: int
    login: str


@dataclass(frozen=True)
class Access:
    """What the token can do in the repository."""

    account: User
    may_write: bool
    knows_writers: bool = True
    """Whether it can tell of everyone whether they may write."""


@dataclass(frozen=True)
class PullRequest:
    number: int
    url: str
    state: PullState
    head: str
    """The commit at the tip of its branch."""
    base: str
    """The name of the branch that it would be merged into."""
    updated_at: float


@dataclass(frozen=True, kw_only=True)
class Comment:
    """One thing that someone has published on a pull request: a comment, or a review's summary."""

    id: str
    """A name that no other comment of the pull request has, and that an edit does not change."""
    author: User
    body: str
    """Markdown, as it was typed."""
    at: float
    asks_for_changes: bool = False
    """Whether it is part of its author's request for changes, and that request still stands."""
    path: str | None = None
    line: int | None = None
    hunk: str = ""
    """For a comment on a line, the diff up to that line."""


@dataclass(frozen=True)
class Check:
    name: str
    state: Literal["running", "passed", "failed", "skipped"]
    summary: str = ""
    job: int | None = None
    """The id under which the forge keeps its log, if it does."""


class Forge(Protocol):
    """One repository on a forge. Every call can raise `ForgeError`."""

    repository: str
    """`OWNER/NAME`."""

    @property
    def allowance_left(self) -> float:
        """The part, from 0 to 1, of our share of the hourly rate limit that is still unspent."""

    async def aclose(self) -> None: ...

    async def account(self) -> User:
        """Return whose token it is."""

    async def access(self) -> Access: ...

    async def may_write(self, user: User) -> bool | None:
        """Return whether the user may push to the repository, or None if the forge will not say."""

    async def pull_request(self, number: int) -> PullRequest: ...

    async def updated_since(self, moment: float | None) -> list[PullRequest]:
        """Return at least the pull requests whose `updated_at` is that late, the latest first.

        With no moment, it returns the latest few.
        """

    async def find(self, branch: str) -> PullRequest | None:
        """Return the open pull request from this branch of the repository, if there is one."""

    async def open(self, branch: str, base: str, title: str, body: str) -> PullRequest: ...

    async def discussion(self, number: int) -> list[Comment]:
        """Return all that is published there, the oldest first, without dismissed reviews."""

    async def comments(self, number: int) -> list[Comment]:
        """Return only the comments that belong to no review."""

    async def comment(self, number: int, body: str) -> None: ...

    async def checks(self, commit: str) -> list[Check]:
        """Return the latest result of each check."""

    async def end_of_log(self, check: Check) -> str:
        """Return the last lines of a check's log, or "" if the forge gives none."""
