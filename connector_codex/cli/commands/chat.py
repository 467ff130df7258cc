"""`chat`: talk with a teammate, or on a channel."""

import sys
from collections.abc import Callable
from functools import partial

import mesh
from connector_codex.cli.config.destination import Destination, find_destination, person_member
from connector_codex.cli.config.flags import ChatFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode, tell
from connector_codex.client.chat import Apply
from connector_codex.client.identity import ClientIdentity, open_identity, own_name
from mesh import Client


def run(flags: Sources[ChatFlags]) -> ExitCode:
    merged = flags.merged
    destination = find_destination(flags, merged.channel)
    name, target = own_name(merged.name, destination.peer), destination.target(merged.to)
    with destination.explaining_no_broker():
        chat = partial(_chat, destination, name, target, merged.conversation)
        return run_until_stopped(chat, stopped=ExitCode.DONE)


async def _chat(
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
    """Run a chat at the terminal, or line by line if stdin or stdout is a pipe."""
    if sys.stdin.isatty() and sys.stdout.isatty():
        from connector_codex.cli.terminal import interactive

        return await interactive.converse(client, identity, target, peer, apply, reason_to_stay)

    from connector_codex.cli.terminal import piped

    return await piped.converse(client, identity, target, peer, apply)
