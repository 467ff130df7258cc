"""What we know of a scope's copy. It is kept beside the copy, where no command can change it."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from connector_codex import locks
from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.state import write_whole


class Footing(BaseModel, frozen=True, defer_build=True):
    """Where a copy stands. Each commit has a tree beside it: its files as a copy shows them, with
    the operator's uncommitted work. What differs from that tree is the scope's own.
    """

    fork: str
    """The project's commit that the work builds on."""
    origin: str
    base: str
    """That, and the work which is on the branch."""
    start: str
    quiet: tuple[str, ...]
    """Where such a tree differs from its commit though nobody has made a change."""


class Move(BaseModel, frozen=True, defer_build=True):
    """A change to the copy that has been decided. Making it twice does no harm."""

    before: str
    after: str
    """Two trees, of just the files that change."""
    head: str
    had: str
    """A commit that the copy is known to have."""


class Record(BaseModel, defer_build=True):
    workspace: str
    footing: Footing | None = None
    pending: Move | None = None
    branch: str | None = None
    tip: str | None = None
    """The branch's commit when we last wrote or read it."""
    applied: str | None = None
    """The tree that was last put into the operator's folder."""
    edited: bool = False
    """Whether files differed from `start` when we last looked."""
    credits: list[str] = []
    """Who asked for the work that is not committed yet."""
    people: list[str] = []
    extras: dict[str, str] = {}
    size: int = 0
    """Bytes of the copy that came from the project."""


@dataclass(frozen=True)
class Shelf:
    """Where one scope's things are in the state folder."""

    state: Path
    scope: str

    @property
    def copy(self) -> Path:
        return self.state / "copies" / self.scope

    @property
    def history(self) -> Path:
        """Holds its own `.git` for a shared folder."""
        return self.state / "histories" / self.scope

    @property
    def home(self) -> Path:
        return self.state / "scratch" / self.scope

    @property
    def temp(self) -> Path:
        return self.state / "tmp" / self.scope

    @property
    def notes(self) -> Path:
        return self.state / "records" / self.scope

    def read(self) -> Record | None:
        path = self.notes / "record.json"
        try:
            return Record.model_validate(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except ValueError as error:
            remedy = "Restore it, or delete it. The copy's files stay either way."
            raise SetupError(f"{path} is damaged", remedy) from error

    def write(self, record: Record) -> None:
        with writing(self.notes):
            write_whole(self.notes / "record.json", json.dumps(record.model_dump()))

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """`cotal-codex apply` is another process."""
        with writing(self.notes):
            lock = await locks.wait_to_claim(self.notes / "lock")
        with lock:
            yield
