"""`chat` and `who`: joining a mesh as a person."""

import json
import sys
from collections.abc import Callable

import mesh
from connector_codex.cli.config.destination import Destination, person_member
from connector_codex.cli.exits import ExitCode, tell
from connector_codex.cli.tables import roster_rows, roster_table
from connector_codex.client.chat import Apply
from connector_codex.client.identity import ClientIdentity, open_identity
from mesh import Client


async def chat(
    destination: Destination, name: str, target: str, conversation: str | None
) -> ExitCode:
    member = person_member(destination.access, name, destination.channels)
    async with (
        open_identity(
            destination.access, member, "chat", tell=tell, conversation=conversation
        ) as identity,
        mesh.connect(destination.access, identity.member) as client,
    ):
        return await converse(client, identity, target, destination.peer)


async def converse(
    client: Client,
    identity: ClientIdentity,
    target: str,
    peer: str,
    apply: Apply | None = None,
    reason_to_stay: Callable[[], str | None] = lambda: None,
) -> ExitCode:
    if sys.stdin.isatty() and sys.stdout.isatty():
        from connector_codex.cli.terminal import interactive

        return await interactive.converse(client, identity, target, peer, apply, reason_to_stay)

    from connector_codex.cli.terminal import piped

    return await piped.converse(client, identity, target, peer, apply)


async def who(destination: Destination, *, as_json: bool) -> None:
    async with mesh.connect(destination.access, person_member(destination.access, "who")) as client:
        peers = client.roster.peers()
    print(json.dumps(roster_rows(peers)) if as_json else roster_table(peers))
