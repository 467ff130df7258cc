"""What a conversation can ask for. None of it is waited for: a result comes back as an event."""

from dataclasses import dataclass

from connector_codex.host.conversation.faults import Fault
from connector_codex.host.conversation.repair_steps import RepairStep
from connector_codex.host.conversation.state import Activity, Jobs
from connector_codex.host.request import Request
from connector_codex.protocol import Outcome

# Of the scope's task


@dataclass(frozen=True)
class AcquireSlot:
    """Ask for Codex. Results in `SlotGranted`, `OverHourlyLimit` or `AccountDown`."""

    ticket: int
    needs_slot: bool
    new_work: bool


@dataclass(frozen=True)
class ReleaseSlot:
    """Give up the slot, or the place in the line for one, and abandon any slow work on files."""


@dataclass(frozen=True)
class SetAlarm:
    ticket: int
    seconds: float | None
    """None for the account's next attempt, which the scopes that it holds up make together."""


@dataclass(frozen=True)
class ShowStatus:
    request: Request
    activity: Activity
    queued: int


@dataclass(frozen=True)
class RestartCodex:
    pass


# Of Codex and the workspace. These are done one at a time, in order, and can result in `Failed`.


@dataclass(frozen=True)
class ReadPastTurns:
    """Ask Codex what its last turns did. Results in `PastTurnsRead`."""

    ticket: int
    jobs: Jobs


@dataclass(frozen=True)
class Prepare:
    """Open the thread that the jobs' rung calls for, and mend it. Results in `Prepared`."""

    ticket: int
    jobs: Jobs


@dataclass(frozen=True)
class StartTurn:
    """Results in `InputAccepted`."""

    ticket: int
    jobs: Jobs
    note: str = ""


@dataclass(frozen=True)
class Steer:
    """Needs no result: what the turn has not read when it ends goes into the next."""

    turn: str
    jobs: Jobs


@dataclass(frozen=True)
class CompactThread:
    """Results in `InputAccepted`, or in `CommandDone` if there is nothing to compact."""

    ticket: int
    request: Request


@dataclass(frozen=True)
class RunCommand:
    """Results in `CommandDone` or `CommandNeedsModel`."""

    ticket: int
    request: Request


@dataclass(frozen=True)
class CollectChanges:
    """Results in `ChangesCollected`."""

    ticket: int


@dataclass(frozen=True)
class Interrupt:
    turn: str


@dataclass(frozen=True)
class EndProcesses:
    """Results in `Done`."""

    ticket: int


@dataclass(frozen=True)
class Unload:
    """Results in `Done`."""

    ticket: int


# Of the journal and the outbox


@dataclass(frozen=True)
class Answer:
    jobs: Jobs
    text: str
    changed_files: bool = False


@dataclass(frozen=True)
class Close:
    """Close requests with a notice."""

    jobs: Jobs
    outcome: Outcome
    text: str


@dataclass(frozen=True)
class CloseAbandoned(Close):
    """Also have the model told not to take them up again."""


@dataclass(frozen=True)
class CloseSilently:
    """Close requests without a word, as completed."""

    jobs: Jobs


@dataclass(frozen=True)
class CloseCancelled:
    jobs: Jobs
    by: Request | None
    """None if the cancel has been answered already."""
    ended_commands: bool = False


@dataclass(frozen=True)
class SaveCancelTime:
    at: float


@dataclass(frozen=True)
class TellWaiting:
    jobs: Jobs


@dataclass(frozen=True)
class TellAccountDown:
    """Say that the requests are kept until the account can be used."""

    jobs: Jobs
    fault: Fault


@dataclass(frozen=True)
class SaveAttempts:
    """Journal the jobs' attempts, as the next start should find them."""

    jobs: Jobs


@dataclass(frozen=True)
class HandBack:
    jobs: Jobs


@dataclass(frozen=True)
class CountForLoopGuard:
    """Count a turn for the loop guard, before a reply can draw the next message."""

    jobs: Jobs
    worked: bool


@dataclass(frozen=True)
class DropFailedTurns:
    """The thread's failed turns are to be dropped before it is used again."""

    repair_step: RepairStep = RepairStep.NONE
    """That of the requests, if they are to be sent again."""


@dataclass(frozen=True)
class RepairFailed:
    """The ladder could not help a request."""


@dataclass(frozen=True)
class RepairWorked:
    """The provider has taken the thread as it is, so one that was on trial is kept."""

    jobs: Jobs


@dataclass(frozen=True)
class ReportProviderHealth:
    """How the model provider last behaved, for presence and for other scopes."""

    fault: Fault | None


Effect = (
    AcquireSlot
    | ReleaseSlot
    | SetAlarm
    | ShowStatus
    | RestartCodex
    | ReadPastTurns
    | Prepare
    | StartTurn
    | Steer
    | CompactThread
    | RunCommand
    | CollectChanges
    | Interrupt
    | EndProcesses
    | Unload
    | Answer
    | Close
    | CloseAbandoned
    | CloseSilently
    | CloseCancelled
    | SaveCancelTime
    | TellWaiting
    | TellAccountDown
    | SaveAttempts
    | HandBack
    | CountForLoopGuard
    | DropFailedTurns
    | RepairFailed
    | RepairWorked
    | ReportProviderHealth
)
