"""The states that a conversation can be in."""

from dataclasses import dataclass, field

from connector_codex.host.conversation.events import Effect
from connector_codex.host.conversation.jobs import Job, Jobs
from connector_codex.host.conversation.transcript import Transcript
from connector_codex.host.request import Command
from connector_codex.settings import Limits, Timing


@dataclass(frozen=True)
class Idle:
    pass


@dataclass(frozen=True)
class Waiting:
    """For Codex and a slot."""

    told: bool = False
    """Whether it has been long enough for the askers to hear of it."""


@dataclass(frozen=True)
class Recalling:
    """Asking Codex about queued requests whose turn a crash may have cut."""


@dataclass(frozen=True)
class Preparing:
    """Bringing the scope's files up to date for a turn."""


@dataclass(frozen=True)
class Running:
    sent: Jobs
    turn: str | None = None
    """Unknown until Codex announces it. Before that it can be neither steered nor interrupted."""
    transcript: Transcript = field(default_factory=Transcript)
    blocked: bool = False
    """A hook turned an input away, which ends the turn wherever the model had got to."""
    changed_files: bool = False

    @property
    def command(self) -> bool:
        return any(job.request.command for job in self.sent)

    @property
    def has_a_turn(self) -> bool:
        """Whether Codex has been asked for one. Of the commands, only `/compact` does that."""
        return all(job.request.command in (None, Command.COMPACT) for job in self.sent)

    @property
    def cut_by_hook(self) -> bool:
        return self.blocked and not self.transcript.current.answer

    def has_read(self, job: Job) -> bool:
        return self.transcript.has_read(job.batch)


@dataclass(frozen=True)
class Stopping:
    """Nobody is told that work has stopped until it has."""

    closings: tuple[Effect, ...]


@dataclass(frozen=True)
class Resting:
    """Between attempts."""

    for_account: bool = False


Phase = Idle | Waiting | Recalling | Preparing | Running | Stopping | Resting


@dataclass(frozen=True)
class Conversation:
    name: str
    """Unique to this instance, so that its batch ids are never those of an earlier one."""
    limits: Limits
    timing: Timing
    phase: Phase = Idle()
    queue: Jobs = ()
    batches: int = 0
