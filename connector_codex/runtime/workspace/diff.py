"""The difference between two trees, for a person to read."""

import os
from dataclasses import dataclass

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.objects import TreeId
from connector_codex.runtime.workspace.project import Project

MAX_DIFF_BYTES = 60_000


@dataclass(frozen=True)
class Patch:
    text: str
    is_cut: bool = False


async def diff(project: Project, old: TreeId, new: TreeId, *, stat: bool, path: str) -> Patch:
    """`path` and the paths shown start at the workspace, unless something outside has changed."""
    store = project.store
    place = os.path.normpath(project.folder / path.replace("\0", "")[:4096])
    if not f"{place}/".startswith(f"{project.top}/"):
        raise SetupError("That path is outside the project", "Give one as in /diff src/app.py.")
    options = ["-r", "-M", "--stat=100" if stat else "-p"]
    inner = f"{project.selection.inner}/"
    if project.selection.inner and all(
        each.startswith(inner) for each in await store.changes(old, new)
    ):
        options.append(f"--relative={inner}")
    only = [place.removeprefix(f"{project.top}/")] if path and place != str(project.top) else []
    with store.temp_file() as output:
        await store.git("diff-tree", *options, old, new, "--", *only, stdout=output)
        start = os.pread(output.fileno(), MAX_DIFF_BYTES + 1, 0)
    if only and not start and not await store.git("ls-tree", new, "--", *only):
        cause = f"There is no {names.listed([path])} here, or git ignores it"
        raise SetupError(cause, "/diff --stat lists the files that have changed.")
    text = start[:MAX_DIFF_BYTES].decode(errors="replace").rstrip("\n")
    return Patch(text, is_cut=len(start) > MAX_DIFF_BYTES)
