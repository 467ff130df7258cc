"""Keeping a copy up with the project between turns, where that can cost it no work."""

from collections.abc import Callable

from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.workspace import briefing
from connector_codex.runtime.workspace.checkout import Renewal, Unreadable
from connector_codex.runtime.workspace.current import CurrentTask, Stop
from connector_codex.system import disk


async def follow(current: CurrentTask, stop: Stop, tell_of: Callable[[Renewal], None]) -> str:
    """Move a task with no work onto the newest code. Returns a note for the model."""
    task, bases, now = current.task, current.bases, current.now
    base = await bases.latest(task.base, now)
    is_pinned = task.base.is_chosen or (task.base.ref and not (bases.fixed or current.is_read_only))
    if not base or not (is_pinned or task.is_edited or task.has_commits):
        base = await bases.default(now)
    is_reviewed = task.branch is not None and await current.branch_tip() not in (
        None,
        task.branch.tip,
    )
    is_current = (base, await current.rebaser.project_at(base)) == (task.base, task.given)
    has_dependencies = now.ignored_copies == task.ignored_copies
    if is_current and has_dependencies and not (is_reviewed or task.applied):
        return ""
    behind = "" if is_current else briefing.BEHIND
    try:
        found = await current.read(trusts_watch=True)
    except (Unreadable, GitFailed):  # The turn must go on, since only the model can mend that.
        return behind
    if found.history.unfinished or (
        found.elsewhere and (found.history.on or found.is_backport) and not current.is_shared
    ):
        return behind
    if found.aside and base == task.base and not (current.is_shared or task.has_commits):
        return behind  # Such a copy keeps each version of the uncommitted work that it gets.
    task, work = await current.with_reviews(found, base)
    onto = await current.compare(task, work, base)
    if onto.is_all_landed:
        if task.branch and task.branch.merged:
            base = await bases.default(now)
        if not is_current or task.applied or task.has_commits:
            await current.restart(base, found)
        note = briefing.RETURNED if found.elsewhere and not is_current else ""
    elif current.is_shared and not task.conflicts:
        task, work = await current.rebaser.rebase(task, work, onto)
        # Unless it starts fresh, a copy keeps each version of the folder that it was given.
        await current.move(task, work, is_fresh=not (work.aside or work.commits))
        note = (
            f"The shared folder has changed. {briefing.how_to_resolve(work.conflicts)}"
            if work.conflicts
            else ""
        )
    else:
        if is_reviewed and found.files == current.task.start.files and not work.conflicts:
            await current.move(task, work)
        has_moved = (base.commit, onto.given.files) != (task.base.commit, task.given.files)
        return briefing.BEHIND if has_moved else ""
    try:
        tell_of(await current.renew_ignored(stop))
    except disk.NoSpace:  # The turn goes on, since it may be the one that clears up.
        return briefing.NOT_RENEWED
    return note
