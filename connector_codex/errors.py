"""The error that an operator can do something about, and finding it among a task group's."""

from collections.abc import Iterator
from contextlib import contextmanager


class SetupError(Exception):
    """Something that a user can mend. The text is one line: the cause, then the next step."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        self.cause = " ".join(cause.split()).rstrip(".") if remedy else cause
        self.remedy = remedy
        super().__init__(f"{self.cause}. {remedy}" if remedy else cause)


def first_of(error: BaseException) -> BaseException:
    """Take the first error out of the groups that task groups wrap it in."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@contextmanager
def ungrouped() -> Iterator[None]:
    """Raise a task group's first error by itself, so that callers need no `except*`."""
    try:
        yield
    except ExceptionGroup as group:
        cause = first_of(group)
        raise cause from cause.__cause__
