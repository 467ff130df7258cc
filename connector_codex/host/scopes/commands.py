"""The slash commands that report on a scope or change it."""

import re
import time

from connector_codex.errors import SetupError
from connector_codex.host.conversation.events import Delegated, Performed
from connector_codex.host.request import Command, Request
from connector_codex.host.scopes import prompt as framing
from connector_codex.host.scopes.thread import ScopeThread, person
from connector_codex.host.services import Services
from connector_codex.runtime import View

HELP = """\
Write to me, or mention me on a channel. A follow-up steers the work in hand.
/cancel, /stop: stop the work in hand and drop what is queued
/status: what I am doing here, the queue, the model and usage
/new: start this conversation afresh; work that is not committed stays
/compact: shorten this conversation's history
/model [NAME | default]: show or change this conversation's model
/diff [--stat] [PATH]: show this conversation's work
/commit [--branch NAME] [message]: put that work on a branch
/sync: move that work onto the project's current commit
/approve CODE, /deny CODE: for operators"""


async def perform(
    request: Request, thread: ScopeThread, services: Services
) -> Performed | Delegated:
    """Run a command that waited its turn, and that needs no turn of Codex's."""
    match request.command:
        case Command.NEW:
            await thread.forget()
            services.context.forget(request.scope, until=request.sent_at)
            return Performed(f"Started a new conversation. {await _files_afresh(thread)}")
        case Command.MODEL:
            return await _model(request, thread, services)
        case Command.DIFF:
            return Performed(await thread.workspace.files.diff(_view(request.text)))
        case Command.COMMIT:
            branch, message = _commit_arguments(request.text)
            outcome = await thread.workspace.files.commit(branch, message, person(request.asker))
        case _:
            outcome = await thread.workspace.files.sync()
    if not outcome.conflicts:
        return Performed(outcome.text)
    command = str(request.command)
    return Delegated(framing.conflicts(request.asker, command, outcome.text, outcome.conflicts))


async def compact(request: Request, thread: ScopeThread) -> Performed | None:
    """None if it has begun a Codex turn."""
    opened = await thread.open([request.asker])
    if not thread.record.has_history:
        return Performed("There is nothing to compact yet.")
    await thread.compact(opened)
    return None


async def _files_afresh(thread: ScopeThread) -> str:
    try:
        return await thread.workspace.files.start_afresh()
    except SetupError as error:
        return f"Its files stay as they were. {error}"


def _view(argument: str) -> View:
    path = re.sub(r"^--stat(\s+|$)|\s+--stat$", "", argument)
    if path.startswith("-"):
        raise SetupError("/diff takes only --stat and a path.")
    return View(stat=path != argument, path=path.strip('"'))


def _commit_arguments(argument: str) -> tuple[str | None, str]:
    if named := re.fullmatch(r"--branch(?:=|\s+)([^\s\0-][^\s\0]*)\s*(.*)", argument, re.DOTALL):
        return named[1], named[2]
    if re.match(r"--|-[bm]\b", argument) or re.search(r"\s--branch[= ]\S+$", argument):
        raise SetupError("Write that as /commit [--branch NAME] [message].")
    return None, argument


async def _model(request: Request, thread: ScopeThread, services: Services) -> Performed:
    known = await thread.server.models()
    listing = f"Codex lists {', '.join(known)}."
    if not request.text:
        return Performed(f"The model here is {_model_of(thread)}. {listing}")
    if not re.fullmatch(r"[\w.:/@+-]{1,128}", request.text, re.ASCII):
        return Performed(f"That is not a model's name. {listing}", "refused")
    if request.text.lower() == "default":
        # A thread remembers its last model, so going back takes a name.
        chosen = None if services.codex.model else next(iter(known), None)
    else:
        chosen = request.text
    model = chosen or services.codex.model
    services.journal.update_scope(
        request.scope, chosen_model=chosen, model=model, last_active=time.time()
    )
    doubt = f" If the provider does not know it, use /model default. {listing}"
    return Performed(f"The model here is now {model}.{doubt * (chosen not in [None, *known])}")


async def status(doing: str, queued: int, thread: ScopeThread, services: Services) -> str:
    record, server = thread.record, services.slots.server
    window = server and server.rate_limits and server.rate_limits.primary
    try:
        files = await thread.workspace.files.status()
    except SetupError as error:
        files = str(error)
    return "\n".join(
        [
            f"Now: {doing}",
            f"Queued: {queued}",
            f"Files: {files}",
            f"Model: {_model_of(thread)}",
            f"Used here: {record.turns} turn{'s' * (record.turns != 1)}, {record.tokens:,} tokens",
            f"Rate limit: {f'{window.used_percent:.0f}% used' if window else 'none reported'}",
        ]
    )


def _model_of(thread: ScopeThread) -> str:
    return thread.model or thread.record.model or "Codex's default"
