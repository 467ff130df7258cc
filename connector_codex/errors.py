"""The error that an operator can do something about, and finding it among a task group's."""


class SetupError(Exception):
    """The peer cannot run as configured. The text is one line: the cause, then the next step."""


def first_of(error: BaseException) -> BaseException:
    """What went wrong, out of the groups that task groups wrap it in."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
