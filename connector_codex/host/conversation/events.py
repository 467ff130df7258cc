"""What can happen to a conversation."""

from dataclasses import dataclass, field

from connector_codex.app_server import Item, PastTurn, PromptBlocked, TurnCompleted, TurnStarted
from connector_codex.host.conversation.faults import Fault
from connector_codex.host.conversation.repair_steps import ThreadHistory
from connector_codex.host.conversation.state import Jobs
from connector_codex.host.request import Enclosure, Request
from connector_codex.protocol import Outcome

# From the mesh


@dataclass(frozen=True)
class Arrived:
    """Requests have come for the queue: messages, and commands that wait their turn."""

    jobs: Jobs


@dataclass(frozen=True)
class Cancelled:
    """A `/cancel` has come."""

    by: Request


@dataclass(frozen=True)
class CancelTimeLearned:
    """The broker's dated copy has come of a channel's `/cancel`, which we first heard live."""

    at: float


@dataclass(frozen=True)
class StatusAsked:
    """A `/status` has come."""

    request: Request


# From Codex, and from the rest of the peer


@dataclass(frozen=True)
class ItemProduced:
    """A turn has read an input, said something, or begun an action."""

    turn: str
    item: Item


@dataclass(frozen=True)
class CodexDied:
    """The app-server is gone, and with it any turn and any command."""


@dataclass(frozen=True)
class AccountRestored:
    """The provider has answered some scope, which ends the outage."""


@dataclass(frozen=True)
class OverBudget:
    """A daily budget of tokens has run out."""

    payer: str | None
    """Whose budget it is, or None for the whole peer's."""
    reason: str

    def hands_back(self, request: Request) -> bool:
        """Whether the request should go to another holder of the role, which has its own budget."""
        return self.payer is None and request.asker.is_anycast


@dataclass(frozen=True)
class Interrupted:
    """The operator has interrupted this turn, in the terminal of `attach`."""

    turn: str


@dataclass(frozen=True)
class UnloadWanted:
    """The scope should unload if it can: too many are loaded, or it is about to be pruned."""


# What comes of an effect


@dataclass(frozen=True)
class SlotGranted:
    """The gate has let the scope use Codex."""


@dataclass(frozen=True)
class OverHourlyLimit:
    """The scope has started as many turns as an hour allows."""

    reason: str


@dataclass(frozen=True)
class AccountDown:
    """The account is down, and another scope is finding out whether it still is."""

    fault: Fault


@dataclass(frozen=True)
class PastTurnsRead:
    """Codex has listed the thread's last turns, the newest first."""

    turns: tuple[PastTurn, ...]
    not_applied: str = ""
    """What did not reach a shared folder, and why."""


@dataclass(frozen=True)
class Prepared:
    """The thread is open and the files are ready for a turn."""

    thread: str
    note: str = ""
    """What the model should know of the files."""
    history: ThreadHistory = field(default_factory=ThreadHistory)


@dataclass(frozen=True)
class InputAccepted:
    """Codex has taken the input. That does not show that the model will read it."""

    turn: str | None
    """The turn that took the input. For a compaction it is None, since Codex names none."""


@dataclass(frozen=True)
class ChangesCollected:
    """The workspace has looked at the files that the turn left."""

    changed_files: bool = False
    not_applied: str = ""
    """What did not reach a shared folder, and why."""


@dataclass(frozen=True)
class CommandDone:
    """A slash command has finished, with this notice for its sender."""

    text: str
    outcome: Outcome = "completed"
    enclosed: tuple[Enclosure, ...] = ()


@dataclass(frozen=True)
class CommandNeedsModel:
    """A slash command has left work for the model, such as conflicts to resolve."""

    task: str
    notice: str
    """What its sender is told meanwhile."""


@dataclass(frozen=True)
class TeardownDone:
    """The scope's processes have been ended, or it has been unloaded."""

    ended_commands: bool = False
    not_applied: str = ""
    """What did not reach a shared folder, and why."""


@dataclass(frozen=True)
class Failed:
    """A call to Codex or to the workspace has raised an error."""

    fault: Fault


@dataclass(frozen=True)
class Alarm:
    """The timer that the phase set has run out."""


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
    | TeardownDone
    | Failed
    | Alarm
)


@dataclass(frozen=True)
class EffectEnded:
    """An effect has given its result. The ticket is that of the phase which asked for it."""

    ticket: int
    result: Result


TurnEvent = TurnStarted | ItemProduced | PromptBlocked | TurnCompleted

Event = (
    Arrived
    | Cancelled
    | CancelTimeLearned
    | StatusAsked
    | TurnEvent
    | CodexDied
    | AccountRestored
    | OverBudget
    | Interrupted
    | UnloadWanted
    | EffectEnded
)
