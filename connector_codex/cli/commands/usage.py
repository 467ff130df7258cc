"""`usage`: who spent how many tokens."""

import json
from dataclasses import asdict

from connector_codex.cli.commands.history import start_of_period
from connector_codex.cli.config.flags import UsageFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import find_peer
from connector_codex.cli.tables import local_time, table
from connector_codex.host.request import ScopeId
from connector_codex.host.store.history import TurnHistory
from connector_codex.host.store.ledger import Tokens
from connector_codex.host.store.names import ScopeNames
from connector_codex.host.store.status import reading

_HEADINGS = {
    "person": ("NAME", "PRINCIPAL"),
    "scope": ("NAME", "SCOPE"),
    "model": ("MODEL",),
    "day": ("DAY (UTC)",),
}


def run(flags: Sources[UsageFlags]) -> ExitCode:
    by, since = flags.merged.by or "person", start_of_period(flags.merged)
    with reading(find_peer(flags)) as db:
        rows = [asdict(each) for each in TurnHistory(db).spent(by, since=since)]
        if by == "scope":
            for row in rows:
                row["name"] = ScopeNames(db).of(ScopeId.parse(row["key"]))
    total = sum(row["tokens"] for row in rows)
    if flags.merged.json:
        print(json.dumps({"by": by, "since": since, "tokens": total, "rows": rows}))
        return ExitCode.DONE
    headings = _HEADINGS[by]
    counts = ("turns", "tokens", *Tokens._fields)
    lines = [
        (*(row["name"], row["key"])[-len(headings) :], *(f"{row[each]:,}" for each in counts))
        for row in rows
    ]
    if lines:
        print(table([(*headings, *map(str.upper, counts)), *lines]), end="\n\n")
    print(f"{total:,} tokens since {local_time(since)}.")
    return ExitCode.DONE
