"""The slash commands that report on a scope or change it."""

import re
import time

from connector_codex.host.conversation.vocabulary import Performed
from connector_codex.host.naming import slug_of
from connector_codex.host.requests import Command, Request
from connector_codex.host.services import Services
from connector_codex.host.thread import ScopeThread

HELP = """\
Write to me, or mention me on a channel. A follow-up steers the work in hand.
/cancel, /stop: stop the work in hand and drop what is queued
/status: what I am doing here, the queue, the model and usage
/new: start this conversation afresh; files stay as they are
/compact: shorten this conversation's history
/model [NAME | default]: show or change this conversation's model
/diff: show the uncommitted changes
/commit [message]: put this conversation's own checkout on a branch
/approve CODE, /deny CODE: for operators"""


async def perform(request: Request, thread: ScopeThread, services: Services) -> Performed | None:
    """Run a command that waited its turn. None if it has begun a Codex turn."""
    if request.command is Command.NEW:
        await thread.forget()
        services.context.forget(request.scope, until=request.sent_at)
        return Performed("Started a new conversation. Files are as they were.")
    if request.command is Command.MODEL:
        return await _model(request, thread, services)
    opened, slug = await thread.open([request.asker]), slug_of(request.scope)
    if request.command is Command.DIFF:
        return Performed(await services.codex.diff(thread.server, slug, opened.cwd))
    if request.command is Command.COMMIT:
        return Performed(await services.codex.commit(thread.server, slug, request.text))
    if not thread.record.has_history:
        return Performed("There is nothing to compact yet.")
    await thread.compact(opened)
    return None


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


def status(doing: str, queued: int, thread: ScopeThread, services: Services) -> str:
    record, server = thread.record, services.slots.server
    window = server and server.rate_limits and server.rate_limits.primary
    return "\n".join(
        [
            f"Now: {doing}",
            f"Queued: {queued}",
            f"Model: {_model_of(thread)}",
            f"Used here: {record.turns} turn{'s' * (record.turns != 1)}, {record.tokens:,} tokens",
            f"Rate limit: {f'{window.used_percent:.0f}% used' if window else 'none reported'}",
        ]
    )


def _model_of(thread: ScopeThread) -> str:
    return thread.model or thread.record.model or "Codex's default"
