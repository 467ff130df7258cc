"""Carries out the slash commands that report on a scope or change it, and words their replies.

`connector_codex.commands` declares and parses them.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import assert_never

from connector_codex import commands
from connector_codex.app_server import RateWindow
from connector_codex.errors import SetupError
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.conversation.events import CommandDone, CommandNeedsModel
from connector_codex.host.redaction import without_paths
from connector_codex.host.request import BranchName, Request
from connector_codex.host.scopes import work_commands
from connector_codex.host.scopes.prompt import Prompts, person
from connector_codex.host.scopes.pull_requests import PullRequestWork
from connector_codex.host.scopes.repair import ThreadRepair
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.runtime.workspace import ModelNeeded
from connector_codex.settings import Limits
from connector_codex.text import counted

_ELSEWHERE = (
    "\nProject: the one that this conversation began in, not the one that I was last started in. "
    "My operator can move it with --workspace"
)

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_ANY_MODELS_EFFORTS = [*dict.fromkeys(["medium", *_EFFORTS])]
"""The levels to offer for a model that Codex does not list. The first is its default."""
_UNITS = ((24 * 60, "day"), (60, "hour"), (1, "minute"))


@dataclass(frozen=True)
class CommandRunner:
    """Runs one scope's queued commands, and words its `/status`."""

    thread: ScopeThread
    repair: ThreadRepair
    prompts: Prompts
    gate: Gate
    limits: Limits
    pull_requests: PullRequestWork

    async def run(
        self, command: commands.Queued, request: Request
    ) -> CommandDone | CommandNeedsModel:
        """Run a command that has reached the front of the queue. A `SetupError` refuses it."""
        try:
            if not isinstance(command, commands.OpenPullRequest):  # That asks the forge first.
                await self.pull_requests.end_merged_task()
            return await self._run(command, request)
        except ModelNeeded as needed:
            return work_commands.handed_over(needed, commits=not isinstance(command, commands.Sync))

    async def _run(self, command: commands.Queued, request: Request) -> CommandDone:
        match command:
            case commands.New(base):
                return await self._new(base, request)
            case commands.ChooseModel(model):
                return await self._model(model)
            case commands.ChooseEffort(level):
                return await self._effort(level)
            case commands.Diff(stat, path):
                diffed = await self.thread.workspace.diff(stat=stat, path=path)
                text = work_commands.diffed(diffed, stat=stat)
                return CommandDone(text, "refused" if diffed.patch.is_cut else "completed")
            case commands.Get(path):
                return await work_commands.get(self.thread.workspace, path, request.asker)
            case commands.CommitWork(branch, message):
                result = await self.thread.workspace.commit(branch, message, person(request.asker))
                if update := result.published:
                    self.pull_requests.follow(update.branch, request.asker)
                    text = work_commands.committed(result)
                    named = (BranchName(name=update.branch),)
                    is_stuck = update.push and update.push.failure
                    return CommandDone(text, "refused" if is_stuck else "completed", named)
                return work_commands.not_committed(
                    result, "/list shows which conversations have work."
                )
            case commands.OpenPullRequest(title):
                return await self.pull_requests.open(title, request.asker)
            case commands.Sync():
                return CommandDone(work_commands.synced(await self.thread.workspace.sync()))
            case commands.Discard():
                return CommandDone(work_commands.discarded(await self.thread.workspace.discard()))
            case _:
                assert_never(command)

    async def status(self, request: Request, doing: str, queued: int) -> str:
        usage = self.gate.usage(request.scope)
        try:
            workspace = self.thread.workspace
            task = await self.pull_requests.task_status()
            folder, base, files = (
                workspace.folder.name,
                work_commands.base(task),
                work_commands.status(task),
            )
            if workspace.is_elsewhere:
                files += _ELSEWHERE
        except SetupError as error:
            folder, base, files = "not known", "not known", without_paths(str(error))
        return "\n".join(
            [
                f"Now: {doing}",
                f"Queued: {queued}",
                f"Folder: {folder}",
                f"Base: {base}",
                f"Files: {files}",
                f"Model: {self._model_name}",
                f"Effort: {self._effort_name}",
                f"Used here: {counted(usage.turns, 'turn')}, {usage.tokens:,} tokens",
                f"Rate limit: {_describe_window(self.gate.fullest_window)}",
            ]
        )

    @property
    def _model_name(self) -> str:
        return self.thread.model or self.thread.saved.model or "Codex's default"

    @property
    def _effort_name(self) -> str:
        return self.thread.effort or "the model's default"

    async def _new(self, base: str | None, request: Request) -> CommandDone:
        """Forget the thread. If a base is named and cannot be had, nothing at all changes."""
        by = person(request.asker)
        started = await self.thread.workspace.start_task(base, by) if base else None
        if started and started.continued_branch:
            self.pull_requests.follow(started.continued_branch, request.asker)
        self.prompts.forget_background(heard_until=request.received_at)
        await self.repair.forget()
        try:
            files = work_commands.started(
                started or await self.thread.workspace.start_task(None, by)
            )
        except SetupError as error:
            files = f"Its files stay as they were; /discard drops them. {without_paths(str(error))}"
        return CommandDone(f"Started a new conversation. {files}")

    async def _model(self, name: str | None) -> CommandDone:
        known = await self.gate.server.models()
        listed = known if self.thread.lists_models else []
        listing = f" Codex lists {', '.join(listed)}." if listed else ""
        if allowed := self.limits.models:
            listed, listing = [*allowed], f" You can choose {', '.join(allowed)} or default."
        if not name:
            return CommandDone(f"The model here is {self._model_name}.{listing}")
        chosen = None if name.lower() == "default" else name
        if allowed and chosen not in (None, *allowed):
            return CommandDone(f"My operator does not allow that model.{listing}", "refused")
        self.thread.choose_model(chosen, known)
        text = f"The model here is now {self._model_name}.{await self._fit_the_effort()}"
        if chosen and chosen not in listed:
            text += f" If the provider does not know it, use /model default.{listing}"
        return CommandDone(text)

    async def _fit_the_effort(self) -> str:
        """Reset an effort that the new model lacks, and return a sentence that says so, or ""."""
        effort, levels = self.thread.effort, await self._levels()
        if not (effort and levels) or effort in levels:
            return ""
        fitting = next((each for each in levels if each in self.limits.efforts), levels[0])
        self.thread.choose_effort(fitting, levels[0])
        return f" It has no effort {effort}, so that is now {fitting}."

    async def _levels(self) -> list[str] | None:
        """Return the efforts of the model that the next turn will run on, if Codex lists it."""
        server = self.gate.server
        model = self.thread.model or self.thread.saved.model or await server.default_model()
        return (await server.efforts()).get(model or "")

    async def _effort(self, level: str | None) -> CommandDone:
        levels = await self._levels() or _ANY_MODELS_EFFORTS
        allowed = [each for each in levels if each in (self.limits.efforts or levels)]
        listing = f"The levels are {', '.join(sorted(allowed, key=_rank)) or 'only default'}."
        if not level:
            return CommandDone(f"The effort here is {self._effort_name}. {listing}")
        if level not in (*levels, "default"):
            return CommandDone(f"This model has no such effort. {listing}", "refused")
        if level not in (*allowed, "default"):
            return CommandDone(f"My operator does not allow that effort. {listing}", "refused")
        self.thread.choose_effort(None if level == "default" else level, levels[0])
        return CommandDone(f"The effort here is now {self._effort_name}.")


def _rank(effort: str) -> int:
    return (*_EFFORTS, effort).index(effort)


def _describe_window(window: RateWindow | None) -> str:
    if window is None:
        return "none reported"
    minutes = window.window_duration_mins or 0
    size, unit = next((size, unit) for size, unit in _UNITS if minutes % size == 0)
    length = f" of the {minutes // size}-{unit} limit" if minutes else ""
    reset = f", until {in_utc(window.resets_at)}" if window.resets_at else ""
    return f"{window.used_percent:.0f}% used{length}{reset}"


def in_utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"
