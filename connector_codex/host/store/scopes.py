"""What the journal keeps of each scope: its thread, repairs, last cancel and loop count."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass

from pydantic import TypeAdapter

from connector_codex.host.conversation.repair_steps import RepairStep
from connector_codex.host.request import ScopeId
from connector_codex.host.store.database import Database


@dataclass(frozen=True)
class SavedThread:
    """What is known of a scope's thread. The fields are the columns of `threads`, in order."""

    id: str | None = None
    cwd: str | None = None
    has_history: bool = False
    """Whether the thread has read an input. Until then Codex keeps nothing that could be lost."""
    instructions: str | None = None
    """A digest of the instructions that the thread was last shown."""
    tools: str | None = None
    """A digest of the tools that were on offer when the thread was last opened."""
    chosen_model: str | None = None
    model: str | None = None
    tokens: int | None = 0
    """Codex's last count for the thread. A revert lowers that, and Codex does not say how far."""
    cancel_untold: bool = False
    """Whether the thread holds cancelled work, and the model has yet to read that."""
    last_active: float = 0
    context: int = 0
    """The tokens in the last call that the provider accepted."""
    reverts: int = 0
    rollout: str | None = None
    """The file that holds the thread's history. It only grows."""
    rollout_size: int = 0
    effort: str | None = None

    def afresh(self) -> "SavedThread":
        """Return what the scope keeps when it is to have a new thread."""
        return SavedThread(
            cwd=self.cwd,
            chosen_model=self.chosen_model,
            model=self.model,
            effort=self.effort,
            last_active=self.last_active,
        )


@dataclass(frozen=True)
class Threads:
    """Each scope's `SavedThread`."""

    _db: Database

    def of(self, scope: ScopeId) -> SavedThread:
        row = self._db.one("SELECT * FROM threads WHERE scope = ?", str(scope))
        return SavedThread(*row[1:]) if row else SavedThread()

    def save(self, scope: ScopeId, thread: SavedThread) -> None:
        values = (str(scope), *astuple(thread))
        self._db.write(f"REPLACE INTO threads VALUES ({', '.join('?' * len(values))})", *values)

    def all(self) -> Iterator[tuple[ScopeId, SavedThread]]:
        """Yield each scope with its thread, the most recently active first."""
        rows = self._db.all("SELECT * FROM threads ORDER BY last_active DESC")
        return ((ScopeId.parse(scope), SavedThread(*rest)) for scope, *rest in rows)


@dataclass(frozen=True)
class RepairState:
    """How far the repair of a thread has got. The journal stores it as JSON, by field name."""

    strikes: int = 0
    """The number of requests in a row that no repair step could help."""
    spoiled: RepairStep | None = None
    """If failed turns are to be dropped, the repair step that they make way for."""
    cut_before: str | None = None
    """The first turn to be dropped, once that is known."""
    cut_short: str | None = None
    """The id of a thread whose file has lost its end."""
    recap: tuple[str, ...] = ()
    """What the thread has lost, as text. It is kept until a turn that has read it is answered."""
    recap_was_read: bool = False
    trial: RepairStep | None = None
    """The step that started a new thread, until the provider has answered that thread."""
    former: SavedThread | None = None
    """The thread that the new one replaced, until it is restored or deleted."""
    former_recap: tuple[str, ...] = ()


@dataclass(frozen=True)
class RepairStates:
    """Each scope's `RepairState`. A thread that needs no repair has no row."""

    _db: Database

    def of(self, scope: ScopeId) -> RepairState:
        row = self._db.one("SELECT body FROM health WHERE scope = ?", str(scope))
        return TypeAdapter(RepairState).validate_json(row[0]) if row else RepairState()

    def save(self, scope: ScopeId, state: RepairState) -> None:
        if state == RepairState():
            self._db.write("DELETE FROM health WHERE scope = ?", str(scope))
        else:
            body = json.dumps(asdict(state))
            self._db.write("REPLACE INTO health VALUES (?, ?)", str(scope), body)


@dataclass(frozen=True)
class CancelTimes:
    """When the broker stored each scope's last `/cancel`."""

    _db: Database

    def last(self, scope: ScopeId) -> float:
        row = self._db.one("SELECT at FROM cancels WHERE scope = ?", str(scope))
        return float(row[0]) if row else 0

    def save(self, scope: ScopeId, at: float) -> None:
        self._db.write("REPLACE INTO cancels VALUES (?, ?)", str(scope), at)


@dataclass(frozen=True)
class LoopCount:
    """A scope's run of turns that only agents prompted, and that did no work."""

    idle_turns: int = 0
    paused: bool = False
    heard_at: float = 0


@dataclass(frozen=True)
class LoopCounts:
    """Each scope's `LoopCount`."""

    _db: Database

    def of(self, scope: ScopeId) -> LoopCount:
        row = self._db.one("SELECT * FROM loops WHERE scope = ?", str(scope))
        return LoopCount(*row[1:]) if row else LoopCount()

    def save(self, scope: ScopeId, count: LoopCount) -> None:
        self._db.write("REPLACE INTO loops VALUES (?, ?, ?, ?)", str(scope), *astuple(count))
