"""`invite`, `revoke`, `people` and `link`: who may reach the peer of `up`."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from connector_codex.broker.gateway.server import disconnect_removed
from connector_codex.broker.listener import address
from connector_codex.broker.people import PeopleFile, Person, same_name
from connector_codex.broker.record import SPACE, BrokerRecord, running_record, saved_record
from connector_codex.cli.config.flags import InviteFlags, StatusFlags, WhichPeerFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.control import call
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode, tell
from connector_codex.cli.find_peer import find_peer
from connector_codex.cli.tables import local_time, table
from connector_codex.errors import SetupError
from connector_codex.host.store.history import TurnHistory
from connector_codex.host.store.status import read_status, reading
from connector_codex.settings import DEFAULT_NAME
from connector_codex.state import StateFolder
from connector_codex.text import one_line
from mesh import Access, Invitation, Link


def invite(name: str, flags: Sources[InviteFlags]) -> ExitCode:
    return run_until_stopped(partial(_invite, *_find_up(flags), name, flags.merged))


def revoke(name: str, flags: Sources[WhichPeerFlags]) -> ExitCode:
    return run_until_stopped(partial(_revoke, *_find_up(flags), name))


def list_people(flags: Sources[StatusFlags]) -> ExitCode:
    state_dir, _ = _find_up(flags)
    rows = [_row(person) for person in PeopleFile(state_dir).read().present]
    if flags.merged.json:
        print(json.dumps(rows))
    elif rows:
        lines = [(row | {"invited": local_time(row["invited"])}).values() for row in rows]
        print(table([[key.upper() for key in rows[0]], *map(list, lines)]))
    else:
        print("Nobody is invited. `cotal-codex invite NAME` prints a link for them.")
    return ExitCode.DONE


def print_link(flags: Sources[WhichPeerFlags]) -> ExitCode:
    _, record = _find_up(flags)
    print(Link(record.access, tuple(record.channels), _peer_to_name(record)))
    return ExitCode.DONE


def _find_up(flags: Sources[WhichPeerFlags]) -> tuple[Path, BrokerRecord]:
    state_dir = find_peer(flags)
    if not (record := saved_record(state_dir)):
        raise SetupError(
            "`up` has not run here",
            "Start `cotal-codex up` first, or go to the folder that it runs in.",
        )
    if not record.gateway_port:
        raise SetupError("`up` last ran here as 0.2.0", "Start it again with this release first.")
    return state_dir, record


async def _invite(state_dir: Path, record: BrokerRecord, name: str, flags: InviteFlags) -> None:
    if same_name(name, record.peer):
        raise SetupError(f"{record.peer} is the peer's own name", "Choose another.")
    senders = _known_senders(state_dir)
    adopted = _adopted_actor(flags.adopt, senders) if flags.adopt is not None else None
    async with PeopleFile(state_dir).changing() as people:
        person = people.find_or_add(name, adopted)
        ticket = person.add_ticket(flags.role, reusable=bool(flags.reusable))
    machine = None if flags.reusable else len(person.machines)
    invitation = Invitation(person.actor, ticket, person.name, flags.role, record.pin, machine)
    given = flags.address
    server = address(given.host, given.port) if given else record.gateway_address
    print(Link(Access((server,), SPACE, invitation), tuple(record.channels), _peer_to_name(record)))

    taken = {each.principal for each in people.present}
    earlier = [key for key, known in senders.items() if same_name(known, name) and key not in taken]
    if earlier and len(person.tickets) == 1 and not adopted:
        tell(
            f"{person.name} starts with no conversations. To give them those from before, "
            f"revoke them, and invite them again with --adopt {earlier[0]}."
        )
    if not given and record.gateway_is_local:
        tell("This link works only on this machine. For others, give `up` --listen.")


def _known_senders(state_dir: Path) -> dict[str, str]:
    """Return each principal that the journal or the list of people knows, with its last name."""
    senders = {}
    if StateFolder(state_dir).journal.exists():
        for each in read_status(state_dir).scopes:
            if each.scope.startswith("dm:"):
                senders[each.scope.removeprefix("dm:").partition("#")[0]] = each.name or ""
        with reading(state_dir) as db:
            spenders = TurnHistory(db).spent("person", since=0)
        senders |= {each.key: each.name or "" for each in spenders if each.key}
    senders |= {person.principal: person.name for person in PeopleFile(state_dir).read().everyone}
    return {key: name for key, name in senders.items() if key.startswith("local.")}


def _adopted_actor(wanted: str, senders: dict[str, str]) -> str:
    """Find the principal to adopt. Names were mere claims, so one that two have had is refused."""
    named = [key for key, name in senders.items() if name and same_name(name, wanted)]
    matches = [wanted] if wanted in senders else named
    if len(matches) == 1:
        return matches[0].removeprefix("local.")
    choices = ", ".join(f"{key} ({one_line(senders[key])})" for key in matches or senders)
    if matches:
        raise SetupError(f"Several have been called {wanted}", f"Give --adopt one of: {choices}.")
    remedy = f"Give --adopt one of: {choices}." if choices else "Leave out --adopt."
    raise SetupError(f"The journal knows nobody as {wanted!r}", remedy)


async def _revoke(state_dir: Path, record: BrokerRecord, name: str) -> None:
    async with PeopleFile(state_dir).changing() as people:
        # Someone who is removed already is found too, so that a revoke that failed can be repeated.
        earlier = (each for each in reversed(people.everyone) if same_name(each.name, name))
        if not (person := people.named(name) or next(earlier, None)):
            raise SetupError(f"Nobody named {name} is invited", "`cotal-codex people` lists them.")
        person.removed_at = person.removed_at or time.time()
    if person.actor not in people.removed_actors:
        holder = next(each for each in people.present if each.actor == person.actor)
        raise SetupError(f"{person.name} has been adopted as {holder.name}", "Revoke that name.")
    if running_record(state_dir):
        await disconnect_removed(record)
    if StateFolder(state_dir).in_use():
        await call(state_dir, "/revoke", principal=person.principal)
    print(f"{person.name} is removed. Their conversations and work are kept.")


def _row(person: Person) -> dict[str, Any]:
    roles = sorted({ticket.role for ticket in person.tickets if ticket.role})
    used = sum(1 for ticket in person.machines if ticket.machine)
    return {
        "name": person.name,
        "principal": person.principal,
        "role": ",".join(roles) or None,
        "machines": used,
        "unused": len(person.machines) - used,
        "reusable": len(person.tickets) - len(person.machines),
        "invited": person.invited_at,
    }


def _peer_to_name(record: BrokerRecord) -> str | None:
    return None if record.peer == DEFAULT_NAME else record.peer
