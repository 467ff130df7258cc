"""`history`: the turns that a peer has taken, and what was said in them."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from textwrap import indent

from connector_codex.cli.config.flags import HistoryFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import find_peer
from connector_codex.cli.scopes import scopes_called, with_conversation
from connector_codex.cli.tables import local_time, table
from connector_codex.host.request import ScopeId
from connector_codex.host.store.database import DAY, Database
from connector_codex.host.store.history import HistoryEntry, TurnHistory, TurnRecord
from connector_codex.host.store.scopes import Threads
from connector_codex.host.store.status import reading
from connector_codex.runtime.workspace import branch_of, scopes_of_branch
from connector_codex.text import one_line, printable, shortened

MAX_FILES_SHOWN = 20

_MARKS = {"command": "$", "tool": "tool:", "error": "error:"}


def run(named: str | None, flags: Sources[HistoryFlags]) -> ExitCode:
    state_dir, since, as_json = find_peer(flags), start_of_period(flags.merged), flags.merged.json
    with reading(state_dir) as db:
        scopes = None if named is None else {*map(str, _scopes_meant(db, state_dir, named))}
        past = TurnHistory(db)
        turns = [*past.turns(since=since, scopes=scopes)]
        entries = {turn.id: past.entries(turn.id) for turn in turns if as_json or scopes}
    if as_json:
        print(json.dumps([_as_json(turn, entries[turn.id], whole=bool(scopes)) for turn in turns]))
    elif not turns:
        print(f"No turns since {local_time(since)}. --since looks further back.")
    elif scopes:
        print("\n\n".join(transcript(turn, entries[turn.id]) for turn in turns))
    else:
        headings = ("WHEN", "WHO", "WHERE", "OUTCOME", "COMMANDS", "FILES", "TOKENS")
        print(table([headings, *map(_row, turns)]))
    return ExitCode.DONE


def _scopes_meant(db: Database, state_dir: Path, named: str) -> list[ScopeId]:
    """Return the scopes that made the branch of this name, or else those that are called so."""
    if not named.startswith("codex/"):
        return scopes_called(db, named)
    owners = scopes_of_branch(state_dir, named)
    makers = [
        scope
        for scope, _ in Threads(db).all()
        if scope.slug in owners or branch_of(state_dir, scope.slug) == named
    ]
    return makers or scopes_called(db, named)


def start_of_period(flags: HistoryFlags) -> float:
    return max(1, time.time() - (flags.since or 7 * DAY))


def transcript(turn: TurnRecord, entries: list[HistoryEntry]) -> str:
    """Lay out one turn. Its text is indented, so that none can pass for a heading."""
    lines = [
        one_line(f"{local_time(turn.at)}  {turn.scope}  {turn.outcome}  {turn.tokens:,} tokens")
    ]
    for entry in entries:
        mark = _MARKS.get(entry.kind) or f"{one_line(entry.who or 'Codex')}:"
        lines.append(f"  {mark} {indent(printable(entry.text.strip()), ' ' * 6).lstrip(' ')}")
    if files := turn.files:
        lines.append(f"  changed: {one_line(', '.join(shortened(files, MAX_FILES_SHOWN)))}")
    return "\n".join(lines)


def _row(turn: TurnRecord) -> tuple[object, ...]:
    scope = ScopeId.parse(turn.scope)
    pull = f"pull/{scope.name.rpartition('/')[2]}"
    place = {"channel": f"#{scope.name}", "dm": "DM", "pull": pull}.get(scope.kind, scope.kind)
    return (
        local_time(turn.at),
        ", ".join(sender.name or sender.principal for sender in turn.senders),
        with_conversation(place, scope),
        *(turn.outcome, turn.commands, len(turn.files), f"{turn.tokens:,}"),
    )


def _as_json(turn: TurnRecord, entries: list[HistoryEntry], *, whole: bool) -> dict[str, object]:
    return {
        "at": turn.at,
        "scope": turn.scope,
        "senders": [{"name": each.name, "principal": each.principal} for each in turn.senders],
        "model": turn.model,
        "outcome": turn.outcome,
        "commands": [entry.text for entry in entries if entry.kind == "command"],
        "files": turn.files,
        "tokens": turn.tokens,
        **({"conversation": [*map(asdict, entries)]} if whole else {}),
    }
