"""What a conversation can ask its `Scope` to do. A result comes back later, as an event."""

from dataclasses import dataclass

from connector_codex.host.conversation.faults import Fault
from connector_codex.host.conversation.repair_steps import RepairStep
from connector_codex.host.conversation.state import Jobs, PhaseLabel
from connector_codex.host.request import Enclosure, Request
from connector_codex.protocol import Outcome

# Effects on the gate, the clock and the app-server


@dataclass(frozen=True)
class AcquireSlot:
    """Ask the gate for Codex. Results in `SlotGranted`, `OverHourlyLimit` or `AccountDown`."""

    ticket: int
    needs_slot: bool
    new_work: bool


@dataclass(frozen=True)
class ReleaseSlot:
    """Give up the slot, or the place in the line for one, and abandon any slow work on files."""


@dataclass(frozen=True)
class SetAlarm:
    """Replace the scope's one timer. Results in `Alarm`."""

    ticket: int
    seconds: float | None
    """The delay, or None to ring when the account is next to be tried."""


@dataclass(frozen=True)
class ShowStatus:
    """Answer a `/status`."""

    request: Request
    activity: PhaseLabel
    queued: int


@dataclass(frozen=True)
class RestartCodex:
    """End the app-server and start another. Every scope then gets `CodexDied`."""


# Calls to Codex and the workspace. They are made in order, and can result in `Failed`.


@dataclass(frozen=True)
class ReadPastTurns:
    """Ask Codex what its last turns did. Results in `PastTurnsRead`."""

    ticket: int
    jobs: Jobs


@dataclass(frozen=True)
class Prepare:
    """Open and repair the thread, and bring the files up to date. Results in `Prepared`."""

    ticket: int
    jobs: Jobs


@dataclass(frozen=True)
class StartTurn:
    """Send the jobs to Codex as the input of a new turn. Results in `InputAccepted`."""

    ticket: int
    jobs: Jobs
    note: str = ""


@dataclass(frozen=True)
class Steer:
    """Send the jobs into the running turn. What it does not read goes into the next turn."""

    turn: str
    jobs: Jobs


@dataclass(frozen=True)
class CompactThread:
    """Have Codex summarise the thread. Results in `InputAccepted`, or if empty `CommandDone`."""

    ticket: int
    request: Request


@dataclass(frozen=True)
class RunCommand:
    """Run a queued slash command. Results in `CommandDone` or `CommandNeedsModel`."""

    ticket: int
    request: Request


@dataclass(frozen=True)
class CollectChanges:
    """Look at the files that the turn left. Results in `ChangesCollected`."""

    ticket: int
    is_answered: bool = True
    """False for a turn that failed or only compacted, whose work is not pushed."""


@dataclass(frozen=True)
class Interrupt:
    """Ask Codex to end the turn. Its `TurnCompleted` shows that it has."""

    turn: str


@dataclass(frozen=True)
class EndProcesses:
    """End everything that runs in the scope's sandbox. Results in `TeardownDone`."""

    ticket: int
    applies_work: bool = False


@dataclass(frozen=True)
class Unload:
    """Let go of the thread and the workspace. Results in `TeardownDone`."""

    ticket: int


# Effects on the journal and the outbox


@dataclass(frozen=True)
class SendAnswer:
    """Close requests with the model's answer."""

    jobs: Jobs
    text: str
    changed_files: bool = False
    outcome: Outcome = "completed"


@dataclass(frozen=True)
class SendEarlyReply:
    """Send what the model replied to a steer. The requests stay open until the turn's answer."""

    jobs: Jobs
    text: str


@dataclass(frozen=True)
class Close:
    """Close requests with a notice."""

    jobs: Jobs
    outcome: Outcome
    text: str
    enclosed: tuple[Enclosure, ...] = ()


@dataclass(frozen=True)
class CloseAbandoned(Close):
    """Close requests with a notice, and have the model told not to take them up again."""


@dataclass(frozen=True)
class CloseSilently:
    """Close requests without a word, as completed."""

    jobs: Jobs


@dataclass(frozen=True)
class CloseCancelled:
    """Close requests as cancelled, in one notice that also answers the `/cancel`."""

    jobs: Jobs
    by: Request | None
    """The `/cancel`, or None if it has been answered already."""
    ended_commands: bool = False


@dataclass(frozen=True)
class SaveCancelTime:
    """Journal when the broker stored the last `/cancel`, to catch requests it overtook."""

    at: float


@dataclass(frozen=True)
class Tell:
    """Send a notice that closes nothing."""

    jobs: Jobs
    text: str


@dataclass(frozen=True)
class TellWaiting:
    """Tell people that their requests are waiting for a slot."""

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
    """Return anycasts to the broker, for another holder of the role to take."""

    jobs: Jobs


@dataclass(frozen=True)
class CountForLoopGuard:
    """Count a turn for the loop guard, before a reply can draw the next message."""

    jobs: Jobs
    worked: bool


@dataclass(frozen=True)
class DropFailedTurns:
    """Have the thread's failed turns dropped before it is used again."""

    repair_step: RepairStep = RepairStep.NONE
    """The step on which the requests are to be sent again, if they are."""


@dataclass(frozen=True)
class RepairFailed:
    """Count a request that no repair step could help."""


@dataclass(frozen=True)
class RepairWorked:
    """Keep the thread as it is, even a new one on trial, since the provider has answered it."""

    jobs: Jobs


@dataclass(frozen=True)
class ReportProviderHealth:
    """Tell the gate how the provider last behaved, for presence and for other scopes."""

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
    | SendAnswer
    | SendEarlyReply
    | Close
    | CloseAbandoned
    | CloseSilently
    | CloseCancelled
    | SaveCancelTime
    | Tell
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
