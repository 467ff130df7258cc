"""`who`: list the teammates on a mesh."""

import json
from functools import partial

import mesh
from connector_codex.cli.config.destination import find_destination, person_member
from connector_codex.cli.config.flags import WhoFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.tables import roster_rows, roster_table
from mesh import Access


def run(flags: Sources[WhoFlags]) -> ExitCode:
    destination = find_destination(flags)
    with destination.explaining_no_broker():
        return run_until_stopped(
            partial(_list, destination.access, as_json=bool(flags.merged.json))
        )


async def _list(access: Access, *, as_json: bool) -> None:
    async with mesh.connect(access, person_member(access, "who")) as client:
        peers = client.roster.peers()
    print(json.dumps(roster_rows(peers)) if as_json else roster_table(peers))
