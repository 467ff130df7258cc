"""A difference between two trees, as a message."""

import os
import re
import tempfile
from dataclasses import dataclass

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace.project import Project
from connector_codex.runtime.workspace.store import Store

MAX_DIFF_BYTES = 60_000
NO_CHANGES = "No changes."


@dataclass(frozen=True)
class View:
    stat: bool = False
    path: str = ""
    """From the workspace."""


async def show(store: Store, project: Project, old: str, new: str, view: View) -> str:
    """Paths start at the workspace, unless something outside it has changed."""
    path = os.path.normpath(project.folder / view.path.replace("\0", "")[:4096])
    if not f"{path}/".startswith(f"{project.top}/"):
        raise SetupError("That path is outside the project", "Give one as in /diff src/app.py.")
    inner = f"{project.inner}/"
    is_inside = all(each.startswith(inner) for each in await store.changes(old, new))
    options = [
        "-r",
        "-M",
        "--stat=100" if view.stat else "-p",
        *[f"--relative={inner}"] * is_inside,
    ]
    only = [path.removeprefix(f"{project.top}/")] if view.path and path != str(project.top) else []
    with tempfile.TemporaryFile(dir=store.drafts) as output:
        await store.git("diff-tree", *options, old, new, "--", *only, stdout=output)
        start = os.pread(output.fileno(), MAX_DIFF_BYTES + 1, 0)
    if not start:
        return NO_CHANGES
    text = start[:MAX_DIFF_BYTES].decode(errors="replace").rstrip("\n")
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    message = f"{fence}{'' if view.stat else 'diff'}\n{text}\n{fence}"
    if len(start) <= MAX_DIFF_BYTES:
        return message
    cut = f"That is the first {MAX_DIFF_BYTES // 1000} kB. Try /diff --stat, or /diff PATH."
    return f"{message}\n\n{cut}"
