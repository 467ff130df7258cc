"""Putting back what the store held for a scope, after someone has deleted the store.

The commits are in the project or in the copy, and the copy's index still lists the files that it
started with. None of the copy's files is changed.
"""

from contextlib import suppress

import structlog

from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.workspace.branches import Branches
from connector_codex.runtime.workspace.copy import Copy
from connector_codex.runtime.workspace.project import Snapshot
from connector_codex.runtime.workspace.record import Footing

log = structlog.get_logger()


async def recover(copy: Copy, branches: Branches) -> None:
    log.warning("store.lost", scope=copy.scope)
    store, record, now = copy.store, copy.record, await copy.project.snapshot()
    fork, base, quiet = copy.footing.fork, copy.footing.base, copy.footing.quiet
    if not (await _bring_back(copy, base) and await _bring_back(copy, fork)):
        fork = base = now.commit
        record.branch = record.tip = None
    if record.tip and not await _bring_back(copy, record.tip):
        record.tip = base
    if record.branch and not branches.is_anothers(record.branch):
        branches.claim(record.branch)
    forked, committed = [
        await store.graft(await store.tree_of(commit), quiet, now.tree) for commit in (fork, base)
    ]
    start = await _start(copy, now, committed) if copy.exists else committed
    merged = await store.merge(committed, start, forked)
    origin = await store.graft(merged.tree, merged.conflicts, forked)
    await copy.start_over(Footing(fork=fork, origin=origin, base=base, start=start, quiet=quiet))


async def _bring_back(copy: Copy, commit: str) -> bool:
    if copy.project.repository:
        with suppress(GitFailed):
            await copy.project.lend(commit)
    if copy.exists and not await copy.store.present([commit]):
        await copy.history.fetch(commit, since=None)
    return bool(await copy.store.present([commit]))


async def _start(copy: Copy, now: Snapshot, committed: str) -> str:
    """What was in no commit, and is now neither in the project nor in the copy, is left out."""
    store = copy.store
    if not copy.files.index.exists():
        return committed
    listed = await store.write(await store.staged(copy.files.index))
    theirs, news = await store.changes(committed, listed), await store.changes(now.tree, listed)
    lost = sorted(path for path in theirs.keys() & news.keys() if theirs[path])
    found = await store.entries(await copy.files.capture(committed, lost))
    return await store.graft(listed, [p for p in lost if found.get(p) != theirs[p]], committed)
