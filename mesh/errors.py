"""What can go wrong, named for what the caller does next. Every text is one line."""


class MeshError(Exception):
    """The root of this package's errors."""


class Invalid(MeshError):
    """A name, link, file or setting is wrong. Correct it."""


class Unreachable(MeshError):
    """No broker could be dialled."""


class Denied(MeshError):
    """The credentials do not allow it. Trying again will not help."""


class TooLarge(MeshError):
    """The message exceeds the broker's limit. Split it."""


class Unavailable(MeshError):
    """The broker cannot do it now, or did not say whether it did. Retry with the same id."""


class Disconnected(Unavailable):
    """The connection ended. The next one is already being dialled."""


class NoResponders(Unavailable):
    """Nothing listens on the subject: a stream, a consumer or the daemon is missing."""


class NotFound(Unavailable):
    """JetStream has no such stream, consumer or message."""
