"""What a call to the app-server can raise."""


class AppServerError(Exception):
    """A call did not do what was asked."""


class Refused(AppServerError):
    """Codex answered with an error, and is still there."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class RolloutGone(Refused):
    """The thread cannot go on: Codex has no record of it, or it is bound to another provider."""


class Gone(AppServerError):
    """The process has ended. Whether it acted on the call is unknown."""
