"""The slash commands that report on a scope or change it."""

import json
import re
from dataclasses import dataclass

from connector_codex.app_server import RateWindow
from connector_codex.errors import SetupError
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.conversation.events import Delegated, Performed
from connector_codex.host.discretion import without_places
from connector_codex.host.request import Asker, Request
from connector_codex.host.scopes.healer import Healer
from connector_codex.host.scopes.prompt import Prompts, label
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.protocol import Command
from connector_codex.runtime import Person, View

HELP = """\
Write to me, or mention me on a channel. A follow-up steers the work in hand.
/cancel, /stop: stop the work in hand and drop what is queued
/cancel mine: on a channel, stop only your own requests
/status: what I am doing here, the queue, the folder, the model and usage
/new: start this conversation afresh; work that is not committed stays
/compact: shorten this conversation's history
/model [NAME | default]: show or change this conversation's model
/effort [LEVEL | default]: show or change how hard the model thinks here
/diff [--stat] [PATH]: show this conversation's work
/commit [--branch NAME] [message]: put that work on a branch
/sync: move that work onto the project's current commit
/approve CODE, /deny CODE: for operators"""

_ELSEWHERE = (
    "\nProject: the one that this conversation began in, not the one that I was last started in. "
    "My operator can move it with --workspace"
)

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_ANY_MODELS_EFFORTS = [*dict.fromkeys(["medium", *_EFFORTS])]
"""For one that Codex does not list."""
_UNITS = ((24 * 60, "day"), (60, "hour"), (1, "minute"))

_RESOLVE = (
    "{cause}, in the files below. Edit each so that it keeps the intent of both sides, and remove "
    "the conflict markers. Where there are none, one side deleted the file or it is binary. No "
    "rebase or merge is in progress. Check the result, say what you did, and say that /commit "
    "will put it on the branch."
)


def person(asker: Asker) -> Person:
    return Person(label(asker.sender.name), asker.sender.principal)


@dataclass(frozen=True)
class Commands:
    thread: ScopeThread
    healer: Healer
    prompts: Prompts
    gate: Gate

    async def perform(self, request: Request) -> Performed | Delegated:
        """Run a command that waited its turn, and that needs no turn of Codex's."""
        match request.command:
            case Command.NEW:
                return await self._new(request)
            case Command.MODEL:
                return await self._model(request.text)
            case Command.EFFORT:
                return await self._effort(request.text.lower())
            case Command.DIFF:
                return Performed(await self.thread.workspace.files.diff(_view(request.text)))
            case Command.COMMIT:
                branch, message = _commit_arguments(request.text)
                by = person(request.asker)
                outcome = await self.thread.workspace.files.commit(branch, message, by)
            case _:
                outcome = await self.thread.workspace.files.sync()
        if not outcome.conflicts:
            return Performed(outcome.text)
        files = [json.dumps(path) for path in outcome.conflicts[:200]]
        return Delegated("\n".join([_RESOLVE.format(cause=outcome.text), *files]))

    async def status(self, request: Request, doing: str, queued: int) -> str:
        usage = self.gate.usage(request.scope)
        try:
            workspace = self.thread.workspace
            folder = await workspace.whereabouts()
            files = await workspace.files.status() + _ELSEWHERE * workspace.is_elsewhere
        except SetupError as error:
            folder, files = "not known", without_places(str(error))
        return "\n".join(
            [
                f"Now: {doing}",
                f"Queued: {queued}",
                f"Folder: {folder}",
                f"Files: {files}",
                f"Model: {self._model_name}",
                f"Effort: {self._effort_name}",
                f"Used here: {usage.turns} turn{'s' * (usage.turns != 1)}, {usage.tokens:,} tokens",
                f"Rate limit: {_spell(self.gate.fullest_window)}",
            ]
        )

    @property
    def _model_name(self) -> str:
        return self.thread.model or self.thread.saved.model or "Codex's default"

    @property
    def _effort_name(self) -> str:
        return self.thread.effort or "the model's default"

    async def _new(self, request: Request) -> Performed:
        self.prompts.forget_background(heard_until=request.received_at)
        await self.healer.forget()
        try:
            files = await self.thread.workspace.files.start_afresh()
        except SetupError as error:
            files = f"Its files stay as they were. {without_places(str(error))}"
        return Performed(f"Started a new conversation. {files}")

    async def _model(self, name: str) -> Performed:
        known = await self.gate.server.models()
        listed = known if self.thread.lists_models else []
        listing = f" Codex lists {', '.join(listed)}." * bool(listed)
        if not name:
            return Performed(f"The model here is {self._model_name}.{listing}")
        if not re.fullmatch(r"[\w.:/@+-]{1,128}", name, re.ASCII):
            return Performed(f"That is not a model's name.{listing}", "refused")
        chosen = None if name.lower() == "default" else name
        self.thread.choose_model(chosen, known)
        doubt = f" If the provider does not know it, use /model default.{listing}"
        is_unknown = chosen is not None and chosen not in listed
        effort = await self._fit_the_effort()
        return Performed(f"The model here is now {self._model_name}.{effort}{doubt * is_unknown}")

    async def _fit_the_effort(self) -> str:
        """Codex would send the provider one that only the last model had."""
        effort, levels = (
            self.thread.effort,
            (await self.gate.server.efforts()).get(self._model_name),
        )
        if not (effort and levels) or effort in levels:
            return ""
        self.thread.choose_effort(levels[0], levels[0])
        return f" It has no effort {effort}, so that is now {levels[0]}."

    async def _effort(self, level: str) -> Performed:
        by_model = await self.gate.server.efforts()
        levels = by_model.get(self._model_name, _ANY_MODELS_EFFORTS)
        listing = f"The levels are {', '.join(sorted(levels, key=_rank))}."
        if not level:
            return Performed(f"The effort here is {self._effort_name}. {listing}")
        if level not in (*levels, "default"):
            return Performed(f"This model has no such effort. {listing}", "refused")
        self.thread.choose_effort(None if level == "default" else level, levels[0])
        return Performed(f"The effort here is now {self._effort_name}.")


def _rank(effort: str) -> int:
    return (*_EFFORTS, effort).index(effort)


def _spell(window: RateWindow | None) -> str:
    if window is None:
        return "none reported"
    minutes = window.window_duration_mins or 0
    size, unit = next((size, unit) for size, unit in _UNITS if minutes % size == 0)
    length = f" of the {minutes // size}-{unit} limit" if minutes else ""
    return f"{window.used_percent:.0f}% used{length}"


def _view(argument: str) -> View:
    path = re.sub(r"^--stat(\s+|$)|\s+--stat$", "", argument)
    if path.startswith("-"):
        raise SetupError("/diff takes only --stat and a path.")
    return View(stat=path != argument, path=_unquoted(path))


def _commit_arguments(argument: str) -> tuple[str | None, str]:
    name = r"""(["'][^\0]*?["']|[^\s\0-][^\s\0]*)"""
    if named := re.fullmatch(rf"--branch(?:=|\s+){name}\s*(.*)", argument, re.DOTALL):
        return _unquoted(named[1]), _unquoted(named[2])
    if re.match(r"--|-[bm]\b", argument) or re.search(r"\s--branch[= ]\S+$", argument):
        raise SetupError("Write that as /commit [--branch NAME] [message].")
    return None, _unquoted(argument)


def _unquoted(text: str) -> str:
    """People quote a path, a name or a message as they would for git in a shell."""
    quote, inside = text[:1], text[1:-1]
    is_quoted = quote in ("'", '"') and text.endswith(quote) and quote not in inside
    return inside if is_quoted and len(text) > 1 else text
