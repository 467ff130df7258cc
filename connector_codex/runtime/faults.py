"""Set-up errors that a caller tells from the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from connector_codex.errors import SetupError


class LoggedOut(SetupError):
    """There is no login, key or provider for Codex to reach a model with."""


class BadProfile(SetupError):
    """The model settings, from the operator's `config.toml` or from `--opt`, cannot be used."""


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a failure to write to the state folder as something that the operator can mend."""
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"Cannot write to {folder}: {error.strerror}", "Check the disk and --state-dir."
        ) from error
