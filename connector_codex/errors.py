"""The error that an operator can do something about."""


class SetupError(Exception):
    """The peer cannot run as configured. The text is one line: the cause, then the next step."""
