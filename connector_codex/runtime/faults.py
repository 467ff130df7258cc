"""Set-up errors whose cause and remedy `doctor` can show apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from connector_codex.errors import SetupError


class Fault(SetupError):
    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = " ".join(cause.split()).rstrip(".")
        self.remedy = remedy
        super().__init__(f"{self.cause}. {remedy}")


class LoggedOut(Fault):
    """There is no login, key or provider for Codex to reach a model with."""


class BadProfile(Fault):
    """The model settings, from the operator's `config.toml` or from `--opt`, cannot be used."""


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a failure to write to the state folder as something that the operator can mend."""
    try:
        yield
    except OSError as error:
        raise Fault(
            f"Cannot write to {folder}: {error.strerror}", "Check the disk and --state-dir."
        ) from error
