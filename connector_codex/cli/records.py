"""`history` and `usage`: what the journal says was done, for whom and at what cost."""

import json
import time
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from textwrap import indent

from connector_codex.cli.tables import table
from connector_codex.errors import SetupError
from connector_codex.host.request import ScopeId, clip
from connector_codex.host.store.database import Database
from connector_codex.host.store.history import Entry, Heading, History, TurnRecord
from connector_codex.host.store.names import Names
from connector_codex.host.store.status import reading
from connector_codex.text import one_line, printable

MAX_FILES_SHOWN = 20
MAX_NAME = 30

_MARKS = {"command": "$", "tool": "tool:", "error": "error:"}


def scopes_called(db: Database, word: str) -> list[ScopeId]:
    if scopes := Names(db).scopes_called(word):
        return scopes
    raise SetupError(f"No conversation is called {word!r}", "`cotal-codex status` lists them.")


def told_apart(name: str, scope: ScopeId) -> str:
    """One person can have several conversations."""
    return f"{name} ({clip(scope.origin, MAX_NAME)})" if scope.origin else name


def moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"


def history(state_dir: Path, named: str | None, *, period: float, as_json: bool) -> None:
    since = max(1, time.time() - period)
    with reading(state_dir) as db:
        scopes = None if named is None else {*map(str, scopes_called(db, named))}
        past = History(db)
        turns = [*past.turns(since=since, scopes=scopes)]
        entries = {turn.id: past.entries(turn.id) for turn in turns if as_json or scopes}
    if as_json:
        print(json.dumps([_as_json(turn, entries[turn.id], whole=bool(scopes)) for turn in turns]))
    elif not turns:
        print(f"No turns since {moment(since)}. --since looks further back.")
    elif scopes:
        print("\n\n".join(told(turn, entries[turn.id]) for turn in turns))
    else:
        headings = ("WHEN", "WHO", "WHERE", "OUTCOME", "COMMANDS", "FILES", "TOKENS")
        print(table([headings, *map(_row, turns)]))


def told(turn: TurnRecord, entries: list[Entry]) -> str:
    """Indented, so that nobody's text can pass for a heading."""
    lines = [one_line(f"{moment(turn.at)}  {turn.scope}  {turn.outcome}  {turn.tokens:,} tokens")]
    for entry in entries:
        mark = _MARKS.get(entry.kind) or f"{one_line(entry.who or 'Codex')}:"
        lines.append(f"  {mark} {indent(printable(entry.text.strip()), ' ' * 6).lstrip(' ')}")
    if files := turn.files:
        more = [f"and {len(files) - MAX_FILES_SHOWN:,} more"] * (len(files) > MAX_FILES_SHOWN)
        lines.append(f"  changed: {one_line(', '.join([*files[:MAX_FILES_SHOWN], *more]))}")
    return "\n".join(lines)


def _row(turn: TurnRecord) -> tuple[object, ...]:
    scope = ScopeId.parse(turn.scope)
    return (
        moment(turn.at),
        ", ".join(sender.name or sender.principal for sender in turn.senders),
        {"channel": f"#{scope.name}", "dm": told_apart("DM", scope)}.get(scope.kind, scope.kind),
        *(turn.outcome, turn.commands, len(turn.files), f"{turn.tokens:,}"),
    )


def _as_json(turn: TurnRecord, entries: list[Entry], *, whole: bool) -> dict[str, object]:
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


def usage(state_dir: Path, by: Heading, *, period: float, as_json: bool) -> None:
    since = max(1, time.time() - period)
    with reading(state_dir) as db:
        rows = [asdict(each) for each in History(db).spent(by, since=since)]
        for row in rows if by == "scope" else ():
            row["name"] = Names(db).of(ScopeId.parse(row["key"]))
    total = sum(row["tokens"] for row in rows)
    if as_json:
        print(json.dumps({"by": by, "since": since, "tokens": total, "rows": rows}))
        return
    headings = {"person": ("NAME", "PRINCIPAL"), "scope": ("NAME", "SCOPE"), "day": ("DAY (UTC)",)}
    first = headings.get(by, ("MODEL",))
    lines = [
        (*(row["name"], row["key"])[-len(first) :], row["turns"], f"{row['tokens']:,}")
        for row in rows
    ]
    if lines:
        print(table([(*first, "TURNS", "TOKENS"), *lines]), end="\n\n")
    print(f"{total:,} tokens since {moment(since)}.")
