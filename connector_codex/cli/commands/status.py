"""`status`: a peer's scopes, with their open requests and usage."""

import json
from dataclasses import asdict

from connector_codex.cli.config.flags import StatusFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import find_peer
from connector_codex.cli.tables import local_time, table
from connector_codex.host.store.status import ScopeStatus, read_status


def run(flags: Sources[StatusFlags]) -> ExitCode:
    state_dir = find_peer(flags)
    report = read_status(state_dir)
    if flags.merged.json:
        print(json.dumps({**asdict(report), "state_dir": str(state_dir)}))
        return ExitCode.DONE
    peer = f"{report.name} ({report.principal}) is {'running' if report.running else 'stopped'}"
    print(table([("Peer", peer), ("State", state_dir)]), end="\n\n")
    headings = ("NAME", "SCOPE", "OPEN", "TURNS", "TOKENS", "MODEL", "LAST ACTIVE")
    print(table([headings, *map(_row, report.scopes)]) if report.scopes else "No messages yet.")
    return ExitCode.DONE


def _row(scope: ScopeStatus) -> tuple[object, ...]:
    when = scope.last_active and local_time(scope.last_active)
    counts = scope.open_requests, scope.turns, f"{scope.tokens:,}"
    return scope.name, scope.scope, *counts, scope.model, when
