"""What can happen to a conversation, and what it can ask for. `transitions` relates the two."""

from dataclasses import dataclass

from connector_codex.app_server import Item, PastTurn, PromptBlocked, TurnCompleted, TurnStarted
from connector_codex.host.conversation.faults import Fault
from connector_codex.host.conversation.jobs import Jobs
from connector_codex.host.request import Request
from connector_codex.protocol import Outcome


@dataclass(frozen=True)
class Arrived:
    """Messages, and commands that wait their turn."""

    jobs: Jobs


@dataclass(frozen=True)
class Cancelled:
    by: Request


@dataclass(frozen=True)
class Granted:
    """Codex is up, and this scope may use it."""


@dataclass(frozen=True)
class Recalled:
    turns: tuple[PastTurn, ...]


@dataclass(frozen=True)
class Prepared:
    note: str = ""
    """What the model should know of the files."""


@dataclass(frozen=True)
class FilesChanged:
    turn: str


@dataclass(frozen=True)
class Produced:
    turn: str
    item: Item


@dataclass(frozen=True)
class Performed:
    """A command has run."""

    text: str
    outcome: Outcome = "completed"


@dataclass(frozen=True)
class Delegated:
    """A command has left work for the model, and becomes a message that asks for it."""

    text: str


@dataclass(frozen=True)
class Failed:
    """Codex would not do what was asked, so no turn is running."""

    fault: Fault


@dataclass(frozen=True)
class OverLimit:
    """The scope has used its turns for the hour."""


@dataclass(frozen=True)
class CommandsEnded:
    pass


@dataclass(frozen=True)
class Died:
    """The app-server is gone, and with it any turn and any command."""


@dataclass(frozen=True)
class Alarm:
    """The time given in the last `SetAlarm` has passed."""


@dataclass(frozen=True)
class AccountRestored:
    pass


Event = (
    Arrived
    | Cancelled
    | Granted
    | OverLimit
    | Recalled
    | Prepared
    | TurnStarted
    | FilesChanged
    | Produced
    | PromptBlocked
    | TurnCompleted
    | Performed
    | Delegated
    | Failed
    | CommandsEnded
    | Died
    | Alarm
    | AccountRestored
)


@dataclass(frozen=True)
class Acquire:
    """Ask for Codex. Answered by `Granted` or `OverLimit`."""

    needs_slot: bool
    new_work: bool


@dataclass(frozen=True)
class Release:
    """Give up the slot, or the place in the line for one, and all that attended the turn."""


@dataclass(frozen=True)
class Recall:
    """Ask Codex what its last turns did. Answered by `Recalled`."""

    jobs: Jobs


@dataclass(frozen=True)
class Prepare:
    """Bring the scope's files up to date. Answered by `Prepared`, unless `Release` comes first."""


@dataclass(frozen=True)
class StartTurn:
    jobs: Jobs
    note: str = ""


@dataclass(frozen=True)
class Steer:
    """Needs no answer: what the turn has not read when it ends goes into the next."""

    turn: str
    jobs: Jobs


@dataclass(frozen=True)
class Perform:
    """Run a command. Answered by `Performed` or `Delegated`, or by a turn's events if it is one.

    Like `Prepare` it can be slow, so other events may come first, and `Release` abandons it.
    """

    request: Request


@dataclass(frozen=True)
class Interrupt:
    turn: str


@dataclass(frozen=True)
class EndCommands:
    """Answered by `CommandsEnded`."""


@dataclass(frozen=True)
class RestartCodex:
    pass


@dataclass(frozen=True)
class Answer:
    """Close requests with the model's last word on them, if it had one."""

    jobs: Jobs
    text: str | None
    changed_files: bool = False


@dataclass(frozen=True)
class Close:
    """Close requests with a notice."""

    jobs: Jobs
    outcome: Outcome
    text: str


@dataclass(frozen=True)
class CloseCancelled:
    jobs: Jobs
    by: Request


@dataclass(frozen=True)
class TellWaiting:
    jobs: Jobs


@dataclass(frozen=True)
class TellHeld:
    """Say that the requests are kept until the account can be used."""

    jobs: Jobs
    fault: Fault


@dataclass(frozen=True)
class Remember:
    """Journal what became of the jobs' last attempt. An outage can outlast the process."""

    jobs: Jobs


@dataclass(frozen=True)
class AwaitAccount:
    """Set the alarm for the next attempt, which the scopes that it holds up make together."""


@dataclass(frozen=True)
class HandBack:
    jobs: Jobs


@dataclass(frozen=True)
class Tally:
    """Count a turn for the loop guard, before a reply can draw the next message."""

    jobs: Jobs
    worked: bool


@dataclass(frozen=True)
class Report:
    """How the model provider last behaved, for presence and for other scopes."""

    fault: Fault | None


@dataclass(frozen=True)
class SetAlarm:
    """Replaces any earlier alarm."""

    seconds: float


@dataclass(frozen=True)
class Unload:
    pass


CodexEffect = (
    Recall | Prepare | StartTurn | Steer | Perform | Interrupt | EndCommands | RestartCodex | Unload
)
"""These can end in `Failed`, or in nothing until `Died`."""

Bookkeeping = (
    Answer | Close | CloseCancelled | TellHeld | TellWaiting | Remember | HandBack | Tally | Report
)

Effect = CodexEffect | Bookkeeping | Acquire | Release | SetAlarm | AwaitAccount
