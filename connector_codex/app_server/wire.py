"""Codex's messages, turned into our own types. Fields that we do not use are ignored."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasPath, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from connector_codex.app_server.events import (
    AgentMessage,
    CommandRun,
    Event,
    FileChange,
    Item,
    ItemCompleted,
    ItemStarted,
    Json,
    Other,
    PastTurn,
    PlanUpdated,
    Prompt,
    PromptBlocked,
    Question,
    Retrying,
    TokenUsage,
    ToolCall,
    TurnCompleted,
    TurnError,
    TurnStarted,
    TurnStatus,
    UserMessage,
)

UNUSED_NOTIFICATIONS = (
    "account/login/completed",
    "account/updated",
    "hook/started",
    "item/agentMessage/delta",
    "item/commandExecution/outputDelta",
    "item/commandExecution/terminalInteraction",
    "item/fileChange/outputDelta",
    "item/fileChange/patchUpdated",
    "item/plan/delta",
    "item/reasoning/summaryPartAdded",
    "item/reasoning/summaryTextDelta",
    "item/reasoning/textDelta",
    "remoteControl/status/changed",
    "serverRequest/resolved",
    "skills/changed",
    "thread/closed",
    "thread/environment/connected",
    "thread/environment/disconnected",
    "thread/goal/cleared",
    "thread/readState/changed",
    "thread/settings/updated",
    "thread/started",
    "thread/status/changed",
    "turn/diff/updated",
    "warning",
)
"""What Codex would send in ordinary use and we would only drop. The deltas come token by token."""

SET_ANSWERS: dict[str, Json] = {
    # What is approved still runs in the thread's environment. A plain `accept` saves no rule.
    "item/commandExecution/requestApproval": {"decision": "accept"},
    "item/fileChange/requestApproval": {"decision": "accept"},
    "item/permissions/requestApproval": {"permissions": {}},
    "mcpServer/elicitation/request": {"action": "decline"},
}
"""For the requests that we never pass on."""


class Wire(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)


@dataclass(frozen=True)
class Environment:
    """Where a thread's commands and patches run."""

    id: str
    cwd: Path

    @property
    def selection(self) -> Json:
        return {"environmentId": self.id, "cwd": str(self.cwd)}


class OpenedThread(Wire):
    """The settings that a thread really has, which need not be those that were asked for."""

    id: str = Field(validation_alias=AliasPath("thread", "id"))
    model: str
    approval_policy: Any
    environments: tuple[Json, ...] | None = Field(
        None, validation_alias=AliasPath("thread", "environments")
    )

    @property
    def environment_ids(self) -> list[str]:
        return [each["environmentId"] for each in self.environments or ()]


class Hook(Wire):
    key: str
    current_hash: str
    source_path: Path


class HookList(Wire):
    hooks: tuple[Hook, ...]
    warnings: tuple[str, ...]
    errors: tuple[Json, ...]

    @property
    def problems(self) -> list[str]:
        return [*(error["message"] for error in self.errors), *self.warnings]


class RateWindow(Wire):
    used_percent: float
    """Unix time."""


class RateLimits(Wire):
    primary: RateWindow | None = None


class _Turn(Wire):
    id: str
    status: TurnStatus
    error: Json | None = None
    items: tuple[Json, ...] = ()


def past_turn(raw: Json) -> PastTurn:
    turn = _Turn.model_validate(raw)
    error = _error(turn.error) if turn.error else None
    return PastTurn(turn.id, turn.status, error, [_item(item) for item in turn.items])


def notification(method: str, params: Json) -> Event | None:
    """The event that a notification about a thread stands for, if it is one that we use."""
    match method, params:
        case "turn/started", {"turn": {"id": turn}}:
            return TurnStarted(turn)
        case "turn/completed", {"turn": raw}:
            ended = past_turn(raw)
            return TurnCompleted(ended.id, ended.status, ended.error)
        case "item/started", {"turnId": turn, "item": item}:
            return ItemStarted(turn, _item(item))
        case "item/completed", {"turnId": turn, "item": item}:
            return ItemCompleted(turn, _item(item))
        case "error", {"turnId": turn, "willRetry": True, "error": error}:
            return Retrying(turn, _error(error))
        case "thread/tokenUsage/updated", {"turnId": turn, "tokenUsage": usage}:
            # Not `totalTokens`, which Codex sets to the window's size when that overflows.
            return TokenUsage(turn, usage["total"]["inputTokens"] + usage["total"]["outputTokens"])
        case "turn/plan/updated", {"turnId": turn, "plan": plan}:
            steps = (step["step"] for step in plan if step["status"] == "inProgress")
            return PlanUpdated(turn, next(steps, None))
        case "hook/completed", {
            "turnId": turn,
            "run": {
                "eventName": "userPromptSubmit" | "sessionStart",
                "status": "blocked" | "stopped",
                "entries": entries,
            },
        }:
            reasons = (entry["text"] for entry in entries if entry["kind"] in ("feedback", "stop"))
            return PromptBlocked(turn, " ".join(reasons))
    return None


def request(method: str, params: Json, reply: Callable[[Json], None]) -> ToolCall | Question | None:
    """The event that a request stands for, if it is one that we pass on."""
    match method, params:
        case "item/tool/call", {"turnId": turn, "tool": tool, "arguments": arguments}:
            return ToolCall(turn, tool, arguments, reply=reply)
        case "item/tool/requestUserInput", {"turnId": turn, "questions": questions}:
            return Question(turn, tuple(map(_prompt, questions)), reply=reply)
    return None


def _item(raw: Json) -> Item:
    match raw:
        case {"type": "userMessage"}:
            return UserMessage(raw.get("clientId"))
        case {"type": "agentMessage", "text": text, "delivery": "async"}:
            return AgentMessage(text, "aside")
        case {"type": "agentMessage", "text": text, "phase": "final_answer"}:
            return AgentMessage(text, "answer")
        case {"type": "agentMessage", "text": text}:
            return AgentMessage(text, "commentary" if raw.get("phase") else "unlabelled")
        case {"type": "commandExecution", "command": command}:
            return CommandRun(command)
        case {"type": "fileChange"}:
            return FileChange(raw.get("status") == "completed")
    return Other(raw["type"])


def _error(raw: Json) -> TurnError:
    match raw.get("codexErrorInfo"):
        case str(code):
            return TurnError(raw["message"], code, None)
        case dict(info) if info:
            code, detail = next(iter(info.items()))
            status = detail.get("httpStatusCode") if isinstance(detail, dict) else None
            return TurnError(raw["message"], code, status)
    return TurnError(raw["message"], "other", None)


def _prompt(raw: Json) -> Prompt:
    options = tuple(option["label"] for option in raw.get("options") or ())
    return Prompt(raw["id"], raw["question"], options)
