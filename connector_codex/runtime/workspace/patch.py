"""A task's work as one patch, for `git apply` in a clone that has the task's base checked out.

A clone has the base as git stores it, while the task's files were `given` as a folder holds them.
So the task's changes are merged onto the base, which leaves out the operator's uncommitted work.

An LFS file goes from its pointer to its new content. `git apply` sees the clone's file as a
pointer, and Git LFS writes out as it is whatever is no pointer. So no LFS server needs the content.
"""

import os

from connector_codex.errors import SetupError
from connector_codex.runtime.workspace import filters, names
from connector_codex.runtime.workspace.objects import GITLINK, Entries, TreeId
from connector_codex.runtime.workspace.project import Project
from connector_codex.runtime.workspace.task import Task

_ONE_BY_ONE = "/get PATH fetches a file as it is."


async def patch_of(project: Project, task: Task, files: TreeId, *, limit: int) -> bytes:
    """Return up to `limit` bytes of the patch from the task's base to these files."""
    store, given = project.store, task.given
    old, new = given.files, files
    if project.repository:
        changes = await store.changes(given.files, files)
        await _refuse_what_cannot_apply(project, task, changes, files)
        stored = await store.write(changes, given.commit)
        merged = await store.merge(given.commit, stored, task.base.commit)
        if merged.conflicts:
            raise _builds_on_uncommitted([*merged.conflicts])
        old, new = await store.tree_of(task.base.commit), merged.tree
    with store.temp_file() as output:
        await store.git("diff-tree", "-r", "-p", "--binary", "-M", old, new, stdout=output)
        return os.pread(output.fileno(), limit, 0)


async def _refuse_what_cannot_apply(
    project: Project, task: Task, changes: Entries, files: TreeId
) -> None:
    store, repository, given = project.store, project.repository, task.given
    assert repository
    substituted = await store.changes(given.commit, given.files)
    as_stored = await store.changes(given.files, given.commit)
    found = [
        await filters.attribute("filter", changes, repository, store, source)
        for source in (files, given.commit, None)
    ]
    for path, entry in changes.items():
        used, shown = {each[path] for each in found if path in each}, names.listed([path])
        if project.selection.is_withheld(path):
            raise SetupError(f"{shown} belongs to the peer", "Have Codex delete it.")
        if others := sorted(used - {filters.LFS}):
            cause = f"{shown} goes through the git filter {names.listed(others)}"
            raise SetupError(f"{cause}, so no patch of it would apply", _ONE_BY_ONE)
        if (
            names.beneath(names.parent(path), substituted)
            or (path in substituted and not used)
            or (entry or "").startswith(GITLINK)
        ):
            cause = f"{shown} is in a submodule, or outside a sparse checkout"
            raise SetupError(f"{cause}, which a patch cannot reach", _ONE_BY_ONE)
        if content := substituted.get(path):
            pointer = as_stored[path]
            if not pointer or content != await filters.from_lfs_pointer(pointer, repository, store):
                raise _builds_on_uncommitted([path])


def _builds_on_uncommitted(paths: list[str]) -> SetupError:
    return SetupError(
        f"The work in {names.listed(paths)} builds on changes that the operator has not committed, "
        "so its patch would apply in no clone",
        f"Once they are committed, send /sync and this again. {_ONE_BY_ONE}",
    )
