"""`watch`: a live view of a peer's work."""

import sys
from collections.abc import AsyncIterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from rich.console import Console
from rich.live import Live
from rich.text import Text

from connector_codex.cli.commands.history import transcript
from connector_codex.cli.config.flags import WhichPeerFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.control import call
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import find_peer
from connector_codex.cli.scopes import MAX_NAME, scopes_called, with_conversation
from connector_codex.cli.tables import table
from connector_codex.host.request import ScopeId, clip
from connector_codex.host.store.database import Database
from connector_codex.host.store.history import TurnHistory
from connector_codex.host.store.names import ScopeNames
from connector_codex.host.store.status import reading

INTERVAL = 0.5
"""The seconds between two looks at the peer."""


def run(named: str | None, flags: Sources[WhichPeerFlags]) -> ExitCode:
    return run_until_stopped(partial(_watch, find_peer(flags), named), stopped=ExitCode.DONE)


async def _watch(state_dir: Path, named: str | None) -> None:
    """Redraw the view on a terminal. Into a pipe or a file, print each change."""
    await call(state_dir, "/work")
    with reading(state_dir) as db:
        if named is not None:
            scopes_called(db, named)
        if not sys.stdout.isatty():
            async for work, turn in _views(state_dir, db, named):
                print(f"{datetime.now():%H:%M:%S}", work, turn, sep="\n", flush=True)
        with Live(console=(console := Console()), auto_refresh=False) as live:
            async for work, turn in _views(state_dir, db, named):
                room = max(1, console.height - work.count("\n") - 3)
                view = "\n".join([work, "", *turn.splitlines()[-room:]])
                live.update(Text(view, no_wrap=True, overflow="ellipsis"), refresh=True)


async def _views(
    state_dir: Path, db: Database, named: str | None
) -> AsyncIterator[tuple[str, str]]:
    """Yield, at each change, the open work and the latest turn of the scope that was named."""
    shown = None
    while True:
        now = await call(state_dir, "/work")
        scopes = None if named is None else {*map(str, ScopeNames(db).scopes_called(named))}
        turn = TurnHistory(db).latest(scopes) if scopes else None
        view = (
            _work(now, scopes, db),
            transcript(turn, TurnHistory(db).entries(turn.id)) if turn else "",
        )
        if view != shown:
            yield (shown := view)
        await anyio.sleep(INTERVAL)


def _work(now: Any, scopes: set[str] | None, db: Database) -> str:
    cap = f" of {now['tokens_per_day']:,}" if now["tokens_per_day"] else ""
    today = f"{now['spent_today']:,}{cap} tokens today"
    rows = [_row(each, db) for each in now["scopes"] if scopes is None or each["scope"] in scopes]
    headings = ("CONVERSATION", "SERVING", "QUEUED", "TOKENS", "NOW")
    return f"{today}\n{table([headings, *rows]) if rows else 'Nothing is in hand.'}"


def _row(work: Any, db: Database) -> tuple[object, ...]:
    scope = ScopeId.parse(work["scope"])
    name = with_conversation(clip(ScopeNames(db).of(scope) or str(scope.parent), MAX_NAME), scope)
    turn = TurnHistory(db).latest([work["scope"]]) if work["serving"] else None
    tokens = f"{turn.tokens:,}" if turn and turn.outcome == "running" else None
    serving = clip(", ".join(work["serving"]), MAX_NAME)
    return name, serving, work["queued"], tokens, work["doing"]
