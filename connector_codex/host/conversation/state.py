"""The state of one conversation: its phase, and the requests that it holds.

`transitions` shows how the phases follow each other.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

from connector_codex import commands
from connector_codex.app_server import TurnCompleted
from connector_codex.host.conversation.faults import Fault
from connector_codex.host.conversation.repair_steps import RepairStep, ThreadHistory
from connector_codex.host.conversation.transcript import TurnTranscript
from connector_codex.host.request import ReplyAddress, Request
from connector_codex.settings import Limits, Timing

if TYPE_CHECKING:
    from connector_codex.host.conversation.effects import Effect
    from connector_codex.host.conversation.events import TurnEvent


class LastAttempt(Enum):
    """What became of the last attempt at a request. The journal stores the members' names."""

    NONE = auto()
    """There was no attempt, or Codex never read the request."""
    UNKNOWN = auto()
    """Codex or the peer died. The turn may have completed, so ask before running it again."""
    CUT = auto()
    """The turn was cut off by a crash, and Codex has confirmed that it gave no answer."""
    FAILED = auto()
    """The request is in the thread's history, in a turn that failed."""
    HELD = auto()
    """The request is in the thread's history, but the account kept the model from answering."""
    DROPPED = auto()
    """The request failed or was held, and the thread may no longer have it."""


@dataclass(frozen=True)
class Job:
    """A request together with what has been tried for it."""

    request: Request
    """The request, without a message's text. That waits in the journal until it is sent."""
    batch: str | None = None
    """The id of the input that last carried it to Codex."""
    thread: str | None = None
    """The name of the thread that the last input went to."""
    past: LastAttempt = LastAttempt.NONE
    failures: int = 0
    deaths: int = 0
    told: bool = False
    """Whether its sender knows that it waits for the account."""
    task: str | None = None
    """What a command has left for the model to do. Once it is set, the job counts as a message."""
    repair_step: RepairStep = RepairStep.NONE

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(request if request.command else request.but(parts=request.attachments))

    @property
    def command(self) -> type[commands.AnyCommand] | None:
        return None if self.task else self.request.command

    @property
    def may_steer(self) -> bool:
        """Whether the job may join a running turn. One that needs a check or a repair may not."""
        return (
            self.past is not LastAttempt.UNKNOWN
            and self.repair_step is RepairStep.NONE
            and not self.goes_alone
        )

    @property
    def goes_alone(self) -> bool:
        return self.repair_step is RepairStep.ALONE or self.request.has_schema

    @property
    def is_private(self) -> bool:
        """Whether a turn that this job starts is closed to the scope's other senders."""
        return self.request.asker.route.has_private_turns

    @property
    def takes_early_replies(self) -> bool:
        """Whether a reply in mid-turn reaches the sender as it is.

        An agent, like our own `ask`, takes only the message that closes its request as the answer.
        Our `chat` shows a remark as one step among many, and may lose it.
        """
        asker = self.request.asker
        return not asker.sender.is_agent and asker.interest is None

    @property
    def costs(self) -> bool:
        return self.command is None or self.command.costs_tokens

    @property
    def listener(self) -> tuple[str, str | None]:
        """Where the job's notices go. A person who waits in two scripts is two listeners."""
        return self.principal, self.request.asker.route.context_id

    @property
    def principal(self) -> str:
        return self.request.asker.sender.principal


Jobs = tuple[Job, ...]


def askers_of(jobs: Jobs) -> list[ReplyAddress]:
    return [job.request.asker for job in jobs]


@dataclass(frozen=True)
class Idle:
    """The scope has no work. It unloads when its alarm rings."""


@dataclass(frozen=True)
class Waiting:
    """The scope has work, and waits for the gate to give it Codex and a slot."""

    told: bool = False
    """Whether the wait has been long enough for the senders to be told of it."""


@dataclass(frozen=True)
class ReadingPastTurns:
    """Codex is being asked whether it answered these jobs before a crash."""

    jobs: Jobs


@dataclass(frozen=True)
class Preparing:
    """The thread is being opened, and the scope's files brought up to date."""


@dataclass(frozen=True)
class RunningCommand:
    """A slash command that needs no turn is running."""

    job: Job


@dataclass(frozen=True)
class Running:
    """A turn has been asked for, and has not ended."""

    sent: Jobs
    turn: str | None = None
    """The turn's id, or None until Codex says which turn took the input."""
    early: tuple["TurnEvent", ...] = ()
    """What Codex reported while `turn` was None. It is replayed once the turn is known."""
    transcript: TurnTranscript = field(default_factory=TurnTranscript)
    blocked: bool = False
    """Whether a hook has refused an input, which ends the turn wherever the model had got to."""
    overdrawn: bool = False
    """Whether the turn crossed a budget with what looked like its answer, and was let finish."""

    @property
    def repair_step(self) -> RepairStep:
        return max((job.repair_step for job in self.sent), default=RepairStep.NONE)

    @property
    def is_private(self) -> bool:
        """Whether the turn is closed to others, who would get an answer that is not theirs."""
        return bool(self.sent) and self.sent[0].is_private

    @property
    def compacts(self) -> bool:
        return self.repair_step is RepairStep.SHORTEN or any(job.command for job in self.sent)

    @property
    def takes_steers(self) -> bool:
        return not self.compacts and not any(job.goes_alone for job in self.sent)

    @property
    def cut_by_hook(self) -> bool:
        return self.blocked and not self.transcript.current.is_answered

    def has_read(self, job: Job) -> bool:
        return self.transcript.has_read(job.batch)


@dataclass(frozen=True)
class Finishing:
    """The turn is over, and the workspace is looking at the files that it left."""

    running: Running
    ending: TurnCompleted
    cancels: tuple[tuple[Request, Jobs], ...] = ()
    """Each `/cancel` that waits for the work to be applied, with the jobs that came before it."""


@dataclass(frozen=True)
class Stopping:
    """A turn is being interrupted. Nobody is told that work has stopped until it has."""

    closings: tuple["Effect", ...]
    turn: str | None
    began_with: int
    """The ticket under which we asked for the turn."""
    over: frozenset[str] = frozenset()
    """Turns that ended before Codex said which was ours."""


@dataclass(frozen=True)
class EndingProcesses:
    """The scope's processes are being ended."""

    closings: tuple["Effect", ...]
    applies_work: bool = False
    """Whether the shared folder gets the work afterwards, since an answer is among the closings."""


@dataclass(frozen=True)
class AwaitingRetry:
    """An attempt has failed, and the next waits for its alarm."""

    outage: Fault | None = None
    """The account's fault, if that is what the scope waits for."""


@dataclass(frozen=True)
class Unloading:
    """The thread and the workspace are being let go."""


@dataclass(frozen=True)
class Unloaded:
    """The scope holds nothing, and its task ends once it has no mail."""


Phase = (
    Idle
    | Waiting
    | ReadingPastTurns
    | Preparing
    | RunningCommand
    | Running
    | Finishing
    | Stopping
    | EndingProcesses
    | AwaitingRetry
    | Unloading
    | Unloaded
)


class PhaseLabel(Enum):
    """A phase as `/status` and `watch` tell it. Each value is the wording that people see."""

    IDLE = "idle"
    WAITING = "waiting"
    AWAITING_RETRY = "waiting to try again after a fault"
    WORKING = "working"
    STOPPING = "stopping"


@dataclass(frozen=True)
class Conversation:
    """Everything that `step` knows of one scope."""

    name: str
    """A name for this instance alone, so that its batch ids are never an earlier one's."""
    limits: Limits
    timing: Timing
    cancelled_at: float = 0
    """When the broker stored the scope's last cancel."""
    applies_work: bool = False
    """Whether no answer may go before its work is in the shared folder, or on the pull request."""
    phase: Phase = Idle()
    ticket: int = 0
    """A number for what the phase waits for. A result or alarm with another number is stale."""
    queue: Jobs = ()
    batches: int = 0
    thread: str | None = None
    """The open thread's name, which changes whenever turns are dropped from it."""
    history: ThreadHistory = field(default_factory=ThreadHistory)
    live: str | None = None
    """The turn that Codex has announced on the thread and not ended, whoever started it."""

    @property
    def activity(self) -> PhaseLabel:
        match self.phase:
            case Idle() | Unloading() | Unloaded():
                return PhaseLabel.IDLE
            case Waiting():
                return PhaseLabel.WAITING
            case AwaitingRetry():
                return PhaseLabel.AWAITING_RETRY
            case Stopping() | EndingProcesses():
                return PhaseLabel.STOPPING
        return PhaseLabel.WORKING

    @property
    def can_unload(self) -> bool:
        """Whether the scope holds a thread or a task that it is not using."""
        is_between_turns = isinstance(self.phase, Waiting | AwaitingRetry) and not self.live
        return isinstance(self.phase, Idle) or (is_between_turns and self.thread is not None)
