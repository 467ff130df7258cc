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
    PlanStep,
    PlanUpdated,
    PromptBlocked,
    Question,
    Retrying,
    Sleep,
    TokenUsage,
    ToolCall,
    ToolUse,
    TurnCompleted,
    TurnError,
    TurnStarted,
    TurnStatus,
    UserInputRequest,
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
    "thread/archived",
    "thread/closed",
    "thread/environment/connected",
    "thread/environment/disconnected",
    "thread/goal/cleared",
    "thread/readState/changed",
    "thread/settings/updated",
    "thread/started",
    "thread/status/changed",
    "thread/unarchived",
    "turn/diff/updated",
    "warning",
)
"""What Codex would send in ordinary use and we would only drop. The deltas come token by token."""

FIXED_ANSWERS: dict[str, Json] = {
    # What is approved still runs in the thread's environment. A plain `accept` saves no rule.
    "item/commandExecution/requestApproval": {"decision": "accept"},
    "item/fileChange/requestApproval": {"decision": "accept"},
    "item/permissions/requestApproval": {"permissions": {}},
    "mcpServer/elicitation/request": {"action": "decline"},
}
"""Our answers to the requests that we never pass on."""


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
    rollout: str | None = Field(None, validation_alias=AliasPath("thread", "path"))
    """The file that holds its history."""
    approval_policy: Any
    sandbox: str = Field(validation_alias=AliasPath("sandbox", "type"))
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
    window_duration_mins: int | None = None
    resets_at: float | None = None
    """Unix time."""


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
            last, window = usage["last"], usage.get("modelContextWindow")
            parts = last.get("cachedInputTokens", 0), last["outputTokens"]
            return TokenUsage(turn, _tokens(usage["total"]), _tokens(last), window, *parts)
        case "turn/plan/updated", {"turnId": turn, "plan": plan}:
            return PlanUpdated(turn, tuple(PlanStep(each["step"], each["status"]) for each in plan))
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


def request(
    method: str, params: Json, reply: Callable[[Json], None]
) -> ToolCall | UserInputRequest | None:
    """The event that a request stands for, if it is one that we pass on."""
    match method, params:
        case "item/tool/call", {"turnId": turn, "tool": tool, "arguments": arguments}:
            return ToolCall(turn, tool, arguments, reply=reply)
        case "item/tool/requestUserInput", {"turnId": turn, "questions": questions}:
            return UserInputRequest(turn, tuple(map(_prompt, questions)), reply=reply)
    return None


def rate_windows(limits: Json) -> dict[tuple[str | None, str], RateWindow]:
    """Key an update's windows by limit and length. It names only those that it has news of."""
    return {
        (limits.get("limitId"), length): RateWindow.model_validate(limits[length])
        for length in ("primary", "secondary")
        if limits.get(length)
    }


def efforts(model: Json) -> list[str]:
    supported = (each["reasoningEffort"] for each in model["supportedReasoningEfforts"])
    return [*dict.fromkeys([model["defaultReasoningEffort"], *supported])]


def _tokens(usage: Json) -> int:
    """Count the tokens.

    `totalTokens` will not do: Codex sets it to the window's size on overflow.
    """
    return int(usage["inputTokens"] + usage["outputTokens"])


def _item(raw: Json) -> Item:
    action = {"id": raw.get("id", ""), "succeeded": raw.get("status", "completed") == "completed"}
    match raw:
        case {"type": "userMessage", "content": content}:
            text = "\n".join(part["text"] for part in content if part["type"] == "text")
            return UserMessage(
                raw.get("clientId"), text, any(p["type"] == "image" for p in content)
            )
        case {"type": "agentMessage", "text": text, "delivery": "async"}:
            return AgentMessage(text, "question" if raw.get("questions") else "aside")
        case {"type": "agentMessage", "text": text, "phase": "final_answer"}:
            return AgentMessage(text, "answer")
        case {"type": "agentMessage", "text": text, "phase": "partial_answer"}:
            return AgentMessage(text, "partial")
        case {"type": "agentMessage", "text": text}:
            return AgentMessage(text, "commentary" if raw.get("phase") else "unlabelled")
        case {"type": "commandExecution", "command": command}:
            return CommandRun(command, raw.get("exitCode"), **action)
        case {"type": "fileChange", "changes": changes}:
            return FileChange(tuple(change["path"] for change in changes), **action)
        case {"type": "dynamicToolCall", "tool": tool}:
            return ToolUse("ours", tool, **action)
        case {"type": "mcpToolCall", "server": server, "tool": tool}:
            return ToolUse("mcp", f"{server}.{tool}", **action)
        case {"type": "imageView"}:
            return ToolUse("image", "view_image", **action)
        case {"type": "sleep"}:
            return Sleep()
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


def _prompt(raw: Json) -> Question:
    options = tuple(option["label"] for option in raw.get("options") or ())
    return Question(raw["id"], raw["question"], options)
