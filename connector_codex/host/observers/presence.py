"""What the roster says of this peer."""

from connector_codex.host.capacity.gate import Gate
from connector_codex.host.observers.dashboard import DashboardFeed
from connector_codex.text import counted
from mesh import Client


async def show_presence(client: Client, gate: Gate, dashboard: DashboardFeed) -> None:
    shown = None
    while True:
        rest = dashboard.quiet_left
        now = (0 if rest else gate.slots.working, gate.slots.waiting, gate.condition)
        if now != shown:
            working, waiting, condition = shown = now
            if working:
                client.set_presence("working", counted(working, "turn"), condition)
            elif waiting:
                client.set_presence("waiting", "for a teammate", condition)
            else:
                client.set_presence("waiting" if gate.outages.general else "idle", None, condition)
        await gate.changes.wait(rest or None)
