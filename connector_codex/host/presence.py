"""What the roster says of this peer."""

from connector_codex.host.capacity.gate import Gate
from connector_codex.host.runs import Runs
from mesh import Client


async def show_presence(client: Client, gate: Gate, runs: Runs) -> None:
    shown = None
    while True:
        rest = runs.rest_left
        now = (0 if rest else gate.slots.working, gate.slots.waiting, gate.condition)
        if now != shown:
            working, waiting, condition = shown = now
            if working:
                client.set_presence("working", f"{working} turn{'s' * (working > 1)}", condition)
            elif waiting:
                client.set_presence("waiting", "for a teammate", condition)
            else:
                client.set_presence("waiting" if gate.outages.general else "idle", None, condition)
        await gate.changes.wait(rest or None)
