"""The state folder: what one peer keeps between runs, and the lock that makes it one peer's."""

import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from connector_codex import locks
from connector_codex.errors import SetupError
from connector_codex.settings import CodexSettings

_SAVED_SETTINGS = {
    *("workspace", "workspace_mode", "base", "allow_refs", "include", "codex_bin", "codex_home"),
    *("max_disk", "max_memory", "secrets", "trusted", "remote"),
}
"""The fields of `CodexSettings` that are saved. None holds a secret: `secrets` has only paths."""


def _token() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class PeerIdentity:
    """Who a peer is. It is not in the journal, so a new journal keeps the inbox and reply ids."""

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
    def backlog(self) -> Path:
        """The list of DMs that are acked but not yet answered."""
        return self.path / "backlog"

    @property
    def socket(self) -> Path:
        return self.path / "control.sock"

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """Yield a short path to the socket, since an address holds only about 100 bytes."""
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

    def identity(self) -> PeerIdentity:
        """Return this peer's identity, which is drawn on first use."""
        path = self.path / "identity.json"
        with self._explained():
            if not path.exists():
                drawn = PeerIdentity(_token(), _token(), _token())
                write_whole(path, json.dumps(asdict(drawn)), durably=True)
            try:
                return PeerIdentity(**json.loads(path.read_bytes()))
            except (TypeError, ValueError) as error:
                raise SetupError(
                    f"{path} is damaged. Restore it, or delete it to join as a new peer."
                ) from error

    def save_settings(self, settings: CodexSettings) -> None:
        """Record what `apply`, `prune` and `attach` need, so that they take no flags for it."""
        saved = {name: getattr(settings, name) for name in sorted(_SAVED_SETTINGS)}
        write_whole(self._settings, json.dumps(saved, default=str, indent=2), durably=True)
        self._old_protected_paths.unlink(missing_ok=True)

    def load_settings(self, defaults: CodexSettings) -> CodexSettings:
        """Lay the saved settings over `defaults`. A path that either protects stays protected."""
        settings = replace(defaults, state_dir=self.path)
        for path in (self._old_protected_paths, self._settings):
            saved = self._read_settings(path)
            for name in ("secrets", "trusted"):
                saved[name] = tuple(dict.fromkeys((*getattr(settings, name), *saved.get(name, ()))))
            settings = replace(settings, **saved)
        return settings

    def saved_workspace(self) -> Path | None:
        return self._read_settings(self._settings).get("workspace")

    @property
    def _settings(self) -> Path:
        return self.path / "settings.json"

    @property
    def _old_protected_paths(self) -> Path:
        """The file in which 0.2.0 saved `secrets` and `trusted`. The next start replaces it."""
        return self.path / "guarded.json"

    def _read_settings(self, path: Path) -> dict[str, Any]:
        types = get_type_hints(CodexSettings)
        with self._explained():
            try:
                saved = TypeAdapter(dict[str, Any]).validate_python(json.loads(path.read_bytes()))
                return {
                    name: TypeAdapter(types[name]).validate_python(value)
                    for name, value in saved.items()
                    if name in _SAVED_SETTINGS and value is not None
                }
            except FileNotFoundError:
                return {}
            except ValueError as error:
                raise SetupError(f"{path} is damaged", "Start the peer once to mend it.") from error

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
    """Replace a file in one step, so that a reader or a crash finds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.touch(mode=0o600)
    with draft.open("wb") as file:
        file.write(os.fsencode(content))
        if durably:  # Through a power cut too.
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)
    if durably:  # The rename is safe only once the folder is flushed.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
