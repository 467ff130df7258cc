"""What a thread reports, and what it asks of us."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
TurnStatus = Literal["completed", "interrupted", "failed", "inProgress"]


@dataclass(frozen=True)
class UserMessage:
    """Our input was written to the thread's history. The model may not have read it yet."""

    client_id: str | None
    text: str = field(default="", compare=False, repr=False)
    has_images: bool = False


@dataclass(frozen=True)
class AgentMessage:
    text: str
    kind: Literal["answer", "partial", "unlabelled", "commentary", "aside", "question"]
    """What the message is for.

    One turn can have several answers. Some providers label nothing, preambles included. An aside is
    a note for the user. Neither it nor a question ends the turn, or makes the model wait.
    """


@dataclass(frozen=True, kw_only=True)
class Action:
    """Something that the model does. It is reported under one id as it starts and as it ends."""

    id: str = ""
    succeeded: bool = False


@dataclass(frozen=True)
class CommandRun(Action):
    command: str
    exit_code: int | None = None


@dataclass(frozen=True)
class FileChange(Action):
    """A patch. What a command writes is not reported."""

    paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class ToolUse(Action):
    kind: Literal["ours", "mcp", "image"]
    name: str


@dataclass(frozen=True)
class Sleep:
    """The model waits for some time, or until the next input."""


@dataclass(frozen=True)
class Other:
    type: str


Item = UserMessage | AgentMessage | CommandRun | FileChange | ToolUse | Sleep | Other


@dataclass(frozen=True)
class TurnError:
    message: str
    code: str
    """Codex's name for the kind of fault, such as `usageLimitExceeded`. An open set."""
    http_status: int | None


@dataclass(frozen=True)
class PastTurn:
    id: str
    status: TurnStatus
    error: TurnError | None
    items: list[Item]


@dataclass(frozen=True)
class TurnStarted:
    turn: str


@dataclass(frozen=True)
class ItemStarted:
    turn: str
    item: Item


@dataclass(frozen=True)
class ItemCompleted:
    turn: str
    item: Item


@dataclass(frozen=True)
class TurnCompleted:
    turn: str
    status: TurnStatus
    error: TurnError | None


@dataclass(frozen=True)
class Retrying:
    """A model request failed, and Codex will try it again by itself."""

    turn: str
    error: TurnError


@dataclass(frozen=True)
class TokenUsage:
    turn: str
    total: int
    """Tokens spent since the thread began, or since its context window last overflowed."""
    last: int = 0
    """Tokens spent on the latest request. Codex can repeat an event, so these do not add up."""
    window: int | None = None
    """The size of the model's context window."""
    last_cached: int = 0
    """The part of `last` that was input from the provider's cache."""
    last_output: int = 0


@dataclass(frozen=True)
class PlanStep:
    text: str
    status: Literal["pending", "inProgress", "completed"]


@dataclass(frozen=True)
class PlanUpdated:
    turn: str
    steps: tuple[PlanStep, ...]

    @property
    def in_progress(self) -> str | None:
        return next((step.text for step in self.steps if step.status == "inProgress"), None)


@dataclass(frozen=True)
class PromptBlocked:
    """A hook turned our input away. The turn still ends as `completed`."""

    turn: str
    reason: str


@dataclass(frozen=True)
class ServerRequest:
    """A request from Codex, for which the turn waits. Only the first answer counts."""

    reply: Callable[[Json], None] = field(kw_only=True, repr=False, compare=False)


@dataclass(frozen=True)
class ToolCall(ServerRequest):
    turn: str
    tool: str
    arguments: Any
    """The arguments as the model wrote them. Codex does not check them against the schema."""

    def respond(self, text: str, success: bool = True) -> None:
        self.reply({"success": success, "contentItems": [{"type": "inputText", "text": text}]})

    def decline(self) -> None:
        self.respond("This tool is not available now.", success=False)


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class UserInputRequest(ServerRequest):
    turn: str
    questions: tuple[Question, ...]

    def respond(self, answers: Mapping[str, str]) -> None:
        """Answer each prompt by its id."""
        self.reply({"answers": {key: {"answers": [text]} for key, text in answers.items()}})

    def decline(self) -> None:
        self.respond({})


Event = (
    TurnStarted
    | ItemStarted
    | ItemCompleted
    | TurnCompleted
    | Retrying
    | TokenUsage
    | PlanUpdated
    | PromptBlocked
    | ToolCall
    | UserInputRequest
)
