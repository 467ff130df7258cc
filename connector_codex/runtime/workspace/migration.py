"""Taking over the checkouts, branches and placeholders that release 0.1.0 left."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.git import EMAIL
from connector_codex.runtime.workspace.branches import Branches
from connector_codex.runtime.workspace.copy import Copy
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.record import Footing, Record, Shelf
from connector_codex.runtime.workspace.repository import PREFIX


def move_checkouts(state: Path) -> None:
    """Each step is a rename or can be repeated, so a kill at any point loses nothing."""
    for link in state.glob("checkouts/[!~]*/repository"):
        shelf, files = Shelf(state, link.parent.name), link.with_name("work")
        if files.exists():
            remove_placeholders(files)
            shelf.write(Record(workspace=str(link.readlink())))
            shelf.copy.parent.mkdir(exist_ok=True)
            files.rename(shelf.copy)
        link.unlink()
        with suppress(OSError):
            link.parent.rmdir()
    with suppress(OSError):
        (state / "checkouts").rmdir()


def project_of_checkout(state: Path, scope: str) -> Path | None:
    link = state / "checkouts" / scope / "repository"
    return link.readlink() if link.is_symlink() else None


def remove_placeholders(folder: Path) -> None:
    """They are empty, and marked with the sticky bit. One of them makes `git pull` abort."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in [*entries]:
            status = entry.stat(follow_symlinks=False)
            with suppress(OSError):
                if status.st_mode & stat.S_ISVTX and stat.S_ISDIR(status.st_mode):
                    remove_placeholders(Path(entry))
                    Path(entry).rmdir()
                elif status.st_mode & stat.S_ISVTX and not status.st_size:
                    Path(entry).unlink()


async def has_branch(project: Project, scope: str) -> bool:
    repository = await project.open()
    return bool(repository and await repository.refs(PREFIX + scope))


async def adopt(copy: Copy, branches: Branches) -> None:
    """Work out the footing of a copy that has no record, or of a branch whose copy is gone."""
    store, record, branch = copy.store, copy.record, PREFIX + copy.scope
    if not (copy.exists or await has_branch(copy.project, copy.scope)):
        return
    now = await copy.project.snapshot()
    is_ours = await _made_the_branch(copy, branches, now)
    if copy.exists:
        base = await copy.history.fetch("refs/delivered", since=None)
        base = base or await copy.history.fetch("HEAD", since=None)
        if base is None:
            cause = "This conversation's copy has lost both its record and its history"
            raise SetupError(
                cause, "Ask the operator to move it out of the state folder's copies/."
            )
    elif is_ours:
        base = now.branches[branch]
    else:
        return
    fork = await store.git("merge-base", base, now.commit, ok=(0, 1)) or base
    nothing, withheld = await store.write({}), tuple(copy.project.withheld)
    committed = await store.tree_of(base)
    origin = await store.graft(await store.tree_of(fork), withheld, nothing)
    start = await store.graft(committed, withheld, nothing)
    record.footing = Footing(fork=fork, origin=origin, base=base, start=start, quiet=withheld)
    record.tip = base if base != fork else None
    if record.tip and is_ours:
        branches.claim(branch)
        record.branch = branch
    copy.files.ignore(copy.ignores(now))
    head = await copy.history.fetch("HEAD", since=base) if copy.exists else None
    await copy.move(record.footing, head=head or base, files=committed, to=start)
    record.edited = copy.exists and bool(await copy.files.changed())
    copy.save()


async def _made_the_branch(copy: Copy, branches: Branches, now: Snapshot) -> bool:
    """The operator, or another scope, may have given a branch this scope's name."""
    branch = PREFIX + copy.scope
    if not (tip := now.branches.get(branch)) or branches.is_anothers(branch):
        return False
    await copy.project.lend(tip)
    return any(commit.email == EMAIL for commit in await copy.store.log(tip, since=[now.commit]))
