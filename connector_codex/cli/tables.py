"""Plain aligned columns, which read the same on a terminal and in a pipe."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from connector_codex.text import one_line
from mesh import Presence


def table(rows: Iterable[Sequence[object]]) -> str:
    lines = [["-" if cell in (None, "") else one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def roster_rows(peers: Iterable[Presence]) -> list[dict[str, str | None]]:
    return [
        {
            "name": peer.card.name,
            "role": peer.card.role,
            "kind": peer.card.kind,
            "status": peer.status,
            "principal": peer.card.id,
            "activity": peer.activity,
            "condition": (c.message or c.code) if (c := peer.condition) else None,
        }
        for peer in peers
    ]


def roster_table(peers: Iterable[Presence]) -> str:
    rows = roster_rows(peers)
    if not rows:
        return "Nobody is here."
    used = [key for key in rows[0] if any(row[key] for row in rows)]
    return table([[key.upper() for key in used], *([row[key] for key in used] for row in rows)])


def local_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"
