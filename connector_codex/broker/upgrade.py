"""Carrying over a state folder of 0.2.0, under which a whole team shared the broker's token.

That token is replaced, and kept in a file until all that it left behind has been dealt with. So an
upgrade that a crash has cut is finished by the next start.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from connector_codex.broker.record import BrokerRecord
from connector_codex.state import PeerIdentity, StateFolder, write_whole
from mesh import Access, Token, jetstream
from mesh.connection import Connection
from mesh.errors import NotFound
from mesh.login import login_for


def retire_shared_token(state_dir: Path, old: BrokerRecord) -> BrokerRecord:
    """Return a record with a new token, in which the gateway has the port that people know."""
    write_whole(_token_file(state_dir), old.token, durably=True)
    return replace(old, token=secrets.token_hex(16), port=0, gateway_port=old.port)


async def finish_upgrade(
    state_dir: Path, access: Access, move_operators_chats: Callable[[Access, Access], None]
) -> bool:
    """Deal with what the shared token left, and return whether there was one."""
    if not (path := _token_file(state_dir)).exists():
        return False
    move_operators_chats(replace(access, auth=Token(path.read_text(encoding="utf-8"))), access)
    await _delete_others_consumers(access, StateFolder(state_dir).identity())
    path.unlink()
    return True


def _token_file(state_dir: Path) -> Path:
    return state_dir / "mesh" / "shared-token"


async def _delete_others_consumers(access: Access, peer: PeerIdentity) -> None:
    """Delete every consumer but the peer's inbox and the roles' queues.

    A consumer outlives the token that made it, and could go on giving one person another's DMs.
    The messages stay, and a chat's next inbox starts after the last one that it has shown.
    """
    connection = Connection(access, login_for(access, "setup"))
    space, inbox = connection.space, f"dm_local-{peer.actor}-{peer.lifecycle_uid}"
    async with connection.opened():
        session = connection.latest
        for stream in (await jetstream.call(session, "STREAM.NAMES"))["streams"] or ():
            for name in await jetstream.consumer_names(session, stream):
                with suppress(NotFound):  # It may expire meanwhile.
                    info = await jetstream.call(session, f"CONSUMER.INFO.{stream}.{name}")
                    is_needed = name == inbox or stream == space.task_stream
                    if not is_needed or info["config"].get("deliver_subject"):
                        await jetstream.call(session, f"CONSUMER.DELETE.{stream}.{name}")
