"""What can happen to a conversation."""

from dataclasses import dataclass, field

from connector_codex.app_server import Item, PastTurn, PromptBlocked, TurnCompleted, TurnStarted
from connector_codex.host.conversation.faults import Fault
from connector_codex.host.conversation.repair_steps import ThreadHistory
from connector_codex.host.conversation.state import Jobs
from connector_codex.host.request import Request
from connector_codex.protocol import Outcome

# From the mesh


@dataclass(frozen=True)
class Arrived:
    """Messages, and commands that wait their turn."""

    jobs: Jobs


@dataclass(frozen=True)
class Cancelled:
    by: Request


@dataclass(frozen=True)
class CancelDated:
    """The broker's copy of a cancel that we heard as it happened."""

    at: float


@dataclass(frozen=True)
class StatusAsked:
    request: Request


# From Codex, and from the rest of the peer


@dataclass(frozen=True)
class ItemProduced:
    turn: str
    item: Item


@dataclass(frozen=True)
class CodexDied:
    """The app-server is gone, and with it any turn and any command."""


@dataclass(frozen=True)
class AccountRestored:
    pass


@dataclass(frozen=True)
class OverBudget:
    payer: str | None
    """None if it is the whole peer's budget that is spent."""
    reason: str

    def hands_back(self, request: Request) -> bool:
        """Another holder of the role has a budget of its own."""
        return self.payer is None and request.asker.is_anycast


@dataclass(frozen=True)
class Interrupted:
    """By the operator, who was shown this turn."""

    turn: str


@dataclass(frozen=True)
class UnloadWanted:
    """Too many scopes hold a thread that they are not using, and this is the oldest."""


# What comes of an effect


@dataclass(frozen=True)
class SlotGranted:
    pass


@dataclass(frozen=True)
class OverHourlyLimit:
    reason: str


@dataclass(frozen=True)
class AccountDown:
    """The account is down, and another scope is finding out whether it still is."""

    fault: Fault


@dataclass(frozen=True)
class PastTurnsRead:
    turns: tuple[PastTurn, ...]


@dataclass(frozen=True)
class Prepared:
    thread: str
    note: str = ""
    """What the model should know of the files."""
    history: ThreadHistory = field(default_factory=ThreadHistory)


@dataclass(frozen=True)
class InputAccepted:
    turn: str | None
    """The one that took the input. Codex does not name a compaction's."""


@dataclass(frozen=True)
class ChangesCollected:
    changed_files: bool = False


@dataclass(frozen=True)
class CommandDone:
    text: str
    outcome: Outcome = "completed"


@dataclass(frozen=True)
class CommandNeedsModel:
    """A command has left work for the model."""

    task: str


@dataclass(frozen=True)
class Done:
    ended_commands: bool = False


@dataclass(frozen=True)
class Failed:
    fault: Fault


@dataclass(frozen=True)
class Alarm:
    pass


Result = (
    SlotGranted
    | OverHourlyLimit
    | AccountDown
    | PastTurnsRead
    | Prepared
    | InputAccepted
    | ChangesCollected
    | CommandDone
    | CommandNeedsModel
    | Done
    | Failed
    | Alarm
)


@dataclass(frozen=True)
class EffectEnded:
    """A result, with the ticket that the conversation held when it asked."""

    ticket: int
    result: Result


TurnEvent = TurnStarted | ItemProduced | PromptBlocked | TurnCompleted

Event = (
    Arrived
    | Cancelled
    | CancelDated
    | StatusAsked
    | TurnEvent
    | CodexDied
    | AccountRestored
    | OverBudget
    | Interrupted
    | UnloadWanted
    | EffectEnded
)
