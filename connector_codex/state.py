"""The state folder: what one peer keeps between runs, and the lock that makes it one peer's."""

import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from connector_codex import locks
from connector_codex.errors import SetupError


def _token() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Identity:
    """Kept apart from the journal, so that a new journal keeps the inbox and the reply ids."""

    actor: str
    lifecycle_uid: str
    secret: str = field(repr=False)


@dataclass(frozen=True)
class StateFolder:
    path: Path

    @property
    def journal(self) -> Path:
        return self.path / "journal.sqlite"

    @property
    def socket(self) -> Path:
        return self.path / "control.sock"

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A short way to the socket. An address has about 100 bytes, and the folder may be deep."""
        with tempfile.TemporaryDirectory(prefix="cotal-codex-", dir="/tmp") as private:
            (link := Path(private, "state")).symlink_to(self.path.absolute())
            yield str(link / self.socket.name)

    @property
    def events(self) -> Path:
        """The frames that the event plane still owes its readers."""
        return self.path / "events.json"

    @property
    def _lock(self) -> Path:
        return self.path / "peer.lock"

    def create(self) -> None:
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            self.path.chmod(0o700)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder for this process. The kernel lets go when the process dies."""
        self.create()
        with self._explained():
            if not (file := locks.claim(self._lock)):
                time.sleep(0.1)  # `in_use` holds the lock for an instant.
                file = locks.claim(self._lock)
        if file is None:
            raise SetupError(
                f"Another peer is already running on {self.path}. "
                "Stop it, or give this one its own --name or --state-dir."
            )
        with file:
            yield

    def in_use(self) -> bool:
        with self._explained():
            return locks.read_claimed(self._lock) is not None

    def identity(self) -> Identity:
        """This peer's identity, drawn on first use."""
        path = self.path / "identity.json"
        with self._explained():
            if not path.exists():
                drawn = Identity(_token(), _token(), _token())
                write_whole(path, json.dumps(asdict(drawn)), durably=True)
            try:
                return Identity(**json.loads(path.read_bytes()))
            except (TypeError, ValueError) as error:
                raise SetupError(
                    f"{path} is damaged. Restore it, or delete it to join as a new peer."
                ) from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot use the state folder {self.path}: {error.strerror}. "
                "Mend that, or choose another with --state-dir."
            ) from error


def write_whole(path: Path, content: str | bytes, *, durably: bool = False) -> None:
    """Readers, and the next start after a crash, see the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.touch(mode=0o600)
    with draft.open("wb") as file:
        file.write(os.fsencode(content))
        if durably:  # Through a power cut too.
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)
