"""The states that a conversation can be in, and the requests that it holds."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

from connector_codex import commands
from connector_codex.app_server import TurnCompleted
from connector_codex.host.conversation.faults import Fault
from connector_codex.host.conversation.repair_steps import RepairStep, ThreadHistory
from connector_codex.host.conversation.transcript import Transcript
from connector_codex.host.request import ReplyAddress, Request
from connector_codex.settings import Limits, Timing

if TYPE_CHECKING:
    from connector_codex.host.conversation.effects import Effect
    from connector_codex.host.conversation.events import TurnEvent


class LastAttempt(Enum):
    """What became of the last attempt."""

    NONE = auto()
    """There was none, or Codex never read it."""
    UNKNOWN = auto()
    """Codex or the peer died. The turn may have completed, so ask before running it again."""
    CUT = auto()
    FAILED = auto()
    """It is in the thread's history, in a turn that failed."""
    HELD = auto()
    """It is in the thread's history, but the account stopped the model from answering."""
    DROPPED = auto()
    """It failed or was held, and the thread may no longer have it."""


@dataclass(frozen=True)
class Job:
    """A request together with what has been tried for it."""

    request: Request
    """Without a message's text, which waits in the journal until it is framed."""
    batch: str | None = None
    """The id of the input that last carried it to Codex."""
    thread: str | None = None
    """Where that went."""
    past: LastAttempt = LastAttempt.NONE
    failures: int = 0
    deaths: int = 0
    told: bool = False
    """Whether its sender knows that it waits for the account."""
    task: str | None = None
    """What a command has left for the model to do. From then on it is a message."""
    repair_step: RepairStep = RepairStep.NONE

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(request if request.command else request.but(parts=request.attachments))

    @property
    def command(self) -> type[commands.AnyCommand] | None:
        return None if self.task else self.request.command

    @property
    def may_steer(self) -> bool:
        """What may have been answered before a crash is recalled first, and a thread is healed."""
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
        return self.request.asker.route.has_private_turns

    @property
    def costs(self) -> bool:
        return self.command is None or self.command.costs_tokens

    @property
    def listener(self) -> tuple[str, str | None]:
        """One person can wait in several places, such as two scripts. Each hears only its own."""
        return self.principal, self.request.asker.route.context_id

    @property
    def principal(self) -> str:
        return self.request.asker.sender.principal


Jobs = tuple[Job, ...]


def askers_of(jobs: Jobs) -> list[ReplyAddress]:
    return [job.request.asker for job in jobs]


@dataclass(frozen=True)
class Idle:
    pass


@dataclass(frozen=True)
class Waiting:
    """For Codex and a slot."""

    told: bool = False
    """Whether it has been long enough for the askers to hear of it."""


@dataclass(frozen=True)
class ReadingPastTurns:
    """Asking Codex about queued requests whose turn a crash may have cut."""

    jobs: Jobs


@dataclass(frozen=True)
class Preparing:
    """Opening the thread, and bringing the scope's files up to date."""


@dataclass(frozen=True)
class RunningCommand:
    """A command that needs no turn."""

    job: Job


@dataclass(frozen=True)
class Running:
    sent: Jobs
    turn: str | None = None
    """Unknown until Codex says which turn took the input."""
    early: tuple["TurnEvent", ...] = ()
    """What Codex reported before that. It may be of our turn, or of another's."""
    transcript: Transcript = field(default_factory=Transcript)
    blocked: bool = False
    """A hook turned an input away, which ends the turn wherever the model had got to."""
    overdrawn: bool = False
    """It went over a budget with what looked like its last word, and was let finish."""

    @property
    def repair_step(self) -> RepairStep:
        return max((job.repair_step for job in self.sent), default=RepairStep.NONE)

    @property
    def is_private(self) -> bool:
        """Such a turn is theirs alone: a sender who joined it would get their answer."""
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
    """The turn is over, and we are seeing to the files that it left."""

    running: Running
    ending: TurnCompleted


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


@dataclass(frozen=True)
class AwaitingRetry:
    """Between attempts."""

    outage: Fault | None = None
    """If it is the account that we wait for."""


@dataclass(frozen=True)
class Unloading:
    pass


@dataclass(frozen=True)
class Unloaded:
    pass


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


class Activity(Enum):
    """A phase as `/status` and `watch` tell it. Each value is the wording that people see."""

    IDLE = "idle"
    WAITING = "waiting"
    AWAITING_RETRY = "waiting to try again after a fault"
    WORKING = "working"
    STOPPING = "stopping"


@dataclass(frozen=True)
class Conversation:
    name: str
    """Unique to this instance, so that its batch ids are never those of an earlier one."""
    limits: Limits
    timing: Timing
    cancelled_at: float = 0
    """When the broker stored the scope's last cancel."""
    phase: Phase = Idle()
    ticket: int = 0
    """Names what the phase is waiting for. An answer or alarm that bears another is stale."""
    queue: Jobs = ()
    batches: int = 0
    thread: str | None = None
    """While it is open. The name changes whenever turns are dropped from it."""
    history: ThreadHistory = field(default_factory=ThreadHistory)
    live: str | None = None
    """The turn that Codex has announced on the thread and not ended, whoever started it."""

    @property
    def activity(self) -> Activity:
        match self.phase:
            case Idle() | Unloading() | Unloaded():
                return Activity.IDLE
            case Waiting():
                return Activity.WAITING
            case AwaitingRetry():
                return Activity.AWAITING_RETRY
            case Stopping() | EndingProcesses():
                return Activity.STOPPING
        return Activity.WORKING

    @property
    def can_unload(self) -> bool:
        """Whether it holds something that could be unloaded."""
        is_between_turns = isinstance(self.phase, Waiting | AwaitingRetry) and not self.live
        return isinstance(self.phase, Idle) or (is_between_turns and self.thread is not None)
