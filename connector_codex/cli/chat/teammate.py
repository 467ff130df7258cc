"""`chat` and `who`: joining a mesh as a person."""

import json
import sys
from collections.abc import Callable

import mesh
from connector_codex.cli.chat.person import Seat, Venue, seated, visitor
from connector_codex.cli.chat.session import Apply
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.tables import roster_rows, roster_table
from mesh import Client


async def chat(venue: Venue, name: str, target: str, conversation: str | None) -> ExitCode:
    async with (
        seated(venue.access, "chat", name, venue.channels, conversation=conversation) as seat,
        mesh.connect(venue.access, seat.member) as client,
    ):
        return await converse(client, seat, target, venue.peer)


async def converse(
    client: Client,
    seat: Seat,
    target: str,
    peer: str,
    apply: Apply | None = None,
    reason_to_stay: Callable[[], str | None] = lambda: None,
) -> ExitCode:
    if sys.stdin.isatty() and sys.stdout.isatty():
        from connector_codex.cli.chat import terminal

        return await terminal.converse(client, seat, target, peer, apply, reason_to_stay)

    from connector_codex.cli.chat import piped

    return await piped.converse(client, seat, target, peer, apply)


async def who(venue: Venue, *, as_json: bool) -> None:
    async with mesh.connect(venue.access, visitor(venue.access, "who")) as client:
        peers = client.roster.peers()
    print(json.dumps(roster_rows(peers)) if as_json else roster_table(peers))
